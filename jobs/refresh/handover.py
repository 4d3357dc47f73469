"""Carrying what refreshes have served since midnight over to the night that is about to be published.

A night is published hours after its day has ended. Its own state lacks the ads and the clicks of those hours.

A `Snapshot` is one stored version of the state. Its `inbox` holds the events and ads that refreshes have read.
"""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.streams import Stream
from gme_pipeline.jobs.refresh.catalog import stored_later_ads
from gme_pipeline.jobs.refresh.due import day_files_in_click_window, due_events
from gme_pipeline.jobs.refresh.inbox import Arrivals, micros
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.admission import AdAdmitter
from gme_pipeline.jobs.state.advancing import advance_state
from gme_pipeline.jobs.state.stored import load_state, save_refresh
from gme_pipeline.jobs.warehouse.day_files import paths_of
from gme_pipeline.jobs.warehouse.states import Inbox, Snapshot, StateFolder
from gme_pipeline.schemas.tables import LABELS


def hand_over(night: Night, scored: StateFolder, start: Snapshot, served: Snapshot, staged: StateFolder) -> Snapshot:
    """Continue the night's state `start` with the events after the night's end that the state `served` had learned.

    The files of `start` are in the folder `scored`, and those of the result are written to `staged`. The events have
    been parsed and have passed their gates, so this needs no Spark.
    """
    served_folder = StateFolder(night.warehouse, served.ds)
    inbox = _inherited_inbox(served.inbox, start)
    for name in inbox.files:
        night.warehouse.storage.copy(served_folder.path(name), staged.path(name))
    until = inbox.learned_until or start.as_of
    stream = Stream(night.settings)
    events: Iterable[pa.Table] = []
    impressions = inbox.streams.get(stream.name)
    if impressions and impressions.ledger.mapping_key == stream.mapping_key():
        arrivals = Arrivals(night, stream, impressions, stored=staged, staged=staged)
        events = due_events(arrivals, start.as_of, until)
    else:  # the settings have changed, so only the next refresh can read those events
        until = start.as_of
    clicks = inbox.streams.get("clicks")
    # The time up to which the clicks are complete, kept within the hours that are carried over.
    watermark = max(min(clicks.watermark, until), start.as_of) if clicks else start.as_of

    state = load_state(night, start, scored)
    listed = scored.rows(start.listed, ["ad_id"]) if start.listed else None
    catalog = _later_ads(night, inbox, staged, listed)
    labels = _later_labels(night, inbox, staged) if until > start.as_of else None
    advance = advance_state(state, AdAdmitter(night, state), served.as_of, catalog, events, labels, watermark)
    if not all(limit.holds for limit in advance.limits):
        raise PipelineError("They gave numbers that are not finite.")
    snapshot = save_refresh(staged, advance.state, start, advance.changed)
    snapshot.parent = start.id
    snapshot.inbox = inbox
    return snapshot


def _inherited_inbox(inbox: Inbox, start: Snapshot) -> Inbox:
    """Return a copy of the inbox without its origins, and without the files of events that the night has all of.

    It is stored with the new state, since a rerun of this night needs it for its own handover.
    """
    inbox = inbox.model_copy(deep=True, update={"is_inherited": True})
    for stream in inbox.streams.values():
        stream.origins = []
        stream.events = [file for file in stream.events if file.last >= micros(start.as_of)]
    return inbox


def _later_ads(night: Night, inbox: Inbox, folder: StateFolder, listed: pa.Table | None) -> pa.Table:
    """Return the ads that refreshes found in the catalog, except those that the night has `listed` as active."""
    ads = stored_later_ads(night, inbox, folder)
    return ads.filter(~pc.field("ad_id").isin(listed["ad_id"].combine_chunks())) if listed else ads


def _later_labels(night: Night, inbox: Inbox, folder: StateFolder) -> pa.Table | None:
    """Return the labels that refreshes have counted and the night has not."""
    if not (inbox.labels and night.settings.clicks):
        return None
    labels = next(folder.blocks([inbox.labels]))
    day_files = day_files_in_click_window(night, LABELS)
    known = night.warehouse.read(LABELS.only("event_id"), paths_of(day_files))["event_id"].combine_chunks()
    return labels.filter(~pc.field("event_id").isin(known))
