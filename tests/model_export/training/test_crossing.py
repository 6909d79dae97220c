"""FTRL and the crossing models learn what they are for."""

import math

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from dinexport.evaluation import evaluate
from dinexport.training.architecture import FtrlSettings
from dinexport.training.data.designing import prepare
from dinexport.training.ftrl import proximal_step
from dinexport.training.model_checks import ignored_settings
from dinexport.training.objective import build_model
from dinexport.training.trainer import Trainer
from dinserve.errors import TrainingError
from dinserve.rows.tables import number_past_table
from tests.model_export.training.logs import clicks, config_of, impressions, write

CPU = torch.device("cpu")
FEATURES = {"shop": {"width": 3}, "city": "id", "noise": "id"}
QUICKLY = {"epochs": 3, "patience": 3, "decay": 1, "batch_size": 128}
SHOP_BY_ITEM = {"crosses": [["shop", "item"]]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No id alone says anything of `pair`, and no two of `triple`."""
    log, random = impressions(4000, 50, 4)
    log |= {"shop": random.integers(4, size=4000), "city": random.integers(2, size=4000)}
    log |= {"noise": random.integers(200, size=4000), "price": random.normal(size=4000)}
    item, shop, city = (log[name] % 2 * 2 - 1 for name in ("item", "shop", "city"))
    logits = {"click": 2 * item + 2 * log["price"], "pair": 3 * item * shop, "triple": 3 * item * shop * city}
    write(folder := tmp_path_factory.mktemp("log"), log=log | {name: clicks(random, logits[name]) for name in logits})
    return folder


def fitted(folder, model, label, features=FEATURES, **network):
    """Its MLP has no hidden layer, so only its own crossing can find a product."""
    config = config_of(
        model=model, log={"label": label}, features=features, network={"head": []} | network, training=QUICKLY
    )
    model = Trainer(config, dataset := prepare(config, folder), 0).fit()
    scores = model(dataset.batch(test := dataset.splits.test, CPU))[:, 0].sigmoid().detach().double().numpy()
    return model, evaluate(dataset.events.labels[test], scores)["auc"]


@pytest.mark.parametrize(
    ("model", "label", "network"),
    [
        ("ftrl", "pair", SHOP_BY_ITEM),
        ("wide-deep", "triple", {"crosses": [["shop", "item", "city"]]}),
        ("wide-deep", "pair", {"head": [16]}),
        ("deepfm", "pair", {}),
        ("dcn", "pair", {"cross_version": 1}),
        ("dcn", "pair", {"cross_version": 2}),
        ("xdeepfm", "triple", {}),
        ("pnn", "pair", {}),
        ("autoint", "pair", {}),
        ("fgcnn", "pair", {}),
    ],
)
def test_a_product_of_ids_is_learnt(folder, model, label, network):
    assert fitted(folder, model, label, **network)[1] > 0.85


@pytest.mark.parametrize(("model", "label"), [("ftrl", "pair"), ("wide-deep", "pair"), ("deepfm", "triple")])
def test_and_not_by_a_model_of_a_lower_order(folder, model, label):
    assert fitted(folder, model, label)[1] < 0.6


def test_ftrl_weighs_ids_and_numbers_and_leaves_noise_at_exactly_zero(folder):
    features = FEATURES | {"price": "number"}
    model, auc = fitted(folder, "ftrl", "click", features, ftrl={"l1": 8})
    assert auc > 0.88
    assert model.tables["item"][1:-1].abs().min() > 0.5
    assert (model.tables["noise"] == 0).float().mean() > 0.9
    assert (fitted(folder, "ftrl", "click", features, ftrl={"l1": 0})[0].tables["noise"][1:] != 0).all()


def test_ftrl_takes_the_steps_of_its_papers_algorithm():
    settings, gradients = FtrlSettings(alpha=0.3, beta=0.7, l1=1.5, l2=2), np.random.default_rng(0).normal(size=60)
    weights, *sums = torch.zeros(3, 1, dtype=torch.float64)
    w, z, n, zeros = 0.0, 0.0, 0.0, 0
    for g in gradients:
        z += g - (math.sqrt(n + g * g) - math.sqrt(n)) / 0.3 * w
        n += g * g
        w = 0 if abs(z) <= 1.5 else -(z - math.copysign(1.5, z)) / ((0.7 + math.sqrt(n)) / 0.3 + 2)
        weights, zeros = proximal_step(weights, torch.tensor([g]), *sums, settings), zeros + (w == 0)
        assert weights.item() == pytest.approx(w, abs=1e-12)
    assert 0 < zeros < len(gradients)


def test_ftrl_keeps_weights_that_it_has_no_sums_for():
    weights = torch.tensor([0.5, -2, 0])
    torch.testing.assert_close(proximal_step(weights, *torch.zeros(3, 3), FtrlSettings()), weights)


def test_a_cross_keeps_its_weights_when_a_table_grows(folder):
    dataset = prepare(config := config_of(model="ftrl", features=FEATURES, network=SHOP_BY_ITEM), folder)
    crossed = []
    for more in (0, 7):
        old = dataset.features.tables["shop"]
        grown = old.model_copy(update={"rows": old.rows + more, "unknown_row": old.unknown_row + more})
        dataset.features = dataset.features.model_copy(update={"tables": dataset.features.tables | {"shop": grown}})
        batch = dataset.batch(dataset.splits.test, CPU)
        batch.values["shop"][::2] = grown.unknown_row
        (model := build_model(config, dataset).train())(batch)
        ((rows, _),) = model.looked_up["the cross of shop and item"]
        crossed.append(rows)
    assert torch.equal(*crossed)
    assert len(crossed[0].unique()) == 5 * 4


def test_a_cross_takes_an_id_that_a_live_update_added_for_an_unknown_one(folder):
    dataset = prepare(config := config_of(model="ftrl", features=FEATURES, network=SHOP_BY_ITEM), folder)
    model, shops = build_model(config, dataset).eval(), dataset.features.tables["shop"]
    torch.nn.init.normal_(model.tables["the cross of shop and item"])
    inputs = model.inputs(dataset.batch(dataset.splits.test[[0, 0, 0]], CPU))
    added = number_past_table("new", dataset.features.by_name["shop"], shops.rows)
    inputs.rows["shop"][1:] = torch.tensor([shops.unknown_row, added])
    known, unknown, new = model.logits(inputs)
    assert known != unknown == new


def test_a_cross_refuses_row_numbers_that_the_server_would_round(folder):
    with pytest.raises(TrainingError, match="shop has 16,777,217 rows"):
        fitted(folder, "ftrl", "click", {"shop": {"hash": 2**24 - 1}}, **SHOP_BY_ITEM)


@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        ({"model": "din"}, []),
        ({"model": "din", "history": {"cross_max_length": 9}}, ["history.cross_max_length"]),
        ({"model": "gla", "network": {"experts": 2, "maps": [4]}}, ["network.experts", "network.maps"]),
        ({"model": "pnn", "network": SHOP_BY_ITEM}, ["network.attention", "network.crosses"]),
        ({"model": "wide-deep", "network": {"ftrl": {"l1": 2}}}, ["network.attention", "network.ftrl"]),
    ],
)
def test_settings_that_a_model_ignores(settings, ignored):
    assert list(ignored_settings(config_of(features=FEATURES, **settings))) == ignored


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "DeepFM"}, "model is 'DeepFM': expected one of din, palm"),
        ({"model": "pnn", "history": {"time_aware": True}}, "pnn has no histories"),
        ({"model": "ftrl", "network": {"crosses": [["item", "price"]]}}, "names 'price': expected some of item, shop"),
        ({"model": "ftrl", "network": {"crosses": [["item", "shop"], ["shop", "item"]]}}, "the same cross twice"),
        ({"network": {"multi_task": "esmm"}}, r"needs a conversion in \[labels\]"),
        ({"network": {"multi_task": "esmm"}, "labels": {"a": {}, "a_given_click": {}}}, "an output of ESMM"),
    ],
)
def test_settings_that_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        config_of(features=FEATURES | {"price": "number"}, **settings)


def test_one_field_has_nothing_to_be_crossed_with(folder):
    with pytest.raises(TrainingError, match="item is the only one"):
        fitted(folder, "pnn", "click", features={"price": "number"})
