"""A model that names its outputs, through each way of asking for scores."""

import json

import numpy as np
import polars as pl
import pytest
import tritonclient.http as triton
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from dinexport.negative_rates import corrections
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.client import Client, RequestRejected
from dinserve.errors import DinserveError, InvalidRequest
from dinserve.scoring.model import Model, run_here, scores_in, without_waiting
from dinserve.telemetry.request_log import read_request_log
from tests.servers import DINSERVE, running, wait_for
from tests.service.relabelled import DEMO
from tests.service.test_page import page as page
from tests.service.three_outputs import OUTPUTS, from_scores, with_three_outputs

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


@pytest.fixture(scope="module")
def server(bundle):
    log = ("--request-log", bundle.path.with_name("log"), "--request-log-rate", 1)
    with running([*DINSERVE, "serve", bundle.path, "--max-candidates", 16, *log]) as running_server:
        yield running_server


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


def test_the_client_joins_and_ranks_the_parts_of_a_large_request(server, model, expected):
    ranking = {"bids": np.linspace(0.5, 2, 40).tolist(), "powers": {"ctr": 1, "cvr": 2}, "top_k": 7}
    with Client(server.url) as client:
        result = client.predict(**REQUEST, **ranking)
        with pytest.raises(RequestRejected, match="no output 'x'"):
            client.predict(**REQUEST, powers={"x": 1})
    assert_outputs(result.outputs, expected)
    whole = model.predict(REQUEST | ranking)
    np.testing.assert_allclose(result.ecpm, whole["ecpm"], rtol=1e-5)
    assert result.order.tolist() == whole["order"].tolist()


@pytest.mark.parametrize("lengths", [[2, 2, 2], [2, 1, 2]], ids=["one history", "two histories"])
def test_the_standard_protocols_name_and_choose_them(server, model, lengths):
    rows = {"user_id": [[52]] * 3, "gender": [[2]] * 3, "item_id": [[1], [2], [3]]}
    rows["hist_item_id"] = [[34, 64][:length] + [0] * (50 - length) for length in lengths]
    rows["hist_item_id_length"] = [[length] for length in lengths]
    bodies = (REQUEST | {"history": {"hist_item_id": [34, 64][:length]}} for length in lengths)
    expected = np.array([scores_in(model.predict(body))[row] for row, body in enumerate(bodies)])
    names = [each.name for each in OUTPUTS]

    inputs = [triton.InferInput(name, np.shape(each), "INT64") for name, each in rows.items()]
    inputs = [tensor.set_data_from_numpy(np.array(each)) for tensor, each in zip(inputs, rows.values(), strict=True)]
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        assert [each["name"] for each in client.get_model_metadata("din")["outputs"]] == names
        result = client.infer("din", inputs)
        assert_outputs({name: result.as_numpy(name) for name in names}, expected)
        chosen = {"seconds": True, "cvr": False, "scores": True}
        result = client.infer("din", inputs, outputs=[triton.InferRequestedOutput(*each) for each in chosen.items()])
        assert [each["name"] for each in result.get_response()["outputs"]] == list(chosen)
        assert_outputs(dict(zip(names, map(result.as_numpy, reversed(chosen)), strict=True)), expected)

    def predict(**body):
        return server.client.post("/v1/models/din:predict", json=body).json()

    signature = server.client.get("/v1/models/din/metadata").json()["metadata"]["signature_def"]["signature_def"]
    assert list(signature["serving_default"]["outputs"]) == names
    assert_outputs(predict(inputs=rows)["outputs"], expected)
    predictions = predict(instances=[{name: each[row] for name, each in rows.items()} for row in range(3)])[
        "predictions"
    ]
    assert_outputs({name: [each[name] for each in predictions] for name in predictions[0]}, expected)
    np.testing.assert_allclose(predict(inputs=rows, output_filter=["cvr"])["outputs"], expected[:, 1:2], atol=1e-6)
    assert "no output 'x'" in predict(inputs=rows, output_filter=["x"])["error"]
    assert "expected a list" in predict(inputs=rows, output_filter="cvr")["error"]


def test_they_are_described_counted_and_logged(server, bundle, tmp_path, caplog):
    def sums():
        families = text_string_to_metric_families(server.client.get("/metrics").text)
        samples = (each for family in families for each in family.samples if each.name.endswith("_sum"))
        return {(each.name, each.labels.get("output")): each.value for each in samples}

    before, request = sums(), REQUEST | {"candidates": {"item_id": [5, 6]}}
    reply = server.client.post("/predict", json=request, headers={"x-request-id": "mine"}).json()
    gains = {series: value - before[series] for series, value in sums().items()}
    assert gains["dinserve_score_sum", None] == pytest.approx(sum(reply["scores"]))
    assert gains["dinserve_output_probability_sum", "cvr"] == pytest.approx(sum(reply["outputs"]["cvr"]))
    assert gains["dinserve_output_value_sum", "seconds"] == pytest.approx(sum(reply["outputs"]["seconds"]))

    assert server.client.get("/model").json()["features"]["outputs"] == [each.model_dump() for each in OUTPUTS]
    operation = server.client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    described = operation["responses"]["200"]["content"]["application/json"]["schema"]["properties"]
    assert described["outputs"]["required"] == list(reply["outputs"])
    assert "cvr" in json.dumps(operation["requestBody"])

    def logged():
        return [each for each in read_request_log(bundle.path.with_name("log")) if each["request_id"] == "mine"]

    wait_for(logged)
    (record,) = logged()
    assert record["outputs"] == reply["outputs"]
    for change, is_noticed in ((0, False), (0.01, True)):
        record["outputs"]["cvr"][1] += change
        (path := tmp_path / "log.jsonl").write_text(json.dumps(record | {"labels": {"cvr": [1, None]}}) + "\n")
        main(["score", str(bundle.path), str(path), "--out", str(tmp_path / "scores.csv")])
        assert ("logged scores differ" in caplog.text) == is_noticed
    scored = pl.read_csv(tmp_path / "scores.csv")
    assert scored.columns == ["record", "score", "score_ctr", "score_cvr", "score_seconds", "label_cvr"]
    assert scored["score_seconds"].to_list() == pytest.approx(reply["outputs"]["seconds"])


def test_the_page_shows_them(server, page):
    page.goto(server.url)
    expect(page.locator(".ranking thead th")).to_contain_text(["Score", "ctr", "cvr", "seconds"])


def test_each_is_calibrated_by_its_own_labels_and_the_others_keep_theirs(bundle, expected, tmp_path, capsys):
    random, table = np.random.default_rng(0), tmp_path / "rows.csv"
    clicked, bought = random.random((2, 2000)) < [[0.6], [0.8]]
    rows = pl.DataFrame({"item_id": ITEMS * 50, "clicked": clicked, "label_cvr": bought})
    rows = rows.with_columns(pl.when("clicked").then("label_cvr"), user_id=52, gender=2, hist_item_id=pl.lit("34|64"))
    rows.write_csv(table)

    def calibrated(source, name, *labels):
        main(["calibrate", str(source.path), str(table), "--out", str(tmp_path / name), *labels])
        made = Bundle.open(tmp_path / name)
        assert made.manifest.weights_digest == bundle.manifest.weights_digest
        return made, Model(made).predict(REQUEST)["outputs"]

    one, outputs = calibrated(bundle, "one")
    assert f"After, on these {clicked.sum():,} rows for cvr" in capsys.readouterr().out
    assert outputs["cvr"].mean() == pytest.approx(bought[clicked].mean(), abs=0.01)
    assert_outputs(outputs, np.stack([expected[:, 0], outputs["cvr"], expected[:, 2]], 1))
    both, later = calibrated(one, "both", "--label", "ctr=clicked")
    assert later["ctr"].mean() == pytest.approx(clicked.mean(), abs=0.01)
    assert later["cvr"].tolist() == outputs["cvr"].tolist()
    assert len({each.manifest.model_version for each in (bundle, one, both)}) == 3
    main(["inspect", str(both.path)])
    assert "a probability, calibrated on 2,000 labelled rows" in capsys.readouterr().out
    for labels, message in [
        (["--label", "seconds=clicked"], "'seconds' is not one of the model's probabilities, which are: ctr, cvr"),
        (["--label", "clicked", "--label", "ctr=label_cvr"], "one column for each output"),
    ]:
        with pytest.raises(SystemExit, match=message):
            calibrated(bundle, "none", *labels)


def test_a_negative_rate_must_name_its_output():
    assert corrections(1, OUTPUTS) == {}
    assert {role: each.shifts for role, each in corrections({"cvr": 0.1}, OUTPUTS).items()} == {
        "calibration/cvr": [pytest.approx(np.log(0.1))]
    }
    for rate in (0.1, {"seconds": 0.1}):
        with pytest.raises(DinserveError, match="probabilities are: ctr, cvr"):
            corrections(rate, OUTPUTS)
