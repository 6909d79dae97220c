"""The baseline: a stock ONNX export behind FastAPI and orjson, with no validation, on one thread.

python -m loadtest.baseline GRAPH --port PORT
"""

import argparse

import numpy as np
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

import dinserve  # noqa: F401  Turns ONNX Runtime's telemetry off.

# isort: split
import onnxruntime


def create_app(graph: str) -> FastAPI:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    app = FastAPI()

    @app.post("/predict")
    async def predict(request: Request) -> Response:
        body = orjson.loads(await request.body())
        columns = {"user_id": [body["user"]["user_id"]], **body["history"], **body["candidates"]}
        feed = {name: np.array(each, np.float32 if name == "price" else np.int64) for name, each in columns.items()}
        reply = orjson.dumps({"scores": session.run(None, feed)[0]}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Response(reply, media_type="application/json")

    @app.get("/healthz")
    async def alive() -> None:
        pass

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("graph")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    uvicorn.run(
        create_app(arguments.graph), port=arguments.port, access_log=False, proxy_headers=False, server_header=False
    )
