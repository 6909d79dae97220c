"""TensorFlow Serving's REST API."""

import base64
from itertools import chain
from typing import Any

import numpy as np
import orjson
from fastapi import APIRouter
from starlette.types import Scope

from dinserve.api.protocols.base import JSON, Answer, StandardProtocol, collector_paused
from dinserve.api.protocols.open_inference import OUTPUT
from dinserve.errors import InvalidRequest, field_path
from dinserve.request.padded_rows import Array
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.model import Model

_SIGNATURE = "serving_default"
_REPLY_KEYS = {"instances": "predictions", "inputs": "outputs"}
_DTYPES = {"INT64": "DT_INT64", "FP32": "DT_FLOAT", "FP64": "DT_DOUBLE", "BYTES": "DT_STRING"}


def _columns(model: Model, instances: Any) -> dict[str, Any]:
    if not isinstance(instances, list) or not all(isinstance(each, dict) for each in instances):
        raise InvalidRequest("expected a list of objects", "instances")
    if len(instances) > model.limits.max_candidates:
        raise InvalidRequest(f"over the limit of {model.limits.max_candidates} candidates", "instances")
    columns = {}
    for name in model.padded_rows.inputs:
        columns[name] = [each[name] for each in instances if name in each]
        if instances and not columns[name]:
            del columns[name]
        elif len(columns[name]) < len(instances):
            row = next(row for row, each in enumerate(instances) if name not in each)
            raise InvalidRequest("missing; expected it in every instance", field_path("instances", row, name))
    return columns


def _text(value: Any) -> Any:
    return base64.b64decode(value["b64"], validate=True).decode() if isinstance(value, dict) else value


def _scalars(values: Any) -> Array:
    tensor = np.array(values, object)
    if list in (kinds := set(map(type, tensor.flat))) or bool in kinds:
        raise ValueError
    return np.asarray(np.frompyfunc(_text, 1, 1)(tensor), object) if dict in kinds else tensor


def _tensor(name: str, values: Any) -> Array:
    """The request's own validation says which of text and numbers a feature takes."""
    try:
        if (
            isinstance(values, list)
            and values
            and isinstance(values[0], list)
            and values.count(values[0]) == len(values)
        ):
            return np.broadcast_to(first := _scalars(values[0]), (len(values), *first.shape))
        return _scalars(values)
    except (ValueError, KeyError, TypeError, RuntimeError):
        raise InvalidRequest('expected equally long rows of numbers, text or {"b64": ...} of UTF-8', name) from None


class TensorFlowServing(StandardProtocol):
    async def answer(self, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        self.check_model(scope["path_params"]["name"])
        with self._service.holding(scope["path_params"]["version"], caller) as model:
            with collector_paused():
                form, tensors, ignored = self._read(model, body)
            scores, parts = await self._service.score_rows(model, tensors, caller, times)
        content = orjson.dumps({_REPLY_KEYS[form]: scores[:, None]}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Answer(content, [*JSON, *self._notes_header(parts, ignored)], parts)

    def _read(self, model: Model, body: bytes) -> tuple[str, dict[str, Array], bool]:
        """The key that held the tensors, those that the model reads, and whether another may be misspelt."""
        request = self._parse(body)
        if request.get("signature_name") not in (None, "", _SIGNATURE):
            raise InvalidRequest(f"expected {_SIGNATURE}", "signature_name")
        if len(forms := _REPLY_KEYS.keys() & request) != 1:
            raise InvalidRequest("expected either instances or inputs", "body")
        columns = _columns(model, request["instances"]) if "instances" in forms else request["inputs"]
        if not isinstance(columns, dict):
            raise InvalidRequest("expected an object of tensors", "inputs")
        tensors = {name: _tensor(name, columns[name]) for name in model.padded_rows.inputs if name in columns}
        names = chain.from_iterable(request["instances"]) if "instances" in forms else columns
        return forms.pop(), tensors, model.padded_rows.may_be_misspelt(names)

    def routes(self) -> APIRouter:
        """All but :predict. A version is named by its folder, as there."""
        router, versions = APIRouter(prefix="/v1/models", include_in_schema=False), self._service.versions

        @router.get("/{name}")
        @router.get("/{name}/versions/{version}")
        async def status(name: str, version: str | None = None) -> dict[str, Any]:
            self.check_model(name)
            await self._service.check_ready()
            fine = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
            listed = versions.loaded if version is None else [versions.named(version)]
            return {"model_version_status": [{"version": each.name} | fine for each in listed]}

        @router.get("/{name}/metadata")
        @router.get("/{name}/versions/{version}/metadata")
        async def metadata(name: str, version: str | None = None) -> dict[str, Any]:
            def described(key: str, datatype: str, width: int) -> dict[str, Any]:
                shape = {"dim": [{"size": str(size), "name": ""} for size in (-1, width)], "unknown_rank": False}
                return {"dtype": _DTYPES[datatype], "tensor_shape": shape, "name": key}

            self.check_model(name)
            held = versions.named(version)
            signature = {
                "inputs": {key: described(key, *each[:2]) for key, each in held.model.padded_rows.inputs.items()},
                "outputs": {OUTPUT: described(OUTPUT, "FP32", 1)},
                "method_name": "tensorflow/serving/predict",
            }
            return {
                "model_spec": {"name": name, "signature_name": "", "version": held.name},
                "metadata": {"signature_def": {"signature_def": {_SIGNATURE: signature}}},
            }

        return router
