"""A stream with its own buffers and sessions. With two, one batch is copied while another runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dinserve import cuda
from dinserve.arrays import Floats

_ALIGNMENT = 64  # Elements. Triton would compile a kernel again for a pointer that isn't on a 16-byte boundary.
_FIRST_SIZE = 2**21
_TYPES = {np.dtype(np.float32): torch.float32, np.dtype(np.int32): torch.int32}


def cuda_options(index: int, stream: int, memory_limit: int) -> dict[str, str]:
    """By default the provider rounds to TF32, has a stream of its own, and takes all the memory it likes."""
    options = {"device_id": index, "use_tf32": 0, "gpu_mem_limit": memory_limit}
    options |= {"has_user_compute_stream": 1, "user_compute_stream": stream}
    return {name: str(value) for name, value in options.items()}


class Lane:
    """One thread uses it at a time, inside `active`."""

    def __init__(self, card: cuda.Card, memory_limit: int) -> None:
        self.card, self._memory_limit = card, memory_limit
        self._stream = card.new_stream()
        self._sessions: dict[str, Any] = {}
        with self.active():
            self._allocate(min(_FIRST_SIZE, memory_limit // 4))

    def add_graph(self, name: str, graph: bytes) -> None:
        options = cuda_options(self.card.index, self._stream.cuda_stream, self._memory_limit)
        self._sessions[name] = cuda.open_provider_session(graph, options)

    @contextmanager
    def active(self) -> Iterator[None]:
        """On leaving, even by an error, all that was queued has finished with the buffers."""
        with self.card.using(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()

    def empty(self, *shape: int) -> Tensor:
        if 4 * np.prod(shape) > self._memory_limit:
            raise MemoryError(f"a buffer of shape {shape} is over the limit of {self._memory_limit} bytes")
        return self.card.empty(*shape)

    def _allocate(self, size: int) -> None:
        self._on_card, self._host = self.empty(size), self.card.pinned(size)

    def upload(self, groups: Sequence[Sequence[NDArray[Any]]]) -> list[Tensor]:
        """Joins each group's float32 or int32 arrays, and sends them all in one copy. Valid until the next."""
        sizes = [sum(array.size for array in group) for group in groups]
        *starts, end = accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        if end > len(self._on_card):
            self._allocate(max(end, min(2 * end, self._memory_limit // 4)))
        host, tensors = self._host.numpy(), []
        for group, start, size in zip(groups, starts, sizes, strict=True):
            kind, shape = group[0].dtype, (sum(map(len, group)), *group[0].shape[1:])
            np.concatenate(group, out=host[start : start + size].view(kind).reshape(shape))
            tensors.append(self._on_card[start : start + size].view(_TYPES[kind]).view(shape))
        self._on_card[:end].copy_(self._host[:end], non_blocking=True)
        return tensors

    def download(self, values: Tensor) -> Floats:
        size = values.numel()  # The stream has finished the upload from `_host` before it starts this copy.
        host = (self._host[:size] if size <= len(self._host) else self.card.pinned(size)).view(values.shape)
        host.copy_(values, non_blocking=True)
        self._stream.synchronize()
        return host.numpy().copy()

    def row_shape(self, graph: str, output: str) -> list[int]:
        """All of an output's axes but the first."""
        return next(list(each.shape[1:]) for each in self._sessions[graph].get_outputs() if each.name == output)

    def run(self, graph: str, inputs: Mapping[str, Tensor], output: str, *shape: int) -> Tensor:
        """`inputs` are contiguous. Nothing leaves the device."""
        session, result = self._sessions[graph], self.empty(*shape)
        binding, where = session.io_binding(), (self.card.device.type, self.card.device.index or 0)
        for name, tensor in inputs.items():
            kind = np.int32 if tensor.dtype == torch.int32 else np.float32
            binding.bind_input(name, *where, kind, tuple(tensor.shape), tensor.data_ptr())
        binding.bind_output(output, *where, np.float32, shape, result.data_ptr())
        session.run_with_iobinding(binding)
        return result
