"""Each version's stream of live updates in Redis, which mirrors the log.

An entry's id is `<update number>-1`. A long one is followed by an empty `<update number>-2`, so that reading the last
entry is always cheap. The first entry marks where the version starts. A stream is one key, so Redis
loses all of it or none, and it grows only by entries that name the token of the one before.
"""

import secrets
from typing import Any, NamedTuple, Self

import orjson

from dinserve.errors import UpdateError
from dinserve.remote.layout import Keys
from dinserve.remote.update_log import UpdateLog

_BATCH_BYTES = 2**20
_LONG_BYTES = 2000
_NO_UPDATE = "start"

_APPEND = """
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
if last == nil or last[2][2] ~= ARGV[1] then return end
for at = 2, #ARGV, 4 do
    redis.call('XADD', KEYS[1], ARGV[at], 'token', ARGV[at + 1], 'changes', ARGV[at + 2], 'body', ARGV[at + 3])
end
"""


_READ = f"""
local found, size, start = {{}}, 0, ARGV[1]
while #found < 2 or size < {_BATCH_BYTES} do
    local entry = redis.call('XRANGE', KEYS[1], start, '+', 'COUNT', 1)[1]
    if entry == nil then return {{1, found}} end
    found[#found + 1] = {{entry[1], entry[2][2], entry[2][4], entry[2][6]}}
    size, start = size + #entry[2][6] + 1000, '(' .. entry[1]
end
return {{0, found}}
"""


class StreamEntry(NamedTuple):
    id: str
    token: str
    changes: int
    """How many items and rows the stream has changed, up to and including this entry."""
    body: bytes

    @property
    def number(self) -> int:
        return int(self.id.partition("-")[0])

    @classmethod
    def read(cls, id_: bytes, token: bytes, changes: bytes, body: bytes) -> Self:
        return cls(id_.decode(), token.decode(), int(changes), body)


async def read_from(client: Any, key: str, start: str) -> tuple[list[StreamEntry], bool]:
    """A few entries from `start` on, and whether they reach the end."""
    at_end, found = await client.eval(_READ, 1, key, start)
    return [StreamEntry.read(*each) for each in found], bool(at_end)


def count_changes(update: dict[str, Any]) -> int:
    return len(update.get("items", ())) + sum(map(len, update.get("rows", {}).values()))


class Streams:
    """Any number of processes may deliver at once."""

    def __init__(self, client: Any, keys: Keys, log: UpdateLog) -> None:
        self._client, self._keys, self._log = client, keys, log

    def last_entry(self, version: str) -> StreamEntry | None:
        """None if the stream is missing. Raises if it was written from another log."""
        return self._last_entry(self._keys.updates(version))

    def _last_entry(self, key: str) -> StreamEntry | None:
        if not (stored := self._client.xrevrange(key, count=1)):
            return None
        last = StreamEntry.read(stored[0][0], *stored[0][1].values())
        if self._token(last.number) != last.token:
            raise UpdateError(
                f"Redis has an update {last.number} that isn't in {self._log.path}: "
                "name the log that holds it with --update-log"
            )
        return last

    def _token(self, number: int) -> str | None:
        return next((each.token for each in self._log.read(number, 0)), None) if number else _NO_UPDATE

    def check_log_reaches(self, number: int) -> str:
        if (token := self._token(number)) is None:
            raise UpdateError(
                f"the catalogue is as of update {number}, which isn't in {self._log.path}: "
                "name the log that holds it with --update-log"
            )
        return token

    def create(self, version: str, after: int) -> None:
        """Unless the stream exists. It appears whole, so that no server takes a part of it for all there is."""
        if self.last_entry(version):
            return
        draft = self._keys.updates(version, f"-draft-{secrets.token_hex(4)}")
        first = {"token": self.check_log_reaches(after), "changes": 0, "body": b"{}"}
        self._client.xadd(draft, first, id=f"{after}-1")
        try:
            self._extend(draft, version)
            self._client.renamenx(draft, self._keys.updates(version))
        finally:
            self._client.unlink(draft)

    def deliver(self, version: str) -> StreamEntry | None:
        """Appends all that the log has and the stream lacks. None if the stream is missing."""
        return self._extend(self._keys.updates(version), version)

    def _extend(self, key: str, version: str) -> StreamEntry | None:
        while (last := self._last_entry(key)) and (pending := self._log.read(last.number + 1, _BATCH_BYTES)):
            arguments: list[Any] = []
            changes = last.changes
            for logged in pending:
                update = orjson.loads(logged.body)
                if logged.model_version != version:  # Rows mean nothing to another network.
                    update.pop("rows", None)
                changes += count_changes(update)
                arguments += [f"{logged.number}-1", logged.token, changes, body := orjson.dumps(update)]
                if len(body) > _LONG_BYTES:
                    arguments += [f"{logged.number}-2", logged.token, changes, b"{}"]
            self._client.eval(_APPEND, 1, key, last.token, *arguments)
        return last
