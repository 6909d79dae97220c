"""Taking the embedding tables out of a graph, so that the server looks ids up and the graph is given their rows."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dinexport.graph.cells import FLOAT, Array, Block, Blocks, Cells, Input, Lookup, Map, positions
from dinserve.errors import ExportError

EXACT_IN_FLOAT32 = 2**24
_SPARE_ROWS = 2
"""One table of a feature may have so many more than another, for padding and unknown ids."""
_BOUNDS = {"Clip": ("low", "high"), "Max": ("low",), "Min": ("high",)}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class IdUse(NamedTuple):
    table: str
    numbered: bool
    through_float32: bool
    unknown_row: int | None = None
    """The row to which the model itself clamps an id that is outside its table."""


class Part(NamedTuple):
    """The rows `step * id + first` of a stored table."""

    table: str
    step: int
    first: int


class Reading(NamedTuple):
    """Of one element of an input."""

    input: str
    element: int
    part: Part
    through_float32: bool
    clamped_to: int | None


def needed(blocks: Blocks, cells: Cells, given: Collection[Block] = ()) -> list[Block]:
    """The blocks that these cells depend on, but not by way of those that are `given`."""
    found = {block for block, _ in blocks.grouped(cells)}
    for block in reversed(blocks.all):
        if block in found and block not in given:
            found.update(each for operand in block.operands for each, _ in blocks.grouped(operand))
    return [block for block in blocks.all if block in found]


class Cut:
    """All the parts that a feature reads become one wider table, which it shares with any that read one of them.

    A table ends with its shortest part, so features with different numbers of ids don't share one.
    """

    def __init__(self, blocks: Blocks, outputs: Cells, example: Mapping[str, Array]) -> None:
        self._blocks, self._example = blocks, example
        used = needed(blocks, outputs)
        lookups = [each for each in used if isinstance(each, Lookup) and each.dtype.kind == "f"]
        self._stored = {each.name: each.table.reshape(len(each.table), -1) for each in lookups}
        self.readings: dict[Block, list[Reading]] = {}
        """For each look-up that was taken out, by index of its loop."""
        for block in lookups:
            readings = [self._reading(block.name, np.asarray(cell)) for cell in block.operands[0].flat]
            if all(readings):
                self.readings[block] = list(filter(None, readings))
        self.packed = set(self._packed_inputs())
        self._leave_in(self.packed)
        self._leave_in_short_tables()
        uses = self._other_uses(outputs)
        clamped = {each.input for own in self.readings.values() for each in own if each.clamped_to is not None}
        self._leave_in({name for name in clamped if uses.get(name)})  # The server would give only the clamped number.

        self.tables: dict[str, Array] = {}
        self._first_columns: dict[tuple[str, Part], int] = {}
        """By joined table and part."""
        self.ids: dict[str, IdUse] = {}
        all_readings = [each for own in self.readings.values() for each in own]
        rounded = {each.input for each in all_readings if each.through_float32}
        uses = self._other_uses(outputs)
        for inputs, parts in self._sharing(all_readings):
            name = min(inputs, key=lambda each: (example[each].ndim, example[each].size, len(each), each))
            self.tables[name] = self._joined(name, parts, all_readings)
            clamps = [each.clamped_to for each in all_readings if each.input in inputs and each.clamped_to is not None]
            unknown_row = min(max(clamps), len(self.tables[name]) - 1) if clamps else None
            self.ids |= {each: IdUse(name, each in uses, each in rounded, unknown_row) for each in inputs}
            for each in inputs:
                if uses.get(each) and len(self.tables[name]) > EXACT_IN_FLOAT32:
                    raise ExportError(
                        f"the model computes with the ids of {each}, which works up to {EXACT_IN_FLOAT32:,} rows"
                    )
        self.unused = [
            each.name for each in blocks.all if isinstance(each, Input) and each.name not in (*uses, *self.ids)
        ]

    def first_column(self, reading: Reading) -> int:
        return self._first_columns[self.ids[reading.input].table, reading.part]

    def _leave_in(self, inputs: set[str]) -> None:
        self.readings = {
            block: own for block, own in self.readings.items() if inputs.isdisjoint(each.input for each in own)
        }

    def _leave_in_short_tables(self) -> None:
        """Those to which an input is clamped, if it also reads a longer one. Joining them would cut that short."""
        longest = defaultdict[str, int](int)
        for each in (each for own in self.readings.values() for each in own):
            longest[each.input] = max(longest[each.input], len(self._stored[each.part.table]))
        self.readings = {
            block: own
            for block, own in self.readings.items()
            if not any(each.clamped_to and each.clamped_to + 1 < longest[each.input] for each in own)
        }

    def _reading(self, table: str, cell: Cells) -> Reading | None:
        """None unless the index is a multiple of an input, plus a constant."""
        blocks, step, first, through_float32, clamped_to = self._blocks, 1, 0, False, None
        rows = len(self._stored[table])
        while isinstance(block := blocks.owner(cell), Map):
            cell, *others = blocks.operands_at(block, cell)
            constants: list[Any] = [*map(blocks.values, others), *block.parameters]
            if block.op == "Cast" and block.dtype.itemsize >= 4:
                through_float32 |= block.dtype == FLOAT
            elif block.dtype.kind not in "iu" or len(others) > 1 or (others and constants[0] is None):
                return None
            elif block.op in _BOUNDS and (step, first) == (1, 0):
                bounds = {
                    name: each for name, each in zip(_BOUNDS[block.op], constants, strict=True) if each is not None
                }
                if bounds.get("low", 0) != 0 or bounds.get("high", rows - 1) != rows - 1:
                    return None
                clamped_to = rows - 1 if "high" in bounds else clamped_to or 0
            elif clamped_to is not None or block.op not in ("Add", "Sub", "Mul"):
                return None
            elif block.op == "Mul":
                step *= int(constants[0])
            else:
                first += step * int(constants[0]) * (1 if block.op == "Add" else -1)
        if not isinstance(block, Input) or step < 1 or not 0 <= first < rows:
            return None
        if (np.asarray(self._example[block.name]) % 1).any():
            return None
        part = Part(table, step, first)
        return Reading(block.name, int(positions(cell)), part, through_float32 or block.dtype == FLOAT, clamped_to)

    def _packed_inputs(self) -> Iterator[str]:
        """Those whose elements are different features, and not a list of one."""
        parts: dict[str, dict[int, set[Part]]] = defaultdict(lambda: defaultdict(set))
        for readings in self.readings.values():
            for each in readings:
                parts[each.input][each.element].add(each.part)
        return (name for name, own in parts.items() if not set.intersection(*own.values()))

    def _other_uses(self, outputs: Cells) -> dict[str, bool]:
        """The inputs whose own values are needed, and whether for more than a comparison with a small constant."""
        blocks, uses = self._blocks, dict[str, bool]()
        pending, seen = [(outputs, True)], set[Block]()
        while pending:
            cells, exactly = pending.pop()
            for block, own in blocks.grouped(cells):
                if isinstance(block, Input):
                    uses[block.name] = uses.get(block.name, False) or exactly
                elif isinstance(block, Map) and block.op == "Cast":  # One may hold ids that are only looked up.
                    pending.append((blocks.operands_at(block, cells[own])[0], exactly and block.dtype.kind != "b"))
                elif block not in seen and block not in self.readings:
                    seen.add(block)
                    bounds = blocks.values(block.operands[1]) if getattr(block, "op", None) in _COMPARISONS else None
                    is_mask = bounds is not None and np.abs(bounds).max() < EXACT_IN_FLOAT32
                    pending += [(each, not is_mask) for each in block.operands]
        return uses

    def _rows(self, part: Part, readings: list[Reading]) -> Array:
        return self._stored[part.table][part.first : self._end(part, readings) : part.step]

    def _sharing(self, readings: list[Reading]) -> Iterator[tuple[list[str], list[Part]]]:
        """Groups of inputs, with the parts of the table that they share."""
        sizes = {part: len(self._rows(part, readings)) for part in {each.part for each in readings}}
        for inputs, _ in _linked(readings):
            left = {name: min(sizes[each.part] for each in readings if each.input == name) for name in inputs}
            while left:
                most = min(left.values()) + _SPARE_ROWS
                yield from _linked([each for each in readings if each.input in left and left[each.input] <= most])
                left = {name: size for name, size in left.items() if size > most}

    def _joined(self, name: str, parts: list[Part], readings: list[Reading]) -> Array:
        pieces, column = [], 0
        for part in parts:
            pieces.append(self._rows(part, readings))
            self._first_columns[name, part], column = column, column + pieces[-1].shape[1]
        rows = min(map(len, pieces))
        table = np.concatenate([each[:rows] for each in pieces], axis=1) if len(pieces) > 1 else pieces[0]
        return np.ascontiguousarray(table, FLOAT)

    def _end(self, part: Part, readings: list[Reading]) -> int | None:
        """Where the next feature's rows start, if features divide one table among them by offsets."""
        inputs = {each.input for each in readings if each.part == part}
        later = [each.part.first for each in readings if each.part[:2] == part[:2] and each.part.first > part.first]
        highest = max(np.max(self._example[name]) for name in inputs)
        return min(later) if later and part.step == 1 and min(later) - part.first > max(highest, 1) else None


def _linked(readings: list[Reading]) -> list[tuple[list[str], list[Part]]]:
    """Groups of inputs with the parts that they read, so that no input and no part is in two."""
    groups: list[tuple[list[str], list[Part]]] = []
    for name, part in dict.fromkeys((each.input, each.part) for each in readings):
        touched = [each for each in groups if name in each[0] or part in each[1]]
        inputs = dict.fromkeys([*(one for each in touched for one in each[0]), name])
        parts = dict.fromkeys([*(one for each in touched for one in each[1]), part])
        groups = [each for each in groups if each not in touched] + [(list(inputs), list(parts))]
    return groups
