"""How long work takes on this machine and device, found by timing blank jobs.

Estimates size batches and predict waits, so they needn't be exact.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from dinserve.bundle.job import COUNT, ENTRY_EXTRAS, Job
from dinserve.bundle.network import Network

Clock = Callable[[], float]
CPU_CLOCK: Clock = time.thread_time
"""It leaves out the waits of a worker that loads one version while it serves another."""

_ENOUGH_SECONDS = 0.001  # To stand clear of the noise
_WORK_PER_REPEAT = 4
_MOST_JOBS, _MOST_CANDIDATES, _MOST_ENTRIES = 256, 4096, 128


class Step(NamedTuple):
    """One kind of work on jobs, as the batcher needs it described."""

    run: Callable[[Sequence[Job]], Sequence[Any]]
    """Gives a result for each job. Requests whose `run` is equal may share a call. Thread-safe."""
    seconds_of: Callable[[Job], float]
    seconds_per_call: float = 0
    on_the_cpu: bool = True
    gives_scores: bool = False
    """Only such calls count in the metrics of batches."""
    is_divisible: bool = True
    """It may be given a job's candidates a few at a time."""
    least_slice_seconds: float = 0
    """In a smaller part of a job, too much of the time would go to repeating the user's side."""


class Cost(NamedTuple):
    """The seconds of a call that has some work for each candidate, and some for each pair of candidate and entry."""

    per_call: float
    per_job: float
    """Or for each of its user rows."""
    per_candidate: float
    per_pair: tuple[float, ...]
    """For each history of an encoded job."""

    def of(self, job: Job) -> float:
        """What the job adds to a call."""
        seconds = self.per_candidate
        for per_pair, entries in zip(self.per_pair, job.histories, strict=True):
            seconds += per_pair * len(entries)
        return self.per_job * len(job.user) + seconds * len(job.inputs)

    @property
    def least_slice_seconds(self) -> float:
        """For a model with a user side, which every part of a job computes again."""
        return _WORK_PER_REPEAT * (self.per_call + self.per_job)

    @classmethod
    def measured(cls, run: Callable[[Sequence[Job]], object], network: Network, clock: Clock) -> Self:
        def seconds(lengths: Sequence[int], candidates: int, jobs: int = 1) -> float:
            return least_seconds(partial(run, [blank_job(network, candidates, lengths)] * jobs), clock)

        def slope(seconds_at: Callable[[int], float], most: int) -> float:
            size, taken = _grown(lambda size: seconds_at(size) - per_call, most)
            return taken / size

        shortest = [1] * len(network.max_lengths)
        per_call = seconds(shortest, 1)
        per_candidate, per_pair = slope(partial(seconds, shortest), _MOST_CANDIDATES), []
        for index, longest in enumerate(network.max_lengths):
            lengths = [*shortest[:index], length := min(longest, _MOST_ENTRIES), *shortest[index + 1 :]]
            per_pair.append(max(slope(partial(seconds, lengths), _MOST_CANDIDATES) - per_candidate, 0) / length)
        return cls(per_call, slope(partial(seconds, shortest, 1), _MOST_JOBS), per_candidate, tuple(per_pair))


class EncodingCost(NamedTuple):
    """An encoder's seconds at one length. Past it, a transformer's grow with the square."""

    length: int
    seconds: float

    def at(self, length: int) -> float:
        ratio = length / self.length
        return self.seconds * ratio * max(ratio, 1)

    @classmethod
    def measured(cls, encode: Callable[[int], object], longest: int) -> Self:
        return cls(*_grown(lambda length: least_seconds(partial(encode, length), CPU_CLOCK), longest))


def blank_job(network: Network, candidates: int, lengths: Sequence[int]) -> Job:
    """Of zeros, but for the lengths in its user's row, and already encoded."""
    shapes = zip(lengths, network.entry_widths, strict=True)
    histories = tuple(np.zeros((length, width + ENTRY_EXTRAS), np.float32) for length, width in shapes)
    for entries in histories:
        entries[:, COUNT] = 1
    inputs, user = (
        np.zeros((candidates, network.input_width), np.float32),
        np.zeros((1, network.user_width), np.float32),
    )
    user[:, list(network.longest)] = list(network.longest.values())
    return Job(inputs, histories, user)


def least_seconds(call: Callable[[], object], clock: Clock) -> float:
    """Of three tries, since the first at any size may have buffers to grow."""
    times = []
    for _ in range(3):
        started = clock()
        call()
        times.append(clock() - started)
    return min(times)


def _grown(seconds_at: Callable[[int], float], most: int) -> tuple[int, float]:
    """The first size that takes long enough to be timed well, or else `most`, and its seconds, which are over zero."""
    size = min(4, most)
    while (seconds := seconds_at(size)) < _ENOUGH_SECONDS and size < most:
        size = min(4 * size, most)
    return size, max(seconds, 1e-6)
