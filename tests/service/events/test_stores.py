"""The store on a file, a Redis and a Cluster."""

import asyncio
import itertools
import os
import re
import signal
import sqlite3
import stat
import subprocess
import time
import uuid
from contextlib import AsyncExitStack, closing
from functools import partial
from random import Random

import pytest

from dinserve.errors import RemoteError, StoreError
from dinserve.events import file_storage
from dinserve.events import store as store_module
from dinserve.events.event import SECOND, user_digest
from dinserve.events.record import Past, Retention
from dinserve.events.storage import SHARDS, shard_of
from dinserve.events.store import ERASURE_SECONDS, open_store
from tests.cases import ROOT
from tests.redis_servers import RedisServer, SentinelServer, cluster
from tests.service.events.made_up import ACTIONS, FOREVER, event, held, in_batches, made_up, standing
from tests.service.events.opening import in_a_loop, items_of, opened


@pytest.fixture(scope="module")
def standalone(needs_redis):
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def nodes(needs_redis):
    with cluster("--appendonly", "yes", "--appendfsync", "no") as servers:
        yield servers


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.db"


@pytest.fixture(params=["file", "redis", "cluster"])
def place(request, path):
    """How to open a store of this test's own."""
    if request.param == "file":
        return {"location": path}
    server = request.getfixturevalue("standalone") if request.param == "redis" else request.getfixturevalue("nodes")[0]
    return {"location": server.url, "prefix": uuid.uuid4().hex}


@in_a_loop
async def test_concurrent_writers_in_any_order_leave_the_same_events(place):
    random, retention = Random(0), Retention(most_events=30)
    events = {user: made_up(random, user, 40) for user in range(8)}
    events |= {user: made_up(random, user, 300, lead=30) for user in range(8, 12)}
    batches = in_batches(random, [each for own in events.values() for each in own])
    async with AsyncExitStack() as stack:
        stores = await asyncio.gather(*(open_store(retention=retention, **place) for _ in range(3)))
        for store in stores:
            stack.push_async_callback(store.close)

        async def write(store):
            while batches:
                await store.add(batches.pop())

        await asyncio.gather(*map(write, 2 * stores))
        for user, own in events.items():
            past = await stores[user % 3].read(user)
            assert past.describe() == Past.of(own, retention).describe()
            if user < 8:
                found = [each for action in ACTIONS for each in held(past, user, action)]
                assert sorted(map(repr, found)) == sorted(map(repr, standing(own)))
            else:
                assert past.before("not_clicked", FOREVER).is_partial


@in_a_loop
async def test_another_worker_sees_an_event_at_once_and_an_erasure_soon(place):
    async with opened(retention=Retention(most_events=7), **place) as one, opened(create=False, **place) as other:
        assert other.retention == one.retention
        cancelled = asyncio.create_task(one.add([event(0, user="cy")]))
        asyncio.get_running_loop().call_soon(cancelled.cancel)
        await one.add([event(1), event(2, user="bob")])
        assert await asyncio.gather(*(items_of(other, user) for user in ("ann", "bob", "new"))) == [[1], [2], []]

        await one.erase("ann")
        await other.add([event(1)])  # It doesn't know yet.
        assert not await other.read("ann")
        await asyncio.sleep(ERASURE_SECONDS)
        assert other.erased.keys() == {user_digest("ann")}
        assert await other.add([event(1), event(3)._replace(time=round(time.time() * SECOND))]) == 1
        assert [await items_of(one, user) for user in ("ann", "bob")] == [[3], [2]]
    async with opened(**place) as later:
        assert later.erased.keys() == {user_digest("ann")}


@in_a_loop
async def test_a_missing_store_is_an_error_unless_it_may_be_made(place):
    with pytest.raises(StoreError, match="doesn't exist"):
        await open_store(create=False, **place)


@pytest.mark.parametrize("kind", ["file", "redis"])
@in_a_loop
async def test_workers_sweep_away_what_has_expired(kind, path, standalone, monkeypatch):
    def size():
        return path.stat().st_size if kind == "file" else standalone.client.info("memory")["used_memory"]

    users = list(itertools.islice((n for n in itertools.count() if shard_of(user_digest(n)) in (1, 2)), 20))
    location = path if kind == "file" else standalone.url
    async with opened(location, prefix="swept") as store:
        await store.add([event(n, n, user=user, values={"n": "x" * 900}) for user in users for n in range(100)])
    full = size()
    await asyncio.sleep(0.01)
    monkeypatch.setattr(store_module, "_TURN_SECONDS", 0.02)
    async with opened(location, Retention(days=1e-8), prefix="swept"), asyncio.timeout(10):
        while size() > full - 1_700_000:
            await asyncio.sleep(0.02)


@in_a_loop
async def test_erased_events_leave_the_private_files(path):
    random, users = Random(0), range(400)
    async with opened(path) as store, opened(path):
        for second in range(40):
            senders = random.sample(users, 200)
            await store.add([event(f"secret-{user}-", second, user=user) for user in senders])
        for user in users[::4]:
            await store.erase(user)
        files, kept = sorted(path.parent.iterdir()), {b"secret-%d-" % user for user in users if user % 4}
        assert [stat.S_IMODE(each.stat().st_mode) for each in files] == [0o600] * 3
        # Not by this process, since closing a file would release SQLite's locks on it.
        search = partial(subprocess.check_output, ["grep", "-aoh", "secret-[0-9]*-", *files])
        assert len(set(search().split()) - kept) <= 3  # SQLite may leave a copy of a row that it has moved.
        change(path, "VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        assert set(search().split()) == kept
        await store.add([event(1)])
        assert await items_of(store, "ann") == [1]


@pytest.mark.parametrize("end", ["", "-wal"])
@in_a_loop
async def test_a_deleted_file_is_no_new_user(path, end):
    async with opened(path) as store:
        await store.add([event(1)])
        path.with_name(path.name + end).unlink()
        for call in (store.read("ann"), store.add([event(2)]), store.erase("ann")):
            with pytest.raises(StoreError, match="deleted"):
                await call
        await asyncio.sleep(0.3)
        assert store.fault
        assert str(path) not in store.fault


def change(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: change(path, "PRAGMA user_version = 2"), "format version 2"),
        (lambda path: change(path, "PRAGMA application_id = 0"), "isn't a dinserve event store"),
        (lambda path: change(path, "UPDATE tails SET data = substr(data, 1, 30)"), "damaged"),
        (lambda path: path.write_text("user,item\n" * 1000), "not a database"),
        (lambda path: os.truncate(path, 8192), "malformed"),
        (lambda path: os.truncate(path, 0), "empty file"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0")), "malformed"),
    ],
)
@in_a_loop
async def test_a_spoilt_file_is_no_new_user(path, spoil, words):
    async with opened(path) as store:
        await store.add([event(1)])
    spoil(path)
    with pytest.raises(StoreError, match=words):
        async with opened(path, create=False) as store:
            await store.read("ann")


@in_a_loop
async def test_a_locked_or_full_file_refuses_writes_and_still_serves_reads(path, monkeypatch):
    monkeypatch.setattr(file_storage, "_LOCK_SECONDS", 0.05)
    async with opened(path) as store:
        await store.add([event(1)])
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN EXCLUSIVE")
            with pytest.raises(StoreError, match="locked"):
                await store.add([event(2, 1)])
            assert await items_of(store, "ann") == [1]
        store._storage._writer.execute("PRAGMA max_page_count = 1")
        with pytest.raises(StoreError, match="disk is full"):
            await store.add([event(n, n, user=user) for user in ("ann", "bob") for n in range(500)])
        await store.add([event(3, 2)])
        assert [await items_of(store, user) for user in ("ann", "bob")] == [[1, 3], []]


@in_a_loop
async def test_a_redis_that_hangs_stops_or_forgets_is_no_new_user(redis_server, caplog):
    async with opened(redis_server.url, timeout=0.05) as store:
        assert "set appendonly yes" in caplog.text
        await store.add([event(1)])
        redis_server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreError, match="within 50 ms"):
            await store.read("ann")
        redis_server.kill()
        with pytest.raises(StoreError, match="can't use"):
            await store.add([event(2)])
        redis_server.start()
        async with opened(redis_server.url):  # Another server has made a new store in its place.
            for call in (store.add([event(2)]), store.erase("ann"), store.read("ann"), store.read("new")):
                with pytest.raises(StoreError, match="lost data"):
                    await call


@in_a_loop
async def test_a_full_redis_refuses_writes_and_an_evicting_one_is_found_out(redis_server):
    users, client = range(300), redis_server.client
    async with opened(redis_server.url) as store:
        await store.add([event("x" * 1000, n, user=user) for user in users for n in range(10)])
        await store.erase(users[-1])
        client.config_set("maxmemory", client.info("memory")["used_memory_dataset"] // 2)
        with pytest.raises(StoreError, match="maxmemory"):
            await store.add([event(1)])
        assert len(await items_of(store, 0)) == 10
        await store.erase(users[-2])
        client.config_set("maxmemory", client.info("memory")["used_memory"] - 1_000_000)
        client.config_set("maxmemory-policy", "allkeys-random")
        found = await asyncio.gather(*(items_of(store, user) for user in users[:-2]), return_exceptions=True)
        assert {str(each)[-30:] if isinstance(each, StoreError) else len(each) for each in found} == {
            10,
            "or restarted without its files",
        }
    with pytest.raises(StoreError, match="lost data"):
        await open_store(redis_server.url)


@in_a_loop
async def test_a_cluster_shares_the_users_and_a_flushed_node_loses_only_its_own(nodes, caplog):
    for node in nodes:
        node.client.flushall()
    async with opened(nodes[0].url) as store:
        await store.add([event(user, user=user) for user in range(300)])
        assert "set appendfsync always" in caplog.text
        assert all(0.3 < node.client.dbsize() / SHARDS < 0.37 for node in nodes)
        nodes[1].client.flushall()
        found = await asyncio.gather(*(items_of(store, user) for user in range(300)), return_exceptions=True)
        lost = [user for user, each in enumerate(found) if each != [user]]
        assert 70 < len(lost) < 130
        assert all(isinstance(found[user], StoreError) for user in lost)
    with pytest.raises(StoreError, match="lost data"):
        await open_store(nodes[0].url)


@in_a_loop
async def test_a_newer_format_in_redis_is_refused(standalone):
    standalone.client.hset("newer:store", mapping={"identity": "a", "format": 2})
    with pytest.raises(StoreError, match="format version 2"):
        await open_store(standalone.url, prefix="newer")


@in_a_loop
async def test_the_documented_permissions_are_enough(standalone):
    page = (ROOT / "docs/event-store.md").read_text()
    standalone.client.execute_command("ACL", "SETUSER", *re.search(r"```text\nuser (.*?)```", page, re.S)[1].split())
    async with opened(standalone.url.replace("//", "//events:PASSWORD@"), Retention()) as store:
        await store.add([event(n, n) for n in range(50)])
        await store.erase("bob")
        await store.sweep([shard_of(user_digest("ann"))])
        assert await store._storage.take_turn(2**40)
        assert await items_of(store, "ann") == list(range(50))


@in_a_loop
async def test_sentinels_lead_to_the_primary_and_a_replica_is_refused(standalone):
    with SentinelServer([f"monitor main 127.0.0.1 {standalone.port} 1"]) as sentinel:
        async with opened(f"redis+sentinel://127.0.0.1:{sentinel.port}/main", prefix="watched") as store:
            await store.add([event(1)])
            assert await items_of(store, "ann") == [1]
    with (
        RedisServer("--replicaof", "127.0.0.1", standalone.port) as replica,
        pytest.raises(StoreError, match="replica"),
    ):
        await open_store(replica.url, prefix="watched")


@pytest.mark.parametrize("url", ["redis:/:hunter2@localhost", "reddis://:hunter2@localhost", ":hunter2@localhost"])
@in_a_loop
async def test_a_mistyped_url_is_no_file_and_its_password_is_not_shown(url):
    with pytest.raises(RemoteError, match="expected a Redis URL") as refusal:
        await open_store(url)
    assert "hunter2" not in str(refusal.value)
