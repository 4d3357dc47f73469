"""The graph at the size of the paper's largest set, against a tenth of it and against a plain self-join."""

import resource
import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
from pipeline_runs import SKEWED_ATTRIBUTES, skewed_ads
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.edges import attribute_values, neighbor_edges
from gme_pipeline.jobs.runtime.spark import spark_session
from gme_pipeline.schemas.settings import Graph, Spark
from gme_pipeline.schemas.sources import Feature

OLD, NEW, CHECKED_ADS = 62_209, 531_593, 500


def ours(ads: DataFrame) -> DataFrame:
    return neighbor_edges(ads, Graph(), seed=0)


def self_join(ads: DataFrame) -> DataFrame:
    held = ads.select("ad_id", "is_old", F.explode("values").alias("value"))
    old = held.where("is_old").select(F.col("ad_id").alias("neighbor_id"), "value")
    pairs = held.join(old, "value").where("ad_id != neighbor_id").groupBy("ad_id", "neighbor_id")
    best = Window.partitionBy("ad_id").orderBy(F.desc("score"), F.xxhash64("ad_id", "neighbor_id"))
    return pairs.agg(F.count("*").alias("score")).withColumn("rank", F.row_number().over(best)).where("rank <= 10")


def frame_of(table: pd.DataFrame, old: int) -> DataFrame:
    table = table.assign(_status=np.where(table.index < old, "old", "new"))
    features = {name: Feature(type="category") for name in SKEWED_ATTRIBUTES}
    return attribute_values(spark_session(Spark()).createDataFrame(pa.table(table)), features).localCheckpoint()


def after_a_change(share: float) -> tuple[float, float]:
    """What bounds any update of last night's graph, once a `share` of the ads have other attributes.

    The share of ads whose edges differ, and the time to copy the edges over that to find and write them.
    """
    table = skewed_ads(OLD, NEW)
    changed, rows = table.copy(), table.sample(frac=share, random_state=0).index
    changed.loc[rows, [*SKEWED_ATTRIBUTES]] = table.sample(len(rows), random_state=1)[[*SKEWED_ATTRIBUTES]].to_numpy()
    read = spark_session(Spark()).read.parquet
    with TemporaryDirectory() as folder:

        def seconds(edges: Callable[[], DataFrame], name: str) -> float:
            started = time.monotonic()
            edges().hint("rebalance").write.parquet(f"{folder}/{name}")
            return time.monotonic() - started

        seconds(partial(ours, frame_of(table, OLD)), "before")
        whole = seconds(partial(ours, frame_of(changed, OLD)), "after")
        copied = seconds(partial(read, f"{folder}/before"), "copy")
        before, after = (
            read(f"{folder}/{name}").select("ad_id", "rank", "neighbor_id") for name in ("before", "after")
        )
        return after.exceptAll(before).select("ad_id").distinct().count() / len(table), copied / whole


def measure(search: Callable[[DataFrame], DataFrame], divisor: int) -> tuple[float, float]:
    """Seconds, and the neighbors' scores over the exact ones, on a sample of the ads."""
    old, table = OLD // divisor, skewed_ads(OLD // divisor, NEW // divisor)
    ads = frame_of(table, old)
    started = time.monotonic()
    edges = search(ads).localCheckpoint()
    seconds = time.monotonic() - started

    checked = table.sample(min(CHECKED_ADS, len(table)), random_state=0)
    [(found,)] = edges.where(F.col("ad_id").isin(list(checked.ad_id))).agg(F.sum("score")).collect()
    codes, exact = np.stack([pd.factorize(table[name])[0] for name in SKEWED_ATTRIBUTES], 1), 0
    for ad in checked.index:
        exact += np.sort((codes[:old] == codes[ad]).sum(1)[np.arange(old) != ad])[-10:].sum()
    return seconds, found / exact


def peak_mb() -> str:
    def peak(process: psutil.Process) -> int:
        with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1000

    java, *workers = map(peak, psutil.Process().children(recursive=True))
    driver = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    return f"peak MB so far: JVM {java}, Python driver {driver}, Python worker {max(workers)}"


if __name__ == "__main__":
    for warm_up in (ours, self_join):
        measure(warm_up, 50)
    (tenth, _), (whole, share) = measure(ours, 10), measure(ours, 1)
    print(f"whole {whole:.1f} s, a tenth {tenth:.1f} s: {whole / tenth:.1f}x; scores {share:.2%} of exact; {peak_mb()}")
    differing, copying = after_a_change(0.01)
    print(f"after 1% changed, {differing:.0%} of ads have other edges; copying takes {copying:.2f}x a full build")
    joined, _ = measure(self_join, 10)
    print(f"self-join of a tenth {joined:.1f} s: {joined / tenth:.1f}x ours; {peak_mb()}")
