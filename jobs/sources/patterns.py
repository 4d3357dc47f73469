"""Regular expressions that normalize a value and split it into words or list items, alike in Java and Python."""

NO_BREAK_SPACES = "\u00a0\u2007\u202f"
# The soft hyphen, zero-width spaces and joiners, marks of direction, and the byte-order mark.
INVISIBLE = "[\u00ad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]"
WHOLE_NUMBER = r"^(-?[0-9]+)\.0$"

# Scripts without spaces between words. Each pair of characters counts as one word.
UNSPACED = "[\u0e00-\u0e7f\u3041-\u30fa\u30fc\u3400-\u9fff]"
UNSPACED_RUN = f"{UNSPACED}{{2,}}"
UNSPACED_PAIR = f"(?=({UNSPACED}{{2}}))"
# A list as Python, NumPy, Athena or PostgreSQL prints it.
PRINTED_LIST = r"""(?s)^(?:[\[({]\s*['"].*|[\[{][^\[\]{}]*|\([^()]*,[^()]*)[\])}]$"""
SPACED_NUMBERS = r"^[\d\s.eE+-]*$"
QUOTED = r"""^(['"])(.*)\1$"""
NO_VALUE = ("None", "NULL", "null", "nan")


def printed_value(separator: str) -> str:
    """Return a pattern for one item of a printed list: a quoted text, or a run up to a comma or the separator."""
    delimiters = "," + "".join(
        character if character.isalnum() else f"\\{character}" for character in separator.strip()[:1]
    )
    return rf"""'[^']*'|"[^"]*"|[^\s{delimiters}][^{delimiters}]*"""
