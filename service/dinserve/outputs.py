"""Writing an output out of sight, so that it replaces the earlier one in one step or not at all."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dinserve.errors import DinserveError

WORKSPACES = ".dinserve-" + "[0-9a-f]" * 12


def _lock(workspace: Path) -> BinaryIO:
    """A file, since NFS shares no lock on a folder between machines."""
    return (workspace / "lock").open("ab")


@contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """A hidden folder, locked while it is in use. Those that nobody holds were left by a killed process, and go."""
    for other in parent.glob(WORKSPACES):
        with suppress(OSError), _lock(other) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other)
    while True:  # Another process may clear a new folder away before it is locked.
        (folder := parent / f".dinserve-{secrets.token_hex(6)}").mkdir(parents=True)
        try:
            try:
                lock = _lock(folder)
            except FileNotFoundError:
                continue
            with lock:
                with suppress(OSError):  # Where a file system has no locks, nothing is cleared away either.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if Path(lock.name).exists():
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes a failure such as a full disk name the output, even where a library hides it behind its own error."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if not isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            raise
        raise DinserveError(f"can't write {path}, which is as it was: {cause.strerror or cause}") from None


@contextmanager
def synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, or of what it links to, once it is whole."""
    with writing(path):
        if path.exists() and not path.is_file():  # A pipe or a device can only be written to.
            with path.open("wb") as stream:
                yield stream
            return
        with workspace((target := path.resolve()).parent) as folder:
            with synced(draft := folder / "draft") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
            draft.replace(target)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
