"""The two ways to run an attention unit on the CPU."""

from collections.abc import Mapping, Sequence

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle.network import Network, Unit
from dinserve.engines.engine import AttentionStage
from dinserve.kernels.attention import attend
from dinserve.kernels.packing import pack
from dinserve.kernels.simd import Bf16
from dinserve.onnx_session import open_session
from dinserve.options import AttentionChoice, Precision

NO_WEIGHTS = np.empty(0, np.float32)
_ONNX_PAIRS = 2048  # The graph builds a few [pairs, units] tensors. This many keeps them in the cache.


class _OnTheCpu:
    """Its workspace is an array that receives the attention weights, or NO_WEIGHTS."""

    def plan(self, bounds: Ints) -> list[Ints]:
        return [bounds]


class FusedAttention(_OnTheCpu):
    def __init__(self, unit: Unit, precision: Precision = "fp32") -> None:
        folded, interest, query = unit.folded, unit.interest, np.array(unit.query_columns, np.int64)
        assert folded
        bf16: Bf16 = True if precision == "bf16" else None
        self._unit = (*pack(folded, bool(bf16)), unit.softmax, query, (interest.start, interest.stop), bf16)

    def run(self, weights: Floats, inputs: Floats, entries: Floats, plan: Sequence[Ints], /) -> None:
        attend(*self._unit, inputs, entries, plan[0], weights)


class OnnxAttention(_OnTheCpu):
    def __init__(self, unit: Unit) -> None:
        self._session, self._query, self._interest = open_session(unit.graph), unit.query_columns, unit.interest

    def run(self, weights: Floats, inputs: Floats, entries: Floats, plan: Sequence[Ints], /) -> None:
        reported, (bounds,) = 0, plan
        for (first, first_entry), (end, end_entry) in zip(bounds.T[:-1], bounds.T[1:], strict=True):
            if first_entry == end_entry:
                continue
            step = max(1, _ONNX_PAIRS // (end_entry - first_entry))
            for start in range(first, end, step):
                part = inputs[start : min(start + step, end)]
                feed = {"query": part[None, :, self._query], "entries": entries[None, first_entry:end_entry]}
                part[:, self._interest], (own,) = self._session.run(["interest", "weights"], feed)
                if len(weights):
                    weights[reported : (reported := reported + own.size)] = own.ravel()


def attention_stages(
    network: Network, chosen: Mapping[str, AttentionChoice], precision: Precision = "fp32"
) -> list[AttentionStage]:
    return [
        FusedAttention(unit, precision) if chosen[unit.name] == "fused" else OnnxAttention(unit)
        for unit in network.units
    ]
