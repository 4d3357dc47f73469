"""Guessing how clicks that come in files of their own join the log."""

from dataclasses import dataclass

import pandas as pd

from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.cli.onboarding.sampling import SourceSample
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.sources.dialect import fold_name

# A column may be the event ID if more than this share of its values are distinct. It is so low because an ID repeats
# where rows were delivered twice, or where one request showed several ads.
LEAST_DISTINCT = 0.5


@dataclass(frozen=True)
class ClickFiles:
    """A sample of the click files, with the columns that were guessed from it."""

    sample: SourceSample
    id: str  # the clicks' column with the event ID
    id_in_log: str  # the log's column with the same ID
    time: str  # the clicks' column with the time
    clicked: pd.Series  # all the event IDs that were read

    @classmethod
    def guess(cls, log: SourceSample, clicks: SourceSample, id_in_log: str | None) -> "ClickFiles":
        """Guess the clicks' time and event ID.

        The event ID is a pair of mostly distinct columns, one of the clicks and one of the log, that share values.
        `_event_id_rank` chooses among such pairs, and the number of shared values breaks a tie.
        """
        times = [name for name in clicks.rows if guesses.is_time(clicks.rows[name])]
        time = guesses.first_named(times, ("click|conver", *guesses.TIME_NAMES)) or next(iter(times), None)
        if not time:
            raise PipelineError(f"No column of the clicks holds a time; they have {', '.join(clicks.rows)[:500]}.")
        given_columns = [name for name in log.rows if fold_name(name) == fold_name(id_in_log or "")]
        ids_by_column = {}
        matches = {}
        for click_column in _possible_ids(clicks.rows.drop(columns=time)):
            ids = clicks.texts.select(quoted_column(click_column)).toArrow()[0].to_pandas().dropna()
            ids_by_column[click_column] = ids
            for log_column in given_columns or _possible_ids(log.rows):
                matches[click_column, log_column] = int(log.rows[log_column].isin(ids).sum())
        pairs = [pair for pair, count in matches.items() if count]
        if not pairs:
            raise PipelineError(
                f"No column of the clicks holds the log's event IDs; they have {', '.join(clicks.rows)[:500]}. "
                "Name the log's column with --event-id."
            )
        click_column, log_column = max(
            pairs, key=lambda pair: (*_event_id_rank(pair[0], log.rows[pair[1]]), matches[pair])
        )
        return cls(clicks, click_column, log_column, time, ids_by_column[click_column])

    def labels_of(self, impressions: pd.DataFrame) -> pd.Series:
        return impressions[self.id_in_log].isin(self.clicked).astype(int)


def _possible_ids(rows: pd.DataFrame) -> list[str]:
    return [name for name in rows if rows[name].astype(str).nunique() > LEAST_DISTINCT * len(rows)]


def _event_id_rank(click_column: str, logged: pd.Series) -> tuple[float, ...]:
    """Return a sort key that is highest for the pair of columns that is most likely the event ID.

    Shared values alone do not tell, since a user's ID, a request's ID or a row number may match too.
    """
    log_column = str(logged.name)
    is_user = bool(guesses.first_named([log_column], [guesses.USER_NAMES]))
    distinct_share = round(logged.nunique() / len(logged), 1)
    is_named_like_event = bool(guesses.first_named([click_column, log_column], [r"imp|event"]))
    return (
        not is_user,
        distinct_share,
        is_named_like_event,
        guesses.is_id(log_column),
        fold_name(click_column) == fold_name(log_column),
    )
