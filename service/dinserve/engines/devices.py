"""Choosing the engine. Torch is imported only once a card has been found."""

import logging
from importlib.util import find_spec

from dinserve import cuda
from dinserve.bundle.reader import Bundle
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.engines.engine import Engine
from dinserve.errors import DeviceError, GpuFailure, first_line
from dinserve.settings import Settings

log = logging.getLogger(__name__)


def _gpu_engine(bundle: Bundle, settings: Settings) -> Engine:
    index = int(settings.device.partition(":")[2] or 0)
    if index >= (count := cuda.count_cards()):
        raise DeviceError(f"there is no cuda:{index} among the {count} visible cards")
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise DeviceError(f"{' and '.join(missing)} isn't installed: install dinserve with its [gpu] extra")
    if not cuda.onnx_runtime_has_cuda():
        raise DeviceError("this ONNX Runtime has no CUDA provider: install onnxruntime-gpu, and not onnxruntime")
    try:  # Torch raises either error if one of CUDA's libraries is absent or doesn't match.
        from dinserve.engines.cuda.serving import open_card
    except (ImportError, OSError) as error:
        raise GpuFailure(f"the GPU libraries don't load: {first_line(error)}") from None
    return open_card(bundle, settings, index)


def open_engine(bundle: Bundle, settings: Settings) -> Engine:
    gpu_failure = None
    if settings.device != "cpu":
        try:
            return _gpu_engine(bundle, settings)
        except DeviceError as error:
            if settings.device != "auto":
                raise DeviceError(f"can't use {settings.device}: {error}") from None
            gpu_failure = str(error) if isinstance(error, GpuFailure) else None
            log.log(logging.ERROR if gpu_failure else logging.INFO, "Using the CPU, because %s", str(error))
    # A lower precision was meant for the card, and the CPU may not have it.
    engine = CpuEngine(bundle.network(), settings.attention, "fp32" if gpu_failure else settings.precision)
    engine.gpu_failure = gpu_failure
    return engine
