"""The array types that pass between modules, and how small arrays are stored."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]


def archive(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """An .npz file, which holds no pickle."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
