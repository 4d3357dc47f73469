"""Masking of secrets in text. Loading the settings registers their secrets for the whole process."""

import os
import re
from collections.abc import Iterable
from urllib.parse import quote

MASK = "***"
SECRET_NAME = re.compile(r"secret|passw|pwd|token|credential|key", re.IGNORECASE)
# `user:password@` in a URL, and `password=...` in a query, a connection string or Java's options.
PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)|((?:secret|password|passwd|pwd|token)=)[^\s,;&\"']+", re.IGNORECASE)
# Hiding a `${CORES}` of 2 wherever it occurs would garble every date and count.
COMMONPLACE = re.compile(r".{0,3}|\d{4,5}|true|false", re.IGNORECASE)
CLOUD_SECRET = re.compile(r"(AWS|AZURE|GOOGLE)_\w*(KEY|KEY_ID|SECRET|TOKEN|CONNECTION_STRING)")

_known: set[str] = set()


def remember(secrets: Iterable[str]) -> None:
    """Register secrets for `mask_secrets` to hide, except for values too short or too common to hide."""
    for secret in map(str.strip, secrets):
        if not COMMONPLACE.fullmatch(secret):
            _known.update((secret, quote(secret), repr(secret)[1:-1]))  # the spellings that errors tend to use


def cloud_secrets() -> list[str]:
    return [value for name, value in os.environ.items() if CLOUD_SECRET.fullmatch(name)]


def passwords_in(text: str) -> list[str]:
    return [found[0].removeprefix(found[1] or found[2]) for found in PASSWORD.finditer(text)]


def without_passwords(text: str) -> str:
    return PASSWORD.sub(rf"\1\2{MASK}", text)


def mask_secrets(text: str) -> str:
    """Mask every registered secret in the text, and anything that looks like a password."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return without_passwords(text)
