"""One pass over JSON text for what the parsers don't tell: whether an object has a key twice."""

import numpy as np

from dinserve.kernels.jit import kernel

_QUOTE, _BACKSLASH, _COLON, _OPEN, _CLOSE = b'"\\:{}'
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
