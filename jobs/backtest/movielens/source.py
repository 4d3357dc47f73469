"""MovieLens-1M (GroupLens Research; Harper and Konstan, 2015) as an ad log, and its two published splits."""

from dataclasses import dataclass
from pathlib import Path

import pooch

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.settings import Settings

URL = "https://files.grouplens.org/datasets/movielens/ml-1m.zip"
CHECKSUM = "md5:c4d9eecfca2ab87c1945afe126590906"
FILES = ("ratings.dat", "movies.dat", "users.dat")
# A new movie's first rows are three rounds of warm-up, and the rest are its test rows.
# These are its numbers of warm-up rows before the first round, and after each.
WARM_ROWS = (0, 20, 40, 60)


@dataclass(frozen=True)
class Protocol:
    """A published split. Movies with over `threshold` ratings are old, and others with at least `fewest` are new."""

    name: str
    threshold: int
    fewest: int
    by_time: bool  # else a new movie's rows stand in file order


PROTOCOLS = {
    "gme": Protocol("gme", threshold=299, fewest=80, by_time=False),  # Ouyang et al., SIGIR 2021
    "emerg": Protocol("emerg", threshold=200, fewest=60, by_time=True),  # Wang et al., KDD 2024
}


def locate_data(data: Path | None) -> Path:
    """Return the folder of the three files: `data`, its `ml-1m`, or without `data` a cached download."""
    if data is None:
        return download(URL, CHECKSUM, pooch.os_cache("gme"))
    folder = data / "ml-1m" if (data / "ml-1m").is_dir() else data
    if lacking := [name for name in FILES if not (folder / name).is_file()]:
        raise PipelineError(
            f"{folder} has no {', '.join(lacking)}. Give --data the unpacked {URL}, or leave it out to download that."
        )
    return folder


def download(url: str, checksum: str, cache: Path) -> Path:
    advice = "Get it from https://grouplens.org/datasets/movielens/1m/ and pass its folder as --data."
    unzip = pooch.Unzip([f"ml-1m/{name}" for name in (*FILES, "README")], extract_dir=".")
    try:
        pooch.retrieve(url, checksum, "ml-1m.zip", cache, unzip)
    except OSError as error:
        raise PipelineError(f"Could not download {url}: {error}. {advice}") from None
    except ValueError:
        raise PipelineError(f"The download from {url} does not have the checksum {checksum}. {advice}") from None
    return cache / "ml-1m"


def settings_of(folder: Path) -> Settings:
    """Return the settings that read MovieLens from the folder, as `examples/movielens.yml` does."""

    def source(name: str, *columns: str) -> dict[str, object]:
        return {"path": str(folder.absolute() / name), "delimiter": "::", "columns": list(columns)}

    impressions = source("ratings.dat", "user_id", "movie_id", "rating", "timestamp") | {
        "ad_id": "movie_id",
        "time": {"column": "timestamp", "format": "epoch_seconds"},
        "label": {"column": "rating", "at_least": 4},
        "features": {"user_id": "category"},
    }
    ads = source("movies.dat", "movie_id", "title", "genres") | {
        "encoding": "latin-1",
        "id": "movie_id",
        "attributes": {
            # A title ends in its year, as in "Toy Story (1995)".
            "year": {"type": "category", "sql": "substring(title, -5, 4)"},
            "title": {"type": "text", "sql": "left(title, length(title) - 6)", "max_values": 5},
            "genres": {"type": "list", "separator": "|", "max_values": 5},
        },
    }
    users = source("users.dat", "user_id", "gender", "age", "occupation", "zip") | {
        "id": "user_id",
        "features": dict.fromkeys(("gender", "age", "occupation"), "category"),
    }
    return Settings.model_validate({"impressions": impressions, "ads": ads, "users": users})
