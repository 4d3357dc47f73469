"""Making a vector, inside a server, for an ad that no refresh has seen."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from gme_pipeline.jobs.errors import PipelineError, nothing_published
from gme_pipeline.jobs.features.encoder import with_vectors
from gme_pipeline.jobs.models.loaded import load_model
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources import patterns
from gme_pipeline.jobs.sources.normal_form import normalize
from gme_pipeline.jobs.state.serving import embed_unknown, unknown_features
from gme_pipeline.jobs.state.stored import load_online_model
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.published import feature_names
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.declaration import FEATURE_TYPES
from gme_pipeline.schemas.sources import LONGEST_VALUE, Feature, Features, Source, text_column_of

# Loading takes no lock, so a refresh may replace the files meanwhile.
LOAD_ATTEMPTS = 3


class Embedder:
    """The serving model and its online weights, as they were when this was made."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        store = FeatureStore(Night(settings, ds="").warehouse)  # no date is needed to open the warehouse
        for attempt in range(1, LOAD_ATTEMPTS + 1):
            nights = store.nights()
            if not nights:
                raise nothing_published(settings.warehouse)
            night = Night(settings, nights[-1])
            record = store.state(nights)
            try:
                self._online = load_online_model(night, record.latest) if record else None
                break
            except PipelineError:
                if attempt == LOAD_ATTEMPTS:
                    raise
        self._model = self._online.model if self._online else load_model(night, store.model_version(night.ds))
        self.model_version = self._model.version
        # A first call, on a made-up ad, builds the lookup tables and loads any encoder. "0" parses as any type.
        self.vector(dict.fromkeys(settings.ads.embedded_attributes, "0"))

    def vector(self, attributes: Mapping[str, Any]) -> np.ndarray:
        """Return the vector of an ad with these attributes, by their names in the settings. Any left out is missing."""
        ad = self._parse_attributes(attributes)
        vectors, _ = embed_unknown(self._model, self._online, ad)
        return vectors[0].numpy()

    def features(self, attributes: Mapping[str, Any]) -> dict[str, float | None]:
        """Return `click_rate`, `logit_offset` and the other numbers of `current`, for an ad that is not in it yet."""
        if not self._online:
            raise PipelineError("The serving night has no online model yet. Run `gme refresh`.")
        rows = unknown_features(self._online, self._parse_attributes(attributes))
        return rows.select(feature_names(self._online.attribute_names)).to_pylist()[0]

    def codes(self, attributes: Mapping[str, Any]) -> np.ndarray:
        """Return an ad's attributes as the vocabulary's integer codes, which the exported ranker takes."""
        return self._model.vocabulary.encode("attribute", self._parse_attributes(attributes, with_content=False))[0]

    def added_logit(self, context: Mapping[str, Any], attributes: Mapping[str, Any], ad_id: str = "") -> float:
        """Return what the table `weights` adds to the ranker's logit for one impression of any ad.

        `context` has the log's and the user's features, by their names in the settings.
        """
        settings = self._settings
        columns = _parse_columns(context, settings.context_features, "a feature", self._source_of_feature)
        row = pa.table({"ad_id": [normalize(ad_id, settings.impressions.whole_numbers)], **columns})
        codes = torch.from_numpy(self.codes(attributes))[None]
        return float(self._online.added_logits(row, codes)[0]) if self._online else 0.0

    def _source_of_feature(self, name: str) -> Source:
        users = self._settings.users
        return users if users and name in users.features else self._settings.impressions

    def _parse_attributes(self, attributes: Mapping[str, Any], with_content: bool = True) -> pa.Table:
        """Return the attributes as one row of a catalog. Texts get their vectors only `with_content`."""
        declared = self._settings.ads.attributes
        source = self._settings.ads if self._settings.ads.path else self._settings.impressions
        columns = {"ad_id": pa.array([""]), **_parse_columns(attributes, declared, "an attribute", lambda _: source)}
        for name, given in attributes.items():
            if declared[name].encoder and with_content:
                columns[text_column_of(name)] = pa.array([_text(given, source)[:LONGEST_VALUE] or None], pa.string())
        return with_vectors(self._settings, pa.table(columns))


def _parse_columns(
    fields: Mapping[str, Any], declared: Features, kind: str, source_of: Callable[[str], Source]
) -> dict[str, pa.Array]:
    """Parse each given field into a column of one row. `kind` names such a field in error messages."""
    columns = {}
    for name, given in fields.items():
        if name not in declared:
            raise PipelineError(f"'{name}' is not {kind}. The settings have: {', '.join(declared)}.")
        try:
            value = _parse_value(given, declared[name], source_of(name))
        except (TypeError, ValueError):
            raise PipelineError(f"'{name}' is a {declared[name].type}, which {given!r:.80} is not.") from None
        columns[name] = pa.array([value], FEATURE_TYPES[declared[name].type])
    return columns


def _parse_value(given: Any, feature: Feature, source: Source) -> Any:
    """Parse one field's value as `sources/values.py` parses it in a file."""
    is_list = isinstance(given, list | tuple | np.ndarray)
    is_empty = len(given) == 0 if is_list else not _text(given, source)
    if is_empty:
        return None
    if feature.type == "number":
        return float(given) if math.isfinite(float(given)) else None
    if feature.type == "vector":
        return np.asarray_chkfinite(given if is_list else json.loads(given), np.float32).ravel()
    if isinstance(given, Mapping) or (is_list and feature.type == "category"):
        raise TypeError
    text = " ".join(_text(value, source) for value in given) if is_list else _text(given, source)
    if feature.type == "category":
        return text[:LONGEST_VALUE]
    if feature.type == "text":
        pieces = _words(text.lower())
    else:
        pieces = list(given) if is_list else _list_values(text, feature.separator)
    values = (_text(piece, source)[:LONGEST_VALUE] for piece in pieces)
    distinct = list(dict.fromkeys(filter(None, values)))
    return distinct[: feature.max_values] or None


def _words(text: str) -> list[str]:
    """Split a text into runs of letters, marks and digits. A script without spaces gives pairs of characters."""
    spaced_text = re.sub(patterns.UNSPACED_RUN, " ", text)
    runs = groupby(spaced_text, lambda character: unicodedata.category(character)[0] in "LMN")  # letter, mark, number
    return ["".join(run) for is_word, run in runs if is_word] + re.findall(patterns.UNSPACED_PAIR, text)


def _list_values(text: str, separator: str) -> list[Any]:
    """Split a text into a list's values. It may be JSON, a list as Python or a database prints it, or plain values."""
    with suppress(ValueError):
        if text.startswith("["):
            return json.loads(text)
    if not re.match(patterns.PRINTED_LIST, text):
        return text.split(separator)
    inside_brackets = text[1:-1]
    if re.match(patterns.SPACED_NUMBERS, inside_brackets):
        return inside_brackets.split()
    values = re.findall(patterns.printed_value(separator), inside_brackets)
    unquoted = r"\2"  # the group between the quotes
    return [re.sub(patterns.QUOTED, unquoted, value) for value in values if value not in patterns.NO_VALUE]


def _text(value: Any, source: Source) -> str:
    """Return a value as the normalized text that a file would have for it, which is empty if it is missing."""
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            value = None
        elif value.is_integer():
            value = int(value)
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else normalize(str(value), source.whole_numbers)
