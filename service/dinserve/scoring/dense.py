"""Raw numbers and times as the model takes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats
from dinserve.bundle.features import DenseFeature, Scaling, Times
from dinserve.errors import InvalidRequest
from dinserve.request.parsing import Request
from dinserve.scoring.reply_notes import Notes

_LOGARITHMS = (-10, 40)  # Whose raw values stay above -1, and within float32
_DECIMALS_OF_A_TIME = 6  # Those after them are float64's rounding, which mustn't make a gap longer than a pause.


def scaled(scaling: Scaling, raw: Any, library: Any = np) -> Any:
    """`raw` is [rows, width] in float64, which keeps the digits of a timestamp. `library` is numpy or torch."""
    if scaling.log:
        raw = library.log1p(raw) if scaling.log == "log1p" else library.sign(raw) * library.log1p(abs(raw))
    subtract, divide = (library.asarray(each, dtype=raw.dtype) for each in (scaling.subtract, scaling.divide))
    numbers = (raw - subtract) / divide
    return numbers.clip(*scaling.clip) if scaling.clip else numbers


def unscaled(scaling: Scaling, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    numbers = numbers * scaling.divide + scaling.subtract
    if scaling.log:
        numbers = numbers.clip(*_LOGARITHMS)
        numbers = np.expm1(numbers) if scaling.log == "log1p" else np.sign(numbers) * np.expm1(abs(numbers))
    return numbers


def raw_values(feature: DenseFeature, numbers: NDArray[np.float64]) -> list[Any]:
    """A request's column that the model would see as about `numbers`, which are [rows, width]."""
    if feature.scaling:
        numbers = unscaled(feature.scaling, numbers)
    return list((numbers if feature.width > 1 else numbers[:, 0]).tolist())


def dense_values(feature: DenseFeature, values: list[Any], notes: Notes) -> Floats:
    """[len(values), width]"""
    if feature.width > 1 and None in values:
        values = [[None] * feature.width if vector is None else vector for vector in values]
    numbers: NDArray[Any] = np.array(values, np.float64 if feature.scaling else np.float32).reshape(
        len(values), feature.width
    )
    if feature.width > 1 or None in values:
        nulls = np.isnan(numbers)  # Validation lets no NaN in, so each was a null.
        numbers[nulls] = feature.fill
        notes.degrade("null", feature.name, np.nonzero(nulls)[0].tolist())
    if not feature.scaling:
        return numbers
    with np.errstate(all="ignore"):
        result: Floats = scaled(feature.scaling, numbers).astype(np.float32)
    if not np.isfinite(result).all():
        raise InvalidRequest(
            f"{numbers[~np.isfinite(result)][0]:g} isn't finite after the model's scaling", feature.name
        )
    return result


def scaled_ages(times: Times, seconds: NDArray[np.float64]) -> Floats:
    """An entry whose time is null, which is NaN here, is of the usual age."""
    result: Floats = scaled(times.scaling, np.maximum(seconds, 0)).astype(np.float32)
    result[np.isnan(result)] = 0
    return result


def _session_starts(pause: float, moments: NDArray[np.float64]) -> Floats:
    """Entries with no time come first, and are one session."""
    is_known, starts = ~np.isnan(moments), np.ones(moments.shape, np.float32)
    gaps = np.diff(moments).round(_DECIMALS_OF_A_TIME)
    starts[..., 1:] = (gaps > pause) | (is_known[..., 1:] != is_known[..., :-1])
    return starts


def time_inputs(times: Times, moments: NDArray[np.float64], now: NDArray[np.float64] | float) -> dict[str, Floats]:
    """By each of `times.input_names`, for the trainer and the server alike.

    `moments` is [..., entries] in seconds, oldest first. Sessions are cut here, since a model's float32 can't tell a
    gap of 1,800 seconds from one of 1,801 in an old history.
    """
    inputs = {times.name: scaled_ages(times, now - moments)}
    if sessions := times.sessions:
        inputs[sessions.name] = _session_starts(sessions.pause, moments)
    return inputs


def sent_time_inputs(times: Times, request: Request) -> dict[str, Floats]:
    return time_inputs(times, np.array(request.columns[times.name], np.float64), request.now or 0)
