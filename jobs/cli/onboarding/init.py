"""`gme init`: write a commented settings file, guessed from a sample of the user's files."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from pyspark.sql import functions as F

from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.cli.onboarding.click_files import ClickFiles
from gme_pipeline.jobs.cli.onboarding.flaws import catalog_leak, feature_flaw
from gme_pipeline.jobs.cli.onboarding.log_columns import LogColumns, guess_log_columns
from gme_pipeline.jobs.cli.onboarding.sampling import SourceSample, sample_source, source_at
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import quoted_column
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


def write_settings(config: Path | None, paths: dict[str, str], encoding: str, given: LogColumns) -> None:
    """Write the settings file. `paths` holds those of `impressions`, `clicks`, `ads` and `users` that were given."""
    target = settings_path(config)
    if target.exists():
        raise PipelineError(f"{target} exists already. Remove it, or name another file with --config.")
    if "clicks" in paths and (given.label or given.count or given.weight):
        raise PipelineError("--clicks are joined to single impressions, so leave out --label, --count and --weight.")
    addresses = [str(address_in(path)) for path in paths.values() if is_address(path)]
    # Spark's start is tuned to the sources' size, and scikit-learn is imported beside it.
    startup.expect([source_at(path, encoding) for path in paths.values()], "sklearn.metrics")
    samples = {}
    for name, path in paths.items():
        # A column that the user has named tells which of the log's rows is its header.
        anchor = next(iter(given.names), None) if name == "impressions" else None
        is_snapshot = name in ("ads", "users")
        samples[name] = sample_source(path, encoding, target.parent, addresses, anchor, is_snapshot)
    lines = [HEAD, *SettingsGuess(samples, given).lines()]
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"Wrote {target}. Read its guesses over, then run `gme check`.")


class SettingsGuess:
    """The settings that the samples suggest, as lines of YAML."""

    def __init__(self, samples: dict[str, SourceSample], given: LogColumns) -> None:
        self.log = samples["impressions"]
        self.ads = samples.get("ads")
        self.users = samples.get("users")
        self.given = given
        self.clicks = None
        if clicks := samples.get("clicks"):
            self.clicks = ClickFiles.guess(self.log, clicks, given.event_id)
            given = replace(given, event_id=self.clicks.id_in_log)
        self.columns = guess_log_columns(
            self.log.rows, self.ads.rows if self.ads else None, given, has_label=not clicks
        )
        self.taken_names = set(RESERVED_NAMES)
        self.ad_id = self.columns.ad_id
        # The log's columns that have no role, such as the time or the label, and so may be features.
        self.others = [name for name in self.log.rows if name not in self.columns.names]

    def lines(self) -> list[str]:
        rows = self.log.rows
        columns = self.columns
        label_setting: str | None = None
        labels: pd.Series | None
        if self.clicks:
            labels = self.clicks.labels_of(rows)
        else:
            label_setting, labels = self._guess_label()
        attributes = [] if self.ads else [name for name in self.others if self._describes_ad(name)]
        features = rows[[name for name in self.others if name not in attributes]]
        user_lines = self._user_lines()  # these come first, since `_catalog_lines` forgets which names are taken
        if columns.count:
            print(
                f"The rows are totals: '{columns.count}' counts their impressions, and '{columns.label}' their clicks."
            )
        return [
            "impressions:",
            *_source_lines(self.log),
            *self._column_lines(label_setting),
            *self._feature_lines("features", features, labels),
            *self._click_lines(),
            "ads:",
            *(self._catalog_lines(self.ads) if self.ads else self._feature_lines("attributes", rows[attributes])),
            *user_lines,
            *self._split_lines(),
        ]

    def _column_lines(self, label_setting: str | None) -> list[str]:
        columns = self.columns
        guess_mark = "" if self.given.ad_id else "  # guess"
        lines = [f"  ad_id: {_yaml(self.ad_id)}{guess_mark}", _time_line("time", self.log.rows[columns.time])]
        if label_setting:
            lines.append(f"  label: {label_setting}")
        if columns.count:
            lines.append(f"  count: {_yaml(columns.count)}  # guess: rows are totals, and the label counts clicks")
        if columns.weight:
            lines.append(f"  weight: {_yaml(columns.weight)}  # guess: each row stands for so many impressions")
        if columns.event_id:
            lines.append(f"  event_id: {_yaml(columns.event_id)}  # guess: rows that repeat it are dropped")
        if columns.score:
            lines.append(f"  score: {_yaml(columns.score)}  # guess: your ranker's probability, before any offset")
        return lines

    def _guess_label(self) -> tuple[str, pd.Series | None]:
        """Return the label's setting, and the sample's labels unless its rows are totals."""
        values = self.log.rows[self.columns.label]
        column = _yaml(self.columns.label)
        if self.columns.count or guesses.is_binary(values):
            guess_mark = "" if self.given.label else "  # guess"
            labels = None if self.columns.count else guesses.as_label(values)
            return column + guess_mark, labels
        if not guesses.mostly(values, guesses.NUMBER):
            raise PipelineError(
                f"'{self.columns.label}' holds neither flags nor numbers. Name another with --label, or write the "
                """settings by hand, with `label: {sql: "event = 'click'"}`."""
            )
        # A label such as a rating or a watch time counts as a click from its median on.
        numbers = guesses.as_number(values)
        at_least = max(1.0, numbers.median())
        return f"{{column: {column}, at_least: {at_least:g}}}  # guess", (numbers >= at_least).astype(int)

    def _click_lines(self) -> list[str]:
        if not self.clicks:
            return []
        sample = self.clicks.sample
        return [
            "clicks:",
            *_source_lines(sample),
            f"  event_id: {_yaml(self.clicks.id)}  # guess",
            _time_line("time", sample.rows[self.clicks.time]),
            "  window_days: 7  # how long after its impression a click still counts",
        ]

    def _describes_ad(self, name: str) -> bool:
        """Tell whether a column of the log is an attribute of the ad. If no ad has two rows, every column is."""
        ad_ids = self.log.rows[self.ad_id]
        return ad_ids.is_unique or guesses.describes_ad(self.log.rows[name], ad_ids)

    def _catalog_lines(self, ads: SourceSample) -> list[str]:
        key = guesses.joining_column(ads.rows, self.log.rows[self.ad_id], may_repeat=True)
        if not key:
            raise PipelineError(f"No column of the catalog holds the values of the log's '{self.ad_id}'.")
        times = (name for name in ads.rows if guesses.is_time(ads.rows[name]))
        created = guesses.first_named(times, guesses.CREATED_NAMES)
        version = guesses.version_column(ads.rows, key)
        attributes = ads.rows.drop(columns=[key, created, version], errors="ignore")
        self.taken_names = set(RESERVED_NAMES)  # a catalog's attribute may have the name of a log's feature
        lines = [*_source_lines(ads), f"  id: {_yaml(key)}  # guess"]
        if created:
            lines.append(_time_line("created", ads.rows[created]))
        if version:
            lines.append(_time_line("version", ads.rows[version]))
        return lines + self._feature_lines("attributes", attributes, is_catalog=True)

    def _user_lines(self) -> list[str]:
        if not self.users:
            return []
        rows = self.users.rows
        log = self.log.rows
        in_both_files = [name for name in self.others if name.casefold() in map(str.casefold, rows)]
        user_id_patterns = (r"^(user|uid|visitor|customer)_?(id)?$", "user|id$")
        id_in_log = guesses.first_named(in_both_files or self.others, user_id_patterns)
        key = id_in_log and guesses.joining_column(rows, log[id_in_log], may_repeat=True)  # in the users' file
        if not id_in_log or not key:
            raise PipelineError(f"No column of the users' file joins the log; it has {', '.join(rows)[:500]}.")
        id_lines = [f"  id: {_yaml(id_in_log)}  # guess"]
        if key != id_in_log:
            id_lines.append(f"  column: {_yaml(key)}  # guess")
        if version := guesses.version_column(rows, key):
            id_lines.append(_time_line("version", rows[version]))
        features = rows.drop(
            columns=[name for name in rows if name in (key, version) or name.casefold() in map(str.casefold, log)]
        )
        return ["users:", *_source_lines(self.users), *id_lines, *self._feature_lines("features", features)]

    def _feature_lines(
        self, key: str, rows: pd.DataFrame, labels: pd.Series | None = None, is_catalog: bool = False
    ) -> list[str]:
        """Return the section `key`, with a feature for each column. Harmful ones are commented out, with the reason."""
        lines = []
        for column in rows:
            values = rows[column]
            kind = guesses.feature_type(column, values)
            flaw = self._flaw_of(column, values, kind, labels, is_catalog)
            name = column
            while name.casefold() in self.taken_names or name.startswith("_"):
                name = f"the_{name}"
            self.taken_names.add(name.casefold())
            options = [] if name == column else [f"column: {_yaml(column)}"]
            options += _list_options(kind, values)
            definition = f"{{type: {kind}, {', '.join(options)}}}" if options else kind
            entry = f"{_yaml(name)}: {definition}"
            lines.append(f"    # {entry}  # left out: it {flaw}" if flaw else f"    {entry}")
        is_empty = all(line.startswith("    #") for line in lines)
        empty_mapping = " {}" if is_empty else ""
        return [f"  {key}:{empty_mapping}  # guesses: category, text, list, number or vector", *lines]

    def _flaw_of(
        self, column: str, values: pd.Series, kind: str, labels: pd.Series | None, is_catalog: bool
    ) -> str | None:
        """Return why the column should not be a feature, or None."""
        texts = values.dropna().astype(str).reindex(values.index)  # nulls stay null, and do not become "None"
        if texts.nunique(dropna=False) < 2:
            return "has one value"
        if guesses.mostly(values, r"\d{4}-\d\d-\d\d.*"):
            return "is a time"
        if kind == "vector" and not is_catalog:
            return "is a vector, as only an attribute from a catalog may be"
        if self.columns.count and not is_catalog and guesses.first_named([column], [guesses.OUTCOMES]):
            return "probably follows from the row's impressions and clicks"
        if is_catalog and guesses.mostly(values, guesses.NUMBER) and catalog_leak(column):
            return catalog_leak(column)
        if kind in ("category", "number"):
            is_number = kind == "number"
            return feature_flaw(guesses.as_number(texts) if is_number else texts, labels, is_number)
        return None

    def _split_lines(self) -> list[str]:
        count = F.lit(1)
        if self.columns.count:
            # Drop the decimals and the thousands separators.
            count = F.regexp_replace(quoted_column(self.columns.count), r"[.,](?!\d{3}(\D|$))\d*$|\D", "").cast("long")
        by_ad = self.log.texts.groupBy(quoted_column(str(self.ad_id)).alias("ad")).agg(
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


def _source_lines(source: SourceSample) -> list[str]:
    return [f"  {key}: {_yaml(value)}" for key, value in source.found.items()]


def _list_options(kind: str, values: pd.Series) -> list[str]:
    """Return the settings that a feature of the type `list` needs beside its type."""
    lists = guesses.lists_in(values) if kind == "list" else None
    if lists is None:
        return []
    is_text = isinstance(values.dropna().iloc[0], str)
    options = ['separator: ","'] if is_text and guesses.separator_in(values) == "," else []
    # Each value that two ads share makes them more alike in the graph, so a long list would outweigh other attributes.
    if lists.map(len).mean() > guesses.MOST_LIST_VALUES:
        options.append(f"max_values: {guesses.MOST_LIST_VALUES}")
    return options


def _time_line(key: str, values: pd.Series) -> str:
    """Return the setting of a time column. If several formats fit, a comment asks the user to choose."""
    formats = guesses.time_formats(values)
    if len(formats) == 1 and formats[0]:
        return f"  {key}: {{column: {_yaml(values.name)}, format: {_yaml(formats[0])}}}  # guess"
    open_question = f"; ADD its format, one of {' or '.join(map(_yaml, formats))}" if len(formats) > 1 else ""
    return f"  {key}: {{column: {_yaml(values.name)}}}  # guess{open_question}"


def _yaml(value: Any) -> str:
    """Return the value as YAML, quoted unless it is plainly a word."""
    is_word = re.fullmatch(r"[A-Za-z]\w*", value) and value.lower() not in ("true", "false", "null")
    return value if is_word else json.dumps(value, ensure_ascii=False)
