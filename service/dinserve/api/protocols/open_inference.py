"""The Open Inference Protocol over HTTP, with its extension for binary tensors."""

import math
import struct
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import orjson
from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from starlette.types import Scope

from dinserve.api.protocols.base import JSON, Answer, StandardProtocol
from dinserve.api.protocols.padded_scoring import chosen_outputs, output_names, score_rows
from dinserve.api.protocols.tensors import as_array
from dinserve.errors import InvalidRequest, RequestError, Unavailable, first_problem
from dinserve.request.json_text import Pieces
from dinserve.request.pacing import STEP_VALUES, pause
from dinserve.request.padded_rows import Array
from dinserve.runtime.models.served import Served
from dinserve.runtime.rollouts.recent import Tensors
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.model import Model

_HEADER_LENGTH = b"inference-header-content-length"
_BINARY = {"INT64": "<i8", "FP32": "<f4", "FP64": "<f8"}
_IN_JSON: dict[str, set[type]] = {"INT64": {int}, "FP32": {int, float}, "FP64": {int, float}, "BYTES": {str}}
_SIZE = struct.Struct("<I")
_MOST_AXES, _MOST_TENSORS = 8, 4096
_TEXTS_IN_A_STEP = STEP_VALUES // 4


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)  # A default that isn't frozen is copied for each tensor.


class _Parameters(_Strict):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: None = None
    shared_memory_region: None = None


class _Output(_Strict):
    name: str
    parameters: _Parameters = _Parameters()


class _Tensor(_Output):
    shape: list[NonNegativeInt] = Field(max_length=_MOST_AXES, fail_fast=True)
    datatype: str
    data: Any = None


class _Request(_Strict):
    id: str | None = None
    parameters: _Parameters = _Parameters()
    inputs: list[_Tensor] = Field(max_length=_MOST_TENSORS, fail_fast=True)
    outputs: list[_Output] = Field([], max_length=_MOST_TENSORS, fail_fast=True)


async def _texts(data: memoryview, count: int) -> tuple[Array, int]:
    """Each is its size, then its UTF-8. Also where they end."""
    if count * _SIZE.size > len(data):
        raise ValueError
    texts, start = np.empty(count, object), 0
    for first in range(0, count, _TEXTS_IN_A_STEP):
        step = []
        for _ in range(min(_TEXTS_IN_A_STEP, count - first)):
            end = start + _SIZE.size + _SIZE.unpack_from(data, start)[0]
            step.append(str(data[start + _SIZE.size : end], "utf-8"))
            start = end
        texts[first : first + len(step)] = step
        await pause()
    return texts, start


async def _from_bytes(tensor: _Tensor, data: memoryview) -> Array:
    if tensor.datatype != "BYTES":
        return np.frombuffer(data, _BINARY[tensor.datatype]).reshape(tensor.shape)
    rows, *rest = tensor.shape
    if rows > 1:
        first, size = await _texts(data, math.prod(rest))
        if size * rows == len(data) and data[:size].tobytes() * rows == data.tobytes():  # A shared history
            return np.broadcast_to(first.reshape(rest), tensor.shape)
    texts, end = await _texts(data, math.prod(tensor.shape))
    if end != len(data):
        raise ValueError
    return texts.reshape(tensor.shape)


def _typed(tensor: _Tensor, data: Any) -> Array:
    values = np.array(data, object)
    if not (kinds := set(map(type, values.flat))) <= _IN_JSON[tensor.datatype]:
        raise (
            ValueError
            if kinds & {list, Pieces}
            else InvalidRequest(f"its data aren't all {tensor.datatype}", tensor.name)
        )
    return values.astype(np.int64) if tensor.datatype == "INT64" else values


async def _from_json(tensor: _Tensor) -> Array:
    values = await as_array(tensor.data, partial(_typed, tensor))
    if values.shape not in (tuple(tensor.shape), (math.prod(tensor.shape),)):
        raise ValueError
    return values.reshape(tensor.shape)


async def _tensors(model: Model, request: _Request, binary: memoryview) -> dict[str, Array]:
    tensors, start = {}, 0
    for tensor in request.inputs:
        name, size = tensor.name, tensor.parameters.binary_data_size
        data = None if size is None else binary[start : (start := start + size)]
        if not (expected := model.padded_rows.inputs.get(name)):
            continue
        takes_integers = expected.datatype == "BYTES"
        if tensor.datatype != expected.datatype and not (takes_integers and tensor.datatype == "INT64"):
            raise InvalidRequest(f"has datatype {tensor.datatype[:20]}; expected {expected.datatype}", name)
        if name in tensors or (data is None) == (tensor.data is None):
            raise InvalidRequest("expected it once, with either data or binary_data_size", name)
        if math.prod(tensor.shape) > (most := model.limits.max_candidates) * expected.width:
            raise InvalidRequest(f"has shape {tensor.shape}, over the limit of [{most}, {expected.width}]", name)
        try:
            tensors[name] = await (_from_json(tensor) if data is None else _from_bytes(tensor, data))
        except (ValueError, OverflowError, RuntimeError, struct.error):
            raise InvalidRequest(f"its data aren't {tensor.datatype} of shape {tensor.shape}", name) from None
        if data is None:
            await pause()
    if start != len(binary):
        raise InvalidRequest(f"has {len(binary)} bytes after its JSON, and its inputs name {start}", "body")
    return tensors


class OpenInference(StandardProtocol):
    async def _answer_by(self, served: Served, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        path, headers = scope["path_params"], dict(scope["headers"])
        with served.versions.for_user(path["version"], self._user_key(scope)) as model:
            if headers.get(b"content-encoding", b"identity") != b"identity":
                raise InvalidRequest("expected a body that isn't compressed", "content-encoding")
            size = headers.get(_HEADER_LENGTH, b"%d" % len(body))
            if not size.isdigit() or len(size) > 18 or int(size) > len(body):
                raise InvalidRequest("expected the size of the body's JSON", _HEADER_LENGTH.decode())
            async with self._parsed(body[: int(size)], orjson.loads) as parsed:
                try:
                    request = _Request.model_validate(parsed)
                except ValidationError as error:
                    raise InvalidRequest(first_problem(error)) from None
                asked = {each.name: each.parameters.binary_data for each in request.outputs}
                places = chosen_outputs(model, asked, "outputs")
                tensors = await _tensors(model, request, memoryview(body)[int(size) :])
                ignored = model.padded_rows.may_be_misspelt(each.name for each in request.inputs)
                sent = Tensors.named((each.name for each in request.inputs), are_typed=True)
                request.inputs.clear()
                del parsed
            scores, parts = await score_rows(self._service, served, model, tensors, caller, times)
        if parts:
            served.versions.traffic.offer(*parts[0][:3], times, sent)

        outputs, binary = [], []
        for name, place in places.items():
            output: dict[str, Any] = {"name": name, "datatype": "FP32", "shape": [len(values := scores[place]), 1]}
            if request.parameters.binary_data_output if asked.get(name) is None else asked[name]:
                binary.append(values.astype("<f4").tobytes())
                outputs.append(output | {"parameters": {"binary_data_size": values.nbytes}})
            else:
                outputs.append(output | {"data": values})
        reply = {"model_name": path["name"], "model_version": model.manifest.model_version, "outputs": outputs}
        reply |= {} if request.id is None else {"id": request.id}
        text, notes = orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY), self._notes_header(parts, ignored)
        if not binary:
            return Answer(text, [*JSON, *notes], parts)
        kind = [(b"content-type", b"application/octet-stream"), (_HEADER_LENGTH, b"%d" % len(text))]
        return Answer(b"".join([text, *binary]), [*kind, *notes], parts)

    def routes(self) -> APIRouter:
        """All but inference."""
        router, service = APIRouter(prefix="/v2", include_in_schema=False), self._service

        async def status(check: Any, key: str, **more: str) -> Response:
            """The protocol says no with a 4xx."""
            try:
                await check()
            except RequestError:
                return Response(orjson.dumps(more | {key: False}), 400, media_type="application/json")
            return Response(orjson.dumps(more | {key: True}), media_type="application/json")

        @router.get("")
        async def server() -> dict[str, Any]:
            return {"name": "dinserve", "version": version("dinserve"), "extensions": ["binary_tensor_data"]}

        @router.get("/health/live")
        async def live() -> Response:
            return await status(service.check_alive, "live")

        @router.get("/health/ready")
        async def ready() -> Response:
            return await status(service.check_ready, "ready")

        @router.get("/models/{name}/ready")
        @router.get("/models/{name}/versions/{version}/ready")
        async def model_ready(name: str, version: str | None = None) -> Response:
            with suppress(Unavailable):
                self.served(name).versions.named(version)
            return await status(partial(service.check_ready, name), "ready", name=name)

        @router.get("/models/{name}")
        @router.get("/models/{name}/versions/{version}")
        async def metadata(name: str, version: str | None = None) -> dict[str, Any]:
            versions = self.served(name).versions
            inputs = (model := versions.named(version).model).padded_rows.inputs
            return {
                "name": name,
                "versions": [each.model.manifest.model_version for each in versions.loaded],
                "platform": "dinserve",
                "inputs": [
                    {"name": key, "datatype": each.datatype, "shape": [-1, each.width]} for key, each in inputs.items()
                ],
                "outputs": [{"name": key, "datatype": "FP32", "shape": [-1, 1]} for key in output_names(model)],
            }

        return router
