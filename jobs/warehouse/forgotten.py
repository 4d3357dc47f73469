"""The users whom `gme forget` has erased. They are known by salted digests, so that no ID is kept.

In this file an origin is the column or the SQL expression of a source that an ID is read from. It has nothing to do
with the table `origins`.
"""

import hashlib
import json
import re
import secrets
import unicodedata
from collections.abc import Iterable, Set

from pydantic import BaseModel, Field

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Sql, origin_of

FORGOTTEN = "forgotten.json"
DIGITS = 24  # the hex digits that are kept of each digest
# A row that cannot be parsed has no fields. It is cut into tokens, which are words and single other characters.
# An ID is looked for in each run of as many tokens as it has. The same pattern is written for Python and for Java.
TOKEN = re.compile(r"(?s)[\w.-]+|.")
JAVA_TOKEN = r"(?s)[\p{L}\p{N}_.-]+|."
# Earlier releases did not record how many tokens the IDs have.
UNKNOWN_TOKEN_COUNTS = range(1, 17)


def spellings(ids: Iterable[str]) -> set[str]:
    """Return the IDs as they may stand in a raw row: plain, escaped for CSV or JSON, in Unicode NFD, or as floats."""
    found = set()
    for user in ids:
        found |= {user, user.replace('"', '""'), json.dumps(user)[1:-1], unicodedata.normalize("NFD", user)}
        if user.isdecimal():
            found.add(f"{user}.0")
    return found


def token_counts(ids: Iterable[str]) -> set[int]:
    """Return the numbers of `TOKEN`s that these IDs have."""
    return {len(TOKEN.findall(user)) for user in ids}


class Forgotten(BaseModel):
    """The stored list of erased users, by which the readers of the sources drop their rows."""

    salt: str = Field(default_factory=secrets.token_hex, pattern="^[0-9a-f]+$")
    digests: dict[str, list[str]] = {}  # by the field that names the user
    origins: dict[str, list[str | Sql]] = {}  # where the log had each field, which outlasts the field's name
    user_keys: list[str] = []  # the fields that were `users.id`
    token_counts: list[int] = []
    clicks: list[str] = []  # digests of the event IDs of the erased users' clicked impressions
    models: list[str] = []  # the models that learned from erased users, and so must be replaced

    def digest(self, user: str) -> str:
        return hashlib.sha256((self.salt + user).encode()).hexdigest()[:DIGITS]

    def add(self, settings: Settings, field: str, origin: str | Sql, ids: Set[str]) -> None:
        """Keep these IDs out from now on, and record where today's settings read the fields of all erased users."""
        all_spellings = spellings(ids)
        self.token_counts = sorted(token_counts(all_spellings).union(self.lengths_to_search()))
        self.digests[field] = sorted({*self.digests.get(field, []), *map(self.digest, all_spellings)})
        self.origins[field] = _distinct([*self.origins.get(field, []), origin])
        self.user_keys = sorted(name for name in self.digests if self._is_user_key(name, settings))
        self.origins = {name: self._origins_of(name, settings) for name in self.digests}

    def lengths_to_search(self) -> list[int]:
        """Return the numbers of tokens that an erased ID may have."""
        is_of_earlier_release = any(self.digests.values()) and not self.token_counts
        return [*UNKNOWN_TOKEN_COUNTS] if is_of_earlier_release else self.token_counts

    def in_log(self, settings: Settings) -> "Forgotten":
        """Return a copy whose `origins` are all the places where the log may have erased users' IDs today."""
        origins = {field: self._origins_of(field, settings) for field in self.digests}
        if settings.users:  # the user key's name and column may both have changed
            user_id_origin = origin_of(settings.users.id, settings.row_fields[settings.users.id])
            origins |= {field: _distinct([*origins[field], user_id_origin]) for field in self.user_keys}
        return self.model_copy(update={"origins": origins})

    def in_users(self, settings: Settings, origin: str | Sql) -> "Forgotten":
        """Return a copy for the users' file, which has its IDs at `origin`."""
        fields = [field for field in self.digests if self._is_user_key(field, settings)]
        digests = sorted({digest for field in fields for digest in self.digests[field]})
        return self.model_copy(update={"digests": {"_id": digests}, "origins": {"_id": [origin]}})

    def in_clicks(self, origin: str | Sql) -> "Forgotten":
        """Return a copy for the click files, which name no user but have their event IDs at `origin`."""
        return self.model_copy(update={"digests": {"_id": self.clicks}, "origins": {"_id": [origin]}})

    def _origins_of(self, field: str, settings: Settings) -> list[str | Sql]:
        """Return the places that a field has been read from: those on record, and the one in today's settings."""
        feature = settings.row_fields.get(field)
        today = [origin_of(field, feature)] if feature and feature.type == "category" else []
        # An earlier release recorded no origin, but most features are named after their column.
        return _distinct([*self.origins.get(field, []), *today]) or [field]

    def _is_user_key(self, field: str, settings: Settings) -> bool:
        """Tell whether a field holds the IDs that the users' file is joined by, or did so when a user was erased."""
        if field in self.user_keys:
            return True
        if not settings.users:
            return False
        user_id_field = settings.users.id
        return origin_of(user_id_field, settings.row_fields[user_id_field]) in self._origins_of(field, settings)

    def write(self, warehouse: Warehouse) -> None:
        warehouse.storage.write_text(warehouse.path(FORGOTTEN), self.model_dump_json())

    @classmethod
    def read(cls, warehouse: Warehouse) -> "Forgotten":
        try:
            text = warehouse.storage.read_text(warehouse.path(FORGOTTEN))
            return cls() if text is None else cls.model_validate_json(text)
        except ValueError:
            raise PipelineError(
                f"{warehouse.path(FORGOTTEN)} is damaged, so erased users could come back. "
                "Restore it, or delete it and run `gme forget` for all of them again."
            ) from None


def _distinct(origins: list[str | Sql]) -> list[str | Sql]:
    return [*dict.fromkeys(origins)]
