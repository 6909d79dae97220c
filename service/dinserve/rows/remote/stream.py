"""Each version's stream of live updates in Redis, which mirrors the log.

An entry's id is `<update number>-1`. A long one is followed by an empty `<update number>-2`, so that reading the last
entry is always cheap. The first entry says what the stream was built from, and those numbered 0 after it hold the state
at the log's horizon. A stream is one key, so Redis loses all of it or none. It grows only by entries that name the
token of the one before, and is otherwise replaced whole.
"""

import secrets
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, Self

import orjson

from dinserve.errors import UpdateError
from dinserve.rows.remote import runs
from dinserve.rows.remote.connection import Link
from dinserve.rows.remote.layout import Keys
from dinserve.rows.remote.versions import Published, list_versions
from dinserve.rows.update_log.changes import Logged, UpdateLog
from dinserve.rows.update_log.lineage import Lineage

_BATCH_BYTES = 2**20
_LONG_BYTES = 2000
_NO_UPDATE = "start"

# KEYS are a stream, and the run of Redis in which a command last found it complete.
_LAST = "local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]"
_APPEND = f"""{_LAST}
if (last and last[2][2] or '') ~= ARGV[1] then return 0 end
for at = 2, #ARGV, 3 do
    redis.call('XADD', KEYS[1], ARGV[at], 'token', ARGV[at + 1], 'body', ARGV[at + 2])
end
return 1
"""
_VOUCH = f"""{_LAST}
if last == nil or last[2][2] ~= ARGV[1] then return 0 end
local marker = ARGV[2]
{runs.VOUCH}
return 1
"""
_READ = f"""{runs.GATHER_EVIDENCE}
local found, size, start = {{}}, 0, ARGV[1]
while #found < 2 or size < {_BATCH_BYTES} do
    local entry = redis.call('XRANGE', KEYS[1], start, '+', 'COUNT', 1)[1]
    if entry == nil then return {{found, 1, evidence}} end
    local body = entry[2][#entry[2]]
    found[#found + 1] = {{entry[1], entry[2][2], body}}
    size, start = size + #body + 1000, '(' .. entry[1]
end
return {{found, 0, evidence}}
"""


class StreamEntry(NamedTuple):
    id: str
    token: str
    """The update's, then after a slash whatever tells this account of it from another."""
    body: bytes

    @property
    def number(self) -> int:
        return int(self.id.partition("-")[0])

    @property
    def update_token(self) -> str:
        return self.token.partition("/")[0]

    @classmethod
    def read(cls, id_: bytes, token: bytes, body: bytes) -> Self:
        return cls(id_.decode(), token.decode(), body)


class Reading(NamedTuple):
    entries: list[StreamEntry]
    at_end: bool
    doubt: str
    """What Redis itself shows against the stream being complete. Only a reading at the end has any."""


async def read_from(link: Link, keys: Keys, version: str, start: str) -> Reading:
    """A few entries from `start` on."""
    found, at_end, evidence = await link.client.eval(_READ, 2, keys.updates(version), keys.vouched(version), start)
    doubt = await runs.doubt_from(evidence, link, keys.marked(version)) if at_end else ""
    return Reading([StreamEntry.read(*each) for each in found], bool(at_end), doubt)


def _entries(logged: Iterable[Logged], lineage: Lineage) -> Iterator[StreamEntry]:
    for number, token, update in logged:
        token += f"/{lineage.revision}" * bool(lineage.revision)
        yield StreamEntry(f"{number}-1", token, body := orjson.dumps(update))
        if len(body) > _LONG_BYTES:
            yield StreamEntry(f"{number}-2", token, b"{}")


class Streams:
    """For use while the log is locked, so that no two commands write a stream at once."""

    def __init__(self, client: Any, keys: Keys, log: UpdateLog) -> None:
        self._client, self._keys, self._log = client, keys, log

    def _ends(self, version: str) -> list[StreamEntry]:
        """The first entry and the last, unless the stream is missing."""
        key = self._keys.updates(version)
        stored = self._client.xrange(key, count=1) + self._client.xrevrange(key, count=1)
        return [StreamEntry.read(id_, fields[b"token"], fields[b"body"]) for id_, fields in stored]

    def _require(self, model: str, number: int, token: str, holder: str) -> None:
        if not self._log.has(model, number, token):
            noted = self._client.get(self._keys.update_log)
            hint = f". Redis was last filled from {noted.decode(errors='replace')}" if noted else ""
            raise UpdateError(
                f"{holder} an update {number} that isn't in {self._log.path}: "
                f"name the log that holds it with --update-log{hint}"
            )

    def adopt(self, forget_witnesses: bool = False) -> dict[str, Published]:
        """Notes Redis's versions in the log. Raises unless it has every update that they and the servers have."""
        published = list_versions(self._client, self._keys)
        for version, each in published.items():
            lineage = self._log.lineage(version) or each.lineage
            if ends := self._ends(version):
                self._require(each.lineage.model, ends[-1].number, ends[-1].update_token, "Redis has")
                if not lineage.signature and ends[0].number:  # Format 1 began a stream where its catalogue ends.
                    lineage = lineage.model_copy(update={"as_of_update": ends[0].number})
            if lineage != self._log.lineage(version):
                self._log.note_version(version, lineage)
        self.check_witnesses(forget_witnesses)
        return published

    def check_witnesses(self, forget: bool = False) -> None:
        """Raises unless the log has the updates that servers miss, or else forgets those."""
        for model, seen in self._client.hgetall(self._keys.seen).items():
            number, token = seen.decode().split()
            if not forget:
                self._require(model.decode(), int(number), token, "a server has")
            elif not self._log.has(model.decode(), int(number), token):
                self._client.hdel(self._keys.seen, model)

    def deliver(self, version: str, create: bool = False) -> bool:
        """Makes the stream say all that the log says. False if Redis doesn't have it, or loses it meanwhile."""
        lineage, ends = self._log.lineage(version), self._ends(version)
        if not lineage or not (ends or create):
            return False
        horizon = self._log.horizon(lineage.model)
        origin = {name: each for name, each in {"horizon": horizon, "revision": lineage.revision}.items() if each}
        if ends and orjson.loads(ends[0].body) == origin:
            pending = _entries(self._log.updates_after(lineage, ends[-1].number), lineage)
            token = self._append(self._keys.updates(version), ends[-1].token, pending)
        else:
            token = self._build(version, lineage, horizon, orjson.dumps(origin))
        return token is not None and self._vouch(version, token)

    def _vouch(self, version: str, token: str) -> bool:
        """Notes in which run of Redis the stream was complete, if it ends in this token."""
        key, others = self._keys.updates(version), map(bytes.decode, self._client.hgetall(self._keys.versions))
        marker = runs.marker_beside(self._client, key, map(self._keys.vouched, [version, *others]))
        keys = key, self._keys.vouched(version), self._keys.marked(version)
        return bool(self._client.eval(_VOUCH, 3, *keys, token, marker))

    def _build(self, version: str, lineage: Lineage, horizon: int, origin: bytes) -> str | None:
        """It appears whole, so that no server takes a part of it for all there is."""
        draft, token = self._keys.updates(version, "-draft"), f"{_NO_UPDATE}/{secrets.token_hex(4)}"
        start = chain([origin], map(orjson.dumps, self._log.state_at_horizon(lineage)))
        since = [Logged(horizon, str(self._log.token(horizon)), {})] if horizon else []
        entries = chain(
            (StreamEntry(f"0-{place}", token, body) for place, body in enumerate(start, 1)),
            _entries(chain(since, self._log.updates_after(lineage, horizon)), lineage),
        )
        self._client.unlink(draft)
        if last := self._append(draft, "", entries):
            self._client.rename(draft, self._keys.updates(version))
        return last

    def _append(self, key: str, token: str, entries: Iterator[StreamEntry]) -> str | None:
        """After the entry with this token. Returns the last one's, or None if the stream isn't as it was."""
        while True:
            batch, size = [], 0
            while size < _BATCH_BYTES and (entry := next(entries, None)):
                batch.append(entry)
                size += len(entry.body) + 100
            if not batch:
                return token
            if not self._client.eval(_APPEND, 1, key, token, *chain(*batch)):
                return None
            token = batch[-1].token
