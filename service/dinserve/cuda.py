"""Every call that needs an NVIDIA card or its driver, and no decision about the answers.

All other code runs without a card once this module is stood in for, which is how `make gpu-check` rehearses it.
Libraries are imported where they are used, since a server looks for a card before it may import torch.
"""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dinserve.errors import DeviceError

if TYPE_CHECKING:
    from torch import Tensor

_PROVIDER = "CUDAExecutionProvider"


def has_device_file() -> bool:
    """A hint that costs nothing, for a process that mustn't start the driver."""
    return Path("/dev/nvidiactl").exists()


def count_cards() -> int:
    """By the driver alone. Raises DeviceError if there is none that works."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("there is no NVIDIA driver (libcuda.so.1), or this container wasn't given a GPU") from None
    count = ctypes.c_int(0)
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise DeviceError(f"the NVIDIA driver finds no usable card (CUDA error {status})")
    return count.value


def torch_has_a_card() -> bool:
    import torch

    return torch.cuda.is_available()


def onnx_runtime_has_cuda() -> bool:
    import onnxruntime

    return _PROVIDER in onnxruntime.get_available_providers()


def open_provider_session(graph: bytes, options: Mapping[str, str]) -> Any:
    """An ONNX Runtime session on the CUDA provider, with these options of the provider's."""
    import onnxruntime

    from dinserve.onnx_session import open_session

    onnxruntime.preload_dlls()
    session = open_session(graph, [(_PROVIDER, dict(options))])
    if _PROVIDER not in session.get_providers():  # Even without fallback, it only logs this and uses the CPU.
        raise DeviceError("ONNX Runtime can't load its CUDA provider, which needs the CUDA 13 and cuDNN 9 libraries")
    return session


class Card:
    def __init__(self, index: int) -> None:
        import torch

        self._torch, self.index, self.device = torch, index, torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        self.capability: tuple[int, int] = torch.cuda.get_device_capability(index)

    def free_bytes(self) -> int:
        """What no process has taken."""
        return self._torch.cuda.mem_get_info(self.device)[0]

    def held_bytes(self) -> int:
        """What torch has taken in this process. That includes freed tensors, until `release_cache`."""
        return self._torch.cuda.memory_reserved(self.device)

    def release_cache(self) -> None:
        with self._torch.cuda.device(self.device):  # Or it would start a context on the first card.
            self._torch.cuda.empty_cache()

    def empty(self, *shape: int) -> "Tensor":
        return self._torch.empty(shape, dtype=self._torch.float32, device=self.device)

    def pinned(self, size: int) -> "Tensor":
        """Host memory that the card can copy from while the host goes on."""
        return self._torch.empty(size, dtype=self._torch.float32, pin_memory=True)

    def synchronize(self) -> None:
        self._torch.cuda.synchronize(self.device)

    def new_stream(self) -> Any:
        """It has a `cuda_stream` handle, and can `synchronize()`."""
        return self._torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        with self._torch.cuda.device(self.device), self._torch.cuda.stream(stream):
            yield

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Inside `using`. The first launch compiles the Triton kernel, and raises if it doesn't fit this card."""
        kernel[grid](*arguments, **constants)
