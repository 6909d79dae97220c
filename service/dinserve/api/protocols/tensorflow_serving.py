"""TensorFlow Serving's REST API."""

import base64
from typing import Any

import numpy as np
import orjson
from fastapi import APIRouter
from starlette.types import Scope

from dinserve.api.protocols.base import JSON, Answer, StandardProtocol
from dinserve.api.protocols.padded_scoring import chosen_outputs, output_names, score_rows
from dinserve.api.protocols.tensors import as_array
from dinserve.arrays import Floats
from dinserve.errors import InvalidRequest, field_path
from dinserve.request.json_text import Pieces, pieces_of
from dinserve.request.pacing import STEP_VALUES, pause
from dinserve.request.padded_rows import Array
from dinserve.request.schema import too_many_candidates
from dinserve.runtime.models.served import Served
from dinserve.runtime.rollouts.recent import Tensors
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.model import Model

_SIGNATURE = "serving_default"
_REPLY_KEYS = {"instances": "predictions", "inputs": "outputs"}
_DTYPES = {"INT64": "DT_INT64", "FP32": "DT_FLOAT", "FP64": "DT_DOUBLE", "BYTES": "DT_STRING"}


async def _columns(model: Model, instances: Any) -> tuple[dict[str, Any], set[str]]:
    """Those that the model reads, and enough of the names to tell whether one may be misspelt."""
    if isinstance(instances, list) and len(instances) > model.limits.max_candidates:
        raise too_many_candidates(model.limits.max_candidates, "instances")
    if not isinstance(instances, list) or not all(isinstance(each, dict) for each in instances):
        raise InvalidRequest("expected a list of objects", "instances")
    columns: dict[str, Any] = {
        name: Pieces() if isinstance(instances, Pieces) else [] for name in model.padded_rows.inputs
    }
    names = set[str]()
    for piece in pieces_of(instances):
        for name, column in columns.items():
            (column.add if isinstance(column, Pieces) else column.extend)(
                [each[name] for each in piece if name in each]
            )
        names = model.padded_rows.telling_names(names, piece)
        await pause()
    for name, column in columns.items():
        if 0 < len(column) < len(instances):
            row = next(row for row, each in enumerate(instances) if name not in each)
            raise InvalidRequest("missing; expected it in every instance", field_path("instances", row, name))
    return {name: column for name, column in columns.items() if column or not instances}, names


def _text(value: Any) -> Any:
    return base64.b64decode(value["b64"], validate=True).decode() if isinstance(value, dict) else value


def _scalars(values: Any) -> Array:
    tensor = np.array(values, object)
    if (kinds := set(map(type, tensor.flat))) & {list, Pieces, bool}:
        raise ValueError
    return np.asarray(np.frompyfunc(_text, 1, 1)(tensor), object) if dict in kinds else tensor


async def _has_equal_rows(values: Any) -> bool:
    if not (isinstance(values, list) and values and isinstance(values[0], list)):
        return False
    for piece in pieces_of(values):
        if piece.count(values[0]) < len(piece):
            return False
        await pause()
    return True


async def _tensor(name: str, values: Any) -> Array:
    """The request's own validation says which of text and numbers a feature takes."""
    try:
        if await _has_equal_rows(values):
            return np.broadcast_to(first := await as_array(values[0], _scalars), (len(values), *first.shape))
        return await as_array(values, _scalars)
    except (ValueError, KeyError, TypeError, RuntimeError):
        raise InvalidRequest('expected equally long rows of numbers, text or {"b64": ...} of UTF-8', name) from None


async def _in_form(form: str, outputs: dict[str, Floats]) -> Any:
    """One output goes without its name. Several go as the inputs came: by name, or as an object for each row."""
    first, *others = outputs.values()
    if not others or form == "inputs":
        return outputs if others else first
    rows, step = [], STEP_VALUES // (4 * len(outputs)) + 1
    for start in range(0, len(first), step):
        columns = (each[start : start + step] for each in outputs.values())
        rows += [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
        await pause()
    return rows


class TensorFlowServing(StandardProtocol):
    async def _answer_by(self, served: Served, body: bytes, scope: Scope, caller: Caller, times: list[float]) -> Answer:
        with served.versions.for_user(scope["path_params"]["version"], self._user_key(scope)) as model:
            form, places, tensors, ignored, sent = await self._read(model, body)
            scores, parts = await score_rows(self._service, served, model, tensors, caller, times)
        if parts:
            served.versions.traffic.offer(*parts[0][:3], times, sent)
        outputs = await _in_form(form, {name: scores[place][:, None] for name, place in places.items()})
        content = orjson.dumps({_REPLY_KEYS[form]: outputs}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Answer(content, [*JSON, *self._notes_header(parts, ignored)], parts)

    async def _read(self, model: Model, body: bytes) -> tuple[str, dict[str, int], dict[str, Array], bool, Tensors]:
        """The tensors' key, the outputs to give, the tensors, whether another may be misspelt, and all their names."""
        async with self._parsed(body, orjson.loads) as request:
            if request.get("signature_name") not in (None, "", _SIGNATURE):
                raise InvalidRequest(f"expected {_SIGNATURE}", "signature_name")
            if len(forms := _REPLY_KEYS.keys() & request) != 1:
                raise InvalidRequest("expected either instances or inputs", "body")
            asked = request.get("output_filter", [])
            if type(asked) is not list or not all(isinstance(each, str) for each in asked):
                raise InvalidRequest("expected a list of the names of outputs", "output_filter")
            places = chosen_outputs(model, asked, "output_filter")
            if "instances" in forms:
                first = next(iter(request["instances"]), ()) if isinstance(request["instances"], list) else ()
                sent = Tensors.named(first if isinstance(first, dict) else (), are_typed=False)
                columns, names = await _columns(model, request["instances"])
            elif not isinstance(names := (columns := request["inputs"]), dict):
                raise InvalidRequest("expected an object of tensors", "inputs")
            else:
                sent = Tensors.named(names, are_typed=False)
            tensors, ignored = {}, model.padded_rows.may_be_misspelt(names)
            for name in filter(columns.__contains__, model.padded_rows.inputs):
                tensors[name] = await _tensor(name, columns.pop(name))
                await pause()
        return forms.pop(), places, tensors, ignored, sent

    def routes(self) -> APIRouter:
        """All but :predict. A version is named by its folder, as there."""
        router = APIRouter(prefix="/v1/models", include_in_schema=False)

        @router.get("/{name}")
        @router.get("/{name}/versions/{version}")
        async def status(name: str, version: str | None = None) -> dict[str, Any]:
            versions = self.served(name).versions
            await self._service.check_ready(name)
            fine = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
            listed = versions.loaded if version is None else [versions.named(version)]
            return {"model_version_status": [{"version": each.name} | fine for each in listed]}

        @router.get("/{name}/metadata")
        @router.get("/{name}/versions/{version}/metadata")
        async def metadata(name: str, version: str | None = None) -> dict[str, Any]:
            def described(key: str, datatype: str, width: int) -> dict[str, Any]:
                shape = {"dim": [{"size": str(size), "name": ""} for size in (-1, width)], "unknown_rank": False}
                return {"dtype": _DTYPES[datatype], "tensor_shape": shape, "name": key}

            versions = self.served(name).versions
            held = versions.named(version)
            signature = {
                "inputs": {key: described(key, *each[:2]) for key, each in held.model.padded_rows.inputs.items()},
                "outputs": {key: described(key, "FP32", 1) for key in output_names(held.model)},
                "method_name": "tensorflow/serving/predict",
            }
            return {
                "model_spec": {"name": name, "signature_name": "", "version": held.name},
                "metadata": {"signature_def": {"signature_def": {_SIGNATURE: signature}}},
            }

        return router
