"""One load of a stream, from the parsed rows to the changes that must be made to the stored events.

`plan.py` chooses the parts to take in, and the stored parts to withdraw. `rows.py` then defines two views: `judged` has
the rows that are taken in, each with its `_fate`, and `removed` has the stored events to delete.
"""

from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.events.engines import FLAG, NUMBER, Engine
from gme_pipeline.jobs.events.key_checks import require_distinct_ids, require_ordered_totals
from gme_pipeline.jobs.events.overlap import OverlapQuery, Pair, compare_files
from gme_pipeline.jobs.events.plan import Plan, is_too_late, plan_load
from gme_pipeline.jobs.events.repeats import Repeats, version_of
from gme_pipeline.jobs.events.rows import classify_rows
from gme_pipeline.jobs.events.selection import Selection
from gme_pipeline.jobs.events.streams import NO_DAY
from gme_pipeline.jobs.events.survey import Survey
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.warehouse.ledger import Ledger
from gme_pipeline.schemas.tables import TEXT

FATES = (
    "kept",  # it is stored as a new event
    "duplicate",  # it is a copy of a stored or kept event
    "outdated",  # a newer version of its key wins
    "late",  # it came too late to be stored
    "quarantined",  # it is faulty
    "read_before",  # an earlier load stored it from the same file
)
MOST_FAULTY = 0.5  # as a share of a load's rows
KEPT = "SELECT * FROM {judged} WHERE _fate = 'kept'"
NEW_ORIGINS = """
SELECT f.source_file, j._part AS part, j._content AS content, j.draw, j.ds
FROM {judged} j JOIN {file_names} f ON j._uri = f._uri WHERE j._fate IN ('kept', 'duplicate', 'read_before')
"""
# The stored rows of `origins` that remain after the load.
STANDING_ORIGINS = """
SELECT o.source_file, o.part, o.content, o.draw, o.ds FROM {origins} o
ANTI JOIN {parts} p ON o.part = p.part AND p.is_withdrawn ANTI JOIN {removed} r ON o.draw = r.draw
"""
OpenDays = Callable[[Set[str]], bool]


@dataclass
class Load:
    """The outcome of a load. The engine holds its rows, in the views `judged` and `removed` and the queries above."""

    plan: Plan
    ledger: Ledger  # as it will be after the load, except that its `days` are not updated
    has_rows: bool = False  # whether those views exist
    repeated_keys: int = 0
    removed: Counter[str] = field(default_factory=Counter)  # by day, how many stored events are removed
    superseded: set[str] = field(default_factory=set)  # days on which a newer version of a key removed one

    @property
    def rows(self) -> int:
        return sum(delivery.part.rows for delivery in self.plan.deliveries)

    @property
    def rewritten_origins(self) -> set[str]:
        """Return the days on which rows are removed from `origins`."""
        return {*self.plan.withdrawn.values(), *self.removed}


def load_rows(engine: Engine, selection: Selection, survey: Survey, open_days: OpenDays) -> Load:
    """Decide which rows of the view `parsed` are new events, and which stored events they remove.

    `open_days` registers the views `stored` and `origins` for the given days, and returns whether they have rows.
    """

    def compare(query: OverlapQuery) -> list[Pair]:
        open_days({day for _, _, day in query.earlier})
        return compare_files(engine, query, survey.uris)

    request = selection.request
    plan = plan_load(selection, survey.seen)
    Repeats(plan).resolve_repeats(compare)
    load = Load(plan, _ledger_after(plan))
    if not (plan.deliveries or plan.withdrawn or request.untracked):
        return load

    days = {delivery.day for delivery in plan.deliveries if delivery.day != NO_DAY} | {*plan.withdrawn.values()}
    # Another version of an event may be stored up to `reach_days` away.
    days = {shift_day(day, step) for day in days for step in range(-request.reach_days, request.reach_days + 1)}
    has_stored_rows = open_days(days)
    _register_plan(engine, plan, survey.uris, days)
    load.has_rows = True
    load.repeated_keys = classify_rows(engine, plan, has_stored_rows)
    if not load.repeated_keys and not plan.withdrawn:
        engine.register_rows("removed", [], draw=NUMBER, ds=TEXT)
        return load
    if request.has_ids and load.repeated_keys:
        require_distinct_ids(engine, load.rows)
    if request.are_totals and not request.overlap:
        require_ordered_totals(engine)
    for day, is_withdrawn, rows in engine.fetch("SELECT ds, _is_withdrawn, count(*) FROM {removed} GROUP BY 1, 2"):
        load.removed[day] += rows
        if not is_withdrawn:
            load.superseded.add(day)
    return load


def faulty_share_limit(name: str, faulty: int, rows: int, most: float = MOST_FAULTY) -> Limit:
    """Return a limit on the share of faulty rows that needs no history. `most` can only raise `MOST_FAULTY`."""
    total = max(rows, 1)
    return Limit(name, faulty / total, maximum=max(most, MOST_FAULTY, FEWEST_CASES / total), is_overridable=True)


def _ledger_after(plan: Plan) -> Ledger:
    selection = plan.selection
    changes = {
        "contents": plan.contents,
        "names": selection.names(),
        "loads": plan.number,
        "loaded_after": {selection.request.ds: selection.after} | selection.ledger.loaded_after,
    }
    return selection.ledger.model_copy(update=changes)


def _register_plan(engine: Engine, plan: Plan, uris: dict[str, str], days: Set[str]) -> None:
    """Register the plan as the views `deliveries`, `parts` and `file_names`. `rows.py` explains their columns."""
    contents = plan.contents
    oldest_first = sorted(contents, key=lambda digest: version_of(plan, digest))
    versions = {digest: rank for rank, digest in enumerate(oldest_first)}
    first_folder = min((content.ds for content in contents.values() if content.ds), default="")
    deliveries = []
    for delivery in plan.deliveries:
        digest = delivery.file.content
        part = delivery.part
        load_number, day_written, _ = contents[digest].age
        row = {
            "_uri": uris[delivery.file.path],
            "ds": delivery.day,
            "_arrived": delivery.arrived,
            "_cohort": f"{load_number} {delivery.file.ds or day_written}",  # shared by the files that came together
            "_part": part.key,
            "_batch": part.batch,
            "_version": versions[digest],
            "_too_late": is_too_late(plan, delivery, first_folder),
            "_read_before": delivery.read_before,
        }
        deliveries.append([*row.values()])
    text_types = dict.fromkeys(("_uri", "ds", "_arrived", "_cohort"), TEXT)
    number_types = dict.fromkeys(("_part", "_batch", "_version"), NUMBER)
    engine.register_rows("deliveries", deliveries, **text_types, **number_types, _too_late=FLAG, _read_before=FLAG)

    # Each row is a part's key, batch and version, whether its file still exists, and whether it is withdrawn.
    parts: list[tuple] = [(key, None, None, False, True) for key in plan.withdrawn]
    for digest, content in contents.items():
        for day in days & content.parts.keys():
            part = content.parts[day]
            if part.key not in plan.withdrawn:
                parts.append((part.key, part.batch, versions[digest], digest in plan.selection.present, False))
    engine.register_rows("parts", parts, part=NUMBER, batch=NUMBER, version=NUMBER, is_present=FLAG, is_withdrawn=FLAG)
    engine.register_rows("file_names", uris.items(), source_file=TEXT, _uri=TEXT)
