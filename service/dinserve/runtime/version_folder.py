"""A folder of bundles, and the pin that operators keep in it. Every worker and replica watches the same one."""

import json
import os
from pathlib import Path
from stat import S_ISLNK
from typing import NamedTuple, Self

from dinserve.bundle.features import Features
from dinserve.bundle.reader import MANIFEST, Bundle, Manifest
from dinserve.errors import BundleError
from dinserve.outputs import replace_text
from dinserve.runtime.version_names import natural

PIN_FORMAT_VERSION = 1
Fingerprint = dict[str, tuple[int, int, int]]
"""Each file's inode, size and time of writing."""


class Entry(NamedTuple):
    """A subfolder, and what its manifest says. All but the name is empty if that could never be read."""

    name: str
    arrival: tuple[int, ...] = ()
    """Lower for an original than for its links and copies, unless the whole folder has been copied since."""
    model_version: str | None = None
    model_name: str | None = None
    verified_against: str | None = None
    unverified: tuple[str, ...] = ()
    is_thin: bool = False
    features: Features | None = None

    @classmethod
    def of(cls, name: str, manifest: Manifest, arrival: tuple[int, ...] = ()) -> Self:
        verification = manifest.verified_against, unverified_in(manifest)
        is_thin = bool(manifest.left_out)
        return cls(name, arrival, manifest.model_version, manifest.name, *verification, is_thin, manifest.features)

    def says_the_same_as(self, other: Self) -> bool:
        """One model version may be thin in one folder and full in another, or verified in only one."""
        return self._replace(name=other.name, arrival=other.arrival, features=other.features) == other


def unverified_in(manifest: Manifest) -> tuple[str, ...]:
    """A bundle of format 1 has no such list, even if nothing verified it."""
    if manifest.unverified or manifest.verified_against:
        return manifest.unverified
    return ("every setting: its scores were never compared with the framework's",)


class VersionFolder:
    """A single bundle counts as a folder with one version, named after it. The path may be a link that moves."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pin = path / ".pin.json"
        self._known: dict[str, Entry] = {}

    @property
    def is_one_bundle(self) -> bool:
        return (self._path / MANIFEST).exists()

    def names(self) -> list[str]:
        """Highest first, in natural order."""
        if self.is_one_bundle:
            return [self._path.resolve().name]
        try:
            names = [each.name for each in self._path.iterdir() if each.is_dir()]
        except OSError as error:
            raise BundleError(f"{self._path} is not a bundle, or a folder of bundles: {error.strerror}") from None
        names = [each for each in names if each.isprintable() and not each.startswith((".", "lost+found"))]
        return sorted(names, key=natural, reverse=True)

    def entries(self) -> list[Entry]:
        """In the order of `names`. A manifest is read again only once it has changed."""
        root = self._path.resolve().parent if self.is_one_bundle else self._path
        self._known = known = {name: self._entry(name, root / name) for name in self.names()}
        return list(known.values())

    def _entry(self, name: str, path: Path) -> Entry:
        try:
            file, folder = (path / MANIFEST).stat(), path.lstat()
            arrival = (file.st_mtime_ns, file.st_ctime_ns, S_ISLNK(folder.st_mode), folder.st_ctime_ns, file.st_ino)
            if (known := self._known.get(name)) and known.arrival == arrival:
                return known
            return Entry.of(name, Bundle.open(path).manifest, arrival)
        except (OSError, BundleError):  # Perhaps it is being overwritten, which must not change the order of versions.
            return self._known.get(name) or Entry(name)

    def path(self, name: str) -> Path:
        """With no link in it, so that a load reads one bundle even if a link moves meanwhile."""
        return Path(os.path.realpath(self._path if self.is_one_bundle else self._path / name))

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
            if os.path.lexists(self._pin):  # A read-only folder refuses even to remove what it doesn't have.
                self._pin.unlink(missing_ok=True)
            return
        replace_text(self._pin, json.dumps({"format_version": PIN_FORMAT_VERSION, "name": name}))
