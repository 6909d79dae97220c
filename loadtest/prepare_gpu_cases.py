"""Writes the files that the GPU check reads, for a machine that can't make them itself.

python -m loadtest.prepare_gpu_cases [NAME_OR_FOLDER_OF_A_CASE ...]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dinexport import export_model
from dinexport.export.checkpoint import export_checkpoint
from dinexport.export.checks import read_expected
from dinexport.export.graphs import export_graph
from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import probes_to_bytes
from dinserve.scoring.model import Model, without_waiting
from loadtest.benchmarks.model import WIDTH, benchmark_din, stock_scores
from loadtest.gpu.cases import BENCHMARK, FOLDER, Case, reference_folders


def reference_case(folder: Path, scratch: Path) -> Case:
    config = folder / "model.json"
    checkpoint = folder / json.loads(config.read_bytes())["checkpoints"][0]
    bundle = export_checkpoint(checkpoint, config, scratch, unverified=True)
    model, jobs, scores = Model(bundle), [], []
    for _, body, expected in read_expected(folder / "requests.jsonl"):
        assembled, notes = without_waiting(model.prepare(model.parse(body)))
        if not any(reason.startswith("empty:") for reason in notes.degraded):  # There the frameworks saturate.
            jobs += assembled.jobs
            scores.append(expected if assembled.order is None else expected[assembled.order])
    return Case(bundle.network(), probes_to_bytes(jobs, np.concatenate(scores, dtype=np.float32)))


class _FromRows(nn.Module):
    def __init__(self, din: Any) -> None:
        super().__init__()
        self.din = din

    def forward(self, user: Tensor, query: Tensor, price: Tensor, keys: Tensor) -> Tensor:
        return stock_scores(self.din, user, query, price, keys)


def benchmark_case(scratch: Path) -> Case:
    din = benchmark_din()
    export_model(din, scratch)
    shapes = {"user": (3, WIDTH), "query": (3, 2 * WIDTH), "price": (3, 1), "keys": (5, 2 * WIDTH)}
    stock = export_graph(
        _FromRows(din).eval(), {name: torch.zeros(shape) for name, shape in shapes.items()}, ["scores"]
    )
    bundle = Bundle.open(scratch)
    return Case(bundle.network(), bundle.read("probes"), stock)


def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), reference_folders()
    parser.add_argument("cases", nargs="*", default=[BENCHMARK, *known])
    parser.add_argument("--out", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        folder = known.get(name, Path(name))
        with tempfile.TemporaryDirectory() as scratch:
            case = benchmark_case(Path(scratch)) if name == BENCHMARK else reference_case(folder, Path(scratch))
        case.save(arguments.out / f"{'-'.join(folder.parts[-2:])}.npz")


if __name__ == "__main__":
    main()
