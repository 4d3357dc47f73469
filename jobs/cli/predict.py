"""`gme predict`."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from pyspark.sql import functions as F

from gme_core import Ads
from gme_pipeline.jobs.cli.output_file import converted, text_format
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.joins import with_users
from gme_pipeline.jobs.models.loaded import LoadedModel, served_vectors
from gme_pipeline.jobs.models.tensors import BATCH_ROWS, attributes_of, content_in, positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.dialect import dialect_of, plain
from gme_pipeline.jobs.sources.reading import Mapping, findings, log_mapping, read_source, refuse_misread


class Predictor:
    def __init__(self, night: Night) -> None:
        self.model: LoadedModel
        self.model, served = served_vectors(night)
        self.ids, self.vectors = served["ad_id"].combine_chunks(), self.model.vectors_in(served)
        self.attributes = attributes_of(night, self.model.vocabulary, self.ids)
        self.attribute_names = list(night.settings.logged_attributes)
        self.unknown_rows = 0

    def probabilities(self, rows: pa.Table) -> torch.Tensor:
        ad = positions(rows["ad_id"], self.ids)
        vectors, attributes = self.vectors[ad], self.attributes[ad]
        if count := int((unknown := ad < 0).sum()):
            # An ad that the night never saw starts as any other without neighbors, from what its row says of it.
            described = rows.select(self.attribute_names).filter(pa.array(unknown.numpy()))
            attributes[unknown] = torch.from_numpy(self.model.vocabulary.encode("attribute", described))
            none, content = (
                torch.full((count,), -1),
                content_in(rows.filter(pa.array(unknown.numpy())).select(["ad_id"]), self.model.core.layout.content),
            )
            alone = Ads(attributes[unknown], none[:, None].int(), none, content)
            vectors[unknown] = self.model.core.generate(alone, torch.arange(count))
            self.unknown_rows += count
        return self.model.core.predict(vectors, attributes, self.model.context(rows))


def predict_file(night: Night, input: Path, output: Path) -> None:
    if output.exists() and output.samefile(input):
        raise PipelineError("--output is the input file, which would be lost.")
    as_text, predictor = text_format(output), Predictor(night)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.absolute().parent, prefix=".gme-") as folder:
        parts = _parse(night, input.resolve(), Path(folder) / "parsed")
        original = pa.schema(pq.read_schema(parts[0]).field("_original").type)
        if "probability" in original.names:
            raise PipelineError(f"{input} has a column named probability already.")
        schema, count = original.append(pa.field("probability", pa.float32())), 0
        with pq.ParquetWriter(finished := Path(folder) / "scored", schema) as writer:
            for rows in _batches(parts):
                columns = [pc.struct_field(rows["_original"], at) for at in range(len(original))]
                writer.write_table(pa.table([*columns, predictor.probabilities(rows).numpy()], schema=schema))
                count += len(rows)
        (converted(finished, as_text) if as_text else finished).replace(output)
    if predictor.unknown_rows:
        say(f"Rows of ads that night {night.ds} does not know got a cold vector: {predictor.unknown_rows:,} of them.")
    say(f"Wrote {count:,} rows to {output}, by model {predictor.model.version}.")


def _parse(night: Night, input: Path, folder: Path) -> list[Path]:
    """Parquet files of the features and the `_original` row, which in name order are in the input's order."""
    mapping = _mapping_for(night, input)
    rows = read_source(night.spark, mapping, [str(input)], keep_original=True)
    if rows is None:
        raise PipelineError(f"{input} is empty.")
    rows = rows.withColumnRenamed("_id", "ad_id")
    found = rows.groupBy("_uri").agg(F.count("*"), F.count("_problem"), F.min("_problem"), *findings()).collect()
    refuse_misread(mapping, found)
    for _, total, faulty, example, *_ in found:
        if 2 * faulty > total:
            raise PipelineError(f"{input} does not read like the log: in {faulty:,} of {total:,} rows, {example}.")
        if faulty:
            say(f"WARNING: faulty rows are scored with what they have: {faulty:,} of them. Such as: {example}.")
    with_users(night, rows).orderBy("_position").write.parquet(str(folder))
    return sorted(folder.glob("*.parquet"))


def _mapping_for(night: Night, input: Path) -> Mapping:
    """The log's. A header that names the ad's ID wins over the log's `columns` and `delimiter`."""
    mapping = replace(log_mapping(night.settings), time=None, label=None, event_id=None)
    headed = mapping.source.model_copy(update={"columns": None, "delimiter": None})
    dialect = dialect_of(str(input), headed, mapping.id)
    return replace(mapping, source=headed) if dialect and plain(mapping.id) in map(plain, dialect.columns) else mapping


def _batches(parts: list[Path]) -> Iterator[pa.Table]:
    for part in parts:
        yield from map(pa.table, pq.ParquetFile(part).iter_batches(BATCH_ROWS))
