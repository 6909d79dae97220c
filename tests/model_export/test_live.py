"""Exporting from a model in the real DeepCTR-Torch, on configurations beyond the reference cases."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

from dinexport import ExportError, export_model
from dinserve.bundle import Bundle
from dinserve.errors import InvalidRequest
from dinserve.model import Model
from loadtest.deepctr import DIN, DenseFeat, SparseFeat, VarLenSparseFeat, randomize
from tests.models import assert_close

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


@pytest.mark.parametrize("seed", range(len(ACTIVATIONS)))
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
        model = Model(bundle, attention)
        for length in range(7):
            request, rows = random_rows(rng, length)
            assert_close(model.predict(json.dumps(request).encode())["scores"], din.predict(rows)[:, 0])

    request["candidates"]["hist_user"][2].pop()
    with pytest.raises(InvalidRequest, match=r"hist_user: expected as many ids as hist_\w+"):
        model.predict(json.dumps(request).encode())


def test_a_model_that_computes_something_else_is_refused(tmp_path):
    din = random_din(0)
    din.dnn.register_forward_hook(lambda module, inputs, output: output * 1.01)
    with pytest.raises(ExportError, match="computes something"):
        export_model(din, tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_another_kind_of_model_is_refused(tmp_path):
    with pytest.raises(ExportError, match=r"expected a DeepCTR-Torch DIN, got .*Linear"):
        export_model(nn.Linear(1, 1), tmp_path)
