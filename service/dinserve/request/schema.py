"""The pydantic schema of one model's /predict body: it settles each value's type, and describes the API."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import ValidationError
from pydantic_core import CoreSchema, SchemaValidator
from pydantic_core import core_schema as schema

from dinserve.bundle.features import Feature, Features, IdFeature, MultiIdFeature
from dinserve.errors import InvalidRequest, TooManyCandidates, field_path
from dinserve.options import Limits
from dinserve.request.json_text import MAX_DIGITS, MAX_KEYS, Pieces, check_text
from dinserve.request.pacing import pause
from dinserve.request.ranking import FIRST_OUTPUT

MAX_ID_LENGTH = 1024
_FLOAT32_MAX = float(np.nextafter(2.0**128 - 2.0**103, 0))  # The last double that rounds to a finite float32.
_SECTIONS = {
    "user",
    "user_key",
    "history",
    "candidates",
    "model",
    "model_version",
    "now",
    "bids",
    "alpha",
    "powers",
    "top_k",
}
_MOST_POWER = 100
_MOST_MODELS = 16
_MOST_WHOLE = 2**24  # Float32 holds every integer up to this one.
LATEST_TIME = 1e11  # The year 5138 in seconds, and 1973 in milliseconds
_MAX_LIST_TO_CUT = 10_000
_OBJECTS_WITH_COLUMNS = 8
_CANDIDATE_FORMS = ("columns", "rows")


def _one_of(expected: str, *choices: CoreSchema) -> CoreSchema:
    return schema.nullable_schema(
        schema.union_schema(
            list(choices),
            mode="left_to_right",
            auto_collapse=False,
            custom_error_type="expected",
            custom_error_message=f"expected {expected}",
        )
    )


def _list(item: CoreSchema, at_most: int | None, at_least: int | None = None) -> CoreSchema:
    return schema.list_schema(item, min_length=at_least, max_length=at_most, fail_fast=True)


def _quick_list(item: CoreSchema, at_most: int | None) -> CoreSchema:
    """It takes what `_list` takes, but first tries one type for the whole list, and not each type for each value."""
    choices = item["schema"].get("choices", ())
    uniform = [_list(schema.nullable_schema(each), at_most) for each in choices if each["type"] != "chain"]
    return schema.union_schema([*uniform, _list(item, at_most)], mode="left_to_right")


_NUMBER = _one_of(
    "a number that is finite in float32",
    schema.float_schema(strict=True, allow_inf_nan=False, ge=-_FLOAT32_MAX, le=_FLOAT32_MAX),
)
_WHOLE = _one_of(
    f"a whole number from {-_MOST_WHOLE} to {_MOST_WHOLE}, since the model takes an integer",
    schema.int_schema(strict=True, ge=-_MOST_WHOLE, le=_MOST_WHOLE),
    schema.chain_schema([schema.float_schema(strict=True, ge=-_MOST_WHOLE, le=_MOST_WHOLE), schema.int_schema()]),
)
_COUNT = _one_of(
    "a count of 0 or more that is finite in float32",
    schema.float_schema(strict=True, allow_inf_nan=False, ge=0, le=_FLOAT32_MAX),
)["schema"]
POWER = schema.float_schema(strict=True, allow_inf_nan=False, ge=-_MOST_POWER, le=_MOST_POWER)
_TIME = _one_of(
    "Unix time in seconds, and not milliseconds",
    schema.float_schema(strict=True, gt=-LATEST_TIME, lt=LATEST_TIME, allow_inf_nan=False),
)
_INTEGER = schema.int_schema(strict=True)
# From 2^53 on, a float may be the rounding of another integer.
_WHOLE_FLOAT = schema.chain_schema(
    [schema.float_schema(strict=True, allow_inf_nan=False, gt=-(2**53), lt=2**53), schema.int_schema()]
)
_USER_KEY = _one_of(
    f"an integer, or text of 1 to {MAX_ID_LENGTH} characters",
    *(_INTEGER, schema.str_schema(strict=True, min_length=1, max_length=MAX_ID_LENGTH), _WHOLE_FLOAT),
)


def id_schema(feature: IdFeature) -> CoreSchema:
    if feature.coding.kind == "buckets":
        return _NUMBER
    if feature.coding.kind != "rows":
        text = schema.str_schema(strict=True, max_length=MAX_ID_LENGTH)
        return _one_of(f"an integer, or text of at most {MAX_ID_LENGTH} characters", _INTEGER, text, _WHOLE_FLOAT)
    digits = schema.str_schema(
        strict=True, max_length=MAX_ID_LENGTH, pattern=f"^(0|-?[1-9][0-9]{{0,{MAX_DIGITS - 1}}})$"
    )
    expected = "an integer (this model knows only row numbers for it, and no text)"
    return _one_of(expected, _INTEGER, schema.chain_schema([digits, schema.int_schema()]), _WHOLE_FLOAT)


def _longest(feature: MultiIdFeature) -> int:
    return max(feature.max_length, _MAX_LIST_TO_CUT) if feature.keeps else feature.max_length


def value_schema(feature: Feature) -> CoreSchema:
    if feature.kind == "dense":
        number = _WHOLE if feature.whole else _NUMBER
        return number if feature.width == 1 else schema.nullable_schema(_list(number, feature.width, feature.width))
    if feature.kind == "weights":
        return schema.nullable_schema(_list(_NUMBER, feature.max_length))
    if feature.kind == "map":
        key = schema.str_schema(max_length=MAX_ID_LENGTH)
        return schema.nullable_schema(schema.dict_schema(key, _COUNT, max_length=MAX_KEYS, fail_fast=True))
    if isinstance(feature, MultiIdFeature):
        return schema.nullable_schema(_list(id_schema(feature), _longest(feature)))
    return id_schema(feature)


def column_schema(feature: Feature) -> CoreSchema:
    return _quick_list(value_schema(feature), None)


def _optional(value: CoreSchema) -> schema.TypedDictField:
    return schema.typed_dict_field(schema.nullable_schema(value), required=False)


def _section(values: Mapping[str, CoreSchema]) -> CoreSchema:
    fields = {name: schema.typed_dict_field(value, required=False) for name, value in values.items()}
    return schema.typed_dict_schema(fields, extra_behavior="allow")


VERSION_FIELD = _optional(schema.str_schema(strict=True))
_NAME = schema.str_schema(strict=True)
MODEL_FIELD = schema.typed_dict_field(
    _one_of(f"a model's name, or a list of 1 to {_MOST_MODELS} names", _NAME, _list(_NAME, _MOST_MODELS, 1)),
    required=False,
)
_version_of = SchemaValidator(schema.typed_dict_schema({"model_version": VERSION_FIELD})).validate_json


def named_version(body: bytes | dict[str, Any]) -> str | None:
    """It decides whose schema reads the rest. If the body is malformed, that schema will say how."""
    if isinstance(body, dict):
        return named if isinstance(named := body.get("model_version"), str) else None
    if b"model_version" in body or (b"\\" in body and b"\\u" in body):  # One byte is found ten times as fast.
        with suppress(ValidationError):
            name: str | None = _version_of(body).get("model_version")
            return name
    return None


def request_schema(features: Features, limits: Limits, rows_first: bool = False, quick: bool = False) -> CoreSchema:
    """The order in which the forms of `candidates` are tried changes only the speed. `quick` also spoils the errors."""
    long_list = _quick_list if quick else _list
    values = {feature.name: value_schema(feature) for feature in features.sent_inputs}
    for cut in features.cut_lists:
        if cut.weighted_by:
            values[cut.weighted_by] = schema.nullable_schema(_list(_NUMBER, _longest(cut)))
    columns = {name: schema.nullable_schema(long_list(each, limits.max_candidates)) for name, each in values.items()}
    history = {
        feature.name: schema.nullable_schema(long_list(value_schema(feature), limits.max_history))
        for feature in features.history_lists
    }
    timed = [each.times.name for each in features.histories if each.times]
    history |= dict.fromkeys(timed, schema.nullable_schema(_list(_TIME, limits.max_history)))
    forms = (_section(columns), _list(_section(values), limits.max_candidates))
    choices: list[Any] = list(zip(forms, _CANDIDATE_FORMS, strict=True))
    candidates = schema.union_schema(choices[::-1] if rows_first else choices, mode="left_to_right")
    sections = {
        "user": _optional(_section(values)),
        "user_key": schema.typed_dict_field(_USER_KEY, required=False),
        "history": _optional(_section(history)),
        "candidates": schema.typed_dict_field(candidates, required=False),
        "model": MODEL_FIELD,
        "model_version": VERSION_FIELD,
        "bids": _optional(
            _list(schema.float_schema(strict=True, allow_inf_nan=False, ge=0, le=_FLOAT32_MAX), limits.max_candidates)
        ),
        "alpha": _optional(schema.float_schema(strict=True, allow_inf_nan=False, ge=0, le=_MOST_POWER)),
        "powers": _optional(_section(dict.fromkeys([*features.output_names, FIRST_OUTPUT], POWER))),
        "top_k": _optional(schema.int_schema(strict=True, ge=0)),
        "now": schema.typed_dict_field(_TIME if timed else _NUMBER, required=False),
    }
    # Unknown keys are refused after validation, since pydantic would build an error for each of a million.
    closed = {"pydantic_js_updates": {"additionalProperties": False, "required": ["candidates"]}}
    return schema.typed_dict_schema(sections, extra_behavior="allow", metadata=closed)


def too_many_candidates(most: int, field: str) -> TooManyCandidates:
    return TooManyCandidates(f"over the limit of {most} candidates", field)


class BodyValidator:
    def __init__(self, features: Features, limits: Limits) -> None:
        self._max_candidates = limits.max_candidates
        self._columns_first, self._rows_first = (
            SchemaValidator(request_schema(features, limits, each), {"cache_strings": "keys"}) for each in (False, True)
        )
        self._quick = SchemaValidator(request_schema(features, limits, quick=True), {"cache_strings": "keys"})
        inputs = [each.name for each in features.sent_inputs]
        history = [name for each in features.histories for name in each.list_names]
        self._names = {"user": inputs, "history": history, "candidates": inputs}

    def __call__(self, body: bytes | dict[str, Any]) -> dict[str, Any]:
        try:
            if isinstance(body, dict):
                sections: dict[str, Any] = self._from_columns(body, SchemaValidator.validate_python)
            else:  # Trying the wrong form costs a copy of all the candidates.
                many_objects = body.count(b"{") > _OBJECTS_WITH_COLUMNS
                sections = (
                    self._rows_first.validate_json(body)
                    if many_objects
                    else self._from_columns(body, SchemaValidator.validate_json)
                )
                check_text(body)
        except ValidationError as error:
            raise explained(error) from None
        _check_sections(sections)
        return sections

    def _from_columns(self, body: Any, validate: Callable[[SchemaValidator, Any], Any]) -> Any:
        try:
            return validate(self._quick, body)
        except ValidationError:
            return validate(self._columns_first, body)

    async def in_steps(self, body: dict[str, Any], made: list[Pieces]) -> dict[str, Any]:
        """The same for a large body, whose long lists are `Pieces`. Each step is validated as a body of its own.

        The long lists that it makes are added to `made`.
        """
        _check_sections(body)
        sections = {}
        for key, section in body.items():
            if key in self._names and isinstance(section, dict):
                known = {
                    name: await self._part(section[name], made, key, name)
                    for name in self._names[key]
                    if name in section
                }
                sections[key] = known | section | known  # In the schema's order, which decides what an error names
            else:
                sections[key] = await self._part(section, made, key)
        return sections

    async def _part(self, value: Any, made: list[Pieces], *path: str) -> Any:
        await pause()
        if path[0] != "candidates" or not isinstance(value, Pieces):
            return self._step(value, path)
        if len(value) > self._max_candidates:
            raise too_many_candidates(self._max_candidates, field_path(*path))
        made.append(valid := Pieces())
        for step in value.steps():
            valid.add(self._step(value[step], path, step.start))
            await pause()
        return valid

    def _step(self, value: Any, path: tuple[str, ...], first: int = 0) -> Any:
        for key in reversed(path):
            value = {key: value}
        try:
            value = (self._rows_first if len(path) == 1 else self._columns_first).validate_python(value)
        except ValidationError as error:
            raise explained(error, first) from None
        for key in path:
            value = value[key]
        return value


def _check_sections(sections: dict[str, Any]) -> None:
    if not sections.keys() <= _SECTIONS:
        unknown = next(key for key in sections if key not in _SECTIONS)
        raise InvalidRequest(f"unknown key; expected {', '.join(sorted(_SECTIONS))}", unknown)
    if "candidates" not in sections:
        raise InvalidRequest("missing; expected an object of lists, or a list of objects", "candidates")


def explained(error: ValidationError, first: int = 0) -> InvalidRequest:
    """`first` is the position of the first candidate that was validated."""
    problems = error.errors(include_url=False, include_input=False)
    # The form of `candidates` that the caller didn't use fails too, at its root.
    wrong_form = [("dict_type", ("candidates", "columns")), ("list_type", ("candidates", "rows"))]
    problems = [each for each in problems if (each["type"], each["loc"]) not in wrong_form]
    if not problems:
        return InvalidRequest("expected an object of lists, or a list of objects", "candidates")
    problem = problems[0]
    steps, context = list(problem["loc"]), problem.get("ctx", {})
    if steps[:1] == ["candidates"]:
        del steps[1:2]
        if place := next((place for place, each in enumerate(steps) if isinstance(each, int)), None):
            steps[place] = first + int(steps[place])
    match problem["type"]:
        case "too_long" if steps[0] == "history":
            message = f"over the limit of {context['max_length']} history entries"
        case "too_long" if steps[0] in ("candidates", "bids") and len(steps) < 3:
            return too_many_candidates(context["max_length"], field_path(*steps))
        case "too_long":
            message = f"the model takes at most {context['max_length']} values"
        case "too_short":
            message = f"expected {context['min_length']} values, got {context['actual_length']}"
        case "list_type" | "dict_type":  # Worded alike, whether JSON was validated or what it was parsed into
            message = "expected a valid array" if problem["type"] == "list_type" else "expected an object"
        case _:
            message = problem["msg"].replace("Input should be", "expected")
    return InvalidRequest(message, field_path(*steps) or "body")
