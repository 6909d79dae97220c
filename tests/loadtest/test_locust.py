import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from loadtest.traffic.workloads import WORKLOADS, request_bodies
from tests.cases import ROOT
from tests.models import SHOP


def test_a_headless_run_has_no_failures(shop, serve, tmp_path):
    options = ["--headless", "-u", "4", "-r", "4", "-t", "2s", "--workload", "small", "--csv", tmp_path / "run"]
    command = [sys.executable, "-m", "locust", "-f", "loadtest/locustfile.py", "--host", serve(shop.bundle.path).url]
    subprocess.run([*command, *options], cwd=ROOT, check=True, capture_output=True, timeout=120)
    rows = {row["Name"]: row for row in csv.DictReader((tmp_path / "run_stats.csv").read_text().splitlines())}
    assert int(rows["/predict"]["Request Count"]) > 0
    assert rows["Aggregated"]["Failure Count"] == "0"


def test_traffic_has_the_workloads_shape():
    requests = [json.loads(body) for body in request_bodies(SHOP, WORKLOADS["small"], 500, seed=0)]
    lengths = [len(request["history"]["hist_item_id"]) for request in requests]
    assert np.mean(lengths) == pytest.approx(20, abs=0.5)
    assert np.log(lengths).std() == pytest.approx(0.6, abs=0.06)
    items = [request["candidates"]["item_id"] for request in requests]
    assert {len(set(each)) for each in items} == {20}
    assert np.sort(np.bincount(np.ravel(items)))[-50:].sum() > np.size(items) / 3
