"""What `--precision bf16` gains on a CPU, and what it does to scores of real test rows.

python -m loadtest.precision speed
python -m loadtest.precision accuracy CONFIG DATA_FOLDER
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import orjson
from sklearn.metrics import roc_auc_score

from dinexport.training.config import read_config
from dinexport.training.data.designing import prepare
from dinexport.training.data.raw_rows import raw_request
from dinexport.training.run import train
from dinserve.bundle.reader import Bundle
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.scoring.model import Model
from loadtest.benchmark import busy_rate, traffic_for
from loadtest.benchmarks.contenders import baseline, in_turns, ours
from loadtest.benchmarks.model import BUNDLE, FOLDER, build
from loadtest.benchmarks.reporting import heading, ratio, row, with_range
from loadtest.traffic.workloads import WORKLOADS
from tests.servers import CORES

_ROUNDS, _SECONDS = 5, 2


def speed() -> None:
    build(FOLDER)
    os.sched_setaffinity(0, CORES[1:2])
    heading("Requests per second", "Workload", "bf16", "To fp32", "To the baseline")
    with baseline(FOLDER) as peer, ours(FOLDER / BUNDLE) as full, ours(FOLDER / BUNDLE, "--precision", "bf16") as half:
        for workload, bodies in traffic_for(FOLDER, list(WORKLOADS)).items():
            servers = {"bf16": half, "fp32": full, "baseline": peer}
            own, *others = in_turns(servers, _ROUNDS, lambda one: busy_rate(one, bodies, _SECONDS)).values()
            row(workload, with_range(own), *(f"{ratio(own, each):.2f}x" for each in others))


def accuracy(config_path: Path, data: Path) -> None:
    dataset = prepare(config := read_config(config_path), data)
    bodies = [orjson.dumps(raw_request(config, dataset, int(each))) for each in dataset.splits.test]
    with tempfile.TemporaryDirectory() as folder:
        train(config_path, Path(folder), data)
        bundle = Bundle.open(Path(folder, "bundle"))
        models = [Model(bundle, CpuEngine(bundle.network(), "fused", each)) for each in ("fp32", "bf16")]
        full, half = (np.concatenate([model.predict(body)["scores"] for body in bodies]) for model in models)
    aucs = [roc_auc_score(dataset.events.labels[dataset.splits.test], each) for each in (full, half)]
    heading("On the test rows", "Config", "Rows", "AUC in fp32", "Its change", "The largest change of a score")
    row(config_path, f"{len(bodies):,}", f"{aucs[0]:.4f}", f"{aucs[1] - aucs[0]:+.1e}", f"{abs(half - full).max():.1e}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed"]:
            speed()
        case ["accuracy", config_file, data_folder]:
            accuracy(Path(config_file), Path(data_folder))
        case _:
            sys.exit(__doc__)
