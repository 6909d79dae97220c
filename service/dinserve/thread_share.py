"""How many engine threads a worker may run just now."""

import os
import time
from pathlib import Path

import numpy as np

_SLOTS = 1024  # Two workers that share one take each other for idle, which costs only some switching.
_IDLE_AFTER_SECONDS = 0.05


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
            file.truncate(8 * _SLOTS)
            self._busy_at = np.asarray(np.memmap(file, np.float64, "r+"))
        self._slot = os.getpid() % _SLOTS

    def note_busy(self, now: float) -> None:
        self._busy_at[self._slot] = now

    def allowed(self) -> int:
        self.note_busy(now := time.monotonic())
        return max(1, self.most // int(np.count_nonzero(self._busy_at > now - _IDLE_AFTER_SECONDS)))
