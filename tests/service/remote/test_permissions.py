"""Users who may not send INFO, and those with the least permissions that the manual gives."""

import shutil
import sys
from contextlib import closing

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.updates import Updater
from tests.models import assert_close, by_ids, spelt_out
from tests.redis_servers import RedisServer, cluster
from tests.released.test_files import SAMPLES
from tests.servers import wait_for
from tests.service.remote.days import Worker, dinserve, items_file, retrained, scores_with
from tests.service.remote.users import UNDANGEROUS, documented, refusals, url_as, user_options

ITEMS = items_file()
LEAST = {"server": documented("server"), "publisher": documented("publisher")}
RELEASED = ["~dinserve:*", "+info", "+get", "+mget", "+set", "+hget", "+xrange", "+eval"]


@pytest.fixture
def bundle(stocked_shop, tmp_path):
    return retrained(stocked_shop.bundle, tmp_path / "v1", ITEMS, 0)


@pytest.fixture
def redis_server(needs_redis):
    users = user_options(**LEAST, app=UNDANGEROUS, released=RELEASED)
    with RedisServer(*users, "--repl-diskless-sync-delay", 0) as server:
        yield server


def assert_price(worker, price, full=None):
    reply = worker.predict([1])
    assert "degraded" not in reply
    assert_close(reply["scores"], scores_with(full or worker.bundle, [1], {1: ITEMS[1] | {"price": price}}), 1e-6)


def restart(server):
    server.kill()
    server.start()


@pytest.mark.parametrize(("server", "publisher"), [("server", "publisher"), ("app", "app")])
def test_every_command_works_and_a_snapshot_is_noticed(bundle, redis_server, worker, tmp_path, server, publisher):
    reading, writing = url_as(server, redis_server), url_as(publisher, redis_server)
    dinserve("publish", bundle.path, "--redis-url", writing, "--min-rows", 0, "--thin", tmp_path / "thin")
    updater, thin = Updater(bundle.path, writing), Bundle.open(tmp_path / "thin")
    updater.update(items={1: {"price": 5}})
    redis_server.client.save()
    updater.update(items={1: {"price": 6}})
    assert_price(running := worker(thin, reading), 6, bundle)
    assert not refusals(redis_server)

    restart(redis_server)
    started = worker(thin, reading)
    assert started.is_stale()  # Before any worker has told Redis what it lacks
    assert running.is_stale()
    assert redis_server.client.hlen("dinserve:seen") == 1
    dinserve("update", bundle.path, "--redis-url", writing)
    for each in (running, started):
        assert_price(each, 6, bundle)
    with closing(Worker(thin, reading)) as brief:
        brief.predict([30])
    assert redis_server.client.keys("dinserve:hot1:*")
    dinserve("versions", "--redis-url", writing, "--remove", bundle.manifest.model_version)
    assert not redis_server.client.keys("dinserve:[0-9a-f]*")
    assert not refusals(redis_server)


def test_a_replica_is_trusted_only_through_info_and_its_promotion_is_noticed(bundle, redis_server, worker, caplog):
    users = user_options(**LEAST, informed=documented("server", "Servers on a replica"))
    with RedisServer("--replicaof", "127.0.0.1", redis_server.port, *users) as replica:
        dinserve("publish", bundle.path, "--redis-url", url_as("publisher", redis_server))
        wait_for(lambda: replica.client.dbsize() == redis_server.client.dbsize())
        limited, privileged = worker(bundle, url_as("server", replica)), worker(bundle, url_as("informed", replica))
        wait_for(lambda: limited.is_stale() and "only INFO shows" in caplog.text)
        assert privileged.is_stale()
        Updater(bundle.path, redis_server.url).update(items={1: {"price": 5}})
        wait_for(lambda: not privileged.is_stale())
        assert limited.is_stale()

        replica.client.replicaof("NO", "ONE")
        assert limited.is_stale()
        Updater(bundle.path, url_as("publisher", replica)).update(items={1: {"price": 6}})
        assert_price(limited, 6)

    deposed = worker(bundle, url_as("server", redis_server))
    assert not deposed.is_stale()
    redis_server.client.replicaof("127.0.0.1", replica.port)  # It keeps its data and its marker.
    assert deposed.is_stale()


def test_a_server_with_only_what_release_0_1_0_needed_follows_updates_and_notices_a_restart(
    bundle, redis_server, worker
):
    dinserve("publish", bundle.path, "--redis-url", redis_server.url)
    Updater(bundle.path, redis_server.url).update(items={1: {"price": 5}})
    assert_price(running := worker(bundle, url_as("released", redis_server)), 5)
    redis_server.client.save()
    restart(redis_server)
    assert running.is_stale()
    assert running._source._health.fault is None
    dinserve("update", bundle.path, "--redis-url", redis_server.url)
    assert_price(running, 5)


def test_a_lacking_permission_is_logged_once_and_rows_still_come(bundle, redis_server, worker, tmp_path, caplog):
    dinserve("publish", bundle.path, "--redis-url", redis_server.url, "--min-rows", 0, "--thin", tmp_path / "thin")
    running = worker(Bundle.open(tmp_path / "thin"), url_as("server", redis_server))
    assert not running.is_stale()
    redis_server.client.execute_command("ACL", "SETUSER", "server", "-evalsha")
    for unseen in (4000, 4500):
        assert "stale:updates" in running.predict([unseen])["degraded"]
    assert caplog.text.count("'evalsha'") == 1


def test_what_release_0_1_0_stored_opens(redis_server, tmp_path):
    shutil.copy(SAMPLES / "dump.rdb", redis_server.client.config_get("dir")["dir"])
    restart(redis_server)
    stored = shutil.copytree(SAMPLES, tmp_path / "stored")
    with closing(Worker(Bundle.open(stored / "thin" / "v1"), url_as("server", redis_server))) as serving:
        assert serving.last_update() == 3
        assert Updater(stored / "models" / "v1", url_as("publisher", redis_server)).update(items={3: None}) == 4
        assert serving.last_update() == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
def test_a_cluster_whose_nodes_all_come_back_on_new_addresses(deploy, traffic, from_files, needs_redis):
    """127.0.0.1 stands for a name that follows the nodes. What they tell clients is their other address."""

    def at(host):
        return "--bind", "127.0.0.1", host, "--cluster-announce-ip", host

    def reply(request):
        return server.client.post("/predict", json=request).json()

    users = user_options(**{name: documented(name, "A Cluster") for name in LEAST}, app=UNDANGEROUS)
    with cluster(*users, *at("127.0.0.2")) as nodes:
        deployment = deploy(url_as("publisher", nodes[1])).publish("--min-rows", 0)
        updater, server = deployment.updater, deploy(url_as("server", nodes[1])).serve("--cache-rows", 0)
        assert reply(traffic[0][0]) == traffic[0][1]
        for node in nodes:
            node.client.save()
        updater.update(items={5: {"price": 9}})
        assert not refusals(*nodes)

        for node in nodes:
            node.kill()
        wait_for(lambda: "error" in reply(traffic[0][0]))
        for node in nodes:
            node.start(*at("127.0.0.3"))
        for node in nodes:
            for other in nodes:
                bus_port = other.client.config_get("cluster-port")["cluster-port"]
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.3", other.port, bus_port)
        wait_for(lambda: "stale:updates" in reply(traffic[0][0]).get("degraded", {}))
        wait_for(lambda: all("127.0.0.2" not in str(node.client.cluster("SLOTS")) for node in nodes))
        wait_for(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
        assert updater.catch_up() == 1
        wait_for(lambda: reply(by_ids([5])) == from_files(spelt_out([5], price=[9])))
        for user in ("app", "publisher"):
            deploy(url_as(user, nodes[0])).publish()
            dinserve(
                "versions", "--redis-url", url_as(user, nodes[0]), "--remove", deployment.bundle.manifest.model_version
            )
        assert not refusals(*nodes)
        assert all(line.startswith("{") for line in server.log.splitlines())
