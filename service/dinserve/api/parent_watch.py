"""Ending a worker whose parent was killed, which would otherwise keep the port for ever."""

import logging
import os
import shutil
import signal
import threading
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

log = logging.getLogger(__name__)

_SECONDS_TO_STOP = 10  # After draining


class ParentWatch:
    """A context for the time in which the worker serves. Before that, it has nothing to drain and ends at once.

    Each worker deletes the shared folder as it ends, since none knows whether it is the last to write there.
    """

    def __init__(self, parent: BaseProcess, shared_folder: Path, drain_seconds: float) -> None:
        self._parent, self._shared_folder, self._drain_seconds = parent, shared_folder, drain_seconds
        self._is_serving = False
        threading.Thread(target=self._watch, name="parent watch", daemon=True).start()

    def __enter__(self) -> None:
        self._is_serving = True

    def __exit__(self, *exception: object) -> None:
        self._tidy_if_orphaned()

    def _watch(self) -> None:
        self._parent.join()  # It waits on a pipe, which the system closes however the parent ends.
        log.warning("Stopping, since the parent process %s has ended", self._parent.pid)
        if self._is_serving:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(self._drain_seconds + _SECONDS_TO_STOP)  # Nobody is left to kill a worker that hangs.
        self._tidy_if_orphaned()
        os._exit(1)

    def _tidy_if_orphaned(self) -> None:
        if not self._parent.is_alive():
            shutil.rmtree(self._shared_folder, ignore_errors=True)
