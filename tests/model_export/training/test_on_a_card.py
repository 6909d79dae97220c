"""A card runs plain torch under autocast, where a CPU has kernels. Every model must train alike on both paths."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from dinexport.training.data.designing import prepare
from dinexport.training.models import MODELS
from dinexport.training.objective import Objective, build_model
from dinexport.training.trainer import Trainer
from tests.model_export.training.logs import clicks, config_of, impressions, write

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    log, random = impressions(240, 8, 12, days=4)
    click, items = clicks(random, log["item"] % 3 - 1.0), np.arange(12)
    log |= {"click": click, "buy": click * random.integers(2, size=240), "weight": 1 + random.random(240)}
    write(
        folder := tmp_path_factory.mktemp("log"),
        log=log | {"price": random.random(240)},
        items={"item": items, "kind": items % 5, "tags": [f"{each % 3}|{each % 7}" for each in items]},
        vectors={"item": items, "x": random.random(12), "y": random.random(12)},
    )
    return folder


def with_everything(name):
    has_history, number = bool(MODELS[name].needs.histories), list(MODELS).index(name)
    network = {"width": 25, "attention": [27, 9], "head": [30, 9], "softmax": name != "din", "maps": [9, 3]}
    network |= {"crosses": [["user", "item"]], "cross_rows": 50, "multi_task": ["mmoe", "esmm"][number % 2]}
    return config_of(
        model=name,
        log={"weight": "weight"},
        labels={"buy": {}},
        items={"file": "items.csv"},
        item_vectors={"file": "vectors.csv", "trainable": True},
        features={"user": "id", "kind": {"width": 3}, "tags": "ids", "price": "number"},
        hits={"liked": {"key": "kind"}},
        history={"time_aware": has_history, "max_length": 6, "cross_max_length": 6},
        network=network | {"category_loss": "kind" if has_history else None},
        training={"batch_size": 50, "negative_rate": 0.8, "for_new_users": True},
    )


def without_kernels(monkeypatch):
    """They are for one thread of a CPU."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


class NothingOnTheDefaultDevice(TorchFunctionMode):
    """With `meta` as that device, the CPU stands for a card, and `meta` for the CPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        assert not getattr(result, "is_meta", False), f"{function.__name__} wasn't told the device"
        return result


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_in_bfloat16_with_all_its_tensors_on_the_card(folder, hardware, monkeypatch, name):
    without_kernels(monkeypatch)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda *_, **__: None)
    dataset = prepare(config := with_everything(name), folder)
    trainer = Trainer(config, dataset, 0)
    with NothingOnTheDefaultDevice(), torch.device("meta"):
        model = trainer.fit()
    assert trainer.card and trainer.mixed and trainer.progress.steps > 1
    assert all(each.dtype == torch.float32 and each.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_the_kernels_give_plain_torchs_loss_and_gradients(folder, monkeypatch, name):
    dataset = prepare(config := with_everything(name), folder)
    torch.manual_seed(0)
    objective, rows = Objective(model := build_model(config, dataset), config, dataset), dataset.splits.train
    for each in objective.parameters():
        torch.nn.init.normal_(each, std=0.2)

    def loss_and_gradients(mixed=False):
        model.looked_up.clear()
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            loss, _ = objective(dataset.batch(rows, CPU), torch.tensor(dataset.targets(rows)), None, torch.zeros(1))
        leaves = [*objective.parameters(), *(each for used in model.looked_up.values() for _, each in used)]
        return loss, torch.cat([each.flatten() for each in torch.autograd.grad(loss, leaves, materialize_grads=True)])

    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    by_kernels = loss_and_gradients()
    without_kernels(monkeypatch)
    torch.testing.assert_close(by_kernels, loss_and_gradients(), atol=1e-5, rtol=1e-3)
    loss, gradients = loss_and_gradients(mixed=True)
    assert loss.item() == pytest.approx(by_kernels[0].item(), rel=0.02)
    assert torch.cosine_similarity(gradients, by_kernels[1], 0) > 0.95


@pytest.mark.parametrize("name", ["din", "dien", "dsin"])
def test_the_candidate_is_looked_up_before_its_history(folder, name):
    """The optimiser knows it by that, when it has histories teach the item table less."""
    dataset = prepare(config := with_everything(name), folder)
    (model := build_model(config, dataset)).in_training(batch := dataset.batch(dataset.splits.train, CPU))
    assert torch.equal(model.looked_up["item"][0][0], batch.values["item"])
