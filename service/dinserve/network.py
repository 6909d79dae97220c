"""What an engine needs to know of a model: its weights and where things stand in a job, and nothing of ids."""

from typing import NamedTuple

from dinserve.folded import FoldedUnit


class Unit(NamedTuple):
    name: str
    history: int
    query_columns: list[int]
    interest: slice
    softmax: bool
    graph: bytes
    folded: FoldedUnit | None
    """None if the fused kernels don't cover it."""


class Network(NamedTuple):
    input_width: int
    key_widths: list[int]
    max_lengths: list[int]
    """Like `key_widths`, for each history."""
    units: list[Unit]
    head: bytes
