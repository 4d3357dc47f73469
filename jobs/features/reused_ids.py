"""Ads whose ID has gone to another creative. Their earlier clicks say nothing of the new one."""

from itertools import pairwise

import pyarrow as pa

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.fingerprint import step_key
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.schemas.tables import ADS

REUSED = pa.schema({"ad_id": pa.string(), "last_day": pa.string()})


def reused_ids(night: Night, since: str) -> pa.Table:
    """Return each such ad, with the last day on which it may have been the earlier creative.

    Only the catalogs from the night `since` on are compared.
    An ID counts as reused when more than half of its attributes differ from tonight's.
    Numbers, such as a price, and attributes that either catalog lacks are left out of that count.
    """
    settings = night.settings
    attributes = {name: feature for name, feature in settings.ads.coded.items() if feature.type != "number"}
    if not settings.ads.path or not attributes:
        return REUSED.empty_table()
    table = ADS.with_fields(attributes)
    votes = (f"coalesce(2 * (tonight.{name} != earlier.{name})::INT - 1, 0)" for name in map(duck.quoted, attributes))
    query = f"SELECT ad_id, $day AS last_day FROM tonight JOIN earlier USING (ad_id) WHERE {' + '.join(votes)} > 0"
    found = [REUSED.empty_table()]
    with duck.connect() as connection:
        connection.register("tonight", night.dataset(table))
        days = [day for day in night.warehouse.days(ADS.name) if since <= day < night.ds]
        for day, next_catalog in pairwise([*days, night.ds]):
            manifest = night.manifests.get(day, "ingest")
            # A catalog that was read with other settings cannot be compared.
            if manifest and manifest.settings_key == step_key(settings, "ingest"):
                connection.register("earlier", Night(settings, day).dataset(table))
                changed = connection.sql(query, params={"day": shifted(next_catalog, -1)})
                found.append(changed.to_arrow_table().cast(REUSED))
    last = pa.concat_tables(found).group_by("ad_id").aggregate([("last_day", "max")])
    return last.select(["ad_id", "last_day_max"]).rename_columns(REUSED.names)
