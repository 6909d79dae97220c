"""Opening a bundle's ONNX graphs."""

from collections.abc import Mapping
from typing import Any

import onnxruntime

from dinserve.errors import DeviceError

CUDA = "CUDAExecutionProvider"


def open_session(graph: bytes, cuda: Mapping[str, str] | None = None) -> Any:
    """On the CPU, or on CUDA with these provider options. It runs on its caller's thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # It would keep a plan for every batch size ever seen.
    options.log_severity_level = 3
    providers = [*([(CUDA, dict(cuda))] if cuda else []), "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(graph, options, providers=providers, enable_fallback=0)
    if cuda and CUDA not in session.get_providers():  # Even without fallback, it only logs this and uses the CPU.
        raise DeviceError("ONNX Runtime can't load its CUDA provider, which needs the CUDA 13 and cuDNN 9 libraries")
    return session
