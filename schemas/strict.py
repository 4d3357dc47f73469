"""The base of every settings section."""

import difflib
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


def settings_folder(context: dict[str, Any] | None) -> Path:
    """Return the folder at which relative paths start: the settings file's, or without one the working directory."""
    return (context or {}).get("folder", Path.cwd())


# A section is immutable, and refuses a key that it does not know. Its fields' docstrings become `docs/settings.md`.
class Section(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True)

    # The key that a bare value stands for: `time: ts` is `time: {column: ts}`.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        """Expand a bare value by the `shorthand`, and refuse an unknown key with a hint at the right one."""
        if not isinstance(given, dict):
            if cls.shorthand and not isinstance(given, cls):
                return {cls.shorthand: given}
            return given
        for key in given:
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0.7)
                advice = f"did you mean '{nearest[0]}'?" if nearest else f"the keys are {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key '{key}'; {advice}")
        return given
