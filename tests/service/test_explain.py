"""Attention weights, ranking and calibration."""

import json

import numpy as np
import polars as pl
import pytest

from dinexport.export.checkpoint import export_checkpoint
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.errors import InvalidRequest
from dinserve.kernels.simd import HAS_BF16
from dinserve.scoring.model import Model
from dinserve.scoring.sampling import RequestSampler
from tests.cases import DICE, SYNTHETIC_CASES, case_folder, case_lines
from tests.models import assert_close, assert_weights_give_the_interest, on_cpu, shop_request


@pytest.mark.parametrize("attention", ["fused", "onnx"])
@pytest.mark.parametrize("case", SYNTHETIC_CASES)
def test_the_weights_give_the_interest_behind_the_score(case_bundle, case, attention):
    model = on_cpu(bundle := Bundle.open(case_bundle(case)), attention)
    requests = [line["request"] for line in case_lines(case)]
    longer = requests[5] | {"history": {name: each[:2] + each for name, each in requests[5]["history"].items()}}
    for request in [*requests, longer]:
        assert_weights_give_the_interest(bundle, model, request)


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bfloat16 dot products")
def test_bf16_scores_are_explained_in_bf16(shop):
    model = Model(shop.bundle, CpuEngine(shop.bundle.network(), precision="bf16"))
    assert_weights_give_the_interest(shop.bundle, model, shop_request())


@pytest.mark.skipif(not HAS_BF16, reason="this CPU has no bfloat16 dot products")
def test_an_engine_with_no_fused_unit_is_held_to_fp32(shop):
    assert CpuEngine(shop.bundle.network(), "onnx", "bf16").precision == "fp32"


def test_explain_over_http_is_predict_with_weights(shop, serve):
    client, request = serve(shop.bundle.path).client, shop_request() | {"top_k": 1}
    explained = client.post("/explain", json=request).json()
    (unit,) = explained.pop("attention").values()
    del explained["values"]
    assert explained == client.post("/predict", json=request).json()
    assert unit["features"] == ["hist_item_id", "hist_cate_id"] and unit["padding"] == [0, 0, 0]
    assert_close(np.sum(unit["weights"], axis=1), [1, 1, 1])
    assert client.post("/explain", json={"candidates": []}).json()["attention"]["interest"]["weights"] == []
    refused = client.post("/explain", json=RequestSampler(shop.torch_model.features).request(1000, 1000))
    assert refused.status_code == 422 and "limit of 1000000 weights" in refused.text


def test_ranking(shop):
    model, request = Model(shop.bundle), shop_request()
    request["candidates"] = {name: each * 2 for name, each in request["candidates"].items()}

    def predict(**keys):
        return model.predict(json.dumps(request | keys).encode())

    scores = predict()["scores"]
    assert predict(alpha=2, bids=None, top_k=None).keys() == {"scores", "model_version"}
    best = int(scores.argmax())
    assert predict(top_k=2)["order"].tolist() == [best, best + 3]
    assert (
        "ecpm" not in predict(top_k=2) and len(predict(top_k=99)["order"]) == 6 and not len(predict(top_k=0)["order"])
    )

    bids = [1, 0, 2.5, 1, 7, 0]
    reply = predict(bids=bids, alpha=0.5)
    assert np.array_equal(reply["scores"], scores)
    np.testing.assert_allclose(reply["ecpm"], 1000 * np.sqrt(scores) * bids, rtol=1e-6)
    assert reply["order"].tolist() == sorted(range(6), key=lambda at: -reply["ecpm"][at])
    assert predict(bids=bids, alpha=0, top_k=4)["order"].tolist() == [4, 2, 0, 3]
    np.testing.assert_allclose(predict(bids=bids)["ecpm"], 1000 * scores * bids, rtol=1e-6)
    for keys in [{"bids": [1]}, {"bids": [-1] * 6}, {"bids": [None] * 6}, {"alpha": -1}, {"top_k": 1.5}, {"top_k": -1}]:
        with pytest.raises(InvalidRequest, match=f"^{next(iter(keys))}"):
            predict(**keys)


def test_a_negative_rate_is_undone_and_calibrating_replaces_it(tmp_path, capsys):
    folder, lines = case_folder(DICE), case_lines(DICE)
    options = {"check": folder / "requests.jsonl", "negative_rate": 0.1}
    bundle = export_checkpoint(folder / "whole_model.pt", None, tmp_path / "1", **options)
    assert bundle.manifest.verified_against
    assert 1 / (1 + np.exp(-bundle.calibrations()[0](np.zeros(1)))) == pytest.approx(0.0909, abs=1e-4)
    model, raw = Model(bundle), np.array(lines[5]["scores"])
    assert_close(model.predict(json.dumps(lines[5]["request"]).encode())["scores"], raw / (raw + (1 - raw) / 0.1))

    random = np.random.default_rng(0)
    table = {name: random.integers(size, size=40_000) for name, size in {"item_id": 200, "cate_id": 25}.items()}
    table |= {"user_id": table["item_id"] // 2, "gender": table["item_id"] % 3, "price": random.normal(size=40_000)}
    request = {
        "history": {"hist_item_id": [5], "hist_cate_id": [5]},
        "candidates": {k: v[:9000].tolist() for k, v in table.items()},
    }
    pl.DataFrame(table).with_columns(hist_item_id=5, hist_cate_id=5).write_csv(rows := tmp_path / "rows.csv")
    main(["score", str(bundle.path), str(rows), "--out", str(tmp_path / "scores.parquet")])
    before = pl.read_parquet(tmp_path / "scores.parquet")["score"].to_numpy()
    truth = 0.05 + 0.8 * before**0.5
    with pytest.raises(SystemExit, match="has no labels"):
        main(["calibrate", str(bundle.path), str(rows), "--out", str(tmp_path / "2")])
    pl.read_csv(rows).with_columns(label=random.random(40_000) < truth).write_csv(rows)
    main(["calibrate", str(bundle.path), str(rows), "--out", str(tmp_path / "2")])
    main(["inspect", str(tmp_path / "2")])
    assert "calibrated on 40,000 labelled rows" in capsys.readouterr().out

    reply = Model(Bundle.open(tmp_path / "2")).predict(json.dumps(request).encode())
    assert reply["model_version"] != bundle.manifest.model_version
    assert np.abs(reply["scores"] - truth[:9000]).mean() < 0.01 < np.abs(before - truth).mean() / 10
    assert np.diff(reply["scores"][before[:9000].argsort()]).min() > -1e-6
