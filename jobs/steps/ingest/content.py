"""The catalog's content vectors, which are attributes and not ID embeddings: the user's own, and encoded texts."""

from collections.abc import Iterator
from itertools import islice

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.encoder import encode_texts
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.sources import text_column_of, vector_column_of
from gme_pipeline.schemas.tables import ADS

BATCH_TEXTS = 5000


def with_content(night: Night, draft: Draft, ads: DataFrame) -> DataFrame:
    """Return the ads with their texts encoded as vectors. Fail if the user's own vectors differ in length."""
    for name, attribute in night.settings.ads.attributes.items():
        if attribute.encoder:
            ads = _with_text_vectors(night, draft, ads, name, attribute.encoder)
        elif attribute.type == "vector":
            # Each row has a length, one ad whose vector has that length, and the number of such ads.
            lengths = (
                ads.where(quoted_column(name).isNotNull())
                .groupBy(F.size(quoted_column(name)))
                .agg(F.min("ad_id"), F.count("*"))
            )
            commonest_first = sorted(lengths.collect(), key=lambda row: -row[2])
            if len(commonest_first) > 1:
                usual_length, _, _ = commonest_first[0]
                rare_length, ad_id, _ = commonest_first[-1]
                raise PipelineError(
                    f"The vectors of '{name}' must have one length, but ad {ad_id} has {rare_length} numbers "
                    f"where most have {usual_length}."
                )
    return ads


def _with_text_vectors(night: Night, draft: Draft, ads: DataFrame, name: str, encoder: str) -> DataFrame:
    """Return the ads with a vector for the text attribute `name`. Only texts that stored catalogs lack are encoded."""
    warehouse = night.warehouse
    text_column = text_column_of(name)
    vector_column = vector_column_of(name)
    text_vector_table = ADS.with_fields(night.settings.ads.stored).only(text_column, vector_column)
    newest_first = warehouse.days(ADS.name)[::-1]
    # Of the catalogs that used this encoder, take the newest of all and the newest up to this night.
    catalog_days: set[str] = set()
    for candidates in (newest_first, [ds for ds in newest_first if ds <= night.ds]):
        with_same_encoder = (ds for ds in candidates if _encoder_of(night, ds, name) == encoder)
        catalog_days.update(islice(with_same_encoder, 1))
    stored = night.frame(text_vector_table, [file for ds in sorted(catalog_days) for file in warehouse.files(ADS, ds)])
    not_yet_encoded = (
        ads.select(quoted_column(text_column))
        .where(quoted_column(text_column).isNotNull())
        .subtract(stored.select(quoted_column(text_column)))
    )
    texts = not_yet_encoded.toArrow()[0].sort().to_pylist()
    file = draft.staging.scratch(f"{fingerprint(name)}.parquet")
    warehouse.write(text_vector_table, file, _encode_in_batches(night, encoder, texts, text_vector_table))
    draft.findings.counts[f"{name}_encoded"] = len(texts)
    known = (
        stored.unionByName(night.frame(text_vector_table, [file]))
        .groupBy(quoted_column(text_column))
        .agg(F.min(quoted_column(vector_column)).alias(vector_column))
    )
    return ads.join(known, text_column, "left")


def _encoder_of(night: Night, ds: str, name: str) -> str | None:
    """Return the encoder that night `ds` used for the attribute `name`, if any."""
    ingested = night.manifests.get(ds, "ingest")
    return ingested.settings["ads"]["attributes"].get(name, {}).get("encoder") if ingested else None


def _encode_in_batches(night: Night, encoder: str, texts: list[str], text_vector_table: Table) -> Iterator[pa.Table]:
    for start in range(0, len(texts), BATCH_TEXTS):
        say(f"  encoding texts: {start:,} of {len(texts):,}")
        batch = texts[start : start + BATCH_TEXTS]
        vectors = encode_texts(encoder, night.settings.folder, batch)
        yield pa.table([batch, vectors], schema=text_vector_table.arrow_schema)
