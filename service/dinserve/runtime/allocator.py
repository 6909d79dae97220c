"""Tuning the C library's allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_FROM_THE_HEAP = 2**25  # The most that glibc allows


def keep_freed_memory(most_bytes: int) -> None:
    """Otherwise glibc returns large arrays to the system, and the next ones fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in ((_M_MMAP_THRESHOLD, _LARGEST_FROM_THE_HEAP), (_M_TRIM_THRESHOLD, most_bytes)):
            ctypes.CDLL(None).mallopt(setting, size)
