"""Access to the Feast repository that gets our views: the warehouse's own, or the user's."""

import inspect
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pprint import pformat
from typing import Any

from feast import FeatureStore, RepoConfig
from feast.repo_config import load_repo_config

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse import feast_views
from gme_pipeline.jobs.warehouse.feast_mount import CURRENT_VIEW, NIGHTLY_VIEW, OFFLINE_FILES, STORE_TYPE
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.redis_address import options_of
from gme_pipeline.schemas.sections import Feast
from gme_pipeline.schemas.tables import VECTORS

FOLDER = "feature_store/feast"
# These paths are relative, so that readers may mount the folder anywhere.
REGISTRY = "registry.db"
ONLINE = "online.db"
VIEWS_FILE = "gme_views.py"


@contextmanager
def open_feast(settings: Feast, warehouse: Warehouse, history: Table) -> Iterator[FeatureStore]:
    """Yield the repository, with our views registered in it. `history` declares that table's present columns."""
    views = {
        NIGHTLY_VIEW: _view_spec(warehouse, NIGHTLY_VIEW, VECTORS, "event_timestamp"),
        CURRENT_VIEW: _view_spec(warehouse, CURRENT_VIEW, history, "as_of"),
    }
    if settings.repo:
        yield _open_user_repo(settings.repo, settings.project, views)
        return
    folder = warehouse.path(FOLDER)
    # These two files are for readers. `mounted.yaml` is for those who have the folder at another path.
    for_readers = _config(settings.project, settings.redis and _without_passwords(settings.redis))
    mounted = for_readers | {"offline_store": {"type": STORE_TYPE}}
    for name, config in (("feature_store.yaml", for_readers), ("mounted.yaml", mounted)):
        warehouse.storage.write_text(f"{folder}/{name}", json.dumps(config, indent=2))
    with warehouse.storage.on_disk(folder, REGISTRY, ONLINE, changing=True) as local:
        repo_config = RepoConfig(repo_path=local, **_config(settings.project, settings.redis))
        feast = FeatureStore(str(local), config=repo_config)
        feast.apply(feast_views.define(entity="ad", views=views))
        yield feast


def _open_user_repo(repo: Path, project: str, views: dict[str, dict[str, Any]]) -> FeatureStore:
    """Open the user's repository, register our views in it, and keep the file that defines them up to date."""
    if not (repo / "feature_store.yaml").is_file():
        raise PipelineError(f"feast.repo: {repo} has no feature_store.yaml.")
    config = load_repo_config(repo, repo / "feature_store.yaml")
    if project not in (Feast().project, config.project):
        raise PipelineError(f"feast.project is '{project}', but the project of feast.repo is '{config.project}'.")
    if hasattr(config.online_store, "skip_dedup"):
        config.online_store.skip_dedup = True  # for the reason given in `_config`
    feast = FeatureStore(str(repo), config=config)
    for view in feast.list_all_feature_views():
        if view.name in views and view.tags != feast_views.TAGS:
            raise PipelineError(f"Feast's project {feast.project} has a view of its own that is named '{view.name}'.")
    # Our entity has another name here, since the user's repository may well have one that is named `ad`.
    arguments = ("gme_ad", views)
    definitions = feast_views.define(*arguments)
    # The user's registry may be a file that others write too, so it is written only when a view has changed.
    registered = {view.name: _source_and_fields(view) for view in feast.list_feature_views() if view.name in views}
    _entity, *our_views = definitions
    if any(registered.get(view.name) != _source_and_fields(view) for view in our_views):
        feast.apply(definitions)
    # The user's `feast apply` deletes views that no file of the repository defines. So ours get a file, which is the
    # source of `feast_views` followed by the same call of `define`.
    assignment = f"ad, {', '.join(views)} = define{pformat(arguments, sort_dicts=False)}"
    text = f"{inspect.getsource(feast_views)}\n\n{assignment}\n"
    target = repo / VIEWS_FILE
    if not target.exists() or target.read_text(encoding="utf-8") != text:
        target.write_text(text, encoding="utf-8")
    return feast


def _source_and_fields(view: Any) -> tuple:
    return view.batch_source.path, {field.name for field in view.features} - {"ad_id"}


def _view_spec(warehouse: Warehouse, view: str, table: Table, time: str) -> dict[str, Any]:
    """Return one view as `feast_views.define` takes it. `time` names its timestamp column."""
    storage = warehouse.storage
    path = storage.prefix + os.path.normpath(f"{storage.arrow_path(warehouse.path(FOLDER))}/{OFFLINE_FILES[view]}")
    columns = [(column.name, str(column.type), column.meaning) for column in table.columns if column.name != time]
    return {"path": path, "time": time, "columns": columns}


def _without_passwords(connection: str) -> str:
    """Return the connection string for readers of the folder, who supply each password from their environment."""
    from redis import Redis

    options = options_of(connection)
    # An unknown option may be a misspelled `password`, or what follows a comma in one.
    if options.keys() - inspect.signature(Redis).parameters.keys():
        raise PipelineError("feast.redis has an option that Redis does not know, or a password with a comma.")
    hosts = [part for part in connection.split(",") if "=" not in part]
    options |= {name: f"${{REDIS_{name.upper()}}}" for name in options if "password" in name}
    return ",".join([*hosts, *(f"{name}={value}" for name, value in options.items())])


def _config(project: str, redis: str | None) -> dict[str, Any]:
    # Without skip_dedup, Redis would ignore a rerun or a rollback, whose timestamps are not newer.
    online = {"type": "redis", "connection_string": redis, "skip_dedup": True}
    return {
        "project": project,
        "provider": "local",
        "registry": REGISTRY,
        "offline_store": {"type": "duckdb"},
        "online_store": online if redis else {"type": "sqlite", "path": ONLINE},
        "entity_key_serialization_version": 3,
    }
