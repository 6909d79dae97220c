"""Loading the kernels that only some requests reach, such as those during an outage, before any request does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.kernels.json_scans import needs_a_closer_look, next_cut
from dinserve.kernels.rows import SUM, gather, gather_into, json_array, pad, pool, search
from dinserve.kernels.slots import assign_slots, find_slots, restamp, seen_before


def _mapped(kind: type, *shape: int) -> NDArray[Any]:
    """Numba compiles again for a read-only array."""
    array: NDArray[Any] = np.zeros(shape, kind)
    array.flags.writeable = False
    return array


def load_kernels(for_redis: bool) -> None:
    none = np.zeros(0, np.int64)
    vectors, _ = gather(_mapped(np.float32, 1, 1), none)
    gather_into(np.zeros((0, 5), np.int64), none, none, vectors, vectors)
    pool(vectors, none, none, SUM, False, np.zeros(1, np.float32), 0)
    pad(vectors, none, none, np.zeros(1, np.float32), 1, False, False)
    search(_mapped(np.uint64, 3, 1), _mapped(np.uint64, 0))
    json_array(_mapped(np.uint8, 1), none)
    needs_a_closer_look(b"{}", True, 1)
    next_cut(b"", 0, 1, none, 0)
    if for_redis:
        links, keys = np.zeros(1, np.int32), np.zeros((0, 1), np.uint64)
        find_slots(links, links, keys, keys, np.uint64(0))
        assign_slots(links, links, keys, keys, none, 0)
        restamp(none, none, 0, 0)
        seen_before(links, keys)
