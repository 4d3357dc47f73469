"""Regular expressions that normalize a value and split it into words or list items, alike in Java and Python."""

NO_BREAK_SPACES = "\u00a0\u2007\u202f"
# The soft hyphen, zero-width spaces and joiners, marks of direction, and the byte-order mark.
INVISIBLE = "[\u00ad\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]"
WHOLE_NUMBER = r"^(-?[0-9]+)\.0$"

# Thai, Japanese and Chinese have no spaces between words, so each pair of neighboring characters counts as a word.
UNSPACED = "[\u0e00-\u0e7f\u3041-\u30fa\u30fc\u3400-\u9fff]"
UNSPACED_RUN = f"{UNSPACED}{{2,}}"
UNSPACED_PAIR = f"(?=({UNSPACED}{{2}}))"
# A list as Python, NumPy, Athena or PostgreSQL prints it, such as `['a', 'b']`, `[1 2]`, `[a, b]`, `{a,b}` or `(1, 2)`.
PRINTED_LIST = r"""(?s)^(?:[\[({]\s*['"].*|[\[{][^\[\]{}]*|\([^()]*,[^()]*)[\])}]$"""
SPACED_NUMBERS = r"^[\d\s.eE+-]*$"  # the inside of a NumPy array, which has no commas
QUOTED = r"""^(['"])(.*)\1$"""
NO_VALUE = ("None", "NULL", "null", "nan")  # how a printed list spells a missing item


def printed_value(separator: str) -> str:
    """Return a pattern for one item of a printed list: a quoted text, or a run up to a comma or the separator."""
    first_character = separator.strip()[:1]  # empty if the separator is white space
    needs_escape = bool(first_character) and not first_character.isalnum()
    delimiters = f",\\{first_character}" if needs_escape else f",{first_character}"
    return rf"""'[^']*'|"[^"]*"|[^\s{delimiters}][^{delimiters}]*"""
