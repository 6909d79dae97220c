"""Computing in real float32, whatever shortcuts the process has allowed, so that scores can be compared at 1e-5."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def _put_back(switches: list[Any], precisions: list[str]) -> None:
    for switch, precision in zip(switches, precisions, strict=True):
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision


@contextmanager
def exact_float32() -> Iterator[None]:
    """No TF32, bfloat16 or autocast, in torch or in a TensorFlow that is loaded. All is as before afterwards.

    New tensors are made on the CPU, whatever default device the process has set.
    Torch has older and newer switches for this, and `torch.export` raises unless the two agree.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    # One that is "none" reads as those before it that it belongs to.
    newer = [backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with ExitStack() as restoring:
        restoring.callback(_put_back, newer, [switch.fp32_precision for switch in newer])
        # Reading an older switch raises if a newer one contradicts it, and then only the newer ones are put back.
        with suppress(RuntimeError):
            restoring.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            restoring.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        for switch in newer:
            switch.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            restoring.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":  # Only then, since this slows every operation.
            restoring.enter_context(torch.device("cpu"))
        if tensorflow := sys.modules.get("tensorflow"):
            settings = tensorflow.config.experimental
            restoring.callback(settings.enable_tensor_float_32_execution, settings.tensor_float_32_execution_enabled())
            settings.enable_tensor_float_32_execution(False)
        yield
