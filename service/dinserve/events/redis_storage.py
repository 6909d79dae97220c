"""The store in Redis, standalone or a Cluster.

Each shard is a hash, which holds its users' bases and tails and also the store's identity. All of them are made at the
start, and Redis evicts or loses only whole keys. So the one command that reads a user also shows whether the shard is
still the store's, and a lost user is never taken for a new one.
"""

import asyncio
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha1
from itertools import count
from typing import Any

import redis.asyncio
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import NoScriptError, ResponseError

from dinserve.errors import StoreError, first_line
from dinserve.events.record import FORMAT_VERSION
from dinserve.events.storage import BASE_IDENTITY_BYTES, SHARDS, Fold, Stored, check_format, shard_of
from dinserve.rows.remote.connection import FAILURES, Link
from dinserve.rows.remote.tasks import Tasks

log = logging.getLogger(__name__)

_GROUPS = 64
"""A group of shards is in one slot of a Cluster, so one script can write to all of them."""
_MARKS_AT_ONCE = 10_000
_STEPS = 5
_MOST_CALLS = 64  # The client refuses more than 100 connections.
_IDENTITY, _TAIL = b"identity", b"+"
_LOST = "LOST"

# Every script's ARGV[1] is the identity. It changes nothing unless all its keys have that.
_CHECK = f"""
for _, key in ipairs(KEYS) do
    if redis.call('HGET', key, 'identity') ~= ARGV[1] then return redis.error_reply('{_LOST} data') end
end
"""
# A full Redis lets a script write once it has deleted. So erasing, folding and sweeping can still make room.
_EVEN_IF_FULL = "redis.call('HDEL', KEYS[1], '')"
_CREATE = "for _, key in ipairs(KEYS) do redis.call('HSETNX', key, 'identity', ARGV[1]) end"
_APPEND = f"""{_CHECK}
local long, found = tonumber(ARGV[2]), {{}}
for n, key in ipairs(KEYS) do
    local digest = string.sub(ARGV[n + 2], 1, 16)
    local tail = (redis.call('HGET', key, digest .. '+') or '') .. string.sub(ARGV[n + 2], 17)
    redis.call('HSET', key, digest .. '+', tail)
    if #tail >= long then found[#found + 1] = digest end
end
return found
"""
_FOLD = f"""{_CHECK}
local undone = {{}}
for n, key in ipairs(KEYS) do
    local digest, identity, read, base = unpack(ARGV, 4 * n - 2, 4 * n + 1)
    local stored = redis.call('HMGET', key, digest, digest .. '+')
    local tail = stored[2] or ''
    if string.sub(stored[1] or '', 1, {BASE_IDENTITY_BYTES}) == identity and string.sub(tail, 1, #read) == read then
        redis.call('HDEL', key, digest, digest .. '+')
        if base ~= '' then redis.call('HSET', key, digest, base) end
        if #tail > #read then redis.call('HSET', key, digest .. '+', string.sub(tail, #read + 1)) end
    else
        undone[#undone + 1] = digest
    end
end
return undone
"""
# Erasures are numbered fields of the store's own hash, so they can't be lost without it.
_MARK = f"""{_CHECK} {_EVEN_IF_FULL}
redis.call('HSET', KEYS[1], redis.call('HINCRBY', KEYS[1], 'erasures', 1), ARGV[2])
"""
_MARKS = f"""{_CHECK}
local first, last = tonumber(ARGV[2]), tonumber(redis.call('HGET', KEYS[1], 'erasures') or 0)
local found = {{}}
for number = first, math.min(last, first + {_MARKS_AT_ONCE}) do
    found[#found + 1] = redis.call('HGET', KEYS[1], number)
end
return found
"""
_TURN = f"""{_CHECK}
if tonumber(redis.call('HGET', KEYS[1], 'turn') or 0) >= tonumber(ARGV[2]) then return false end
{_EVEN_IF_FULL}
redis.call('HSET', KEYS[1], 'turn', ARGV[2])
return redis.call('HINCRBY', KEYS[1], 'turns', 1)
"""
_BEGIN = """
if redis.call('HSETNX', KEYS[1], 'identity', ARGV[1]) == 1 then redis.call('HSET', KEYS[1], 'format', ARGV[2]) end
"""


def _tags() -> list[int]:
    """For each group, the first number that hashes into its share of the slots, so that nodes get even shares."""
    tags: dict[int, int] = {}
    for number in count():
        tags.setdefault(key_slot(b"%d" % number) * _GROUPS // REDIS_CLUSTER_HASH_SLOTS, number)
        if len(tags) == _GROUPS:
            break
    return [tags[group] for group in range(_GROUPS)]


class RedisStorage:
    def __init__(self, url: str, prefix: str, timeout: float) -> None:
        if not re.fullmatch(r"[\w.-]+", prefix, re.ASCII):
            raise StoreError("a Redis prefix may hold only letters, digits, '.', '-' and '_'")
        self._link, self._timeout, self.name = Link(url), timeout, f"the event store {prefix} in Redis"
        tags = _tags()
        self._own_key = f"{prefix}:store".encode()
        self._keys = [f"{prefix}:{{{tags[shard % _GROUPS]}}}:{shard}".encode() for shard in range(SHARDS)]
        self._identity = b""
        self._marks_seen, self._last_mark = 0, b""
        self._doubt = ""
        self._asked: list[tuple[bytes, asyncio.Future[Stored]]] = []
        self._tasks, self._connections = Tasks(), asyncio.Semaphore(_MOST_CALLS)

    def _lost(self) -> StoreError:
        return StoreError(f"{self.name} has lost data: it was flushed, evicted, or restarted without its files")

    def _failure(self, error: Exception) -> StoreError:
        return self._lost() if _LOST in str(error) else StoreError(f"can't use {self.name}: {first_line(error)}")

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise self._failure(error) from None

    @property
    def _client(self) -> Any:
        """What a deposed primary acknowledges is lost, and what it answers is stale."""
        if self._doubt:
            raise StoreError(f"can't use {self.name}: {self._doubt}")
        return self._link.client

    async def _run(self, script: str, keys: Sequence[bytes], *arguments: object) -> Any:
        sent = len(keys), *keys, self._identity, *arguments
        with self._failures():
            async with self._connections:
                try:
                    return await self._client.evalsha(sha1(script.encode(), usedforsecurity=False).hexdigest(), *sent)
                except NoScriptError:
                    return await self._client.eval(script, *sent)

    async def _run_for_each(
        self, script: str, rows: Iterable[tuple[int, Sequence[bytes]]], *first: object
    ) -> list[Any]:
        """`rows` are shards, each with arguments. A standalone Redis takes them all in one call."""
        groups = _GROUPS if isinstance(self._client, redis.asyncio.RedisCluster) else 1
        calls: defaultdict[int, tuple[list[bytes], list[bytes]]] = defaultdict(lambda: ([], []))
        for shard, arguments in rows:
            keys, gathered = calls[shard % groups]
            keys.append(self._keys[shard])
            gathered += arguments
        running = [self._run(script, keys, *first, *gathered) for keys, gathered in calls.values()]
        replies = _unless_failed(await asyncio.gather(*running, return_exceptions=True))
        return [each for reply in replies for each in reply or ()]

    async def open(self, create: bool) -> bool:
        every_shard = [(shard, ()) for shard in range(SHARDS)]
        with self._failures():
            self._doubt = await self._link.open()
            if await self._link.is_replica():
                raise StoreError(f"can't use {self.name}: this is a replica, whose events may be out of date")
            fields = _IDENTITY, "format", "complete"
            if is_new := not await self._client.exists(self._own_key):
                if not create:
                    raise StoreError(f"{self.name} doesn't exist")
                found = await self._run_for_each("return {redis.call('EXISTS', unpack(KEYS))}", every_shard)
                if any(found) and not await self._client.exists(self._own_key):
                    raise self._lost()
                self._identity = os.urandom(8).hex().encode()
                await self._run(_BEGIN, [self._own_key], FORMAT_VERSION)
            identity, version, is_complete = await self._client.hmget(self._own_key, fields)
            is_new, self._identity = is_new and identity == self._identity, identity
            check_format(int(version or 0), self.name)
            if not is_complete:
                await self._run_for_each(_CREATE, every_shard)
                await self._client.hset(self._own_key, "complete", 1)
            await self._run_for_each(_CHECK, every_shard)
            await self._warn_of_settings()
        return is_new

    async def _warn_of_settings(self) -> None:
        """A managed Redis, or a user's permissions, may keep these from us."""
        is_cluster = isinstance(self._client, redis.asyncio.RedisCluster)
        problems = set()
        for target in [{"target_nodes": each} for each in self._client.get_primaries()] if is_cluster else [{}]:
            with suppress(ResponseError):
                info = await self._client.info(**target)
                if info.get("maxmemory") and info.get("maxmemory_policy", "").startswith("allkeys"):
                    problems.add("Redis may evict the event store: set maxmemory-policy noeviction")
                if info.get("aof_enabled") == 0:
                    problems.add("Redis will lose acknowledged events if it crashes: set appendonly yes")
                elif (await self._client.config_get("appendfsync", **target)).get("appendfsync", "always") != "always":
                    problems.add("Redis may lose acknowledged events if its machine crashes: set appendfsync always")
        for problem in sorted(problems):
            log.warning("%s", problem)

    async def retention(self, new: bytes | None) -> bytes | None:
        with self._failures():
            kept: bytes | None = await self._client.hget(self._own_key, "retention")
            if new and new != kept:
                await self._client.hset(self._own_key, "retention", new)
        return new or kept

    async def read(self, digest: bytes) -> Stored:
        """The reads of one turn of the loop share a call, since most of a call's cost is the client's own."""
        if not self._asked:
            self._tasks.start(self._answer_asked())
        answer: asyncio.Future[Stored] = asyncio.get_running_loop().create_future()
        self._asked.append((digest, answer))
        return await answer

    async def _answer_asked(self) -> None:
        asked, self._asked = self._asked, []
        answers: list[Stored | StoreError] = []
        failure = StoreError(f"{self.name} didn't answer within {self._timeout * 1000:g} ms")
        try:
            with _Patience(self._timeout):
                answers = await self._stored([digest for digest, _ in asked])
        except StoreError as error:
            failure = error
        finally:
            for (_, waiting), answer in zip(asked, answers or [failure] * len(asked), strict=True):
                if not waiting.done():
                    waiting.set_exception(answer) if isinstance(answer, StoreError) else waiting.set_result(answer)

    async def _stored(self, digests: Sequence[bytes]) -> list[Stored | StoreError]:
        """One shard's failure isn't another's."""
        calls = [("HMGET", self._keys[shard_of(each)], _IDENTITY, each, each + _TAIL) for each in digests]
        with self._failures():
            async with self._connections:
                if len(calls) == 1:
                    replies = [await self._client.execute_command(*calls[0])]
                else:
                    pipeline = self._client.pipeline(transaction=False)
                    for call in calls:
                        pipeline.execute_command(*call)
                    replies = await pipeline.execute(raise_on_error=False)
        return list(map(self._stored_in, replies))

    def _stored_in(self, reply: list[bytes | None] | Exception) -> Stored | StoreError:
        if isinstance(reply, Exception):
            return self._failure(reply)
        identity, base, tail = reply
        return Stored(base or b"", tail or b"") if identity == self._identity else self._lost()

    async def read_many(self, digests: Sequence[bytes]) -> list[Stored]:
        return _unless_failed(await self._stored(digests))

    async def append(self, tails: Mapping[bytes, bytes], long: int) -> list[bytes]:
        rows = [(shard_of(digest), (digest + tail,)) for digest, tail in tails.items()]
        return await self._run_for_each(_APPEND, rows, long)

    async def fold(self, folds: Sequence[Fold]) -> bool:
        rows = [(shard_of(key), (key, read.base[:BASE_IDENTITY_BYTES], read.tail, base)) for key, read, base in folds]
        return not await self._run_for_each(_FOLD, rows)

    async def mark(self, erasure: bytes) -> None:
        await self._run(_MARK, [self._own_key], erasure)

    async def new_marks(self) -> list[bytes]:
        with self._failures():
            self._doubt = await self._link.open()
        marks: list[bytes] = await self._run(_MARKS, [self._own_key], max(self._marks_seen, 1))
        if self._marks_seen and marks[:1] != [self._last_mark]:  # A failover has lost the last ones.
            self._marks_seen = 0
            return await self.new_marks()
        if marks := marks[bool(self._marks_seen) :]:
            self._marks_seen, self._last_mark = self._marks_seen + len(marks), marks[-1]
        return marks

    async def take_turn(self, turn: int) -> int | None:
        turns: int | None = await self._run(_TURN, [self._own_key], turn)
        return turns

    async def digests_in(self, shard: int) -> list[bytes]:
        with self._failures():
            fields = await self._client.hkeys(self._keys[shard])
        return list({each[:16] for each in fields if each != _IDENTITY})

    async def release_space(self) -> None:
        """Redis has done so."""

    async def close(self) -> None:
        await self._tasks.end()
        await self._link.close()


def _unless_failed(results: Sequence[Any]) -> list[Any]:
    if failure := next((each for each in results if isinstance(each, BaseException)), None):
        raise failure
    return list(results)


class _Patience:
    """Cancels the current task once it has waited so long. A pause of our own loop counts as one step of that."""

    def __init__(self, seconds: float) -> None:
        self._step = seconds / _STEPS

    def __enter__(self) -> None:
        self._wait(asyncio.current_task(), _STEPS)

    def _wait(self, task: Any, steps: int) -> None:
        if steps:
            self._timer = task.get_loop().call_later(self._step, self._wait, task, steps - 1)
        else:
            task.cancel()

    def __exit__(self, *exception: object) -> None:
        self._timer.cancel()
