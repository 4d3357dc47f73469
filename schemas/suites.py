"""A table's Great Expectations suite, drawn from its declaration."""

import great_expectations as gx
from great_expectations import expectations as expect

from schemas.declaration import Table


def suite_for(table: Table) -> gx.ExpectationSuite:
    """The row-wise expectations. They hold for a table when they hold for each batch of it."""
    found: list[expect.Expectation] = []
    for column in table.columns:
        if column.required:
            found.append(expect.ExpectColumnValuesToNotBeNull(column=column.name))
        if column.minimum is not None:
            found.append(expect.ExpectColumnValuesToBeBetween(column=column.name, min_value=column.minimum))
        if column.allowed:
            found.append(expect.ExpectColumnValuesToBeInSet(column=column.name, value_set=[*column.allowed]))
    return gx.ExpectationSuite(table.name, expectations=found)
