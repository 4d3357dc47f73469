"""The declaration of every table in the warehouse: its columns, their meaning, its key and its expectations.

A `Table` takes its name, the step that writes it, the words that complete "One row per", and its columns. A `Column`
takes its name, its type and its meaning. These texts become `docs/tables.md`.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

from gme_pipeline.schemas.declaration import FLOATS, WORDS, Column, Table

TEXT = pa.string()
COUNT = pa.int64()
SMALL = pa.int32()
REAL = pa.float64()
INSTANT = pa.timestamp("us", tz="UTC")

AD_ID = Column("ad_id", TEXT, "The ad's ID, as the source spells it.")
LABEL = Column("label", SMALL, "1 for a click, else 0.", allowed=(0, 1))
ARRIVED = Column("arrived_ds", TEXT, "The first night that may use it.")
DRAW = Column("draw", COUNT, "A pseudo-random number fixed by the event; samples are drawn by it.")
MODEL_VERSION = Column("model_version", TEXT, "The model that the vector belongs to, a folder of `models/`.")
CLICK_COUNT = Column("clicks", COUNT, "How many of those were clicked.", minimum=0)
LOG_FEATURES = "the log's features"

IMPRESSIONS = Table(
    "impressions",
    "ingest",
    "clean event, under the day on which it happened",
    (
        AD_ID,
        Column("event_time", INSTANT, "When the ad was shown."),
        ARRIVED,
        LABEL,
        Column("event_id", TEXT, "The source's event ID, if it has one.", required=False),
        DRAW,
    ),
    key=("ad_id", "event_time", "draw"),
    extras=f"{LOG_FEATURES}, any `_score`, and for a row of totals or with a weight its `_impressions` and `_clicks`",
)
EVENT_ID = Column("event_id", TEXT, "The impression's event ID.")
CLICKS = Table(
    "clicks",
    "ingest",
    "distinct row of `clicks.path`, whether or not it labels an impression, under the day on which it happened",
    (EVENT_ID, Column("click_time", INSTANT, "When it happened."), ARRIVED),
    key=("event_id", "click_time"),
)
LABELS = Table(
    "labels",
    "ingest",
    "impression that one of `clicks` came for in time, under the impression's day",
    (
        AD_ID,
        EVENT_ID,
        Column("event_time", INSTANT, "When the ad was shown."),
        Column("known_at", INSTANT, "The first click's time, or else the start of the later day on which it came."),
        ARRIVED,
        Column("_impressions", COUNT, "0, so that these rows add to those of `daily_counts`.", allowed=(0,)),
        Column("_clicks", COUNT, "1.", allowed=(1,)),
    ),
    key=("event_id", "event_time"),
)
QUARANTINE = Table(
    "quarantine",
    "ingest",
    "refused row, under the night that refused it",
    (
        Column("source_file", TEXT, "The file that the row is in."),
        Column("reason", TEXT, "Why it was refused. Starts with `late` for an event that came too late."),
        Column("raw", TEXT, "The row as text."),
    ),
)
ORIGINS = Table(
    "origins",
    "ingest",
    "row of a log file that is a stored impression or a copy of one, under the day on which it happened",
    (
        Column("source_file", TEXT, "The file, where it was when it was read."),
        Column("part", COUNT, "The ledger's number for that file's rows of that day."),
        Column("content", COUNT, "A hash of the row."),
        replace(DRAW, meaning="The `draw` of the row in `impressions` that it became, or is a copy of."),
    ),
)
CLICK_ORIGINS = Table(
    "click_origins",
    "ingest",
    "row of a click file that is a stored click or a copy of one, under the day on which it happened",
    (*ORIGINS.columns[:3], replace(DRAW, meaning="The same as `content`.")),
)
DAILY_COUNTS = Table(
    "daily_counts",
    "ingest",
    "ad, day and delivery; sum the rows for a day's total",
    (
        AD_ID,
        ARRIVED,
        Column("_impressions", COUNT, "Impressions.", minimum=1),
        replace(CLICK_COUNT, name="_clicks"),
        Column("event_time", INSTANT, "The latest of them."),
    ),
    extras="the ad's attributes at that time, when there is no catalog",
)
ADS = Table(
    "ads",
    "ingest",
    "ad of the night's catalog",
    (AD_ID,),
    key=("ad_id",),
    extras="the attributes, and where ads end `_is_active` and `_created`",
)
# The further columns of `ADS` that say whether an ad is live. They are stored only if the settings let ads end.
LIVENESS_COLUMNS = (
    Column("_is_active", pa.bool_(), "Whether it meets `ads.active`.", required=False),
    Column("_created", INSTANT, "From `ads.created`.", required=False),
)
USERS = Table(
    "users",
    "ingest",
    "user of the night's users file",
    (Column("_id", TEXT, "The user's ID, as the source spells it."),),
    key=("_id",),
    extras="the users' features",
)
AD_SPLIT = Table(
    "ad_split",
    "split",
    "live ad known on the night, from the catalog or the log",
    (
        AD_ID,
        Column("impressions", COUNT, "Impressions so far, or within `split.window_days`.", minimum=0),
        CLICK_COUNT,
        Column("status", TEXT, "`old` above `split.threshold` impressions.", allowed=("old", "new")),
    ),
    key=("ad_id",),
)
ATTRIBUTE_WEIGHTS = Table(
    "attribute_weights",
    "graph",
    "attribute, with what the graph has learned of it",
    (
        Column("attribute", TEXT, "Its name, or `_NAME_vector` for an encoded text."),
        Column("type", TEXT, "Its type."),
        Column("weight", REAL, "Its share of the variance that attributes explain in ads' logits.", minimum=0),
        Column("bucket_edges", pa.list_(REAL), "For a number: the lower ends of its ranges."),
        Column("center", FLOATS, "For a vector: the mean, from which directions are compared."),
        Column("common_values", WORDS, "For a text or a list: the values that over a thousandth of the ads hold."),
        Column("rarities", FLOATS, "How much each of those counts."),
    ),
    key=("attribute",),
)
EARLIER_ADS = Table(
    "earlier_ads",
    "graph",
    "ad that can be a neighbor: any that has been shown, live or ended, or with `model.recipe: paper` any old one",
    (
        AD_ID,
        Column("evidence", REAL, "Rises from 0 to 1 with its impressions, and is 0.5 where they merit 5 clicks."),
        Column("recency", REAL, "Halves for every 90 days since it was last shown."),
        Column("values", WORDS, "Its attribute values, as `attribute=value`."),
        Column("scales", FLOATS, "A shared value adds the product of its two scales to two ads' similarity."),
        Column("vector", FLOATS, "Its vectors, centered, scaled and joined. Their dot product is added too."),
    ),
    key=("ad_id",),
)
NEIGHBORS = Table(
    "neighbors",
    "graph",
    "edge from a live ad to one of `earlier_ads` other than itself",
    (
        AD_ID,
        Column("neighbor_id", TEXT, "An earlier ad that shares an attribute value with it, or has a like vector."),
        Column("rank", SMALL, "1 for the best neighbor.", minimum=1),
        Column("score", REAL, "How many distinct attribute values the two share.", minimum=0),
        Column("shared", WORDS, "Those values, as `attribute=value`."),
        Column(
            "weight",
            REAL,
            "Their similarity, times the neighbor's evidence and recency. Edges are ranked by it. "
            "With `model.recipe: paper`, the share of the ad's values that the neighbor has too.",
            minimum=0,
        ),
    ),
    key=("ad_id", "neighbor_id"),
)
WARMUP = Table(
    "samples/warmup",
    "samples",
    "impression kept to warm up an ad that was new lately; at most `model.rows_per_ad` an ad",
    (AD_ID, LABEL, DRAW),
    extras="the log's and the users' features",
)
VOCABULARY = Table(
    "samples/vocabulary",
    "samples",
    "code of a field, on nights that train; each model keeps a copy",
    (
        Column("role", TEXT, "Whether the field describes the ad.", allowed=("attribute", "context")),
        Column("field", TEXT, "The feature's name."),
        Column("type", TEXT, "The feature's type.", allowed=("category", "text", "list", "number")),
        Column("width", SMALL, "How many codes the field takes in a row.", minimum=1),
        Column("code", SMALL, "0 pads, 1 is a missing value, 2 an unseen one; values start at 3.", minimum=0),
        Column("value", TEXT, "The value, or a number's range. Null for codes 0 to 2.", required=False),
        Column("lower", REAL, "A number has the last code whose `lower` it reaches.", required=False),
    ),
    key=("role", "field", "code"),
)
SHARDS = Table(
    "samples/shards",
    "samples",
    "training impression of an old ad, on nights that train",
    (AD_ID, LABEL, DRAW, Column("context", pa.list_(SMALL), "The context fields' codes, side by side.")),
)
TASKS = replace(SHARDS, name="samples/tasks", row="impression of a generator's task, on nights that train")
# An ad that has ended is in neither `ad_split` nor `neighbors`, but a model still trains on it. These three hold what
# training needs of such ads.
ENDED_SPLIT = replace(
    AD_SPLIT,
    name="samples/ended_split",
    step="samples",
    row="ended ad that has impressions to train on, on nights that train",
)
ENDED_ADS = replace(
    ADS, name="samples/ended_ads", step="samples", row="such ad, without a catalog", extras="the attributes"
)
ENDED_NEIGHBORS = replace(
    NEIGHBORS, name="samples/ended_neighbors", step="samples", row="edge from one of those to an earlier ad"
)
VECTORS = Table(
    "vectors",
    "score",
    "ad that the night's model has no trained vector for, as scored and before publishing",
    (
        AD_ID,
        Column("embedding", pa.list_(pa.float32()), "The ad's ID vector."),
        Column("source", TEXT, "`warmed` once its own impressions count.", allowed=("generated", "warmed")),
        Column("generator", TEXT, "The generator that made the vector, or its prior."),
        MODEL_VERSION,
        Column("impressions", COUNT, "The ad's impressions as of the night.", minimum=0),
        Column("neighbor_count", SMALL, "The ad's neighbors in the night's graph.", minimum=0),
        Column("event_timestamp", INSTANT, "The end of the night's day, from when the vector is valid."),
    ),
    key=("ad_id",),
)
WARMED = replace(
    VECTORS.only("ad_id", "embedding"),
    name="warmed",
    row="ad of `vectors`, as the warm-up leaves it, before the online model's weights are folded in",
)
AD_EMBEDDINGS = replace(
    VECTORS,
    name="feature_store/ad_embeddings",
    step="publish",
    row="ad and night, as published; a Delta table",
)
CURRENT = Table(
    "feature_store/current",
    "refresh",
    "live ad, old ones included, all for one model; a Delta table without partitions, which `publish` renews",
    (
        AD_ID,
        Column("embedding", FLOATS, "The ad's ID vector."),
        Column("covariance", FLOATS, "Of that vector, row by row."),
        Column("click_rate", REAL, "Its expected click rate, in the log's typical context.", minimum=0),
        Column("click_rate_sd", REAL, "The standard deviation of that rate.", minimum=0),
        Column("source", TEXT, "What the vector started from.", allowed=("trained", "generated", "warmed")),
        Column("impressions", COUNT, "The night's count, and those that refreshes have seen since.", minimum=0),
        MODEL_VERSION,
        Column("as_of", INSTANT, "The time of the night or refresh that last changed the row."),
        Column("attributes", pa.list_(SMALL), "The ad's attributes, as the codes that the ranker takes."),
        replace(CLICK_COUNT, meaning="How many of the `impressions` were clicked."),
        Column(
            "age_hours", REAL, "Since its first impression, when the row was made. Null before that.", required=False
        ),
        Column(
            "prior_click_rate", REAL, "The click rate that its attributes and neighbors alone suggest.", required=False
        ),
        Column("own_effect", REAL, "What its own clicks add to that rate's logit.", required=False),
        Column("age_effect", REAL, "What its age adds to that logit.", required=False),
        Column("logit_offset", REAL, "With `impressions.score`: what to add to that score's logit.", required=False),
    ),
    key=("ad_id",),
    extras="`effect_NAME` for each attribute: its part in the logit of `prior_click_rate`, beyond the generator's",
)
WEIGHTS = Table(
    "feature_store/weights",
    "refresh",
    "online weight that is not folded into an ad's vector; a Delta table without partitions, which follows `current`",
    (
        Column("field", TEXT, "A feature of the log or of the user. Null for the global bias.", required=False),
        Column("value", TEXT, "Its value, one of a list's, or a number's range.", required=False),
        Column(
            "crossed_field",
            TEXT,
            "For a cross: another such feature, `ad_id`, or `ad.` and the name of an attribute.",
            required=False,
        ),
        Column("crossed_value", TEXT, "That field's value.", required=False),
        Column("weight", REAL, "What to add to the ranker's logit for an impression with these values."),
        replace(MODEL_VERSION, meaning="The model whose logit it adds to."),
        Column("as_of", INSTANT, "The time of the night or refresh that published the table."),
    ),
    key=("field", "value", "crossed_field", "crossed_value"),
)
RETIRED = "retired"  # the `source` of a row that says that its ad is no longer served
HISTORY = replace(
    CURRENT.without("covariance", "attributes"),
    name="feature_store/history",
    row="row that `current` has had, under the night that then served; `as_of` is when it became visible, "
    f"and an ad that left has the source `{RETIRED}` and no values",
    key=(),
)


def effect_column(attribute: str) -> str:
    """Return the name of an attribute's effect, without the characters that Delta and Feast do not allow."""
    return "effect_" + re.sub(r"\W", "_", attribute)


def with_effects(table: Table, attributes: Iterable[str]) -> Table:
    """Return `CURRENT` or `HISTORY` with a column for the effect of each of these attributes."""
    names = dict.fromkeys(map(effect_column, attributes))  # two attributes may get the same name
    effects = (Column(name, REAL, "An attribute's effect, in logits.", required=False) for name in names)
    return table.with_columns(*effects)


METRICS = Table(
    "metrics",
    "report",
    "figure measured on the day's impressions, with the vectors published the night before",
    (
        Column(
            "vectors",
            TEXT,
            "Ours, or a baseline in their place.",
            allowed=("published", "mean-vector", "random", "counters", "logged"),
        ),
        Column(
            "bucket",
            TEXT,
            "`all` published ads; those with so many impressions the night before, such as `0` or `1-19`; "
            "or `no-vector`, the ads that the night before did not know.",
        ),
        Column(
            "metric",
            TEXT,
            "`calibration` is the mean prediction over the mean label. "
            "A baseline's `logloss_gain` is its log loss less ours, with a paired interval.",
            allowed=("auc", "logloss", "calibration", "logloss_gain"),
        ),
        Column("value", REAL, "Null where the rows leave it undefined.", required=False),
        Column("low", REAL, "The 95% interval's lower end, from resampling ads.", required=False),
        Column("high", REAL, "Its upper end.", required=False),
        Column("ads", COUNT, "Ads measured.", minimum=1),
        Column("impressions", COUNT, "Impressions measured.", minimum=1),
        CLICK_COUNT,
        MODEL_VERSION,
    ),
    key=("vectors", "bucket", "metric"),
)

TABLES = (
    AD_EMBEDDINGS,
    CURRENT,
    WEIGHTS,
    HISTORY,
    IMPRESSIONS,
    CLICKS,
    LABELS,
    ORIGINS,
    CLICK_ORIGINS,
    QUARANTINE,
    DAILY_COUNTS,
    ADS,
    USERS,
    AD_SPLIT,
    ATTRIBUTE_WEIGHTS,
    EARLIER_ADS,
    NEIGHBORS,
    WARMUP,
    VOCABULARY,
    SHARDS,
    TASKS,
    ENDED_SPLIT,
    ENDED_ADS,
    ENDED_NEIGHBORS,
    WARMED,
    VECTORS,
    METRICS,
)
