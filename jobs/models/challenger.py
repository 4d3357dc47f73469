"""Whether a new model is clearly worse than the one that serves."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_core.evaluation import has_enough_evidence, is_clearly_worse
from gme_core.metrics import row_losses
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.features.click_spikes import spiked_ad_ids
from gme_pipeline.jobs.features.shown import sample_as_table
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS
from gme_pipeline.jobs.models.loaded import TEST_ADS_FILE, LoadedModel, load_model, model_in
from gme_pipeline.jobs.models.own_ranker import own_ranker
from gme_pipeline.jobs.models.tensors import TrainingNight, old_ids, positions, with_row_numbers
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.models import AD_IDS, Models, training_day_of
from gme_pipeline.schemas.tables import AD_SPLIT, IMPRESSIONS

MOST_ROWS = 200_000


def rejection_reason(night: Night, folder: str, serving: str) -> str | None:
    """Return why the new model in `folder` loses to the one of the version `serving`, or None if it does not.

    They are compared on generated vectors, for ads that neither network was trained on.
    """
    night = TrainingNight(night.settings, night.ds)
    challenger = model_in(night, folder, version="new", ranker=own_ranker(night.settings))
    champion = load_model(night, serving)
    shown_ids = night.dataset(AD_SPLIT).to_table(["ad_id"], pc.field("impressions") > 0)[0].combine_chunks().sort()
    test_ids = _test_ad_ids(night, folder)
    ads = with_row_numbers(shown_ids).filter(~pc.field("ad_id").isin(champion.ad_ids))
    spiking_ids = spiked_ad_ids(night)
    ads = ads.filter(~pc.field("ad_id").isin(spiking_ids))
    training_day = training_day_of(serving)
    since = max(training_day, shift_day(night.ds, -BASELINE_DAYS))
    if since == night.ds:  # the serving model has seen every day, so only its own test ads are new to it
        since = shift_day(night.ds, -BASELINE_DAYS)
        ads = ads.filter(pc.field("ad_id").isin(_test_ad_ids(night, Models(night.warehouse).folder(serving))))
    day_files = [day_file for day_file in night.day_files(IMPRESSIONS) if day_file.day > since]
    # The second comparison includes the ads that trained the new model's generator, which favor that model.
    # But they are many more than its test ads, and if it loses even on them, it is surely worse.
    for is_compared in (pc.field("ad_id").isin(test_ids), ~pc.field("ad_id").isin(challenger.ad_ids)):
        rows = sample_as_table(night, day_files, ads.filter(is_compared), MOST_ROWS)
        if rows is None:
            continue
        label = rows["label"].to_numpy()
        ad = rows["_row"].to_numpy()
        if not has_enough_evidence(label, ad):
            continue
        challenger_predictions = _cold_predictions(night, challenger, rows)
        champion_predictions = _cold_predictions(night, champion, rows)
        if is_clearly_worse(
            label, ad, challenger_predictions, champion_predictions, night.settings.gates.max_loss_increase
        ):
            return (
                f"On {len(rows):,} rows of {len(np.unique(ad)):,} new ads, its log loss of "
                f"{row_losses(label, challenger_predictions).mean():.4f} is clearly worse than the serving model's "
                f"{row_losses(label, champion_predictions).mean():.4f}."
            )
    return None


def _test_ad_ids(night: Night, folder: str) -> pa.Array:
    """Return the IDs of the ads that the model in `folder` learned nothing from, if it has stored them."""
    files = filter(night.warehouse.storage.exists, [f"{folder}/{TEST_ADS_FILE}"])
    return night.warehouse.read(AD_IDS, [*files])["ad_id"].combine_chunks()


def _cold_predictions(night: Night, model: LoadedModel, rows: pa.Table) -> np.ndarray:
    """Return the model's click probabilities for the rows, with a generated vector for every ad."""
    ids = pa.concat_arrays([rows["ad_id"].unique(), old_ids(night)]).unique().sort()
    ad = positions(rows["ad_id"], ids)
    shown_ads, shown_index = ad.unique(return_inverse=True)
    ads = model.ads(night, ids)
    # A slot of -1 hides an ad's trained vector from the generator. An old ad that was held out of training has one
    # that was fitted to these very rows.
    ads.slot[shown_ads] = -1
    vectors = model.core.generate(ads, shown_ads)[shown_index]
    return model.core.predict(vectors, ads.attributes[ad], model.context(rows)).numpy()
