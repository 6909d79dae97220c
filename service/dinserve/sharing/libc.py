"""Calls to the C library that Python lacks, or has only in some builds.

The portable builds that uv installs have no `os.memfd_create`, and none of `fcntl`'s names for seals.
"""

import ctypes
import fcntl
import os
import sys
from contextlib import suppress
from typing import BinaryIO

_MFD_CLOEXEC, _F_GET_SEALS = 1, 1034

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

HAS_FILES_IN_MEMORY = sys.platform == "linux" and hasattr(libc, "memfd_create")


def last_error() -> OSError:
    return OSError(code := ctypes.get_errno(), os.strerror(code))


def new_file_in_memory(label: str) -> BinaryIO:
    if (descriptor := libc.memfd_create(label.encode(), _MFD_CLOEXEC)) < 0:
        raise last_error()
    return os.fdopen(descriptor, "r+b")


def is_in_memory(file: BinaryIO) -> bool:
    """As the files of a tmpfs are. Only such files have seals."""
    with suppress(OSError):
        return HAS_FILES_IN_MEMORY and fcntl.fcntl(file, _F_GET_SEALS) >= 0
    return False
