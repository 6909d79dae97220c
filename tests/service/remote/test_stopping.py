"""A source always stops, and neither it nor a command leaves anything behind."""

import asyncio
import gc
import signal
import weakref

import pytest
from redis.asyncio.connection import AbstractConnection

from dinserve.bundle.reader import Bundle
from dinserve.errors import Unavailable
from dinserve.rows.remote.redis_source import RedisSource
from dinserve.settings import Settings
from tests.servers import wait_for
from tests.service.remote.days import dinserve, items_file, retrained


@pytest.fixture
def new_source(deployment):
    bundle = Bundle.open(deployment.publish().thin)
    settings = Settings(bundle=bundle.path, cache_rows=10, redis_timeout_ms=200)
    return lambda: RedisSource(bundle, settings, deployment.url)


async def assert_no_task_stays():
    """redis-py closes a connection in a task of its own, which may need another turn."""
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        assert not [each for each in others if "dinserve" in each.get_coro().cr_code.co_filename]
        assert not (await asyncio.wait(others, timeout=20))[1]


@pytest.mark.parametrize("ending", ["stopping", "cancelling its caller"])
def test_a_cancellation_that_comes_as_a_send_finishes_is_not_lost(new_source, monkeypatch, ending):
    """Stopping would then wait for ever. Each send of a start and of the next poll is tried."""
    send = AbstractConnection._send_packed_command

    async def scenario(sends):
        source, ended = new_source(), asyncio.get_running_loop().create_future()

        async def serve():
            await source.start()
            await asyncio.Event().wait()

        async def counted_send(connection, command):
            nonlocal sends
            await send(connection, command)
            if (sends := sends - 1) == 0:
                serving.cancel()
                ended.set_result(asyncio.create_task(source._tasks.end()) if ending == "stopping" else serving)

        monkeypatch.setattr(AbstractConnection, "_send_packed_command", counted_send)
        serving = asyncio.create_task(serve())
        assert not (await asyncio.wait({await ended, serving}, timeout=20))[1]
        await source.stop()
        await assert_no_task_stays()

    for sends in range(1, 12):
        asyncio.run(scenario(sends))


def test_a_source_stops_while_redis_is_frozen_and_rows_are_on_their_way(new_source, redis_server):
    async def scenario():
        await (source := new_source()).start()
        redis_server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(Unavailable):
            await source.entries({"item_id": [4000]})
        await source.stop()
        await assert_no_task_stays()

    asyncio.run(scenario())
    redis_server.process.send_signal(signal.SIGCONT)
    wait_for(lambda: len(redis_server.client.client_list()) == 1)


def test_swaps_leave_no_connection_task_key_or_object(new_source, redis_server):
    async def swap():
        await (source := new_source()).start()
        await source.entries({"item_id": [4000]})
        await source.stop()
        await assert_no_task_stays()
        return weakref.ref(source)

    async def scenario():
        await swap()
        keys = redis_server.client.dbsize()
        gc.disable()  # A cycle would keep a version's tables mapped until the next full collection.
        try:
            assert not any(source() for source in [await swap() for _ in range(20)])
        finally:
            gc.enable()
        assert redis_server.client.dbsize() == keys

    asyncio.run(scenario())
    wait_for(lambda: len(redis_server.client.client_list()) == 1)


def test_versions_that_come_and_go_leave_no_key_or_script(stocked_shop, tmp_path, redis_server, monkeypatch):
    monkeypatch.setenv("DINSERVE_REDIS_URL", redis_server.url)
    versions, sizes = [], []
    for seed in range(4):
        dinserve("publish", (bundle := retrained(stocked_shop.bundle, tmp_path / str(seed), items_file(), seed)).path)
        if versions:
            dinserve("versions", "--remove", versions[-1])
        versions.append(bundle.manifest.model_version)
        sizes.append((redis_server.client.dbsize(), redis_server.client.info()["number_of_cached_scripts"]))
    assert sizes == sizes[:1] * 4
