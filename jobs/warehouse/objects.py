"""Single objects in a bucket: listing, and writing on a condition. Airflow's own environment runs this too."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

from obstore import exceptions
from obstore.store import from_url

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.addresses import is_address, parts_of
from gme_pipeline.schemas.secrets import cloud_secrets, remember

RETRIES = 8
BACKOFF = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=10), "base": 2}
CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the host's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or the host's service account",
    "az": "AZURE_STORAGE_ACCOUNT_KEY, or the host's identity",
}


class Version(NamedTuple):
    e_tag: str | None
    version: str | None


def options(address: str) -> dict[str, str]:
    """Where the store is, for every library that talks to it. Each finds the credentials in the environment."""
    scheme, bucket, _ = parts_of(address)
    env = os.environ
    if scheme == "az":
        if not env.get("AZURE_STORAGE_ACCOUNT_NAME"):
            raise PipelineError(f"{address} names only a container. Set AZURE_STORAGE_ACCOUNT_NAME too.")
        return {"account_name": env["AZURE_STORAGE_ACCOUNT_NAME"]}
    if scheme == "gs":
        return {}
    own_region = env.get(region_variable(bucket))
    found = {"region": own_region or env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"}
    if endpoint := env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL"):
        found["endpoint"] = endpoint.rstrip("/")
    return found


def region_variable(bucket: str) -> str:
    return "GME_S3_REGION_" + re.sub(r"\W", "_", bucket).upper()


def delta_options(path: str) -> dict[str, str] | None:
    return options(path) | {"allow_http": str(_is_plain_http(path)).lower()} if is_address(path) else None


def _is_plain_http(address: str) -> bool:
    return options(address).get("endpoint", "").startswith("http://")


def list_objects(folder: str) -> Iterator[dict[str, Any]]:
    """Every object below it, with its whole address as `path`."""
    with _client(folder) as (store, key):
        for page in store.list(key or None, chunk_size=1000):
            yield from (each | {"path": folder.removesuffix(key).rstrip("/") + "/" + each["path"]} for each in page)


def object_info(address: str) -> dict[str, Any] | None:
    with _client(address) as (store, key), suppress(FileNotFoundError):
        return store.head(key) | {"path": address} if key else None
    return None


def read(address: str) -> tuple[bytes, Version] | None:
    with _client(address) as (store, key), suppress(FileNotFoundError):
        found = store.get(key)
        version = version_in(found.meta)
        return bytes(found.bytes()), version
    return None


def swap(address: str, content: bytes, expected: Version | None) -> Version | None:
    """Writes it if the object is as `expected`, or for None absent. Returns its new version, or None if it was not."""
    conflicts = exceptions.PreconditionError, exceptions.AlreadyExistsError
    mode = {name: value for name, value in expected._asdict().items() if value} if expected else "create"
    with _client(address) as (store, key), suppress(*conflicts):
        return version_in(store.put(key, content, mode=mode))
    found = read(address)  # if an answer was lost, the retry has met our own write
    return found[1] if found and found[0] == content else None


def delete(address: str) -> None:
    with _client(address) as (store, key), suppress(FileNotFoundError):
        store.delete(key)


def version_in(answer: dict[str, Any]) -> Version:
    return Version(answer["e_tag"], answer["version"])


@cache
def require_access(folder: str) -> None:
    """Asking for one object cannot tell a wrong bucket from an empty one."""
    next(list_objects(f"{folder}/_locks/_"), None)


@cache
def _store(scheme: str, bucket: str) -> Any:
    remember(cloud_secrets())
    url, retries = f"{scheme}://{bucket}", {"max_retries": RETRIES, "backoff": BACKOFF}
    given: Any = {"client_options": {"allow_http": _is_plain_http(url)}, "retry_config": retries, **options(url)}
    return from_url(url, **given)


@contextmanager
def _client(address: str) -> Iterator[tuple[Any, str]]:
    """A store's answer may quote the signed request, so no error passes it on."""
    scheme, bucket, key = parts_of(address)
    try:
        yield _store(scheme, bucket), key
    except (exceptions.BaseError, FileNotFoundError) as error:
        said, place = str(error), options(address).get("endpoint", "its store")
        status = "".join(re.findall(r"status code: (\d+)", said)[:1])
        if status == "404":
            problem = f"There is no bucket {scheme}://{bucket} at {place}."
        elif status in ("401", "403") or re.search("<Code>(ExpiredToken|InvalidToken|Authorization)", said):
            problem = f"Access to {address} is refused ({status}). Check {CREDENTIALS[scheme]}, and its rights."
        elif "incorrectly configured region" in said:
            problem = f"{scheme}://{bucket} is in another region. Set AWS_REGION, or {region_variable(bucket)}."
        elif invalid := re.search('Path "(.*)" contained empty path segment', said):
            problem = f"{address} cannot be listed, since the key {invalid[1]} has '//' in it. Rename that object."
        elif re.search("/api/token|computeMetadata|oauth2/token", said):
            raise ConnectionError(f"No credentials for {address} were found. Set {CREDENTIALS[scheme]}.") from None
        else:
            raise ConnectionError(f"{address}: {place} failed ({status or said.splitlines()[0]}).") from None
        raise PipelineError(problem) from None
