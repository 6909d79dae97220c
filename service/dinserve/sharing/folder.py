"""The temporary folder through which a server's workers find each other's files."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from dinserve.sharing.ledger import Ledger

_PREFIX = "dinserve-server-"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """systemd's cleaner of temporary files respects this lock too."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def server_folder() -> Iterator[Path]:
    """It is locked while its server runs. Those that nobody holds were left by a killed server, and go."""
    for used in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/files"):  # One without it may not be locked yet.
        with suppress(OSError), _locked(used.parent):
            if used.parent.stat().st_uid == os.geteuid():
                shutil.rmtree(used.parent)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)))
        with suppress(OSError):  # Where a file system has no locks, nothing is cleared away either.
            stack.enter_context(_locked(folder))
        stack.enter_context(closing(Ledger(folder)))  # So that the metrics outlive all the workers
        yield folder
