"""Running a table's Great Expectations suites over staged files."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import great_expectations as gx
import pandas as pd
import pyarrow as pa
from great_expectations import expectations as expect
from great_expectations.core.batch_definition import BatchDefinition
from great_expectations.data_context.types.base import ProgressBarsConfig

from gme_pipeline.jobs.gates.limit import Limit, figure
from gme_pipeline.jobs.gates.staged import Staged
from gme_pipeline.jobs.warehouse.manifests import GateResult
from gme_pipeline.schemas.declaration import Table


@dataclass(frozen=True)
class Profile:
    """What a table's files show as a whole."""

    rows: int
    digest: str  # the same for the same rows in any order
    limits: list[Limit]


def profile_of(staged: Staged) -> Profile:
    """Return what no single row can tell: the row count, the digest, and the limits on column types and keys."""
    if not staged.files:
        return Profile(0, "", [])
    table = staged.table
    digest, distinct_keys = staged.digest_and_keys()
    types_by_file = ([*map(_with_nullable_elements, schema.types)] for schema, _ in staged.footers)
    off_schema = sum(types != table.arrow_schema.types for types in types_by_file)
    limits = [Limit.exactly("files with other column types than declared", off_schema, expected=0)]
    if table.key:
        repeats = staged.rows - distinct_keys
        limits.append(Limit.exactly(f"repeats of the key ({', '.join(table.key)})", repeats, expected=0))
    return Profile(staged.rows, digest, limits)


def audit_rows(staged: Staged) -> list[GateResult]:
    """Validate the staged rows against the table's row-wise expectations."""
    if not staged.rows:
        return []
    rows = staged.rows_to_validate().to_pandas(types_mapper=_keep_in_arrow)
    batch = _batch_definition().get_batch({"dataframe": rows})
    return [_row_result(staged.table, result) for result in batch.validate(_suite_for(staged.table)).results]


def audit_limits(table: Table, limits: list[Limit]) -> list[GateResult]:
    """Validate the limits' figures as a table of one row, and return a result for each limit."""
    suite = gx.ExpectationSuite(f"{table.name} as a whole")
    figures = pd.DataFrame({limit.name: [limit.observed] for limit in limits})
    batch = _batch_definition().get_batch({"dataframe": figures})
    for limit in limits:
        suite.add_expectation(
            expect.ExpectColumnValuesToBeBetween(column=limit.name, min_value=limit.minimum, max_value=limit.maximum)
        )
    passed = {_column_of(result): result.success for result in batch.validate(suite).results}
    return [
        GateResult(
            table=table.name,
            expectation=f"expect_column_values_to_be_between({limit.name}: {_describe_range(limit)})",
            seen=limit.finding,
            outcome="passed" if passed[limit.name] else "failed",
        )
        for limit in limits
    ]


def _suite_for(table: Table) -> gx.ExpectationSuite:
    """Return the table's row-wise expectations."""
    expectations: list[expect.Expectation] = []
    for column in table.columns:
        if column.required:
            expectations.append(expect.ExpectColumnValuesToNotBeNull(column=column.name))
        if column.minimum is not None:
            expectations.append(expect.ExpectColumnValuesToBeBetween(column=column.name, min_value=column.minimum))
        if column.allowed:
            expectations.append(expect.ExpectColumnValuesToBeInSet(column=column.name, value_set=[*column.allowed]))
    return gx.ExpectationSuite(table.name, expectations=expectations)


@cache
def _batch_definition() -> BatchDefinition:
    """Return the object through which Great Expectations takes a pandas frame. Its context stores nothing."""
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("staging").add_dataframe_asset("table")
    return asset.add_batch_definition_whole_dataframe("batch")


def _with_nullable_elements(type: pa.DataType) -> pa.DataType:
    """Return the type with nullable list elements. Spark marks them as never null where it can tell."""
    return pa.list_(type.value_type) if pa.types.is_list(type) else type


def _keep_in_arrow(type: pa.DataType) -> pd.ArrowDtype | None:
    """Keep list columns in Arrow's types. A Python object for each list would cost more than all the checks."""
    return pd.ArrowDtype(type) if pa.types.is_list(type) else None


def _column_of(result: Any) -> str:
    return result.expectation_config.kwargs["column"]


def _row_result(table: Table, result: Any) -> GateResult:
    details = result.result
    if "unexpected_count" not in details:
        seen = f"no result: {result.exception_info}"
    elif details["unexpected_count"]:
        seen = f"{details['unexpected_count']} unexpected, such as {details['partial_unexpected_list'][:3]}"
    else:
        seen = "0 unexpected"
    return GateResult(
        table=table.name,
        expectation=f"{result.expectation_config.type}({_column_of(result)})",
        seen=seen,
        outcome="passed" if result.success else "failed",
    )


def _describe_range(limit: Limit) -> str:
    if limit.minimum is not None and limit.minimum == limit.maximum:
        return f"exactly {figure(limit.minimum)}"
    bounds = (("at least", limit.minimum), ("at most", limit.maximum))
    return ", ".join(f"{word} {figure(bound)}" for word, bound in bounds if bound is not None)
