"""The CPU engine."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dinserve.arrays import Floats
from dinserve.bundle.job import Job
from dinserve.bundle.network import Network
from dinserve.engines.cpu.attention import NO_WEIGHTS, attention_stages
from dinserve.engines.cpu.head import Head
from dinserve.engines.engine import Engine, bounds_of, owners_of, scores_of
from dinserve.errors import DeviceError
from dinserve.kernels.jit import kernel
from dinserve.kernels.simd import HAS_BF16
from dinserve.onnx_session import open_session
from dinserve.options import AttentionChoice, Precision

WORKING_BYTES = 2**22
"""For the intermediate values of one call of the head, so that they stay in the cache."""
_WORTH_JOINING = 200_000  # Bytes. Copying a larger job costs more than a call of its own.


class CpuEngine(Engine):
    _scores_of = staticmethod(kernel(scores_of))

    def __init__(self, network: Network, attention: AttentionChoice = "fused", precision: Precision = "fp32") -> None:
        if precision == "fp16":
            raise DeviceError("--precision fp16 needs a GPU")
        if precision == "bf16" and not HAS_BF16:
            raise DeviceError("--precision bf16 needs a GPU, or a CPU with AVX-512 BF16")
        super().__init__(network, attention)
        self.precision = self.precision_on_cpu = precision if "fused" in self.paths.values() else "fp32"
        histories = [unit.history for unit in network.units]
        self._stages = list(zip(attention_stages(network, self.paths, precision), histories, strict=True))
        self._head, self._queries = Head(network, attention == "fused"), network.queries and Queries(*network.queries)
        self._piece = max(WORKING_BYTES // network.working_bytes, 1)
        """About how many candidates go through the network at once."""

    def measure(self) -> None:
        super().measure()
        if self.network.user_width:
            self._piece = max(self._piece, int(self.cost.least_slice_seconds / self.cost.per_candidate))

    def logits(self, jobs: Sequence[Job]) -> Floats:
        if len(jobs) == 1 and len(jobs[0].inputs) <= self._piece:
            return self._logits(jobs)
        return _joined([self._logits(each) for each in self._calls(jobs)])

    def _calls(self, jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
        """Small jobs are joined, and large ones cut evenly."""
        size = sum(each.nbytes for job in jobs for each in (job.inputs, job.user, *job.histories))
        joins, call, taken = size <= len(jobs) * _WORTH_JOINING, list[Job](), 0
        for job in jobs:
            count = len(job.inputs)
            step = math.ceil(count / max(round(count / self._piece), 1))
            for start in range(0, count, step):
                part = job if step == count else job.part(slice(start, start + step))
                if call and (not joins or taken + len(part.inputs) > self._piece):
                    yield call
                    call, taken = [], 0
                call.append(part)
                taken += len(part.inputs)
        yield call

    def _logits(self, jobs: Sequence[Job]) -> Floats:
        feed = feed_of(jobs)
        if self._queries:
            self._queries.fill(feed)
        for stage, history in self._stages:
            entries = _joined([job.histories[history] for job in jobs])
            stage.run(NO_WEIGHTS, feed["inputs"], entries, stage.plan(bounds_of(jobs, history)))
        return self._head.logits(feed)


class Queries:
    """The part of a model's own graph that comes before attention."""

    def __init__(self, graph: bytes, columns: slice) -> None:
        self._session, self._columns = open_session(graph), columns

    def fill(self, feed: dict[str, Any]) -> None:
        (feed["inputs"][:, self._columns],) = self._session.run(["queries"], feed)


def feed_of(jobs: Sequence[Job]) -> dict[str, Any]:
    """What the head takes."""
    inputs = _joined([job.inputs for job in jobs])
    if not jobs[0].user.size:
        return {"inputs": inputs}
    return {"inputs": inputs, "user": _joined([job.user for job in jobs]), "owners": owners_of(jobs)}


def _joined(arrays: list[Floats]) -> Floats:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
