"""How torch's threads behave on a worker that other steps share."""

import os


def share_cores() -> None:
    """Keep torch's idle threads from spinning, unless the user has set `OMP_WAIT_POLICY`.

    Call this before torch is imported.
    """
    if "OMP_WAIT_POLICY" in os.environ:
        return
    # By default idle threads spin, which beside another process makes scoring over ten times slower.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    if os.cpu_count() == 2:
        # A sleeping thread is woken for each operation, which one extra thread never repays. Arrow ignores MKL_*.
        os.environ.setdefault("MKL_NUM_THREADS", "1")
