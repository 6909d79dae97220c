"""A purchase is written as soon as it comes, and its 0 only after a wait. Some labels never come."""

import numpy as np
import polars as pl
import pytest
import torch

from dinexport.tables.times import SECOND
from dinexport.training.data.designing import prepare
from dinexport.training.judging.periods import Labelled
from dinexport.training.objective import Objective, build_model
from dinexport.training.warm_start.log_checks import note_awaited_labels
from tests.model_export.training.logs import DAY, FIRST_DAY, config_of, impressions, write

CLICKED, THEN_BOUGHT = 0.5, 0.3


def prepared(folder, settled_days, multi_task="mmoe", unclicked=0):
    log, random = impressions(12_000, 50, 2)
    click = random.random(12_000) < CLICKED
    log |= {"click": 1 * click, "buy": 1 * (click & (random.random(12_000) < THEN_BOUGHT))}
    waiting = (pl.col("time") >= FIRST_DAY + settled_days * DAY) & (pl.col("buy") == 0)
    buy = pl.when(pl.col("click") == 0).then(pl.lit(unclicked, int)).when(~waiting).then("buy")
    write(folder, log=pl.DataFrame(log).with_columns(buy=buy))
    config = config_of(model="ftrl", labels={"buy": {}}, network={"multi_task": multi_task})
    return config, prepare(config, folder)


def aimed_at(config, dataset):
    """The rate of the second tower at which its loss is least."""
    targets = torch.tensor(dataset.targets(dataset.splits.train))
    objective, rates = Objective(build_model(config, dataset), config, dataset), torch.arange(1, 100) / 100
    towers = torch.stack([torch.full_like(rates, CLICKED), rates], 1).logit()
    return rates[np.argmin([objective._later_loss(each.expand(len(targets), 2), targets, None) for each in towers])]


@pytest.mark.parametrize(("multi_task", "unclicked"), [("mmoe", 0), ("mmoe", None), ("esmm", 0), ("esmm", None)])
def test_the_true_rate_is_what_training_aims_at(tmp_path, caplog, multi_task, unclicked):
    config, dataset = prepared(tmp_path, 2, multi_task, unclicked)
    rows, times = dataset.splits.train, dataset.events.times // SECOND - FIRST_DAY
    assert (dataset.events.other_labels["buy"][times >= 2 * DAY] == -1).all()
    assert "buy is still arriving: from 2026-01-03 00:00:00 UTC" in caplog.text
    note_awaited_labels(dataset)
    assert f"{(times[rows] >= 2 * DAY).sum():,} of the training rows are too new to teach buy" in caplog.text

    of_all_rows = multi_task == "mmoe" and unclicked == 0
    assert aimed_at(config, dataset) == pytest.approx(THEN_BOUGHT * (CLICKED if of_all_rows else 1), abs=0.03)


@pytest.mark.parametrize(
    ("multi_task", "lost_of_clicks", "lost_of_others", "of_all_rows"),
    [("mmoe", 0.6, 0, True), ("mmoe", 0, 0.6, True), ("mmoe", 0.6, 0.99, False), ("esmm", 0.6, 1, True)],
)
def test_lost_labels_bend_neither_training_nor_the_report(
    tmp_path, caplog, multi_task, lost_of_clicks, lost_of_others, of_all_rows
):
    log, random = impressions(24_000, 50, 2)
    click = random.random(24_000) < CLICKED
    buy = pl.Series(1 * (click & (random.random(24_000) < THEN_BOUGHT)))
    lost = random.random(24_000) < np.where(click, lost_of_clicks, lost_of_others)
    write(tmp_path, log=log | {"click": 1 * click, "buy": buy.scatter(np.flatnonzero(lost), None)})
    config = config_of(model="ftrl", labels={"buy": {}}, network={"multi_task": multi_task})
    dataset, rate = prepare(config, tmp_path), THEN_BOUGHT * (CLICKED if of_all_rows else 1)
    assert aimed_at(config, dataset) == pytest.approx(THEN_BOUGHT if multi_task == "esmm" else rate, abs=0.02)
    judged = Labelled.among(dataset, dataset.splits.test, 1)
    assert np.average(judged.labels, weights=judged.weights) == pytest.approx(rate, abs=0.03)
    assert ("its chance given a click" in caplog.text) != of_all_rows


def test_a_label_that_has_come_is_left_alone(tmp_path, caplog):
    _, dataset = prepared(tmp_path, 6, unclicked=None)
    assert np.array_equal(dataset.events.other_labels["buy"] >= 0, dataset.events.labels == 1)
    assert not caplog.text
