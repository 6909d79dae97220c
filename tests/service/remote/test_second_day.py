"""Live updates across calibrations, retrainings, other models and Redis's failures, under the default settings."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import polars as pl
import pytest

from dinserve import updates
from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.rows.update_log import changes as update_log
from dinserve.scoring.model import Model
from dinserve.updates import Updater
from tests.models import assert_close
from tests.redis_servers import RedisServer
from tests.released.test_files import SAMPLES
from tests.servers import wait_for
from tests.service.remote.days import ATTRIBUTES, calibrated, dinserve, items_file, retrained, scores_with

ITEMS = items_file()


@pytest.fixture(autouse=True)
def url(redis_server, monkeypatch):
    monkeypatch.setenv("DINSERVE_REDIS_URL", redis_server.url)
    return redis_server.url


@pytest.fixture
def version(stocked_shop, tmp_path):
    """Makes a bundle in a folder of its own."""

    def make(name, items=ITEMS, seed=0, **identity):
        return retrained(stocked_shop.bundle, tmp_path / name / "bundle", items, seed, **identity)

    return make


@pytest.fixture
def first(version, url):
    """Published, and then item 1 was repriced at 60."""
    dinserve("publish", (bundle := version("first")).path)
    Updater(bundle.path, url).update(items={1: {"price": 60}})
    return bundle


def priced(items, **prices):
    return items | {int(key[1:]): items[int(key[1:])] | {"price": price} for key, price in prices.items()}


def assert_serves(worker, items):
    reply = worker.predict([1, 2])
    assert "degraded" not in reply
    assert_close(reply["scores"], scores_with(worker.bundle, [1, 2], items), 1e-6)


def test_a_team_trains_updates_calibrates_and_retrains(tmp_path, url, serve, capsys):
    def request(items, user=5, **columns):
        return {
            "user": {"user": user, "liked": {}},
            "history": {"hist_item": [1]},
            "candidates": {"item": items} | columns,
        }

    def published(bundle, name):
        dinserve("publish", bundle)
        (tmp_path / "models" / name).symlink_to(bundle)
        return Bundle.open(bundle)

    def served_by(bundle):
        def ask():
            return server.client.post("/predict", json=request([900, 3, 7])).json()

        wait_for(lambda: ask()["model_version"] == bundle.manifest.model_version)
        return ask()

    def from_files(bundle, body):
        return Model(bundle).predict(json.dumps(body).encode())["scores"]

    for name in ("din.toml", "log.csv.gz", "items.csv"):
        shutil.copy(SAMPLES / name, tmp_path)
    (tmp_path / "models").mkdir()
    items = pl.read_csv(tmp_path / "items.csv")
    dinserve("train", tmp_path / "din.toml", "--out", tmp_path / "monday")
    v1 = published(tmp_path / "monday" / "bundle", "v1")
    model, twin = Model(v1), items.row(6, named=True)
    row = model.source.tables.look_up(model.features.by_name["item"], [6]).vectors[0].tolist()
    new_ad = {"kind": twin["kind"], "price": twin["price"], "tags": twin["tags"].split("|")}
    changes = {
        "items": {900: new_ad, 3: {"price": 2.5}, 7: {"price": 3.5}},
        "rows": {"item": {900: row}, "user": {5: None}},
    }
    (tmp_path / "changes.jsonl").write_text(json.dumps(changes))
    dinserve("update", v1.path, tmp_path / "changes.jsonl")
    server = serve(tmp_path / "models", "--redis-timeout-ms", 2000)

    dinserve("calibrate", v1.path, tmp_path / "monday" / "test_sample.jsonl", "--out", tmp_path / "copy" / "calibrated")
    reply = served_by(v2 := published(tmp_path / "copy" / "calibrated", "v2"))
    assert_close(reply["scores"], from_files(v2, request([6, 3, 7], "nobody", price=[None, 2.5, 3.5])))
    assert (reply["unknown"], v2.manifest.weights_digest) == ({"user": [5]}, v1.manifest.weights_digest)

    items.with_columns(price=pl.col("price") + (pl.col("item") == 3)).write_csv(tmp_path / "items.csv")
    dinserve("train", tmp_path / "din.toml", "--out", tmp_path / "tuesday")
    reply = served_by(v3 := published(tmp_path / "tuesday" / "bundle", "v3"))
    columns = {"kind": [new_ad["kind"], None, None], "tags": [new_ad["tags"], None, None]}
    assert_close(reply["scores"], from_files(v3, request([900, 3, 7], price=[new_ad["price"], None, 3.5], **columns)))
    assert "Updated values that its items file replaces: 1." in capsys.readouterr().out


def test_the_latest_change_wins_day_after_day(first, version, worker, url):
    old = worker(first)
    dinserve("publish", (second := version("second", priced(ITEMS, _1=5), 1)).path)
    assert_serves(worker(second), priced(ITEMS, _1=5))
    assert_serves(old, priced(ITEMS, _1=60))
    dinserve("publish", (third := version("third", ITEMS, 2)).path)  # The file is as it was before the update.
    assert_serves(worker(third), ITEMS)

    fourth = version("fourth", priced(ITEMS, _2=7), 3)
    Updater(first.path, url).update(items={2: {"price": 8}})  # While it trains
    dinserve("publish", fourth.path)
    dinserve("publish", (fifth := version("fifth", priced(ITEMS, _2=7), 4)).path)
    for each in (fourth, fifth):
        assert_serves(worker(each), priced(ITEMS, _2=8))

    assert_serves(old, priced(ITEMS, _1=60, _2=8))
    again = version("again")  # The very first version, from a file that has gone back to what it said
    assert again.manifest.model_version == first.manifest.model_version
    dinserve("publish", again.path)
    assert_serves(old, ITEMS)


def test_a_file_that_is_published_after_a_newer_one_still_wins(first, version, worker, url):
    Updater(first.path, url).update(items={2: {"price": 8}})
    slow, quick = version("slow", priced(ITEMS, _1=5), 1), version("quick", priced(ITEMS, _1=6, _2=7), 2)
    for each in (quick, slow):
        dinserve("publish", each.path)
    assert_serves(worker(slow), priced(ITEMS, _1=5, _2=8))
    assert_serves(worker(quick), priced(ITEMS, _1=6, _2=7))
    assert_serves(worker(first), priced(ITEMS, _1=60, _2=8))


def test_a_column_that_comes_or_goes_loses_no_update(version, worker, url):
    narrow = version("narrow", columns=[each for each in ATTRIBUTES if each != "price"])
    wide = version("wide", items_time=narrow.manifest.items_time)
    for each in (narrow, wide):
        dinserve("publish", each.path)
    Updater(wide.path, url).update(items={1: {"price": 60}, 2: {"price": 8}})
    dinserve("publish", (second := version("second", priced(ITEMS, _2=7), 1)).path)
    assert_serves(worker(second), priced(ITEMS, _1=60, _2=7))
    dinserve("publish", version("third", seed=2, columns=narrow.manifest.features.catalogue.attributes).path)
    dinserve("publish", (fourth := version("fourth", priced(ITEMS, _2=7), 3)).path)
    assert_serves(worker(fourth), priced(ITEMS, _1=60, _2=7))


def test_what_a_file_was_said_to_replace_stays_replaced(first, version, worker, tmp_path):
    same_file = {"items_time": first.manifest.items_time}
    later = [version("told", as_of=1, **same_file), version("next", seed=1, **same_file), version("last", seed=2)]
    for each in later:
        dinserve("publish", each.path)
        assert_serves(worker(each), ITEMS)
    for each in (first, calibrated(first, tmp_path / "calibrated")):
        dinserve("publish", each.path)
        assert_serves(worker(each), priced(ITEMS, _1=60))


def test_ads_that_come_and_go_between_files_never_fill_the_limit(first, version, worker, url, monkeypatch):
    monkeypatch.setattr(updates, "MAX_CHANGES_PER_VERSION", 15)
    for day in (1, 2):
        dinserve("publish", (today := version(f"day{day}", seed=day)).path)
        for values in (ITEMS[1], None):
            Updater(today.path, url).update(items=dict.fromkeys(range(100 * day, 100 * day + 10), values))
    assert_serves(worker(today), priced(ITEMS, _1=60))


def test_repricing_goes_on_for_ever(version, worker, url, redis_server, monkeypatch):
    monkeypatch.setattr(updates, "MAX_CHANGES_PER_VERSION", 40)
    monkeypatch.setattr(update_log, "KEPT_REPLACED_CHANGES", 100)
    dinserve("publish", (bundle := version("first")).path)
    updater, prompt, idle = Updater(bundle.path, url), worker(bundle), worker(bundle)
    for price in range(60):
        updater.update(items={item: {"price": price / 100} for item in ITEMS})
        for each in (prompt, *[idle] * (price == 0)):
            assert_serves(each, priced(ITEMS, _1=price / 100, _2=price / 100))
    for each in (idle, worker(bundle)):
        assert_serves(each, priced(ITEMS, _1=0.59, _2=0.59))
    (stream,) = redis_server.client.keys("*updates")
    with closing(sqlite3.connect(bundle.path.with_name("dinserve-updates.sqlite"))) as log:
        assert log.execute("SELECT count(*) FROM changes").fetchone()[0] < 300
    assert redis_server.client.xlen(stream) < 15


@pytest.mark.parametrize("left", ["Redis", "the link beside the bundle", "the user's link"])
def test_any_one_place_finds_the_log(version, worker, url, redis_server, tmp_path, left):
    bundle = version("models")
    dinserve("publish", bundle.path, "--thin", tmp_path / "thin" / "v1")
    Updater(tmp_path / "thin" / "v1", url).update(items={1: {"price": 60}})
    if left != "Redis":
        redis_server.client.flushall()
    if left != "the user's link":
        shutil.rmtree(os.environ["XDG_STATE_HOME"])
    if left != "the link beside the bundle":
        bundle = version("tomorrow", seed=1)
    dinserve("publish", bundle.path)
    assert_serves(worker(bundle), priced(ITEMS, _1=60))


def test_a_removed_version_still_names_its_model(first, version, worker, url):
    dinserve("publish", (second := version("second", seed=1)).path)
    dinserve("versions", "--remove", first.manifest.model_version)
    Updater(first.path, url).update(items={2: {"price": 9}})
    assert_serves(worker(second), priced(ITEMS, _1=60, _2=9))
    with pytest.raises(updates.UpdateError, match=f"Redis doesn't hold model {first.manifest.model_version}"):
        Updater(first.path, url).update(rows={"item_id": {30: None}})
    dinserve("publish", first.path)
    assert_serves(worker(first), priced(ITEMS, _1=60, _2=9))


def test_a_publish_that_misses_the_log_starts_no_other(first, version, tmp_path):
    first.path.parent.rename(tmp_path / "moved")
    with pytest.raises(SystemExit, match="Redis has an update 1 that isn't in"):
        dinserve("publish", (second := version("second", seed=1)).path)
    assert list(second.path.parent.iterdir()) == [second.path]


def test_an_old_copy_of_the_log_does_not_refill_redis(first, worker, url, redis_server, tmp_path):
    backup = shutil.copytree(first.path.parent, tmp_path / "backup")
    Updater(first.path, url).update(items={2: {"price": 9}})
    redis_server.client.flushall()
    dinserve("publish", backup / "bundle")
    assert_serves(worker(first), priced(ITEMS, _1=60, _2=9))


def test_a_log_that_has_gone_or_a_second_one_is_named(first, version, tmp_path, redis_server):
    dinserve("publish", (second := version("second", seed=1)).path)
    log, link = (each.path.with_name("dinserve-updates.sqlite") for each in (first, second))
    shutil.copy(log, (third := version("third", seed=2)).path.parent)
    with pytest.raises(SystemExit, match="has other updates"):
        dinserve("publish", third.path)
    log.rename(tmp_path / "moved.sqlite")
    redis_server.client.flushall()
    with pytest.raises(SystemExit, match=f"{link} leads to the update log .* which isn't there"):
        dinserve("publish", second.path)


@pytest.mark.parametrize(
    ("other", "doubt"),
    [
        ({"items": items_file(107)}, "its catalogue has other items"),
        ({"items": {item + 1000: each for item, each in ITEMS.items()}}, "its catalogue has other items"),
        ({"name": "cvr"}, "only one of the two has a name"),
    ],
)
def test_publish_asks_where_it_cannot_tell(first, stocked_shop, tmp_path, worker, url, redis_server, other, doubt):
    items, keys = other.get("items", ITEMS), set(redis_server.client.keys())
    bundle = retrained(stocked_shop.bundle, tmp_path / "other", items, 1, name=other.get("name"))
    with pytest.raises(SystemExit, match=rf"(?s)can't tell.*--continues {first.manifest.model_version} .*{doubt}"):
        dinserve("publish", bundle.path)
    assert set(redis_server.client.keys()) == keys
    if 1 in items:
        dinserve("publish", bundle.path, "--new-model")
        assert_serves(running := worker(bundle), items)
        Updater(first.path, url).update(items={2: {"price": 9}})
        Updater(bundle.path, url).update(items={1: {"price": 4}})
        assert_serves(running, priced(items, _1=4))
        assert_serves(worker(first), priced(ITEMS, _1=60, _2=9))
        dinserve("publish", bundle.path, "--continues", first.manifest.model_version)  # A change of mind
        assert running.predict([2])["scores"] == scores_with(bundle, [2], priced(items, _2=9))


def test_correcting_a_wrong_answer_gives_the_model_its_updates_back(first, version, worker):
    other = version("other", items_file(107), 1)
    dinserve("publish", other.path, "--continues", first.manifest.model_version)
    dinserve("publish", other.path, "--new-model")
    dinserve("publish", first.path)
    dinserve("publish", (second := version("second", seed=2)).path)
    assert_serves(worker(second), priced(ITEMS, _1=60))


def test_naming_a_model_without_a_catalogue_does_not_drop_its_rows(shop, tmp_path, url):
    def copy(folder, name):
        with BundleWriter(tmp_path / folder) as writer:
            for role in shop.bundle.manifest.files:
                writer.add(role, shop.bundle.read(role))
            writer.seal(shop.bundle.manifest.features, "a shop", None, name=name)
            return writer.commit().path

    dinserve("publish", unnamed := copy("v1", None))
    Updater(unnamed, url).update(rows={"item_id": {1: None}})
    with pytest.raises(SystemExit, match="it has the same weights, and only one of the two has a name"):
        dinserve("publish", copy("v2", "ctr"))


def test_names_settle_it_and_labels_raise_a_doubt(stocked_shop, tmp_path, worker, url):
    def published(folder, items, seed, **identity):
        dinserve("publish", (bundle := retrained(stocked_shop.bundle, tmp_path / folder, items, seed, **identity)).path)
        return bundle

    ctr, cvr = published("a", ITEMS, 0, name="ctr"), published("b", ITEMS, 0, name="cvr")
    Updater(ctr.path, url).update(items={90001: ITEMS[1], 2: {"price": 9}})
    assert_serves(worker(cvr), ITEMS)
    later = published("c", items_file(107), 1, name="ctr")
    assert worker(later).predict([90001])["scores"] == scores_with(later, [90001], {90001: ITEMS[1]})
    published("d", items_file(212), 2, purpose="clicks")
    with pytest.raises(SystemExit, match="another label or description"):
        published("e", items_file(212), 3, purpose="purchases")


def test_a_users_model_takes_nothing_from_the_demo(version, worker, url, tmp_path, monkeypatch):
    """As under compose, where both have one log."""
    monkeypatch.setenv("DINSERVE_UPDATE_LOG", str(tmp_path / "updates.sqlite"))
    dinserve("publish", DEMO_BUNDLE)
    (tmp_path / "new.jsonl").write_text('{"items": {"1": {"price": 60}}}')
    dinserve("update", DEMO_BUNDLE, tmp_path / "new.jsonl")
    dinserve("publish", (own := version("own")).path)
    assert_serves(worker(own), ITEMS)


def test_a_replica_that_has_lost_its_primary_is_stale(first, worker, redis_server):
    redis_server.client.config_set("repl-diskless-sync-delay", 0)
    with RedisServer("--replicaof", "127.0.0.1", redis_server.port) as replica:
        following = worker(first, replica.url)
        wait_for(lambda: replica.client.info()["master_link_status"] == "up")
        dinserve("update", first.path)
        wait_for(lambda: not following.is_stale())
        assert_serves(following, priced(ITEMS, _1=60))
        redis_server.kill()
        wait_for(following.is_stale, 5)
        replica.client.replicaof("NO", "ONE")
        assert following.is_stale()
        dinserve("update", first.path, "--redis-url", replica.url)
        assert_serves(following, priced(ITEMS, _1=60))


def test_a_replica_shows_that_its_primary_came_back_from_a_snapshot(first, worker, url, redis_server):
    redis_server.client.config_set("repl-diskless-sync-delay", 0)
    with RedisServer("--replicaof", "127.0.0.1", redis_server.port) as replica:

        def has_caught_up():
            own, primary = (each.client.info() for each in (replica, redis_server))
            is_linked = own["master_link_status"] == "up" and not primary["rdb_bgsave_in_progress"]
            return is_linked and all(own[name] == primary[name] for name in ("master_replid", "master_repl_offset"))

        wait_for(has_caught_up)
        dinserve("update", first.path)
        redis_server.client.save()
        Updater(first.path, url).update(items={2: {"price": 9}})
        redis_server.kill()
        redis_server.start()
        redis_server.client.config_set("repl-diskless-sync-delay", 0)
        wait_for(has_caught_up)
        started = worker(first, replica.url)
        assert started.is_stale()
        dinserve("update", first.path)
        wait_for(lambda: not started.is_stale())
        assert_serves(started, priced(ITEMS, _1=60, _2=9))


def test_redis_itself_shows_that_it_came_back_from_a_snapshot(first, worker, url, redis_server, tmp_path):
    dinserve("publish", first.path, "--thin", tmp_path / "thin")
    redis_server.client.save()
    Updater(first.path, url).update(items={2: {"price": 9}})
    redis_server.kill()
    redis_server.start()
    assert (started := worker(Bundle.open(tmp_path / "thin"))).is_stale()
    dinserve("update", first.path)
    assert not started.is_stale()
    assert_serves(worker(first), priced(ITEMS, _1=60, _2=9))


def test_a_worker_that_knows_better_tells_those_that_start(first, worker, version, url, redis_server):
    """Keys that are restored into a running Redis leave no other trace."""
    dinserve("publish", (second := version("second", seed=1)).path)
    backup = {key: redis_server.client.dump(key) for key in redis_server.client.keys("*updates")}
    Updater(first.path, url).update(items={2: {"price": 9}})
    assert_serves(knowing := worker(first), priced(ITEMS, _1=60, _2=9))
    for key, value in backup.items():
        redis_server.client.restore(key, 0, value, replace=True)
    assert [each.is_stale() for each in (knowing, worker(first), worker(second))] == [True] * 3
