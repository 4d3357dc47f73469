"""`gme rollback`. A night's `vectors` stay in the warehouse, so whatever is withdrawn can come back."""

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import STORE, Warehouse
from gme_pipeline.jobs.warehouse.manifests import Manifests
from gme_pipeline.jobs.warehouse.models import Models
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import VECTORS


def roll_back(settings: Settings, ds: str | None, version: str | None, undo: bool) -> None:
    warehouse = Warehouse(settings.warehouse)
    with warehouse.lock(STORE):
        store, withdrawn = FeatureStore(warehouse), Withdrawals.read(warehouse)
        if undo:
            _restore(store, withdrawn, ds, version)
        else:
            _withdraw(store, withdrawn, ds, version)
        store.sync_feast(settings, store.nights())
        serving = max(store.nights(), default=None)
        print(f"Night {serving} serves, with model {store.model_version(serving)}." if serving else "No night serves.")


def _withdraw(store: FeatureStore, withdrawn: Withdrawals, ds: str | None, version: str | None) -> None:
    """The record comes first, so that running the command again finishes it after a crash."""
    if ds:
        if ds not in store.nights() and ds not in withdrawn.nights:
            raise PipelineError(f"Night {ds} is not published, so there is nothing to withdraw.")
        published = Manifests(store.warehouse).get(ds, "publish")
        withdrawn.nights[ds], nights = (published and published.after) or "", [ds]
    else:
        if version not in (versions := Models(store.warehouse).versions()):
            raise PipelineError(f"There is no model {version}. The newest are: {', '.join(versions[-5:])}.")
        withdrawn.models = sorted({*withdrawn.models, version})
        nights = [night for night in store.nights() if store.model_version(night) == version]
    withdrawn.write(store.warehouse)
    store.remove(nights)
    print(f"Withdrew the vectors of: {', '.join(nights) or 'no night'}.")
    if version and nights:
        print(f"For vectors from another model, run `gme run --date {nights[0]} --until {nights[-1]}`.")


def _restore(store: FeatureStore, withdrawn: Withdrawals, ds: str | None, version: str | None) -> None:
    """The record comes last, for the same reason."""
    warehouse, manifests = store.warehouse, Manifests(store.warehouse)
    if ds in withdrawn.nights:
        del withdrawn.nights[ds]
    elif version in withdrawn.models:
        withdrawn.models.remove(version)
    else:
        raise PipelineError(f"{ds or version} is not withdrawn.")
    for night in [ds] if ds else manifests.nights():
        published, scored = manifests.get(night, "publish"), manifests.get(night, "score")
        if not published or (version and published.model_version != version):
            continue
        if night in withdrawn.nights or published.model_version in withdrawn.models:
            print(f"Night {night} stays out: it was withdrawn both as a night and with its model.")
        elif not scored or scored.token != published.after:
            print(f"Night {night} has been scored anew since. Run `gme publish --date {night}`.")
        else:
            store.replace(night, warehouse.files(VECTORS, night))
            print(f"Restored night {night}.")
    withdrawn.write(warehouse)
