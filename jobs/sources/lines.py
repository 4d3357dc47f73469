"""A scan of a text file's lines for what Spark would silently misread, or crash on."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.compression import open_text
from gme_pipeline.jobs.sources.dialect import LONGEST_LINE, Dialect
from gme_pipeline.schemas.sources import Source

JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
TWO_OBJECTS = re.compile(r"\}[ \t]*\{")


class Quoting(NamedTuple):
    """The result of reading a CSV file with one candidate escape character."""

    faults: int  # how often a record had the wrong number of fields, or swallowed other rows
    swallowing_line: int  # the first line with a quote that swallows the rows after it, or 0
    has_backslashes: bool  # whether a backslash comes before some quote


def is_json_lines(path: str, source: Source) -> bool:
    """Return whether a JSON file has one object per line.

    The alternatives are an array, objects that span several lines, and several objects on one line.
    """
    with open_text(path, source.encoding, errors="replace") as text:
        for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
            if number == 1 and (line.strip() == "{" or line.lstrip().startswith("[")):
                return False
            # A `}{` inside a string does not count, so a line that has one is searched again without its strings.
            if TWO_OBJECTS.search(line) and TWO_OBJECTS.search(JSON_STRING.sub("0", line)):
                return False
            if len(line) == LONGEST_LINE:
                raise _line_too_long_error(path, number)
    return True


def escape_of(path: str, source: Source, dialect: Dialect) -> str:
    """Return the character that escapes a quote inside a quoted field.

    Raise an error if an unclosed quote would swallow the rows after it.
    """
    results = {'"': _check_quoting(path, source, dialect, '"')}
    if results['"'].faults and results['"'].has_backslashes:
        results["\\"] = _check_quoting(path, source, dialect, "\\")
    escape = min(results, key=lambda candidate: (bool(results[candidate].swallowing_line), results[candidate].faults))
    if line := results[escape].swallowing_line:
        raise PipelineError(
            f"{path}: a quote on line {line:,} is never closed, so the rows after it read as one cell. Mend the file, "
            "or set `quoted`: false if its cells are never quoted, or true if that is one cell."
        )
    return escape


def _check_quoting(path: str, source: Source, dialect: Dialect, escape: str) -> Quoting:
    """Count what goes wrong if the file is read with this `escape`.

    Only the records that begin with an odd number of quotes or an escaped quote are parsed. A record is one row, which
    spans several lines if a quoted field holds a newline.
    """
    faults = 0
    swallowing_line = 0
    has_backslashes = False
    csv.field_size_limit(LONGEST_LINE)
    with open_text(path, source.encoding, errors="replace", line_end=dialect.line_end) as text:
        lines = zip(count(1), iter(partial(text.readline, LONGEST_LINE), ""))
        for number, line in lines:
            if len(line) == LONGEST_LINE:
                raise _line_too_long_error(path, number)
            if '"' not in line or source.quoted is False:
                continue
            has_odd_quotes = line.count('"') % 2 == 1
            if not has_odd_quotes and '\\"' not in line:
                continue
            record = [line]
            is_endless = False  # whether a quote is never closed
            width = 0  # stays 0 if the record cannot be parsed
            try:
                reader = csv.reader(
                    _record_lines(record, lines, dialect.delimiter),
                    delimiter="\x1f",
                    escapechar=None if escape == '"' else escape,
                    skipinitialspace=True,
                    strict=True,
                )
                width = len(next(reader))
            except csv.Error as error:
                is_endless = "end of data" in str(error) or "field limit" in str(error)
            if width != len(dialect.columns):
                faults += 1
            has_backslashes |= any('\\"' in record_line for record_line in record)
            record = [record_line for record_line in record if record_line.strip()]
            if len(record) <= 1:
                continue
            if is_endless or (not source.quoted and _look_like_rows(record, dialect, is_malformed=not width)):
                faults += 1
                swallowing_line = swallowing_line or number
    return Quoting(faults, swallowing_line, has_backslashes)


def _record_lines(record: list[str], lines: Iterator[tuple[int, str]], delimiter: str) -> Iterator[str]:
    """Yield the record's first line, and then further lines on demand, appending each of those to `record`.

    The lines are rewritten for the `csv` module, which takes only a one-character delimiter and no spaces after a
    closing quote. The ASCII unit separator becomes the delimiter.
    """
    while True:
        yield re.sub(r'" +(?=[\x1f\r\n]|$)', '"', record[-1].replace(delimiter, "\x1f"))
        following = next(lines, None)
        if not following:
            return
        _, line = following
        record.append(line)


def _look_like_rows(record: list[str], dialect: Dialect, is_malformed: bool) -> bool:
    """Return whether the lines of a multi-line record look like separate rows that a stray quote has joined."""
    delimiter = dialect.delimiter
    delimiters_per_row = len(dialect.columns) - 1
    # A delimiter followed by a space is punctuation in prose, unless the file separates its fields that way.
    is_spaced = f"{delimiter} " in record[0].partition('"')[0]

    def count_delimiters(line: str) -> int:
        in_prose = 0 if is_spaced else line.count(f"{delimiter} ")
        return line.count(delimiter) - in_prose

    is_full_row = [count_delimiters(line) >= delimiters_per_row for line in record]
    are_mostly_full = is_full_row[0] and sum(is_full_row) >= 0.8 * len(record)
    # A field of prose may well have one or two bare commas in its later lines.
    is_beyond_chance = is_malformed or delimiter != "," or (len(record) - 1) * delimiters_per_row >= 3
    return bool(delimiters_per_row) and are_mostly_full and is_beyond_chance


def _line_too_long_error(path: str, line: int) -> PipelineError:
    return PipelineError(f"{path}: line {line:,} has over {LONGEST_LINE:,} characters, which is the limit.")
