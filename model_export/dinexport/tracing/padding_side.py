"""The side on which each list is padded, which is never guessed where scores depend on it."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from dinexport.tracing.examples import entries_of, matrix
from dinexport.tracing.ranker import Ranker, Rows
from dinserve.bundle.padding import Padding
from dinserve.engines.probes import TOLERANCE, differences
from dinserve.errors import ExportError


def _padded(ranker: Ranker, names: Sequence[str], side: Padding, with_ids: bool = False) -> Rows:
    """The example with short lists of its own entries. `with_ids` puts more of those where the padding should be."""
    example, lists = ranker.example, ranker.lists
    count, max_length = matrix(example[names[0]]).shape
    lengths = np.arange(count) % max(max_length - 1, 1) + 1
    entries = entries_of(lengths, max_length, side)
    rows = {length: lengths for length, measured in lists.lengths.items() if set(measured) & set(names)}
    rows |= {name: entries != mask.marks_padding for name, mask in lists.masks.items() if mask.of in names}
    for name in names:
        values, filler = matrix(example[name]), lists.fillers.get(name, 0)
        real = values[values != filler]
        rows[name] = np.resize(real, values.shape) if with_ids else np.full(values.shape, filler, values.dtype)
        rows[name][entries] = np.resize(real, lengths.sum())
    return {
        name: rows[name].astype(like.dtype).reshape(like.shape) if name in rows else like
        for name, like in example.items()
    }


def _could_be_left(ranker: Ranker, names: Sequence[str]) -> bool:
    """With other scores. A model that reads a length's worth of entries from the start can't be padded there."""

    def differ(one: Rows, other: Rows) -> bool:
        first, second = ranker.score(one), ranker.score(other)
        return not ((differences(first, second) <= TOLERANCE / 10) | (np.isnan(first) & np.isnan(second))).all()

    def reads_padding(side: Padding) -> bool:
        return differ(_padded(ranker, names, side), _padded(ranker, names, side, with_ids=True))

    if not differ(_padded(ranker, names, "right"), _padded(ranker, names, "left")):
        return False
    return reads_padding("right") or not reads_padding("left")


def padding_side(ranker: Ranker, name: str) -> Padding:
    """As the example, the framework or the user has it. Raises if none of them does, and it matters."""
    lists = ranker.lists
    aligned = next((each for each in lists.histories if name in each), [name])
    side: Padding | None = lists.sides.get(name, {}).get("padding") or ranker.config.side("padding", aligned)
    # Any other row of several ids may be one id for each of several fields, which is never short.
    is_list = name in chain(
        *lists.histories, lists.others, *lists.lengths.values(), (each.of for each in lists.masks.values())
    )
    # A check must confirm the whole filling of a list whose filling is unsure.
    if (
        not side
        and is_list
        and name == aligned[0]
        and "filling" not in ranker.unsure
        and _could_be_left(ranker, aligned)
    ):
        raise ExportError(
            f"scores depend on which side {name} is padded, and no row of an example shows it: "
            'give padding="right" or padding="left", or an example with short lists'
        )
    return side or "right"
