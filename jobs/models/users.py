"""Giving impressions their users' features, outside Spark."""

from duckdb import DuckDBPyConnection, DuckDBPyRelation

from jobs.night import Night
from jobs.warehouse.duck import quoted
from schemas.tables import USERS


def join_users(night: Night, connection: DuckDBPyConnection, rows: DuckDBPyRelation) -> DuckDBPyRelation:
    if not (users := night.settings.users):
        return rows
    table = connection.from_arrow(night.dataset(USERS.with_fields(users.features)))
    return rows.join(table, f"{quoted(users.id)} = _id", how="left")
