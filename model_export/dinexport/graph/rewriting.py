"""From a lifted model and its features to the graphs of a bundle."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from dinexport.graph.attention.unit_graph import unit_graph
from dinexport.graph.attention.units import Unit, units_in
from dinexport.graph.cells import BOOL, FLOAT, Blocks, Cells, Input, Lookup, Map, positions
from dinexport.graph.lifting import Program, lift
from dinexport.graph.lookups import needed
from dinexport.graph.lowering import Lowering
from dinexport.graph.samples import FEW
from dinexport.graph.sides import Side, Sides, Stored
from dinexport.graph.tiling import tiled
from dinserve.bundle.features import Features, FusedUnit, OwnGraph
from dinserve.bundle.layout import Layout

_LIVE_TENSORS = 3  # About so many of the widest are in use at once.
_WORTH_A_SECOND_HEAD = 100_000  # Multiply-adds that it must save for each candidate
_FRAMES_PER_BLOCK = 20
_ROUNDING = 1e-6
_LOWEST, _HIGHEST = np.float32(1e-30), np.nextafter(np.float32(1), np.float32(0))


class Rewritten(NamedTuple):
    graph: OwnGraph
    files: dict[str, bytes]
    """By role."""


@contextmanager
def room_to_recurse(blocks: Blocks) -> Iterator[None]:
    """A graph is written from its outputs backwards, and an unrolled recurrence is thousands of blocks deep."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _FRAMES_PER_BLOCK * len(blocks.all))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _columns(blocks: Blocks, features: Features) -> tuple[Sides, dict[str, Cells]]:
    """The cells of a job's rows, by what stands there."""
    layout = Layout.of(features)
    sides = Sides(blocks, layout.user_width)
    candidate_row = sides.more_columns(layout.input_width)
    columns = {name: candidate_row[span] for name, span in layout.candidate.items()}
    return sides, columns | {name: sides.user_row[span] for name, span in layout.user.items()}


def _placed(program: Program, features: Features) -> Sides:
    """With the columns of a job's rows in place of the inputs and of the rows that they look up."""
    blocks, (sides, columns) = program.blocks, _columns(program.blocks, features)
    vectors = {}
    for name, given in program.inputs.items():
        cells = given.cells
        if name in program.unused:
            sides.replace(given, blocks.constant(np.zeros(cells.shape), FLOAT))
            continue
        if use := program.ids.get(name):
            width = program.tables[use.table].shape[1]
            vectors[name] = columns[name][: cells.size * width].reshape(-1, width)
        # Where an id isn't numbered these are part of its vector, and only reach a cast that nothing reads them from.
        sides.replace(given, columns[name][-cells.size :])
    for block, readings in program.cut.readings.items():
        width, first = block.cells.size // len(readings), program.cut.first_column
        sides.replace(block, np.stack([vectors[each.input][each.element, first(each) :][:width] for each in readings]))
    return sides


def _logit(blocks: Blocks, probability: Cells) -> Cells:
    """NaN for what is no probability."""
    block = blocks.owner(probability)
    if isinstance(block, Map) and block.op == "Sigmoid":
        return blocks.operands_at(block, probability)[0]
    probability = blocks.cast(probability, FLOAT)
    inside = blocks.map("Clip", probability, parameters=[np.asarray(_LOWEST), np.asarray(_HIGHEST)])
    logit = blocks.map("Log", blocks.map("Div", inside, blocks.map("Sub", 1.0, inside)))
    is_near = blocks.map("Less", blocks.map("Abs", blocks.map("Sub", probability, inside)), _ROUNDING, dtype=BOOL)
    return blocks.map("Where", is_near, logit, np.nan)


def _guarded(program: Program, logits: Cells) -> Cells:
    """NaN if an index is outside a table that stayed in the graph, where ONNX would wrap it or give zeros."""
    blocks, outside = program.blocks, []
    for block in needed(blocks, program.outputs, program.cut.readings):
        if isinstance(block, Lookup) and block not in program.cut.readings:
            index = block.operands[0].ravel()
            below, above = (
                blocks.map("Less", index, 0, dtype=BOOL),
                blocks.map("Greater", index, len(block.table) - 1, dtype=BOOL),
            )
            outside.append(blocks.cast(blocks.map("Or", below, above), FLOAT))
    if not outside:
        return logits
    return blocks.map(
        "Where", blocks.map("Greater", blocks.sum(np.concatenate(outside)), 0, dtype=BOOL), np.nan, logits
    )


def _history_of(features: Features, sides: Sides, unit: Unit) -> str | None:
    """Entries are computed from inputs, or are columns of the user's row as they stand."""
    inputs = {each.name for each in needed(sides.blocks, unit.entries) if isinstance(each, Input)}
    spans = Layout.of(features).user.items()
    inputs |= {name for name, span in spans if np.isin(sides.user_row[span], unit.entries).any()}
    read = [each for each in features.histories if not inputs.isdisjoint(each.list_names)]
    return read[0].name if len(read) == 1 and read[0].max_length == len(unit.entries) else None


def _fuse(features: Features, sides: Sides, units: list[Unit]) -> tuple[Cells, list[FusedUnit]]:
    """Gives the units their columns. Returns the cells of queries that need computing, which come first there."""
    blocks, queries, fused = sides.blocks, np.unique(np.concatenate([each.query for each in units])), list[FusedUnit]()
    columns, computed = dict[int, int](), list[int]()
    for cell in queries:
        block = blocks.owner(np.asarray(cell))
        computed += [] if isinstance(block, Stored) else [cell]
        columns[cell] = int(positions(cell)) if isinstance(block, Stored) else sides.input_width + len(computed) - 1
    sides.more_columns(len(computed))
    for unit in units:
        start, interest = sides.input_width, sides.more_columns(unit.interest_width)[unit.pooled]
        if unit.when_empty:
            interest = blocks.map("Where", *unit.when_empty, interest)
        sides.replace(unit.block, interest)
        history = _history_of(features, sides, unit)
        earlier = sum(each.history == history for each in fused)
        fused.append(
            FusedUnit(
                name=f"attention{f' {earlier + 1}' * bool(earlier)}{f' to {history}' * bool(history)}",
                history=history,
                length=len(unit.entries),
                entry_width=len(unit.folded.entry),
                query=tuple(columns[each] for each in unit.query),
                interest=(start, sides.input_width),
                softmax=unit.softmax,
            )
        )
    return np.array(computed, np.int64), fused


class _Heads:
    """The head as a graph for any device and any batch, and in a quicker form for the CPU if it has one."""

    def __init__(self, sides: Sides, logits: Cells, opsets: Mapping[str, int]) -> None:
        def written(lowering: Lowering) -> bytes:
            return lowering.graph({"logits": logits}, Side.CANDIDATE, opsets)

        self.general, self.one_user = Lowering(sides), None
        self.files = {"head": written(self.general)}
        if sides.user_width and (worth_it := self.general.multiply_adds[Side.CANDIDATE] - _WORTH_A_SECOND_HEAD) > 0:
            graph = written(lowering := Lowering(sides, one_user=True))
            if lowering.multiply_adds[Side.CANDIDATE] < worth_it:
                self.files["head/one user"], self.one_user = graph, lowering
        if not self.one_user and (tiles := tiled(sides, logits, opsets)):
            self.files["tiled_head"] = tiles.to_bytes()

    def summary(self, others: Sequence[Lowering]) -> dict[str, str]:
        summary = {}
        for side, title in [(Side.USER, "once for a request"), (Side.CANDIDATE, "for each candidate")]:
            of_others = sum(each.multiply_adds[side] for each in others)
            summary[title] = f"{self.general.multiply_adds[side] + of_others:,} multiply-adds"
            if self.one_user:
                summary[title] += (
                    f" ({self.one_user.multiply_adds[side] + of_others:,} for several candidates on a CPU)"
                )
            if left := sum((each.untouched[side] for each in others), self.general.untouched[side]):
                summary[title] += f", and left as they were: {', '.join(f'{count} {op}' for op, count in left.items())}"
        runner = (
            "the tile kernel, or ONNX Runtime for a few candidates" if "tiled_head" in self.files else "ONNX Runtime"
        )
        return summary | {"on a CPU, by": runner}


def rewrite(program: Program, features: Features, logits: bool, fuse: bool = True) -> Rewritten:
    """`logits` says that the model gives those, and not probabilities."""
    blocks, sides = program.blocks, _placed(program, features)
    as_they_are = [logits or not each.is_probability for each in features.outputs] or [logits]
    pairs = zip(program.outputs[:, None], as_they_are, strict=True)
    results = [blocks.cast(each if as_it_is else _logit(blocks, each), FLOAT) for each, as_it_is in pairs]
    first_free = sides.input_width
    with room_to_recurse(blocks):
        units = units_in(sides, program.outputs) if fuse else []
        queries, fused = _fuse(features, sides, units) if units else (np.empty(0, np.int64), [])
        heads = _Heads(sides, _guarded(program, np.concatenate(results)).squeeze(), program.opsets)
        files, before = dict(heads.files), [Lowering(sides), Lowering(sides)]
        if len(queries):
            files["queries"] = before[0].graph({"queries": queries}, Side.CANDIDATE, program.opsets)
        if entries := {f"entries{index}": unit.entries for index, unit in enumerate(units)}:
            files["entries"] = before[1].graph(entries, Side.USER, program.opsets)
    for unit, described in zip(units, fused, strict=True):
        files[f"attention/{described.name}"] = unit_graph(unit.folded, unit.interest_width, unit.softmax)
        files[f"folded/{described.name}"] = unit.folded.to_bytes()
    graph = OwnGraph(
        units=tuple(fused),
        queries=(first_free, first_free + len(queries)) if len(queries) else None,
        working_bytes=_LIVE_TENSORS * FLOAT.itemsize * (heads.one_user or heads.general).widest,
        summary=heads.summary(before),
    )
    return Rewritten(graph, files)


def split_head(head: bytes, features: Features) -> dict[str, bytes]:
    """The files for a DIN's head, which takes `features.columns`, once `features.user` have a row of their own."""
    example = np.random.default_rng(0).random((FEW, features.input_width))
    model = onnx.load_from_string(head)
    if len(names := features.output_names) > 1:  # Lifting takes an output for each number of a row.
        columns_apart = [f"output {name}" for name in names]
        model.graph.node.append(
            onnx.helper.make_node("Split", ["logits"], columns_apart, axis=1, num_outputs=len(names))
        )
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in columns_apart)
    program = lift(ir.from_proto(model), {"inputs": example})
    sides, columns = _columns(program.blocks, features)
    sides.replace(program.inputs["inputs"], np.concatenate([columns[name] for name in features.columns]))
    return _Heads(sides, program.outputs.squeeze(), program.opsets).files
