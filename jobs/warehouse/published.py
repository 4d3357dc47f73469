"""A state's ads as the rows that `current`, `history` and Feast publish."""

import numpy as np
import pyarrow as pa

from gme_pipeline.jobs.columns import list_matrix
from gme_pipeline.schemas.tables import HISTORY, effect_column, with_effects

# These describe a row, and are no use to a ranker.
METADATA_COLUMNS = ("ad_id", "source", "model_version", "as_of")


def feature_names(attributes: list[str]) -> list[str]:
    """Return the published columns that hold one number for each ad."""
    numbers = HISTORY.without("embedding", *METADATA_COLUMNS)
    return with_effects(numbers, attributes).arrow_schema.names


def published_rows(ads: pa.Table, model_version: str, attributes: list[str]) -> pa.Table:
    """Return rows of `history` for these rows of a state, whose model has these `attributes`."""
    columns = {name: ads[name] for name in HISTORY.without("model_version").arrow_schema.names}
    columns["model_version"] = pa.repeat(model_version, len(ads))
    effects = list_matrix(ads["attribute_effects"], len(attributes))
    # An attribute's effect is its part in the logit of the ad's prior click rate. Each gets a column of its own.
    for attribute, effect in zip(attributes, effects.T, strict=True):
        name = effect_column(attribute)
        columns[name] = columns.get(name, 0) + effect  # two attributes' names may differ only in punctuation
    schema = with_effects(HISTORY, attributes).arrow_schema
    for field in schema:
        if pa.types.is_floating(field.type):  # `from_pandas` turns NaN into null
            columns[field.name] = pa.array(np.asarray(columns[field.name]), from_pandas=True)
    return pa.table(columns).select(schema.names).cast(schema)
