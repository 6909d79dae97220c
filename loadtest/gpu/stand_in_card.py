"""A card for a machine that has none: it gives the driver's answers in place of `dinserve.cuda`.

Its memory is the host's, kernels run in Triton's interpreter, and graphs on ONNX Runtime's CPU provider. So it shows
what our code does with a card, and nothing of a card's arithmetic, concurrency or speed.
"""

import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

from dinserve import cuda

if TYPE_CHECKING:
    from torch import Tensor

_VARIABLE = "STAND_IN_CARD"
_ONE_AT_A_TIME = threading.RLock()  # The interpreter keeps its state in globals.


@dataclass
class Hardware:
    """What one process sees of the card."""

    capability: tuple[int, int] = (9, 0)
    memory: int = 2**34
    too_large: tuple[str, ...] = ()
    """The kernels that don't fit it."""
    miscalculates: bool = False
    in_use: int = 0
    cached: int = 0
    """Freed, and kept by torch."""

    def free(self, size: int) -> None:
        self.in_use, self.cached = self.in_use - size, self.cached + size


@contextmanager
def _prepared_once() -> Iterator[None]:
    """For one launch. The interpreter would prepare the language at each call of a function, which is half its time."""
    from triton.runtime import interpreter

    prepare, modules = interpreter._patch_lang, dict[str, Any]()

    def prepare_once(function: Any) -> Any:
        if function.__module__ not in modules:
            modules[function.__module__] = prepare(function)
        return modules[function.__module__]

    with mock.patch.object(interpreter, "_patch_lang", prepare_once):
        yield


class StandInCard(cuda.Card):
    hardware = Hardware()

    def __init__(self, index: int = 0) -> None:
        import torch

        self._torch, self.index, self.device = torch, index, torch.device("cpu")
        major, minor = self.capability = self.hardware.capability[0], self.hardware.capability[1]
        self.name = f"a stand-in for sm_{major}{minor}"

    def free_bytes(self) -> int:
        return self.hardware.memory - self.held_bytes()

    def held_bytes(self) -> int:
        return self.hardware.in_use + self.hardware.cached

    def release_cache(self) -> None:
        self.hardware.cached = 0

    def empty(self, *shape: int) -> "Tensor":
        tensor: Tensor = self._torch.full(shape, float("nan"))  # So that reading what was never written shows.
        self.hardware.in_use += tensor.nbytes
        self.hardware.cached = max(0, self.hardware.cached - tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), self.hardware.free, tensor.nbytes)
        if self.hardware.in_use > self.hardware.memory:
            raise self._torch.OutOfMemoryError("CUDA out of memory")
        return tensor

    def pinned(self, size: int) -> "Tensor":
        return super().empty(size)

    def synchronize(self) -> None:
        pass

    def new_stream(self) -> Any:
        return SimpleNamespace(cuda_stream=0, synchronize=self.synchronize)

    @contextmanager
    def using(self, stream: Any) -> Iterator[None]:
        yield

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        from triton.runtime.errors import OutOfResources

        if kernel.__name__ in self.hardware.too_large:
            raise OutOfResources(1024, 512, "tensor memory")
        with _ONE_AT_A_TIME, _prepared_once():
            super().launch(kernel, grid, *arguments, **constants)
        if self.hardware.miscalculates and kernel.__name__ == "score_pairs":
            arguments[-1].mul_(1.01)


def _open_on_the_cpu(graph: bytes, options: Mapping[str, str]) -> Any:
    from dinserve.onnx_session import open_session

    return open_session(graph)


def install(hardware: Hardware | None = None, replace: Callable[[Any, str, Any], None] = setattr) -> None:
    """By default, the hardware that `environment` described."""
    hardware = hardware or Hardware(**json.loads(os.environ[_VARIABLE]))
    answers = {
        "has_device_file": lambda: True,
        "count_cards": lambda: 1,
        "torch_has_a_card": lambda: True,
        "onnx_runtime_has_cuda": lambda: True,
        "open_provider_session": _open_on_the_cpu,
        "Card": type("Card", (StandInCard,), {"hardware": hardware}),
    }
    for name, answer in answers.items():
        replace(cuda, name, answer)


def is_installed() -> bool:
    return _VARIABLE in os.environ


def environment(**hardware: Any) -> dict[str, str]:
    """In which every Python process has the card. The keywords are those of `Hardware`."""
    here = Path(__file__).parent
    paths = [here / "rehearsal", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TRITON_INTERPRET": "1", _VARIABLE: json.dumps(hardware)}
    return os.environ | added
