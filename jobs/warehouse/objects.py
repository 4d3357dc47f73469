"""Listing, reading and conditional writing of a bucket's objects. Airflow's own environment runs this module too."""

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
from gme_pipeline.schemas.secrets import cloud_secrets, register_secrets

RETRIES = 8
BACKOFF = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=10), "base": 2}
CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the host's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or the host's service account",
    "az": "AZURE_STORAGE_ACCOUNT_KEY, or the host's identity",
}


class Version(NamedTuple):
    """What identifies one write of an object. A store may give either field, or both."""

    e_tag: str | None
    version: str | None


def options(address: str) -> dict[str, str]:
    """Return the store's location, for any library that talks to it. Each finds credentials in the environment."""
    scheme, bucket, _ = parts_of(address)
    env = os.environ
    if scheme == "az":
        if not env.get("AZURE_STORAGE_ACCOUNT_NAME"):
            raise PipelineError(f"{address} names only a container. Set AZURE_STORAGE_ACCOUNT_NAME too.")
        return {"account_name": env["AZURE_STORAGE_ACCOUNT_NAME"]}
    if scheme == "gs":
        return {}
    own_region = env.get(region_variable(bucket))
    location = {"region": own_region or env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"}
    if endpoint := env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL"):
        location["endpoint"] = endpoint.rstrip("/")
    return location


def region_variable(bucket: str) -> str:
    """Return the name of the environment variable that sets this bucket's own region."""
    return "GME_S3_REGION_" + re.sub(r"\W", "_", bucket).upper()


def delta_options(path: str) -> dict[str, str] | None:
    """Return the `storage_options` that delta-rs needs for a table at this path."""
    if not is_address(path):
        return None
    return options(path) | {"allow_http": str(_is_plain_http(path)).lower()}


def _is_plain_http(address: str) -> bool:
    return options(address).get("endpoint", "").startswith("http://")


def list_objects(folder: str) -> Iterator[dict[str, Any]]:
    """Yield every object below the folder, with its whole address as `path`."""
    with _client(folder) as (store, key):
        bucket_address = folder.removesuffix(key).rstrip("/")
        for page in store.list(key or None, chunk_size=1000):
            for entry in page:
                yield entry | {"path": f"{bucket_address}/{entry['path']}"}


def object_info(address: str) -> dict[str, Any] | None:
    """Return an object's metadata, with its whole address as `path`, or None if there is no such object."""
    with _client(address) as (store, key), suppress(FileNotFoundError):
        return (store.head(key) | {"path": address}) if key else None
    return None


def read(address: str) -> tuple[bytes, Version] | None:
    with _client(address) as (store, key), suppress(FileNotFoundError):
        found = store.get(key)
        version = version_in(found.meta)
        return bytes(found.bytes()), version
    return None


def compare_and_swap(address: str, content: bytes, expected: Version | None) -> Version | None:
    """Write the object if it has the `expected` version, or if it is absent and `expected` is None.

    Return its new version, or None if the condition did not hold.
    """
    conflicts = exceptions.PreconditionError, exceptions.AlreadyExistsError
    mode = {name: value for name, value in expected._asdict().items() if value} if expected else "create"
    with _client(address) as (store, key), suppress(*conflicts):
        return version_in(store.put(key, content, mode=mode))
    # If a response was lost, the client's retry conflicted with our own write, which has succeeded.
    stored_content, stored_version = read(address) or (None, None)
    return stored_version if stored_content == content else None


def delete(address: str) -> None:
    with _client(address) as (store, key), suppress(FileNotFoundError):
        store.delete(key)


def version_in(answer: dict[str, Any]) -> Version:
    return Version(answer["e_tag"], answer["version"])


@cache
def require_access(folder: str) -> None:
    """Raise unless the bucket can be listed. Asking for one object cannot tell a wrong bucket from an empty one."""
    next(list_objects(f"{folder}/_locks/_"), None)  # nothing is stored below this prefix, so the listing is quick


@cache
def _store(scheme: str, bucket: str) -> Any:
    register_secrets(cloud_secrets())
    url = f"{scheme}://{bucket}"
    retries = {"max_retries": RETRIES, "backoff": BACKOFF}
    config: Any = {"client_options": {"allow_http": _is_plain_http(url)}, "retry_config": retries, **options(url)}
    return from_url(url, **config)


@contextmanager
def _client(address: str) -> Iterator[tuple[Any, str]]:
    """Yield the store and the key of an address, and turn the store's errors into ours.

    A store's response may quote the signed request, so none of our errors passes it on.
    """
    scheme, bucket, key = parts_of(address)
    try:
        yield _store(scheme, bucket), key
    except (exceptions.BaseError, FileNotFoundError) as error:
        message = str(error)
        place = options(address).get("endpoint", "its store")
        status_match = re.search(r"status code: (\d+)", message)
        status = status_match[1] if status_match else ""
        if status == "404":
            problem = f"There is no bucket {scheme}://{bucket} at {place}."
        elif status in ("401", "403") or re.search("<Code>(ExpiredToken|InvalidToken|Authorization)", message):
            problem = f"Access to {address} is refused ({status}). Check {CREDENTIALS[scheme]}, and its rights."
        elif "incorrectly configured region" in message:
            problem = f"{scheme}://{bucket} is in another region. Set AWS_REGION, or {region_variable(bucket)}."
        elif invalid := re.search('Path "(.*)" contained empty path segment', message):
            problem = f"{address} cannot be listed, since the key {invalid[1]} has '//' in it. Rename that object."
        elif re.search("/api/token|computeMetadata|oauth2/token", message):  # a request for the host's own credentials
            raise ConnectionError(f"No credentials for {address} were found. Set {CREDENTIALS[scheme]}.") from None
        else:
            raise ConnectionError(f"{address}: {place} failed ({status or message.splitlines()[0]}).") from None
        raise PipelineError(problem) from None
