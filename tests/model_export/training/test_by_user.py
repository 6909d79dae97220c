"""A request by user gets from the event store what the trainer built from the log."""

import random as shuffling
from itertools import batched

import numpy as np
import orjson
import pytest

from dinexport.export.writing import with_catalogue
from dinexport.offline.as_sent import events_by_user
from dinexport.training.data.designing import prepare
from dinexport.training.data.raw_rows import raw_request, request_by_user
from dinexport.training.exporting import write_trained
from dinexport.training.trainer import Trainer, predict
from dinserve.cli import main
from dinserve.events.event import validate_events
from dinserve.events.record import Past, Retention, tail_entry
from dinserve.options import Limits
from dinserve.request.pacing import without_waiting
from dinserve.request.parsing import RequestParser
from dinserve.rows.catalogue import CatalogueFiles, build_catalogue
from dinserve.rows.row_source import Source
from dinserve.scoring.catalogue_values import Filler
from dinserve.scoring.model import Model
from dinserve.scoring.recall.recaller import Recaller
from dinserve.scoring.reply_notes import Notes
from dinserve.updates import Updater
from loadtest.by_user.replay import empty_store, replay, steps_of
from tests.model_export.training.logs import DAY, FIRST_DAY, clicks, config_of, write
from tests.servers import wait_for

ROWS, USERS, ITEMS = 700, 12, 25
SETTINGS = {
    "items": {"file": "items.csv", "time": "since"},
    "events": [{"file": "earlier.csv", "item_separator": " "}, {"file": "orders.csv", "action": "ordered"}],
    "features": {"user": "id", "kind": "id", "tab": "id"},
    "hits": {
        "liked": {"key": "kind"},
        "skipped_tabs": {"key": "tab", "action": "not_clicked"},
        "watched": {"key": "item", "gives": "value"},
    },
}
OUTCOMES = {"stay": {"kind": "buckets", "history_only": True}, "shared": {"history_only": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Most rows tie, some come twice, and items change kind or are first described before the test day."""
    random = np.random.default_rng(0)
    log = {
        "time": FIRST_DAY + 6 * 3600 * random.integers(24, size=ROWS) + 0.25,
        "user": random.integers(USERS, size=ROWS),
    }
    log |= {"item": random.integers(ITEMS, size=ROWS), "tab": random.choice(["a", "b", "10", "9"], ROWS)}
    log |= {"click": clicks(random, log["item"] % 3 - 1.0), "shared": random.integers(2, size=ROWS)}
    log["stay"] = random.integers(40, size=ROWS) / 2
    twice = np.r_[np.arange(ROWS), np.arange(60), np.arange(10)]
    items = np.r_[np.arange(ITEMS - 1), np.arange(8)]
    since = FIRST_DAY + DAY * np.r_[[-9] * (ITEMS - 3), 1, 1, [2] * 8]
    write(
        folder := tmp_path_factory.mktemp("log"),
        log={name: values[twice] for name, values in log.items()},
        items={"item": items, "since": since, "kind": np.arange(len(items)) % 5},
        earlier={"user": [0, 1], "time": [FIRST_DAY - DAY] * 2, "item": ["9 3 12 3 1 20 7 5", "2"]},
        orders={"user": np.arange(40) % USERS, "time": FIRST_DAY + 3 * 3600 * np.arange(40) + 0.25},
    )
    return folder


def designed(folder, model, time_aware=False):
    history = {} if model in ("palm", "deepfm") else {"max_length": 6, "time_aware": time_aware}
    history |= {"cross_max_length": 9} if model == "gla" else {}
    features = SETTINGS["features"] | (OUTCOMES if model in ("fb-palm", "gla") else {})
    network = {"width": 4} if model == "gla" else {}
    config = config_of(model=model, history=history, network=network, **SETTINGS | {"features": features})
    dataset = prepare(config, folder)
    return config, dataset, {own[0]["user"]: own for own in events_by_user(config, dataset.events)}


class OnlyTheCatalogue(Source):
    """It spares each model an export."""

    def __init__(self, items):
        self._catalogue = CatalogueFiles(*build_catalogue(items.entries))


def texts(column):
    return [each if each is None or isinstance(each, dict | float) else str(each) for each in column]


@pytest.mark.parametrize(
    ("model", "time_aware"),
    [("din", False), ("din", True), ("palm", False), ("fb-palm", False), ("fb-palm", True), ("gla", False),
     ("gla", True), ("dien", False), ("dsin", False)],
)  # fmt: skip
def test_every_model_is_given_the_trainers_histories_and_hits(folder, model, time_aware):
    config, dataset, events = designed(folder, model, time_aware)
    features, source = with_catalogue(dataset.features, dataset.coded.items), OnlyTheCatalogue(dataset.coded.items)
    parse, filler, recaller = RequestParser(features, Limits()), Filler(features), Recaller(features, source)
    pasts = {user: Past.of(validate_events(own)) for user, own in events.items()}

    def filled(request):
        wanted = filler.wanted(request)
        filler.fill(request, wanted, *without_waiting(source.entries(wanted)), Notes(features, request))
        numbers = [name for name in request.columns if name.endswith("_stay")]
        return {name: each if name in numbers else texts(each) for name, each in request.columns.items()}

    for row in dataset.splits.test:
        request = parse(body := request_by_user(config, dataset, row))
        without_waiting(recaller.complete(request, pasts[body["user_key"]], None))
        assert filled(request) == filled(parse(raw_request(config, dataset, row)))
        assert not request.doubts


@pytest.mark.parametrize("third", ["c", "d"])
def test_a_logged_attribute_stands_in_histories_while_the_dated_file_has_none(tmp_path, third):
    log = {"time": FIRST_DAY + DAY // 2 * np.arange(6), "user": [1] * 6, "item": list("bcabca"), "click": [1, 0] * 3}
    items = {"item": ["a", "b", third], "since": FIRST_DAY + DAY * np.array([0, 2, 0]), "shelf": ["x", "new", None]}
    write(tmp_path, log=log | {"shelf": ["y", "z", "x", "y", "z", "x"]}, items=items)
    dataset = prepare(config_of(items=SETTINGS["items"], features={"shelf": "id"}), tmp_path)
    shelves = dataset.entry_values("hist_shelf", np.array([2, 5]), np.array([[0, 1]] * 2))
    assert list(map(shelves.text, shelves.codes.ravel())) == ["y", "z", "new", "z"]


def test_many_ties_are_told_of_only_for_a_model_that_reads_their_order(folder, caplog):
    designed(folder, "din")
    assert "log.sequence" not in caplog.text
    designed(folder, "dien")
    assert "log.sequence" in caplog.text


@pytest.fixture(scope="module")
def run(folder):
    config, dataset, events = designed(folder, "fb-palm")
    model, row = Trainer(config, dataset, 0).fit(), dataset.splits.test[0]
    requests = {row: raw_request(config, dataset, row)}
    bundle = write_trained(model, dataset, folder / "bundle", "fb-palm", requests, dataset.coded.items)
    return config, dataset, events, bundle, predict(model, dataset, dataset.splits.test)[:, 0]


@pytest.fixture(scope="module")
def served(run):
    return Model(run[3])


def assert_replays(server, run):
    config, dataset, _, _, expected = run
    replies = replay(server, steps_of(config, dataset, 2))
    assert np.ptp(expected) > 1e-2
    np.testing.assert_allclose([each["scores"][0] for each in replies], expected, atol=1e-6)


def test_the_test_days_replayed_over_http_have_the_trainers_scores(run, serve, tmp_path):
    config, dataset, _, bundle, _ = run
    assert_replays(server := serve(bundle.path, "--events", tmp_path / "events.db"), run)

    body, sent = (each(config, dataset, dataset.splits.test[-1]) for each in (request_by_user, raw_request))
    unit = server.client.post("/explain", json=body).json()["attention"]["attention to skipped"]
    assert texts(unit["events"]["item"]) == sent["history"]["skipped_item"]
    assert unit["events"]["action"] == ["not_clicked"] * len(unit["weights"][0]) == ["not_clicked"] * 6
    assert server.client.post("/explain", json=body | {"candidates": []}).json()["scores"] == []


def test_they_do_with_everything_in_redis_and_hits_follow_live_updates(run, serve, needs_redis, tmp_path):
    bundle, thin, log = run[3], tmp_path / "thin", tmp_path / "updates.sqlite"
    with empty_store("redis") as url:
        options = ["--redis-url", url, "--thin", thin, "--update-log", log, "--min-rows", 0]
        main(list(map(str, ["publish", bundle.path, *options])))
        server = serve(thin, "--events", url, "--redis-url", url, "--redis-timeout-ms", 5000)
        assert_replays(server, run)

        def scores(**body):
            return server.client.post("/predict", json=body_for("new") | body).json()["scores"]

        def is_counted_as(kind):
            return scores() == scores(user={"tab": "a", "liked": {kind: 1}})

        click = {"user": "new", "item": 9, "time": FIRST_DAY, "action": "clicked"}
        server.client.post("/events", json={"events": [click]}).raise_for_status()
        assert (is_counted_as("4"), is_counted_as("1")) == (True, False)
        Updater(bundle.path, url, update_log=log).update(items={9: {"kind": 1}})
        wait_for(lambda: is_counted_as("1"), 5)
        assert not is_counted_as("4")


def body_for(user, **more):
    return {"user_key": user, "user": {"tab": "a"}, "candidates": {"item": list(range(ITEMS - 1))}} | more


@pytest.mark.parametrize("seed", range(20))
def test_order_repeats_and_batching_of_events_never_change_a_score(run, served, seed):
    """Each batch is folded into the record or left in its tail. A small bound makes some go."""
    random, user = shuffling.Random(seed), str(seed % USERS)
    own = [each | {"id": at} if at % 3 == 0 else each for at, each in enumerate(run[2][user])]
    impressions = [each | {"action": "not_clicked"} for each in own if each["action"] == "clicked" and "id" in each]
    events, retention = validate_events(own + impressions), Retention(most_events=random.choice([8, 1000]))
    body = body_for(user, now=FIRST_DAY + random.uniform(3, 7) * DAY)
    expected = served.predict(body, Past.of(events, retention))

    arriving, base, tail, clock = events + random.choices(events, k=30), b"", b"", FIRST_DAY + 7 * DAY
    random.shuffle(arriving)
    for batch in batched(arriving, random.randint(1, 40)):
        tail += b"".join(tail_entry(each, clock) for each in batch)
        if random.random() < 0.5:
            base, tail = Past(base, tail, retention, clock).as_base(), b""
    reply = served.predict(body, Past(base, tail, retention, clock))
    np.testing.assert_array_equal(reply["scores"], expected["scores"])
    assert reply.get("degraded") == expected.get("degraded")


def flags(served, events, retention=None, **more):
    reply = served.predict(body_for("3", **more), Past.of(validate_events(events), retention))
    return set(reply.get("degraded", ()))


def test_only_what_needed_a_dropped_event_is_flagged(run, served):
    events = run[2]["3"]
    assert not flags(served, events)
    maps = {"forgotten:liked", "forgotten:watched", "forgotten:skipped_tabs"}
    assert flags(served, events, Retention(most_events=18)) == maps
    lists = {"forgotten:hist_item", "forgotten:skipped_item"}
    assert flags(served, events, Retention(most_events=18), now=FIRST_DAY + DAY) == maps | lists
    assert not flags(served, events, Retention(most_events=18), now=FIRST_DAY - DAY)


def test_values_that_events_lack_are_flagged(run, served):
    def with_values(change):
        return [each | {"values": change(each.get("values", {}))} for each in run[2]["3"]]

    def without(name):
        return with_values(lambda values: {key: each for key, each in values.items() if key != name})

    assert flags(served, without("stay")) == {"null:skipped_stay"}  # Training's earlier clicks lacked it too.
    assert flags(served, without("tab")) == {"null:skipped_tabs"}
    assert flags(served, without("kind")) == {"stale:liked"}
    unreadable = with_values(lambda values: values | {"stay": "long"})
    assert flags(served, unreadable) == {"null:hist_stay", "null:skipped_stay"}


def test_a_history_of_all_actions_has_only_trainings_and_is_flagged_only_within_its_own_cut(folder):
    _, dataset, _ = designed(folder, "gla")
    features = with_catalogue(dataset.features, dataset.coded.items)
    recaller = Recaller(features, OnlyTheCatalogue(dataset.coded.items))

    def cross(*actions):
        events = [{"user": 1, "item": 9, "time": FIRST_DAY + at, "action": each} for at, each in enumerate(actions)]
        request = RequestParser(features, Limits())(body_for(1))
        past = Past.of(validate_events(events), Retention(most_events=5))
        recalled = without_waiting(recaller.complete(request, past, None))
        assert recalled.events_of("cross")["action"] == request.columns["cross_action"]
        return request.columns["cross_action"], "forgotten:cross_kind" in request.doubts

    newest = ["clicked", "not_clicked", "clicked"] + ["not_clicked", "clicked", "ordered"] * 2
    assert cross(*["ordered"] * 7, *newest, "rated") == (newest, False)
    assert cross(*["ordered"] * 7, "clicked") == (["ordered"] * 5 + ["clicked"], True)
    assert cross(*["clicked"] * 4, *["ordered"] * 6)[1]


def test_what_the_store_supplied_replays_without_it(run, served):
    async def read_events(user):
        return Past.of(validate_events(run[2][user]))

    _, notes = without_waiting(served.prepare(served.parse(body := body_for(3)), read_events))
    again = served.predict(orjson.dumps(notes.recalled.laid_over(body)))
    reply = served.predict(body, without_waiting(read_events("3")))
    np.testing.assert_array_equal(again.pop("scores"), reply.pop("scores"))
    assert again | {"ignored": ["action:ordered"]} == reply
