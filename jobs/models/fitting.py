"""Training a model on a night's samples."""

import pyarrow as pa
import torch

from gme_core import TooLittleData, TrainingData, train
from gme_core.model import pick_device
from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.models.loaded import CONTEXTS, CONTEXTS_FILE, TEST_ADS_FILE, TYPICAL_CONTEXTS
from gme_pipeline.jobs.models.own_ranker import own_ranker
from gme_pipeline.jobs.models.ranker_copy import save_ranker_copy
from gme_pipeline.jobs.models.recipe import recipe_of
from gme_pipeline.jobs.models.tensors import training_data, with_row_numbers
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.models import AD_IDS, AD_IDS_FILE, VOCABULARY_FILE
from gme_pipeline.schemas.tables import VOCABULARY


def device_name(setting: str | None) -> str:
    """Return the name of the device that would train, such as `cuda (NVIDIA H100)`. None picks the best one."""
    try:
        device = pick_device(setting)
    except (ValueError, RuntimeError) as error:
        raise PipelineError(f"model.device: {error}") from None
    if device.type == "mps":
        raise PipelineError("model.device: mps has no float64, which training needs. Use cpu.")
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def fit(night: Night, folder: str | None, device: str | None) -> None:
    """Train a model and write its files into `folder`.

    In distributed training only the first process gets a folder, and only that one prints its progress.
    """
    settings = night.settings
    warehouse = night.warehouse
    vocabulary = Vocabulary.from_table(night.read(VOCABULARY))
    data, ids = training_data(night, vocabulary)
    progress = (lambda text: say(f"  {text}")) if folder else None
    try:
        model = train(data, recipe_of(settings.model), device, progress, own_ranker(settings))
    except TooLittleData as error:
        raise PipelineError(f"Too little data to train on: {error}. Lower split.threshold, or add history.") from None
    if folder:
        with warehouse.storage.on_disk(folder, changing=True) as local:
            model.save(local)
            if user_ranker := own_ranker(settings):
                save_ranker_copy(user_ranker, vocabulary, local)
        warehouse.write(VOCABULARY, f"{folder}/{VOCABULARY_FILE}", [vocabulary.to_table()])
        old_ad_ids = ids[: data.old_ads]  # these come first, in the order of the embedding table's rows
        warehouse.write(AD_IDS, f"{folder}/{AD_IDS_FILE}", [with_row_numbers(old_ad_ids)])
        contexts = sample_contexts(data)
        if len(contexts):
            context_rows = pa.table({"context": list_column(contexts.numpy())})
            warehouse.write(CONTEXTS, f"{folder}/{CONTEXTS_FILE}", [context_rows])
        if model.judges is not None:
            test_ad_ids = ids.take(model.judges.numpy())  # the ads that were held out, to test the model on
            warehouse.write(AD_IDS, f"{folder}/{TEST_ADS_FILE}", [with_row_numbers(test_ad_ids)])


def sample_contexts(data: TrainingData) -> torch.Tensor:
    """Return the contexts of a few training rows. A context is an impression's features other than the ad's.

    An ad's typical logit is its mean over these. They are stored with the model, so that they stay the same.
    """
    shards = (read_shard() for read_shard in data.shards)
    generator_rows = data.tasks
    rows = next(filter(len, shards), None) or generator_rows
    stride = max(len(rows) // TYPICAL_CONTEXTS, 1)
    count = TYPICAL_CONTEXTS if data.layout.context else 1  # without such features, all contexts are alike
    return rows.context[::stride][:count]
