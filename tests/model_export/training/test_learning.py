"""Each technique learns a signal that was planted for it, and which the model without it can't."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dinexport.evaluation import evaluate
from dinexport.nn.activations import Dice
from dinexport.nn.cpu_training import Linear
from dinexport.nn.sequence_encoders import Convolutions, OneHistory, Transformer
from dinexport.training import trainer
from dinexport.training.data.designing import prepare
from dinexport.training.objective import Objective, build_model
from dinexport.training.optimiser import Optimiser
from dinexport.training.resuming import Checkpoint, fingerprint
from dinserve.errors import TrainingError
from tests.model_export.training.logs import DAY, FIRST_DAY, clicks, config_of, impressions, trained, write
from tests.models import randomized

LONGER = {"epochs": 6, "patience": 6, "decay": 0.9, "for_new_users": False}


def auc(folder, **settings):
    _, labels, scores = trained(folder, **{"training": LONGER} | settings)
    return evaluate(labels, scores)["auc"]


def after_one_event(folder, logits_of, **columns):
    """Each user has one row, with an item below 4, after events of their own. `columns` are [users, events]."""
    log, random = impressions(count := len(columns["time"]), 1, 4)
    log |= {"user": np.arange(count), "click": clicks(random, logits_of(log["item"]))}
    columns["time"] = log["time"][:, None] - columns["time"]
    events = {name: each.ravel() for name, each in columns.items()}
    write(folder, log=log, past=events | {"user": log["user"].repeat(columns["time"].shape[1])})


def test_attention_finds_the_candidate_in_the_history_and_a_hit_feature_does_too(tmp_path):
    past = np.random.default_rng(1).integers(4, size=(5000, 2))
    after_one_event(tmp_path, lambda items: 6 * (past == items[:, None]).any(1) - 3, item=past, time=past * 0 + 60)
    events = [{"file": "past.csv"}]
    assert auc(tmp_path, events=events) > 0.85
    for gives in ("id", "value"):
        assert auc(tmp_path, events=events, model="palm", hits={"seen": {"key": "item", "gives": gives}}) > 0.9
    assert auc(tmp_path, events=events, model="palm") < 0.6


def test_time_aware_attention_tells_recent_entries_from_old_ones(tmp_path):
    recent = np.random.default_rng(1).random((4000, 1)) < 0.5
    after_one_event(tmp_path, lambda _: 6 * recent[:, 0] - 3, item=recent * 0, time=np.where(recent, 60, 9 * DAY))
    assert auc(tmp_path, events=[{"file": "past.csv"}], history={"time_aware": True}) > 0.9
    assert auc(tmp_path, events=[{"file": "past.csv"}]) < 0.6


@pytest.mark.parametrize(
    ("action", "model", "lesser"), [("not_clicked", "fb-palm", "din"), ("hotel", "gla", "fb-palm")]
)
def test_what_was_passed_over_and_what_was_done_elsewhere(tmp_path, action, model, lesser):
    kinds = np.random.default_rng(1).integers(2, size=(4000, 1))
    after_one_event(tmp_path, lambda _: 6 * kinds[:, 0] - 3, item=kinds, time=kinds * 0 + 60)
    write(tmp_path, items={"item": range(4), "kind": range(4)}, same={"user": range(4000), "item": 3, "time": 0})
    events = [{"file": "same.csv", "action": each} for each in ("clicked", "not_clicked")]
    shared = {"events": [*events, {"file": "past.csv", "action": action}], "items": {"file": "items.csv"}}
    assert auc(tmp_path, model=model, features={"kind": "id"}, **shared) > 0.9
    assert auc(tmp_path, model=lesser, features={"kind": "id"}, **shared) < 0.6


@pytest.mark.parametrize(("action", "windows"), [("clicked", [1]), ("hotel", [2])])
def test_the_transformer_and_the_convolutions_read_order(tmp_path, action, windows):
    first = np.random.default_rng(1).integers(2, size=(5000, 1))
    after_one_event(tmp_path, lambda _: 6 * first[:, 0] - 3, item=np.c_[first, 1 - first], time=first * 0 + [90, 60])
    write(tmp_path, items={"item": range(4), "kind": range(4)}, same={"user": range(5000), "item": 3, "time": 0})
    events = [{"file": "same.csv", "action": each} for each in ("clicked", "not_clicked")]
    shared = {"events": [*events, {"file": "past.csv", "action": action}], "items": {"file": "items.csv"}}
    shared |= {"features": {"kind": "id"}, "network": {"convolutions": windows}}
    assert auc(tmp_path, model="gla", **shared) > 0.9
    assert auc(tmp_path, model="fb-palm", **shared) < 0.6


def test_vectors_describe_items_that_training_never_saw(tmp_path):
    log, random = impressions(4000, 50, 200)
    log["item"] += 200 * (log["time"] >= FIRST_DAY + 4 * DAY)
    vectors = random.normal(size=(400, 2)).round(3)
    log["click"] = clicks(random, 4 * vectors[log["item"], 0])
    write(tmp_path, log=log, vectors={"item": range(400), "vector": [f"{one} {other}" for one, other in vectors]})
    for trainable in (False, True):
        given = {"file": "vectors.csv", "trainable": trainable}
        model, labels, scores = trained(tmp_path, item_vectors=given, training=LONGER)
        assert evaluate(labels, scores)["auc"] > 0.85
        assert np.allclose(model.tables["item_vector"][1:-1].detach(), vectors, atol=1e-6) != trainable
    assert auc(tmp_path) < 0.6


def test_neighbours_describe_an_item_that_was_shown_once(tmp_path):
    """A visit has a popular item, and a rare one that is liked as that one is. Only rare ones are tested."""
    random, visits = np.random.default_rng(0), np.arange(2000)
    popular, times = random.integers(6, size=2000), FIRST_DAY + visits * 100
    log = {"user": np.r_[visits, visits, 5000 + visits], "item": np.r_[popular, 10 + visits, 10 + visits]}
    log["time"] = np.r_[times, times + 1, FIRST_DAY + 4 * DAY + visits * 80]
    write(tmp_path, log=log | {"click": clicks(random, np.tile(popular % 2 * 3 - 1.5, 3))})
    rare_ids_unknown = {"model": "palm", "features": {"item": {"min_count": 2}}}
    assert auc(tmp_path, neighbours={}, **rare_ids_unknown) > 0.75
    assert auc(tmp_path, **rare_ids_unknown) < 0.6


@pytest.fixture
def plain_log(tmp_path):
    log, random = impressions(3000, 60, 300)
    write(tmp_path, log=log | {"click": clicks(random, log["item"] % 3 - 3.0), "kind": log["user"] % 5})
    return tmp_path


def test_the_category_loss_learns_from_the_history_and_never_sees_its_target(tmp_path):
    past = np.random.default_rng(1).integers(4, size=(3000, 1))
    after_one_event(tmp_path, lambda items: 12 * (past[:, 0] == items) - 6, item=past, time=past * 0 + 60)
    config = config_of(events=[{"file": "past.csv"}], network={"category_loss": "item"}, training=LONGER)
    running = trainer.Trainer(config, dataset := prepare(config, tmp_path), 0)
    running.fit()
    batch = dataset.batch(dataset.splits.test, torch.device("cpu"))
    labels = torch.tensor(dataset.events.labels[dataset.splits.test]).float()
    on_clicks, on_others = (running._objective._category_loss("item", batch, each) for each in (labels, 1 - labels))
    assert on_clicks < 0.5 * math.log(4) and on_others > math.log(4)


def test_the_regulariser_is_the_papers_and_touches_only_the_batchs_rows(plain_log):
    config = config_of(training={"regularisation": 0.5})
    dataset = prepare(config, plain_log)
    model, counts = build_model(config, dataset).train(), dataset.coded.counts["item"]
    table, rows = model.tables["item"], dataset.splits.train[-5:]
    everything = dataset.batch(dataset.splits.train, torch.device("cpu"))
    used = [everything.values["item"], *(ids[:n] for ids, n in zip(*(p["hist_item"] for p in everything), strict=True))]
    assert np.array_equal(torch.cat(used).bincount(minlength=len(counts)), counts)

    optimiser, before = (
        Optimiser(Objective(model, config, dataset), model, {"item": counts}, config.training),
        table.clone(),
    )
    (model(dataset.batch(rows, torch.device("cpu")), ragged=True).sum() * 0).backward()
    distinct = torch.cat([numbers for numbers, _ in model.looked_up["item"]]).unique().long()
    (expected,) = torch.autograd.grad(
        (0.5 * table[distinct].square().sum(1) / torch.tensor(counts)[distinct]).sum(), table
    )
    optimiser.step(0, 0, optimiser.row_gradients())
    torch.testing.assert_close(optimiser.state_dict()["moments"]["item"][:, 0], 0.1 * expected, atol=1e-9, rtol=1e-5)
    assert (table != before).any(1).nonzero()[:, 0].tolist() == distinct.tolist()


def test_down_sampled_training_still_gives_probabilities(tmp_path):
    log, random = impressions(30_000, 9000, 6)
    write(tmp_path, log=log | {"click": clicks(random, log["item"] % 3 - 3.5)})
    _, labels, scores = trained(tmp_path, model="palm", training=LONGER | {"negative_rate": 0.1, "batch_size": 64})
    assert evaluate(labels, scores)["predicted_over_observed"] == pytest.approx(1, abs=0.15)


def test_a_seed_reproduces_and_an_interrupted_run_ends_the_same(plain_log, monkeypatch):
    config = config_of(training={"epochs": 3, "patience": 3, "negative_rate": 0.7})
    dataset = prepare(config, plain_log)
    whole = trainer.Trainer(config, dataset, 1)
    expected = whole.fit().state_dict()
    assert not torch.equal(trainer.Trainer(config, dataset, 2).fit().tables["item"], expected["_tables.0"])

    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    checkpoint = Checkpoint(plain_log / "checkpoint.pt", fingerprint(config, dataset, 1))

    class Interrupted(trainer.Trainer):
        def _step(self, *arguments):
            loss = super()._step(*arguments)
            if self.progress.steps == whole.progress.steps // 2:
                raise KeyboardInterrupt
            return loss

    with pytest.raises(KeyboardInterrupt):
        Interrupted(config, dataset, 1, checkpoint).fit()
    resumed = trainer.Trainer(config, dataset, 1, checkpoint)
    assert resumed.progress.batches > 0 and len(resumed.progress.epochs) == 1
    torch.testing.assert_close(resumed.fit().state_dict(), expected, rtol=0, atol=0)
    assert [each["validation"] for each in resumed.progress.epochs] == [
        each["validation"] for each in whole.progress.epochs
    ]
    with pytest.raises(TrainingError, match="other data, settings or seed"):
        Checkpoint(checkpoint.path, fingerprint(config, dataset, 2)).load()


def test_training_stops_early_and_keeps_the_best_epoch(plain_log):
    config = config_of(training={"epochs": 30, "decay": 1, "regularisation": 0})
    running = trainer.Trainer(config, dataset := prepare(config, plain_log), 0)
    model, rows, progress = running.fit(), dataset.splits.validation, running.progress
    assert len(progress.epochs) == progress.best_epoch + 2 < 30
    kept = evaluate(dataset.events.labels[rows], trainer.predict(model, dataset, rows)[:, 0])["logloss"]
    assert kept == min(each["validation"]["logloss"] for each in progress.epochs)


@settings(max_examples=20)
@given(st.sampled_from([2, 7, 50, 1029]), st.integers(1, 110), st.integers(1, 110))
def test_the_cpu_forms_give_torchs_own_gradients(rows, inputs, units):
    def results(threads):
        torch.manual_seed(0)
        layer = randomized(torch.nn.Sequential(Linear(inputs, units), Dice(units, eps=1e-2))).train()
        x, weights = torch.randn(rows, inputs, requires_grad=True), torch.randn(rows, units) / rows**0.5
        with trainer.threads(threads):
            ((out := layer(x)) * weights).sum().backward()
        assert ("Mul" in out.grad_fn.name()) == (threads == 2)
        return (
            out,
            x.grad,
            [each.grad for each in layer.parameters()],
            layer[1].bn.running_mean,
            layer[1].bn.running_var,
        )

    torch.testing.assert_close(results(1), results(2), atol=3e-4, rtol=1e-3)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.booleans())
@torch.no_grad()
def test_no_padding_and_no_other_history_leaks_through_an_encoder(lengths, convolves):
    encoder = randomized(Convolutions(5, [1, 2, 5]) if convolves else Transformer(5, 2, 40))
    keys, owners = torch.randn(sum(lengths), 5), torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    for together, own in zip(
        torch.stack(encoder.over_ragged(keys, owners)).split(lengths, 1), keys.split(lengths), strict=True
    ):
        if len(own):
            torch.testing.assert_close(together, OneHistory(encoder)(own), atol=1e-4, rtol=1e-4)
