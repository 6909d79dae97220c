"""Redis loses an update that no running server had, and then hides that anything happened."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from dinserve.updates import Updater
from tests.models import assert_close
from tests.redis_servers import RedisServer
from tests.servers import wait_for
from tests.service.remote.days import dinserve, items_file, retrained, scores_with
from tests.service.remote.users import documented, url_as, user_options

ITEMS = items_file()
USERS = user_options(
    server=documented("server"),
    publisher=documented("publisher"),
    informed_server=documented("server", "Servers on a replica"),
    informed_publisher=documented("publisher", "Servers on a replica"),
)


@pytest.fixture
def bundle(stocked_shop, tmp_path):
    return retrained(stocked_shop.bundle, tmp_path / "v1", ITEMS, 0)


@pytest.fixture
def node(needs_redis):
    options = "--appendonly", "yes", "--repl-diskless-sync-delay", 0, *USERS
    with ExitStack() as stack:
        yield lambda: stack.enter_context(RedisServer(*options))


def follow(replica, primary):
    def has_caught_up():
        own, other = replica.client.info(), primary.client.info()
        is_settled = own["master_link_status"] == "up" and not own["aof_rewrite_in_progress"]
        is_level = all(own[name] == other[name] for name in ("master_replid", "master_repl_offset"))
        return is_settled and is_level and not own["aof_rewrite_scheduled"]

    replica.client.replicaof("127.0.0.1", primary.port)
    wait_for(has_caught_up)


def staleness(worker, bundle, redis):
    return {worker(bundle, url_as(user, redis)).is_stale() for user in ("server", "informed_server")}


def reprice(bundle, url):
    Updater(bundle.path, url).update(items={1: {"price": 5}})


def assert_stale_until_an_update(worker, bundle, redis, publisher):
    assert staleness(worker, bundle, redis) == {True}
    dinserve("update", bundle.path, "--redis-url", url_as(publisher, redis))
    assert staleness(worker, bundle, redis) == {False}
    expected = scores_with(bundle, [1], {1: ITEMS[1] | {"price": 5}})
    assert_close(worker(bundle, redis.url).predict([1])["scores"], expected, 1e-6)


@pytest.mark.parametrize(
    ("afterwards", "publisher"),
    [
        ("restarts", "publisher"),
        ("restarts", "informed_publisher"),
        ("hands back", "publisher"),
        ("hands back", "informed_publisher"),
        ("forgets its replication", "informed_publisher"),
    ],
)
def test_a_promoted_replica_that(afterwards, publisher, bundle, node, worker):
    first, second = node(), node()
    dinserve("publish", bundle.path, "--redis-url", url_as(publisher, first))
    follow(second, first)
    assert staleness(worker, bundle, first) == {False}
    second.client.replicaof("NO", "ONE")
    reprice(bundle, url_as(publisher, first))
    if afterwards == "restarts":
        second.kill()
        second.start()
    elif afterwards == "hands back":
        follow(first, second)
        first.client.replicaof("NO", "ONE")
    else:
        second.client.config_set("repl-backlog-ttl", 1)  # By default, an hour
        wait_for(lambda: not second.client.info()["repl_backlog_active"])
    assert_stale_until_an_update(worker, bundle, first if afterwards == "hands back" else second, publisher)


def test_an_append_only_file_that_lacks_its_end(bundle, node, worker, tmp_path):
    """As after a power cut, or from a backup. A replica that joins later is no wiser."""
    redis, replica = node(), node()
    dinserve("publish", bundle.path, "--redis-url", redis.url)
    folder = Path(redis.client.config_get("dir")["dir"]) / "appendonlydir"
    backup = shutil.copytree(folder, tmp_path / "backup")
    reprice(bundle, redis.url)
    redis.kill()
    shutil.copytree(backup, folder, dirs_exist_ok=True)
    redis.start()
    follow(replica, redis)
    on_replica = worker(bundle, replica.url)
    assert on_replica.is_stale()
    assert_stale_until_an_update(worker, bundle, redis, "informed_publisher")
    wait_for(lambda: not on_replica.is_stale())
