"""A hash index from keys to the slots of a cache, searched for a whole list at once.

A key is a row of one or two words. `heads` has a power of two of chains, and `links` the next slot in each; both
hold a slot's number plus one, so that zeros are an empty index.
"""

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Ints
from dinserve.kernels.jit import inlined, kernel

Words = NDArray[np.uint64]
Links = NDArray[np.int32]

MISSING, SKIPPED = -1, -2


@inlined
def _chain(word: np.uint64, heads: Links) -> int:
    return int(np.int64((word * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & (len(heads) - 1))


@kernel
def find_slots(heads: Links, links: Links, held: Words, keys: Words, limit: np.uint64) -> tuple[Ints, Ints]:
    """Each key's slot, and the positions of those MISSING. One whose first word reaches `limit` is SKIPPED."""
    slots, missing, count = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64), 0
    for position in range(len(keys)):  # A loop of its own, so that the processor overlaps the cache misses.
        slots[position] = heads[_chain(keys[position, 0], heads)] - 1
    for position in range(len(keys)):
        slot = slots[position] if keys[position, 0] < limit else SKIPPED
        while slot >= 0 and (held[slot, 0] != keys[position, 0] or held[slot, -1] != keys[position, -1]):
            slot = links[slot] - 1
        slots[position] = slot
        if slot == MISSING:
            missing[count] = position
            count += 1
    return slots, missing[:count]


@kernel
def assign_slots(heads: Links, links: Links, held: Words, keys: Words, slots: Ints, used: int) -> None:
    """Gives each slot a key that the index lacks. Slots below `used` lose the key that they had."""
    for position, slot in enumerate(slots):
        if slot < used:
            chain = _chain(held[slot, 0], heads)
            if heads[chain] == slot + 1:
                heads[chain] = links[slot]
            else:
                before = heads[chain] - 1
                while links[before] != slot + 1:
                    before = links[before] - 1
                links[before] = links[slot]
        held[slot, 0], held[slot, -1] = keys[position, 0], keys[position, -1]
        chain = _chain(keys[position, 0], heads)
        links[slot], heads[chain] = heads[chain], slot + 1


@kernel
def restamp(stamps: Ints, slots: Ints, clock: int, max_age: int) -> Ints:
    """Those of `slots` that were stamped more than `max_age` before `clock`, which get the next stamps."""
    old, count = np.empty(len(slots), np.int64), 0
    for slot in slots:
        if slot >= 0 and clock - stamps[slot] > max_age:
            stamps[slot], old[count] = clock + count, slot
            count += 1
    return old[:count]


@kernel
def seen_before(marks: Links, keys: Words) -> NDArray[np.bool_]:
    """Whether each key was here lately, going by the mark that it leaves until another overwrites it."""
    seen = np.empty(len(keys), np.bool_)
    for position in range(len(keys)):
        place, mark = _chain(keys[position, 0], marks), np.int32(keys[position, 0] + np.uint64(1))
        seen[position], marks[place] = marks[place] == mark, mark
    return seen
