"""Whether a large file fits in memory, or on a disk."""

import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from dinserve.cores import control_groups
from dinserve.sharing.libc import is_in_memory

_CGROUP_FILES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]


def _figures(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}


def _left_in(group: Path) -> float:
    """Of a cgroup of either version. Cached files count as room, since the kernel drops them to make it."""
    for limit, used, prefix in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # "max" is no number.
            figures = _figures(group / "memory.stat")
            cached = figures[f"{prefix}active_file"] + figures[f"{prefix}inactive_file"]
            return int((group / limit).read_text()) - int((group / used).read_text()) + cached
    return math.inf


def free_memory(cgroups: Path = Path("/sys/fs/cgroup"), proc: Path = Path("/proc")) -> float:
    """The bytes that this process can take before it or a neighbour is killed. A container's limit counts."""
    free = math.inf
    with suppress(OSError, KeyError):
        free = 1024 * _figures(proc / "meminfo")["MemAvailable:"]
    return min([free, *map(_left_in, control_groups("memory", cgroups, proc / "self" / "cgroup"))])


def free_disk(file: BinaryIO, folder: Path) -> int:
    """For a file in that folder. A tmpfs has none: it is memory."""
    return 0 if is_in_memory(file) else shutil.disk_usage(folder).free
