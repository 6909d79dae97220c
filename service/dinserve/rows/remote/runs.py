"""Telling whether Redis may have gone back in time since a command found a stream complete, and so vouched for it.

A run of Redis is known by a marker: a script that a command has it cache. No snapshot, append-only file or replica has
the cache, and any user can ask about it. INFO, which many users may not send, can also show that a restart lost
nothing, and that a replica is keeping up. Without it, neither is believed.
"""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from redis.exceptions import NoScriptError

from dinserve.rows.remote.connection import Link

_UNKNOWN = "unknown"
_SILENT_SECONDS = 11  # A primary pings its replicas every ten.
_RESTARTED = "Redis has restarted or failed over, and may have lost live updates: run dinserve update BUNDLE"
_UNLINKED = "this Redis is a replica that has lost its primary"
_UNSEEN = (
    "this Redis is a replica, and only INFO shows whether it is keeping up: use the primary, "
    "or allow INFO to the users of servers and commands and run dinserve update BUNDLE"
)


class _Vouched(NamedTuple):
    """Stored with spaces between. Earlier releases stored no marker, or nothing at all."""

    run_id: str = ""
    master_replid: str = ""
    """How a replica knows its primary's run. Empty if that may change with nothing lost."""
    marker: str = ""


class _Info(NamedTuple):
    run_id: str
    role: str
    aof_enabled: str
    master_replid: str
    master_replid2: str
    master_link_status: str
    master_last_io_seconds_ago: str

    @property
    def is_durable(self) -> bool:
        """A primary that restarts from its append-only file has lost nothing, unless it was a replica until now."""
        return self.aof_enabled == "1" and not self.master_replid2.strip("0")


# Parts of scripts, in which KEYS[2] holds what was vouched.
_FIELDS = """
local info = redis.acl_check_cmd('INFO') and redis.call('INFO', 'server', 'replication', 'persistence')
local function field(name) return string.match(info, '\\n' .. name .. ':(%w+)') or '' end
"""
VOUCH = f"""{_FIELDS}
local run = '{_UNKNOWN} {_UNKNOWN}'
if info then
    local is_replicated = field('repl_backlog_active') == '1' and field('aof_enabled') ~= '1'
    run = field('run_id') .. ' ' .. (is_replicated and field('master_replid') or '')
end
redis.call('SET', KEYS[2], run .. ' ' .. marker)
"""
"""Needs `marker`."""
GATHER_EVIDENCE = f"""{_FIELDS}
local evidence = {{redis.call('GET', KEYS[2]) or ''}}
if info then evidence = {{evidence[1], {", ".join(f"field('{name}')" for name in _Info._fields)}}} end
"""
"""Sets `evidence`, for `doubt_from`."""


def marker_beside(client: Any, key: str, vouched_keys: Iterable[str]) -> str:
    """Of the run of the node that holds `key`. It is a new one only if none of those keys names one."""
    for stored in filter(None, map(client.get, vouched_keys)):
        if marker := _Vouched(*stored.decode().split(" ")).marker:
            with suppress(NoScriptError):
                client.evalsha(marker, 1, key)
                return marker
    script = f"return 'dinserve {secrets.token_hex(16)}'"
    client.eval(script, 1, key)
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


async def doubt_from(evidence: Sequence[bytes], link: Link, key: str) -> str:
    """What speaks against the stream at `key` being complete, if anything."""
    stored, *fields = (each.decode() for each in evidence)
    vouched, info = _Vouched(*stored.split(" ")), _Info(*fields) if fields else None
    if info and info.role != "master":
        return _doubt_of_replica(vouched, info)
    if not info and await link.is_replica():
        return _UNSEEN
    if not vouched.run_id or (info and (info.run_id == vouched.run_id or info.is_durable)):
        return ""
    if vouched.marker:
        with suppress(NoScriptError):
            await link.client.evalsha_ro(vouched.marker, 1, key)
            return ""
    return _RESTARTED


def _doubt_of_replica(vouched: _Vouched, info: _Info) -> str:
    if info.master_link_status != "up" or int(info.master_last_io_seconds_ago) > _SILENT_SECONDS:
        return _UNLINKED
    if vouched.master_replid == _UNKNOWN:
        return _UNSEEN
    return "" if vouched.master_replid in ("", info.master_replid) else _RESTARTED
