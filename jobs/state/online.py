"""The online model, as a night or a refresh has left it, and what it adds to the frozen network's logit.

A key is a hashed feature value that has a weight, and a family is the keys of one field or cross: see `families.py`. An
ad has its own key, and shares those of its attribute values with other ads.
A vector's typical logit is the network's mean logit for it over a few fixed contexts, the typical contexts.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.special import expit
from torch import Tensor

from gme_core.online.keys import AD, AdKeys, KeyLists, family_of
from gme_core.online.weights import LOADING, Weights, predictive_shift
from gme_core.projection import adds_first_number, project_shift, shift_directions, typical_logits
from gme_pipeline.jobs.columns import array_of, indices_in, list_column, list_matrix, ragged_column
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import tensor_of
from gme_pipeline.jobs.state.families import Family, KeyMaker, own_keys
from gme_pipeline.jobs.state.offset import OffsetModel
from gme_pipeline.jobs.state.pending import Pending

# The period that a state is made for: a night's may serve all day, and a refresh's is soon replaced.
NIGHT_HOURS = 24
REFRESH_HOURS = 1
# The values behind a key's hash. Only the key of a cross has a `crossed_value`.
NAMES = pa.schema({"key": pa.uint64(), "value": pa.string(), "crossed_value": pa.string()})
AD_KEYS = pa.schema(
    {
        "key": pa.uint64(),  # the ad's own key
        "shared_keys": pa.list_(pa.uint64()),  # those of the ad's attribute values, then its neighbors' own keys
        "shared_scales": pa.list_(pa.float32()),  # the factor on each of those keys' weights
        "prior_logit": pa.float32(),  # the typical logit of the ad's generated vector
    }
)


@dataclass(frozen=True)
class Intercepts:
    """Constants in logits, which a night measures on its last day's impressions."""

    # How far the trained ads' online logits lie above the ranker's, on average. It is published with the global
    # bias and not in the vectors, so that every published vector is on the scale of the ranker's trained ones.
    anchor: float = 0.0
    # What the keys of the context add to an average impression.
    context: float = 0.0
    # What those keys and the ranker together add to it, beyond the typical contexts.
    rate: float = 0.0
    # The logit of the day's click rate.
    usual: float = 0.0


@dataclass(frozen=True)
class OnlineModel:
    """A frozen model, and the online weights that are added to its logit."""

    model: LoadedModel
    contexts: Tensor  # a few typical ones, in which an ad's logit is defined
    families: list[Family]
    weights: Weights
    names: pa.Table = field(default_factory=NAMES.empty_table)  # the values that the context's keys stand for
    hour: float = 0.0  # the time up to which it has learned, in hours since the Unix epoch
    period_hours: float = NIGHT_HOURS  # how long it is to serve after that
    intercepts: Intercepts = field(default_factory=Intercepts)
    pending: Pending | None = None  # the impressions that await clicks, if those come in files of their own
    offset: OffsetModel | None = None  # the model behind `logit_offset`, if the log has a ranker's scores

    @property
    def attribute_names(self) -> list[str]:
        return [field.name for field in self.model.vocabulary.fields("attribute")]

    @cached_property
    def key_maker(self) -> KeyMaker:
        """Return the maker of the keys of the families that are in use."""
        return KeyMaker.of_used(self.model.vocabulary, self.families, self.weights.priors)

    @property
    def serving_hour(self) -> float:
        """Return the middle of the serving period. Weights decay with time, and are published as they will be then."""
        return self.hour + self.period_hours / 2

    @property
    def published_bias(self) -> float:
        """Return the global bias of the table `weights`. It is 0 if the recipe serves no online weights."""
        recipe = self.model.core.recipe
        if not (recipe.levels or recipe.all_rows):  # these switch on the ads' weights and the context's
            return 0.0
        return self.weights.bias(self.serving_hour) + self.intercepts.anchor

    def key_columns(self, ads: pa.Table, prior_logit: np.ndarray) -> dict[str, pa.Array]:
        """Return the columns `AD_KEYS` for these rows of a catalog, which may have the columns of `with_edges` too."""
        ids = ads["ad_id"].combine_chunks()
        shared = self.key_maker.shared_keys(ads, self.is_trained(ids))
        if "_neighbor_ids" in ads.column_names:
            shared = shared.extended(_neighbor_keys(ads))
        lengths = np.diff(shared.starts)
        return {
            "key": pa.array(own_keys(ids)),
            "shared_keys": ragged_column(lengths, shared.keys),
            "shared_scales": ragged_column(lengths, shared.scales),
            "prior_logit": pa.array(prior_logit, pa.float32()),
        }

    def is_trained(self, ids: pa.Array) -> np.ndarray:
        """Return whether the network has a trained vector for each ad."""
        return indices_in(ids, self.model.ad_ids) >= 0

    def ad_logits(self, ads: AdKeys) -> tuple[np.ndarray, np.ndarray]:
        """Return the typical logit that gives each ad its expected click rate, and that logit's variance."""
        mean, variance = self.weights.ad_logits(ads, self.hour, self.period_hours)
        return mean + predictive_shift(self.intercepts.usual, variance) - self.intercepts.anchor, variance

    def logit_offsets(self, ads: AdKeys) -> np.ndarray:
        """Return what to add to the logit of the logged ranker, or NaN if the log lacks its scores."""
        if not self.offset:
            return np.full(len(ads.own), np.nan)
        neighbor_logit, _ = self.weights.neighbor_prior(ads)
        # The offset model is trained without the neighbors' logit, so its weights never correct it. It is therefore
        # scaled by the ad's loading, which falls from 1 toward 0 as the ad's own clicks come in.
        neighbor_logit *= self.weights.at(ads.own, self.serving_hour)[:, LOADING]
        keys = self.offset.keys_for(ads._replace(prior_logit=ads.prior_logit + neighbor_logit))
        mean, variance = self.offset.weights.ad_logits(keys, self.hour, self.period_hours)
        mean += self.offset.weights.bias(self.serving_hour)
        return mean + predictive_shift(self.intercepts.usual, variance)

    def click_rates(self, typical_logit: np.ndarray) -> np.ndarray:
        """Return the click rates, in the log's average context, of vectors with these typical logits."""
        return expit(typical_logit + self.published_bias + self.intercepts.rate)

    def served_click_rates(self, ad_logit: np.ndarray, unmoved_logit: np.ndarray) -> np.ndarray:
        """Return the click rates of vectors that are moved from their `unmoved_logit` to this model's `ad_logit`.

        Under a recipe that keeps the online weights out of the vectors, they stay at the former.
        """
        return self.click_rates(ad_logit if self.model.core.recipe.levels else unmoved_logit)

    def added_logits(self, rows: pa.Table, attribute_codes: Tensor) -> np.ndarray:
        """Return what the table `weights` adds to the ranker's logit for each impression."""
        keys = self.key_maker.context_keys(rows, attribute_codes.numpy()).lists
        return self.published_bias + self.weights.context_logits(keys, self.serving_hour)

    def unknown_ads(self, ads: pa.Table) -> tuple[Tensor, Tensor]:
        """Return the vectors and codes of ads that no night or refresh has taken in. They get no neighbors."""
        core = self.model.core
        vectors, codes = self.model.generated_alone(ads)
        if not core.recipe.levels:  # the recipe keeps the online weights out of the vectors
            return vectors, codes
        keys = self.keys_of_generated(ads, vectors, codes)
        logit, _ = self.ad_logits(keys)
        shift = torch.from_numpy(logit - keys.prior_logit).float()
        if adds_first_number(core):  # the ranker adds that number straight to the logit, so no gradients are needed
            vectors[:, 0] += shift
            return vectors, codes
        directions = shift_directions(core, vectors, codes, self.contexts)
        return project_shift(core, directions, codes, self.contexts, shift), codes

    def keys_of_generated(self, ads: pa.Table, vectors: Tensor, codes: Tensor) -> AdKeys:
        """Return the keys of these rows of a catalog, with the logits of their generated `vectors` as priors."""
        prior_logit = typical_logits(self.model.core, vectors, codes, self.contexts)
        return ad_keys_in(pa.table(self.key_columns(ads, prior_logit.numpy())))

    def batch_ads(self, ads: pa.Table, codes: np.ndarray, generated: np.ndarray, prior_logit: np.ndarray) -> pa.Table:
        """Return these rows of a catalog as `online_batch` takes them, given their codes and `generated` vectors."""
        columns = {
            "ad_id": ads["ad_id"].combine_chunks(),
            "attributes": list_column(codes),
            "generated": list_column(generated),
            **self.key_columns(ads, prior_logit),
        }
        return self.with_references(pa.table(columns))

    def with_references(self, ads: pa.Table) -> pa.Table:
        """Add each ad's `reference` vector and its typical logit, the `reference_logit`.

        The reference vector is the one with which the ranker computes the effect of each impression's context. It is
        the ad's trained vector, or else its generated one. The warmed-up one has seen the rows to be learned.

        `ads` have `attributes`, `generated` and `prior_logit`. A state's rows also have `start`, which is the trained
        or warmed-up vector, and its typical `logit`.
        """
        core = self.model.core
        embedding_rows = indices_in(ads["ad_id"], self.model.ad_ids)
        is_trained = embedding_rows >= 0
        vectors = list_matrix(ads["generated"], core.ad_vectors.shape[1]).copy()
        vectors[is_trained] = core.ad_vectors.numpy()[embedding_rows[is_trained]]
        logits = array_of(ads["prior_logit"])
        if "start" in ads.column_names:  # a state has that logit already, which saves a pass through the ranker
            is_start_vector = (vectors == array_of(ads["start"])).all(1)
            logits = np.where(is_start_vector, ads["logit"].to_numpy(), logits)
        else:
            codes = tensor_of(ads["attributes"].filter(is_trained))
            logits[is_trained] = typical_logits(core, torch.from_numpy(vectors[is_trained]), codes, self.contexts)
        return ads.append_column("reference", list_column(vectors)).append_column("reference_logit", [logits])


def ad_keys_in(ads: pa.Table) -> AdKeys:
    """Return the keys in the columns `AD_KEYS`, with the neighbors' keys set apart from the attribute values'."""
    starts = np.append(0, pc.list_value_length(ads["shared_keys"]).to_numpy().cumsum())
    keys = pc.list_flatten(ads["shared_keys"]).to_numpy()
    scales = pc.list_flatten(ads["shared_scales"]).to_numpy()
    lists = KeyLists(starts, keys, scales)
    is_neighbor = family_of(keys) == AD
    own = ads["key"].to_numpy()
    return AdKeys(own, lists.where(~is_neighbor), ads["prior_logit"].to_numpy(), lists.where(is_neighbor))


def _neighbor_keys(ads: pa.Table) -> KeyLists:
    """Return the own keys of each ad's neighbors, with the edges' weights as their scales."""
    starts = np.append(0, pc.list_value_length(ads["_neighbor_ids"]).fill_null(0).to_numpy().cumsum())
    ids = ads["_neighbor_ids"].combine_chunks().flatten().dictionary_encode()
    weights = pc.list_flatten(ads["_edge_weights"]).fill_null(0).to_numpy()
    return KeyLists(starts, own_keys(ids.dictionary)[ids.indices.to_numpy()], weights)
