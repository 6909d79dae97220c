"""What every engine is. Engines import nothing but numpy and their own runtimes, so they can be tried anywhere."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.job import Job
from dinserve.network import Network

AttentionChoice = Literal["fused", "onnx"]
Precision = Literal["fp32", "fp16", "bf16"]

TOLERANCES: dict[Precision, float] = {"fp32": 1e-5, "fp16": 1e-2, "bf16": 5e-2}
"""How far a score may be from the torch model's."""


class Engine(ABC):
    """Attention, then the head, over a batch of jobs. Thread-safe, and the heavy calls release the GIL."""

    precision: Precision = "fp32"
    threads: int | None = None
    """How many calls it takes at once, unless that is one for each core."""
    inline_seconds = 0.0
    """A call this short should run on the event loop, since a thread would cost more than it saves."""
    holds_rows_of: frozenset[str] = frozenset()
    """Features whose table the engine has. For these, a job may hold references in place of rows."""
    fault: str | None = None
    """Why it will never work again."""

    def __init__(self, network: Network, attention: AttentionChoice) -> None:
        self.paths: dict[str, AttentionChoice] = {
            unit.name: attention if unit.folded else "onnx" for unit in network.units
        }

    @abstractmethod
    def seconds_per_candidate(self, job: Job) -> float:
        """An estimate from the job's shape alone. It sizes batches, and needn't be exact."""

    @abstractmethod
    def logits(self, jobs: Sequence[Job]) -> Floats: ...

    def check_device(self) -> None:  # noqa: B027
        """Sets `fault` if the device is lost. It may block for as long as a batch takes."""

    def run(self, jobs: Sequence[Job]) -> Floats:
        """The scores of all the jobs' candidates in order. Overflow gives NaN, and not a plausible 0 or 1."""
        logits = self.logits(jobs)
        scores: Floats = (1 / (1 + np.exp(np.minimum(-logits, 700), dtype=np.float64))).astype(np.float32)
        scores[np.isinf(logits)] = np.nan
        return scores


def bounds_of(jobs: Sequence[Job], history: int) -> Ints:
    """[2, jobs + 1]: where each job's candidates, and its entries, start when they are joined."""
    counts = [len(job.inputs) for job in jobs], [len(job.histories[history]) for job in jobs]
    return np.array([[0, *accumulate(each)] for each in counts])
