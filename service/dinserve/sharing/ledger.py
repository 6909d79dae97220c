"""A small document that all of a server's workers read and change, and that needs no disk."""

import fcntl
import logging
import mmap
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from errno import EFBIG
from pathlib import Path
from typing import Any

import orjson

from dinserve.sharing.files import SharedFile, SharedFiles

log = logging.getLogger(__name__)

_MOST_BYTES, _LEAST_BYTES = 2**22, 2**15
_LENGTH_BYTES = 4


class Ledger:
    """Its first byte says which of two halves is current, so a writer that is killed leaves the document whole."""

    def __init__(self, server_folder: Path) -> None:
        file_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        size = max(file_limit, _LEAST_BYTES) if 0 <= file_limit < _MOST_BYTES else _MOST_BYTES
        self._shared: SharedFile | None = None
        try:  # Real zeros: on a full disk, a store to a mapped hole would kill the process.
            self._shared = SharedFiles(server_folder).open("ledger", size, lambda file: file.writelines([bytes(size)]))
            self._pages = mmap.mmap(self._shared.descriptor, 0)
        except OSError as error:
            log.error("Workers can't add up their metrics, so each reports its own: %s", error)
            self._pages = mmap.mmap(-1, _MOST_BYTES)
        self._half = (len(self._pages) - 1) // 2

    @contextmanager
    def held(self) -> Iterator[None]:
        """For `read` and `write`. It never waits, and raises BlockingIOError while another worker holds it."""
        if not self._shared:
            yield
            return
        self._shared.keep_on_offer()
        fcntl.flock(self._shared.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(self._shared.descriptor, fcntl.LOCK_UN)

    def read(self) -> Any:
        """None at first."""
        self._pages.seek(1 + self._pages[0] * self._half)
        length = int.from_bytes(self._pages.read(_LENGTH_BYTES))
        return orjson.loads(self._pages.read(length)) if length else None

    def write(self, document: Any) -> None:
        text, other = orjson.dumps(document), 1 - self._pages[0]
        if _LENGTH_BYTES + len(text) > self._half:
            raise OSError(EFBIG, f"they take more than {self._half} bytes")
        self._pages.seek(1 + other * self._half)
        self._pages.write(len(text).to_bytes(_LENGTH_BYTES) + text)
        self._pages[0] = other

    def close(self) -> None:
        self._pages.close()
        if self._shared:
            self._shared.close()
