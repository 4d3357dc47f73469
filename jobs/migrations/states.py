"""What the upgrades of stored states have in common.

A snapshot lists the files of one version of a state. The step `score` stores one for its night. A published night has a
record of two: the night's own, and the latest that refreshes have made from it.
"""

from collections.abc import Callable
from contextlib import suppress

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.states import PUBLISHED, SCORED, SCORED_SNAPSHOT, Snapshot, StateFolder


def convert_states(warehouse: Warehouse, convert: Callable[[StateFolder, list[Snapshot]], list[Snapshot]]) -> None:
    """Convert every published and scored state, one folder at a time. Writing a state's record commits it.

    A damaged state is left as it is. Whoever opens it is told to run its night again, as before.
    """
    for ds in warehouse.days(PUBLISHED):
        folder = StateFolder(warehouse, ds)
        with suppress(PipelineError, FileNotFoundError):
            if record := folder.record():
                nights_snapshot, latest_snapshot = convert(folder, [record.night, record.latest])
                folder.commit(nights_snapshot, latest_snapshot, folder.folder)
    for ds in warehouse.days(SCORED):
        folder = StateFolder.scored(warehouse, ds)
        with suppress(PipelineError, FileNotFoundError):
            if snapshot := folder.scored_snapshot():
                [converted] = convert(folder, [snapshot])
                warehouse.storage.write_text(folder.path(SCORED_SNAPSHOT), converted.model_dump_json())
                for name in snapshot.files - converted.files:
                    warehouse.storage.delete(folder.path(name))
