"""The online model's features, for one frozen model.

A key is a 64-bit hash of one value, such as a brand, and has one weight. A family is all the keys of one field or
cross. They share a prior, and the family's number, which is its index in the list, is in their top bits.
A key's scale is the factor by which its weight enters a row's logit.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_core.online.keys import AD, KeyLists, family_of, hash_numbers, hash_pairs, keys_of
from gme_core.online.weights import families_in_use
from gme_pipeline.jobs.columns import indices_in
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.state.values import KeyBlock, Values, hash_texts

AD_ID = "ad_id"
ATTRIBUTE_PREFIX = "ad."
# A context field with no more values than this is crossed with the ad and its attributes.
MOST_COARSE_VALUES = 100
# Tuning tries each cross in turn, so this bounds its time on a log with many fields.
MOST_CROSSES = 64

AdKind = Literal["age", "ad", "attribute", "parts", "trained"]
Kind = AdKind | Literal["bias", "context", "activity", "cross", "attribute cross", "unused"]


class Family(NamedTuple):
    """The keys of one field, or of the cross of two. The kinds are:

    - `bias`, `age` and `ad`: the global bias, the ranges of an ad's age, and the ad's ID.
    - `attribute` and `parts`: an attribute's whole value, and each word or entry of it.
    - `trained`: whether the ranker was trained on the ad, since the generator errs differently on such ads.
    - `context`: the values of a field of the context, which may be the user.
    - `activity`: the ranges of the user's number of impressions so far.
    - `cross` and `attribute cross`: a context field with another or with the ad's ID, and with an attribute.
    - `unused`: a placeholder that keeps the later families' numbers if the log has no user.
    """

    kind: Kind
    field: str = ""
    crossed_field: str = ""

    @property
    def is_cross(self) -> bool:
        return bool(self.crossed_field)

    @property
    def is_of_context(self) -> bool:
        """Return whether its keys depend on the impression, so that their weights cannot go into an ad's vector."""
        return self.kind == "context" or self.is_cross

    def is_keyed_by(self, context_field: str | None) -> bool:
        """Return whether this is the family of that context field, or a cross whose first field it is."""
        return self.is_of_context and self.field == context_field

    @property
    def crossed_name(self) -> str:
        """Return the crossed field's name in the table `weights`.

        An attribute gets a prefix, since it may have the name of a context field.
        """
        return ATTRIBUTE_PREFIX + self.crossed_field if self.kind == "attribute cross" else self.crossed_field


def fixed_families(user: str | None) -> list[Family]:
    """List the families that every model has, in the order in which `gme_core/online/keys.py` numbers them."""
    user_family = Family("context", user) if user else Family("unused")
    return [Family("bias"), Family("age"), Family("ad"), user_family, Family("activity")]


def families_for(vocabulary: Vocabulary, user: str | None, user_features: set[str], has_context: bool) -> list[Family]:
    """List every family that may be of use. Tuning switches off those that are not.

    `user` is the field that identifies the user, and `user_features` are the fields that the users' file adds.
    """
    families = fixed_families(user if has_context else None)
    for field in vocabulary.fields("attribute"):
        if field.type in ("text", "list"):
            families.append(Family("parts", field.name))
        families.append(Family("attribute", field.name))
    families.append(Family("trained"))
    if has_context:
        families += [Family("context", field.name) for field in vocabulary.fields("context") if field.name != user]
        families += _crosses(vocabulary, user, user_features)[:MOST_CROSSES]
    return families


def _crosses(vocabulary: Vocabulary, user: str | None, user_features: set[str]) -> list[Family]:
    """List the crosses that tuning may switch on, the most promising first."""
    attributes = [field.name for field in vocabulary.fields("attribute") if field.type != "text"]
    context_fields = [field for field in vocabulary.fields("context") if field.name != user and field.type != "text"]
    logged = [field.name for field in context_fields if field.name not in user_features]
    coarse = [
        field.name for field in context_fields if field.type != "list" and len(field.values) <= MOST_COARSE_VALUES
    ]
    crosses = []
    if user:
        crosses += [Family("attribute cross", user, name) for name in attributes]
        crosses += [Family("cross", user, name) for name in logged]
    crosses += [Family("cross", name, AD_ID) for name in coarse]
    crosses += [
        Family("attribute cross", name, attribute) for name in coarse if name in logged for attribute in attributes
    ]
    return crosses


def own_keys(ids: pa.Array) -> np.ndarray:
    """Return the key of each ad's own effect."""
    return keys_of(AD, hash_texts(ids))


@dataclass(frozen=True)
class KeyMaker:
    """The maker of ads' and impressions' keys in the `families`, which are given by their numbers."""

    vocabulary: Vocabulary
    families: dict[int, Family]

    @classmethod
    def of_used(cls, vocabulary: Vocabulary, families: list[Family], priors: np.ndarray) -> "KeyMaker":
        """Return a key maker without the families that tuning has switched off."""
        is_used = families_in_use(priors)
        return cls(vocabulary, {number: family for number, family in enumerate(families) if is_used[number]})

    def shared_keys(self, ads: pa.Table, is_trained: np.ndarray) -> KeyLists:
        """Return the keys that these rows of a catalog may share with other ads."""
        fields = {field.name: field for field in self.vocabulary.fields("attribute")}
        blocks = []
        for number, (kind, name, _) in self.families.items():
            if kind == "trained":
                blocks.append((keys_of(number, hash_numbers(is_trained))[:, None], np.ones((len(ads), 1))))
            elif kind in ("attribute", "parts"):
                values = Values.of_field(fields[name], ads)
                if kind == "attribute" and name in ads.column_names and pa.types.is_list(ads[name].type):
                    # A list's whole value is its entries, joined.
                    values = Values.of_column(pc.binary_join(ads[name], " ").combine_chunks())
                hashes, scales = values.or_no_value().hashes_and_scales()
                blocks.append((keys_of(number, hashes), scales))
        return KeyLists.from_blocks(len(ads), blocks)

    def context_keys(self, rows: pa.Table, attribute_codes: np.ndarray) -> "ContextKeys":
        """Return the keys of impressions. `attribute_codes` has the codes of each row's ad."""
        families = {number: family for number, family in self.families.items() if family.is_of_context}
        needed_fields = {name for family in families.values() for name in (family.field, family.crossed_name)}
        values = {AD_ID: Values.of_column(rows[AD_ID].combine_chunks())} if AD_ID in needed_fields else {}
        for field in self.vocabulary.fields("context"):
            if field.name in needed_fields:
                values[field.name] = Values.of_field(field, rows)
        codes = self.vocabulary.codes_by_field("attribute", attribute_codes)
        for field in self.vocabulary.fields("attribute"):
            if ATTRIBUTE_PREFIX + field.name in needed_fields:
                values[ATTRIBUTE_PREFIX + field.name] = Values.of_codes(field, codes[field.name])
        return ContextKeys(len(rows), families, values)


class ContextKeys:
    """The keys of some impressions' context and crosses, and the values that each stands for."""

    def __init__(self, count: int, families: dict[int, Family], values: dict[str, Values]) -> None:
        self.families = families
        self.values = values
        hashed = {name: field.hashes_and_scales() for name, field in values.items()}
        self.blocks: dict[int, KeyBlock] = {}
        for number, family in families.items():
            hashes, scales = hashed[family.field]
            if family.is_cross:  # the first field of a cross has a single value per row
                crossed_hashes, crossed_scales = hashed[family.crossed_name]
                hashes = hash_pairs(hashes, crossed_hashes)
                scales = scales * crossed_scales
            self.blocks[number] = keys_of(number, hashes), scales
        self.lists = KeyLists.from_blocks(count, [*self.blocks.values()])

    def names_of(self, wanted: np.ndarray) -> list[pa.Table]:
        """Return tables of each `wanted` key that these impressions have, with its `value` and `crossed_value`."""
        tables = []
        wanted_family = family_of(wanted)
        for number in self.blocks.keys() & np.unique(wanted_family).tolist():
            family = self.families[number]
            keys, scales = self.blocks[number]
            row, column = scales.nonzero()  # a scale of 0 marks padding
            first_occurrence = indices_in(pa.array(wanted[wanted_family == number]), pa.array(keys[row, column]))
            row = row[first_occurrence]
            column = column[first_occurrence]
            field = self.values[family.field]
            if crossed := self.values.get(family.crossed_name):
                labels = field.labels.take(field.indices[row, 0]), crossed.labels.take(crossed.indices[row, column])
            else:
                labels = field.labels.take(field.indices[row, column]), pa.nulls(len(row), pa.string())
            tables.append(pa.table([keys[row, column], *labels], names=["key", "value", "crossed_value"]))
        return tables
