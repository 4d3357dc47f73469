"""Whatever happens to the log, and in whatever order the nights run, each event is stored once."""

from collections import Counter
from random import Random

import pytest
from histories import DAYS, Coarse, History
from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test
from keyed_histories import Keyed
from small_store import Event, File, SmallStore

LAYOUTS = {
    "dated": {day: File(day, (Event(day, 0, 0, 0),)) for day in DAYS},
    "a file a day": {day: File(None, (Event(day, 0, 0, 0),)) for day in DAYS},
    "one file": {"all": File(None, tuple(Event(day, 0, 0, 0) for day in DAYS))},
}


@pytest.mark.parametrize(("machine", "histories"), [(History, 40), (Coarse, 10), (Keyed, 40)])
def test_random_histories(machine, histories):
    how = settings(
        max_examples=histories,
        stateful_step_count=20,
        derandomize=True,
        deadline=None,
        suppress_health_check=HealthCheck,
    )
    run_state_machine_as_test(machine, settings=how)


def test_a_corrected_file_beside_a_merged_copy_of_its_original_doubles_no_row():
    history = History()
    history.start(dated=False, with_ids=False)
    history.run_the_newest_night()
    history.copy_rename_or_compress(keep=False, number=0, suffix="")
    history.merge(first=0, keep=True, second=0)
    history.correct_a_label(number=0, row=1)
    history.run_the_newest_night()
    assert max(history.store.events().values()) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_any_order_each_night_sees_its_own_days(layout):
    for draw in map(Random, range(20)):
        store = SmallStore()
        for ds in [*draw.choices(DAYS, k=10), DAYS[-1]]:
            store.night(LAYOUTS[layout], ds, reload=draw.random() < 0.2)
            seen = Counter(event.day for event, arrived in store.rows.values() if max(event.day, arrived) <= ds)
            assert seen == Counter(day for day in DAYS if day <= ds)
