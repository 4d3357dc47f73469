"""Date arithmetic. Days are ISO strings throughout the project, so they sort chronologically."""

from datetime import date, timedelta


def shift_day(ds: str, days: int) -> str:
    return (date.fromisoformat(ds) + timedelta(days=days)).isoformat()


def days_between(earlier: str, later: str) -> int:
    return (date.fromisoformat(later) - date.fromisoformat(earlier)).days
