"""GAUC with each user's past frozen, against a server that is sent one request for each user."""

import json
from collections import Counter

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from dinexport.tables.times import SECOND
from dinexport.training.data.designing import prepare
from dinexport.training.judging.freezing import frozen
from dinserve.cli import main
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, clicks, config_of, impressions, write

STARTS = {"validation": FIRST_DAY + 4 * DAY, "test": FIRST_DAY + 5 * DAY}
LENGTH = 6
SETTINGS = {
    "model": "fb-palm",
    "events": [{"file": "elsewhere.csv"}],
    "features": {"tab": "id"},
    "history": {"max_length": LENGTH, "time_aware": True},
    "hits": {"liked": {"key": "item"}, "passed": {"key": "tab", "action": "not_clicked", "gives": "value"}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (log, random) = tmp_path_factory.mktemp("frozen"), impressions(900, 25, 12)
    log["user"] = np.where((log["user"] == 0) & (log["time"] < STARTS["test"]), 1, log["user"])  # New in the test
    log |= {"tab": random.integers(3, size=900), "click": clicks(random, log["item"] / 4 - log["user"] / 8)}
    write(folder, log=log, elsewhere=impressions(150, 25, 12, seed=1)[0])
    return folder


def users_of(folder, period):
    """Each user's rows of the period, with their clicks and their other rows from before it."""
    log = pl.read_csv(folder / "log.csv")
    rows = log.filter(pl.col("time").is_between(STARTS[period], STARTS[period] + DAY, "left"))
    events = pl.concat(
        [pl.read_csv(folder / "elsewhere.csv").with_columns(click=pl.lit(1, pl.Int64)), log], how="diagonal"
    )
    past = events.filter(pl.col("time") < rows["time"].min()).sort("time")
    for (user,), own in rows.group_by("user", maintain_order=True):
        yield own, past.filter(user=user, click=1), past.filter(user=user, click=0)


@pytest.mark.parametrize("period", STARTS)
def test_a_users_rows_share_the_past_from_before_the_period(folder, period):
    dataset = prepare(config := config_of(**SETTINGS), folder)
    rows, times = getattr(dataset.splits, period), dataset.events.times.copy()
    still, users = frozen(config, dataset, rows), dataset.events.users
    for own, clicked, skipped in users_of(folder, period):
        members = rows[users.codes[rows] == users.code(str(own["user"][0]))]
        assert (still.events.times[members] == times[members[0]]).all()
        for name, past in (("hist", clicked), ("skipped", skipped)):
            entries, lengths = still.coded.windows[name].padded(members)
            assert (lengths == min(len(past), LENGTH)).all()
            assert (times[entries[:, : lengths[0]]] // SECOND == past["time"].tail(LENGTH).to_numpy()).all()
        counts = [Counter(skipped["tab"])[tab] for tab in own["tab"]]
        assert still.coded.values["passed_hit"][members, 0] == pytest.approx(np.log1p(counts))
    assert np.array_equal(dataset.events.times, times)


def test_frozen_gauc_is_that_of_one_request_for_each_user(folder, serve):
    (folder / "config.toml").write_text(as_toml(SETTINGS))
    main(["train", str(folder / "config.toml"), "--out", str(folder / "run")])
    server, report = serve(folder / "run" / "bundle"), json.loads((folder / "run" / "report.json").read_text())
    for period in STARTS:
        aucs, sizes = [], []
        for own, clicked, skipped in users_of(folder, period):
            request = {
                "now": own["time"].min(),
                "user": {"liked": Counter(map(str, clicked["item"])), "passed": Counter(map(str, skipped["tab"]))},
                "history": {
                    f"{name}_{key}": past[key].to_list()
                    for name, past in (("hist", clicked), ("skipped", skipped))
                    for key in ("item", "time")
                },
                "candidates": {key: own[key].to_list() for key in ("item", "tab")},
            }
            if own["click"].n_unique() == 2:
                aucs.append(roc_auc_score(own["click"], server.client.post("/predict", json=request).json()["scores"]))
                sizes.append(len(own))
        assert report[period]["frozen_gauc"] == pytest.approx(np.average(aucs, weights=sizes), abs=1e-6)
        assert report[period]["frozen_gauc"] != pytest.approx(report[period]["gauc"], abs=1e-4)
