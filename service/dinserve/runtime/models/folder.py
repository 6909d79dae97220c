"""A folder of models, each of which is a folder of versions."""

import re
from contextlib import suppress
from pathlib import Path

from dinserve.bundle.reader import MANIFEST
from dinserve.options import MODEL_NAME
from dinserve.runtime.version_folder import VersionFolder
from dinserve.runtime.version_names import read_name


def model_names(path: Path) -> list[str]:
    """Of the subfolders, but for hidden ones, backups, and those that couldn't stand in a URL."""
    names = VersionFolder(path).names()
    return sorted(each for each in names if re.fullmatch(MODEL_NAME, each) and not read_name(each).pattern.is_spare)


def is_bundle(path: Path) -> bool:
    with suppress(OSError):
        return (path / MANIFEST).exists()
    return False


def _holds_a_bundle(path: Path) -> bool:
    with suppress(OSError):
        return any(is_bundle(each) for each in path.iterdir() if not each.name.startswith("."))
    return False


def is_folder_of_models(path: Path, shared_folder: Path) -> bool:
    """It has bundles two levels down and none higher, so no folder that can be served as one model's is taken for it.

    A worker that replaces another goes by what the first ones found.
    """
    mark = shared_folder / "several-models"
    if mark.exists():
        return True
    if is_bundle(path) or _holds_a_bundle(path) or not path.is_dir():
        return False
    if found := any(_holds_a_bundle(path / name) for name in model_names(path)):
        with suppress(OSError):
            mark.touch()
    return found
