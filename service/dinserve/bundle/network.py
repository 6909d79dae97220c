"""What an engine needs to know of a model: its weights and where things stand in a job, and nothing of ids."""

from collections.abc import Sequence
from typing import NamedTuple

from dinserve.bundle.calibration import Calibration
from dinserve.bundle.fused_weights import FoldedUnit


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
    encoders: Sequence[Encoder | None] = ()
    """For each history of a job as it is assembled."""
    calibration: Calibration | None = None
