"""Opening a bundle's ONNX graphs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime


def open_session(
    graph: bytes | Path, preferred: Sequence[tuple[str, dict[str, str]]] = (), optimised: bool = True
) -> Any:
    """On the CPU, but for what the `preferred` providers, with their options, take. It runs on its caller's thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # It would keep a plan for every batch size ever seen.
    options.log_severity_level = 3 if optimised else 4  # An export reports its trials' errors itself.
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    providers = [*preferred, "CPUExecutionProvider"]
    return onnxruntime.InferenceSession(graph, options, providers=providers, enable_fallback=0)
