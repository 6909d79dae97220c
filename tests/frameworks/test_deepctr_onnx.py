"""Models of the real DeepCTR for TensorFlow, through tf2onnx."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import differences
from dinserve.scoring.model import Model, scores_in
from tests.frameworks.scoring import export

PYTHON = os.environ.get("TF2ONNX_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="TF2ONNX_PYTHON names no interpreter")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made, script = tmp_path_factory.mktemp("tf2onnx"), Path(__file__).with_name("deepctr_to_onnx.py")
    subprocess.run([PYTHON, "-I", script, made], check=True)
    return made


@pytest.mark.parametrize("name", ["WDL", "DeepFM", "FGCNN", "MMOE", "DIN"])
def test_it_gives_tensorflows_scores_for_raw_rows_outside_the_check(folder, name):
    config = {"user": ["user_id", "taste"], "history": ["hist_item_id", "hist_len"]}
    (folder / "model.json").write_text(json.dumps(config | ({"regression": "seconds"} if name == "MMOE" else {})))
    options = {"--config": "model.json", "--check": f"{name}-check.jsonl", "--encoders": "encoders.json"}
    given = [each for option, file in options.items() for each in (option, folder / file)]
    model = Model(Bundle.open(export(folder / f"{name}.onnx", folder / name, *given)))
    assert f"{name}-check.jsonl" in model.manifest.verified_against
    assert len(model.features.graph.units) == (name == "DIN")

    served, expected = [], []
    for row in map(json.loads, (folder / f"{name}-others.jsonl").read_text().splitlines()):
        expected.append([row.pop(key) for key in list(row) if key.startswith("score")])
        request = {"history": {"hist_item_id": row.pop("hist_item_id")}, "candidates": [row]}
        served.append(scores_in(model.predict(request)).ravel())
    assert np.std(expected, 0).min() > 0.05
    largest = differences(np.array(served), np.array(expected)).max()
    print(f"{name} differs by at most {largest:.1e}")
    assert largest <= 1e-5
