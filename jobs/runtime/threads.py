"""How a step uses its worker's cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_THREADS = 4  # more would mostly wait for Python's interpreter lock


def share_cores() -> None:
    """Keep torch's idle threads from spinning, unless the user has set `OMP_WAIT_POLICY`.

    Call this before torch is imported.
    """
    if "OMP_WAIT_POLICY" in os.environ:
        return
    # By default idle threads spin, which beside another process makes scoring over ten times slower.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    if os.cpu_count() == 2:
        # Waking a second thread for each operation costs more than it gains. Unlike OMP_NUM_THREADS, this variable
        # limits torch without limiting Arrow.
        os.environ.setdefault("MKL_NUM_THREADS", "1")


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield the function's results in order, while threads work on the next few items.

    An executor's own `map` would read all the items at once.
    """
    threads = min(os.cpu_count() or 1, MOST_THREADS)
    started = deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
