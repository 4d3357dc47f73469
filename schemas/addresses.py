"""Addresses in object stores, such as `s3://bucket/folder`. One may be given wherever a path may."""

import re

SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "az": "az"}  # each accepted scheme, and its canonical spelling
# The groups are the scheme, the bucket and the key. One slash is enough, since `Path` turns `://` into `:/`.
ADDRESS = re.compile(r"([A-Za-z][\w+.-]+):/+([^/]*)(.*)", re.DOTALL)


def is_address(path: object) -> bool:
    return isinstance(path, str) and path.partition("://")[0] in SCHEMES


def address_in(text: str) -> str | None:
    """Return the text as an address in canonical form, or None if it is a local path."""
    found = ADDRESS.fullmatch(text)
    if not found:
        return None
    scheme, bucket, key = found.groups()
    if scheme.lower() not in SCHEMES:
        raise ValueError(f"{scheme}:// is not supported; give a local path, or an s3://, gs:// or az:// address")
    if not re.fullmatch(r"\w[\w.-]*", bucket):
        raise ValueError("the address must begin with a bucket's name alone; credentials come from the environment")
    key_parts = filter(None, key.split("/"))  # this drops repeated and trailing slashes
    return "/".join([f"{SCHEMES[scheme.lower()]}://{bucket}", *key_parts])


def parts_of(address: str) -> tuple[str, str, str]:
    """Split an address into its scheme, bucket and key."""
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    return scheme, bucket, key
