"""Writes the reference pages for settings and tables: `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from pydantic_core import to_jsonable_python

from gme_pipeline.schemas.declaration import Column
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Feature, Label, Time
from gme_pipeline.schemas.strict import Section
from gme_pipeline.schemas.tables import TABLES

NOTICE = "<!-- Written by `make docs` from schemas/. -->"
SETTINGS_INTRO = """\
`gme.yml` is found by `-c`, else `$GME_CONFIG`, else in the current folder. An unknown key is an error.
`${NAME}` reads the environment. Relative paths start at the file's folder.
A feature, time or label may be written as its first key alone: `brand: category`, `time: ts`.
An ID is a column's name, or a Spark SQL expression: `ad_id: {sql: "concat(ad_group_id, '~', ad_id)"}`."""
TABLES_INTRO = """\
Every table but `current` is partitioned by `ds`, an ISO date, in folders named `ds=D`. All are plain parquet except
the two Delta tables. [Reading the warehouse](reading.md) has the code, and the folders that are not tables."""


def pages() -> dict[str, str]:
    parts = {
        "settings.md": ["# Settings", NOTICE, SETTINGS_INTRO, *_settings()],
        "tables.md": ["# Tables", NOTICE, TABLES_INTRO, *_tables()],
    }
    return {name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in parts.items()}


def _settings() -> Iterator[str]:
    sections: dict[str, type[Section]] = {
        f"`{name}`": kind
        for name, field in Settings.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, Section)
    }
    sections = {"Top level": Settings, **sections, "A feature": Feature, "A time": Time, "A label": Label}
    for title, section in sections.items():
        rows = [
            (
                f"`{name}`",
                "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(field.default))}`",
                field.description,
            )
            for name, field in section.model_fields.items()
            if field.description
        ]
        yield from (f"## {title}", _markdown(("Key", "Default", "Meaning"), rows))


def _tables() -> Iterator[str]:
    for table in TABLES:
        key = f" Key: {', '.join(f'`{name}`' for name in table.key)}." if table.key else ""
        also = f" Further columns: {table.extras}." if table.extras else ""
        yield f"## `{table.name}`"
        yield f"One row per {table.row}. Written by `{table.step}`.{key}{also}"
        rows = [(f"`{each.name}`", f"`{each.type}`", each.meaning, _expectations(each)) for each in table.columns]
        yield _markdown(("Column", "Type", "Meaning", "Gate"), rows)


def _expectations(column: Column) -> str:
    rules = {
        "not null": column.required,
        f"at least {column.minimum}": column.minimum is not None,
        f"one of {', '.join(f'`{value}`' for value in column.allowed)}": column.allowed,
    }
    return "; ".join(rule for rule, applies in rules.items() if applies)


def _markdown(header: tuple[str, ...], rows: list) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
