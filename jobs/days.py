"""Date arithmetic. Days are ISO strings throughout the project, so they sort chronologically."""

from datetime import date, datetime, timedelta

WHOLE_DAY_HOURS = 25  # enough for the day on which the clocks go back


def shift_day(ds: str, days: int) -> str:
    return (date.fromisoformat(ds) + timedelta(days=days)).isoformat()


def days_between(earlier: str, later: str) -> int:
    return (date.fromisoformat(later) - date.fromisoformat(earlier)).days


def hour_of(time: datetime) -> float:
    """Return a time as hours since the Unix epoch, which is the online model's clock."""
    return time.timestamp() / 3600
