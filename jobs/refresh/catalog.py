"""The catalog's ads that the night did not have."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.features.catalog import ads_since, no_ads
from gme_pipeline.jobs.features.shown import row_hashes
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import snapshot_files
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.warehouse.states import Inbox, StateFolder


def read_later_ads(
    night: Night, day: str, state: State, inbox: Inbox, stored: StateFolder, staged: StateFolder
) -> tuple[pa.Table, bool]:
    """Return the catalog's ads that the night did not have, and whether one that has a vector was edited.

    A file is read once a day, since more of its ads may have been `created` by then, and whenever it changes. The ads
    are written to the folder `staged` and noted in the `inbox`. Those of earlier refreshes are read from `stored`.
    """
    if not night.settings.ads.path:
        return no_ads(night.settings), False
    earlier = stored_later_ads(night, inbox, stored)
    files = {f"{day} {file.path}": file for file in snapshot_files(night.settings.ads, "ads", day)}
    files_to_read = [file for key, file in files.items() if inbox.catalogs.get(key) != file.stat]
    inbox.catalogs = {key: file.stat for key, file in files.items()}
    if not files_to_read:
        return earlier, False
    found = ads_since(night, files_to_read, day)
    has_vector = state.rows_of(earlier["ad_id"]) >= 0
    is_found = pc.is_in(earlier["ad_id"], found["ad_id"].combine_chunks()).to_numpy()
    # Only a night ends an ad, so one that has a vector stays although the catalog no longer lists it.
    # If some files were not read, any other ad may still be listed in those.
    has_skipped_files = len(files_to_read) < len(files)
    stays = ~is_found & (has_vector | has_skipped_files)
    ads = pa.concat_tables([earlier.filter(stays), found]).combine_chunks()
    inbox.later_ads = staged.write_block(ads) if len(ads) else None
    compared_columns = ["ad_id", *night.settings.ads.embedded_attributes]
    served = earlier.filter(is_found & has_vector).select(compared_columns)
    if not len(served):
        return ads, False
    is_unchanged = np.isin(row_hashes(served), row_hashes(found.select(compared_columns)))
    return ads, not is_unchanged.all()


def stored_later_ads(night: Night, inbox: Inbox, folder: StateFolder) -> pa.Table:
    """Return the ads that earlier refreshes found in the catalog, unless the settings' attributes have changed."""
    empty = no_ads(night.settings)
    ads = next(folder.blocks([inbox.later_ads])) if inbox.later_ads else empty
    return ads if ads.schema == empty.schema else empty
