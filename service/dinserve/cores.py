"""How many cores this process may really use."""

import math
import os
from contextlib import suppress
from pathlib import Path


def control_groups(controller: str, cgroups: Path, membership: Path) -> list[Path]:
    """The folders of this process's cgroups, of either version, and of those above them."""
    folders = []
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                folders += [cgroups / controllers / each for each in (own, *own.parents)]
    return folders


def _quota(folder: Path) -> float:
    """In cores, from a cgroup of either version."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # "max" is no number.
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if quota > 0:
                return quota / period
    return math.inf


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """A container's CPU limit counts, rounded down: a worker on part of a core would be throttled mid-request."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([cores, *map(_quota, control_groups("cpu", cgroups, membership))])))
