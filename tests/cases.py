"""The reference cases: small models with the scores that their frameworks gave."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OUTSIDE = Path(os.environ.get("OUTSIDE_DATA", ROOT.parent / "shared"))
_REFERENCE = ROOT / "tests" / "reference"
SYNTHETIC_CASES = sorted(each.parent.relative_to(_REFERENCE).as_posix() for each in _REFERENCE.glob("*/*/model.json"))
CASES = [*SYNTHETIC_CASES, "deepctr-torch/kuairand_real"]
DICE = "deepctr-torch/default_dice"


def unavailable(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def outside_data(*parts):
    """A clone may have none beside it. If it has, it must have all."""
    if not OUTSIDE.exists():
        pytest.skip(f"there is no outside data in {OUTSIDE}")
    if not (folder := OUTSIDE.joinpath(*parts)).exists():
        pytest.fail(f"{folder} is missing from the outside data")
    return folder


def case_folder(case):
    return _REFERENCE / case if case in SYNTHETIC_CASES else outside_data("reference", case)


def case_checkpoints(case):
    folder = case_folder(case)
    return [folder / name for name in json.loads((folder / "model.json").read_text())["checkpoints"]]


def case_lines(case):
    return [json.loads(line) for line in (case_folder(case) / "requests.jsonl").read_text().splitlines()]


def comparable_lines(case):
    """All but the line where the framework saturates on an empty max-pooled list."""
    return case_lines(case)[: -1 if case.endswith("_max") else None]
