"""The reference cases: small models with the scores that their frameworks gave."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OUTSIDE = Path(os.environ.get("OUTSIDE_DATA", ROOT.parent / "shared"))
SYNTHETIC_CASES = ["default_dice", "prelu_groups_max", "relu_first_length", "softmax_sigmoid_bn"]
CASES = [*SYNTHETIC_CASES, "kuairand_real"]


def unavailable(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def case_folder(case):
    folder = (ROOT / "tests" if case in SYNTHETIC_CASES else OUTSIDE) / "reference" / "deepctr-torch" / case
    if not folder.exists():
        unavailable(folder)
    return folder


def case_lines(case):
    return [json.loads(line) for line in (case_folder(case) / "requests.jsonl").read_text().splitlines()]
