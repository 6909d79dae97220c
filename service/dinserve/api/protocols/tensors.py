"""Lists as arrays, in steps if they are long."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dinserve.request.json_text import Pieces, pieces_of
from dinserve.request.pacing import STEP_VALUES, even_steps, pause
from dinserve.request.padded_rows import Array


async def as_array(values: Any, convert: Callable[[Any], Array]) -> Array:
    """`convert` is given only short lists. Rows of unequal shapes are a ValueError."""
    if not isinstance(values, Pieces) or not values:
        return convert(values)
    parts: list[Array] = []
    for piece in pieces_of(values):
        parts.append((await as_array(piece[0], convert))[None] if isinstance(piece[0], Pieces) else convert(piece))
        if parts[-1].shape[1:] != parts[0].shape[1:]:
            raise ValueError
        await pause()
    if len(parts) == 1:
        return parts[0]
    array, end = np.empty((len(values), *parts[0].shape[1:]), parts[0].dtype), len(values)
    while parts:
        array[(end := end - len(parts[-1])) :][: len(parts[-1])] = parts[-1]
        parts.pop()
        await pause()
    return array


async def discard(tensors: Mapping[str, Array]) -> None:
    """Frees the objects in large ones, which would take too long at once."""
    for tensor in tensors.values():
        if tensor.size > 5 * STEP_VALUES and tensor.dtype == object and tensor.flags.writeable:
            for step in even_steps(len(tensor), tensor.size // len(tensor)):
                tensor[step] = None
                await pause()
