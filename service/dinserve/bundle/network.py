"""What an engine needs to know of a model: its weights and where things stand in a job, and nothing of ids."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dinserve.bundle.calibration import Calibration
from dinserve.bundle.fused_weights import FoldedUnit
from dinserve.bundle.tiled_head import TiledHead


class Unit(NamedTuple):
    name: str
    history: int
    """Which of a job's histories, once it is encoded."""
    query_columns: list[int]
    interest: slice
    softmax: bool
    graph: bytes
    folded: FoldedUnit | None
    """None if the fused kernels don't cover it."""


class Encoder(NamedTuple):
    graph: bytes
    """From `keys`, [entries, width], to `encoded`, [outputs, entries, width]."""
    width: int
    outputs: int


class Network(NamedTuple):
    input_width: int
    entry_widths: list[int]
    max_lengths: list[int]
    """Like `entry_widths`, for each history of an encoded job."""
    units: list[Unit]
    head: bytes
    """From `inputs` to `logits`, which are [candidates], or [candidates, outputs] if there are several.

    With a `user_width` it also takes `user`, the batch's user rows, and `owners`, which as int32 says for each
    candidate which of those is its own.
    """
    encoders: Sequence[Encoder | None] = ()
    """For each history of a job as it is assembled."""
    calibrations: Mapping[int, Calibration] = {}
    """By the output's place."""
    plain_outputs: tuple[int, ...] = ()
    """The places of those for which the head gives the value itself, and no logit."""
    user_width: int = 0
    longest: Mapping[int, int] = {}
    """The columns of a user's row that give a history's length, each with its most. Work may grow with them."""
    queries: tuple[bytes, slice] | None = None
    """A graph from the head's inputs to `queries`, and the columns of `inputs` that it fills before attention runs."""
    entries: bytes | None = None
    """A graph from `user` to each unit's `entries0`, `entries1`..., [users, length, entry width + ENTRY_EXTRAS].

    It gives an own graph's jobs their histories. An entry whose count is 0 is left out, and a count may be any number.
    """
    working_bytes: int = 1
    """About how much memory the head needs at once for each candidate."""
    one_user_head: bytes | None = None
    """As `head`, and quicker for many candidates, but only for a call that has a single user row."""
    tiled_head: TiledHead | None = None
