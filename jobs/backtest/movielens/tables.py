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
from gme_pipeline.jobs.features.counts import split_ads, with_counts
from gme_pipeline.jobs.features.fit_vocabulary import fit_vocabularies
from gme_pipeline.jobs.features.joins import join_users
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.frames import literal_paths
from gme_pipeline.jobs.graph.edges import earlier_ads, learn_similarity, neighbor_edges, with_evidence
from gme_pipeline.jobs.graph.rule import GraphRule
from gme_pipeline.jobs.runtime.spark import spark_session
from gme_pipeline.jobs.sources.mapping import ColumnMapping, catalog_mapping, log_mapping, users_mapping
from gme_pipeline.jobs.sources.reading import read_source
from gme_pipeline.schemas.sections import Graph


class Tables:
    """MovieLens as the pipeline's tables, for one published split. A movie is an ad, and a rating an impression."""

    def __init__(self, data: Path, protocol: Protocol, cache: Path) -> None:
        self.data = data
        self.protocol = protocol
        self.settings = settings_of(data)
        self.folder = cache.absolute() / fingerprint([pooch.file_hash(str(data / name)) for name in FILES])

    def ratings(self) -> pa.Table:
        """Return `ad_id`, `event_time`, `label` and the context features, in file order."""
        return pq.read_table(self._ratings_file())

    def ads(self) -> pa.Table:
        """Return each movie's `ad_id`, `impressions`, `_status` and attributes."""
        return pq.read_table(self._ads_file()).sort_by("ad_id")

    def edges(self, neighbors: int, seed: int, uses_paper_recipe: bool) -> pa.Table:
        """Return the graph's edges. Only old movies can be neighbors, since the others' ratings are test rows.

        `uses_paper_recipe` selects the GME paper's rule for choosing neighbors, in place of our weighted one.
        """
        # A smaller graph is the first ranks of the default one, so they share a cached file.
        graph = Graph(neighbors=max(neighbors, self.settings.graph.neighbors))

        def make() -> pa.Table:
            movies = self._read_frame(self._ads_file())
            by_movie = self._read_frame(self._ratings_file()).groupBy("ad_id")
            counts = by_movie.agg(F.count("*").alias("_impressions"), F.sum("label").alias("_clicks"))
            old = movies.where("_status = 'old'").join(counts, "ad_id")
            # A neighbor's weight grows with its recency, which is the same for all here, and with its rating count.
            old = with_evidence(old.withColumn("_recency", F.lit(1.0)))
            similarity = learn_similarity(old, self.settings.ads.attributes)
            earlier_file = self._cached_file(f"{self.protocol.name}-earlier", earlier_ads(old, similarity).toArrow)
            earlier = pads.dataset(earlier_file)
            return neighbor_edges(movies, earlier, GraphRule(similarity, graph, seed, uses_paper_recipe)).toArrow()

        kind = "paper" if uses_paper_recipe else "weighted"
        name = f"{self.protocol.name}-{kind}-graph-{graph.neighbors}-seed-{seed}"
        edges = pq.read_table(self._cached_file(name, make))
        return edges.filter(pc.field("rank") <= neighbors)

    def vocabulary(self, recipe: Recipe) -> Vocabulary:
        settings = self.settings
        fewest_ads = recipe.min_ads_per_value
        fewest_rows = recipe.min_rows_per_value

        def make() -> pa.Table:
            old = self._read_frame(self._ads_file()).where("_status = 'old'")
            rows = self._read_frame(self._ratings_file()).join(old, "ad_id", "left_semi")
            most_values = settings.model.max_vocabulary
            attributes = fit_vocabularies(old, "attribute", settings.ads.attributes, fewest_ads, most_values)
            context = fit_vocabularies(rows, "context", settings.context_features, fewest_rows, most_values)
            return Vocabulary(attributes + context).to_table()

        name = f"{self.protocol.name}-vocabulary-{fewest_ads}-{fewest_rows}"
        return Vocabulary.from_table(pq.read_table(self._cached_file(name, make)))

    def _ratings_file(self) -> Path:
        def make() -> pa.Table:
            log = self._read_source(log_mapping(self.settings), "ratings.dat", "ad_id", "event_time", "label")
            users = self._read_source(users_mapping(self.settings), "users.dat", "_id")
            numbered = log.append_column("_line", pa.array(range(len(log))))  # to restore the order after the join
            spark = self._spark()
            joined = join_users(spark.createDataFrame(numbered), "user_id", spark.createDataFrame(users))
            return joined.toArrow().sort_by("_line").drop_columns("_line")

        return self._cached_file("ratings", make)

    def _ads_file(self) -> Path:
        def make() -> pa.Table:
            catalog = self._read_frame(self._cached_file("movies", movies))
            counts = with_counts(self._read_frame(self._ratings_file()))
            # The total of clicks is dropped, since it would leak the test rows' labels.
            split = split_ads(counts, catalog, self.protocol.threshold).drop("clicks")
            return split.withColumnRenamed("status", "_status").join(catalog, "ad_id", "left").toArrow()

        def movies() -> pa.Table:
            return self._read_source(catalog_mapping(self.settings), "movies.dat", "ad_id")

        return self._cached_file(f"{self.protocol.name}-split", make)

    def _read_source(self, mapping: ColumnMapping, name: str, id_column: str, *columns: str) -> pa.Table:
        frame = read_source(self._spark(), mapping, [str(self.data.absolute() / name)])
        if frame is None:
            raise PipelineError(f"{self.data / name} is empty.")
        table = frame.select(F.col("_id").alias(id_column), *columns, *mapping.features, "_problem").toArrow()
        problems = table["_problem"].drop_null()
        if len(problems):
            raise PipelineError(f"{self.data / name} is not as MovieLens-1M has it: {problems[0]}.")
        return table.drop_columns("_problem")

    def _cached_file(self, name: str, make: Callable[[], pa.Table]) -> Path:
        path = self.folder / f"{name}.parquet"
        if not path.exists():
            say(f"Preparing {name}")
            self.folder.mkdir(parents=True, exist_ok=True)
            pq.write_table(make(), path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        return path

    def _read_frame(self, path: Path) -> DataFrame:
        return self._spark().read.parquet(*literal_paths([str(path)]))

    def _spark(self) -> SparkSession:
        return spark_session(self.settings.spark)
