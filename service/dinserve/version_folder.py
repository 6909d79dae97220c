"""A folder of bundles, and the pin that operators keep in it. Every worker and replica watches the same one."""

import json
import os
import re
import secrets
from pathlib import Path

from dinserve.bundle import MANIFEST
from dinserve.errors import BundleError

PIN_FORMAT_VERSION = 1
Fingerprint = dict[str, tuple[int, int, int]]
"""Each file's inode, size and time of writing."""


def mapped_file_was_written(before: Fingerprint, now: Fingerprint) -> bool:
    """Deleting or replacing a file leaves its mapping as it was. Writing into it doesn't."""
    return any(
        name.startswith(("table-", "vocabulary-", "catalogue")) and now[name][0] == stat[0] and now[name] != stat
        for name, stat in before.items()
        if name in now
    )


def _natural(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", name))], name


class VersionFolder:
    """A single bundle counts as a folder with one version, named after it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_one_bundle = (path / MANIFEST).exists()
        self._pin = path / ".pin.json"

    def names(self) -> list[str]:
        """Highest first, in natural order: v10 is above v9."""
        if self.is_one_bundle:
            return [self._path.resolve().name]
        try:
            names = [
                each.name
                for each in self._path.iterdir()
                if each.is_dir() and not each.name.startswith((".", "lost+found"))
            ]
        except OSError as error:
            raise BundleError(f"{self._path} is not a bundle, or a folder of bundles: {error.strerror}") from None
        return sorted(filter(str.isprintable, names), key=_natural, reverse=True)

    def names_below(self, name: str) -> list[str]:
        return [each for each in self.names() if _natural(each) < _natural(name)]

    def path(self, name: str) -> Path:
        return self._path if self.is_one_bundle else self._path / name

    def fingerprint(self, name: str) -> Fingerprint:
        """It changes while the bundle is being copied."""
        try:
            files = [(each.name, each.stat()) for each in self.path(name).iterdir() if not each.name.startswith(".")]
        except OSError:
            return {}
        return {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for file, stat in files}

    def pinned(self) -> str | None:
        try:
            stored = json.loads(self._pin.read_bytes())
            if stored["format_version"] == PIN_FORMAT_VERSION:
                return str(stored["name"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError, KeyError):
            pass
        raise BundleError(f"{self._pin} is unreadable, damaged or of a newer format; delete it to unpin")

    def pin(self, name: str | None) -> None:
        if name is None:
            self._pin.unlink(missing_ok=True)
            return
        draft = self._pin.with_name(f".pin-{secrets.token_hex(4)}")
        with draft.open("w") as file:
            json.dump({"format_version": PIN_FORMAT_VERSION, "name": name}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._pin)
