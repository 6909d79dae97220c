"""Decorators that compile kernels."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import xxhash

from dinserve.kernels.simd import FOR_KERNELS_ONLY

_OPTIONS = {"nogil": True, "error_model": "numpy"}


@functools.cache
def _code_digest() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function for Python to call, caching the code where some cache folder is writable."""
    # Numba invalidates its cache only when the function's own file changes, and names the cache after the
    # function. With the digest in the name, an upgrade that changes a helper can't run stale code.
    function.__qualname__ += f"_{_code_digest()}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the install nor the user's cache folder is writable.
        return cast(Function, numba.njit(**_OPTIONS)(function))


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It can't allocate, and so counts no references."""
    return cast(Function, numba.njit(**FOR_KERNELS_ONLY, **_OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper that is expanded in its callers, so that vectors stay in registers across the call."""
    return cast(Function, numba.njit(forceinline=True, **FOR_KERNELS_ONLY, **_OPTIONS)(function))
