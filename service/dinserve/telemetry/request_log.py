"""A sample of requests with their scores, written on a thread and bounded on disk."""

import logging
import os
import queue
import random
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from errno import EDQUOT, ENOSPC
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

import orjson
import xxhash
from pydantic_core import from_json, to_json

from dinserve.errors import DinserveError
from dinserve.json_lines import read_json_lines, reply_to_json
from dinserve.request.several_models import for_one_model
from dinserve.scoring.recall.recalled import Recalled
from dinserve.scoring.reply_notes import Notes

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
NOT_SAMPLED, BY_USER, BY_REQUEST = "none", "user", "request"
"""A record's `sampled_by`. Release 0.1.0 didn't write one."""
_PATTERN = "requests-*.jsonl"
_MAX_QUEUED_BYTES = 32 * 2**20
_RECALLED_BYTES = 2**14  # Roughly what a user's histories and hits hold in memory
_SAMPLING_SEED = 0x106  # Its own, so that no other split of users by their keys' hashes lines up with the sample.
_SECONDS_BETWEEN_ERRORS = 600
_ABANDONED_AFTER_SECONDS = 60


def read_request_log(path: Path) -> Iterator[dict[str, Any]]:
    """The records of a file, or of a log's whole folder, in which a running server may delete old files meanwhile."""
    if path.is_dir():
        for file in sorted(path.glob(_PATTERN)):
            with suppress(FileNotFoundError):
                yield from read_request_log(file)
        return
    for label, record in read_json_lines(path, DinserveError, skip_unfinished=True):
        is_record = isinstance(record, dict) and "request" in record
        if not is_record or record.get("format_version", 1) != FORMAT_VERSION:
            raise DinserveError(f"{label}: expected a request log of format version {FORMAT_VERSION}")
        yield record


def _weight(body: bytes, recalled: Recalled | None) -> int:
    return len(body) + _RECALLED_BYTES * (recalled is not None)


class RequestLog:
    """If the disk can't keep up, samples are dropped. Each worker has its own files, and deletes the oldest of all."""

    def __init__(self, folder: Path, rate: float, max_bytes: int, workers: int) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise DinserveError(f"can't write the request log in {folder}")
        self._folder, self._rate = folder, rate
        self._file_bytes = max_bytes // (4 * workers)
        self._closed_bytes = max_bytes - workers * self._file_bytes
        self._queue: queue.SimpleQueue[tuple[dict[str, Any], bytes, Recalled | None] | None] = queue.SimpleQueue()
        self._offered_bytes = self._taken_bytes = 0  # Each is written by one thread.
        self._last_id, self._draw = b"", 0.0
        self._file: FileIO | None = None
        self._thread = threading.Thread(target=self._write_all, name="request log", daemon=True)
        self._thread.start()

    def offer(
        self,
        request_id: bytes,
        body: bytes | dict[str, Any],
        reply: dict[str, Any],
        notes: Notes,
        model: str | None = None,
    ) -> None:
        """Every worker and server samples the same users, so that each has their whole past in the log.

        `model` is one of several. Each has a record, and those of one request are offered one after the other.
        """
        user = notes.user_key
        if not model or request_id is not self._last_id:
            self._last_id, self._draw = request_id, random.random()
        draw = self._draw if user is None else xxhash.xxh3_64_intdigest(user.encode(), _SAMPLING_SEED) / 2**64
        if draw >= self._rate or notes.is_of_erased or self._offered_bytes - self._taken_bytes >= _MAX_QUEUED_BYTES:
            return
        body = body if isinstance(body, bytes) else orjson.dumps(body)
        self._offered_bytes += _weight(body, notes.recalled)
        record = {"format_version": FORMAT_VERSION, "time": time.time(), "request_id": request_id.decode()}
        record["sampled_by"] = NOT_SAMPLED if self._rate == 1 else BY_REQUEST if user is None else BY_USER
        record |= {"model": model, **reply} if model else reply
        if record.pop("attention", None) is not None:
            record["explained"] = True
            record.pop("values", None)
        if notes.last_update is not None:
            record["last_update"] = notes.last_update
        self._queue.put((record, body, notes.recalled))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(5)

    def _write_all(self) -> None:
        next_error_at = 0.0
        while item := self._queue.get():
            record, body, recalled = item
            self._taken_bytes += _weight(body, recalled)
            if recalled or "model" in record:  # Unlike orjson, pydantic keeps ids of over 64 bits.
                request = for_one_model(from_json(body), record["model"]) if "model" in record else from_json(body)
                body = to_json(recalled.laid_over(request) if recalled else request)
            # Valid JSON has line ends only between its tokens.
            record["request"] = orjson.Fragment(body.replace(b"\n", b" ").replace(b"\r", b" "))
            try:
                self._write(reply_to_json(record) + b"\n")
            except OSError as error:
                if time.monotonic() >= next_error_at:
                    next_error_at = time.monotonic() + _SECONDS_BETWEEN_ERRORS
                    log.error("Can't write the request log: %s", error)
                if error.errno not in (ENOSPC, EDQUOT):  # On a full disk, another file would do no better.
                    self._close_file()
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError), file:
                if not file.tell():
                    Path(str(file.name)).unlink()

    def _write(self, line: bytes) -> None:
        if len(line) > self._file_bytes:
            return
        file = self._file
        if not file or file.tell() + len(line) > self._file_bytes or not os.fstat(file.fileno()).st_nlink:
            self._close_file()
            self._make_room()
            path = self._folder / _PATTERN.replace("*", f"{time.time_ns()}-{os.getpid()}")
            file = self._file = FileIO(path, "x", opener=partial(os.open, mode=0o600))
        start = file.tell()
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(file.seek(start))
            if not start:
                self._close_file()
            raise

    def _make_room(self) -> None:
        """Empty files go too, once it is clear that no worker is about to write to them."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        kept, abandoned_before = 0, time.time() - _ABANDONED_AFTER_SECONDS
        for path in sorted(self._folder.glob(_PATTERN), reverse=True):
            with suppress(FileNotFoundError):  # Another worker got there first.
                kept += (status := path.stat()).st_size
                if kept > self._closed_bytes or (not status.st_size and status.st_mtime < abandoned_before):
                    path.unlink()
