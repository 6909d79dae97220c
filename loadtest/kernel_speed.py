"""The attention kernel alone on one core, beside that core's SGEMM and the stock ONNX attention.

python -m loadtest.kernel_speed
"""

import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dinexport import export_model
from dinexport.export.graphs import export_graph
from dinserve.bundle.job import ENTRY_EXTRAS
from dinserve.bundle.reader import Bundle
from dinserve.engines.cpu.attention import NO_WEIGHTS, FusedAttention
from loadtest.benchmarks.model import WIDTH, benchmark_din, stock_interest
from loadtest.benchmarks.reporting import figure, heading, ratio, row
from loadtest.peers.stock_session import open_stock_session
from loadtest.traffic.workloads import WORKLOADS
from tests.servers import on_core

_TARGETS = {"This CPU": {}, "AVX2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}}
_ROUNDS, _SGEMM_SIZE = 15, 1024


class _StockAttention(nn.Module):
    def __init__(self, din: Any) -> None:
        super().__init__()
        self.din = din

    def forward(self, query: Tensor, keys: Tensor) -> Tensor:
        return stock_interest(self.din, query, keys)


def _seconds(call: Callable[[], object]) -> float:
    return float(np.median(timeit.repeat(call, number=1, repeat=5)))


def _measure(folder: Path, title: str) -> None:
    network, random = Bundle.open(folder / "bundle").network(), np.random.default_rng(0)
    (unit,), stock = network.units, open_stock_session(str(folder / "stock.onnx"))
    assert unit.folded
    operations_per_pair = 2 * sum(layer.weight.size for layer in unit.folded.layers)
    left, right, product = random.random((3, _SGEMM_SIZE, _SGEMM_SIZE), np.float32)
    for count, length in WORKLOADS.values():
        inputs = random.normal(0, 0.3, (count, network.input_width)).astype(np.float32)
        keys = random.normal(0, 0.3, (length, 2 * WIDTH)).astype(np.float32)
        entries = np.hstack([keys, np.ones((length, ENTRY_EXTRAS), np.float32)])
        calls = (
            partial(FusedAttention(unit).run, NO_WEIGHTS, inputs, entries, [np.array([[0, count], [0, length]])]),
            partial(stock.run, None, {"query": inputs[:, unit.query_columns].copy(), "keys": keys}),
            partial(np.matmul, left, right, product),
        )
        calls[0]()
        np.testing.assert_allclose(inputs[:, unit.interest], calls[1]()[0], atol=1e-4)
        own, theirs, sgemm = np.array([list(map(_seconds, calls)) for _ in range(_ROUNDS)]).T
        rates, sgemm_rates = count * length * operations_per_pair / own / 1e9, 2 * _SGEMM_SIZE**3 / sgemm / 1e9
        speeds = figure(np.median(rates)), figure(np.median(sgemm_rates)), f"{ratio(rates, sgemm_rates):.0%}"
        row(title, f"{count:,} x {length}", figure(1000 * np.median(own)), *speeds, f"{ratio(theirs, own):.1f}x")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        export_model(din := benchmark_din(1000), Path(name, "bundle"))
        examples = {"query": torch.zeros(3, 2 * WIDTH), "keys": torch.zeros(5, 2 * WIDTH)}
        Path(name, "stock.onnx").write_bytes(export_graph(_StockAttention(din).eval(), examples, ["interest"]))
        heading("The kernel", "Compiled for", "Shape", "ms", "GFLOP/s", "SGEMM's", "Share", "To stock attention")
        # Some machines tell OpenBLAS that they are older than they are.
        plain = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        for title, target in _TARGETS.items():
            command = [*on_core(0), sys.executable, "-m", "loadtest.kernel_speed", name, title]
            subprocess.run(command, env=plain | target, check=True)


if __name__ == "__main__":
    _measure(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
