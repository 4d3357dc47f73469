"""`gme init`."""

import glob
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.cli.onboarding.sample import MOST_ROWS, newest_files, studied
from gme_pipeline.jobs.cli.onboarding.suspects import suspicion
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.runtime.spark import spark_session
from gme_pipeline.jobs.sources.cells import open_cells
from gme_pipeline.jobs.sources.dialect import dialect_of
from gme_pipeline.jobs.sources.listing import DAY, list_files
from gme_pipeline.schemas.settings import Spark
from gme_pipeline.schemas.settings_file import settings_path
from gme_pipeline.schemas.sources import RESERVED_NAMES, Source

HEAD = """\
# Written by `gme init` from a sample of your files. Everything marked "guess" is one: read it over,
# then run `gme check`. Relative paths start at this file's folder.
warehouse: warehouse
timezone: UTC  # guess: the zone of the day boundary, and of times written without an offset"""


@dataclass(frozen=True)
class Sampled:
    settings: list[str]  # its path and encoding
    texts: DataFrame
    rows: pd.DataFrame


def write_settings(config: Path | None, log: str, ads: str | None, users: str | None, encoding: str) -> None:
    target = settings_path(config)
    if target.exists():
        raise PipelineError(f"{target} exists already. Remove it, or name another file with --config.")
    impressions, catalog, people = (path and _sample(path, encoding, target.parent) for path in (log, ads, users))
    assert impressions
    lines = [HEAD, *SettingsGuess(impressions, catalog or None, people or None).lines()]
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"Wrote {target}. Read its guesses over, then run `gme check`.")


class SettingsGuess:
    def __init__(self, log: Sampled, ads: Sampled | None, users: Sampled | None) -> None:
        self.log, self.ads, self.users, rows = log, ads, users, log.rows
        self.taken = set(RESERVED_NAMES)
        times, flags = ([name for name in rows if fits(rows[name])] for fits in (guesses.is_time, guesses.is_binary))
        self.time = guesses.first_named(times, (*guesses.TIME_NAMES, "")) or guesses.first_named(
            rows, guesses.TIME_NAMES
        )
        self.label = guesses.first_named(flags, guesses.LABEL_NAMES) or guesses.first_named(rows, guesses.LABEL_NAMES)
        self.label = self.label or guesses.first_named(rows, ["rating"]) or guesses.first_named(flags, [""])
        self.event_id = guesses.first_named(
            (n for n in rows if rows[n].astype(str).nunique() > 0.9 * len(rows)), guesses.EVENT_NAMES
        )
        others = [name for name in rows if name not in (self.time, self.label, self.event_id)]
        in_catalog = [name for name in others if ads and guesses.joining_column(ads.rows, rows[name].astype(str))]
        self.ad_id = guesses.first_named(others, guesses.AD_NAMES) or guesses.first_named(
            in_catalog or others, (r"^(?!.*(user|device|session)).*id$", "")
        )
        for role, column in (("time", self.time), ("label", self.label), ("ad's ID", self.ad_id)):
            if not column:
                raise PipelineError(
                    f"No column of the log looks like the {role}; it has {', '.join(rows)[:500]}. If the file has no "
                    "header or an unusual delimiter, write the settings by hand, as examples/movielens.yml does."
                )
        self.others = [name for name in others if name != self.ad_id]

    def lines(self) -> list[str]:
        rows = self.log.rows
        is_binary = guesses.is_binary(rows[self.label])
        at_least = 1 if is_binary else max(1.0, guesses.as_number(rows[self.label]).median())
        clicks = guesses.as_label(rows[self.label]) if is_binary else None
        attributes = (
            [] if self.ads else [name for name in self.others if guesses.describes_ad(rows[name], rows[self.ad_id])]
        )
        user_lines = self._users()
        label = _text(self.label) if is_binary else f"{{column: {_text(self.label)}, at_least: {at_least:g}}}"
        return [
            "impressions:",
            *self.log.settings,
            f"  ad_id: {_text(self.ad_id)}  # guess",
            _time("time", rows[self.time]),
            f"  label: {label}  # guess",
            *[f"  event_id: {_text(n)}  # guess: rows that repeat it are dropped" for n in [self.event_id] if n],
            *self._features("features", rows[[name for name in self.others if name not in attributes]], clicks),
            "ads:",
            *(self._catalog(self.ads) if self.ads else self._features("attributes", rows[attributes])),
            *user_lines,
            *self._split(),
        ]

    def _catalog(self, ads: Sampled) -> list[str]:
        key = guesses.joining_column(ads.rows, self.log.rows[self.ad_id])
        if not key:
            raise PipelineError(f"No column of the catalog holds the values of the log's '{self.ad_id}'.")
        created = guesses.first_named((n for n in ads.rows if guesses.is_time(ads.rows[n])), guesses.CREATED_NAMES)
        self.taken = set(RESERVED_NAMES)  # attributes from a catalog have names of their own
        return [
            *ads.settings,
            f"  id: {_text(key)}  # guess",
            *([_time("created", ads.rows[created])] if created else []),
            *self._features("attributes", ads.rows.drop(columns=[key, created], errors="ignore")),
        ]

    def _users(self) -> list[str]:
        if not self.users:
            return []
        rows, log = self.users.rows, self.log.rows
        shared = [name for name in self.others if name.casefold() in map(str.casefold, rows)]
        in_log = guesses.first_named(shared or self.others, (r"^(user|uid|visitor|customer)_?(id)?$", "user|id$"))
        key = in_log and guesses.joining_column(rows, log[in_log])
        if not in_log or not key:
            raise PipelineError(f"No column of the users' file joins the log; it has {', '.join(rows)[:500]}.")
        ids = [f"  id: {_text(in_log)}  # guess", *([f"  column: {_text(key)}  # guess"] if key != in_log else [])]
        features = rows.drop(
            columns=[name for name in rows if name == key or name.casefold() in map(str.casefold, log)]
        )
        return ["users:", *self.users.settings, *ids, *self._features("features", features)]

    def _features(self, key: str, rows: pd.DataFrame, clicks: pd.Series | None = None) -> list[str]:
        lines = []
        for column in rows:
            values, kind = rows[column], guesses.feature_type(column, rows[column])
            texts = values.dropna().astype(str).reindex(values.index)
            if texts.nunique(dropna=False) < 2:
                flaw: str | None = "has one value"
            elif guesses.mostly(values, r"\d{4}-\d\d-\d\d.*"):
                flaw = "is a time"
            elif kind in ("category", "number"):
                flaw = suspicion(guesses.as_number(texts) if kind == "number" else texts, clicks, kind == "number")
            else:
                flaw = None
            name = column
            while name.casefold() in self.taken or name.startswith("_"):
                name = f"the_{name}"
            self.taken.add(name.casefold())
            entry = f"{_text(name)}: " + (kind if name == column else f"{{type: {kind}, column: {_text(column)}}}")
            lines.append(f"    # {entry}  # left out: it {flaw}" if flaw else f"    {entry}")
        is_empty = all(line.startswith("    #") for line in lines)
        return [f"  {key}:{' {}' * is_empty}  # guesses: category, text, list or number", *lines]

    def _split(self) -> list[str]:
        counts = self.log.texts.groupBy(named(str(self.ad_id)).alias("ad")).count().toArrow()["count"].to_numpy()
        threshold = guesses.threshold_for(counts)
        old = f"{(counts > threshold).sum():,} of the {len(counts):,} ads in the {counts.sum():,} rows read"
        return ["split:", f"  threshold: {threshold}  # guess: {old} have more impressions, and so are old"]


def _sample(path: str, encoding: str, folder: Path) -> Sampled:
    try:
        source = Source(path=path, encoding=encoding)
    except ValidationError:
        raise PipelineError(f"'{encoding}' is not a known encoding.") from None
    files = list_files(source)
    dialects = {each: dialect_of(each, source, None) for each in newest_files(files)}
    if not (dialect := next(filter(None, dialects.values()), None)):
        raise PipelineError(f"{path} matches no file with content.")
    cells = open_cells(
        spark_session(Spark()), source, dialect, [each for each in dialects if dialects[each] == dialect]
    )
    names = _flat_names(T.StructType([field for field in cells.own_fields if not re.fullmatch(r"_c\d+", field.name)]))
    texts = cells.frame.select([cells.text(cells.column(name), name, as_list=True)[0].alias(name) for name in names])
    texts = texts.limit(MOST_ROWS).persist()
    rows = studied(texts, texts.count()).toArrow().to_pandas()
    if rows.empty:
        raise PipelineError(f"{path} has no rows.")
    patterns = {re.sub(DAY, "{ds}", glob.escape(file.path)) for file in files}
    if len(files) > 1 and len(patterns) == 1 and "{ds}" in (pattern := patterns.pop()):
        path = pattern
    relative = os.path.relpath(Path(path).expanduser(), folder)
    settings = [
        f"  path: {_text(str(Path(path).expanduser().absolute()) if relative.startswith('../..') else relative)}"
    ]
    return Sampled(settings + [f"  encoding: {encoding}"] * (source.encoding != "utf-8"), texts, rows)


def _flat_names(fields: T.StructType) -> list[str]:
    names = []
    for field in fields:
        kind = field.dataType.elementType if isinstance(field.dataType, T.ArrayType) else field.dataType
        if isinstance(kind, T.StructType):
            names += [f"{field.name}.{inner}" for inner in _flat_names(kind)]
        elif not isinstance(kind, T.MapType | T.ArrayType):
            names.append(field.name)
    return names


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
