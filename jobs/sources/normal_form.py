"""Text normalization, so that values that look the same on screen are equal. `raw_rows.py` does it in Spark."""

import re
import unicodedata

from gme_pipeline.jobs.sources import patterns


def normalize(text: str, whole_numbers: bool = True) -> str:
    """Return the text in Unicode NFC, without invisible characters or outer spaces.

    With `whole_numbers`, `101.0` becomes `101`.
    """
    if not text.isascii():
        spaced = re.sub(f"[{patterns.NO_BREAK_SPACES}]", " ", text)
        text = unicodedata.normalize("NFC", re.sub(patterns.INVISIBLE, "", spaced))
    text = text.strip(" ")
    if whole_numbers and text.endswith(".0"):
        return re.sub(patterns.WHOLE_NUMBER, r"\1", text)
    return text
