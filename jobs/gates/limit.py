"""A figure about a whole table, and the range that it must be in."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Limit:
    name: str
    observed: float
    minimum: float | None = None
    maximum: float | None = None
    usual: float | None = None  # the value on earlier days
    is_overridable: bool = False  # whether an operator may accept a failure although there is no usual value

    @classmethod
    def exactly(cls, name: str, observed: float, expected: float) -> "Limit":
        return cls(name, observed, expected, expected)

    def of_day(self, day: str) -> "Limit":
        return replace(self, name=f"{self.name} on {day}")

    @property
    def holds(self) -> bool:
        is_high_enough = self.minimum is None or self.observed >= self.minimum
        return is_high_enough and (self.maximum is None or self.observed <= self.maximum)

    @property
    def is_too_low(self) -> bool:
        return self.observed < (self.minimum or 0)

    @property
    def may_be_accepted(self) -> bool:
        return self.is_overridable or self.usual is not None

    @property
    def finding(self) -> str:
        """The observed value, and the usual one if there is any, as text for a message."""
        return figure(self.observed) + ("" if self.usual is None else f", usually {figure(self.usual)}")


def figure(value: float) -> str:
    """Format a number for a message: to four significant digits, or whole from 1,000 on."""
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
