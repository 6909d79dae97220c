"""Which user a request is for, and which side of a canary that user is on."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import xxhash
from pydantic import ValidationError
from pydantic_core import SchemaValidator
from pydantic_core import core_schema as schema


def place_of(user: str, model_version: str) -> float:
    """From 0 to 1. A share takes the users below it, so no release may change this.

    Each version draws its own users, so that the same ones don't try every new model.
    """
    return (xxhash.xxh3_64_intdigest(f"{model_version}:{user}".encode(errors="replace")) >> 11) / 2**53


@lru_cache(16)
def _reader(user_id: str | None) -> SchemaValidator:
    """It makes objects of only the places that may name the user."""

    def having(**fields: schema.CoreSchema) -> schema.CoreSchema:
        lenient = {name: schema.with_default_schema(each, on_error="omit") for name, each in fields.items()}
        return schema.typed_dict_schema(
            {name: schema.typed_dict_field(each, required=False) for name, each in lenient.items()}
        )

    if not user_id:
        return SchemaValidator(having(user_key=schema.any_schema()))
    own = having(**{user_id: schema.any_schema()})
    rows = schema.tuple_schema([own, having()], variadic_item_index=1)
    candidates = schema.union_schema([own, rows], mode="left_to_right")
    return SchemaValidator(having(user_key=schema.any_schema(), user=own, candidates=candidates))


def user_in(body: bytes | dict[str, Any], user_id: str | None) -> str | None:
    """Its `user_key`, or else its value of the feature `user_id`: the first candidate's, if each has one."""
    sections: dict[str, Any] = body if isinstance(body, dict) else {}
    if isinstance(body, bytes):
        with suppress(ValidationError):  # The model's own schema will say what is wrong.
            sections = _reader(user_id).validate_json(body)
    found = sections.get("user_key")
    for section in ("user", "candidates") if user_id else ():
        if found is None and isinstance(values := _first(sections.get(section)), dict):
            found = _first(values.get(user_id))
    if type(found) is float and found.is_integer():
        found = int(found)
    return str(found) if type(found) in (int, str) else None


def _first(value: Any) -> Any:
    return value[0] if value and isinstance(value, list | tuple) else value
