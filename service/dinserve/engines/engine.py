"""What every engine is. Engines import nothing but numpy and their own runtimes, so they can be tried anywhere."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats, Ints
from dinserve.bundle.job import COUNT, Job
from dinserve.bundle.network import Network
from dinserve.engines.cost import CPU_CLOCK, Cost, EncodingCost, Step, blank_job, least_seconds
from dinserve.onnx_session import open_session
from dinserve.options import AttentionChoice, Precision

TOLERANCES: dict[Precision, float] = {"fp32": 1e-5, "fp16": 1e-2, "bf16": 5e-2}
"""How far a score may be from the exported model's."""


def scores_of(logits: NDArray[Any]) -> Floats:
    """Overflow gives NaN, and not a plausible 0 or 1. Numba can compile this."""
    scores: Floats = (1 / (1 + np.exp(np.minimum(-logits.astype(np.float64), 700.0)))).astype(np.float32)
    scores[np.isinf(logits)] = np.nan
    return scores


class AttentionStage(Protocol):
    """One way to run an attention unit on one device. It fills the unit's interest into the head's input."""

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
        self._entries = open_session(network.entries) if network.entries else None
        self._entry_names = [f"entries{index}" for index in range(len(network.units))]
        self.has_encoders = any(self._encoders) or bool(self._entries)

    def encode(self, job: Job) -> Job:
        """Gives the job the histories that attention reads. This runs on the CPU, whatever the engine."""
        if not self.has_encoders:
            return job
        if self._entries:
            (user,) = job.user
            made = self._entries.run(self._entry_names, {"user": user[None]})
            return job._replace(histories=tuple(entries[entries[:, COUNT] != 0] for (entries,) in made))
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
        return job._replace(histories=tuple(streams))

    @cached_property
    def cost(self) -> Cost:
        """Of `run`."""
        return Cost.measured(self.logits, self.network, CPU_CLOCK if self.device == "cpu" else time.perf_counter)

    @cached_property
    def _encoding_costs(self) -> list[EncodingCost | None]:
        """For each history of a job as it is assembled."""

        def encode(session: Any, width: int, length: int) -> None:
            session.run(None, {"keys": np.zeros((length, width), np.float32)})

        costs, stream = list[EncodingCost | None](), 0
        for loaded in self._encoders:
            longest = self.network.max_lengths[stream]
            costs.append(loaded and EncodingCost.measured(partial(encode, loaded[1], loaded[0].width), longest))
            stream += loaded[0].outputs if loaded else 1
        return costs

    @cached_property
    def _entries_seconds(self) -> float:
        job = blank_job(self.network, 1, self.network.max_lengths)
        return least_seconds(partial(self.encode, job), CPU_CLOCK) if self._entries else 0

    def measure(self) -> None:
        """Times the engine now, which takes some tens of milliseconds, and not when its steps are first needed."""
        _ = self.cost, self._encoding_costs, self._entries_seconds

    def scoring(self) -> Step:
        """For jobs that have been encoded."""
        cost = self.cost
        least = cost.least_slice_seconds if self.network.user_width else 0
        return Step(self._scores_by_job, cost.of, cost.per_call, self.device == "cpu", True, True, least)

    def encoding(self) -> Step:
        return Step(self._encode_all, self._seconds_to_encode, is_divisible=False)

    def _scores_by_job(self, jobs: Sequence[Job]) -> list[Floats]:
        scores, start = self.run(jobs), 0
        return [scores[start : (start := start + len(job.inputs))] for job in jobs]

    def _encode_all(self, jobs: Sequence[Job]) -> list[Job]:
        return list(map(self.encode, jobs))

    def _seconds_to_encode(self, job: Job) -> float:
        costs = zip(self._encoding_costs, job.histories, strict=True)
        return self._entries_seconds + sum(cost.at(len(entries) + 1) for cost, entries in costs if cost)

    @abstractmethod
    def logits(self, jobs: Sequence[Job]) -> Floats: ...

    def with_rows(self, job: Job) -> Job:
        """With real rows in place of any references."""
        return job

    def check_device(self) -> None:  # noqa: B027
        """Sets `fault` if the device is lost. It may block for as long as a batch takes."""

    def run(self, jobs: Sequence[Job], calibrated: bool = True) -> Floats:
        """The scores of all the jobs' candidates in order: [candidates], or [candidates, outputs] for several.

        What isn't finite is NaN.
        """
        logits = self.logits(jobs)
        if logits.ndim == 1:
            return self._output(0, logits, calibrated)
        return np.array([self._output(*each, calibrated) for each in enumerate(logits.T.copy())]).T

    def _output(self, place: int, logits: NDArray[Any], calibrated: bool) -> Floats:
        network = self.network
        if place in network.plain_outputs:
            return np.where(np.isinf(logits), np.nan, logits)
        if calibrated and place in network.calibrations:
            logits = network.calibrations[place](logits)
        return self._scores_of(logits)


def bounds_of(jobs: Sequence[Job], history: int) -> Ints:
    """[2, jobs + 1]: where each job's candidates, and its entries, start when they are joined."""
    candidates, entries = [0], [0]
    for job in jobs:
        candidates.append(candidates[-1] + len(job.inputs))
        entries.append(entries[-1] + len(job.histories[history]))
    return np.array((candidates, entries), np.int64)


def owners_of(jobs: Sequence[Job]) -> NDArray[np.int32]:
    """For each candidate, which of the jobs' joined user rows is its own."""
    if len(jobs) == 1 and len(jobs[0].user) == 1:
        return np.zeros(len(jobs[0].inputs), np.int32)
    owned: list[int] = []
    for job in jobs:
        owned += [len(job.inputs) // len(job.user)] * len(job.user)
    return np.arange(len(owned), dtype=np.int32).repeat(owned)
