"""Huge pages for a file in memory, which Linux doesn't give by default. It then fills and maps four times as fast."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import BinaryIO

import numpy as np

from dinserve.cores import usable_cores
from dinserve.sharing.libc import last_error, libc

_HUGE_PAGE = 2**21
_BYTES_AT_ONCE, _MOST_THREADS = 2**28, 8
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25


class AlignedMapping:
    """Of a file, for reading. It starts at a huge page's boundary, which Python's own can't be told to."""

    def __init__(self, descriptor: int | None, size: int) -> None:
        """With no descriptor, it is memory of this process's own, which may be written."""
        access = mmap.PROT_READ | (mmap.PROT_WRITE if descriptor is None else 0)
        self._range = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE, access)
        address = np.frombuffer(self._range, np.uint8).ctypes.data
        start = -address % _HUGE_PAGE
        self.address, self._part = address + start, slice(start, start + size)
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if descriptor is not None and libc.mmap(self.address, size, access, flags, descriptor, 0) != self.address:
            raise last_error()

    def view(self) -> memoryview:
        return memoryview(self._range)[self._part]

    def close(self) -> None:
        """Raises BufferError while a view lives, or any array over one."""
        self._range.close()


def grow_in_huge_pages(file: BinaryIO, size: int) -> None:
    """Before Linux 6.1, or when none are free, the file just gets ordinary ones.

    It uses several cores, since a virtual machine may take seconds a gigabyte to get fresh memory from its host.
    """

    def grow(start: int) -> None:
        end = min(start + _BYTES_AT_ONCE, whole)
        for page in range(start, end, _HUGE_PAGE):  # The kernel passes over a range that has no page at all.
            os.pwrite(file.fileno(), b"\0", page)
        libc.madvise(mapping.address + start, end - start, _MADV_COLLAPSE)

    file.truncate(size)
    if whole := size - size % _HUGE_PAGE:
        threads = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS))
        with closing(AlignedMapping(file.fileno(), whole)) as mapping, threads:
            list(threads.map(grow, range(0, whole, _BYTES_AT_ONCE)))
