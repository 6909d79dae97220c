"""Reading a file of JSON lines."""

import gzip
import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import orjson
from pydantic_core import to_json

from dinserve.errors import DinserveError

log = logging.getLogger(__name__)


@contextmanager
def open_unzipped(path: Path, error_type: type[DinserveError]) -> Iterator[BufferedIOBase]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise error_type(f"can't read {path}: {error}") from None


def read_json_lines(
    path: Path, error_type: type[DinserveError], skip_unfinished: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each value, after a label that says where it stands. Empty lines are skipped, and if asked a torn last one."""
    with open_unzipped(path, error_type) as file:
        for number, line in enumerate((line for each in file for line in each.splitlines(keepends=True)), 1):
            if line.strip():
                label = f"{path} line {number}"
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError) as error:
                    if skip_unfinished and not line.endswith((b"\n", b"\r")):
                        log.warning("%s is unfinished, and was skipped", label)
                        return
                    raise error_type(f"{label}: expected one JSON value on each line, in UTF-8: {error}") from None
                yield label, value


def reply_to_json(reply: dict[str, Any]) -> bytes:
    if isinstance(reply.get("unknown"), dict):  # It echoes ids, and orjson writes no integer beyond 64 bits.
        reply = reply | {"unknown": orjson.Fragment(to_json(reply["unknown"]))}
    return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)
