"""Exporting from a model in the real DeepCTR-Torch, on configurations beyond the reference cases."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

from dinexport import ExportError, export_model
from dinserve.bundle.reader import Bundle
from dinserve.errors import InvalidRequest
from dinserve.scoring.model import Model
from loadtest.peers.deepctr import DIN, DenseFeat, SparseFeat, VarLenSparseFeat, randomize
from tests.models import assert_close, on_cpu

ACTIVATIONS = ["Dice", "PReLU", "linear", "sigmoid", nn.Tanh, nn.LeakyReLU, nn.ELU, "relu"]


def random_din(seed):
    """Shuffled columns in random groups, with lengths that are shared, absent, or a pooled column's."""
    draw = random.Random(seed)

    def sparse(name, table=None):
        size = {"item": (90, 7), "shop": (20, "auto"), "tag": (15, 3), "user": (30, 5)}[table or name]
        return SparseFeat(name, *size, embedding_name=table, group_name=draw.choice("xyz"))

    columns = [
        *map(sparse, ["item", "shop", "user"]),
        sparse("last_item", "item"),
        DenseFeat("price"),
        DenseFeat("vector", 3),
        VarLenSparseFeat(sparse("hist_item", "item"), 6, length_name="length"),
        VarLenSparseFeat(sparse("hist_shop", "shop"), 6, length_name=draw.choice([None, "length"])),
        VarLenSparseFeat(sparse("tags", "tag"), 9, draw.choice(["sum", "mean"]), "tags_length"),
        VarLenSparseFeat(sparse("genres", "tag"), 4, draw.choice(["sum", "mean", "max"])),
        VarLenSparseFeat(sparse("hist_user", "user"), 6, "mean", "length"),  # Pooled, whatever its name.
    ]
    if seed % 2:
        columns.append(columns[2])
    draw.shuffle(columns)
    model = DIN(
        columns,
        ["shop", "item"],
        dnn_use_bn=draw.random() < 0.5,
        dnn_hidden_units=[draw.randint(1, 40) for _ in range(draw.randint(1, 3))],
        dnn_activation=draw.choice(ACTIVATIONS[1:]),
        att_hidden_size=[draw.randint(1, 40) for _ in range(draw.randint(1, 3))],
        att_activation=ACTIVATIONS[seed],
        att_weight_normalization=seed % 3 == 0,
        dnn_dropout=0.3,
    )
    randomize(model)
    return model


def random_rows(rng, length, count=6):
    """A request, and the same as the framework's `predict` takes it."""
    history = {"hist_item": rng.integers(0, 90, length).tolist(), "hist_shop": rng.integers(0, 20, length).tolist()}
    sizes = {"item": 90, "shop": 20, "user": 30, "last_item": 90}
    candidates = {name: rng.integers(0, size, count).tolist() for name, size in sizes.items()}
    candidates |= {
        "price": rng.normal(size=count).tolist(),
        "vector": rng.normal(size=(count, 3)).tolist(),
        "tags": [rng.integers(0, 15, rng.integers(0, 10)).tolist() for _ in range(count)],
        "genres": [rng.integers(1, 15, rng.integers(1, 5)).tolist() for _ in range(count)],
        "hist_user": rng.integers(0, 30, (count, length)).tolist(),
    }
    rows = candidates | {name: [ids] * count for name, ids in history.items()}
    rows |= {"length": [length] * count, "tags_length": [len(ids) for ids in rows["tags"]]}
    for name, size in {"hist_item": 6, "hist_shop": 6, "hist_user": 6, "tags": 9, "genres": 4}.items():
        rows[name] = [ids + [0] * (size - len(ids)) for ids in rows[name]]
    return {"history": history, "candidates": candidates}, {name: np.array(each) for name, each in rows.items()}


@pytest.mark.parametrize("seed", [0, 1, 4, 5, 6])
def test_scores_match_the_frameworks_predict(tmp_path, seed):
    din = random_din(seed)
    random_state = torch.get_rng_state()
    version = export_model(din, tmp_path)
    assert all(module.training for module in din.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    bundle, rng = Bundle.open(tmp_path), np.random.default_rng(seed)
    assert (bundle.manifest.model_version, bundle.manifest.verified_against) == (
        version,
        "the live DeepCTR-Torch model",
    )
    for attention in ("fused", "onnx"):
        model = on_cpu(bundle, attention)
        for length in range(7):
            request, rows = random_rows(rng, length)
            assert_close(model.predict(json.dumps(request).encode())["scores"], din.predict(rows)[:, 0])

    request["candidates"]["hist_user"][2].pop()
    with pytest.raises(InvalidRequest, match=r"candidates\[2\]: hist_\w+, hist_user share a length"):
        model.predict(json.dumps(request).encode())
    request["candidates"]["hist_user"][2] = None
    assert model.predict(json.dumps(request).encode())["degraded"]["null:hist_user"] == [2]


def test_a_model_of_no_framework_needs_an_example(tmp_path):
    with pytest.raises(ExportError, match="give example="):
        export_model(nn.Linear(1, 1), tmp_path)


def small_din(*more_columns, **options):
    history = VarLenSparseFeat(SparseFeat("hist_item", 30, embedding_name="item"), 5, length_name="length")
    model = DIN([SparseFeat("item", 30), history, *more_columns], ["item"], dnn_hidden_units=[9], **options)
    randomize(model)
    return model


@pytest.mark.parametrize("column", [DenseFeat("length"), SparseFeat("length", 6)])
def test_a_length_that_is_also_a_feature_is_derived(tmp_path, column):
    din = small_din(column)
    export_model(din, tmp_path)
    request = {"user": {"length": 1}, "history": {"hist_item": [4, 5, 6]}, "candidates": {"item": [7]}}
    reply = Model(Bundle.open(tmp_path)).predict(json.dumps(request).encode())
    rows = {"item": np.array([7]), "hist_item": np.array([[4, 5, 6, 0, 0]]), "length": np.array([3])}
    assert_close(reply["scores"], din.predict(rows)[:, 0])
    assert reply["ignored"] == ["length"]


def test_a_model_that_saturates_on_made_up_numbers_needs_real_ones(tmp_path):
    din = small_din(DenseFeat("year"))
    with torch.no_grad():
        din.dnn.linears[0].weight[:, -1] = -din.dnn_linear.weight[0].sign() * 0.5
        din.dnn.linears[0].bias -= 200 * din.dnn.linears[0].weight[:, -1]
    with pytest.warns(UserWarning, match="unverified"):
        export_model(din, tmp_path / "bundle")
    assert Bundle.open(tmp_path / "bundle").manifest.verified_against is None

    rows = {"item": [7], "hist_item": [[4, 5, 6, 0, 0]], "length": [3], "year": [200]}
    scores = din.predict({name: np.array(each) for name, each in rows.items()}).tolist()
    request = {"history": {"hist_item": [4, 5, 6]}, "candidates": {"item": [7], "year": [200]}}
    (tmp_path / "real.jsonl").write_text(json.dumps({"request": request, "scores": scores}))
    export_model(din, tmp_path / "bundle", check=tmp_path / "real.jsonl")
    verified = Bundle.open(tmp_path / "bundle").manifest.verified_against
    assert verified == "the scores in real.jsonl, with histories of up to 3 entries"


def test_a_din_that_computes_something_else_keeps_its_own_graph(tmp_path):
    din = small_din(DenseFeat("price"))
    din.register_forward_pre_hook(lambda _, rows: torch.cat([rows[0][:, :-1], rows[0][:, -1:].clamp(0, 5)], 1))
    with pytest.raises(ExportError, match="computes something"):
        export_model(din, tmp_path / "bundle", onnx=tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())

    export_model(din, tmp_path)
    served = Model(Bundle.open(tmp_path))
    reply = served.predict({"history": {"hist_item": [4, 5]}, "candidates": {"item": [7], "price": [9]}})
    rows = {"item": [7], "hist_item": [[4, 5, 0, 0, 0]], "length": [2], "price": [9]}
    assert_close(reply["scores"], din.predict({name: np.array(each) for name, each in rows.items()})[:, 0])
    assert len(served.features.graph.units) == 1


def test_overflow_does_not_hide_behind_a_sigmoid(tmp_path):
    din = small_din(DenseFeat("vector", 2), dnn_activation="sigmoid")
    with torch.no_grad():
        din.dnn.linears[0].weight[:, -2:] = 2
    export_model(din, tmp_path)
    with pytest.raises(InvalidRequest, match="isn't finite"):
        Model(Bundle.open(tmp_path)).predict(b'{"candidates": {"item": [7], "vector": [[3e38, -3e38]]}}')
