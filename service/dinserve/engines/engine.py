"""What every engine is. Engines import nothing but numpy and their own runtimes, so they can be tried anywhere."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats, Ints
from dinserve.bundle.job import Job
from dinserve.bundle.network import Network
from dinserve.onnx_session import open_session
from dinserve.options import AttentionChoice, Precision

TOLERANCES: dict[Precision, float] = {"fp32": 1e-5, "fp16": 1e-2, "bf16": 5e-2}
"""How far a score may be from the torch model's."""


def scores_of(logits: NDArray[Any]) -> Floats:
    """Overflow gives NaN, and not a plausible 0 or 1. Numba can compile this."""
    scores: Floats = (1 / (1 + np.exp(np.minimum(-logits.astype(np.float64), 700.0)))).astype(np.float32)
    scores[np.isinf(logits)] = np.nan
    return scores


class AttentionStage(Protocol):
    """One way to run an attention unit on one device. It fills the unit's interest into the head's input."""

    pair_cost: float
    """Roughly how many multiply-adds the device could do in the time that one pair takes."""

    def plan(self, bounds: Ints) -> list[NDArray[Any]]:
        """On the host, what `run` needs to know of a batch. `bounds` is as `bounds_of` gives it."""

    def run(self, workspace: Any, inputs: Any, entries: Any, plan: Sequence[Any], /) -> None:
        """The arrays are on the device, and `workspace` is what the engine lends to one call. Thread-safe."""


class Engine(ABC):
    """Attention, then the head, over a batch of jobs. Thread-safe, and the heavy calls release the GIL."""

    device = "cpu"
    gpu_failure: str | None = None
    """Why a card that was tried for this model gave way to this engine."""
    precision: Precision = "fp32"
    precision_on_cpu: Precision = "fp32"
    """In which a stage on the CPU gives the weights that this engine uses, or comes nearest."""
    threads: int | None = None
    """How many calls it takes at once, unless that is one for each core."""
    inline_seconds = 0.0
    """A call this short should run on the event loop, since a thread would cost more than it saves."""
    spread_seconds = math.inf
    """A lone job that is longer should be divided among the threads."""
    holds_rows_of: frozenset[str] = frozenset()
    """Features whose table the engine has. For these, a job may hold references in place of rows."""
    fault: str | None = None
    """Why it will never work again."""
    _scores_of = staticmethod(scores_of)

    def __init__(self, network: Network, attention: AttentionChoice) -> None:
        self.network = network
        self.paths: dict[str, AttentionChoice] = {
            unit.name: attention if unit.folded else "onnx" for unit in network.units
        }
        self._stages: list[tuple[AttentionStage, int]] = []
        """Each with its history."""
        self._encoders = [each and (each, open_session(each.graph)) for each in network.encoders]
        self.has_encoders = any(self._encoders)

    def encode(self, job: Job) -> Job:
        """Replaces each history that has an encoder by its outputs. This runs on the CPU, whatever the engine."""
        if not self.has_encoders:
            return job
        streams: list[Floats] = []
        for entries, loaded in zip(job.histories, self._encoders, strict=True):
            if not loaded:
                streams.append(entries)
                continue
            encoder, session = loaded
            outputs = np.repeat(entries[None], encoder.outputs, axis=0)
            if len(entries):
                (outputs[..., : encoder.width],) = session.run(None, {"keys": entries[:, : encoder.width].copy()})
            streams.extend(outputs)
        return Job(job.inputs, tuple(streams))

    @abstractmethod
    def seconds_per_candidate(self, job: Job) -> float:
        """An estimate from the job's shape alone. It sizes batches, and needn't be exact."""

    @abstractmethod
    def logits(self, jobs: Sequence[Job]) -> Floats: ...

    def with_rows(self, job: Job) -> Job:
        """With real rows in place of any references."""
        return job

    def check_device(self) -> None:  # noqa: B027
        """Sets `fault` if the device is lost. It may block for as long as a batch takes."""

    def run(self, jobs: Sequence[Job], calibrated: bool = True) -> Floats:
        """The scores of all the jobs' candidates in order."""
        logits: NDArray[Any] = self.logits(jobs)
        if calibrated and self.network.calibration:
            logits = self.network.calibration(logits)
        return self._scores_of(logits)


def bounds_of(jobs: Sequence[Job], history: int) -> Ints:
    """[2, jobs + 1]: where each job's candidates, and its entries, start when they are joined."""
    candidates, entries = [0], [0]
    for job in jobs:
        candidates.append(candidates[-1] + len(job.inputs))
        entries.append(entries[-1] + len(job.histories[history]))
    return np.array((candidates, entries), np.int64)
