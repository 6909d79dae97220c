"""Opening a bundle's ONNX graphs."""

from typing import Any

import onnxruntime


def cpu_session(graph: bytes) -> Any:
    """A session that runs on its caller's thread: the batcher decides how cores are used."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # It would keep a plan for every batch size ever seen.
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
