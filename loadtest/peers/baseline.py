"""The baseline: a stock ONNX export behind FastAPI and orjson, with no validation, on one thread.

python -m loadtest.peers.baseline GRAPH --port PORT [--reading FORM --items N | --columns NAME ...]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import farmhash
import numpy as np
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

from loadtest.peers.stock_session import open_stock_session

CATEGORIES = 2000
_ITEM_COLUMNS = ("item_id", "hist_item_id")

Columns = dict[str, Any]


def item_name(number: int) -> str:
    return f"ad-{number:09}"


def catalogue(items: int) -> Columns:
    return {"cate_id": np.arange(items) * 7 % CATEGORIES, "price": np.arange(items) % 1000 / 1000}


def _columns(body: Columns) -> Columns:
    return {"user_id": [body["user"]["user_id"]], **body["history"], **body["candidates"]}


def _reader(form: str, items: int) -> Callable[[Columns], Columns]:
    """Each as a team would add it to such a server, with everything in memory."""
    numbers = {item_name(number): number for number in range(items * (form == "text"))}
    stock = catalogue(items)

    def rows(body: Columns) -> Columns:
        each = body["candidates"]
        return _columns(body | {"candidates": {name: [row[name] for row in each] for name in each[0]}})

    def text(body: Columns) -> Columns:
        columns = _columns(body)
        return columns | {name: [numbers[id_] for id_ in columns[name]] for name in _ITEM_COLUMNS}

    def hashed(body: Columns) -> Columns:
        columns = _columns(body)
        return columns | {
            name: [farmhash.Fingerprint64(id_) % items for id_ in columns[name]] for name in _ITEM_COLUMNS
        }

    def stocked(body: Columns) -> Columns:
        columns = _columns(body)
        ids, seen = (np.array(columns[name], np.int64) for name in _ITEM_COLUMNS)
        return columns | {name: each[ids] for name, each in stock.items()} | {"hist_cate_id": stock["cate_id"][seen]}

    return {"columns": _columns, "rows": rows, "text": text, "hashed": hashed, "catalogue": stocked}[form]


def _by_name(session: Any, read: Callable[[Columns], Columns], body: Columns) -> Columns:
    feed = {name: np.array(each, np.float32 if name == "price" else np.int64) for name, each in read(body).items()}
    return {"scores": session.run(None, feed)[0]}


def _by_matrix(session: Any, names: list[str], body: Columns) -> Columns:
    """For a graph that takes one row of numbers for each candidate, with the user's first."""
    user, candidates = body["user"], body["candidates"]
    rows = np.empty((len(candidates[names[-1]]), len(names)), np.float32)
    rows[:, : len(user)] = [user[name] for name in names[: len(user)]]
    for column in range(len(user), len(names)):
        rows[:, column] = candidates[names[column]]
    outputs = np.ascontiguousarray(session.run(None, {"rows": rows})[0].T)
    if len(outputs) == 1:
        return {"scores": outputs[0]}
    return {"scores": outputs[0], "outputs": {str(place): each for place, each in enumerate(outputs)}}


def create_app(answer: Callable[[Columns], Columns]) -> FastAPI:
    app = FastAPI()

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        reply = orjson.dumps(answer(orjson.loads(await request.body())), option=orjson.OPT_SERIALIZE_NUMPY)
        return Response(reply, media_type="application/json")

    @app.get("/healthz")
    async def alive() -> None:
        pass

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("graph")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--reading", default="columns", choices=["columns", "rows", "text", "hashed", "catalogue"])
    parser.add_argument("--items", type=int, default=0)
    parser.add_argument("--columns", nargs="+", help="of a graph that takes one matrix")
    arguments = parser.parse_args()
    stock = open_stock_session(arguments.graph)
    if arguments.columns:
        application = create_app(partial(_by_matrix, stock, arguments.columns))
    else:
        application = create_app(partial(_by_name, stock, _reader(arguments.reading, arguments.items)))
    uvicorn.run(
        application,
        port=arguments.port,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
    )
