"""Addresses in object stores, such as `s3://bucket/folder`. Wherever a path may stand, so may one of these."""

import re

SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "az": "az"}
ADDRESS = re.compile(r"([A-Za-z][\w+.-]+):/+([^/]*)(.*)", re.DOTALL)


def is_address(path: object) -> bool:
    return isinstance(path, str) and path.partition("://")[0] in SCHEMES


def address_in(text: str) -> str | None:
    """In its one spelling, or None for a local path."""
    if not (found := ADDRESS.fullmatch(text)):
        return None
    scheme, bucket, key = found.groups()
    if scheme.lower() not in SCHEMES:
        raise ValueError(f"{scheme}:// is not supported; give a local path, or an s3://, gs:// or az:// address")
    if not re.fullmatch(r"\w[\w.-]*", bucket):
        raise ValueError("the address must begin with a bucket's name alone; credentials come from the environment")
    return "/".join([f"{SCHEMES[scheme.lower()]}://{bucket}", *filter(None, key.split("/"))])


def parts_of(address: str) -> tuple[str, str, str]:
    """Its scheme, bucket and key."""
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    return scheme, bucket, key
