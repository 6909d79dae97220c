"""Checkpoint files as named tensors and plain data, without running their code. It may use only `dinserve`."""

import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import safetensors.torch
import torch

from dinexport.readers.keras import read_h5
from dinexport.readers.pickles import read_old_torch_file, read_torch_archive
from dinexport.readers.saved_model import read_saved_model
from dinserve.errors import ExportError

_FORMATS = "a PyTorch, Keras .h5, safetensors or npz file, or a SavedModel. An ONNX file's name must end in .onnx"


def read_checkpoint(path: Path) -> Any:
    """A `KerasModel`, a dictionary with tensors in it, or the `Inert` likeness of a pickled model."""
    path.stat()  # Lets a missing file fail as itself, and not as a damaged one.
    try:
        return _read(path)
    except (ExportError, PermissionError):
        raise
    except Exception as error:  # A damaged file fails with nearly any kind of error.
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ExportError(f"{path} is damaged or incomplete: {cause}") from None


def _read(path: Path) -> Any:
    if path.is_dir() or path.name == "saved_model.pb":
        return read_saved_model(path if path.is_dir() else path.parent)
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(b"PK\3\4"):
        with zipfile.ZipFile(path) as archive:
            if not all(name.endswith(".npy") for name in archive.namelist()):
                return read_torch_archive(path, archive)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items() if array.dtype.kind in "fiu"}
    if start[8:9] == b"{":
        return safetensors.torch.load_file(path)
    if h5py.is_hdf5(path):
        return read_h5(path)
    if start.startswith(b"\x80\x02\x8a\x0al\xfc\x9cF"):  # torch.save's magic number, in its format before 1.6
        return read_old_torch_file(path)
    raise ExportError(f"{path} isn't {_FORMATS}")
