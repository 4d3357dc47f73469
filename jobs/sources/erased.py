"""Keeps erased users out of what Spark reads from a source."""

import re

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.warehouse.forgotten import BETWEEN_CELLS, DIGITS, Forgotten


def without_erased(rows: DataFrame, forgotten: Forgotten) -> DataFrame:
    for field, digests in forgotten.digests.items():
        if digests:
            own = F.array(named(field) if field in rows.columns else F.lit(None).cast("string"))
            cells = F.when(F.col("_is_malformed"), F.split("_raw", BETWEEN_CELLS)).otherwise(own)
            # As SQL, since each of many literals would take a call to the JVM.
            listed = "', '".join(re.findall("[0-9a-f]+", " ".join(digests)))
            is_hit = F.expr(f"exists(_cells, x -> left(sha2('{forgotten.salt}' || x, 256), {DIGITS}) IN ('{listed}'))")
            rows = rows.withColumn("_cells", cells).withColumn("_cells", F.coalesce(is_hit, F.lit(False)))
            marks = {
                "_passes": F.col("_passes") & ~F.col("_cells"),
                "_doubt": F.when(~F.col("_cells"), F.col("_doubt")),
            }
            rows = rows.withColumns(marks).drop("_cells")
    return rows
