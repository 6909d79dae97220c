"""`dinserve train --from` and `--through-newest`, day after day."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from dinexport.tables.times import SECOND
from dinexport.training import trainer
from dinexport.training.data.designing import design
from dinexport.training.data.events import read_events
from dinexport.training.data.fitting import Fitter
from dinexport.training.data.splits import split
from dinexport.training.models import MODELS
from dinexport.training.warm_start.state import read_state
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.errors import TrainingError
from dinserve.scoring.model import Model
from tests.model_export.training.days import LOG, SETTINGS, rows_of, train, write_days
from tests.model_export.training.logs import DAY, FIRST_DAY, config_of, write
from tests.models import assert_close
from tests.servers import wait_for


def state_of(folder):
    return read_state(folder, folder)


def samples_of(folder):
    return [json.loads(line) for line in (folder / "test_sample.jsonl").read_text().splitlines()]


def request_for(*items, **columns):
    return {"user": {"place": 1, "shop": 1, "liked": {}}, "history": {}, "candidates": {"item": list(items), **columns}}


def ids_of(rows):
    return set(rows["item"].cast(str))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """It has learnt from days 0 to 3, and been evaluated on 4 and 5."""
    folder = tmp_path_factory.mktemp("first")
    train(write_days(folder, 6), folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def second(tmp_path_factory, first):
    folder = tmp_path_factory.mktemp("second")
    train(write_days(folder, 7), folder / "run", "--from", first, "--through-newest")
    return folder / "run"


def test_old_ids_keep_their_rows_and_scalings_stay(first, second):
    before, now = state_of(first), state_of(second)
    old, grown = before.fits.vocabularies["item"], now.fits.vocabularies["item"]
    assert old.items() < grown.items() and grown.keys() == ids_of(rows_of(*range(5)))
    assert now.fits.fixed == before.fits.fixed and len(now.fits.fixed) == 3
    for name in ("price", "place", "shop"):
        one, other = (Bundle.open(each / "bundle").manifest.features.by_name[name] for each in (first, second))
        assert one == other
    assert now.learnt.steps == before.learnt.steps + -(-len(rows_of(4)) // 64)
    assert now.fits.counts["shop"].sum() == len(rows_of(*range(5)))


def test_the_bundle_knows_the_newest_ids_and_the_figures_are_of_the_model_before(first, second):
    report, newest = json.loads((second / "report.json").read_text()), ids_of(rows_of(6)) - ids_of(rows_of(*range(5)))
    assert report["warm_start"]["model_version"] == state_of(first).model_version
    assert [each["rows"] for each in report["splits"].values()] == [len(rows_of(day)) for day in (4, 5, 6)]
    assert report["trained_through"] == report["splits"]["test"]["to"]
    assert "figures are of the model before its last training" in (second / "report.html").read_text()
    assert newest and newest.isdisjoint(state_of(second).fits.vocabularies["item"])

    model, samples = Model(Bundle.open(second / "bundle")), samples_of(second)
    assert model.predict(request_for(*newest, "45"))["unknown"]["item"] == ["45"]
    assert not any("labels" in each for each in samples)
    assert_close(
        [model.predict(each["request"])["scores"] for each in samples[:9]], [each["scores"] for each in samples[:9]]
    )


def test_the_next_day_in_the_same_folder_loses_no_row_and_resumes(second, tmp_path, monkeypatch, capsys):
    out, config, trained = shutil.copytree(second, tmp_path / "run"), write_days(tmp_path, 8), Counter()
    step = trainer.Trainer._step

    def interrupted_twice(self, rows, epochs):
        if trained.total() and len(stops) < 2 and self.progress.batches == 3 and self._validates == (not stops):
            stops.append(self.progress.steps)
            raise KeyboardInterrupt
        trained.update(((self._dataset.events.times[rows] // SECOND - FIRST_DAY) // DAY).tolist())
        return step(self, rows, epochs)

    stops = []
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    monkeypatch.setattr(trainer.Trainer, "_step", interrupted_twice)
    for _ in range(2):
        with pytest.raises(SystemExit, match="130"):
            train(config, out, "--from", out, "--through-newest")
        with pytest.raises(SystemExit, match="is unfinished"):
            train(config, tmp_path / "other", "--from", out)
    report = train(config, out, "--from", out, "--through-newest")
    assert trained == {day: len(rows_of(day)) for day in (5, 6, 7)}
    assert report["splits"]["test"]["from"] > state_of(second).trained_through
    assert capsys.readouterr().err.count("Resuming from step") == 3
    assert not list(out.glob("checkpoint*"))
    with pytest.raises(SystemExit, match="no new rows to train on"):
        train(config, out, "--from", out)


def test_a_killed_warm_start_does_not_stop_the_next_days(first, tmp_path, monkeypatch, capsys):
    out, fit, fitted = shutil.copytree(first, tmp_path / "run"), trainer.Trainer.fit, []

    def killed_before_the_bundle(self):
        model = fit(self)
        fitted.append(self.progress.steps)
        if not self._validates:
            raise KeyboardInterrupt
        return model

    monkeypatch.setattr(trainer.Trainer, "fit", killed_before_the_bundle)
    for days in (7, 8):
        with pytest.raises(SystemExit, match="130"):
            train(write_days(tmp_path, days), out, "--from", out, "--through-newest")
    assert fitted[2] == state_of(first).learnt.steps + -(-len(rows_of(4, 5)) // 64)
    assert capsys.readouterr().err.count("starts anew") == 2


def test_a_rejected_run_leaves_the_bundle_and_the_state(first, tmp_path, capsys):
    out = shutil.copytree(first, tmp_path / "run")
    flipped = pl.when(pl.col("day") == 6).then(pl.col("user") % 2 == 0).otherwise(pl.col("click") == 1).cast(int)
    log = pl.concat([rows_of(*range(7)).with_columns(click=flipped), rows_of(3).head(5)])
    with pytest.raises(SystemExit, match="3"):
        train(write_days(tmp_path, log.filter(pl.col("day") > 0)), out, "--from", out, "--require-pass")
    for name in ("state.pt", "bundle/manifest.json", "test_sample.jsonl"):
        assert (out / name).read_bytes() == (first / name).read_bytes()
    assert json.loads((out / "report.json").read_text())["model_version"] is None
    assert not list(out.glob("checkpoint*"))
    said = capsys.readouterr().err
    assert "5 rows have come late" in said and "are gone from the files" in said


def dates(validation, test):
    return {"split": {"validation_from": FIRST_DAY + validation * DAY, "test_from": FIRST_DAY + test * DAY}}


FEATURES = SETTINGS["features"]


@pytest.mark.parametrize(
    ("log", "settings", "problem"),
    [
        (7, {"model": "palm"}, 'model was "din" and is now "palm"'),
        (7, {"network": {"width": 8}}, "network.width was 6 and is now 8"),
        (7, {"features": FEATURES | {"user": "id"}}, "features.user is new"),
        (7, {"features": FEATURES | {"shop": {"hash": 8}}}, "features.shop.hash was 7"),
        (7, {"features": dict(reversed(FEATURES.items()))}, "had the order"),
        (7, {"labels": {"bought": {}}}, "labels.bought is new"),
        (7, {"log": {"label": "bought"}}, "log.label was"),
        (7, {"training": {"negative_rate": 0.5}}, "negative_rate was 1.0"),
        (6, {}, "no new rows to train on.*needs a new day"),
        (7, dates(4, 5), "no new rows to train on.*Move the dates"),
        (7, dates(3, 6), "the earlier run has trained on rows up to 2026-01-04"),
        (rows_of(6, 7, 8), {}, "the log now has 0 of them, so the rest would be skipped"),
        (rows_of(0, 1, 2, 3, 5, 6, 7), {}, "would be skipped"),
        (rows_of(4, 5, 6), {}, "the hit liked has shrunk"),
        (
            LOG.with_columns(item=pl.format("i{}", "item")),
            {"items": {"file": "other.csv"}},
            "none of the earlier run's ids",
        ),
        (LOG.with_columns(kind=pl.col("item") // 5), {"items": {"file": "prices.csv"}}, "history hist was"),
    ],
)
def test_what_doesnt_fit_the_earlier_run_is_refused(first, tmp_path, log, settings, problem):
    config, items = write_days(tmp_path, log, **settings), pl.read_csv(first.parent / "items.csv")
    write(tmp_path, other=items.with_columns(item=pl.format("i{}", "item")), prices=items.drop("kind"))
    with pytest.raises(SystemExit, match=problem):
        train(config, tmp_path / "run", "--from", first)
    assert not (tmp_path / "run").exists()


def test_a_folder_with_no_sound_state_is_refused(first, tmp_path):
    config, earlier = write_days(tmp_path, 7), shutil.copytree(first, tmp_path / "earlier")
    stored = torch.load(first / "state.pt", weights_only=True)
    for damage, problem in [
        (lambda path: torch.save(stored | {"format_version": 2}, path), "has format version 2"),
        (lambda path: torch.save(stored | {"config": Path()}, path), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "is damaged"),
        (Path.unlink, "nor has a run of release 0.1.0"),
        (lambda path: shutil.rmtree(path.parent), "expected the folder"),
    ]:
        damage(earlier / "state.pt")
        with pytest.raises(SystemExit, match=problem):
            train(config, tmp_path / "run", "--from", earlier)


def test_the_next_days_bundle_takes_over_in_a_server_with_its_live_updates(
    first, second, tmp_path, serve, redis_server
):
    redis, thin, request = ["--redis-url", redis_server.url], tmp_path / "thin", request_for("3")
    redis += ["--update-log", str(tmp_path / "updates.sqlite")]
    old, new = (shutil.copytree(each / "bundle", tmp_path / each.parent.name) for each in (first, second))
    main(["publish", str(old), *redis, "--min-rows", "0", "--thin", str(thin / "1")])
    (tmp_path / "update.jsonl").write_text('{"items": {"3": {"price": 40}}}')
    main(["update", str(old), str(tmp_path / "update.jsonl"), *redis])
    client = serve(thin, *redis[:2], "--workers", "1").client
    main(["publish", str(new), *redis, "--min-rows", "0", "--thin", str(thin / "2")])
    version = Bundle.open(new).manifest.model_version
    wait_for(lambda: client.post("/predict", json=request).json()["model_version"] == version)
    expected = Model(Bundle.open(new)).predict(request_for("3", price=[40]))
    assert_close(client.post("/predict", json=request).json()["scores"], expected["scores"])


def two_days(folder, between=lambda: None, **settings):
    """A trainer that has finished with day 0, its dataset, and the same for day 1 before its first step."""
    write_days(folder, 4)
    config, found, fits, learnt = config_of(**SETTINGS | settings), [], None, None
    events = read_events(config, folder)
    for days in (1, 2):
        splits = split(events, config_of(**dates(days, 3)), (FIRST_DAY + DAY - 1) * SECOND if learnt else None)
        dataset = design(config, events, splits, folder, fitter := Fitter(fits))
        found += [running := trainer.Trainer(config, dataset, 0, start=learnt), dataset]
        if not learnt:
            running.fit()
            fits, learnt = fitter.fits, running.learnt()
            between()
    return found


@pytest.mark.parametrize("model", MODELS)
def test_every_model_starts_with_the_scores_that_it_ended_with(tmp_path, model):
    settings = {"model": model, "features": {"kind": "id", "price": "number"}, "hits": {}, "labels": {"bought": {}}}
    settings["training"] = {"batch_size": 256}
    if model == "din":
        settings |= {"network": {"category_loss": "item"}, "training": {"for_new_users": True}}
    before, old, now, new = two_days(tmp_path, **settings)
    rows, kept = new.splits.train, before.learnt()
    assert len(new.coded.vocabularies["item"]) > len(old.coded.vocabularies["item"])
    assert_close(trainer.predict(now._model, new, rows), trainer.predict(before._model, old, rows))
    for name, moments in now._optimiser.state_dict()["moments"].items():
        earlier = kept.optimiser["moments"][name]
        assert torch.equal(moments[: len(earlier) - 1], earlier[:-1]) and torch.equal(moments[-1], earlier[-1])
    assert torch.equal(now._user_offsets, before._user_offsets)
    now.fit()
    assert np.isfinite(now.progress.epochs[0]["validation"]["logloss"]) and now.progress.steps > kept.steps


def test_an_id_reaches_its_least_count_over_several_days(tmp_path):
    *_, new = two_days(tmp_path, model="palm", features={"shop": {"min_count": 20}}, hits={})
    counts = rows_of(0, 1)["shop"].cast(str).value_counts()
    assert new.coded.vocabularies["shop"].keys() == set(counts.filter(pl.col("count") >= 20)["shop"])


@pytest.mark.parametrize("trainable", [False, True])
def test_pretrained_vectors_gain_items_and_must_stay_in_their_space(tmp_path, trainable):
    vectors = np.random.default_rng(0).normal(size=(18, 3)).astype(np.float32)

    def file_of(items, sign=1):
        return lambda: write(tmp_path, vectors={"item": items} | dict(zip("xyz", sign * vectors[items].T, strict=True)))

    file_of(np.arange(12))()
    settings = {"item_vectors": {"file": "vectors.csv", "trainable": trainable}}
    before, _, now, new = two_days(tmp_path, file_of(np.arange(17, 3, -1)), **settings)
    rows = [new.coded.vocabularies["item_vector"][str(each)] for each in range(18)]
    table = now._model.tables["item_vector"].detach()
    assert torch.equal(table[rows[:12]], before._model.tables["item_vector"][1:-1])
    assert_close(table[rows[12:]].numpy(), vectors[12:])
    with pytest.raises(TrainingError, match="unlike those that the earlier run had"):
        two_days(tmp_path, file_of(np.arange(18), -1), **settings)
