"""Loops over embedding rows, each of which would be several slow calls in numpy."""

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats, Ints
from dinserve.kernels.jit import kernel
from dinserve.kernels.simd import address, pointer_to

SUM, MEAN, MAX, MEAN_OF_NONZERO = range(4)


@kernel
def gather(table: Floats, rows: Ints) -> tuple[Floats, int]:
    """Copies of the rows, with zeros for those outside the table, and how many were outside."""
    vectors = np.empty((len(rows), table.shape[1]), np.float32)
    outside = 0
    for position, row in enumerate(rows):
        if 0 <= row < len(table):
            for column in range(table.shape[1]):
                vectors[position, column] = table[row, column]
        else:
            vectors[position] = 0
            outside += 1
    return vectors, outside


@kernel
def gather_into(places: Ints, rows: Ints, ends: Ints, inputs: Floats, user: Floats) -> Ints:
    """Copies several features' rows into `inputs` and `user`. Each feature's part of `rows` stops at its end.

    A place is a table's address, rows and width, whether it is for `user`, and its first column. One row is copied to
    all of its matrix. Returns the features that were left out, for a row outside the table or for too many rows.
    """
    left_out, count, start = np.empty(len(places), np.int64), 0, 0
    for feature in range(len(places)):
        own, start = rows[start : ends[feature]], ends[feature]
        table, width = pointer_to(places[feature, 0]), places[feature, 2]
        matrix = user if places[feature, 3] else inputs
        fits = len(own) == 1 or len(own) == len(matrix)
        for row in own:
            fits &= 0 <= row < places[feature, 1]
        if not fits:
            left_out[count] = feature
            count += 1
            continue
        for position in range(len(matrix)):
            origin = table + own[min(position, len(own) - 1)] * width
            target = address(matrix) + (position * matrix.shape[1] + places[feature, 4])
            for column in range(width):
                target[column] = origin[column]
    return left_out[:count]


@kernel
def pool(
    vectors: Floats, rows: Ints, lengths: Ints, method: int, skip_zero: bool, padding: Floats, padded_length: int
) -> tuple[Floats, Ints]:
    """Pool each run of `lengths` vectors, after padding it. Also counts what was pooled; none gives zeros."""
    pooled = np.zeros((len(lengths), vectors.shape[1]), np.float32)
    counts = np.zeros(len(lengths), np.int64)
    start = 0
    for index, length in enumerate(lengths):
        for position in range(max(length, padded_length)):
            if position < length and skip_zero and rows[start + position] == 0:
                continue
            total = np.float32(0)
            for column in range(vectors.shape[1]):
                value = vectors[start + position, column] if position < length else padding[column]
                total += value
                if method != MAX:
                    pooled[index, column] += value
                elif counts[index] == 0 or value > pooled[index, column]:
                    pooled[index, column] = value
            counts[index] += method != MEAN_OF_NONZERO or total != 0
        if method in (MEAN, MEAN_OF_NONZERO) and counts[index]:
            for column in range(vectors.shape[1]):
                pooled[index, column] /= counts[index]
        start += length
    return pooled, counts


@kernel
def pad(
    vectors: Floats, rows: Ints, lengths: Ints, padding: Floats, padded_length: int, on_left: bool, numbered: bool
) -> Floats:
    """A row for each run of `lengths` vectors: the padded run, and then its row numbers if it is `numbered`."""
    width = len(padding)
    padded = np.empty((len(lengths), padded_length * (width + numbered)), np.float32)
    start = 0
    for index, length in enumerate(lengths):
        first = padded_length - length if on_left else 0
        for position in range(padded_length):
            is_sent, place = first <= position < first + length, start + position - first
            for column in range(width):
                padded[index, position * width + column] = vectors[place, column] if is_sent else padding[column]
            if numbered:
                padded[index, padded_length * width + position] = rows[place] if is_sent else 0
        start += length
    return padded


@kernel
def search(vocabulary: NDArray[np.uint64], keys: NDArray[np.uint64]) -> Ints:
    """The row of each two-word key, or -1. `vocabulary` is as vocabulary.py builds it."""
    first, second, rows = vocabulary[0], vocabulary[1], vocabulary[2]
    if len(first) == 0:
        return np.full(len(keys) // 2, -1, np.int64)
    # Keys are uniform hashes, so a key's value tells nearly where it stands, and few pages are touched. Each guess is
    # made for all the keys, so that their reads from memory overlap.
    found = np.zeros(len(keys) // 2, np.int64)
    for guess in range(3):
        for index in range(len(found)):
            place = int(found[index])
            distance = float(keys[2 * index]) - (float(first[place]) if guess else 0.0)
            found[index] = min(max(place + int(distance * (len(first) / 2.0**64)), 0), len(first) - 1)
    for index in range(len(found)):
        key, low, high, step = keys[2 * index], found[index], found[index], 2
        found[index] = -1
        while low > 0 and first[low] >= key:
            high, low, step = low, max(low - step, 0), step * 4
        while high < len(first) and first[high] < key:
            low, high, step = high, min(high + step, len(first)), step * 4
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if first[middle] < key else (low, middle)
        while low < len(first) and first[low] == key:
            if second[low] == keys[2 * index + 1]:
                found[index] = rows[low]
            low += 1
    return found


@kernel
def json_array(lines: NDArray[np.uint8], starts: Ints) -> NDArray[np.uint8]:
    """The JSON lines that begin at `starts`, as one JSON array, with null for a start of -1."""
    ends = starts.copy()
    for index in range(len(ends)):
        while ends[index] >= 0 and lines[ends[index]] != 10:
            ends[index] += 1
    text = np.empty((ends - starts).sum() + 5 * len(starts) + 2, np.uint8)
    text[0], size = 91, 1  # [
    for index, start in enumerate(starts):
        for position in range(start, ends[index]):
            text[size] = lines[position]
            size += 1
        if start < 0:
            text[size], text[size + 1], text[size + 2], text[size + 3] = 110, 117, 108, 108  # null
            size += 4
        text[size] = 44  # ,
        size += 1
    size = max(size, 2)
    text[size - 1] = 93  # ]
    return text[:size]
