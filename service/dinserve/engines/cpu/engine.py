"""The CPU engine."""

from collections.abc import Sequence

import numpy as np

from dinserve.arrays import Floats
from dinserve.bundle.job import Job
from dinserve.bundle.network import Network
from dinserve.engines.cpu.attention import NO_WEIGHTS, attention_stages
from dinserve.engines.engine import Engine, bounds_of, scores_of
from dinserve.errors import DeviceError
from dinserve.kernels.jit import kernel
from dinserve.kernels.simd import HAS_BF16
from dinserve.onnx_session import open_session
from dinserve.options import AttentionChoice, Precision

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
        self._head = open_session(network.head)

    def logits(self, jobs: Sequence[Job]) -> Floats:
        if (
            len(jobs) > 1
            and sum(each.nbytes for job in jobs for each in (job.inputs, *job.histories)) > len(jobs) * _WORTH_JOINING
        ):
            return np.concatenate([self.logits([job]) for job in jobs])
        inputs = _joined([job.inputs for job in jobs])
        for stage, history in self._stages:
            entries = _joined([job.histories[history] for job in jobs])
            stage.run(NO_WEIGHTS, inputs, entries, stage.plan(bounds_of(jobs, history)))
        logits: Floats = self._head.run(["logits"], {"inputs": inputs})[0]
        return logits


def _joined(arrays: list[Floats]) -> Floats:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
