"""The OpenAPI description of POST /predict and /explain, with the models' real features, and of POST /events."""

from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic.json_schema import GenerateJsonSchema

from dinserve import errors
from dinserve.api.post_endpoint import DEADLINE_HEADER
from dinserve.api.protocols.events import EVENTS_PATH
from dinserve.events.event import BODY_SCHEMA
from dinserve.request.joint_reply import FOR_EACH_MODEL
from dinserve.request.schema import request_schema
from dinserve.runtime.service import Service
from dinserve.scoring.model import Model

_ERRORS: dict[type[errors.RequestError], str] = {
    errors.Unauthorized: "The server has API keys, and none of them was sent.",
    errors.UnknownVersion: "`model` names no model, or `model_version` no loaded version.",
    errors.BodyTooLarge: "The body is over the size limit.",
    errors.InvalidRequest: "The message names the field and what was expected.",
    errors.Overloaded: "The server is overloaded, or can't get rows or events. Try again after `Retry-After` seconds.",
    errors.DeadlinePassed: "The deadline passed.",
}
_ERRORS_OF_EVENTS = {kind: text for kind, text in _ERRORS.items() if kind is not errors.UnknownVersion} | {
    errors.Unauthorized: "The server has keys, and neither an event key nor the admin key was sent.",
    errors.Forbidden: "The server has no key that may write, or has no keys and was called from another site's page.",
    errors.Overloaded: "The server is overloaded, or can't reach its store. Send all the events again.",
}
_EVENT = {"user": 52, "item": 143, "time": 1_768_435_200, "action": "clicked"}


class Reply(BaseModel):
    scores: list[float] = Field(description="The model's first or only output for each candidate, in the order sent.")
    model_version: str
    unknown: dict[str, list[int | str]] = Field(
        {}, description="Ids and hit keys that the model doesn't know, by feature."
    )
    ignored: list[str] = Field([], description="Features that were sent and that the model doesn't use.")
    degraded: dict[str, list[int]] = Field(
        {}, description="Candidates whose scores rest on a stand-in or an odd value, by reason."
    )
    ecpm: list[float] = Field([], description="With bids: 1000 x bid x score^alpha, or x the product of the powers.")
    order: list[int] = Field([], description="With bids, powers or top_k: the candidates' positions, best first.")


class Weights(BaseModel):
    features: list[str] = Field(description="The history's features.")
    weights: list[list[float]] = Field(description="For each candidate, the weight of each entry that was sent.")
    padding: list[float] = Field(description="For each candidate, the weight of the padding.")
    events: dict[str, list[Any]] = Field(
        {},
        description="By `user_key`: each entry's item, time and action. With API keys, only the admin key gets them.",
    )


class Origin(BaseModel):
    origin: Literal["request", "catalogue", "update", "events", "derived", "model", "stand_in"] = Field(alias="from")
    update: int | None = Field(None, description="The live update that set or deleted it; null if since compacted.")
    reason: Literal["unknown", "null", "erased", "unavailable"] = Field("null", description="Why a stand-in was used.")


class Value(Origin):
    value: Any = Field(None, description="As a request would have it, with any stand-in in its place.")
    scaled: float | list[float] = Field(0, description="After the model's scaling. For a time, it is of its age.")
    bucket: int = Field(0, description="The row that a number was given.")
    keys: int = Field(0, description="How many a map has.")
    embedding: Origin | list[Origin] = Field([], description="Where the row of an id, or of each id, came from.")
    withheld: bool = Field(False, description="It tells of stored events, which only the admin key sees.")


class Values(BaseModel):
    user: dict[str, Value]
    history: dict[str, list[Value] | None] = Field(description="The entries kept, oldest first; null if withheld.")
    candidates: list[dict[str, Value] | None] = Field(description="Null for those that are past the limit on size.")


class Explanation(Reply):
    values: Values = Field(description="What the model saw, and where each value came from.")
    attention: dict[str, Weights]


class Receipt(BaseModel):
    stored: int = Field(description="How many events were sent, with any repeats.")


class Error(BaseModel):
    code: str
    message: str
    field: str | None


def _json(schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema, **more}}}


def _self_contained(kind: type[BaseModel]) -> dict[str, Any]:
    """Its schema, with each part in place of the reference to it, which would lead nowhere in the whole document."""
    schema = kind.model_json_schema()
    parts = schema.pop("$defs", {})

    def resolved(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(resolved, part))
        if not isinstance(part, dict):
            return part
        named = resolved(parts[part["$ref"].rpartition("/")[2]]) if "$ref" in part else {}
        return named | {key: resolved(each) for key, each in part.items() if key != "$ref"}

    return dict(resolved(schema))


def _with_outputs(reply: dict[str, Any], model: Model) -> dict[str, Any]:
    if outputs := model.features.outputs:
        numbers = {"type": "array", "items": {"type": "number"}}
        named = {
            each.name: numbers
            | {"description": f"A {'probability' if each.is_probability else 'value'} per candidate."}
            for each in outputs
        }
        reply["properties"]["outputs"] = {"type": "object", "properties": named, "required": list(named)}
        reply["required"].append("outputs")
    return reply


def _operation(
    body: dict[str, Any], reply: dict[str, Any], refusals: dict[type[errors.RequestError], str]
) -> dict[str, Any]:
    error = {"type": "object", "required": ["error"], "properties": {"error": Error.model_json_schema()}}
    deadline = "Milliseconds from the request's arrival, after which the answer is 504."
    return {
        "parameters": [
            {"name": DEADLINE_HEADER, "in": "header", "schema": {"type": "number"}, "description": deadline}
        ],
        "requestBody": {"required": True, **body},
        "responses": {
            "200": reply,
            **{str(kind.status): {"description": text, **_json(error)} for kind, text in refusals.items()},
        },
    }


def _request(model: Model) -> dict[str, Any]:
    return GenerateJsonSchema().generate(request_schema(model.features, model.limits))


def _among_several(service: Service) -> dict[str, Any]:
    """A body must suit each model that it names."""
    schemas, examples = [], {}
    for served in service.models.working:
        schema = _request(served.current)
        schemas.append({"title": served.name, **schema})
        schema["properties"]["model"] = {
            "anyOf": [{"const": served.name}, {"type": "array", "contains": {"const": served.name}}]
        }
        examples[served.name] = {"value": service.example_of(served.current)}
    return _json({"anyOf": schemas}, examples=examples)


def _with_models(reply: dict[str, Any]) -> dict[str, Any]:
    own = {key: each for key, each in reply["properties"].items() if key in FOR_EACH_MODEL}
    reply["properties"]["outputs"] = {
        "type": "object",
        "additionalProperties": {"type": "array", "items": {"type": "number"}},
        "description": "A model's named outputs. For a list of models, `MODEL` and `MODEL/OUTPUT`.",
    }
    reply["properties"]["models"] = {
        "type": "object",
        "additionalProperties": {"type": "object", "properties": own, "required": ["model_version"]},
        "description": "For a list of models: each one's version and notes.",
    }
    return reply | {"required": Reply.model_json_schema()["required"]}


def scoring_operations(service: Service) -> dict[str, Any]:
    if only := service.models.only:
        body = _json(_request(only.current), example=service.example_of(only.current))
    else:
        body = _among_several(service)

    def operation(name: str, summary: str, reply: type[Reply]) -> dict[str, Any]:
        schema = _self_contained(reply)
        schema = _with_outputs(schema, only.current) if only else _with_models(schema)
        scores = {"description": "The scores.", **_json(schema)}
        return {
            "operationId": name,
            "summary": summary,
            "description": "Each feature that isn't a history goes under either `user` or `candidates`.",
        } | _operation(body, scores, _ERRORS)

    return {
        "/predict": {"post": operation("predict", "Score candidates", Reply)},
        "/explain": {
            "post": operation("explain", "Score candidates, and give their values and attention weights", Explanation)
        },
    }


def events_operation() -> dict[str, Any]:
    body = _json(GenerateJsonSchema().generate(BODY_SCHEMA), example={"events": [_EVENT]})
    receipt = {"description": "The events are durable.", **_json(Receipt.model_json_schema())}
    operation = {
        "operationId": "send_events",
        "summary": "Store what users did, for requests that name a `user_key`",
        "description": "Events may come late, out of order or twice. One with an `id` replaces another with that id.",
    }
    return {EVENTS_PATH: {"post": operation | _operation(body, receipt, _ERRORS_OF_EVENTS)}}
