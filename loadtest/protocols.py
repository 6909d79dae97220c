"""Requests per second through each protocol, for the same standard requests to one server on one core.

    python -m loadtest.protocols [PADDED_LENGTH ...]

Padded rows grow with the model's maximum history, so the benchmark's model is built with each of these.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from dinexport import export_model
from dinserve.bundle import Bundle
from loadtest.benchmark import on_core, requests_per_second
from loadtest.benchmark_model import benchmark_din
from loadtest.servers import DINSERVE, running
from loadtest.workloads import WORKLOADS, request_bodies

_REQUESTS, _ROUNDS, _SECONDS, _CONNECTIONS = 100, 3, 3, 8


def _padded(body: bytes, length: int) -> dict[str, Any]:
    request, count = orjson.loads(body), WORKLOADS["standard"].candidates
    shared: dict[str, Any] = {name: np.pad(ids, (0, length - len(ids))) for name, ids in request["history"].items()}
    shared |= {"user_id": [request["user"]["user_id"]], "length": [len(request["history"]["hist_item_id"])]}
    own = {
        name: np.array(each, np.float32 if name == "price" else np.int64)
        for name, each in request["candidates"].items()
    }
    return {name: np.tile(each, (count, 1)) for name, each in shared.items()} | {
        name: each[:, None] for name, each in own.items()
    }


def _binary(tensors: dict[str, Any]) -> bytes:
    inputs = [
        {
            "name": name,
            "shape": each.shape,
            "datatype": "FP32" if name == "price" else "INT64",
            "parameters": {"binary_data_size": each.nbytes},
        }
        for name, each in tensors.items()
    ]
    text = orjson.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    body = text + b"".join(each.tobytes() for each in tensors.values())
    return b"%d %d\n%b" % (len(body), len(text), body)


def main() -> None:
    print("| Padded to | /predict | /explain | Open Inference, binary | TensorFlow Serving |\n|" + " --- |" * 5)
    for length in map(int, sys.argv[1:] or ["100", "200", "1000"]):
        with tempfile.TemporaryDirectory() as name:
            export_model(benchmark_din(max_history=length), bundle := Path(name, "bundle"))
            bodies = request_bodies(Bundle.open(bundle).manifest.features, WORKLOADS["standard"], _REQUESTS, seed=0)
            rows = [_padded(body, length) for body in bodies]
            files = {
                "/predict": (Path(name, "own.jsonl"), b"\n".join(bodies)),
                "/explain": (Path(name, "own.jsonl"), b"\n".join(bodies)),
                "/v2/models/din/infer": (Path(name, "binary"), b"".join(map(_binary, rows))),
                "/v1/models/din:predict": (
                    Path(name, "serving.jsonl"),
                    b"\n".join(orjson.dumps({"inputs": each}, option=orjson.OPT_SERIALIZE_NUMPY) for each in rows),
                ),
            }
            rates: dict[str, list[float]] = {path: [] for path in files}
            with running([*on_core(0), *DINSERVE, "serve", bundle, "--device", "cpu"]) as server:
                for path, (file, content) in [*files.items()] * _ROUNDS:
                    file.write_bytes(content)
                    rates[path].append(requests_per_second(server, file, _SECONDS, _CONNECTIONS, path))
            medians = [statistics.median(each) for each in rates.values()]
            print(f"| {length:,} |", *(f"{each:,.0f} ({each / medians[0]:.0%}) |" for each in medians), flush=True)


if __name__ == "__main__":
    main()
