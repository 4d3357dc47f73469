"""Choosing the online model's families and priors for a new model, on the days up to its training.

The ranker has been trained on those days, so it would make every field look less useful than it will be later.
The search therefore runs without the ranker.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import logit
from torch import Tensor

from gme_core.online.keys import AdKeys, Events
from gme_core.online.tuning import priors_at, starting_places, tune_priors
from gme_core.online.weights import Weights
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.features.shown import hours, joined, stored_rows, weights_of
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.families import Family, Keyer, families_for, own_keys
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.files import rows_of_ads
from gme_pipeline.jobs.warehouse.history import Slice
from gme_pipeline.schemas.tables import ADS

# A few dozen priors are chosen on about this many rows. The weights themselves learn from every row.
TUNING_ROWS = 200_000
NON_CLICKS_PER_CLICK = 4
FEWEST_NON_CLICKS = 20_000
# The user is the category of the log with the most values, if it has this many.
FEWEST_USERS = 100
FEWEST_SAMPLED_UNITS = 100


def tuned_online_model(
    night: Night, model: LoadedModel, contexts: Tensor, slices: list[Slice], storms: pa.Table
) -> OnlineModel:
    """Return an online model that has its priors, and has learned nothing yet."""
    user, rows = _tuning_rows(night, model.vocabulary, slices, storms)
    families = families_for(model.vocabulary, user, {*night.settings.user_features}, model.core.recipe.all_rows)
    priors = priors_at(starting_places(np.array([family.is_cross for family in families])))
    if len(rows):
        catalog = ADS.with_fields(night.settings.ads.coded)
        ids = rows["ad_id"].unique()
        listed = rows_of_ads(night.dataset(catalog), catalog.arrow_schema.names, ids)
        ads = joined(pa.table({"ad_id": ids}), "ad_id", listed, "ad_id")
        midnight = night.settings.end_of_day(night.ds).timestamp() / 3600
        impressions, clicks = weights_of(rows, delay_of(night), midnight)
        impressions = impressions * rows["_stands_for"].to_numpy()
        hour = hours(rows)
        priors = tuned_priors(model.vocabulary, families, ads, rows, hour, np.floor(hour), impressions, clicks)
    return OnlineModel(model, contexts, families, Weights.untrained(priors))


def tuned_priors(
    vocabulary: Vocabulary,
    families: list[Family],
    ads: pa.Table,
    rows: pa.Table,
    hour: np.ndarray,
    period: np.ndarray,
    impressions: np.ndarray,
    clicks: np.ndarray,
) -> np.ndarray:
    """Tune on `rows` in order of time, by predicting each period from the periods before it."""
    # Which ads end up trained is not known at their launch, so that family keeps its starting prior.
    keyer = Keyer(vocabulary, {number: family for number, family in enumerate(families) if family.kind != "trained"})
    ids = ads["ad_id"].combine_chunks()
    ad = positions(rows["ad_id"], ids).numpy()
    prior_logit = np.full(len(ads), logit((clicks.sum() + 0.5) / (impressions.sum() + 1)))
    ad_keys = AdKeys(own_keys(ids), keyer.shared_keys(ads, np.zeros(len(ads), bool)), prior_logit)
    context = keyer.context_keys(rows, vocabulary.encode("attribute", ads)[ad]).lists
    events = Events(ad_keys, ad, hour, impressions, clicks, np.zeros(len(rows)), context)
    return tune_priors(events, period, np.array([family.is_cross for family in families]))


def _tuning_rows(
    night: Night, vocabulary: Vocabulary, slices: list[Slice], storms: pa.Table
) -> tuple[str | None, pa.Table]:
    """Return the field that names the user, and a sample in which each row has the number that it `_stands_for`.

    Rows without a click are thinned first. If too many are left, whole users or ads are dropped,
    so that the remaining ones keep all their history.
    """
    logged = {name for name, feature in night.settings.impressions.features.items() if feature.type == "category"}
    categories = [field.name for field in vocabulary.fields("context") if field.name in logged]
    with duck.connect() as connection:
        rows = stored_rows(connection, night, slices)
        distinct = [f"approx_count_distinct({duck.quoted(name)})" for name in ("ad_id", *categories)]
        [(count, clicked, ads, *sizes)] = rows.aggregate(
            ", ".join(["count(*), count_if(label = 1)", *distinct])
        ).fetchall()
        size, user = max(zip(sizes, categories, strict=True), default=(0, None))
        if night.settings.users and night.settings.users.id in categories:
            user = night.settings.users.id
            size = sizes[categories.index(user)]
        elif size < FEWEST_USERS:
            user = None

        clicked = clicked or 0
        kept = min(max(NON_CLICKS_PER_CLICK * clicked, FEWEST_NON_CLICKS) / max(count - clicked, 1), 1)
        share = min(TUNING_ROWS / max(clicked + kept * (count - clicked), 1), 1)
        unit, units = (user, size) if user else ("ad_id", ads)
        unit = unit if units * share >= FEWEST_SAMPLED_UNITS else "draw"
        rows = rows.filter(f"label = 1 OR (draw & {2**32 - 1}) < {kept * 2**32}")
        rows = rows.filter(f"hash({duck.quoted(unit)}, 'tuning') % {2**32} < {share * 2**32}")
        rows = rows.select(f"*, if(label = 1, 1, {1 / kept})::DOUBLE AS _stands_for")
        sample = rows.order("event_time, draw").to_arrow_table()
    return user, sample.filter(~pc.field("ad_id").isin(storms["ad_id"].combine_chunks()))
