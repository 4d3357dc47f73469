"""Converts the states and the table `history` from format 3 to format 4.

An ad's effects are the parts of its logit that its attributes, its age and its own clicks explain. A snapshot lists a
state's files, and a block is one file of its ads. The effects are null until a refresh updates the ad's vector, or the
next night is published.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.columns import left_join, list_column
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.state.record import COLUMNS
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.history import Commit
from gme_pipeline.jobs.warehouse.models import VOCABULARY_FILE, Models
from gme_pipeline.jobs.warehouse.states import PUBLISHED, Snapshot, StateFolder, new_name
from gme_pipeline.schemas.tables import AD_SPLIT, HISTORY, VOCABULARY


def add_effects(folder: StateFolder, snapshots: list[Snapshot]) -> list[Snapshot]:
    """Return snapshots of one model, which may share blocks, with the columns of the ads' effects added."""
    warehouse = folder.warehouse
    model_folder = Models(warehouse).folder(snapshots[0].model_version)
    vocabulary = Vocabulary.from_table(warehouse.read(VOCABULARY, [f"{model_folder}/{VOCABULARY_FILE}"]))
    attributes = [field.name for field in vocabulary.fields("attribute")]
    split = warehouse.read(AD_SPLIT.only("ad_id", "clicks"), warehouse.files(AD_SPLIT, folder.ds))
    block_names = sorted({name for snapshot in snapshots for name in snapshot.blocks})
    converted = {}
    for name, block in zip(block_names, folder.blocks(block_names), strict=True):
        clicks = left_join(block.select(["ad_id"]), "ad_id", split, "ad_id")["clicks"].fill_null(0).to_numpy()
        columns = dict.fromkeys(COLUMNS.names, np.full(len(block), np.nan))
        columns["clicks"] = clicks + block["clicked"].to_numpy().round()  # up to the night, and since
        columns["attribute_effects"] = list_column(np.full((len(block), len(attributes)), np.nan))
        columns["generated"] = block["start"]  # format 3 kept only this vector, which has had its warm-up
        columns |= dict(zip(block.column_names, block.columns, strict=True))
        converted[name] = folder.write_block(pa.table(columns).cast(COLUMNS))
    return [
        original.model_copy(update={"attributes": attributes, "blocks": [converted[name] for name in original.blocks]})
        for original in snapshots
    ]


def rename_history(warehouse: Warehouse) -> None:
    """Rename each file of `history` after the time of its newest row, and delete the empty ones."""
    for path in warehouse.parquet_files(warehouse.path(HISTORY.name)):
        folder, _, name = path.rpartition("/")
        if name.startswith(("night", "refresh", "reset")):  # format 3 named a file after what wrote it
            newest = pc.max(warehouse.read(HISTORY.only("as_of"), [path])["as_of"]).as_py()
            if newest:
                has_all_ads = not name.startswith("refresh")
                commit = Commit(newest, new_name(), has_all_ads=has_all_ads, is_live=False, folder=folder)
                warehouse.storage.move(path, commit.path)
            else:
                warehouse.storage.delete(path)
    warehouse.storage.delete(warehouse.path(PUBLISHED, "history.json"))
