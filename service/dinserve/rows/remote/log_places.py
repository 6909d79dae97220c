"""Finding a prefix's one update log, from whichever bundle a command names.

The first publish makes it beside the bundle. Each command then leaves its address in three places, any of which may be
all that the next command has: in Redis, in a link beside the bundle, and in a link in the user's state folder.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from dinserve.bundle.reader import checksum
from dinserve.errors import UpdateError
from dinserve.rows.remote.connection.urls import address_of
from dinserve.rows.remote.layout import Keys
from dinserve.rows.update_log.log_file import opened_log


def beside(bundle: Path, prefix: str) -> Path:
    return bundle.resolve().parent / f"{prefix}-updates.sqlite"


class LogPlaces:
    def __init__(self, bundle: Path, url: str, keys: Keys, given: str | os.PathLike[str] | None) -> None:
        self._bundle, self._keys, self._given = bundle, keys, Path(given) if given else None
        self._own_link = user_state_path("dinserve") / checksum(f"{address_of(url)} {keys.prefix}".encode())

    def find(self, client: Any = None) -> Path:
        """Where it is, or else where it is to be made. Without a client, Redis is down."""
        if self._given:
            return self._given.resolve()
        near = beside(self._bundle, self._keys.prefix)
        noted = client and client.get(self._keys.update_log)
        if noted and (named := Path(os.fsdecode(noted))).is_file():
            if near.exists() and not near.samefile(named) and _has_updates(near):
                raise UpdateError(
                    f"Redis was filled from the update log {named}, and {near} is a copy or has other updates: "
                    "name the right one with --update-log"
                )
            return named
        if near.is_symlink() and not near.exists():
            raise UpdateError(
                f"{near} leads to the update log {near.readlink()}, which isn't there: "
                "name it with --update-log, or delete the link to go without its updates"
            )
        is_elsewhere = self._own_link.exists() and (not near.exists() or _is_behind(near, self._own_link))
        return (self._own_link if is_elsewhere else near).resolve()

    def move_above_models(self, log: Path) -> Path | None:
        """From models/ctr to models, if the bundle is in models/cvr, since a model's folder may go. A link stays.

        It is the same file throughout, so a command that has it open loses nothing.
        """
        near = beside(self._bundle, self._keys.prefix)
        if self._given or log == near or log.name != near.name or log.parent.parent != near.parent.parent:
            return None
        above, link = log.parent.parent / log.name, log.with_name(f".{log.name}.{os.getpid()}")
        with suppress(OSError):  # Another volume, a read-only one, or another log
            link.symlink_to(Path("..", log.name))
            try:
                above.hardlink_to(log)
                link.replace(log)
                return above
            finally:
                link.unlink(missing_ok=True)
        return None

    def leave_address(self, log: Path, client: Any, more_bundles: Sequence[Path] = ()) -> None:
        if not log.exists():
            return
        client.set(self._keys.update_log, os.fsencode(log))
        bundles = [] if self._given else [self._bundle, *more_bundles]
        for link in (self._own_link, *(beside(each, self._keys.prefix) for each in bundles)):
            # A folder may be read-only, and the other places still have the address. A real log is never replaced.
            with suppress(OSError):
                if link.resolve() != log and (link.is_symlink() or not link.exists()):
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.unlink(missing_ok=True)
                    link.symlink_to(log if link == self._own_link else os.path.relpath(log, link.parent))


def _has_updates(path: Path) -> bool:
    with opened_log(path) as log:
        return log.last_number() > 0


def _is_behind(path: Path, other_path: Path) -> bool:
    """Whether the other log has all of its updates, and more. An old copy is, and so is an empty log."""
    if path.samefile(other_path):
        return False
    with opened_log(path) as log, opened_log(other_path) as other:
        last = log.last_number()
        return last < other.last_number() and log.token(last) == other.token(last)
