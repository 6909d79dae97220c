"""Embedding tables that live on the card."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from dinserve.arrays import Floats
from dinserve.cuda import Card
from dinserve.engines.cuda import kernels

_COPY_FLOATS = 2**24


class Place(NamedTuple):
    """Where a feature's vector stands in a job."""

    feature: str
    table: str
    history: int | None
    """None for the head's input."""
    column: int


class CardTables:
    """They stay as exported. A row from a live update comes with the job, in place of the reference."""

    def __init__(self, tables: Mapping[str, Floats], places: Sequence[Place], card: Card) -> None:
        self.host, self.places, self._card = tables, places, card
        *starts, size = accumulate((table.size for table in tables.values()), initial=0)
        self._rows = card.empty(size)
        for start, table in zip(starts, tables.values(), strict=True):
            for at in range(0, table.size, _COPY_FLOATS):
                part = torch.from_numpy(table.reshape(-1)[at : at + _COPY_FLOATS].copy())
                self._rows[start + at : start + at + len(part)] = part
        start_of = dict(zip(tables, starts, strict=True))
        self._places = {
            history: torch.tensor(
                [
                    (each.column, tables[each.table].shape[1], start_of[each.table])
                    for each in places
                    if each.history == history
                ],
                device=card.device,
            )
            for history in {each.history for each in places}
        }
        self._widest = triton.next_power_of_2(max(table.shape[1] for table in tables.values()))

    def resolve(self, history: int | None, matrix: Tensor, row_count: Tensor) -> None:
        if (places := self._places.get(history)) is not None:
            grid = triton.cdiv(len(matrix), kernels.ROWS.value), len(places)
            arguments = matrix, row_count, places, self._rows, matrix.shape[1], self._widest
            self._card.launch(kernels.resolve_references, grid, *arguments)
