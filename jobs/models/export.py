"""A night's ranker, for use without this package."""

import json
import tempfile
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.models.loaded import LoadedModel, load_model, served_vectors, with_states_vectors, with_trained
from gme_pipeline.jobs.models.onnx_files import write_onnx
from gme_pipeline.jobs.models.tensors import attributes_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.models import EXPORTS
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder
from gme_pipeline.jobs.warehouse.weights import published_weights
from gme_pipeline.schemas.sources import Feature
from gme_pipeline.schemas.tables import USERS, VECTORS, WEIGHTS


def export_night(night: Night, out: Path) -> None:
    """Write a published night's ranker, vectors and weights into the new or empty folder `out`."""
    if night.settings.model.ranker:
        raise PipelineError("The ranker is your own (model.ranker), so there is none to export.")
    if any(out.glob("*")):
        raise PipelineError(f"{out} is not empty. Give --out a new or empty folder.")
    model, ads = served_vectors(night)
    record = FeatureStore(night.warehouse).state([night.ds])
    state_folder = StateFolder(night.warehouse, night.ds)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".gme-") as scratch:
        folder = Path(scratch) / "export"
        _write_export(night, model, ads, state_folder, record.night if record else None, folder)
        folder.replace(out)
    print(f"Wrote model {model.version} and {len(ads):,} vectors of night {night.ds} to {out}. See its README.md.")


def keep_export(night: Night, version: str | None, scratch: str) -> None:
    """Store the export of a night that is about to be published, unless an earlier night of its model left one.

    It is written into the folder `scratch`, and then moved into place.
    """
    storage = night.warehouse.storage
    target = night.warehouse.path(EXPORTS, version or "")
    if not storage.exists(f"{target}/encoding.json"):
        model = load_model(night, version)
        state_folder = StateFolder.scored(night.warehouse, night.ds)
        with storage.on_disk(scratch, changing=True) as local:
            ads = with_trained(model, night.read(VECTORS))
            _write_export(night, model, ads, state_folder, state_folder.scored_snapshot(), local)
        storage.sync(scratch)
        storage.install(scratch, target)


def _write_export(
    night: Night, model: LoadedModel, ads: pa.Table, state_folder: StateFolder, snapshot: Snapshot | None, folder: Path
) -> None:
    """Write the export's files into `folder`. Without the `snapshot` of a state, it has no online weights."""
    if not find_spec("onnxscript"):
        raise PipelineError("Exporting needs the onnx extra: pip install onnx onnxscript.")
    weights = WEIGHTS.arrow_schema.empty_table()
    if snapshot:
        ads = with_states_vectors(ads, state_folder, snapshot)
        weights = published_weights(state_folder, snapshot)
    settings = night.settings
    codes = attributes_of(night, model.vocabulary, ads["ad_id"].combine_chunks())
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(ads.append_column("attributes", list_column(codes.numpy())), folder / "ads.parquet")
    pq.write_table(weights, folder / "weights.parquet")
    pq.write_table(model.vocabulary.to_table(), folder / "vocabulary.parquet")
    if settings.users:
        users = night.read(USERS.with_fields(settings.user_features))
        pq.write_table(users.rename_columns({"_id": settings.users.id}), folder / "users.parquet")
    (folder / "encoding.json").write_text(json.dumps(_encoding(night, model), indent=2))
    (folder / "README.md").write_text(files("gme_pipeline.jobs.models").joinpath("export.md").read_text())
    write_onnx(model, folder)


def _encoding(night: Night, model: LoadedModel) -> dict[str, object]:
    """Return the contents of `encoding.json`, which tells a server how to encode the ranker's inputs."""
    encoding: dict[str, object] = {"ds": night.ds, "model_version": model.version}
    for name, role, features in (
        ("attributes", "attribute", night.settings.ads.attributes),
        ("context", "context", night.settings.context_features),
    ):
        encoding[name] = [
            {"field": field.name, "type": field.type, "width": field.width}
            | (_source_settings(features[field.name]) if field.name in features else {})
            for field in model.vocabulary.all_fields
            if field.role == role
        ]
    encoding["content"] = [{"field": field.name, "width": field.width} for field in model.core.layout.content]
    encoding["user_id"] = night.settings.users.id if night.settings.users else None
    ad_without_attributes = pa.table({"ad_id": [""]})
    vectors, codes = model.generated_alone(ad_without_attributes)
    return encoding | {"unknown_ad": {"embedding": vectors[0].tolist(), "attributes": codes[0].tolist()}}


def _source_settings(feature: Feature) -> dict[str, object]:
    """Return the settings that say where in the source a feature comes from."""
    wanted = {"column", "sql", "separator"} if feature.type == "list" else {"column", "sql"}
    return feature.model_dump(include=wanted, exclude_none=True)
