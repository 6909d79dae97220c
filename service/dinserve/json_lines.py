"""Reading a file of JSON lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from pydantic_core import to_json

from dinserve.errors import DinserveError


def read_json_lines(
    path: Path, error_type: type[DinserveError], skip_unfinished: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each value, after a label that says where it stands. Empty lines are skipped, and if asked a torn last one."""
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        if line.strip():
            label = f"{path} line {number}"
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                if skip_unfinished and not line.endswith(b"\n"):
                    return
                raise error_type(f"{label}: expected one JSON value on each line, in UTF-8: {error}") from None
            yield label, value


def reply_to_json(reply: dict[str, Any]) -> bytes:
    if "unknown" in reply:  # It echoes ids, and orjson writes no integer beyond 64 bits.
        reply = reply | {"unknown": orjson.Fragment(to_json(reply["unknown"]))}
    return orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY)
