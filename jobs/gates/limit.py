"""A figure about a whole table, and the range it must be in."""

from dataclasses import dataclass, replace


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

    def of_day(self, day: str) -> "Limit":
        return replace(self, name=f"{self.name} on {day}")

    @property
    def holds(self) -> bool:
        return (self.minimum is None or self.seen >= self.minimum) and (
            self.maximum is None or self.seen <= self.maximum
        )

    @property
    def finding(self) -> str:
        return figure(self.seen) + ("" if self.usual is None else f", usually {figure(self.usual)}")


def figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
