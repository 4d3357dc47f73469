"""The pipeline's reading, split, graph and vocabulary, run on MovieLens.

Each result is kept as parquet under a digest of the input, so Spark starts only for what is not there yet.
"""

from collections.abc import Callable
from pathlib import Path

import pooch
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as pads
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from gme_core import Recipe
from gme_pipeline.jobs.backtest.movielens.source import FILES, Protocol, settings_of
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.codings import fit_codings
from gme_pipeline.jobs.features.counts import split_ads
from gme_pipeline.jobs.features.joins import join_users
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.frames import literal_paths
from gme_pipeline.jobs.graph.edges import earlier_ads, learn_similarity, neighbor_edges, with_evidence
from gme_pipeline.jobs.graph.rule import GraphRule
from gme_pipeline.jobs.runtime.spark import spark_session
from gme_pipeline.jobs.sources.mapping import Mapping, catalog_mapping, log_mapping, users_mapping
from gme_pipeline.jobs.sources.reading import read_source
from gme_pipeline.schemas.settings import Graph


class Tables:
    def __init__(self, data: Path, protocol: Protocol, cache: Path) -> None:
        self.data, self.protocol, self.settings = data, protocol, settings_of(data)
        self.folder = cache.absolute() / fingerprint([pooch.file_hash(str(data / name)) for name in FILES])

    def ratings(self) -> pa.Table:
        """`ad_id`, `event_time`, `label` and the context features, in file order."""
        return pq.read_table(self._ratings())

    def ads(self) -> pa.Table:
        """`ad_id`, `impressions`, `_status` and the attributes."""
        return pq.read_table(self._ads()).sort_by("ad_id")

    def edges(self, neighbors: int, seed: int, is_papers: bool) -> pa.Table:
        """Only the old movies can be neighbors, since the others' ratings are test rows."""
        graph = Graph(neighbors=max(neighbors, self.settings.graph.neighbors))  # fewer are the first of these

        def make() -> pa.Table:
            movies = self._frame(self._ads())
            by_movie = self._frame(self._ratings()).groupBy("ad_id")
            counts = by_movie.agg(F.count("*").alias("_impressions"), F.sum("label").alias("_clicks"))
            old = with_evidence(
                movies.where("_status = 'old'").join(counts, "ad_id").withColumn("_recency", F.lit(1.0))
            )
            similarity = learn_similarity(old, self.settings.ads.attributes)
            earlier = pads.dataset(self._kept(f"{self.protocol.name}-earlier", earlier_ads(old, similarity).toArrow))
            return neighbor_edges(movies, earlier, GraphRule(similarity, graph, seed, is_papers)).toArrow()

        kind = "paper" if is_papers else "weighted"
        edges = pq.read_table(self._kept(f"{self.protocol.name}-{kind}-graph-{graph.neighbors}-seed-{seed}", make))
        return edges.filter(pc.field("rank") <= neighbors)

    def vocabulary(self, recipe: Recipe) -> Vocabulary:
        settings, fewest_ads, fewest_rows = self.settings, recipe.min_ads_per_value, recipe.min_rows_per_value

        def make() -> pa.Table:
            old = self._frame(self._ads()).where("_status = 'old'")
            rows, most = self._frame(self._ratings()).join(old, "ad_id", "left_semi"), settings.model.max_vocabulary
            attributes = fit_codings(old, "attribute", settings.ads.attributes, fewest_ads, most)
            context = fit_codings(rows, "context", settings.context_features, fewest_rows, most)
            return Vocabulary(attributes + context).to_table()

        name = f"{self.protocol.name}-vocabulary-{fewest_ads}-{fewest_rows}"
        return Vocabulary.from_table(pq.read_table(self._kept(name, make)))

    def _ratings(self) -> Path:
        def make() -> pa.Table:
            log = self._source(log_mapping(self.settings), "ratings.dat", "ad_id", "event_time", "label")
            users = self._source(users_mapping(self.settings), "users.dat", "_id")
            numbered, frame = log.append_column("_line", pa.array(range(len(log)))), self._spark().createDataFrame
            return join_users(frame(numbered), "user_id", frame(users)).toArrow().sort_by("_line").drop_columns("_line")

        return self._kept("ratings", make)

    def _ads(self) -> Path:
        def make() -> pa.Table:
            catalog = self._frame(self._kept("movies", movies))
            counts = self._frame(self._ratings()).withColumns({"_impressions": F.lit(1), "_clicks": F.col("label")})
            # Without the total of clicks, which counts test rows.
            split = split_ads(counts, catalog, self.protocol.threshold).drop("clicks")
            return split.withColumnRenamed("status", "_status").join(catalog, "ad_id", "left").toArrow()

        def movies() -> pa.Table:
            return self._source(catalog_mapping(self.settings), "movies.dat", "ad_id")

        return self._kept(f"{self.protocol.name}-split", make)

    def _source(self, mapping: Mapping, name: str, id_column: str, *columns: str) -> pa.Table:
        frame = read_source(self._spark(), mapping, [str(self.data.absolute() / name)])
        if frame is None:
            raise PipelineError(f"{self.data / name} is empty.")
        table = frame.select(F.col("_id").alias(id_column), *columns, *mapping.features, "_problem").toArrow()
        if len(problems := table["_problem"].drop_null()):
            raise PipelineError(f"{self.data / name} is not as MovieLens-1M has it: {problems[0]}.")
        return table.drop_columns("_problem")

    def _kept(self, name: str, make: Callable[[], pa.Table]) -> Path:
        path = self.folder / f"{name}.parquet"
        if not path.exists():
            say(f"Preparing {name}")
            self.folder.mkdir(parents=True, exist_ok=True)
            pq.write_table(make(), path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        return path

    def _frame(self, path: Path) -> DataFrame:
        return self._spark().read.parquet(*literal_paths([str(path)]))

    def _spark(self) -> SparkSession:
        return spark_session(self.settings.spark)
