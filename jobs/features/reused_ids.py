"""Ads whose ID has gone to another creative. Their earlier clicks say nothing of the new one."""

from itertools import pairwise

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.fingerprint import step_key
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.schemas.sources import Feature
from gme_pipeline.schemas.tables import ADS


def reused_ids(night: Night, since: str) -> dict[str, str]:
    """Return each reused ad ID, with the last day on which it may have been the earlier creative.

    An ID counts as reused when more than half of its attributes differ between tonight's catalog and that of a night
    from `since` on. Numbers, such as a price, and attributes that either catalog lacks are left out of that count.
    """
    settings = night.settings
    attributes = {
        name: feature for name, feature in settings.ads.embedded_attributes.items() if feature.type != "number"
    }
    has_catalog = bool(settings.ads.path)
    if not has_catalog or not attributes:
        return {}
    table = ADS.with_fields(attributes)
    # Each attribute votes 1 if it differs, -1 if it is the same, and 0 if either catalog lacks it.
    differences = (_differs(name, feature) for name, feature in attributes.items())
    votes = (f"CASE ({differs}) WHEN true THEN 1 WHEN false THEN -1 ELSE 0 END" for differs in differences)
    query = f"SELECT ad_id FROM tonight JOIN earlier USING (ad_id) WHERE {' + '.join(votes)} > 0"
    last_days: dict[str, str] = {}
    with duck.connect() as connection:
        connection.register("tonight", night.dataset(table))
        days = [day for day in night.warehouse.days(ADS.name) if since <= day < night.ds]
        for day, next_catalog_day in pairwise([*days, night.ds]):
            manifest = night.manifests.get(day, "ingest")
            # A catalog that was read with other settings cannot be compared.
            if manifest and manifest.settings_key == step_key(settings, "ingest"):
                connection.register("earlier", Night(settings, day).dataset(table))
                last_days |= {ad: shift_day(next_catalog_day, -1) for (ad,) in connection.sql(query).fetchall()}
    return last_days


def _differs(name: str, feature: Feature) -> str:
    """Return the SQL condition that an attribute differs between the two catalogs.

    A text is a list of words. Two lists that share half of their mean length are an edit, and do not differ.
    """
    now, then = (f"{catalog}.{duck.quoted(name)}" for catalog in ("tonight", "earlier"))
    if feature.is_multivalued:
        return f"2 * len(list_intersect({now}, {then})) < (len({now}) + len({then})) / 2"
    return f"lower({now}) != lower({then})"
