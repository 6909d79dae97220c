"""The CPU engine: attention, then the head, over a batch of jobs."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

from dinserve.arrays import Floats
from dinserve.attention import AttentionPath, FusedAttention, OnnxAttention
from dinserve.bundle import Bundle
from dinserve.folded import FoldedUnit
from dinserve.job import Job
from dinserve.kernels.rows import probabilities
from dinserve.onnx_session import cpu_session

AttentionChoice = Literal["fused", "onnx"]

_MULTIPLY_ADDS_PER_SECOND = 100e9  # A recent server core. It sizes batches, and needn't be exact.


class Engine:
    """Thread-safe. The heavy calls release the GIL."""

    def __init__(self, bundle: Bundle, attention: AttentionChoice) -> None:
        features = bundle.manifest.features
        self._units: list[tuple[AttentionPath, int]] = []
        self.paths: dict[str, AttentionChoice] = {}
        """What runs each unit: its graph, where the fused kernel doesn't cover it."""
        for unit in features.attention:
            path: AttentionPath
            if attention == "fused" and f"folded/{unit.name}" in bundle.manifest.files:
                path = FusedAttention(features, unit, FoldedUnit.from_bytes(bundle.read(f"folded/{unit.name}")))
                self.paths[unit.name] = "fused"
            else:
                path = OnnxAttention(features, unit, bundle.read(f"attention/{unit.name}"))
                self.paths[unit.name] = "onnx"
            self._units.append((path, features.histories.index(features.history_of(unit))))
        head = bundle.read("head")
        self._head = cpu_session(head)
        self._head_cost = len(head) / 4 + 10_000

    def seconds_per_candidate(self, job: Job) -> float:
        """An estimate from the job's shape alone."""
        cost = self._head_cost
        for path, history in self._units:
            cost += path.pair_cost * len(job.histories[history])
        return cost / _MULTIPLY_ADDS_PER_SECOND

    def run(self, jobs: Sequence[Job]) -> Floats:
        """The scores of all the jobs' candidates in order, with NaN wherever the arithmetic overflowed."""
        inputs = _joined([job.inputs for job in jobs])
        candidate_bounds = [0, *accumulate([len(job.inputs) for job in jobs])]
        for path, history in self._units:
            entries = [job.histories[history] for job in jobs]
            path(inputs, _joined(entries), np.array([candidate_bounds, [0, *accumulate(map(len, entries))]]))
        return probabilities(self._head.run(["logits"], {"inputs": inputs})[0])


def _joined(arrays: list[Floats]) -> Floats:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
