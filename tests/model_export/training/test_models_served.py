"""Each model is served with every kind of feature, from the same raw requests, and scores as it does in torch."""

import json

import numpy as np
import pytest
import torch

from dinexport.training.data.designing import prepare
from dinexport.training.data.raw_rows import raw_request
from dinexport.training.exporting import write_trained
from dinexport.training.trainer import Trainer
from dinserve.scoring.model import Model
from tests.model_export.training.logs import clicks, config_of, impressions, write

SETTINGS = {
    "items": {"file": "items.csv"},
    "item_vectors": {"file": "vectors.csv"},
    "neighbours": {"count": 3},
    "features": {"user": {"width": 32}, "kind": {"width": 3}, "tags": "ids", "price": "number", "hour": "buckets"},
    "hits": {"liked": {"key": "kind"}, "watched": {"key": "item", "gives": "value"}},
    "training": {"negative_rate": 0.7},
}
CROSSES = {"crosses": [["user", "item"], ["liked_hit", "hour", "kind"]], "cross_rows": 5000, "ftrl": {"l1": 0}}
MMOE, ESMM = {"multi_task": "mmoe", "experts": 2}, {"multi_task": "esmm"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The test period has new users and new items."""
    log, random = impressions(1200, 40, 30)
    log["user"][-60:] += 20
    log["item"][-100:] += 5
    click, items = clicks(random, log["item"] % 3 - 1.0), np.arange(35)
    log |= {"click": click, "buy": click * clicks(random, log["item"] % 2 - 0.5)}
    write(
        folder := tmp_path_factory.mktemp("log"),
        log=log | {"price": random.random(1200), "hour": log["time"] // 3600 % 24},
        items={"item": items, "kind": items % 5, "tags": [f"{each % 3}|{each % 7}" for each in items]},
        vectors={"item": items, "x": random.random(35), "y": random.random(35)},
    )
    return folder


@pytest.mark.parametrize(
    ("name", "network"),
    [
        ("ftrl", CROSSES),
        ("wide-deep", CROSSES | ESMM),
        ("deepfm", MMOE),
        ("dcn", {"cross_version": 1}),
        ("xdeepfm", {"maps": [4, 3]}),
        ("pnn", {}),
        ("autoint", {"interacting_layers": 1}),
        ("fgcnn", {"filters": [2], "new_maps": 1}),
        ("din", ESMM),
    ],
)
def test_a_model_is_served_exactly(folder, tmp_path, name, network):
    labels = {"buy": {}} if "multi_task" in network else {}
    config = config_of(model=name, network=network, labels=labels, history={"time_aware": name == "din"}, **SETTINGS)
    model = Trainer(config, dataset := prepare(config, folder), 0).fit()
    rows = dataset.splits.test[::4]
    requests = [raw_request(config, dataset, row) for row in rows]
    bundle = write_trained(model, dataset, tmp_path / "bundle", name, {rows[0]: requests[0]}, dataset.coded.items)

    served = Model(bundle)
    replies = [served.predict(json.dumps(each).encode()) for each in requests]
    expected = model(dataset.batch(rows, torch.device("cpu"))).sigmoid().detach().numpy()
    assert np.ptp(expected, axis=0).min() > 1e-3
    np.testing.assert_allclose([each["scores"][0] for each in replies], expected[:, 0], atol=1e-5)
    assert served.features.user == ("user",)
    assert served.features.seen == dataset.features.seen
    if labels:
        outputs = {name: np.ravel([each["outputs"][name] for each in replies]) for name in replies[0]["outputs"]}
        np.testing.assert_allclose(outputs["buy"], expected[:, 1], atol=1e-5)
        if network["multi_task"] == "esmm":
            np.testing.assert_allclose(outputs["buy"], outputs["click"] * outputs.pop("buy_given_click"), atol=1e-6)
        assert list(outputs) == ["click", "buy"]
    if name == "din":
        assert served.features.attention and not served.features.graph
