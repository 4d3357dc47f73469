"""The setting `feast.redis`, in the form that Feast reads. No error here quotes it, since it may hold a password."""

import re
from urllib.parse import parse_qsl, unquote

DEFAULT_PORT = 6379
# The password runs up to the last `@`, because generated ones are often pasted in without being escaped.
URL = re.compile(
    r"(?P<scheme>rediss?)://(?:(?P<username>[^:@/]*):(?P<password>.*)@)?"
    r"(?P<host>[\w.-]+)(?::(?P<port>\d+))?/?(?P<db>(?<=/)\d+)?(?:\?(?P<query>[^@]*))?"
)
# One or more of `host:port`, and then any number of `option=value`, all separated by commas.
CONNECTION_STRING = re.compile(r"[\w.-]+:\d+(,[\w.-]+:\d+)*(,\w+=[^,]*)*")


def connection_string(address: str) -> str:
    """Return `host:port,option=value,...` for an address in that form or for a Redis URL."""
    address = address.strip()
    if url := URL.fullmatch(address):
        return _from_url(url)
    if not CONNECTION_STRING.fullmatch(address):
        raise ValueError(
            "write `host:port,password=...` or `redis://:password@host:port/db`; a password cannot hold a comma"
        )
    return address


def options_of(connection: str) -> dict[str, str]:
    """Return the `option=value` pairs of a connection string."""
    return dict(re.findall(r",(\w+)=([^,]*)", connection))


def _from_url(url: re.Match[str]) -> str:
    options = {name: unquote(url[name]) for name in ("db", "username", "password") if url[name]}
    if url["scheme"] == "rediss":
        options["ssl"] = "true"
    options |= dict(parse_qsl(url["query"] or ""))
    parts = [f"{url['host']}:{url['port'] or DEFAULT_PORT}", *(f"{name}={value}" for name, value in options.items())]
    if any("," in part for part in parts):
        raise ValueError("Feast cannot pass on a password or an option that holds a comma")
    return connection_string(",".join(parts))  # which checks the result's form
