"""A pass over a text file's lines, for what Spark would misread without a word, or die of."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.compression import as_text
from gme_pipeline.jobs.sources.dialect import LONGEST_LINE, Dialect
from gme_pipeline.schemas.sources import Source

JSON_TEXT = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
TWO_OBJECTS = re.compile(r"\}[ \t]*\{")


class Quoting(NamedTuple):
    """How a file reads with one escape character."""

    faults: int
    swallowing_line: int  # the first with a quote that swallows the rows after it, or 0
    has_backslashes: bool


def is_json_lines(path: str, source: Source) -> bool:
    """Rather than an array, objects over several lines, or several objects on a line."""
    with as_text(path, source.encoding, "replace") as text:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
            if number == 1 and (line.strip() == "{" or line.lstrip().startswith("[")):
                return False
            if TWO_OBJECTS.search(line) and TWO_OBJECTS.search(JSON_TEXT.sub("0", line)):
                return False
            if len(line) == LONGEST_LINE:
                raise _too_long(path, number)
    return True


def escape_of(path: str, source: Source, dialect: Dialect) -> str:
    """The character before a quote within quotes. Refuses a file in which a quote swallows rows."""
    found = {'"': _quoting(path, source, dialect, '"')}
    if found['"'].faults and found['"'].has_backslashes:
        found["\\"] = _quoting(path, source, dialect, "\\")
    escape = min(found, key=lambda each: (bool(found[each].swallowing_line), found[each].faults))
    if line := found[escape].swallowing_line:
        raise PipelineError(
            f"{path}: a quote on line {line:,} is never closed, so the rows after it read as one cell. Mend the file, "
            "or set `quoted`: false if its cells are never quoted, or true if that is one cell."
        )
    return escape


def _quoting(path: str, source: Source, dialect: Dialect, escape: str) -> Quoting:
    faults, swallowing, has_backslashes, mark = 0, 0, False, dialect.delimiter
    csv.field_size_limit(LONGEST_LINE)
    with as_text(path, source.encoding, "replace", dialect.line_end) as text:
        lines = zip(count(1), iter(partial(text.readline, LONGEST_LINE), ""))
        for number, line in lines:
            if len(line) == LONGEST_LINE:
                raise _too_long(path, number)
            if '"' not in line or source.quoted is False or not (line.count('"') % 2 or '\\"' in line):
                continue
            record, is_endless, width = [line], False, 0
            try:
                style = {"escapechar": None if escape == '"' else escape, "skipinitialspace": True, "strict": True}
                width = len(next(csv.reader(_followed(record, lines, mark), delimiter="\x1f", **style)))  # type: ignore[arg-type]
            except csv.Error as error:
                is_endless = "end of data" in str(error) or "field limit" in str(error)
            faults += width != len(dialect.columns)
            has_backslashes |= any('\\"' in each for each in record)
            record = [each for each in record if each.strip()]
            if len(record) > 1 and (is_endless or (not source.quoted and _look_like_rows(record, dialect, not width))):
                faults, swallowing = faults + 1, swallowing or number
    return Quoting(faults, swallowing, has_backslashes)


def _followed(record: list[str], lines: Iterator[tuple[int, str]], delimiter: str) -> Iterator[str]:
    """The record's line, and as many more as are asked for, which join it. As `csv` can take them."""
    while True:
        yield re.sub(r'" +(?=[\x1f\r\n]|$)', '"', record[-1].replace(delimiter, "\x1f"))
        if not (following := next(lines, None)):
            return
        record.append(following[1])


def _look_like_rows(record: list[str], dialect: Dialect, is_malformed: bool) -> bool:
    mark, marks = dialect.delimiter, len(dialect.columns) - 1
    is_spaced = f"{mark} " in record[0].partition('"')[0]  # or else such a mark is prose
    full = [line.count(mark) - line.count(f"{mark} ") * (not is_spaced) >= marks for line in record]
    is_no_chance = is_malformed or mark != "," or (len(record) - 1) * marks >= 3
    return bool(marks) and full[0] and sum(full) >= 0.8 * len(record) and is_no_chance


def _too_long(path: str, line: int) -> PipelineError:
    return PipelineError(f"{path}: line {line:,} has over {LONGEST_LINE:,} characters, which is the limit.")
