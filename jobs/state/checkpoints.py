"""Finding a checkpoint: the online model that an earlier night stored, from which a night may continue."""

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
from gme_pipeline.jobs.warehouse.day_files import DayFile, digest_of
from gme_pipeline.jobs.warehouse.models import training_day_of
from gme_pipeline.jobs.warehouse.states import SCORED, Checkpoint, Snapshot, StateFolder
from gme_pipeline.schemas.tables import DAILY_COUNTS, LABELS


class Found(NamedTuple):
    """The online model of a checkpoint that a night may continue from."""

    online: OnlineModel
    night: str  # the last night whose impressions it has learned


def night_of(part: DayFile) -> str:
    """Return the first night that may learn from the day file: that of its day, unless its rows arrived later."""
    return max(part.day, part.arrived)


def history_digest(night: Night, last_night: str) -> str:
    """Return a digest that changes whenever the rows or labels up to the `last_night` do."""
    labels = {*night.day_files(LABELS)}

    def is_covered(day_file: DayFile) -> bool:
        # A label belongs to its impression's day, however late it arrived.
        first_night = day_file.day if day_file in labels else night_of(day_file)
        return first_night <= last_night

    counts = list(filter(is_covered, night.day_files(DAILY_COUNTS)))  # these include the labels
    return fingerprint(digest_of(counts), mapping_key(night.settings), step_key(night.settings, "score"))


def latest_checkpoint(night: Night, model: LoadedModel) -> Found | None:
    """Return the newest earlier checkpoint that has the same model, and whose rows have not changed since."""
    training_day = training_day_of(model.version)
    for folder, snapshot, checkpoint in _earlier_checkpoints(night, since=training_day):
        if snapshot.model_version == model.version and checkpoint.history == history_digest(night, checkpoint.night):
            with suppress(PipelineError):  # it is damaged, or that night is being run again
                online = read_online_model(folder, model, parameters=snapshot.outlook, weights=checkpoint.weights)
                return Found(online, checkpoint.night)
    return None


def all_reused_ids(night: Night) -> dict[str, str]:
    """Return each ad ID that has gone to another creative, with the last day on which it may have been the earlier one.

    The newest checkpoint has those up to its night, so only the catalogs since then are compared.
    """
    for folder, _, checkpoint in _earlier_checkpoints(night, since=""):
        return checkpoint.reused_ids | reused_ids(night, since=folder.ds)
    return reused_ids(night, since="")


def _earlier_checkpoints(night: Night, since: str) -> Iterator[tuple[StateFolder, Snapshot, Checkpoint]]:
    """Yield the checkpoints of the earlier nights from `since` on, the newest first. A blank `since` is no bound."""
    warehouse = night.warehouse
    for ds in reversed(warehouse.days(SCORED)):
        folder = StateFolder.scored(warehouse, ds)
        if not since <= ds < night.ds:
            continue
        snapshot = folder.scored_snapshot()
        if snapshot and snapshot.checkpoint:
            yield folder, snapshot, snapshot.checkpoint
