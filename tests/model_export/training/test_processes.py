"""Training under torchrun."""

import json
import subprocess
import sys

import pytest
import torch

from tests.model_export.training.days import rows_of, write_days


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    write_days(folder, 3, training={"batch_size": 16, "for_new_users": True})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "tests.model_export.training.in_two_processes", folder]
    return folder, subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


def test_each_row_is_trained_on_once_even_where_one_process_has_no_history(launched):
    folder, result = launched
    assert (folder / "seen-1.json").exists(), result.stderr
    one, other = (json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(2))
    assert len({*one["rows"], *other["rows"]}) == len(one["rows"]) + len(other["rows"]) == len(rows_of(0))
    assert other["without_history"] > one["without_history"]
    report = json.loads((folder / "whole" / "report.json").read_text())
    assert report["processes"] == 2


def test_both_get_the_mean_of_dense_gradients_and_all_the_rows(launched):
    by_row = {"one": [[2**24 + 1], [[0.5, -1]]], "both": [[7, 0, 7, 1], [[1], [1], [2], [2]]]}
    for rank in range(2):
        seen = json.loads((launched[0] / f"seen-{rank}.json").read_text())
        assert seen["exchanged"] == [0.5, [1, 3], None, [1, 1], by_row]


def test_one_process_writes_and_a_resumed_run_ends_the_same(launched):
    folder, result = launched
    assert result.stdout.count("The report is") == 2 and result.stderr.count("Resuming from step 3") == 1
    whole, resumed = (torch.load(folder / name / "state.pt", weights_only=True) for name in ("whole", "resumed"))
    torch.testing.assert_close(whole["learnt"]["weights"], resumed["learnt"]["weights"], rtol=0, atol=0)
    assert whole["model_version"] == resumed["model_version"]


def test_a_process_that_is_left_alone_stops_with_an_error(launched):
    folder, result = launched
    assert result.returncode == 1 and "dinserve: another process has stopped" in result.stderr
    assert not (folder / "alone").exists()
