"""The stock export in ONNX Runtime, as both peers run it. Triton's own environment imports this file too."""

import os
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def open_stock_session(graph: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # Planning each new shape costs small requests more than it saves.
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
