"""Which of a log's columns are the time, the label and the IDs. Where their names do not say, the user must."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import pandas as pd

from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.dialect import fold_name


@dataclass(frozen=True)
class LogColumns:
    """The log's column for each role. Each field is named after its flag of `gme init`."""

    time: str | None = None
    label: str | None = None
    ad_id: str | None = None
    count: str | None = None
    event_id: str | None = None
    weight: str | None = None
    score: str | None = None

    @property
    def names(self) -> list[str]:
        return [column for column in vars(self).values() if column]


def guess_log_columns(
    rows: pd.DataFrame, catalog: pd.DataFrame | None, given: LogColumns, has_label: bool = True
) -> LogColumns:
    """Return the `given` roles, completed by guesses. Without `has_label`, the clicks come in files of their own."""
    spelled = {role.name: _find_column(rows, role.name, getattr(given, role.name)) for role in fields(LogColumns)}
    given = LogColumns(**spelled)
    # `unassigned` and the other lists below hold the names of the columns that are candidates for a role.
    unassigned = [name for name in rows if name not in given.names]

    times = [name for name in unassigned if guesses.is_time(rows[name])]
    time = given.time or guesses.first_named(times, guesses.TIME_NAMES) or _only(times)

    measures = [name for name in unassigned if name != time and not guesses.is_id(name)]
    binary = [name for name in measures if guesses.is_binary(rows[name])]
    numbers = [name for name in measures if guesses.mostly(rows[name], guesses.NUMBER)]
    probabilities = [
        name for name in numbers if name not in binary and guesses.as_number(rows[name]).dropna().between(0, 1).all()
    ]
    score = given.score or guesses.first_named(probabilities, guesses.SCORE_NAMES)
    numbers = [name for name in numbers if name != score]
    label = None
    if has_label:
        label = (
            given.label
            or guesses.first_named(binary + numbers, guesses.LABEL_NAMES)
            or guesses.first_named(numbers, ["^rating$"])
        )
    counts = [name for name in numbers if label and name != label and guesses.are_totals(rows[name], rows[label])]
    count = given.count or guesses.first_named(counts, guesses.COUNT_NAMES)
    positive = [name for name in numbers if name != label and guesses.as_number(rows[name]).min() > 0]
    weight = given.weight
    if not weight and has_label and not count:
        weight = guesses.first_named(positive, guesses.WEIGHT_NAMES)

    others = [name for name in unassigned if name not in (time, label, count, weight, score)]
    unique = (name for name in others if rows[name].astype(str).nunique() > 0.9 * len(rows))
    # The second pattern matches a bare `id`, which in a log of totals is not taken for an event's.
    event_names = guesses.EVENT_NAMES[:1] if count else guesses.EVENT_NAMES
    event_id = given.event_id or guesses.first_named(unique, event_names)

    others = [name for name in others if name != event_id]
    joining = []
    if catalog is not None:
        joining = [name for name in others if guesses.joining_column(catalog, rows[name].astype(str))]
    ids = [name for name in others if guesses.is_id(name) and not guesses.first_named([name], [guesses.USER_NAMES])]
    ad_id = given.ad_id or guesses.first_named(others, guesses.AD_NAMES)
    ad_id = ad_id or _only(name for name in ids if name in joining) or _only(joining) or _only(ids)

    required = {"--time": ("time", time), "--label": ("label", label), "--ad-id": ("ad's ID", ad_id)}
    if not has_label:
        del required["--label"]
    unknown = {flag: role for flag, (role, column) in required.items() if not column}
    if unknown:
        clicks_advice = " For clicks in files of their own, give --clicks." if "--label" in unknown else ""
        raise PipelineError(
            f"No column of the log clearly looks like the {' or the '.join(unknown.values())}; it has "
            f"{', '.join(rows)[:500]}. Name it with {' and '.join(unknown)}. For a file without a header, write the "
            f"settings by hand, as examples/movielens.yml does.{clicks_advice}"
        )
    return LogColumns(time, label, ad_id, count, event_id, weight, score)


def _find_column(rows: pd.DataFrame, role: str, name: str | None) -> str | None:
    """Return the log's own spelling of a column that the user named for a role."""
    found = next((column for column in rows if name and fold_name(column) == fold_name(name)), None)
    if name and not found:
        raise PipelineError(
            f"--{role.replace('_', '-')}: the log has no column '{name}'; it has {', '.join(rows)[:500]}."
        )
    return found


def _only(names: Iterable[str]) -> str | None:
    names = [*names]
    return names[0] if len(names) == 1 else None
