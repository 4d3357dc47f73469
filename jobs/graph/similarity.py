"""How alike two ads are: the sum over their attributes of the attribute's weight times their cosine in it.

The weights are learned from the click rates of the ads that have been shown, and add up to 1.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from gme_pipeline.jobs.columns import indices_in, list_column, ragged_column, rows_and_values
from gme_pipeline.jobs.features.content import matrix_of
from gme_pipeline.jobs.features.vocabulary import bucket_labels, quantile_edges
from gme_pipeline.schemas.sources import Features
from gme_pipeline.schemas.tables import ATTRIBUTE_WEIGHTS

# A word or list entry counts by the logarithm of its rarity, and none counts as rarer than this.
RAREST_SHARE = 1e-3


@dataclass(frozen=True)
class Attribute:
    """How ads are compared in one attribute. It is one row of the table `attribute_weights`."""

    attribute: str
    type: str
    weight: float = 1.0
    bucket_edges: list[float] = field(default_factory=list)  # for a number: its buckets' lower ends
    center: list[float] = field(default_factory=list)  # for a vector: the mean over the ads
    common_values: list[str] = field(default_factory=list)  # for a text or a list: those above `RAREST_SHARE`
    rarities: list[float] = field(default_factory=list)  # the inverse document frequency of each of those

    @classmethod
    def of_sample(cls, name: str, type: str, ads: pa.Table) -> "Attribute":
        """Measure a number's buckets, a vector's center or the rarities of words on these ads. The weight stays 1."""
        column = ads[name].drop_null()
        if type == "number":
            return cls(name, type, bucket_edges=quantile_edges(column.to_numpy()))
        if type == "category" or not len(column):
            return cls(name, type)
        if type == "vector":
            vectors = matrix_of(ads, name, len(column[0]))
            return cls(name, type, center=np.nanmean(vectors, 0).tolist())
        counts = pa.Table.from_struct_array(pc.list_flatten(column).value_counts()).sort_by("values")
        common = counts.filter(pc.field("counts") > RAREST_SHARE * len(ads))
        rarities = np.log1p(len(ads) / common["counts"].to_numpy()).astype(np.float32)
        return cls(name, type, common_values=common["values"].to_pylist(), rarities=rarities.tolist())

    def values(self, ads: pa.Table) -> tuple[np.ndarray, pa.Array, np.ndarray]:
        """Return the ad's row, the label `attribute=value` and the scale of each value that the ads hold.

        The squares of one ad's scales add up to the attribute's weight, so a dot product is a weighted cosine.
        """
        name = self.attribute
        column = ads[name].combine_chunks() if name in ads.column_names else pa.nulls(0, pa.string())
        rows, values = rows_and_values(column)
        if self.type == "number":
            edges = self.bucket_edges or [-np.inf]
            buckets = np.searchsorted(edges, values.cast(pa.float64()).to_numpy(), side="right") - 1
            values = pa.array(bucket_labels(edges)).take(buckets)
        common_index = indices_in(values, pa.array(self.common_values, pa.string()))
        # The index -1, of a value that is not common, picks the highest rarity.
        rarity = np.append(self.rarities, np.log1p(1 / RAREST_SHARE))[common_index]
        scales = np.sqrt(self.weight * rarity / np.bincount(rows, rarity)[rows])
        labels = pc.binary_join_element_wise(f"{name}=", values, "")  # the last argument is the separator
        return rows, labels, scales

    def vectors(self, ads: pa.Table) -> np.ndarray:
        """Return each ad's direction from the center, times the root of the weight, or zeros if it has no vector."""
        if not self.center:
            return np.zeros((len(ads), 0), np.float32)
        centered = np.nan_to_num(matrix_of(ads, self.attribute, len(self.center)) - np.array(self.center, np.float32))
        lengths = np.linalg.norm(centered, axis=1, keepdims=True)
        return centered * (self.weight**0.5 / np.maximum(lengths, 1e-12))


@dataclass(frozen=True)
class Similarity:
    """The attributes by which ads are compared, each with its weight."""

    attributes: Sequence[Attribute]

    @classmethod
    def learn(cls, attributes: Features, ads: pa.Table) -> "Similarity":
        """Learn the weights from earlier ads, which have their attributes, `_impressions`, `_clicks` and `_recency`."""
        from gme_core.ad_effects import observe, variance_components  # here, so that executors do not load torch

        unweighted = [Attribute.of_sample(name, feature.type, ads) for name, feature in attributes.items()]
        # Each attribute has a design matrix, and its weight is its share of the variance in the ads' logits.
        design_matrices = [
            attribute.vectors(ads) if attribute.type == "vector" else value_matrix(cls([attribute]).describe(ads))
            for attribute in unweighted
        ]
        counts = (ads[name].to_numpy() for name in ("_impressions", "_clicks", "_recency"))
        variances = variance_components(design_matrices, observe(*counts))
        weights = (variances / variances.sum()).round(6).tolist()
        return cls([replace(attribute, weight=weight) for attribute, weight in zip(unweighted, weights, strict=True)])

    @classmethod
    def from_table(cls, table: pa.Table) -> "Similarity":
        return cls([Attribute(**row) for row in table.to_pylist()])

    def to_table(self) -> pa.Table:
        rows = [asdict(attribute) for attribute in self.attributes]
        return pa.Table.from_pylist(rows, ATTRIBUTE_WEIGHTS.arrow_schema)

    def describe(self, ads: pa.Table) -> pa.Table:
        """Return each ad's `values` with their `scales`, and its `vector`. Similarity is the dot product of those."""
        by_attribute = [attribute.values(ads) for attribute in self.attributes if attribute.type != "vector"]
        # An empty entry lets the concatenations work when no attribute has values.
        by_attribute.append((np.zeros(0, np.int64), pa.array([], pa.string()), np.zeros(0)))
        rows, labels, scales = zip(*by_attribute, strict=True)
        ad_of_value = np.concatenate(rows)
        order = ad_of_value.argsort(stable=True)
        lengths = np.bincount(ad_of_value, minlength=len(ads))
        vectors = [attribute.vectors(ads) for attribute in self.attributes]
        columns = {
            "ad_id": ads["ad_id"],
            "values": ragged_column(lengths, pa.concat_arrays(labels).take(order)),
            "scales": ragged_column(lengths, np.concatenate(scales, dtype=np.float32)[order]),
            "vector": list_column(np.hstack([np.zeros((len(ads), 0), np.float32), *vectors])),
        }
        return pa.table(columns)


def distinct_values(described: pa.Table) -> pa.Array:
    return pc.unique(pc.list_flatten(described["values"])).sort()


def value_matrix(described: pa.Table, values: pa.Array | None = None) -> sparse.csr_array:
    """Return the ads' scales as a sparse matrix with a column for each of the `values`.

    `described` comes from `Similarity.describe`. By default, the `values` are all that its ads hold.
    """
    values = distinct_values(described) if values is None else values
    value_lists = described["values"].combine_chunks()
    columns = pc.index_in(value_lists.flatten(), values).fill_null(-1).to_numpy()
    rows = pc.list_parent_indices(value_lists).to_numpy()
    is_known = columns >= 0
    scales = pc.list_flatten(described["scales"]).to_numpy()[is_known]
    coordinates = rows[is_known].astype(np.int32), columns[is_known]
    return sparse.csr_array((scales, coordinates), shape=(len(described), len(values)))


def vector_matrix(described: pa.Table) -> np.ndarray:
    return pc.list_flatten(described["vector"]).to_numpy().reshape(len(described), -1)
