"""Masking of secrets in messages, reports and alerts.

Loading the settings registers their secrets for the whole process: see `Settings.secrets`.
"""

import os
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

MASK = "***"
# A Spark property whose name matches this holds a secret.
SECRET_NAME = re.compile(r"secret|passw|pwd|token|credential|key", re.IGNORECASE)
# `user:password@` in a URL, and `password=...` in a query, a connection string or Java's options.
# Its two groups capture what comes before the password in each of those forms.
PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)|((?:secret|password|passwd|pwd|token)=)[^\s,;&\"']+", re.IGNORECASE)
# Values that come from the environment are registered, even a harmless number of cores or a port.
# Masking those wherever they occur would garble every date and count.
COMMONPLACE = re.compile(r".{0,3}|\d{4,5}|true|false", re.IGNORECASE)
CLOUD_SECRET = re.compile(r"(AWS|AZURE|GOOGLE)_\w*(KEY|KEY_ID|SECRET|TOKEN|CONNECTION_STRING)")

_known: set[str] = set()


def register_secrets(secrets: Iterable[str]) -> None:
    """Register secrets for `mask_secrets` to hide, except for values too short or too common to hide."""
    for secret in map(str.strip, secrets):
        if not COMMONPLACE.fullmatch(secret):
            # An error may quote a secret as it is, as part of a URL, or as a Python string.
            in_urls = quote(secret), quote(secret, safe=""), quote_plus(secret)
            _known.update((secret, *in_urls, repr(secret)[1:-1]))


def cloud_secrets() -> list[str]:
    """Return the cloud credentials that the environment holds."""
    return [value for name, value in os.environ.items() if CLOUD_SECRET.fullmatch(name)]


def passwords_in(text: str) -> list[str]:
    """Return whatever in the text has the form of a password."""
    return [found[0].removeprefix(found[1] or found[2]) for found in PASSWORD.finditer(text)]


def mask_passwords(text: str) -> str:
    """Mask whatever in the text has the form of a password, registered or not."""
    return PASSWORD.sub(rf"\1\2{MASK}", text)


def mask_secrets(text: str) -> str:
    """Mask every registered secret in the text, and anything that looks like a password."""
    for secret in sorted(_known, key=len, reverse=True):  # longest first, since one may contain another
        text = text.replace(secret, MASK)
    return mask_passwords(text)
