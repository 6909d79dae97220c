"""Writing a bundle, so that a reader sees all of the old one or all of the new one."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from dinserve.bundle.features import Features
from dinserve.bundle.reader import (
    FORMAT_VERSION,
    MANIFEST,
    SUFFIXES,
    Bundle,
    File,
    Manifest,
    checksum,
    file_name,
    model_version,
)
from dinserve.errors import BundleError
from dinserve.outputs import WORKSPACES, synced, workspace, writing

_LEFT_BY_A_KILL = (WORKSPACES, *(f"{kind}-{'[0-9a-f]' * 16}{suffix}" for kind, suffix in SUFFIXES.items()))
"""Hidden folders, and the files that `commit` moves in before their manifest."""


class BundleWriter:
    """A context manager. Files go to a hidden folder, and `out` is untouched until `commit`."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._files: dict[str, File] = {}
        self._left_out: list[str] = []
        try:
            in_use = out.exists() and not all(any(map(each.match, _LEFT_BY_A_KILL)) for each in out.iterdir())
            self._replaced = Bundle.open(out) if in_use else None
        except (BundleError, NotADirectoryError) as error:
            raise BundleError(f"won't overwrite {out}, which isn't an empty folder or a bundle: {error}") from None
        # An existing folder may be a mount point, which files can't be renamed into from outside.
        self._in_place = out.exists()
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with writing(self._out), ExitStack() as stack:
            self._stage = stack.enter_context(workspace(self._out if self._in_place else self._out.parent)) / "bundle"
            self._stage.mkdir()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def add(self, role: str, data: Any) -> None:
        """`data` is bytes or a contiguous array."""
        self._files[role] = File(checksum=checksum(data), size=memoryview(data).nbytes)
        self._write(file_name(role, self._files[role]), data)

    def leave_out(self, role: str, file: File) -> None:
        self._files[role] = file
        self._left_out.append(role)

    def seal(self, features: Features, description: str, verified_against: str | None, **more: Any) -> Bundle:
        """The complete bundle in its hidden folder, to be checked before `commit`. `more` is for the manifest."""
        described = {"description": description, "verified_against": verified_against, **more}
        return self._seal(features.model_dump(mode="json"), described)

    def seal_like(self, original: Bundle) -> Bundle:
        """As `seal`, for a bundle that differs from the original only in its files."""
        return self._seal(original.stored_features, dict(original.manifest))

    def _seal(self, features: Any, described: dict[str, Any]) -> Bundle:
        own = {
            "format_version": FORMAT_VERSION,
            "model_version": model_version(features, self._files, described.get("name")),
            "features": features,
            "files": self._files,
            "left_out": tuple(self._left_out),
        }
        stored = Manifest(**described | own).model_dump(mode="json") | {"features": features}
        self._write(MANIFEST, json.dumps(stored, indent=1).encode() + b"\n")
        return replace(Bundle.open(self._stage), resident=False)

    def commit(self) -> Bundle:
        if not self._in_place:
            self._stage.rename(self._out)
            return Bundle.open(self._out)
        names = {file_name(role, file) for role, file in self._files.items() if role not in self._left_out}
        for name in (*names, MANIFEST):  # The manifest's rename is the switch, so it comes last.
            (self._stage / name).replace(self._out / name)
        if self._replaced:
            for path in map(self._replaced.file, self._replaced.manifest.files):
                if path.name not in names:
                    path.unlink(missing_ok=True)
        return Bundle.open(self._out)

    def _write(self, name: str, data: Any) -> None:
        with writing(self._out), synced(self._stage / name) as file:
            file.write(data)
