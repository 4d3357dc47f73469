"""Converts a state of format 2 to format 3.

Each ad's published logit becomes its prior, with the certainty that it had. The effects of attribute values become the
weights from which later ads start. The next night replays the history, and so replaces all of this.

In format 3, a key names one weight, and a family is the keys of one field. A snapshot lists a state's files: the
`blocks` of ads, and the `outlook`, which has the arrays that all ads share. Format 2 used these names:

- `logit` is that of an ad's vector before it was moved, and `level` is what the ad's effects added to its logit.
- `unlearned` is the part of `logit` that came from clicks that `level` counted too.
- `born` is the hour of an ad's first impression, or infinity if it had none.
- `traits.*` describes the attribute values: their keys, their fields (`kinds`), and each field's prior variance.
- `levels.*` has the `effects` and their `posterior` variances. `newborn` is the age effect of an ad yet to be shown.
- `cells.*` has the counts of impressions (`rows`) and of clicks.
"""

import json

import numpy as np
import pyarrow as pa

from gme_core.online.keys import AD, BIAS, BIAS_KEY, FIRST_FAMILY, hash_numbers, keys_of
from gme_pipeline.jobs.days import hour_of
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.state.effects import Effects
from gme_pipeline.jobs.state.families import fixed_families, own_keys
from gme_pipeline.jobs.state.online_files import POSTERIOR
from gme_pipeline.jobs.state.record import COLUMNS
from gme_pipeline.jobs.warehouse.models import VOCABULARY_FILE, Models
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.schemas.tables import VOCABULARY

FORMAT_3 = pa.schema(field for field in COLUMNS if field.name not in ("clicks", "generated", *Effects._fields))
Arrays = dict[str, np.ndarray]
# Format 2 numbered its effects: three for all ads, one for each field's unknown values, and then the values'.
EFFECTS_OF_ALL_ADS = 3
# The published logits were calibrated, so the global bias starts nearly certain.
BIAS_VARIANCE = 0.01
HALF_LIFE_HOURS = 24


class Converter:
    """A converter for the snapshots of one folder, which may share files."""

    def __init__(self, folder: StateFolder) -> None:
        self.folder = folder
        self.blocks: dict[str, str] = {}  # the converted file's name, by the original's
        self.snapshots: dict[str, Snapshot] = {}  # the converted ones, by ID

    def convert(self, old: Snapshot) -> Snapshot:
        """Return the snapshot in format 3.

        A damaged state is returned as it is. Whoever opens it is told to run its night again, as before.
        """
        if old.weights:  # a migration that was cut short has converted it
            return old
        if old.id not in self.snapshots:
            try:
                self.snapshots[old.id] = self._convert_snapshot(old)
            except (PipelineError, FileNotFoundError):
                return old
        return self.snapshots[old.id]

    def _convert_snapshot(self, old: Snapshot) -> Snapshot:
        arrays = self.folder.arrays(old.outlook)
        hour = hour_of(old.as_of)
        ad_tables = []
        for name, block in zip(old.blocks, self.folder.blocks(old.blocks), strict=True):
            ads = _convert_block(block)
            ad_tables.append(ads.select(["key", "prior_logit", "variance", "born", "logit", "unlearned"]))
            if name not in self.blocks:
                self.blocks[name] = self.folder.write_block(ads.select(FORMAT_3.names).cast(FORMAT_3))
        ads = pa.concat_tables(ad_tables)

        attribute_families = self._attribute_families(old.model_version)
        # Each family has a prior variance: the fixed ones, the attributes', and last the flag `trained`.
        variances = np.concatenate([np.zeros(FIRST_FAMILY), arrays["traits.variances"], [BIAS_VARIANCE]])
        variances[[BIAS, AD]] = BIAS_VARIANCE, float(arrays["levels.own_variance"])
        metadata = {
            "families": [*fixed_families(None), *attribute_families, ["trained"]],
            "hour": hour,
            "period_hours": 1 if old.parent else 24,  # only a refresh's snapshot has a parent
            "offsets": {"rate": float(arrays["offset"])},
        }
        parameters = {
            # The columns are the variances of a weight's lasting and fading parts, and the latter's half-life.
            "priors": np.array([[variance, 0, HALF_LIFE_HOURS] for variance in variances]),
            "contexts": arrays["contexts"],
            "covariance": arrays["covariance"],
        }
        if "delay.shares" in arrays:
            metadata |= {"rate": float(arrays["delay.rate"]), "counted_until": hour}
            parameters |= _convert_pending_rows(arrays, ads)
        parameters["described"] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
        changes = {
            "blocks": [self.blocks[name] for name in old.blocks],
            "outlook": self.folder.write_arrays(parameters),
            "weights": self.folder.write_rows([_convert_weights(arrays, ads, hour)]),
            "serves_trained_vectors": True,
        }
        return old.model_copy(update=changes)

    def _attribute_families(self, version: str) -> list[list[str]]:
        """Return the key family of each of format 2's attribute fields ("kinds" in its files), in their order."""
        warehouse = self.folder.warehouse
        table = warehouse.read(VOCABULARY, [f"{Models(warehouse).folder(version)}/{VOCABULARY_FILE}"])
        family_types = {
            "number": [],
            "category": ["attribute"],
            "text": ["parts", "attribute"],
            "list": ["parts", "attribute"],
        }
        fields = Vocabulary.from_table(table).fields("attribute")
        return [[family_type, field.name] for field in fields for family_type in family_types[field.type]]


def _convert_block(block: pa.Table) -> pa.Table:
    """Return a block of format 2 with the columns added that format 3 needs."""
    logit = block["logit"].to_numpy() - block["unlearned"].to_numpy() + block["level"].to_numpy()
    columns = {name: block[name] for name in block.column_names} | {
        "key": own_keys(block["ad_id"].combine_chunks()),
        "shared_keys": pa.repeat(pa.scalar([], pa.list_(pa.uint64())), len(block)),
        "shared_scales": pa.repeat(pa.scalar([], pa.list_(pa.float32())), len(block)),
        "prior_logit": logit.astype(np.float32),
        "level": logit,
    }
    return pa.table(columns)


def _convert_weights(arrays: Arrays, ads: pa.Table, hour: float) -> pa.Table:
    """Return the online model's weights: the bias, the attribute values, the `trained` flag and the shown ads."""
    field_count = len(arrays["traits.variances"])
    field_of_key = arrays["traits.kinds"]
    effects = arrays["levels.effects"][EFFECTS_OF_ALL_ADS + field_count :]
    variances = arrays["levels.posterior"][EFFECTS_OF_ALL_ADS + field_count :]
    hashes = arrays["traits.keys"] - field_of_key.astype(np.uint64)  # a key was its value's hash plus its field
    tables = [_weight_rows(BIAS_KEY, hour, mean=0, variance=BIAS_VARIANCE)]
    unknown_ad_variance = arrays["levels.own_variance"] - arrays["levels.observed_variance"]
    for field in np.unique(field_of_key).tolist():
        is_of_field = field_of_key == field
        keys = keys_of(FIRST_FAMILY + field, hashes[is_of_field])
        tables.append(_weight_rows(keys, hour, mean=effects[is_of_field], variance=variances[is_of_field]))
        unknown_ad_variance = unknown_ad_variance + variances[is_of_field].mean()

    # What format 2 added to every unknown ad. Its last term raised the logit to that of the mean click rate.
    rate = (arrays["cells.clicks"].sum() + 1) / (arrays["cells.rows"].sum() + 2)
    unknown_ad_logit = arrays["levels.effects"][0] + arrays["levels.newborn"] + unknown_ad_variance * (0.5 - rate)
    keys = keys_of(FIRST_FAMILY + field_count, hash_numbers(np.arange(2)))  # both values of the flag `trained`
    tables.append(_weight_rows(keys, hour, mean=unknown_ad_logit, variance=BIAS_VARIANCE))

    shown = ads.filter(ads["born"].to_numpy() < np.inf)
    variance = np.minimum(shown["variance"].to_numpy(), arrays["levels.own_variance"])
    # An ad's logit is `mean` + `loading` * its prior logit. The mean is chosen so that this equals the prior logit.
    loading = variance / arrays["levels.own_variance"]
    mean = (1 - loading) * shown["prior_logit"].to_numpy()
    first_hour = shown["born"].to_numpy().clip(0)
    tables.append(
        _weight_rows(
            shown["key"].to_numpy(), hour, mean=mean, variance=variance, loading=loading, first_hour=first_hour
        )
    )
    return pa.concat_tables(tables).sort_by("key")


def _weight_rows(keys: np.ndarray, hour: float, **given: np.ndarray | float) -> pa.Table:
    """Return rows of the weights table for the `keys`, with defaults in the columns that are not `given`."""
    values = dict.fromkeys(POSTERIOR, 0) | {"last_hour": hour, "loading": 1, "first_hour": np.inf} | given
    columns = {name: np.full(len(keys), value, float) for name, value in values.items()}
    label_columns = dict.fromkeys(
        ("field", "value", "crossed_field", "crossed_value"), pa.nulls(len(keys), pa.string())
    )
    weight = pa.array(np.zeros(len(keys)), mask=keys != BIAS_KEY)  # only the bias has a published weight
    return pa.table({"key": keys, **columns, **label_columns, "weight": weight})


def _convert_pending_rows(arrays: Arrays, ads: pa.Table) -> Arrays:
    """Return the delayed-feedback state in format 3: the delay distribution, and the rows still awaiting clicks."""
    waiting = ads.take(arrays["waiting.ad"])
    typical_logit = waiting["logit"].to_numpy() - waiting["unlearned"].to_numpy()
    return {
        "delay_shares": arrays["delay.shares"],
        "waiting.key": waiting["key"].to_numpy(),
        "waiting.hour": arrays["waiting.hour"],
        "waiting.impressions": arrays["waiting.rows"],
        "waiting.clicks": arrays["waiting.clicks"],
        "waiting.context_logit": arrays["waiting.logit"] - typical_logit,
    }
