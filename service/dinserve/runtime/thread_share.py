"""How many engine threads a worker may run just now."""

import logging
import os
import time
from pathlib import Path

import numpy as np

_SLOTS = 1024  # Two workers that share one take each other for idle, which costs only some switching.
_IDLE_AFTER_SECONDS = 0.05

log = logging.getLogger(__name__)


class ThreadShare:
    """A fixed number."""

    def __init__(self, most: int) -> None:
        self.most = most

    def note_busy(self, now: float) -> None:
        pass

    def allowed(self) -> int:
        return self.most


class BorrowingShare(ThreadShare):
    """The cores, divided among the workers that are busy. Each notes when it last was, in a file that all map."""

    def __init__(self, cores: int, shared_folder: Path) -> None:
        super().__init__(cores)
        shared_folder.mkdir(mode=0o700, exist_ok=True)
        with (shared_folder / "busy").open("a+b") as file:
            # Real zeros: on a full disk, a store to a mapped hole would kill the process.
            file.write(bytes(max(0, 8 * _SLOTS - file.tell())))
            file.flush()
            self._busy_at = np.asarray(np.memmap(file, np.float64, "r+", shape=_SLOTS))
        self._slot = os.getpid() % _SLOTS

    def note_busy(self, now: float) -> None:
        self._busy_at[self._slot] = now

    def allowed(self) -> int:
        self.note_busy(now := time.monotonic())
        busy = int(np.count_nonzero(self._busy_at > now - _IDLE_AFTER_SECONDS))
        return max(1, self.most // max(1, busy))  # A worker in the same slot may have just written an old time.


def share_of_cores(cores: int, workers: int, shared_folder: Path) -> ThreadShare:
    try:
        return BorrowingShare(cores, shared_folder)
    except OSError as error:
        log.warning("This worker can't use the cores of idle ones: %s", error)
        return ThreadShare(max(1, cores // workers))
