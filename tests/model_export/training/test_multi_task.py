"""MMoE and ESMM give every output its right probability."""

import numpy as np
import polars as pl
import pytest
import torch
from torch.nn.functional import logsigmoid

from dinexport.training.data.designing import prepare
from dinexport.training.models.multi_task import Labels
from dinexport.training.objective import Objective, build_model
from dinexport.training.trainer import Trainer
from tests.model_export.training.logs import config_of, impressions, write

CPU = torch.device("cpu")
CLICKED, THEN_BOUGHT = np.array([0.2, 0.6]), np.array([0.7, 0.25])  # By item


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A third of the purchase labels are blank, and in `if_clicked` also all those without a click."""
    log, random = impressions(16_000, 500, 2)
    click = random.random(16_000) < CLICKED[log["item"]]
    buy = pl.Series(1 * (click & (random.random(16_000) < THEN_BOUGHT[log["item"]])))
    log |= {"click": 1 * click, "buy": buy.scatter(np.arange(0, 16_000, 3), None)}
    log["if_clicked"] = log["buy"].clone().scatter(np.flatnonzero(~click), None)
    write(folder := tmp_path_factory.mktemp("log"), log=log)
    return folder


@pytest.mark.parametrize(
    ("model", "multi_task", "column"),
    [("palm", "mmoe", "buy"), ("palm", "esmm", "buy"), ("ftrl", "esmm", "if_clicked")],
)
def test_each_output_is_right_despite_blank_labels_and_dropped_negatives(folder, model, multi_task, column):
    training = {"epochs": 8, "patience": 8, "negative_rate": 0.4, "batch_size": 128}
    network = {"multi_task": multi_task, "ftrl": {"alpha": 0.5}}
    config = config_of(model=model, labels={"buy": {"column": column}}, network=network, training=training)
    model = Trainer(config, dataset := prepare(config, folder), 0).fit()
    items = dataset.events.ids("item")
    rows = np.array([np.argmax(items.codes == items.code(each)) for each in "01"])
    served = model.labels.outputs(model.towers(dataset.batch(rows, CPU))).sigmoid().detach().numpy().T
    expected = {"click": CLICKED, "buy": CLICKED * THEN_BOUGHT, "buy_given_click": THEN_BOUGHT}
    assert len(served) == (3 if multi_task == "esmm" else 2)
    for name, probabilities in zip(model.labels.output_names, served, strict=True):
        assert probabilities == pytest.approx(expected[name], rel=0.15), name


@pytest.mark.parametrize("multi_task", ["mmoe", "esmm"])
def test_a_row_counts_as_often_as_its_weight_says_and_a_label_as_its_loss_weight(folder, multi_task):
    config = config_of(model="palm", labels={"buy": {"loss_weight": 3}}, network={"multi_task": multi_task})
    dataset = prepare(config, folder)
    objective = Objective(model := build_model(config, dataset), config, dataset).eval()
    rows, weights = dataset.splits.train[:40], np.tile([0, 2, 1, 1], 10)

    def loss(rows, weights):
        return objective(dataset.batch(rows, CPU), torch.tensor(dataset.targets(rows)), weights, torch.zeros(40))[0]

    torch.testing.assert_close(loss(rows, torch.tensor(weights).float()), loss(rows.repeat(weights), None))
    targets, scores = dataset.targets(rows), model(dataset.batch(rows, CPU)).sigmoid().detach().numpy()
    assert np.isnan(targets).any()
    losses = -(targets * np.log(scores) + (1 - targets) * np.log(1 - scores))
    trained_on = dataset.targets(dataset.splits.train)
    of_others, of_clicks = (np.isfinite(trained_on[trained_on[:, 0] == each, 1]).mean() for each in (0, 1))
    losses[targets[:, 0] == 1, 1] *= of_others / of_clicks  # Rows whose purchase is known stand for the rest.
    by_label = np.nansum(losses, axis=0) / 40
    assert loss(rows, None).item() == pytest.approx(by_label @ [1, 3], rel=1e-5)


def test_esmms_product_stays_exact_where_a_probability_would_round_off():
    towers = torch.tensor([[0.3, -1], [30, 30], [-80, -80], [40, -3]])
    click, buy, given = Labels(("click", "buy"), chained=True).outputs(towers).double().T
    torch.testing.assert_close(logsigmoid(buy), logsigmoid(click) + logsigmoid(given), rtol=1e-5, atol=0)


def test_esmm_tells_of_conversions_without_a_click(tmp_path, caplog):
    log, random = impressions(200, 5, 2)
    write(tmp_path, log=log | {name: random.integers(2, size=200) for name in ("click", "buy")})
    config = config_of(model="palm", labels={"buy": {}}, network={"multi_task": "esmm"})
    Trainer(config, prepare(config, tmp_path), 0)
    assert "buy comes only with click" in caplog.text
