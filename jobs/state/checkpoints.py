"""Finding the stored online model from which a night may continue."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.reused_ids import reused_ids
from gme_pipeline.jobs.fingerprint import fingerprint, mapping_key, step_key
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.state.online_files import read_online_model
from gme_pipeline.jobs.warehouse.slices import Slice, digest_of
from gme_pipeline.jobs.warehouse.states import SCORED, Checkpoint, Snapshot, StateFolder
from gme_pipeline.schemas.tables import DAILY_COUNTS, LABELS


class Found(NamedTuple):
    """The online model of a checkpoint that a night may continue from."""

    online: OnlineModel
    night: str  # the last night whose impressions it has learned


def night_of(part: Slice) -> str:
    """Return the first night that may learn from the slice."""
    return max(part.day, part.arrived)


def history_digest(night: Night, last_night: str) -> str:
    """Return a digest that changes whenever the rows or labels up to the `last_night` do."""
    labels = {*night.history(LABELS)}
    counts = [
        part for part in night.history(DAILY_COUNTS) if (part.day if part in labels else night_of(part)) <= last_night
    ]
    return fingerprint(digest_of(counts), mapping_key(night.settings), step_key(night.settings, "score"))


def latest_checkpoint(night: Night, model: LoadedModel) -> Found | None:
    """Return the newest checkpoint of an earlier night that has the same model and whose history still stands."""
    for folder, snapshot, checkpoint in _earlier_checkpoints(night, since=model.version[:10]):
        if snapshot.model_version == model.version and checkpoint.history == history_digest(night, checkpoint.night):
            with suppress(PipelineError):  # it is damaged, or that night is being run again
                return Found(read_online_model(folder, model, snapshot.outlook, checkpoint.weights), checkpoint.night)
    return None


def all_reused_ids(night: Night) -> dict[str, str]:
    """Return the reused IDs that the last scored night knew of, and those that have shown since."""
    for folder, _, checkpoint in _earlier_checkpoints(night, since=""):
        return checkpoint.reused_ids | reused_ids(night, since=folder.ds)
    return reused_ids(night, since="")


def _earlier_checkpoints(night: Night, since: str) -> Iterator[tuple[StateFolder, Snapshot, Checkpoint]]:
    """Yield the checkpoints of the earlier nights from `since` on, the newest first."""
    warehouse = night.warehouse
    for ds in reversed(warehouse.days(SCORED)):
        folder = StateFolder(warehouse, ds, warehouse.partition(SCORED, ds))
        if not since <= ds < night.ds:
            continue
        snapshot = folder.scored_snapshot()
        if snapshot and snapshot.checkpoint:
            yield folder, snapshot, snapshot.checkpoint
