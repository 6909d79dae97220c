"""What release 0.1.0 stored in files still opens whole, and scores as it did. make_samples.py made the samples."""

import json
import shutil
from pathlib import Path

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.scoring.model import Model
from tests.models import assert_close

SAMPLES = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "stored")


def assert_replies(client, name):
    for request, expected in zip(EXPECTED["requests"], EXPECTED[name], strict=True):
        reply = client.post("/predict", json=request).json()
        assert_close(reply["scores"], expected["scores"])
        assert reply == expected | {"scores": reply["scores"]}


def assert_scores_its_sample(bundle, name):
    model = Model(Bundle.open(bundle))
    for record in map(json.loads, (SAMPLES / f"{name}.jsonl").read_text().splitlines()):
        assert_close(model.predict(json.dumps(record["request"]).encode())["scores"], record["scores"])


@pytest.mark.parametrize(("bundle", "name"), [("models/v1", "din"), ("fb-palm", "fb-palm")])
def test_a_full_bundle(bundle, name):
    assert_scores_its_sample(SAMPLES / bundle, name)


def test_a_pin_and_a_calibration(stored, serve):
    assert_replies(serve(stored / "models").client, "pinned")
    (stored / "models" / ".pin.json").unlink()
    assert_replies(serve(stored / "models").client, "calibrated")


def test_a_training_checkpoint_is_resumed_and_the_report_keeps_its_fields(stored, capsys):
    main(["train", str(stored / "din.toml"), "--out", str(stored)])
    said = capsys.readouterr().err
    assert "Resuming from step" in said
    assert "Epoch" not in said
    assert_scores_its_sample(stored / "bundle", "din")
    before, now = (json.loads((each / "report.json").read_text()) for each in (SAMPLES, stored))
    assert before.keys() <= now.keys()
    assert {key: now["test"][key] for key in before["test"]} == pytest.approx(before["test"], abs=1e-4)
