"""Passes over JSON text for what the parsers don't tell: repeated keys, long integers, and where it can be cut."""

import numpy as np

from dinserve.arrays import Ints
from dinserve.kernels.jit import helper, kernel

_QUOTE, _BACKSLASH, _COLON, _OPEN, _CLOSE = b'"\\:{}'
_COMMA, _ZERO, _NINE = b",09"
_CURLY = ord("{") ^ ord("[")  # The one bit in which the two kinds of bracket differ
_PRIME = np.uint64(0x9E3779B97F4A7C15)
_DEEPEST, _MOST_PROBES = 32, 64


@kernel
def may_repeat_a_key(text: bytes) -> bool:
    """False is certain. True is also said of a key with an escape, of deep nesting and of hashes that collide."""
    colons = 0
    for at in range(len(text)):
        colons += text[at] == _COLON
    bits = 4
    while 1 << bits < 2 * colons:
        bits += 1
    # A hash table of every key together with its object, then where each open object starts
    memory = np.zeros((1 << bits) + _DEEPEST, np.uint64)
    depth, at, digest, escaped = 0, 0, np.uint64(0), False
    while at < len(text):
        byte = text[np.uint64(at)]
        if byte == _QUOTE:
            digest, escaped = memory[(1 << bits) + depth], False
            at += 1
            while at < len(text) and text[np.uint64(at)] != _QUOTE:
                digest = (digest ^ np.uint64(text[np.uint64(at)])) * _PRIME
                if text[np.uint64(at)] == _BACKSLASH:
                    at, escaped = at + 1, True
                at += 1
        elif byte < _COLON:
            pass
        elif byte == _COLON:
            slot, probes = np.int64(digest >> np.uint64(64 - bits)), 0
            while memory[slot] and memory[slot] != digest and probes < _MOST_PROBES:
                slot, probes = (slot + 1) & ((1 << bits) - 1), probes + 1
            if escaped or memory[slot] or not digest:
                return True
            memory[slot] = digest
        elif byte == _OPEN:
            depth += 1
            if depth == _DEEPEST:
                return True
            memory[(1 << bits) + depth] = np.uint64(at + 1) * _PRIME
        elif byte == _CLOSE:
            depth = max(depth - 1, 0)
        at += 1
    return False


@helper
def _has_digits(text: bytes, most: int) -> bool:
    """Whether more than `most` digits stand in a row. Any such run covers one of the few places that it starts from."""
    for at in range(0, len(text), most):
        start = end = at
        while end < len(text) and _ZERO <= text[end] <= _NINE:
            end += 1
        while end > start > 0 and _ZERO <= text[start - 1] <= _NINE:
            start -= 1
        if end - start > most:
            return True
    return False


@kernel
def needs_a_closer_look(text: bytes, has_keys: bool, most_digits: int) -> bool:
    """Both checks in one call, which costs a small request as much as either."""
    return (has_keys and may_repeat_a_key(text)) or _has_digits(text, most_digits)


@kernel
def next_cut(text: bytes, start: int, size: int, brackets: Ints, depth: int) -> tuple[int, int, int, int]:
    """The first comma between values that is at least `size` bytes past `start`, or else the end.

    `brackets[:depth]` are those that are open at `start`, and are kept up to date. Also gives the depth at the cut, and
    how many brackets opened and keys came before it. The text needn't be valid, and ends for this purpose where it
    closes too many brackets or opens more than there is room for.
    """
    at, opened, keys = start, 0, 0
    while at < len(text):
        byte = text[np.uint64(at)]
        if byte == _QUOTE:
            at += 1
            while at < len(text) and text[np.uint64(at)] != _QUOTE:
                at += 2 if text[np.uint64(at)] == _BACKSLASH else 1
        elif byte < _COLON:
            if at >= start + size and byte == _COMMA and depth:
                return at, depth, opened, keys
        elif byte == _COLON:
            keys += 1
        elif byte | _CURLY == _OPEN:
            if depth == len(brackets):
                return at + 1, 0, opened, keys
            brackets[depth] = byte
            depth, opened = depth + 1, opened + 1
        elif byte | _CURLY == _CLOSE:
            depth -= 1
            if depth < 0:
                return at + 1, 0, opened, keys
        at += 1
    return len(text), 0, opened, keys
