"""An event, and the rules of a POST /events body."""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import orjson
from pydantic import ValidationError
from pydantic_core import CoreSchema, SchemaValidator
from pydantic_core import core_schema as schema
from xxhash import xxh3_128_digest

from dinserve.errors import BodyTooLarge, InvalidRequest, field_path
from dinserve.request.json_text import check_text
from dinserve.request.schema import MAX_ID_LENGTH

CLICKED, NOT_CLICKED = "clicked", "not_clicked"
SECOND = 1_000_000
MAX_EVENTS = 1000
MAX_BODY_BYTES = 4 * 2**20
MAX_ACTION_LENGTH = 64
MAX_VALUES_BYTES = 4096
CLOCK_SKEW_SECONDS = 3600
_MILLISECONDS_FROM = 1e11  # The year 5138 in seconds, and 1973 in milliseconds
_FLOAT32_MAX = 2.0**128 - 2.0**104
_INT64 = range(-(2**63), 2**63)
_spells_integer = re.compile("0|-?[1-9][0-9]{0,18}").fullmatch
_is_about_clicks = re.compile(r"[\W_]*(not?|non|un)?[\W_]*click(ed|s)?[\W_]*", re.IGNORECASE).fullmatch


class Event(NamedTuple):
    """Its ids and values are canonical, so that two events which mean the same are equal."""

    user: int | str
    item: int | str | None
    time: int
    """Unix time in microseconds."""
    action: str
    id: int | str | None = None
    sequence: int = 0
    values: dict[str, Any] | None = None
    """By feature. A null is kept, since it differs from a value that is left to the catalogue."""


def canonical_id(given: int | str) -> int | str:
    """An integer if it is or spells one that fits in 64 bits, and otherwise text."""
    if isinstance(given, int):
        return given if given in _INT64 else str(given)
    return number if _spells_integer(given) and (number := int(given)) in _INT64 else given


def misspelling(action: str) -> str | None:
    """What is wrong with one such as `Click`, which would pass for another business line and reach no history."""
    if action in (CLICKED, NOT_CLICKED) or not (match := _is_about_clicks(action)):
        return None
    return f"expected {NOT_CLICKED if match[1] else CLICKED} for {action!r}, or a name that can't be mistaken for it"


def user_digest(user: int | str) -> bytes:
    """All that a store keeps of a user's key."""
    return xxh3_128_digest(str(user).encode())


def _canonical_value(value: Any) -> Any:
    if type(value) is float:
        return int(value) if value.is_integer() and abs(value) < 2**53 else value
    if type(value) is list:
        return list(map(_canonical_value, value))
    return None if value is None else canonical_id(value)


def _one_of(expected: str, *choices: CoreSchema) -> CoreSchema:
    return schema.union_schema(
        list(choices),
        mode="left_to_right",
        auto_collapse=False,
        custom_error_type="expected",
        custom_error_message=f"expected {expected}",
    )


def _optional(value: CoreSchema) -> schema.TypedDictField:
    return schema.typed_dict_field(schema.nullable_schema(value), required=False)


def _closed(fields: dict[str, schema.TypedDictField]) -> CoreSchema:
    """Unknown keys are refused after validation, since pydantic would build an error for each of a million."""
    closed = {"pydantic_js_updates": {"additionalProperties": False}}
    return schema.typed_dict_schema(fields, extra_behavior="allow", metadata=closed)


def _body(most_events: int | None) -> CoreSchema:
    integer, text = schema.int_schema(strict=True), schema.str_schema(strict=True, max_length=MAX_ID_LENGTH)
    exact = schema.float_schema(strict=True, allow_inf_nan=False, gt=-(2**53), lt=2**53)
    whole_float = schema.chain_schema([exact, schema.int_schema()])
    filled = schema.str_schema(strict=True, min_length=1, max_length=MAX_ID_LENGTH)
    key = _one_of(f"an integer, or text of 1 to {MAX_ID_LENGTH} characters", integer, filled, whole_float)
    item = _one_of(f"an integer, or text of at most {MAX_ID_LENGTH} characters", integer, text, whole_float)
    number = schema.float_schema(strict=True, allow_inf_nan=False, ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)
    several = schema.list_schema(schema.nullable_schema(_one_of("a value", integer, text, number)), fail_fast=True)
    value = _one_of("an id, a number that is finite in float32, or a list of those", integer, text, number, several)
    seconds = schema.float_schema(strict=True, allow_inf_nan=False, gt=-_MILLISECONDS_FROM, lt=_MILLISECONDS_FROM)
    action = schema.str_schema(strict=True, max_length=MAX_ACTION_LENGTH, pattern=r"^[^\x00-\x1f]+$")
    event = {
        "user": schema.typed_dict_field(key),
        "item": _optional(item),
        "time": schema.typed_dict_field(_one_of("Unix time in seconds, and not milliseconds", seconds)),
        "action": schema.typed_dict_field(
            _one_of(f"{CLICKED}, {NOT_CLICKED} or another name of at most {MAX_ACTION_LENGTH} characters", action)
        ),
        "id": _optional(key),
        "sequence": _optional(schema.int_schema(strict=True, ge=_INT64[0], le=_INT64[-1])),
        "values": _optional(schema.dict_schema(text, schema.nullable_schema(value), fail_fast=True)),
    }
    events = schema.list_schema(_closed(event), max_length=most_events, fail_fast=True)
    return _closed({"events": schema.typed_dict_field(events)})


BODY_SCHEMA = _body(MAX_EVENTS)
_from_json = SchemaValidator(BODY_SCHEMA, {"cache_strings": "keys"}).validate_json
_from_python = SchemaValidator(_body(None)).validate_python
_FIELDS = frozenset(Event._fields)


def parse_events(body: bytes) -> list[Event]:
    """All of a body's events, or an error that names the first field at fault."""
    if len(body) > MAX_BODY_BYTES:
        raise BodyTooLarge(f"over the limit of {MAX_BODY_BYTES} bytes; send fewer events at once", "body")
    sent = _validated(_from_json, body)
    check_text(body)
    return _events_of(sent)


def validate_events(events: list[dict[str, Any]]) -> list[Event]:
    """The same for any number of events that are already Python's."""
    return _events_of(_validated(_from_python, {"events": events}))


def _validated(validate: Callable[[Any], Any], body: object) -> list[dict[str, Any]]:
    try:
        sections = validate(body)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        message = {
            "missing": "missing",
            "too_long": f"over the limit of {MAX_EVENTS} events",
            "dict_type": "expected an object",
            "list_type": "expected a valid array",
        }.get(problem["type"], problem["msg"].replace("Input should be", "expected"))
        raise InvalidRequest(message, field_path(*problem["loc"]) or "body") from None
    events: list[dict[str, Any]] = sections.pop("events")
    if sections:
        raise InvalidRequest("unknown key; expected only events", next(iter(sections)))
    return events


def _events_of(sent: list[dict[str, Any]]) -> list[Event]:
    latest = time.time() + CLOCK_SKEW_SECONDS
    events: list[Event] = []

    def refusal(message: str, field: str) -> InvalidRequest:
        return InvalidRequest(message, field_path("events", len(events), field))

    for each in sent:
        if not _FIELDS.issuperset(each):
            unknown = next(key for key in each if key not in _FIELDS)
            raise refusal(f"unknown key; expected {', '.join(Event._fields)}. Features go under values", unknown)
        if (seconds := each["time"]) > latest:
            raise refusal("more than an hour ahead of the server's clock", "time")
        if each["action"] not in (CLICKED, NOT_CLICKED) and (problem := misspelling(each["action"])):
            raise refusal(problem, "action")
        if (item := each.get("item")) is not None:
            item = canonical_id(item)
        elif each["action"] in (CLICKED, NOT_CLICKED):
            raise refusal(f"missing; an event that is {each['action']} needs one", "item")
        if (event_id := each.get("id")) is not None:
            event_id = canonical_id(event_id)
        if values := each.get("values"):
            values = {name: _canonical_value(value) for name, value in values.items()}
            if len(orjson.dumps(values)) > MAX_VALUES_BYTES:
                raise refusal(f"over the limit of {MAX_VALUES_BYTES} bytes of JSON", "values")
        user, sequence = canonical_id(each["user"]), each.get("sequence") or 0
        events.append(Event(user, item, round(seconds * SECOND), each["action"], event_id, sequence, values or None))
    return events
