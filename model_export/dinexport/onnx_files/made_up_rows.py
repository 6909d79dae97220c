"""An example for a file that comes with none, and what its config says of the lists in it."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinexport.onnx_files.config import OnnxConfig
from dinexport.tracing.examples import entries_of, histories_in
from dinexport.tracing.exporting import needs_columns
from dinexport.tracing.ranker import Lists, Rows, Score
from dinserve.errors import ExportError

_ROWS = 8
_STEP = 1e-4  # A score that jumps by this just below 1, and is level above it, has read an id.


def lists_of(config: OnnxConfig, widths: Mapping[str, int]) -> Lists:
    """`widths` has each feature's number of columns. A history may name its length and its mask too."""
    histories, lengths = histories_in(config.history), dict(config.lengths)
    in_histories, measured = list(chain(*histories)), list(chain(*lengths.values()))
    named: dict[str, Collection[str]] = {
        "history": in_histories,
        "lengths": [*lengths, *measured],
        "masks": [*config.masks, *(each.of for each in config.masks.values())],
        "padded_with": config.padded_with,
        "maxlen": config.maxlen if isinstance(config.maxlen, dict) else (),
    }
    for key, names in named.items():
        if unknown := [name for name in names if name not in widths]:
            raise ExportError(f"{key} names {unknown[0]}, and the model's features are {', '.join(widths)}")
    if repeated := [name for name in in_histories if in_histories.count(name) > 1 and widths[name] > 1]:
        raise ExportError(f"history names {repeated[0]} twice")
    aligned = []
    for names in histories:
        lists = [name for name in names if widths[name] > 1 and name not in config.masks]
        if len({widths[name] for name in lists}) != 1:
            sizes = ", ".join(f"{name} has {widths[name]}" for name in names)
            raise ExportError(f"a history needs lists with one number of columns, and {sizes}")
        lengths |= {name: [*lengths.get(name, ()), *lists] for name in names if widths[name] == 1}
        aligned.append(lists)
    for name in lengths:
        if widths[name] > 1:
            raise ExportError(f"lengths names {name} as a length, and it has {widths[name]} columns")
    for name, mask in config.masks.items():
        if widths[name] != widths[mask.of]:
            raise ExportError(f"the mask {name} has {widths[name]} columns, and {mask.of} has {widths[mask.of]}")
    fillers = {name: each for name, each in config.padded_with.items() if each}
    return Lists(aligned, lengths, config.masks, measured, fillers)


def made_up_rows(
    config: OnnxConfig, lists: Lists, widths: Mapping[str, int], dtypes: Mapping[str, np.dtype[Any]]
) -> Rows:
    """Of small whole numbers, since any feature may hold ids, and a table may have only two rows."""
    random, rows = np.random.default_rng(0), {}
    padded = {*lists.others, *lists.fillers, *(each.of for each in lists.masks.values())}.union(*lists.histories)
    longest = min((widths[name] for name in padded), default=1)
    lengths = longest - np.arange(_ROWS) % longest

    def entries(name: str) -> Any:
        aligned = next((each for each in lists.histories if name in each), [name])
        return entries_of(lengths, widths[name], config.sides.side("padding", aligned) or "right")

    for name, width in widths.items():
        if name in lists.lengths:
            values = lengths[:, None]
        elif mask := lists.masks.get(name):
            values = entries(mask.of) != mask.marks_padding
        elif name in padded:
            values = np.where(entries(name), lists.fillers.get(name) != 1, lists.fillers.get(name, 0))
        else:
            values = random.integers(2, size=(_ROWS, width))
            values[0] = 1  # One row has no zero, which a logarithm or a mean may not survive.
        rows[name] = values.astype(dtypes[name])
    return rows


def _columns_that_tell(rows: Rows, name: str, value: float, score: Score, by: float = 0) -> NDArray[np.bool_]:
    """Whether the first row's score moves with this value in place of each of a feature's 1s in turn."""
    width = rows[name].shape[1]
    trials = {each: values[:1].repeat(width + 1, 0) for each, values in rows.items()}
    trials[name][np.arange(width), np.arange(width)] = value
    scores = score(trials)
    return np.asarray((np.abs(scores[:-1] - scores[-1]) > by).any(1))


def with_fractions(rows: Rows, lists: Lists, unpacked: Collection[str], score: Score) -> Rows:
    """In each feature whose fractions change the score. One that holds ids as floats ignores them."""
    random, varied = np.random.default_rng(1), dict(rows)
    for name, values in rows.items():
        is_derived = name in (*lists.lengths, *lists.masks, *lists.fillers)
        if values.dtype.kind != "f" or is_derived or not (numbers := _columns_that_tell(rows, name, 1.9, score)).any():
            continue
        is_padded = name in lists.others or any(name in each for each in lists.histories)
        if name in unpacked and not is_padded:
            ids = _columns_that_tell(rows, name, 0.9, score, _STEP) & ~numbers
            if ids.any():
                raise needs_columns(name)
        varied[name] = (random.uniform(0.1, 0.9, values.shape) * (values if is_padded else 1)).astype(values.dtype)
    return varied
