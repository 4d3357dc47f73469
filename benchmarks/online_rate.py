"""The online model's learning rate on one core and synthetic rows, beside Vowpal Wabbit's: `online_rate.py`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from core_harness import seconds

from gme_core.online.keys import AD, FIRST_FAMILY, AdKeys, Events, KeyLists, hash_numbers, keys_of
from gme_core.online.learning import Learner
from gme_core.online.weights import Weights

ROWS, BATCH_ROWS, ADS = 5_000_000, 100_000, 10_000
# The number of values of each field. With the bias, the age and the ad, a row has 15 keys.
ATTRIBUTES = (20, 200, 1000, 2000, 3000, 5000)
CONTEXT = (3, 10, 24, 200, 1000, 100_000)
VOWPAL_ROWS = 500_000


def key_lists(values: np.ndarray, first_family: int) -> KeyLists:
    ones = np.ones((len(values), 1))
    blocks = [(keys_of(first_family + at, hash_numbers(column))[:, None], ones) for at, column in enumerate(values.T)]
    return KeyLists.from_blocks(len(values), blocks)


def vowpal_rate(values: np.ndarray, clicks: np.ndarray) -> float:
    """Return the rows a second from Vowpal Wabbit's own binary cache, less the time that it takes to start."""
    lines = [
        f"{2 * click - 1} | " + " ".join(f"f{at}_{value}" for at, value in enumerate(row))
        for row, click in zip(values.tolist(), clicks.astype(int).tolist(), strict=True)
    ]
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for count in (1, len(lines)):
            data = Path(folder, f"{count}.vw")
            data.write_text("\n".join(lines[:count]) + "\n")
            command = [sys.executable, "-m", "vowpalwabbit", "-d", str(data), "-c", "--quiet"]
            command += ["--ftrl", "--loss_function", "logistic", "-b", "22"]
            times.append(seconds(lambda command=command: subprocess.run(command, check=True), 3))
    return len(lines) / (times[1] - times[0])


def main() -> None:
    random = np.random.default_rng(0)
    attributes = random.integers(ATTRIBUTES, size=(ADS, len(ATTRIBUTES)))
    ads = AdKeys.without_neighbors(
        keys_of(AD, hash_numbers(np.arange(ADS))), key_lists(attributes, FIRST_FAMILY), np.full(ADS, -3.5)
    )
    ad = random.integers(ADS, size=ROWS)
    context = random.integers(CONTEXT, size=(ROWS, len(CONTEXT)))
    clicks = (random.random(ROWS) < 0.03).astype(float)
    hour = np.linspace(0, 24, ROWS)
    batches = []
    for rows in np.split(np.arange(ROWS), ROWS // BATCH_ROWS):
        keys = key_lists(context[rows], FIRST_FAMILY + len(ATTRIBUTES))
        batches.append(Events(ads, ad[rows], hour[rows], np.ones(len(rows)), clicks[rows], np.zeros(len(rows)), keys))

    def learn(fading_variance: float) -> None:
        priors = np.tile([0.03, fading_variance, 18], (FIRST_FAMILY + len(ATTRIBUTES) + len(CONTEXT), 1))
        learner = Learner(Weights.untrained(priors))
        for events in batches:
            learner.learn(events)

    baseline = vowpal_rate(np.column_stack([ad, attributes[ad], context])[:VOWPAL_ROWS], clicks[:VOWPAL_ROWS])
    print(f"Vowpal Wabbit: {baseline:,.0f} rows a second")
    for name, variance in (("lasting weights", 0), ("every weight also fades", 0.03)):
        rate = ROWS / seconds(lambda variance=variance: learn(variance), 3)
        print(f"{name}: {rate:,.0f} rows a second, {rate / baseline:.1f} times that")


if __name__ == "__main__":
    main()
