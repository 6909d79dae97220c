"""The processes of one data-parallel run under torchrun. Each has the whole model, and its own share of the rows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from dinserve.errors import TrainingError, first_line

_LONGEST_WAIT = timedelta(hours=2)  # The others wait while the first one judges the model.


class RowGradients(NamedTuple):
    rows: Tensor
    """Row numbers, as int64."""
    gradients: Tensor
    """[rows, width], in float32."""


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TrainingError(f"another process has stopped, or can't be reached: {first_line(error)}") from None


class Processes(NamedTuple):
    """With more than one, each method waits for all of them to call it."""

    rank: int = 0
    size: int = 1
    card: int = 0
    """The number of this one's card on its machine."""

    @property
    def is_first(self) -> bool:
        """Only that one writes, to files or to the terminal."""
        return self.rank == 0

    def _gathered[T](self, own: T) -> list[T]:
        if self.size == 1:
            return [own]
        everyone: list[Any] = [None] * self.size
        with _together():
            dist.all_gather_object(everyone, own)
        return everyone

    def require_same(self, own: object, problem: str) -> None:
        if any(each != own for each in self._gathered(own)):
            raise TrainingError(problem)

    def as_the_first[T](self, own: T) -> T:
        return self._gathered(own)[0]

    def share[T: np.generic](self, rows: NDArray[T]) -> NDArray[T]:
        own: NDArray[T] = np.array_split(rows, self.size)[self.rank]
        return own

    def joined[T: np.generic](self, share: NDArray[T]) -> NDArray[T]:
        """Undoes `share`."""
        whole: NDArray[T] = np.concatenate(self._gathered(share))
        return whole


@contextmanager
def started_together() -> Iterator[Processes]:
    if not dist.is_available() or not dist.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        yield Processes()
        return
    with _together():
        dist.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        yield Processes(dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"]))
    finally:
        dist.destroy_process_group()


class Exchange:
    """Gives every process the same gradients and batch statistics, with two collectives for each step.

    DDP can't, since tables get their gradients by row and outside autograd.
    """

    def __init__(
        self, processes: Processes, module: nn.Module, parameters: Sequence[Tensor], widths: Mapping[str, int]
    ):
        """`parameters` are the module's dense ones, and `widths` name all that may have gradients by row."""
        self._processes, self._parameters, self._widths = processes, parameters, widths
        norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm1d)]
        self._statistics = [one for each in norms for one in (each.running_mean, each.running_var) if one is not None]
        self._group: Any = dist.new_group(backend="nccl", timeout=_LONGEST_WAIT) if parameters[0].is_cuda else None

    @torch.no_grad()
    def __call__(self, loss: Tensor, by_row: Mapping[str, RowGradients]) -> tuple[Tensor, dict[str, RowGradients]]:
        """Averages the loss, and in place the dense gradients and statistics. Rows are put one after another."""
        with _together():
            loss, lengths = self._average(loss, by_row)
            return loss, self._gather(by_row, lengths)

    def _average(self, loss: Tensor, by_row: Mapping[str, RowGradients]) -> tuple[Tensor, list[list[int]]]:
        """The same sum tells which parameters any process used, and how many rows each has for each table."""
        parameters, (rank, size, _) = self._parameters, self._processes
        lengths = np.zeros((size, len(self._widths)))
        lengths[rank] = [len(by_row[name].rows) if name in by_row else 0 for name in self._widths]
        counts = loss.new_tensor(np.r_[[each.grad is not None for each in parameters], lengths.ravel()])
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        parts = [*gradients, *self._statistics, loss]
        total = torch.cat([each.flatten() for each in (*parts, counts)])
        dist.all_reduce(total, group=self._group)
        *means, counts = torch.split(total, [*(each.numel() for each in parts), len(counts)])
        summed = np.array(counts.tolist(), int)
        total /= size
        for parameter, mean, users in zip(parameters, means, summed, strict=False):
            parameter.grad = mean.view_as(parameter) if users else None
        for statistic, mean in zip(self._statistics, means[len(parameters) : -1], strict=True):
            statistic.copy_(mean)
        return means[-1], summed[len(parameters) :].reshape(size, -1).tolist()

    def _gather(self, by_row: Mapping[str, RowGradients], lengths: list[list[int]]) -> dict[str, RowGradients]:
        """A process sends each table's row numbers and then their gradients, all as 32-bit words."""
        sizes = [
            [count * words for count, width in zip(own, self._widths.values(), strict=True) for words in (1, width)]
            for own in lengths
        ]
        used = (by_row[name] for name in self._widths if name in by_row)
        parts = [part for rows, gradients in used for part in (rows.int(), gradients.flatten().view(torch.int32))]
        sent = self._parameters[0].new_zeros(max(map(sum, sizes)), dtype=torch.int32)
        if parts:
            torch.cat(parts, out=sent[: sum(sizes[self._processes.rank])])
        received = [torch.empty_like(sent) for _ in sizes]
        dist.all_gather(received, sent, group=self._group)
        pieces = [torch.split(each[: sum(own)], own) for each, own in zip(received, sizes, strict=True)]
        joined = [torch.cat(each) for each in zip(*pieces, strict=True)]
        return {
            name: RowGradients(rows.long(), words.view(torch.float32).view(-1, width))
            for (name, width), rows, words in zip(self._widths.items(), joined[::2], joined[1::2], strict=True)
            if len(rows)
        }
