"""A figure about a whole table, and the range it must be in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limit:
    name: str
    seen: float
    minimum: float | None = None
    maximum: float | None = None
    usual: float | None = None  # set on limits drawn from history, which an operator may accept

    @classmethod
    def exactly(cls, name: str, seen: float, expected: float) -> "Limit":
        return cls(name, seen, expected, expected)
