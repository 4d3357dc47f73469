"""Whatever order the nights run in, each row is stored once, and is there for its own night."""

import random
from collections import Counter

import pytest

from gme_pipeline.jobs.sources.listing import SourceFile
from gme_pipeline.jobs.steps.ingest.ledger import Ledger
from gme_pipeline.jobs.steps.ingest.plan import Plan
from gme_pipeline.jobs.warehouse.history import Slice, as_of, slice_name

DAYS = [f"2024-03-0{day}" for day in range(1, 8)]
LAYOUTS = {
    "dated": {SourceFile(f"/{day}", 1, 1, day): {day: 1} for day in DAYS},
    "a file a day": {SourceFile(f"/{day}", 1, 1): {day: 1} for day in DAYS},
    "one file": {SourceFile("/all", 1, 1): dict.fromkeys(DAYS, 1)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_nights(layout, seed):
    files, draw = LAYOUTS[layout], random.Random(seed)
    ledger, stored = Ledger(timezone="UTC", mapping_key=""), []
    for ds in [*draw.choices(DAYS, k=10), DAYS[-1]]:
        plan = Plan(ledger, list(files), stored, ds, reload=draw.random() < 0.2, remap=False)
        load = plan.load({file.path: files[file] for file in plan.to_read}, lateness_days=1)
        assert not any(each.too_late for each in load.deliveries)
        added = [Slice(each.day, slice_name(each.arrived, load.ledger.loads, 0), "") for each in load.deliveries]
        ledger, stored = load.ledger, [each for each in stored if each not in load.replaced] + added
        assert Counter(each.day for each in as_of(stored, ds)) == Counter(day for day in DAYS if day <= ds)
    assert Plan(ledger, list(files), stored, DAYS[-1], reload=False, remap=False).to_read == []
