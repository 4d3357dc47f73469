"""Whether a new model is clearly worse than the one that serves."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_core.evaluation import can_judge, is_clearly_worse
from gme_core.metrics import row_losses
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.features.click_spikes import click_spikes_of
from gme_pipeline.jobs.features.shown import shown_rows
from gme_pipeline.jobs.gates.usual import LOOK_BACK
from gme_pipeline.jobs.models.loaded import JUDGES_FILE, LoadedModel, load_model, model_in
from gme_pipeline.jobs.models.own_ranker import own_ranker
from gme_pipeline.jobs.models.tensors import TrainingNight, old_ids, positions, with_row_numbers
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.models import AD_IDS, Models
from gme_pipeline.schemas.tables import AD_SPLIT, IMPRESSIONS

MOST_ROWS = 200_000


def rejection_reason(night: Night, folder: str, serving: str) -> str | None:
    """Why the model in `folder` loses, if it does. Both generate vectors for ads that neither has learned from."""
    night = TrainingNight(night.settings, night.ds)
    new, old = model_in(night, folder, "new", own_ranker(night.settings)), load_model(night, serving)
    shown = night.dataset(AD_SPLIT).to_table(["ad_id"], pc.field("impressions") > 0)[0].combine_chunks().sort()
    judges, ads = _judges(night, folder), with_row_numbers(shown).filter(~pc.field("ad_id").isin(old.ad_ids))
    ads = ads.filter(~pc.field("ad_id").isin(pa.array([each.ad_id for each in click_spikes_of(night)], pa.string())))
    since = max(serving[:10], shift_day(night.ds, -LOOK_BACK))
    if since == night.ds:  # the serving model has seen every day, so only its own judges are news to it
        since = shift_day(night.ds, -LOOK_BACK)
        ads = ads.filter(pc.field("ad_id").isin(_judges(night, Models(night.warehouse).folder(serving))))
    slices = [each for each in night.history(IMPRESSIONS) if each.day > since]
    # The ads that taught the new model's generator flatter it. They are many more, and a loss on them is sure.
    for chosen in (pc.field("ad_id").isin(judges), ~pc.field("ad_id").isin(new.ad_ids)):
        if not (batches := [*shown_rows(night, slices, ads.filter(chosen), MOST_ROWS)]):
            continue
        rows = pa.concat_tables(batches)
        label, ad = rows["label"].to_numpy(), rows["_row"].to_numpy()
        if not can_judge(label, ad):
            continue
        ours, theirs = (_cold_predictions(night, model, rows) for model in (new, old))
        if is_clearly_worse(label, ad, ours, theirs, night.settings.gates.max_loss_increase):
            return (
                f"On {len(rows):,} rows of {len(np.unique(ad)):,} new ads, its log loss of "
                f"{row_losses(label, ours).mean():.4f} is clearly worse than the serving model's "
                f"{row_losses(label, theirs).mean():.4f}."
            )
    return None


def _judges(night: Night, folder: str) -> pa.Array:
    files = filter(night.warehouse.storage.exists, [f"{folder}/{JUDGES_FILE}"])
    return night.warehouse.read(AD_IDS, [*files])["ad_id"].combine_chunks()


def _cold_predictions(night: Night, model: LoadedModel, rows: pa.Table) -> np.ndarray:
    ids = pa.concat_arrays([rows["ad_id"].unique(), old_ids(night)]).unique().sort()
    ad = positions(rows["ad_id"], ids)
    which, local = ad.unique(return_inverse=True)
    ads = model.ads(night, ids)
    ads.slot[which] = -1  # a held-out old ad's vector was fitted to these very rows
    return model.core.predict(model.core.generate(ads, which)[local], ads.attributes[ad], model.context(rows)).numpy()
