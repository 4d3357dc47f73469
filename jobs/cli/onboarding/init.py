"""`gme init`."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from pyspark.sql import functions as F

from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.cli.onboarding.cells import SourceSample, sample_source, source_at
from gme_pipeline.jobs.cli.onboarding.click_files import ClickFiles
from gme_pipeline.jobs.cli.onboarding.roles import Roles, roles_in
from gme_pipeline.jobs.cli.onboarding.suspects import catalog_suspicion, suspicion
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import literal_column
from gme_pipeline.jobs.runtime import startup
from gme_pipeline.schemas.addresses import address_in, is_address
from gme_pipeline.schemas.settings_file import settings_path
from gme_pipeline.schemas.sources import RESERVED_NAMES

RETIRE_AFTER_DAYS = 30
HEAD = """\
# Written by `gme init` from a sample of your files. Everything marked "guess" is one: read it over,
# then run `gme check`. Relative paths start at this file's folder.
warehouse: warehouse
timezone: UTC  # guess: the zone of the day boundary, and of times written without an offset"""


def write_settings(config: Path | None, paths: dict[str, str], encoding: str, given: Roles) -> None:
    """`paths` has those of `impressions`, `clicks`, `ads` and `users` that were given."""
    target = settings_path(config)
    if target.exists():
        raise PipelineError(f"{target} exists already. Remove it, or name another file with --config.")
    if "clicks" in paths and (given.label or given.count or given.weight):
        raise PipelineError("--clicks are joined to single impressions, so leave out --label, --count and --weight.")
    addresses = [str(address_in(path)) for path in paths.values() if is_address(path)]
    startup.expect([source_at(path, encoding) for path in paths.values()], "sklearn.metrics")
    samples = {}
    for name, path in paths.items():
        anchor = next(iter(given.columns), None) if name == "impressions" else None
        samples[name] = sample_source(path, encoding, target.parent, addresses, anchor, name in ("ads", "users"))
    lines = [HEAD, *SettingsGuess(samples, given).lines()]
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"Wrote {target}. Read its guesses over, then run `gme check`.")


class SettingsGuess:
    def __init__(self, samples: dict[str, SourceSample], given: Roles) -> None:
        self.log = samples["impressions"]
        self.ads = samples.get("ads")
        self.users = samples.get("users")
        self.given = given
        self.clicks = None
        if clicks := samples.get("clicks"):
            self.clicks = ClickFiles.guess(self.log, clicks, given.event_id)
            given = replace(given, event_id=self.clicks.id_in_log)
        self.roles = roles_in(self.log.rows, self.ads.rows if self.ads else None, given, has_label=not clicks)
        self.taken = set(RESERVED_NAMES)
        self.ad_id = self.roles.ad_id
        self.others = [name for name in self.log.rows if name not in self.roles.columns]

    def lines(self) -> list[str]:
        rows, roles = self.log.rows, self.roles
        label, clicks = (None, self.clicks.labels_of(rows)) if self.clicks else self._label()
        attributes = [] if self.ads else [name for name in self.others if self._describes_ad(name)]
        features = rows[[name for name in self.others if name not in attributes]]
        user_lines = self._users()
        if roles.count:
            print(f"The rows are totals: '{roles.count}' counts their impressions, and '{roles.label}' their clicks.")
        return [
            "impressions:",
            *_found(self.log),
            f"  ad_id: {_text(self.ad_id)}{'  # guess' * (not self.given.ad_id)}",
            _time("time", rows[roles.time]),
            *([f"  label: {label}"] if label else []),
            *[
                f"  count: {_text(n)}  # guess: rows are totals, and the label counts clicks"
                for n in [roles.count]
                if n
            ],
            *[f"  weight: {_text(n)}  # guess: each row stands for so many impressions" for n in [roles.weight] if n],
            *[f"  event_id: {_text(n)}  # guess: rows that repeat it are dropped" for n in [roles.event_id] if n],
            *[
                f"  score: {_text(n)}  # guess: your ranker's probability, before any offset"
                for n in [roles.score]
                if n
            ],
            *self._features("features", features, clicks),
            *self._clicks(),
            "ads:",
            *(self._catalog(self.ads) if self.ads else self._features("attributes", rows[attributes])),
            *user_lines,
            *self._split(),
        ]

    def _label(self) -> tuple[str, pd.Series | None]:
        """Its setting, and the labels of single impressions."""
        values, column = self.log.rows[self.roles.label], _text(self.roles.label)
        if self.roles.count or guesses.is_binary(values):
            return column + "  # guess" * (not self.given.label), None if self.roles.count else guesses.as_label(values)
        if not guesses.mostly(values, guesses.NUMBER):
            raise PipelineError(
                f"'{self.roles.label}' holds neither flags nor numbers. Name another with --label, or write the "
                """settings by hand, with `label: {sql: "event = 'click'"}`."""
            )
        numbers = guesses.as_number(values)
        at_least = max(1.0, numbers.median())
        return f"{{column: {column}, at_least: {at_least:g}}}  # guess", (numbers >= at_least).astype(int)

    def _clicks(self) -> list[str]:
        if not self.clicks:
            return []
        sample = self.clicks.sample
        return [
            "clicks:",
            *_found(sample),
            f"  event_id: {_text(self.clicks.id)}  # guess",
            _time("time", sample.rows[self.clicks.time]),
            "  window_days: 7  # how long after its impression a click still counts",
        ]

    def _describes_ad(self, name: str) -> bool:
        ads = self.log.rows[self.ad_id]
        return ads.is_unique or guesses.describes_ad(self.log.rows[name], ads)

    def _catalog(self, ads: SourceSample) -> list[str]:
        key = guesses.joining_column(ads.rows, self.log.rows[self.ad_id], may_repeat=True)
        if not key:
            raise PipelineError(f"No column of the catalog holds the values of the log's '{self.ad_id}'.")
        created = guesses.first_named((n for n in ads.rows if guesses.is_time(ads.rows[n])), guesses.CREATED_NAMES)
        version = guesses.version_column(ads.rows, key)
        attributes = ads.rows.drop(columns=[key, created, version], errors="ignore")
        self.taken = set(RESERVED_NAMES)  # attributes from a catalog have names of their own
        return [
            *_found(ads),
            f"  id: {_text(key)}  # guess",
            *([_time("created", ads.rows[created])] if created else []),
            *([_time("version", ads.rows[version])] if version else []),
            *self._features("attributes", attributes, is_catalog=True),
        ]

    def _users(self) -> list[str]:
        if not self.users:
            return []
        rows, log = self.users.rows, self.log.rows
        shared = [name for name in self.others if name.casefold() in map(str.casefold, rows)]
        in_log = guesses.first_named(shared or self.others, (r"^(user|uid|visitor|customer)_?(id)?$", "user|id$"))
        key = in_log and guesses.joining_column(rows, log[in_log], may_repeat=True)
        if not in_log or not key:
            raise PipelineError(f"No column of the users' file joins the log; it has {', '.join(rows)[:500]}.")
        ids = [f"  id: {_text(in_log)}  # guess", *([f"  column: {_text(key)}  # guess"] if key != in_log else [])]
        if version := guesses.version_column(rows, key):
            ids.append(_time("version", rows[version]))
        features = rows.drop(
            columns=[name for name in rows if name in (key, version) or name.casefold() in map(str.casefold, log)]
        )
        return ["users:", *_found(self.users), *ids, *self._features("features", features)]

    def _features(
        self, key: str, rows: pd.DataFrame, clicks: pd.Series | None = None, is_catalog: bool = False
    ) -> list[str]:
        lines = []
        for column in rows:
            values, kind = rows[column], guesses.feature_type(column, rows[column])
            texts = values.dropna().astype(str).reindex(values.index)
            if texts.nunique(dropna=False) < 2:
                flaw: str | None = "has one value"
            elif guesses.mostly(values, r"\d{4}-\d\d-\d\d.*"):
                flaw = "is a time"
            elif kind == "vector" and not is_catalog:
                flaw = "is a vector, as only an attribute from a catalog may be"
            elif self.roles.count and not is_catalog and guesses.first_named([column], [guesses.OUTCOMES]):
                flaw = "probably follows from the row's impressions and clicks"
            elif is_catalog and guesses.mostly(values, guesses.NUMBER) and catalog_suspicion(column):
                flaw = catalog_suspicion(column)
            elif kind in ("category", "number"):
                flaw = suspicion(guesses.as_number(texts) if kind == "number" else texts, clicks, kind == "number")
            else:
                flaw = None
            name = column
            while name.casefold() in self.taken or name.startswith("_"):
                name = f"the_{name}"
            self.taken.add(name.casefold())
            options = ([] if name == column else [f"column: {_text(column)}"]) + _list_options(kind, values)
            entry = f"{_text(name)}: " + (f"{{type: {kind}, {', '.join(options)}}}" if options else kind)
            lines.append(f"    # {entry}  # left out: it {flaw}" if flaw else f"    {entry}")
        is_empty = all(line.startswith("    #") for line in lines)
        return [f"  {key}:{' {}' * is_empty}  # guesses: category, text, list, number or vector", *lines]

    def _split(self) -> list[str]:
        count = (
            F.regexp_replace(literal_column(self.roles.count), r"[.,](?!\d{3}(\D|$))\d*$|\D", "").cast("long")
            if self.roles.count
            else F.lit(1)
        )
        by_ad = self.log.texts.groupBy(literal_column(str(self.ad_id)).alias("ad")).agg(
            F.sum(count).alias("impressions")
        )
        counts = by_ad.toArrow()["impressions"].fill_null(0).to_numpy()
        threshold = guesses.threshold_for(counts)
        old = f"{(counts > threshold).sum():,} of the {len(counts):,} ads in the {counts.sum():,} impressions read"
        return [
            "split:",
            f"  threshold: {threshold}  # guess: {old} have more, and so are old",
            f"  retire_after_days: {RETIRE_AFTER_DAYS}  # an ad that is not shown for so long gets no vector",
        ]


def _found(source: SourceSample) -> list[str]:
    return [f"  {key}: {_text(value)}" for key, value in source.found.items()]


def _list_options(kind: str, values: pd.Series) -> list[str]:
    if kind != "list" or (lists := guesses.lists_in(values)) is None:
        return []
    is_text = isinstance(values.dropna().iloc[0], str)
    options = ['separator: ","'] if is_text and guesses.separator_in(values) == "," else []
    # Each shared value counts alike toward a neighbor, so a long list would outvote all other attributes.
    is_long = bool(lists.map(len).mean() > guesses.MOST_LIST_VALUES)
    return options + [f"max_values: {guesses.MOST_LIST_VALUES}"] * is_long


def _time(key: str, values: pd.Series) -> str:
    formats = guesses.time_formats(values)
    if len(formats) == 1 and formats[0]:
        return f"  {key}: {{column: {_text(values.name)}, format: {_text(formats[0])}}}  # guess"
    open_question = f"; ADD its format, one of {' or '.join(map(_text, formats))}" if len(formats) > 1 else ""
    return f"  {key}: {{column: {_text(values.name)}}}  # guess{open_question}"


def _text(value: Any) -> str:
    """As YAML, quoted unless it is plainly a word."""
    is_word = re.fullmatch(r"[A-Za-z]\w*", value) and value.lower() not in ("true", "false", "null")
    return value if is_word else json.dumps(value, ensure_ascii=False)
