"""Feast's DuckDB offline store, for a reader that has the repository at another path than its writer.

Feast's own store resolves a relative path from the working directory, so the registry has to hold the writer's absolute
paths. This subclass replaces them with paths under the reader's repository.
"""

import os
from pathlib import Path
from typing import Any

from feast import FeatureView, RepoConfig
from feast.infra.offline_stores.duckdb import DuckDBOfflineStore, DuckDBOfflineStoreConfig

NIGHTLY_VIEW = "ad_embeddings"
CURRENT_VIEW = "current"
# Each view's files, relative to the repository's folder.
OFFLINE_FILES = {NIGHTLY_VIEW: "offline/*.parquet", CURRENT_VIEW: "../history/*/*.parquet"}
STORE_TYPE = f"{__name__}.MountedOfflineStore"


class MountedOfflineStoreConfig(DuckDBOfflineStoreConfig):
    """The config of `MountedOfflineStore`, which Feast finds by this class's name."""


class MountedOfflineStore(DuckDBOfflineStore):
    @staticmethod
    def get_historical_features(config: RepoConfig, feature_views: list[FeatureView], *args: Any, **kwargs: Any) -> Any:
        for view in feature_views:
            if view.name in OFFLINE_FILES:
                source: Any = view.batch_source
                source.file_options.uri = os.path.normpath(Path(config.repo_path or "", OFFLINE_FILES[view.name]))
        return DuckDBOfflineStore.get_historical_features(config, feature_views, *args, **kwargs)
