"""Files that one worker makes and the others open, and that last only as long as some worker holds them.

On Linux they have no name, so the kernel frees them however their holders end. Each holder leaves a link to its
descriptor in the server's folder, for the others to open. Elsewhere each holder has a hard link there instead.
"""

import fcntl
import logging
import os
import secrets
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import ENOSPC
from pathlib import Path
from typing import BinaryIO, cast

from dinserve.sharing.huge_pages import grow_in_huge_pages
from dinserve.sharing.libc import HAS_FILES_IN_MEMORY, new_file_in_memory
from dinserve.sharing.room import free_disk, free_memory

log = logging.getLogger(__name__)

_MOST_TO_SPARE = 2**30  # For the workers themselves, which may not have started yet
_FOR_LARGE_FILES = Path("/var/tmp")  # On a disk, even where /tmp is memory


def _can_open_descriptors() -> bool:
    """Linux hides those of a program that was given capabilities, such as to bind port 80, even from its own user."""
    descriptors = Path("/proc/self/fd")
    return HAS_FILES_IN_MEMORY and descriptors.exists() and descriptors.stat().st_uid == os.geteuid()


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError:
        return True
    return False


def with_room_to_spare(size: int) -> int:
    return size + min(size, _MOST_TO_SPARE)


def _let_go(descriptor: int, link: Path) -> None:
    with suppress(OSError):
        link.unlink()
    os.close(descriptor)


class SharedFile:
    """One holder's, with a descriptor of its own."""

    def __init__(self, file: BinaryIO, note: str, link: Path) -> None:
        """`note` is what its maker said of it."""
        self.descriptor, self.note, self._link = os.dup(file.fileno()), note, link
        self.close = weakref.finalize(self, _let_go, self.descriptor, link)

    def keep_on_offer(self) -> None:
        """A cleaner of temporary files may have taken the link."""
        if not os.path.lexists(self._link) and _can_open_descriptors():
            with suppress(OSError):
                self._link.parent.parent.mkdir(mode=0o700, exist_ok=True)
                self._link.parent.mkdir(exist_ok=True)
                self._link.symlink_to(f"/proc/{os.getpid()}/fd/{self.descriptor}")


class SharedFiles:
    """Any thread may use it. Its calls block."""

    def __init__(self, server_folder: Path) -> None:
        self._folder = server_folder / "files"

    def open(self, name: str, size: int, fill: Callable[[BinaryIO], None], note: str = "") -> SharedFile:
        """Another holder's file of that name, or a new one, in memory if there is room and otherwise on a disk.

        Nobody else sees a new file until `fill` has returned. Raises OSError if there is no place for it.
        """
        with self._alone():
            return self._join(name) or self._make(name, size, fill, note)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):  # On a full disk. Each worker then has files of its own.
                self._folder.parent.mkdir(mode=0o700, exist_ok=True)
                self._folder.mkdir(exist_ok=True)
                stack.callback(os.close, folder := os.open(self._folder, os.O_RDONLY))
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    def _link(self, name: str, note: str, inode: int) -> Path:
        return self._folder / f"{name}~{note}~{inode}~{os.getpid()}~{secrets.token_hex(4)}"

    def _join(self, name: str) -> SharedFile | None:
        """Also clears away the links of workers that were killed."""
        found = None
        for link in list(self._folder.glob("*~*~*~*~*")):
            its_name, note, inode, holder, _ = link.name.split("~")
            with suppress(OSError):  # Its holder has just let go.
                if _has_ended(int(holder)):
                    link.unlink()
                elif its_name == name and not found and link.stat().st_ino == int(inode):
                    with link.open("r+b") as file:
                        if os.fstat(file.fileno()).st_ino == int(inode):  # A descriptor's number is used again.
                            found = self._offer(name, note, file)
        return found

    def _make(self, name: str, size: int, fill: Callable[[BinaryIO], None], note: str) -> SharedFile:
        failures = []
        for folder in [None, self._folder, _FOR_LARGE_FILES] if _can_open_descriptors() else [self._folder]:
            try:
                with ExitStack() as stack:
                    file = stack.enter_context(self._new_file(name, folder))
                    if isinstance(file.name, str):
                        stack.callback(os.unlink, file.name)
                    if (free_disk(file, folder) if folder else free_memory()) < with_room_to_spare(size):
                        raise OSError(ENOSPC, "too little is free")
                    if not folder:
                        grow_in_huge_pages(file, size)
                    fill(file)
                    file.flush()
                    return self._offer(name, note, file)
            except OSError as error:
                failures.append(f"in {folder or 'memory'}, {error.strerror}")
        raise OSError("; ".join(failures))

    def _new_file(self, name: str, folder: Path | None) -> BinaryIO:
        if not folder:
            return new_file_in_memory(f"dinserve-{name}")
        if _can_open_descriptors():
            return cast(BinaryIO, tempfile.TemporaryFile(dir=folder))
        return self._link("draft", "", 0).open("x+b")

    def _offer(self, name: str, note: str, file: BinaryIO) -> SharedFile:
        link = self._link(name, note, os.fstat(file.fileno()).st_ino)
        shared = SharedFile(file, note, link)
        if _can_open_descriptors():
            shared.keep_on_offer()
        else:
            with suppress(OSError):
                link.hardlink_to(file.name)
        if not os.path.lexists(link):
            log.warning("Workers can't share %s, since %s takes no link: is its disk full?", name, self._folder)
        return shared
