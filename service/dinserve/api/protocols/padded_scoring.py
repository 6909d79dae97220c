"""Scoring padded rows, as one request for each history among them."""

import asyncio
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import orjson

from dinserve.api.protocols.base import Scored
from dinserve.api.protocols.tensors import discard
from dinserve.arrays import Floats, Ints
from dinserve.errors import InvalidRequest
from dinserve.request.json_text import to_json_in_steps
from dinserve.request.pacing import STEP_VALUES, pause
from dinserve.request.padded_rows import Array
from dinserve.request.parsing import Request
from dinserve.request.ranking import FIRST_OUTPUT, check_output_name
from dinserve.runtime.models.served import Served
from dinserve.runtime.service import Service
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.model import Model

_REQUESTS_AT_ONCE = 32


async def _read(
    model: Model, tensors: Mapping[str, Array], rows: Ints | slice
) -> tuple[Request, bytes | dict[str, Any]]:
    """Also the body for the request log. As text, large or many bodies take less memory, and no time to free."""
    body, is_large = await model.padded_rows.unpadded(tensors, rows)
    if not is_large:
        return await model.parse.read(body), body if isinstance(rows, slice) else orjson.dumps(body)
    try:
        return await model.parse.read_large(body), await to_json_in_steps(body, orjson.dumps)
    finally:
        for column in body["candidates"].values():
            await column.discard()


def output_names(model: Model) -> tuple[str, ...]:
    return model.features.output_names or (FIRST_OUTPUT,)


def chosen_outputs(model: Model, asked: Collection[str], field: str) -> dict[str, int]:
    """The place of each, by the name that was asked for. All, if none was."""
    names = output_names(model)
    for name in asked:
        check_output_name(name, model.features.output_names, field)
    return {name: names.index(name) if name in names else 0 for name in asked or names}


def _outputs(reply: dict[str, Any]) -> list[Floats]:
    return list(reply["outputs"].values()) if "outputs" in reply else [reply["scores"]]


async def score_rows(
    service: Service, served: Served, model: Model, given: Mapping[str, Array], caller: Caller, times: list[float]
) -> tuple[list[Floats], list[Scored]]:
    """Each of the model's outputs. It uses the tensors up."""
    try:
        groups = await model.padded_rows.groups(tensors := model.padded_rows.checked(given))
        if isinstance(groups, slice):
            request, body = await _read(model, tensors, groups)
            part = Scored(*await service.score(model, request, caller, times), body, served)
            return _outputs(part.reply), [part]
        scored = await _score_groups(service, served, model, tensors, groups, caller)
        times += [times[-1], times[-1], time.monotonic()]
        return scored
    finally:
        await discard(given)


def _among(rows: Ints, error: InvalidRequest) -> InvalidRequest:
    return InvalidRequest(f"among the rows with the history of row {rows[0]}: {error}")


async def _score_groups(
    service: Service, served: Served, model: Model, tensors: Mapping[str, Array], groups: Iterable[Ints], caller: Caller
) -> tuple[list[Floats], list[Scored]]:
    """Together, as many as can be looked up in one step."""
    outputs = np.empty((len(output_names(model)), len(next(iter(tensors.values())))), np.float32)
    parts = list[Scored]()
    waiting: list[tuple[Ints, Request, bytes | dict[str, Any]]] = []

    async def score_waiting() -> None:
        scoring = (service.score(model, request, caller, []) for _, request, _ in waiting)
        results = await asyncio.gather(*scoring, return_exceptions=True)
        for (rows, _, body), result in zip(waiting, results, strict=True):
            if isinstance(result, BaseException):
                raise _among(rows, result) if isinstance(result, InvalidRequest) else result
            reply, notes = result
            if parts:  # The first may be taken as a sample.
                notes.close()
            outputs[:, rows] = _outputs(reply)
            parts.append(Scored(reply, notes, body, served))
        waiting.clear()

    values = 0
    for rows in groups:
        try:
            request, body = await _read(model, tensors, rows)
        except InvalidRequest as error:
            raise _among(rows, error) from None
        own = request.count * model.divider.values_per_candidate + model.divider.history_values(request)
        if values + own > STEP_VALUES or len(waiting) == _REQUESTS_AT_ONCE:
            await score_waiting()
            values = 0
        waiting.append((rows, request, body))
        values += own
        await pause()
    await score_waiting()
    return list(outputs), parts
