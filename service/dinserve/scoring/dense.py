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
    result: Floats = scaled(times.scaling, np.maximum(seconds, 0)).astype(np.float32)
    return result


def ages(times: Times, request: Request) -> Floats:
    """[entries, 1]. An entry whose time is null is of the usual age."""
    seconds = (request.now or 0) - np.array(request.columns[times.name], np.float64)[:, None]
    result = scaled_ages(times, seconds)
    result[np.isnan(result)] = 0
    return result
