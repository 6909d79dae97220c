"""From an ONNX graph to what it computes for one row."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import NodeProto, helper
from onnx.reference import ReferenceEvaluator

from dinexport.graph.cells import Array, Blocks, Cells, Input, Linear
from dinexport.graph.lookups import Cut, IdUse
from dinexport.graph.operators import RULES, Step
from dinexport.graph.samples import FEW, MANY, Source, alike, reads, sampled
from dinexport.graph.values import (
    Arrangement,
    Call,
    Counted,
    Fixed,
    Marks,
    Mixed,
    Opaque,
    Rowwise,
    Value,
    arrangements,
    cells_in,
    constant_marks,
    one_row,
)
from dinserve.errors import ExportError

_ALL = slice(None)
_MOVED_INPUTS = {
    **dict.fromkeys(["Concat", "ConcatFromSequence", "SequenceConstruct"], _ALL),
    **dict.fromkeys(["Pad", "ScatterND", "ScatterElements"], slice(0, None, 2)),
    **dict.fromkeys(["Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"], slice(1)),
    **dict.fromkeys(["SequenceAt", "Slice", "Split", "SplitToSequence", "Squeeze", "Tile", "Transpose"], slice(1)),
    "Unsqueeze": slice(1),
}
"""Operators that only move data, with the inputs that they move."""
_SHAPING_INPUTS = {
    **dict.fromkeys(["Compress", "ConstantOfShape", "NonZero", "Range", "Unique"], _ALL),
    **dict.fromkeys(["Expand", "OneHot", "Pad", "Split", "SplitToSequence", "TopK"], slice(1, 2)),
    **dict.fromkeys(["Reshape", "Slice", "Tile"], slice(1, None)),
}
"""The inputs whose values decide an output's shape."""


class Program(NamedTuple):
    blocks: Blocks
    inputs: dict[str, Input]
    outputs: Cells
    cut: Cut
    opsets: dict[str, int]

    @property
    def tables(self) -> dict[str, Array]:
        return self.cut.tables

    @property
    def ids(self) -> dict[str, IdUse]:
        return self.cut.ids

    @property
    def unused(self) -> list[str]:
        return self.cut.unused


class _Lifter:
    def __init__(self, source: Source, example: Mapping[str, Array]) -> None:
        self._source, self.blocks = source, Blocks()
        self._few, self._many = sampled(source, example)
        self._values: dict[str, Value] = {name: Fixed(array) for name, array in source.stored.items()}
        self._readers = Counter([*source.outputs, *(name for node in source.nodes for name in reads(node))])
        self._from_inputs, self._unsteady = set(source.inputs), set[str]()
        """The latter have shapes that depend on the data, so their samples say nothing."""
        self._sequences: dict[str, list[Marks]] = {}
        self._unshared: set[str] = set()
        """Outputs of linear layers that nothing else has seen."""
        self.inputs = {}
        for name, dtype in source.inputs.items():
            self.inputs[name] = Input(name=name, dtype=dtype, core=self._few[name].shape[1:])
            self._values[name] = Rowwise(Arrangement(0, 1).marks(self.blocks.add(self.inputs[name])[None]), 0)

    def take(self, node: NodeProto) -> None:
        if node.op_type == "CastLike":  # Its second input gives only a type, as for the number of a masked_fill.
            to = helper.np_dtype_to_tensor_dtype(self._few[node.output[0]].dtype)
            node = helper.make_node("Cast", node.input[:1], node.output, to=to)
        names, outputs = reads(node), list(filter(None, node.output))
        shaping = node.input[_SHAPING_INPUTS.get(node.op_type, slice(0))]
        if not (self._unsteady.isdisjoint(names) and self._from_inputs.isdisjoint(shaping)):
            self._unsteady.update(set(outputs).difference(self._steady_states(node)))
            self._from_inputs.update(outputs)
        elif node.op_type not in ("Shape", "Size") and not self._from_inputs.isdisjoint(names):
            self._from_inputs.update(outputs)
        followed = self._followed(node) if outputs[0] in self._from_inputs.difference(self._unsteady) else {}
        call = None
        for name in outputs:
            value = followed.get(name) or self._without_data(node, name)
            if not value:
                call = call or self._call(node)
                value = self._opaque(Mixed(call, list(node.output).index(name)), name)
            self._values[name] = value

    def _steady_states(self, node: NodeProto) -> list[str]:
        """A scan's states keep their first shapes, however many steps it takes."""
        scanned = next((each.i for each in node.attribute if each.name == "num_scan_inputs"), len(node.input))
        pairs = zip(node.input[: len(node.input) - scanned], node.output, strict=False)
        return [last for first, last in pairs if first not in self._unsteady]

    def output(self, name: str) -> Cells:
        """The samples have shown that it has one number for each row, in order."""
        value = self._values[name]
        if isinstance(value, Mixed):
            return self.blocks.add(
                Opaque(
                    dtype=self._few[name].dtype, operands=value.call.cells, value=value, arrangement=Arrangement(0, 1)
                )
            )
        if not isinstance(value, Rowwise) or not (found := one_row(value.axis, [value.marks])):
            raise ExportError(f"the output {name} doesn't depend on the inputs")
        return found[1][0].reshape(())

    def _rows_axis(self, name: str) -> int | None:
        """The only axis that differs between the samples, if it grows in step with their rows."""
        few, many = self._few[name], self._many[name]
        if name in self._unsteady or not isinstance(few, np.ndarray) or few.ndim != many.ndim or not few.size:
            return None
        axes = [axis for axis in range(few.ndim) if few.shape[axis] != many.shape[axis]]
        return axes[0] if len(axes) == 1 and few.shape[axes[0]] * len(MANY) == many.shape[axes[0]] * FEW else None

    def _seen_arrangements(self, name: str) -> list[Arrangement]:
        """Those under which the samples agree on each row."""
        few, many, axis = self._few[name], self._many[name], self._rows_axis(name)
        return [
            each
            for each in (() if axis is None else arrangements(few.shape, axis))
            if alike(few.reshape(each.before, FEW, -1)[:, MANY], many.reshape(each.before, len(MANY), -1))
        ]

    def _without_data(self, node: NodeProto, name: str) -> Value | None:
        few, many = self._few[name], self._many[name]
        if name in self._from_inputs or not isinstance(few, np.ndarray):
            return None
        if np.array_equal(few, many, equal_nan=few.dtype.kind == "f"):
            return Fixed(few)
        if node.op_type == "Shape":
            per_row, remainder = np.divmod(many - few, len(MANY) - FEW)
            return None if remainder.any() else Counted(per_row, few - FEW * per_row)
        for each in self._seen_arrangements(name):
            rows = few.reshape(each.before, FEW, -1)
            if (rows == rows[:, :1]).all():
                cells = np.broadcast_to(self.blocks.constant(rows[:, :1]), rows.shape).reshape(few.shape)
                return Rowwise(constant_marks(cells), each.axis)
        return None

    def _call(self, node: NodeProto) -> Call:
        arguments, cells = {name: self._values[name] for name in reads(node)}, list[Cells]()
        for value in arguments.values():
            if isinstance(value, Rowwise | Mixed):
                cells += [cells_in(value.marks)] if isinstance(value, Rowwise) else value.call.cells
        return Call(node, arguments, [np.unique(np.concatenate(cells))] if cells else [])

    def _opaque(self, value: Mixed, name: str) -> Value:
        if len(seen := self._seen_arrangements(name)) != 1:
            return value
        few, (arrangement,) = self._few[name], seen
        core = arrangement.row_shape(few.shape)
        block = Opaque(dtype=few.dtype, core=core, operands=value.call.cells, value=value, arrangement=arrangement)
        return Rowwise(arrangement.marks(self.blocks.add(block)), arrangement.axis)

    def _followed(self, node: NodeProto) -> dict[str, Value]:
        """Its outputs that are rowwise by the operator's own rule."""
        if node.domain not in ("", "ai.onnx"):
            return {}
        unshared = [name for name in node.input if name in self._unshared and self._readers[name] == 1]
        may_fold = len(unshared) == 1 == sum(name in self._from_inputs for name in node.input)
        found: dict[str, Value] = {}
        for name, marks in (self._moved(node) or self._computed(node, may_fold)).items():
            if isinstance(marks, list):
                self._sequences[name] = marks
            elif (axis := self._rows_axis(name)) is not None and one_row(axis, [marks]):
                found[name] = Rowwise(marks, axis)
                is_new = may_fold or node.op_type in ("Conv", "Einsum", "Gemm", "MatMul")
                if is_new and len(node.output) == 1 and isinstance(self.blocks.owner(cells_in(marks)), Linear):
                    self._unshared.add(name)
        return found

    def _computed(self, node: NodeProto, may_fold: bool) -> dict[str, Marks]:
        name, inputs = node.output[0], list(map(self._values.get, node.input))
        known = [each for each in inputs if isinstance(each, Fixed | Rowwise | None)]
        if node.op_type not in RULES or len(known) < len(inputs) or (axis := self._rows_axis(name)) is None:
            return {}
        step = Step(self.blocks, node, known, self._few[name], axis)
        step.may_fold = may_fold
        marks = RULES[node.op_type](step)
        return {} if marks is None else {name: marks.reshape(step.shape)}

    def _moved(self, node: NodeProto) -> dict[str, Any]:
        """Runs the operator itself on the marks."""
        if node.op_type == "Dropout" and not (len(node.input) > 2 and self._few.get(node.input[2])):
            node = NodeProto(op_type="Identity", input=node.input[:1], output=node.output[:1])
        if node.op_type not in _MOVED_INPUTS or any(
            each.name == "reduction" and each.s != b"none" for each in node.attribute
        ):
            return {}
        moved = range(len(node.input))[_MOVED_INPUTS[node.op_type]]
        if any(name in self._from_inputs for index, name in enumerate(node.input) if index not in moved):
            return {}
        feed: dict[str, Any] = {}
        for index, name in enumerate(node.input):
            match self._values.get(name):
                case _ if index not in moved:
                    feed[f"{index}"] = self._few.get(name)
                case Rowwise(marks):
                    feed[f"{index}"] = marks
                case Fixed(array):
                    feed[f"{index}"] = constant_marks(self.blocks.constant(array))
                case _ if name in self._sequences:
                    feed[f"{index}"] = self._sequences[name]
                case _ if name:
                    return {}
        if node.op_type == "Pad":
            feed.setdefault("2", constant_marks(self.blocks.constant(0, self._few[node.input[0]].dtype)))
        feed = dict(sorted(feed.items(), key=lambda each: int(each[0])))
        on_marks = NodeProto(op_type=node.op_type, input=feed, output=node.output, attribute=node.attribute)
        results = ReferenceEvaluator(on_marks, opsets=self._source.opsets).run(None, feed)
        return dict(zip(node.output, results, strict=True))


def lift(model: ir.Model, example: Mapping[str, Array]) -> Program:
    """Each input of the model is a feature, and each output a number for each row. `example` has `FEW` rows or more."""
    source = Source.of(model)
    lifter = _Lifter(source, example)
    for node in source.nodes:
        lifter.take(node)
    outputs = np.stack([lifter.output(name) for name in source.outputs])
    return Program(lifter.blocks, lifter.inputs, outputs, Cut(lifter.blocks, outputs, example), source.opsets)
