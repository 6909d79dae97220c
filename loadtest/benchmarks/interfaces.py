"""The same /predict request, written for each interface."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson

from dinserve.arrays import Floats
from loadtest.peers.baseline import item_name
from loadtest.traffic.driver import message

Body = dict[str, Any]
_INFER = "/v2/models/din/infer"


class Interface(NamedTuple):
    message: Callable[[Body], bytes]
    """A whole HTTP request."""
    scores: Callable[[bytes, int], Floats]
    """From a reply's body and the number of candidates."""


def _json(path: str, key: str, form: Callable[[Body], Body] = dict) -> Interface:
    return Interface(
        lambda body: message(orjson.dumps(form(body), option=orjson.OPT_SERIALIZE_NUMPY), path),
        lambda reply, _: np.array(orjson.loads(reply)[key], np.float32).ravel(),
    )


def _binary(tensors: Callable[[Body], Body]) -> Interface:
    def write(body: Body) -> bytes:
        arrays = tensors(body)
        inputs = [
            {
                "name": name,
                "shape": each.shape,
                "datatype": "FP32" if each.dtype == np.float32 else "INT64",
                "parameters": {"binary_data_size": each.nbytes},
            }
            for name, each in arrays.items()
        ]
        text = orjson.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
        content = b"".join([text, *(each.tobytes() for each in arrays.values())])
        return message(content, _INFER, Inference_Header_Content_Length=len(text))

    return Interface(write, lambda reply, count: np.frombuffer(reply[-4 * count :], np.float32))


def _array(name: str, values: Any) -> Any:
    return np.array(values, np.float32 if name == "price" else np.int64)


def _sent_once(body: Body) -> Body:
    columns = {name: [value] for name, value in body["user"].items()} | body["history"] | body["candidates"]
    return {name: _array(name, [values]) for name, values in columns.items()}


def _padded(body: Body, length: int) -> Body:
    shared = {name: [*ids, *[0] * (length - len(ids))] for name, ids in body["history"].items()}
    shared |= {"user_id": [body["user"]["user_id"]], "length": [len(body["history"]["hist_item_id"])]}
    own = {name: _array(name, values)[:, None] for name, values in body["candidates"].items()}
    return {name: np.tile(_array(name, each), (len(own["item_id"]), 1)) for name, each in shared.items()} | own


def _as_rows(body: Body) -> Body:
    columns = body["candidates"]
    return body | {"candidates": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]}


def _items_only(body: Body) -> Body:
    return body | {
        "history": {"hist_item_id": body["history"]["hist_item_id"]},
        "candidates": {"item_id": body["candidates"]["item_id"]},
    }


def _as_text(body: Body) -> Body:
    return body | {
        key: body[key] | {name: list(map(item_name, body[key][name]))}
        for key, name in (("history", "hist_item_id"), ("candidates", "item_id"))
    }


def _every_output(reply: bytes, _: int) -> Floats:
    parsed = orjson.loads(reply)
    return np.array([*parsed.get("outputs", {"": parsed["scores"]}).values()], np.float32).ravel()


PREDICT, EXPLAIN, ROWS = _json("/predict", "scores"), _json("/explain", "scores"), _json("/predict", "scores", _as_rows)
RANKING = _json("/predict", "scores", lambda body: body | {"bids": body["candidates"]["price"], "top_k": 10})
ITEMS_ONLY, TEXT_IDS = _json("/predict", "scores", _items_only), _json("/predict", "scores", _as_text)
EVERY_OUTPUT = PREDICT._replace(scores=_every_output)
STOCK_TENSORS = _binary(_sent_once)


def open_inference(padded_length: int) -> Interface:
    return _binary(lambda body: _padded(body, padded_length))


def tensorflow_serving(padded_length: int) -> Interface:
    return _json("/v1/models/din:predict", "outputs", lambda body: {"inputs": _padded(body, padded_length)})
