"""The records that the library reads. Every categorical value is an integer code, local to its field.

A field is one feature. In the shapes, n counts impressions, A ads and N an ad's neighbors. W and C are the numbers of
code columns of the attributes and of the context, and d is the total length of an ad's content vectors, which are dense
inputs such as the embedding of its image or headline.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from scipy import sparse
from torch import Tensor

# Every field reserves these codes.
PADDING = 0  # fills the columns that a short list leaves empty
MISSING = 1  # the row has no value
UNSEEN = 2  # the value is not in the vocabulary
FIRST_KNOWN_CODE = 3  # the vocabulary's values start here


class TooLittleData(ValueError):
    """The training data holds nothing to learn from."""


@dataclass(frozen=True)
class Field:
    """One feature.

    `size` is its number of codes, the three reserved ones included. `width` is its number of code columns, which is
    more than 1 for a list of values.
    """

    name: str
    size: int
    width: int = 1

    def __post_init__(self) -> None:
        if self.size < FIRST_KNOWN_CODE or self.width < 1:
            raise ValueError(f"field {self.name!r} needs a size of at least 3 and a width of at least 1")


@dataclass(frozen=True)
class Layout:
    """The fields of an ad and those of an impression, in column order. For `content`, only the widths matter."""

    attributes: tuple[Field, ...]
    context: tuple[Field, ...]
    content: tuple[Field, ...] = ()


@dataclass(frozen=True)
class Rows:
    """A table of impressions.

    `ad` is int64 [n] and indexes an `Ads`, `context` is int32 [n, C], and `label` is float32 [n].
    """

    ad: Tensor
    context: Tensor
    label: Tensor

    def __post_init__(self) -> None:
        if not len(self.ad) == len(self.context) == len(self.label):
            raise ValueError("ad, context and label must have one entry per row")

    def __len__(self) -> int:
        return len(self.ad)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return Rows(self.ad[index], self.context[index], self.label[index])

    def to(self, device: torch.device) -> "Rows":
        return Rows(self.ad.to(device), self.context.to(device), self.label.to(device))

    def positions(self) -> Tensor:
        """Return for each row how many rows of the same ad come before it."""
        sorted_ads, order = self.ad.sort(stable=True)
        first_row_of_ad = torch.searchsorted(sorted_ads, sorted_ads)
        position = torch.arange(len(sorted_ads), device=sorted_ads.device) - first_row_of_ad
        return torch.empty_like(position).index_copy_(0, order, position)  # back in the rows' own order


@dataclass(frozen=True)
class Ads:
    """A table of ads and their neighbors in the graph.

    `attributes` is int32 [A, W] and holds the codes of their attribute values.
    `neighbors` is int32 [A, N] and holds rows of this same table, best first, or -1 where a neighbor is absent.
    `slot` is int64 [A] and holds the row of the ad's trained vector in the model, or -1 if it has none.
    `content` is float32 [A, d] and holds the ad's content vectors side by side, with NaN where one is missing.
    """

    attributes: Tensor
    neighbors: Tensor
    slot: Tensor
    content: Tensor = dataclasses.field(default_factory=lambda: torch.zeros(0, 0))

    def __post_init__(self) -> None:
        if not self.content.shape[1]:  # without content, each ad still needs its empty row
            object.__setattr__(self, "content", torch.zeros(len(self), 0))
        if not len(self.attributes) == len(self.neighbors) == len(self.slot) == len(self.content):
            raise ValueError("attributes, neighbors, slot and content must have one entry per ad")
        if self.neighbors.numel() and self.neighbors.max() >= len(self):
            raise ValueError(f"neighbors must index the {len(self)} ads, or be -1")

    def __len__(self) -> int:
        return len(self.slot)


@dataclass(frozen=True)
class TrainingData:
    """All that a model learns from.

    Old ads come first in `ads`, in random order, and each one's slot is its row. New ads follow.
    `impressions` [A] and `clicks` [A] are the ads' totals.
    The `shards` train the backbone. Each loads a random sample of the old ads' rows, with the share `negative_rate` of
    the non-clicks.
    `tasks` trains and tests the generator, for which each ad is one meta-learning task. It holds some rows of old and
    new ads, with no downsampling of non-clicks, in random order within an ad.

    The last two are optional, and serve only the regression of clicks on `ads.content`.
    `values` has a row for each ad with all its attribute values, those that have no code included.
    `recency` weights each ad, from 0 to 1, by how lately it was shown.
    """

    layout: Layout
    ads: Ads
    impressions: Tensor
    clicks: Tensor
    shards: Sequence[Callable[[], Rows]]
    tasks: Rows
    negative_rate: float = 1.0
    values: sparse.csr_array | None = None
    recency: Tensor | None = None

    def __post_init__(self) -> None:
        if not 0 < self.negative_rate <= 1:
            raise ValueError(f"negative_rate must be in (0, 1], not {self.negative_rate}")
        if not len(self.ads) == len(self.impressions) == len(self.clicks):
            raise ValueError("impressions and clicks must have one entry per ad")
        if not torch.equal(self.ads.slot[: self.old_ads], torch.arange(self.old_ads)):
            raise ValueError("old ads must come first, each with its row as its slot")
        check_codes(self.ads.attributes, self.layout.attributes)
        check_codes(self.tasks.context, self.layout.context)
        check_content(self.ads.content, self.layout.content)
        check_labels(self.tasks.label)
        if len(self.tasks) and not 0 <= self.tasks.ad.min() <= self.tasks.ad.max() < len(self.ads):
            raise ValueError(f"tasks.ad must index the {len(self.ads)} ads")

    @property
    def old_ads(self) -> int:
        """Return the number of old ads."""
        return int((self.ads.slot >= 0).sum())


def column_fields(fields: Sequence[Field]) -> Tensor:
    """Return for each code column the index of its field."""
    return torch.tensor([index for index, field in enumerate(fields) for _ in range(field.width)], dtype=torch.int64)


def column_offsets(fields: Sequence[Field]) -> Tensor:
    """Return for each code column where its field starts in one table that holds all the fields' values."""
    sizes = torch.tensor([field.size for field in fields], dtype=torch.int64)
    return (sizes.cumsum(0) - sizes)[column_fields(fields)]


def total_width(fields: Sequence[Field]) -> int:
    """Return the number of columns that the fields take side by side."""
    return sum(field.width for field in fields)


def total_size(fields: Sequence[Field]) -> int:
    """Return the number of rows in one table that holds all the fields' values."""
    return sum(field.size for field in fields)


def check_codes(codes: Tensor, fields: Sequence[Field]) -> None:
    """Raise a ValueError unless the codes fit their fields.

    Fields share one table, so a code out of range would silently read another field's value.
    """
    field_of_column = [field for field in fields for _ in range(field.width)]
    if codes.ndim != 2 or codes.shape[1] != len(field_of_column):
        raise ValueError(f"expected {len(field_of_column)} code columns, got the shape {tuple(codes.shape)}")
    if codes.numel():
        for field, low, high in zip(field_of_column, codes.amin(0).tolist(), codes.amax(0).tolist(), strict=True):
            if low < 0 or high >= field.size:
                raise ValueError(f"codes of field {field.name!r} must be from 0 to {field.size - 1}")


def check_content(content: Tensor, fields: Sequence[Field]) -> None:
    width = total_width(fields)
    if content.shape[1] != width:
        raise ValueError(f"expected {width} columns of content, got {content.shape[1]}")


def check_labels(label: Tensor) -> None:
    if not ((label == 0) | (label == 1)).all():
        raise ValueError("labels must be 0 or 1")
