"""Which cells are the user's, once a graph's inputs have their places in a job's two rows."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from dinexport.graph.cells import FLOAT, Block, Blocks, Cells, Constant, positions


class Side(IntEnum):
    """A cell is on the last side that anything it depends on is on."""

    CONSTANT = 0
    USER = 1
    CANDIDATE = 2


type SideArray = NDArray[np.int8]


@dataclass(eq=False, kw_only=True)
class Stored(Block):
    """Columns of a job's row."""

    side: Side
    start: int = 0


class Sides:
    def __init__(self, blocks: Blocks, user_width: int) -> None:
        self.blocks, self.user_width = blocks, user_width
        self.input_width = 0
        self._replacements: dict[Block, Cells] = {}
        self._by_loop: dict[Block, SideArray] = {}
        self.user_row = blocks.add(Stored(dtype=FLOAT, core=(user_width,), side=Side.USER))

    def more_columns(self, width: int) -> Cells:
        """At the end of a candidate's row."""
        block = Stored(dtype=FLOAT, core=(width,), side=Side.CANDIDATE, start=self.input_width)
        self.input_width += width
        return self.blocks.add(block)

    def replace(self, block: Block, cells: Cells) -> None:
        """Before any side is asked for, or with cells that are on the block's own side."""
        self._replacements[block] = self.blocks.cast(cells, block.dtype).ravel()

    def resolved(self, cells: Cells) -> Cells:
        """With replacements in place of what they replace."""
        found = np.array(cells)
        for block, own in self.blocks.grouped(cells):
            if block in self._replacements:
                found[own] = self.resolved(self._replacements[block][positions(cells[own])])
        return found

    def of(self, cells: Cells) -> SideArray:
        cells, sides = self.resolved(cells), np.empty(cells.shape, np.int8)
        for block, own in self.blocks.grouped(cells):
            sides[own] = self.by_loop(block).flat[positions(cells[own]) // math.prod(block.core)]
        return sides

    def highest(self, cells: Cells) -> Side:
        return Side(int(self.of(cells).max(initial=0)))

    def by_loop(self, block: Block) -> SideArray:
        if block not in self._by_loop:
            first = Side.USER if self.user_width else Side.CANDIDATE
            side = block.side if isinstance(block, Stored) else Side.CONSTANT if isinstance(block, Constant) else first
            sides = np.full(block.loop, side, np.int8)
            for each in block.operands:
                np.maximum(sides, self.of(each).reshape(*block.loop, -1).max(-1), out=sides)
            self._by_loop[block] = sides
        return self._by_loop[block]
