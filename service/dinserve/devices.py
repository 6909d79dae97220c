"""Choosing the engine. Torch is imported only once a card has been found."""

import ctypes
import logging
from importlib.util import find_spec

import onnxruntime

from dinserve.bundle import Bundle
from dinserve.cpu_engine import CpuEngine
from dinserve.engine import Engine
from dinserve.errors import DeviceError
from dinserve.onnx_session import CUDA
from dinserve.settings import Settings

log = logging.getLogger(__name__)


def _check_cuda(index: int) -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("there is no NVIDIA driver (libcuda.so.1), or this container wasn't given a GPU") from None
    count = ctypes.c_int(0)
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise DeviceError(f"the NVIDIA driver finds no usable card (CUDA error {status})")
    if index >= count.value:
        raise DeviceError(f"there is no cuda:{index} among the {count.value} visible cards")
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise DeviceError(f"{' and '.join(missing)} isn't installed: install dinserve with its [gpu] extra")
    if CUDA not in onnxruntime.get_available_providers():
        raise DeviceError("this ONNX Runtime has no CUDA provider: install onnxruntime-gpu, and not onnxruntime")


def open_engine(bundle: Bundle, settings: Settings) -> Engine:
    if settings.device != "cpu":
        index = int(settings.device.partition(":")[2] or 0)
        try:
            _check_cuda(index)
            from dinserve.gpu.serving import open_card

            return open_card(bundle, settings, index)
        except DeviceError as error:
            if settings.device != "auto":
                raise DeviceError(f"can't use {settings.device}: {error}") from None
            log.info("Using the CPU, because %s", error)
    return CpuEngine(bundle.network(), settings.attention, settings.precision)
