"""A request that names a list of models: the keys that concern them all."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator
from pydantic_core import core_schema as schema

from dinserve.bundle.features import Features
from dinserve.errors import InvalidRequest
from dinserve.request.joint_reply import VERSION_SEPARATOR, output_name
from dinserve.request.ranking import Ranking
from dinserve.request.schema import MODEL_FIELD, POWER, VERSION_FIELD, explained

_powers = schema.typed_dict_field(
    schema.nullable_schema(schema.dict_schema(schema.str_schema(), POWER, fail_fast=True)), required=False
)
_validate = SchemaValidator(
    schema.typed_dict_schema({"model": MODEL_FIELD, "model_version": VERSION_FIELD, "powers": _powers})
).validate_python


def named_models(body: dict[str, Any]) -> dict[str | None, str | None]:
    """Each with the version that is asked of it."""
    try:
        valid = _validate(body)
    except ValidationError as error:
        raise explained(error) from None
    names, version = valid.get("model"), valid.get("model_version")
    if not isinstance(names, list):
        return {names: version}
    versions = [""] * len(names) if version is None else version.split(VERSION_SEPARATOR)
    if len(versions) != len(names):
        expected = f"expected {len(names)} versions with commas between them, one for each model"
        raise InvalidRequest(f"{expected}. An empty one is the current version", "model_version")
    if len(named := {name: each or None for name, each in zip(names, versions, strict=True)}) < len(names):
        raise InvalidRequest("has a name twice; expected each once", "model")
    return named


def for_one_model(body: dict[str, Any], name: str) -> dict[str, Any]:
    """A request for the same scores from that model alone."""
    version = named_models(body).get(name) if isinstance(body.get("model"), list) else body.get("model_version")
    others = ("model_version", "powers") if isinstance(body.get("model"), list) else ("model_version",)
    own = {key: each for key, each in body.items() if key not in others} | {"model": name}
    return own | {"model_version": version} if version else own


def check_ranking(ranking: Ranking, count: int, models: Mapping[str, Features]) -> None:
    """Which outputs a price rests on is never guessed."""
    if ranking.powers is None and len(models) > 1:
        example = ", ".join(f'"{name}": 1' for name in models)
        raise InvalidRequest(f"missing; expected it to rank by several models, such as {{{example}}}", "powers")
    named = (output_name(name, each) for name, features in models.items() for each in features.output_names)
    ranking.check(count, [*models, *named])
