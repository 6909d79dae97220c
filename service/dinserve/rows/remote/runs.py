"""Telling whether Redis may have gone back in time since a command found a stream complete, and so vouched for it.

No data can show that, since a snapshot, an append-only file and a replica may each be a faithful copy of an earlier
moment. So a command vouches for one run: a process, for as long as it takes no data from another node.

INFO names the run. For users who may not send it, commands leave a marker: a script in Redis's cache, which no other
process has. It looks at a short string that SETRANGE left in the `raw` encoding, which no string keeps in being loaded.
"""

import hashlib
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from redis.exceptions import NoScriptError

from dinserve.rows.remote.connection import Link

_SILENT_SECONDS = 11  # A primary pings its replicas every ten.
_RESTARTED = "Redis has restarted or failed over, and may have lost live updates: run dinserve update BUNDLE"
_UNLINKED = "this Redis is a replica that has lost its primary"
_REJOINED = (
    "this Redis is a replica, and its primary has restarted, failed over or got its first replica since the last "
    "command, and may have lost live updates: run dinserve update BUNDLE"
)
_UNSEEN = (
    "this Redis is a replica, and only INFO shows whether it is keeping up: use the primary, "
    "or allow INFO to the users of servers and commands and run dinserve update BUNDLE"
)


class _Vouched(NamedTuple):
    """Stored with spaces between. Release 0.1.0 stored nothing, and a command without INFO leaves only the marker."""

    run: str = ""
    master_replid: str = ""
    """How a replica knows its primary's run."""
    marker: str = ""


class _Info(NamedTuple):
    run: str
    master_replid: str
    role: str
    master_link_status: str
    master_last_io_seconds_ago: str


_MARKER = "return ARGV[1] or redis.call('OBJECT', 'ENCODING', KEYS[1]) == 'raw'"
_ONLY_RUN = 1  # As the marker's argument, it spares commands the permission to look at the string.

# Parts of scripts, in which KEYS[2] holds what was vouched.
_INFO = """
local info = redis.acl_check_cmd('INFO') and redis.call('INFO', 'server', 'replication', 'stats') or ''
local function field(name) return string.match(info, '\\n' .. name .. ':(%w+)') or '' end
local run = field('run_id') .. field('total_net_repl_input_bytes')
"""
VOUCH = f"""{_INFO}
redis.call('SETRANGE', KEYS[3], 0, 'x')
redis.call('SET', KEYS[2], run .. ' ' .. field('master_replid') .. ' ' .. marker)
"""
"""Needs `marker`, and the marker's string in KEYS[3]."""
GATHER_EVIDENCE = f"""{_INFO}
local vouched = redis.call('GET', KEYS[2]) or ''
local evidence = {{vouched, run, {", ".join(f"field('{name}')" for name in _Info._fields[1:])}}}
"""
"""Sets `evidence`, for `doubt_from`."""


def marker_beside(client: Any, key: str, vouched_keys: Iterable[str]) -> str:
    """Of the process that holds `key`. It is a new one only if none of those keys names one."""
    for stored in filter(None, map(client.get, vouched_keys)):
        if marker := _Vouched(*stored.decode().split(" ")).marker:
            with suppress(NoScriptError):
                client.evalsha(marker, 1, key, _ONLY_RUN)
                return marker
    script = f"{_MARKER} -- dinserve {secrets.token_hex(16)}"
    client.eval(script, 1, key, _ONLY_RUN)
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


async def doubt_from(evidence: Sequence[bytes], link: Link, marked_key: str) -> str:
    """What speaks against a stream being complete, if anything."""
    stored, *fields = (each.decode() for each in evidence)
    vouched, info = _Vouched(*stored.split(" ")), _Info(*fields)
    if info.role == "slave":
        return _doubt_of_replica(vouched, info)
    if not info.role and await link.is_replica():
        return _UNSEEN
    if not stored:
        return ""
    if info.run and vouched.run:
        return "" if info.run == vouched.run else _RESTARTED
    with suppress(NoScriptError):
        if await link.client.evalsha(vouched.marker, 1, marked_key):
            return ""
    return _RESTARTED


def _doubt_of_replica(vouched: _Vouched, info: _Info) -> str:
    if info.master_link_status != "up" or int(info.master_last_io_seconds_ago) > _SILENT_SECONDS:
        return _UNLINKED
    if vouched.marker and vouched.master_replid != info.master_replid:
        return _REJOINED if vouched.master_replid else _UNSEEN
    return ""
