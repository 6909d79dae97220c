"""First-order neighbours: the items that most often share a visit with each item."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dinexport.tables.times import SECOND
from dinexport.training.config import Neighbours
from dinexport.training.data.events import NULL, PADDING, Events, Ids
from dinserve.arrays import Ints

_REACH = 5  # How many rows apart two items of a visit may be, so that the work is linear in long visits


def neighbours_of(events: Events, items: Ids, rows: Ints, settings: Neighbours) -> NDArray[np.int32]:
    """[items + 1, count] codes, the commonest first. The last row is for NULL. Labels play no part."""
    rows = rows[items.codes[rows] != NULL]
    codes, users = items.codes[rows], events.users.codes[rows]
    pauses = np.diff(events.times[rows]) > settings.visit_minutes * 60 * SECOND
    visits = np.r_[0, (pauses | (users[1:] != users[:-1])).cumsum()]
    pairs = pl.DataFrame(schema={"item": pl.Int32, "other": pl.Int32, "times": pl.UInt32})
    for gap in range(1, _REACH + 1):
        shared = (visits[gap:] == visits[:-gap]) & (codes[gap:] != codes[:-gap])
        one, other = codes[gap:][shared], codes[:-gap][shared]
        found = pl.DataFrame({"item": np.r_[one, other], "other": np.r_[other, one]})
        pairs = pl.concat([pairs, found.with_columns(times=pl.lit(1, pl.UInt32))]).group_by("item", "other").sum()
    best = pairs.sort("item", "times", "other", descending=[False, True, False])
    best = best.with_columns(rank=pl.int_range(pl.len()).over("item")).filter(pl.col("rank") < settings.count)
    neighbours = np.full((len(items.texts) + 1, settings.count), PADDING, np.int32)
    neighbours[best["item"].to_numpy(), best["rank"].to_numpy()] = best["other"].to_numpy()
    return neighbours
