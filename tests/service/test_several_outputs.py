"""A model that names its outputs, through each way of asking for scores."""

import numpy as np
import pytest

from dinserve.errors import DinserveError, InvalidRequest
from dinserve.scoring.model import Model, run_here, scores_in, without_waiting
from tests.service.relabelled import DEMO
from tests.service.three_outputs import from_scores, with_three_outputs

ITEMS = list(range(1, 41))
REQUEST = {
    "user": {"user_id": 52, "gender": 2},
    "history": {"hist_item_id": [34, 64]},
    "candidates": {"item_id": ITEMS},
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return with_three_outputs(tmp_path_factory.mktemp("three") / "bundle")


@pytest.fixture(scope="module")
def model(bundle):
    return Model(bundle)


@pytest.fixture(scope="module")
def expected():
    return from_scores(Model(DEMO).predict(REQUEST)["scores"])


def assert_outputs(outputs, expected):
    assert list(outputs) == ["ctr", "cvr", "seconds"]
    for values, wanted, tolerance in zip(outputs.values(), expected.T, (1e-6, 1e-6, 1e-2), strict=True):
        np.testing.assert_allclose(np.ravel(values), wanted, rtol=0, atol=tolerance)


def test_a_reply_names_them_and_scores_is_the_first(model, expected):
    reply = model.predict(REQUEST)
    assert_outputs(reply["outputs"], expected)
    assert reply["scores"].tolist() == reply["outputs"]["ctr"].tolist()
    assert scores_in(reply).shape == (40, 3)
    assert_outputs(model.predict(REQUEST | {"candidates": []})["outputs"], expected[:0])
    assert "outputs" not in Model(DEMO).predict(REQUEST)


def test_probes_hold_a_plain_value_to_a_relative_tolerance(tmp_path):
    Model(with_three_outputs(tmp_path / "near", seconds_off_by=0.002))
    with pytest.raises(DinserveError, match="probes"):
        Model(with_three_outputs(tmp_path / "far", seconds_off_by=0.5))


def test_a_plain_value_that_overflows_is_refused(model):
    assembled, notes = without_waiting(model.prepare(request := model.parse(REQUEST)))
    assembled.jobs[0].inputs[1, model.features.columns["price"]] = 3e37  # A request's price would be clipped.
    with pytest.raises(InvalidRequest, match=r"candidates\[1\]: its output seconds isn't finite"):
        model.reply(request, assembled, notes, run_here(model.engine, assembled))


def test_ranking_by_a_product_of_powers(model, expected):
    ctr, cvr, seconds = expected.T
    bids = np.linspace(0.5, 2, 40)
    reply = model.predict(REQUEST | {"bids": bids.tolist(), "powers": {"ctr": 1, "cvr": 0.5}, "top_k": 5})
    np.testing.assert_allclose(reply["ecpm"], 1000 * bids * ctr * cvr**0.5, rtol=1e-5)
    assert reply["order"].tolist() == np.argsort(-reply["ecpm"])[:5].tolist()
    reply = model.predict(REQUEST | {"powers": {"seconds": 1, "cvr": -1}})
    assert reply["order"].tolist() == np.argsort(-seconds / cvr).tolist()
    assert "ecpm" not in reply
    for each in (model, Model(DEMO)):
        by_alpha = each.predict(REQUEST | {"bids": bids.tolist(), "alpha": 2})
        by_name = each.predict(REQUEST | {"bids": bids.tolist(), "powers": {"scores": 2}})
        assert by_alpha["ecpm"].tolist() == by_name["ecpm"].tolist()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"powers": {"crt": 1}}, "powers: the model has no output 'crt'; expected ctr, cvr, seconds"),
        ({"powers": {}}, "powers: expected an exponent for at least one"),
        ({"powers": [1]}, "powers: expected an object"),
        ({"powers": {"ctr": "1"}}, "powers.ctr: expected a valid number"),
        ({"powers": {"ctr": 101}}, "powers.ctr: expected less than or equal to 100"),
        ({"powers": {"ctr": 1}, "alpha": 1}, "alpha: sent with powers"),
        ({"powers": {"seconds": 0.5}}, r"powers.seconds: candidate \d+ has the value -.*expected a whole exponent"),
        ({"powers": {"seconds": 100, "cvr": -100}}, "powers: the product overflows for candidate"),
    ],
)
def test_powers_that_make_no_sense_are_refused(model, more, message):
    with pytest.raises(InvalidRequest, match=message):
        model.predict(REQUEST | more)
