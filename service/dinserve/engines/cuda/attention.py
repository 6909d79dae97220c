"""The two ways to run an attention unit on the GPU. Its workspace is a lane, and `entries` ends in a row of zeros."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dinserve.arrays import Floats, Ints
from dinserve.bundle.job import ENTRY_EXTRAS
from dinserve.bundle.network import Network, Unit
from dinserve.engines.cuda import kernels
from dinserve.engines.cuda.lane import Lane
from dinserve.errors import DeviceError
from dinserve.options import Precision

Indices = NDArray[np.int32]

_CHUNK: int = kernels.CHUNK.value
_PAIRS: int = kernels.PAIRS.value
_MOST_FUSED_WEIGHTS = 150_000
_SHORTEST_BUCKET = 8
_CANDIDATES_PER_GROUP = 16
_ONNX_PAIRS = 2**17  # In one call of the graph, which builds a few [pairs, units] tensors.


def _padded(array: Floats, rows_too: bool = False) -> Floats:
    return np.pad(array, [(0, -len(array) % _CHUNK * rows_too), (0, -array.shape[1] % _CHUNK)])


class FusedAttention:
    def __init__(self, network: Network, unit: Unit, device: torch.device, precision: Precision) -> None:
        folded = unit.folded
        assert folded
        first = [folded.query, folded.entry, folded.layers[0].weight]
        parts: list[Floats] = []
        layers = []
        for index, layer in enumerate(folded.layers):
            weight = np.vstack([_padded(each, rows_too=True) for each in ([layer.weight] if index else first)])
            offsets = []
            for array in (weight, _padded(layer.bias[None]), _padded(layer.shape)):
                offsets.append(sum(map(len, parts)))
                parts.append(array.ravel())
            layers += [len(layer.bias), int(layer.activation), *offsets]
        if (count := sum(map(len, parts))) > _MOST_FUSED_WEIGHTS:  # The kernel is unrolled.
            raise DeviceError(f"its {count:,} weights would take many minutes to compile")
        self._parameters = torch.tensor(np.concatenate(parts), device=device)
        self._query_columns = torch.tensor(unit.query_columns, dtype=torch.int32, device=device)
        strides = {
            "input_stride": network.input_width,
            "entry_stride": network.entry_widths[unit.history] + ENTRY_EXTRAS,
        }
        self._score_constants: dict[str, Any] = strides | {
            "query_width": len(first[0]), "key_width": len(first[1]), "product_width": len(first[2]),
            "plan": tuple(layers), "precision": precision
        }  # fmt: skip
        self._pool_constants: dict[str, Any] = strides | {
            "interest_start": unit.interest.start, "key_width": unit.interest.stop - unit.interest.start,
            "softmax": unit.softmax,
        }  # fmt: skip

    def plan(self, bounds: Ints) -> list[Indices]:
        counts, lengths = np.diff(bounds)
        pairs = counts * lengths
        tiles = -(-pairs // _PAIRS)
        requests = np.column_stack([*bounds[:, :-1], lengths, pairs, tiles.cumsum() - tiles]).astype(np.int32)
        numbers = np.arange(len(counts), dtype=np.int32)
        return [requests, numbers.repeat(tiles), numbers.repeat(counts)]

    def run(self, lane: Lane, inputs: Tensor, entries: Tensor, plan: Sequence[Tensor]) -> None:
        requests, of_tile, of_candidate = plan
        if not len(of_tile):
            return
        scores = lane.empty(len(of_tile) * _PAIRS)
        scoring = inputs, entries, requests, of_tile, self._parameters, self._query_columns, scores
        lane.card.launch(kernels.score_pairs, (len(of_tile),), *scoring, **self._score_constants)
        grid = len(inputs), -(-self._pool_constants["key_width"] // _CHUNK)
        pooling = inputs, entries, requests, of_candidate, scores
        lane.card.launch(kernels.pool_keys, grid, *pooling, **self._pool_constants)


def _bucket(length: int) -> int:
    return max(_SHORTEST_BUCKET, 1 << (length - 1).bit_length())


class OnnxAttention:
    """The graph needs histories of one length, so they are padded to a power of two and grouped by that."""

    def __init__(self, network: Network, unit: Unit, device: torch.device) -> None:
        self._unit = unit
        self._query_columns = torch.tensor(unit.query_columns, device=device)
        longest = network.max_lengths[unit.history]
        self.warm_lengths = sorted({min(_bucket(2**power), longest) for power in range(longest.bit_length() + 1)})
        """They reach every shape that has a first-time cost."""

    def plan(self, bounds: Ints) -> list[Indices]:
        """For each call, its groups' candidates and their entries. A group's last candidate fills it up."""
        by_bucket: dict[int, list[tuple[Ints, Ints]]] = {}
        for (first, first_entry), (end, end_entry) in zip(bounds.T[:-1], bounds.T[1:], strict=True):
            if length := int(end_entry - first_entry):
                starts = np.arange(first, end, _CANDIDATES_PER_GROUP)[:, None]
                candidates = np.minimum(starts + np.arange(_CANDIDATES_PER_GROUP), end - 1)
                entries = np.full((len(starts), _bucket(length)), bounds[1, -1])  # The row of zeros, whose count is 0
                entries[:, :length] = np.arange(first_entry, end_entry)
                by_bucket.setdefault(_bucket(length), []).append((candidates, entries))
        plan = []
        for bucket, groups in by_bucket.items():
            both = [np.concatenate(each, dtype=np.int32) for each in zip(*groups, strict=True)]
            step = max(1, _ONNX_PAIRS // (bucket * _CANDIDATES_PER_GROUP))
            plan += [each[start : start + step] for start in range(0, len(both[0]), step) for each in both]
        return plan

    def run(self, lane: Lane, inputs: Tensor, entries: Tensor, plan: Sequence[Tensor]) -> None:
        queries, interests = inputs[:, self._query_columns], inputs[:, self._unit.interest]
        for candidates, rows in zip(plan[::2], plan[1::2], strict=True):
            feed = {"query": queries[candidates].contiguous(), "entries": entries[rows].contiguous()}
            interests[candidates] = lane.run(self._unit.name, feed, "interest", *candidates.shape, interests.shape[1])
