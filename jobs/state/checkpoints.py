"""Finding the stored online model from which a night may continue."""

from contextlib import suppress
from typing import NamedTuple

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import fingerprint, mapping_key, step_key
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.state.online_files import read_online_model
from gme_pipeline.jobs.warehouse.history import Slice, digest_of
from gme_pipeline.jobs.warehouse.states import SCORED, StateFolder
from gme_pipeline.schemas.tables import DAILY_COUNTS, LABELS


class Found(NamedTuple):
    online: OnlineModel
    night: str  # the last whose impressions it has learned


def night_of(part: Slice) -> str:
    """Return the first night that may learn from the slice."""
    return max(part.day, part.arrived)


def history_digest(night: Night, through: str) -> str:
    """Return a digest that changes whenever the rows or labels up to the night `through` do."""
    labels = {*night.history(LABELS)}
    counts = [
        part for part in night.history(DAILY_COUNTS) if (part.day if part in labels else night_of(part)) <= through
    ]
    return fingerprint(digest_of(counts), mapping_key(night.settings), step_key(night.settings, "score"))


def latest_checkpoint(night: Night, model: LoadedModel) -> Found | None:
    """Return the newest checkpoint of an earlier night that has the same model and whose history still stands."""
    warehouse = night.warehouse
    for ds in reversed(warehouse.days(SCORED)):
        if not model.version[:10] <= ds < night.ds:
            continue
        folder = StateFolder(warehouse, ds, warehouse.partition(SCORED, ds))
        snapshot = folder.scored_snapshot()
        if not snapshot or snapshot.model_version != model.version or not (checkpoint := snapshot.checkpoint):
            continue
        if checkpoint.history == history_digest(night, checkpoint.night):
            with suppress(PipelineError):  # it is damaged, or that night is being run again
                return Found(read_online_model(folder, model, snapshot.outlook, checkpoint.weights), checkpoint.night)
    return None
