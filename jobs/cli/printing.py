"""Tables for the terminal."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

PIPED_WIDTH = 200  # when the output is not a terminal, Rich would fold the cells to fit 80 characters


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # As `Text`, brackets in the data are not taken for markup.
    table = Table(*(Column(Text(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(_format_cell(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else PIPED_WIDTH).print(table)


def _format_cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_cell, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    text = "" if value is None else str(value)
    return text if text.isprintable() else repr(text)[1:-1]  # with control characters escaped, and without the quotes
