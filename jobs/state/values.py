"""The values of one field in some rows, from which the online model's keys are made.

A key is a hash of a value. Its scale is the factor by which its weight enters a row's logit.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.columns import positions_in_groups
from gme_pipeline.jobs.features.vocabulary import FIRST_KNOWN_CODE, FieldVocabulary, bucket_labels

# Stands for an attribute that an ad lacks. No stored value is blank.
NO_VALUE = ""

# Hashes or keys, and their scales. Both have the shape [rows, width].
KeyBlock = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Values:
    """One field of some rows, dictionary-encoded.

    `labels` are the distinct values. `indices` has the shape [rows, width], indexes them, and is padded with -1.
    """

    labels: pa.Array
    indices: np.ndarray

    @classmethod
    def of_column(cls, column: pa.Array) -> "Values":
        """Return the values in a column of text, or of lists of text."""
        if not pa.types.is_list(column.type):
            encoded = column.dictionary_encode()
            return cls(encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()[:, None])
        encoded = column.flatten().dictionary_encode()
        row = pc.list_parent_indices(column).to_numpy()
        position = positions_in_groups(row)  # of each value within its list
        indices = np.full((len(column), position.max(initial=0) + 1), -1)
        indices[row, position] = encoded.indices.to_numpy()
        return cls(encoded.dictionary, indices)

    @classmethod
    def of_codes(cls, field: FieldVocabulary, codes: np.ndarray) -> "Values":
        """Return the values behind a field's columns of the ranker's codes. One outside the vocabulary has no key."""
        labels = field.values
        if field.type == "number":
            labels = pa.array(bucket_labels(field.values.to_pylist()), pa.string())
        label_indices = np.maximum(codes - FIRST_KNOWN_CODE, -1)  # -1 for padding, and for a missing or unseen value
        used, indices = np.unique(label_indices, return_inverse=True)
        # If -1 occurs, it sorts first. Skipping it and counting from the next entry gives its places -1 again.
        skipped = int((used < 0).sum())
        return cls(labels.take(used[skipped:]), indices.reshape(codes.shape) - skipped)

    @classmethod
    def of_field(cls, field: FieldVocabulary, rows: pa.Table) -> "Values":
        """Return a field's values as the rows have them. A number stands for its bucket."""
        if field.type == "number" or field.name not in rows.column_names:
            return cls.of_codes(field, field.encode(rows))
        return cls.of_column(rows[field.name].combine_chunks())

    def or_no_value(self) -> "Values":
        """Return these values with `NO_VALUE` in each row that has none."""
        indices = self.indices.copy()
        indices[indices[:, 0] < 0, 0] = len(self.labels)
        return Values(pa.concat_arrays([self.labels, pa.array([NO_VALUE])]), indices)

    def hashes_and_scales(self) -> KeyBlock:
        """Return each value's hash and scale, in the shape of `indices`.

        A row's scales have a sum of squares of 1, so that a long list weighs no more than a short one.
        """
        is_value = self.indices >= 0
        scales = is_value / np.sqrt(np.maximum(is_value.sum(1, keepdims=True), 1))
        hashes = np.append(hash_texts(self.labels), np.uint64(0))  # the padding index of -1 picks this last 0
        return hashes[self.indices], scales


def hash_texts(texts: pa.Array) -> np.ndarray:
    return pd.util.hash_array(texts.to_numpy(zero_copy_only=False), categorize=False)
