"""The rules of a request that names its user."""

import time
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator

from dinserve.bundle.features import Features
from dinserve.errors import InvalidRequest
from dinserve.request.json_text import pieces_of
from dinserve.request.schema import LATEST_TIME, value_schema


class UserKeyRules:
    def __init__(self, features: Features) -> None:
        self._features, self._user_id = features, features.user_id
        if self._user_id:
            self._as_id = SchemaValidator(value_schema(features.by_name[self._user_id])).validate_python

    def fill_user_id(self, key: str, columns: dict[str, list[Any]]) -> None:
        """A caller may also send the model's own feature, as the same id or as null."""
        if not (name := self._user_id):
            return
        if name not in columns:
            try:
                columns[name] = [self._as_id(key)]
            except ValidationError as error:
                raise InvalidRequest(f"it is the model's {name}: {error.errors()[0]['msg']}", "user_key") from None
        elif any(str(each) != key for piece in pieces_of(columns[name]) for each in set(piece) - {None}):
            raise InvalidRequest("differs from user_key; expected the same id, or to be left out", name)

    def maps(self) -> list[str]:
        """Those that events can supply."""
        try:
            return [each.name for each in self._features.from_events.maps]
        except ValueError as reason:
            raise InvalidRequest(
                f"this model can't be scored from stored events: {reason}. Send its history, or train it again, "
                "or export it with --history-action",
                "user_key",
            ) from None

    @staticmethod
    def now(sent: float | None) -> float:
        if sent is not None and abs(sent) >= LATEST_TIME:
            raise InvalidRequest("expected Unix time in seconds, and not milliseconds", "now")
        return time.time() if sent is None else sent
