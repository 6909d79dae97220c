"""The rows of a multi-valued feature: pooled, or padded for a model's own graph to pool."""

from itertools import chain
from typing import Any

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import MultiIdFeature
from dinserve.kernels.rows import MAX, MEAN, MEAN_OF_NONZERO, SUM, pad, pool
from dinserve.request.parsing import Request
from dinserve.request.sent_padding import sent_padding
from dinserve.rows.tables import Rows
from dinserve.scoring.reply_notes import Notes

_METHODS = {"sum": SUM, "mean": MEAN, "max": MAX, "mean_of_nonzero": MEAN_OF_NONZERO}


def list_lengths(lists: list[list[Any] | None]) -> Ints:
    return np.array([len(each or ()) for each in lists], np.int64)


def pooled_rows(feature: MultiIdFeature, request: Request, found: Rows, padding: Floats, notes: Notes) -> Floats:
    """A vector for each candidate, or one for all."""
    lists = request.columns[feature.name]
    vectors, numbers, lengths = found.vectors, found.numbers, list_lengths(lists)
    if feature.weighted_by and (times := len(request.columns[feature.weighted_by]) // len(lists)) > 1:
        vectors, numbers, lengths = np.tile(vectors, (times, 1)), np.tile(numbers, times), np.tile(lengths, times)
    vectors = feature.as_read(vectors, lengths, padding)
    if feature.weighted_by:
        weights = feature.as_read(_weights(feature.weighted_by, request, lengths, notes), lengths, 0)
        if feature.softmax_weights:
            weights = _softmax(
                np.where(numbers == 0, -np.inf, weights) if feature.pools == "nonzero" else weights, lengths
            )
        with np.errstate(over="ignore"):
            vectors = vectors * weights[:, None]
    padded_length = feature.max_length if feature.pools == "padded" else 0
    method = _METHODS[feature.pooling]
    pooled, counts = pool(vectors, numbers, lengths, method, feature.pools == "nonzero", padding, padded_length)
    _note_nulls(feature, lists, notes)
    if feature.pools == "sent" and np.count_nonzero(numbers) < len(numbers):  # Row 0 is pooled like any other.
        padded = [position for position, ids in enumerate(lists) if ids and sent_padding(ids, feature.max_length)]
        notes.degrade("padded", feature.name, padded)
    if method == MAX:
        notes.degrade("empty", feature.name, np.flatnonzero(counts == 0).tolist())
    return pooled


def padded_lists(
    feature: MultiIdFeature, request: Request, found: Rows, padding: Floats, is_counted: bool, notes: Notes
) -> Floats:
    """As layout.py has them. A list `is_counted` if the model is told its length."""
    lists, on_left = request.columns[feature.name], feature.padding == "left"
    _note_nulls(feature, lists, notes)
    padded = pad(
        found.vectors, found.numbers, list_lengths(lists), padding, feature.max_length, on_left, feature.numbered
    )
    if np.count_nonzero(found.numbers) < len(found.numbers):
        sent = {position: sent_padding(ids, feature.max_length) for position, ids in enumerate(lists) if ids}
        harmless = None if is_counted else feature.padding  # The graph is given the same with it as without.
        notes.degrade("padded", feature.name, [place for place, each in sent.items() if each and each.side != harmless])
    return padded


def _note_nulls(feature: MultiIdFeature, lists: list[list[Any] | None], notes: Notes) -> None:
    if None in lists:
        notes.degrade("null", feature.name, [position for position, ids in enumerate(lists) if ids is None])


def _weights(name: str, request: Request, lengths: Ints, notes: Notes) -> Floats:
    """One for each id. A null is 0."""
    column = request.columns[name]
    pairs = zip(column * (len(lengths) // len(column)), lengths.tolist(), strict=True)
    lists = [each if each and length else [None] * length for each, length in pairs]
    weights = np.array(list(chain.from_iterable(lists)), np.float32)
    owners, nulls = np.arange(len(lengths)).repeat(lengths), np.isnan(weights)
    notes.degrade("null", name, owners[nulls].tolist())
    weights[nulls] = 0
    return weights


def _softmax(weights: Floats, lengths: Ints) -> Floats:
    """Within each run of `lengths` weights."""
    owners = np.arange(len(lengths)).repeat(lengths)
    highest = np.full(len(lengths), np.finfo(np.float32).min)
    np.maximum.at(highest, owners, weights)
    powers = np.exp(weights - highest[owners])
    shares: Floats = powers / np.bincount(owners, powers, len(lengths)).astype(np.float32).clip(min=1)[owners]
    return shares
