"""`gme rollback`: withdraw a night or a model. Withdrawn vectors stay in the warehouse, so they can come back."""

import typer

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.migrations import migrate_states
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import STORE, Warehouse
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.manifests import Manifests
from gme_pipeline.jobs.warehouse.models import Models
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals, WithdrawnVectors, repair_withdrawals
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import VECTORS


def roll_back(settings: Settings, ds: str | None, version: str | None, undo: bool, allow_erased: bool) -> None:
    """Withdraw the night `ds` or the model `version`, or with `undo` bring it back.

    A model is tainted if it learned from users whom `gme forget` has since erased. `allow_erased` lets one serve again.
    """
    migrate_states(settings)
    warehouse = Warehouse(settings.warehouse)
    with warehouse.lock(STORE):
        store = FeatureStore(warehouse)
        store.bar_late_commits()  # so that a stalled `publish` cannot commit on top of the rollback
        store.finish_history()
        withdrawn = repair_withdrawals(warehouse)
        tainted = Forgotten.read(warehouse).models
        if tainted and not allow_erased:
            _refuse_tainted_model(tainted, store, _model_after(store, ds, version, undo))
        if not undo:
            _withdraw(store, withdrawn, ds, version)
        elif ds:
            _restore_night(store, withdrawn, ds)
        else:
            _restore_model(store, withdrawn, version)
        serving = max(store.nights(), default=None)
        try:
            store.sync_tables(settings, store.nights())
        except Exception:
            remedy = f"gme publish --date {serving}" if undo and serving else "this command again"
            say(
                f"WARNING: the Delta table is changed, but Feast still serves what it did. Once it is up, run {remedy}."
            )
            raise
        if not serving:
            say("WARNING: No night serves now, so no new ad has a vector. Publish a night, or use --undo.")
            raise typer.Exit(1)
        if not store.state([serving]):
            say("WARNING: that night has no state, so the table `current` is empty until the next `gme refresh`.")
        model = store.model_version(serving)
        if model in tainted:
            say(f"WARNING: model {model} learned from users who have since been erased. The next night replaces it.")
        print(f"Night {serving} serves, with model {model}.")


def _model_after(store: FeatureStore, ds: str | None, version: str | None, undo: bool) -> str | None:
    """Return the model that would serve after the rollback."""
    models = {night: store.model_version(night) for night in store.nights()}
    if undo:
        manifests = Manifests(store.warehouse)
        for night in manifests.nights():
            published = manifests.get(night, "publish")
            if published and (night == ds or published.model_version == version):
                models[night] = published.model_version
    else:
        models = {night: model for night, model in models.items() if night != ds and model != version}
    return models[max(models)] if models else None


def _refuse_tainted_model(tainted: list[str], store: FeatureStore, model: str | None) -> None:
    """Refuse to bring back a model that learned from erased users.

    While such a model serves anyway, a rollback makes nothing worse, and must stay possible.
    """
    nights = store.nights()
    if model in tainted and not (nights and store.model_version(nights[-1]) in tainted):
        raise PipelineError(
            f"Model {model} would serve, and it learned from users who have since been erased. Nothing was changed. "
            "Run that model's last night again to train another, or add --allow-erased."
        )


def _withdraw(store: FeatureStore, withdrawn: Withdrawals, ds: str | None, version: str | None) -> None:
    """Withdraw a night or a model. It is recorded first, so that after a crash the same command finishes it."""
    if ds:
        if ds in store.nights():
            WithdrawnVectors(store.warehouse, ds).add(store.read(ds))
        elif ds not in withdrawn.nights:
            raise PipelineError(f"Night {ds} is not published, so there is nothing to withdraw.")
        published = Manifests(store.warehouse).get(ds, "publish")
        # `after` is the token that identifies the output of `score` that was published. It is blank if unknown.
        withdrawn.nights[ds] = (published and published.after) or ""
        nights = [ds]
    else:
        versions = Models(store.warehouse).versions()
        if version not in versions:
            raise PipelineError(f"There is no model {version}. The newest are: {', '.join(versions[-5:])}.")
        withdrawn.models = sorted({*withdrawn.models, version})
        nights = [night for night in store.nights() if store.model_version(night) == version]
    withdrawn.write(store.warehouse)
    store.remove(nights)
    print(f"Withdrew the vectors of: {', '.join(nights) or 'no night'}.")
    if version and nights:
        print(f"For vectors from another model, run `gme run --date {nights[0]} --until {nights[-1]}`.")


def _restore_night(store: FeatureStore, withdrawn: Withdrawals, ds: str) -> None:
    """Bring a night back. It is recorded last, so that after a crash the same command finishes it."""
    withdrawn_vectors = WithdrawnVectors(store.warehouse, ds)
    latest_files = withdrawn_vectors.files()[-1:]  # the file of the night's latest rollback, if it left one
    usable_models = {*Models(store.warehouse).versions()} - {*withdrawn.models}
    if ds not in withdrawn.nights and not latest_files:
        raise PipelineError(f"{ds} is not withdrawn.")
    if ds not in withdrawn.nights or not latest_files:
        print(f"Night {ds} may have any vectors again. To publish those last scored, run `gme publish --date {ds}`.")
    elif {*withdrawn_vectors.read(latest_files[0])["model_version"].unique().to_pylist()} - usable_models:
        print(f"Night {ds} stays out: its model is withdrawn too, or pruned.")
    else:
        store.replace(ds, latest_files)
        Manifests(store.warehouse).clear_failure(ds, "publish")  # a rerun may have been refused meanwhile
        print(f"Restored night {ds}.")
    withdrawn.nights.pop(ds, None)
    withdrawn.write(store.warehouse)
    withdrawn_vectors.forget()


def _restore_model(store: FeatureStore, withdrawn: Withdrawals, version: str | None) -> None:
    """Bring a model back, with each night's vectors that it had published and that are still stored."""
    warehouse = store.warehouse
    manifests = Manifests(warehouse)
    if version not in withdrawn.models:
        raise PipelineError(f"{version} is not withdrawn.")
    withdrawn.models.remove(version)
    for night in manifests.nights():
        published = manifests.get(night, "publish")
        scored = manifests.get(night, "score")
        if not published or published.model_version != version:
            continue
        files = warehouse.files(VECTORS, night)
        if night in withdrawn.nights or WithdrawnVectors(warehouse, night).contains(warehouse.read(VECTORS, files)):
            print(f"Night {night} stays out: it was withdrawn both as a night and with its model.")
        elif not scored or scored.token != published.after:  # `score` has another output than was published
            print(f"Night {night} has been scored anew since. Run `gme publish --date {night}`.")
        else:
            store.replace(night, files)
            print(f"Restored night {night}.")
    withdrawn.write(warehouse)
