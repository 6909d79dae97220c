"""A server's own copies of the files that it maps, so that nothing done to a bundle's folder can reach a request."""

import mmap
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinserve.bundle.reader import Bundle, checksum
from dinserve.errors import BundleError
from dinserve.sharing.files import SharedFile, SharedFiles, with_room_to_spare
from dinserve.sharing.huge_pages import AlignedMapping
from dinserve.sharing.room import free_memory


class _Copy(NamedTuple):
    pages: AlignedMapping
    origin: str
    """The file that it was made from, as that then was."""
    shared: SharedFile | None


class Copies:
    """One worker's hold on them. There is one copy of each content, for all workers and versions. Its calls block."""

    def __init__(self, server_folder: Path) -> None:
        self._files = SharedFiles(server_folder)
        self._held: dict[str, _Copy] = {}
        """By checksum."""
        self._lock = threading.Lock()

    def open(self, path: Path) -> Bundle:
        bundle = Bundle.open(path)
        bundle.check_sizes()  # A bundle that is still arriving costs no copy.
        return _CopiedBundle(path, bundle.manifest, bundle.stored_features, copies=self)

    def contents(self, bundle: Bundle, role: str) -> memoryview:
        """For one thread at a time. The copy stays while this view lives, or any array over it."""
        content, status = bundle.manifest.files[role].checksum, bundle.status(role)
        origin = checksum(f"{status.st_dev} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        with self._lock:
            copy = self._held.get(content)
            view = copy.pages.view() if copy else None
        if not copy or not view:
            copy = self._copy(bundle, role, origin)
            view = copy.pages.view()
            with self._lock:
                self._held[content] = copy
            np.frombuffer(view, np.uint8)[:: mmap.PAGESIZE].max()  # Faults the pages in, so that no request has to.
        if copy.origin != origin:  # The copy is sound, but a server that restarts will need the file.
            bundle.check(role)
        return view.toreadonly()

    def free_unused(self) -> set[str]:
        """Returns the checksums of the rest. Freeing takes time, so it isn't left to whoever drops the last view."""
        with self._lock:
            for content, (pages, _, shared) in list(self._held.items()):
                try:
                    pages.close()
                except BufferError:
                    if shared:
                        shared.keep_on_offer()
                    continue
                del self._held[content]
                if shared:
                    shared.close()
            return set(self._held)

    def _copy(self, bundle: Bundle, role: str, origin: str) -> _Copy:
        file = bundle.manifest.files[role]
        try:
            shared = self._files.open(file.checksum, file.size, lambda own: own.writelines(bundle.parts(role)), origin)
        except OSError as error:
            if free_memory() < with_room_to_spare(file.size):
                raise BundleError(
                    f"can't copy {bundle.file(role)} ({file.size / 1e6:,.0f} MB): {error}. "
                    "Give the server more memory, or set TMPDIR to a folder on a disk with room"
                ) from None
            pages, start = AlignedMapping(None, file.size), 0  # A limit on files' sizes binds those in memory too.
            for part in bundle.parts(role):
                pages.view()[start : (start := start + len(part))] = part
            return _Copy(pages, origin, None)
        return _Copy(AlignedMapping(shared.descriptor, file.size), shared.note, shared)


@dataclass(frozen=True)
class _CopiedBundle(Bundle):
    copies: Copies = field(kw_only=True)

    def contents(self, role: str) -> memoryview:
        return self.copies.contents(self, role)
