import numpy as np
import pytest
import torch

from dinexport.training.data.designing import prepare
from dinexport.training.data.raw_rows import raw_request
from dinexport.training.exporting import write_trained
from dinexport.training.objective import build_model
from dinexport.training.trainer import threads
from tests.model_export.training.logs import clicks, config_of, impressions, write

CPU, LONGEST = torch.device("cpu"), 9


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Times are multiples of ten minutes, so there are ties, and gaps of exactly half an hour."""
    columns, random = impressions(900, users=40, items=30, days=3)
    late = columns["time"] > np.median(columns["time"])
    columns["user"][late] = np.where(random.random(late.sum()) < 0.5, 0, random.integers(200, size=late.sum()))
    write(folder := tmp_path_factory.mktemp("log"), log=columns | {"click": clicks(random, columns["item"] % 3 - 1.0)})
    return folder


def drawn(log, name, time_aware=False):
    """A model whose every weight matters, and its data."""
    history = {"time_aware": time_aware, "max_length": LONGEST}
    config = config_of(model=name, history=history, network={"sessions": 3} if name == "dsin" else {})
    torch.manual_seed(0)
    model = build_model(config, dataset := prepare(config, log))
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.5)
    for each in model.tables.values():
        each.data[0] = 0
    return model.eval(), dataset, config


@pytest.mark.parametrize(("name", "recurrence"), [("dien", "GRU"), ("dsin", "LSTM")])
def test_the_server_gives_the_trainers_scores(log, tmp_path, name, recurrence):
    """The export refuses any row that is off by 1e-5."""
    model, dataset, config = drawn(log, name, time_aware=True)
    requests = {int(row): raw_request(config, dataset, int(row)) for row in dataset.splits.test[::3]}
    histories = [each["history"] for each in requests.values()]
    assert {0, 1, LONGEST} <= {len(each["hist_item"]) for each in histories}
    if name == "dsin":
        assert {0, 1200, 1800, 2400} <= {gap for each in histories for gap in np.diff(each["hist_time"])}
    for history in (each for each in histories if len(each["hist_item"]) == LONGEST):
        for feature, entries in history.items():
            entries[:0] = [entries[0] - 60 if feature == "hist_time" else entries[-1]] * 4
    bundle = write_trained(model, dataset, tmp_path / "bundle", "a test", requests, None)
    summary = bundle.manifest.features.graph.summary
    assert recurrence in summary["once for a request"] and recurrence not in summary["for each candidate"]


@pytest.mark.parametrize("time_aware", [False, True])
def test_dien_trains_by_the_gradients_of_what_is_served(log, time_aware):
    model, dataset, _ = drawn(log, "dien", time_aware)
    batch, weights = dataset.batch(dataset.splits.test, CPU), torch.randn(len(dataset.splits.test), 1)
    with threads(1):
        results = [
            (logits, torch.autograd.grad((logits * weights).sum(), list(model.parameters())))
            for logits in (model.towers(batch), model.logits(model.inputs(batch)))
        ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_diens_auxiliary_loss_tells_the_next_click_from_another_rows_candidate(log):
    model, dataset, _ = drawn(log, "dien")
    batch = dataset.batch(dataset.splits.test, CPU)
    inputs, losses = model.inputs(batch), []
    keys, real, *_ = inputs.histories["hist"]
    states, candidates = model.evolution.extractor(keys)[0], inputs.vectors["item"]
    for row, place in real[:, 1:].nonzero().tolist():
        clicked, sampled = keys[row, place + 1], candidates[(row + place + 1) % len(keys)]
        losses.append(-((states[row, place] @ clicked).sigmoid() * (-states[row, place] @ sampled).sigmoid()).log())
    torch.testing.assert_close(model.train().in_training(batch)[1], torch.stack(losses).mean())


@torch.no_grad()
def test_dsin_pools_each_session_on_its_own(log):
    model, dataset, config = drawn(log, "dsin")
    rows, seen = dataset.splits.test[::2], []
    model.extractor.register_forward_hook(lambda _, __, result: seen.append(result))
    model.interaction.register_forward_hook(lambda _, __, result: seen.append(result))
    model.towers(batch := dataset.batch(rows, CPU))
    for row, keys, interests, states in zip(rows, model.inputs(batch).histories["hist"].keys, *seen, strict=True):
        if not (times := raw_request(config, dataset, int(row))["history"]["hist_time"]):
            continue
        sessions = np.split(np.arange(len(times)), np.flatnonzero(np.diff(times) > 1800)[-2:] + 1)[::-1]
        for number, places in enumerate(sessions):
            bias = model.session_bias[number] + model.position_bias[: len(places)].flip(0)
            x = keys[places] + bias + model.unit_bias
            parts = model.extractor.project(x).unflatten(1, (3, 2, -1)).permute(1, 2, 0, 3)
            attended = torch.nn.functional.scaled_dot_product_attention(*parts).transpose(0, 1).flatten(1)
            torch.testing.assert_close(interests[number], (x + model.extractor.join(attended)).mean(0))
        own, lstm = interests[: len(sessions)], model.interaction
        torch.testing.assert_close(states[: len(own)], lstm.onwards(own)[0] + lstm.backwards(own.flip(0))[0].flip(0))


@pytest.mark.parametrize("name", ["dien", "dsin"])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("most", [0, 1, LONGEST])
def test_a_batch_trains_however_short_its_histories(log, name, mixed, most):
    model, dataset, _ = drawn(log, name)
    rows = dataset.splits.train[dataset.coded.windows["hist"].lengths[dataset.splits.train] <= most]
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        towers, own_loss = model.train().in_training(dataset.batch(rows, CPU))
    (towers.float().mean() + own_loss).backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    assert gradients and all(each.isfinite().all() for each in gradients)
