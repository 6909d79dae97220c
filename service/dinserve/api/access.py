"""API keys."""

import hmac
from collections.abc import Iterable

from dinserve.errors import Forbidden, Unauthorized
from dinserve.settings import Settings

Headers = Iterable[tuple[bytes, bytes]]


def _presents(headers: Headers, keys: list[bytes]) -> bool:
    for name, value in headers:
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            value = value[7:].strip()
        elif name != b"x-api-key":
            continue
        if any(hmac.compare_digest(value, key) for key in keys):
            return True
    return False


class Access:
    def __init__(self, settings: Settings) -> None:
        self._admin_keys = [settings.admin_key.get_secret_value().strip().encode()] if settings.admin_key else []
        self._keys = [key.encode() for key in settings.scoring_keys]
        self.is_open = not self._keys

    def check(self, headers: Headers) -> None:
        """For scoring, and for reading anything about the model. The admin key will do too."""
        if not self.is_open and not _presents(headers, self._keys + self._admin_keys):
            raise Unauthorized("expected a valid API key, as Authorization: Bearer or X-API-Key")

    def check_admin(self, headers: Headers) -> None:
        if not self._admin_keys:
            raise Forbidden("changes are off, because the server has no admin key")
        if not _presents(headers, self._admin_keys):
            raise Unauthorized("expected the admin key, as Authorization: Bearer or X-API-Key")
