"""The ONNX operators that we can follow cell by cell. A rule gives its output's marks, or None to leave the node be."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx import NodeProto, helper

from dinexport.graph.cells import Array, Blocks, Cells, Linear, Lookup, positions, without_repeats
from dinexport.graph.samples import is_lookup
from dinexport.graph.values import Fixed, Marks, Rowwise, by_row, constant_marks

ELEMENTWISE = {
    "Abs", "Add", "And", "Cast", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp",
    "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Less",
    "LessOrEqual", "Log", "Max", "Min", "Mish", "Mod", "Mul", "Neg", "Not", "Or", "PRelu", "Pow", "Reciprocal", "Relu",
    "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Tanh", "ThresholdedRelu",
    "Where", "Xor",
}  # fmt: skip
_REDUCTIONS = {f"Reduce{each}" for each in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")}
type Labels = Sequence[object]


class Step:
    """A node whose inputs are each fixed, rowwise or left out, and whose first output is rowwise."""

    def __init__(
        self, blocks: Blocks, node: NodeProto, inputs: Sequence[Fixed | Rowwise | None], sample: Array, axis: int
    ) -> None:
        self.blocks, self.node, self.op, self.inputs = blocks, node, node.op_type, [*inputs, None, None]
        self.attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.shape, self.dtype, self.axis = sample.shape, sample.dtype, axis
        self.may_fold = False
        """Whether it alone reads the layer that gave its input, so that a scale or a shift can go into that."""

    def marks(self, index: int) -> Marks:
        value = self.inputs[index]
        assert value
        return value.marks if isinstance(value, Rowwise) else constant_marks(self.blocks.constant(value.array))

    def fixed(self, index: int) -> Array | None:
        return value.array if isinstance(value := self.inputs[index], Fixed) else None

    def only_rowwise(self, index: int) -> Rowwise | None:
        """That input, if no other depends on the rows."""
        found = [at for at, each in enumerate(self.inputs) if isinstance(each, Rowwise)]
        return value if found == [index] and isinstance(value := self.inputs[index], Rowwise) else None

    def each(self, compute: Callable[..., Cells], *operands: Marks) -> Marks | None:
        return by_row(self.axis, [np.broadcast_to(each, self.shape) for each in operands], compute)

    def arithmetic(self, op: str, left: Cells, right: Cells) -> Cells:
        if op in ("Add", "Mul") and self.blocks.values(left) is not None:
            left, right = right, left
        folded = _folded(self.blocks, op, left, right) if self.may_fold else None
        return self.blocks.map(op, left, right) if folded is None else folded


def _folded(blocks: Blocks, op: str, cells: Cells, constants: Cells) -> Cells | None:
    layer, values = blocks.owner(cells), blocks.values(constants)
    if (
        not isinstance(layer, Linear)
        or values is None
        or not np.isfinite(values).all()
        or (op == "Div" and not values.all())
    ):
        return None
    units = positions(cells) % len(layer.bias)
    by_unit = np.ones_like(layer.bias)
    by_unit[units] = values
    if (by_unit[units] != values).any():
        return None
    apply = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}[op]
    weight = layer.weight if op in ("Add", "Sub") else apply(layer.weight, by_unit)
    return np.asarray(blocks.linear(layer.operands[0], weight, apply(layer.bias, by_unit)).flat[positions(cells)])


def _elementwise(step: Step) -> Marks | None:
    blocks, op = step.blocks, step.op
    if op == "Cast":
        return step.each(partial(blocks.cast, dtype=step.dtype), step.marks(0))
    if op == "Clip":
        clip = partial(blocks.map, op, parameters=[step.fixed(1), step.fixed(2)])
        return step.each(clip, step.marks(0)) if step.only_rowwise(0) else None
    operands = map(step.marks, range(len(step.node.input)))
    if op in ("Add", "Sub", "Mul", "Div"):
        return step.each(partial(step.arithmetic, op), *operands)
    return step.each(partial(blocks.map, op, dtype=step.dtype, attributes=step.attributes), *operands)


def _batch_norm(step: Step) -> Marks | None:
    if not step.only_rowwise(0) or step.attributes.get("training_mode"):
        return None
    gain, bias, mean, variance = (np.asarray(step.fixed(index), np.float64) for index in range(1, 5))
    scale = gain / np.sqrt(variance + step.attributes.get("epsilon", 1e-5))
    shape = (-1,) + (1,) * (len(step.shape) - 2)
    both = [step.blocks.constant(each.reshape(shape), step.dtype) for each in (scale, bias - mean * scale)]

    def normalise(cells: Cells, scale: Cells, shift: Cells) -> Cells:
        return step.arithmetic("Add", step.arithmetic("Mul", cells, scale), shift)

    return step.each(normalise, step.marks(0), *map(constant_marks, both))


def _along(step: Step) -> Marks | None:
    blocks, op, attributes = step.blocks, step.op, dict(step.attributes)
    if not (value := step.only_rowwise(0)) or (op in ("ReduceSum", "ReduceMean") and step.dtype.kind != "f"):
        return None
    rank, axis = value.marks.ndim, attributes.pop("axis", -1)
    compute: Callable[[Cells], Cells]
    if op in _REDUCTIONS:
        listed = step.fixed(1)
        axes = [] if listed is None else [each % rank for each in listed.ravel().tolist()]
        scale = 1 / math.prod(value.marks.shape[each] for each in axes) if op == "ReduceMean" else 1
        is_sum = op in ("ReduceSum", "ReduceMean")
        compute = partial(blocks.sum, scale=scale) if is_sum else partial(blocks.along, op, keeps_axis=False)
    else:
        axes = list(range(axis % rank, rank)) if op == "LayerNormalization" else [axis % rank]
        core = [value.marks.shape[each] for each in axes]
        given = [each for each in (step.fixed(1), step.fixed(2)) if each is not None]
        parameters = [np.broadcast_to(each, core).ravel() for each in given]
        compute = partial(blocks.along, op, keeps_axis=True, attributes=attributes, parameters=parameters)
    if not axes or value.axis in axes:
        return None
    last = range(rank - len(axes), rank)
    moved = np.moveaxis(value.marks, axes, last)
    rows_axis = value.axis - sum(each < value.axis for each in axes)
    marks = by_row(rows_axis, [moved.reshape(*moved.shape[: last.start], -1)], compute)
    return marks if marks is None or op in _REDUCTIONS else np.moveaxis(marks.reshape(moved.shape), last, axes)


def _lookup(step: Step) -> Marks | None:
    table, index = step.fixed(0), step.only_rowwise(1)
    if table is None or not index or not is_lookup(step.node) or (step.op == "GatherND" and index.marks.shape[-1] > 1):
        return None
    make = partial(Lookup, name=step.node.input[0], table=table, dtype=table.dtype, core=table.shape[1:])
    return by_row(index.axis, [index.marks], lambda cells: step.blocks.looped(make, [cells], 0))


def _contracted(step: Step, operands: Sequence[tuple[Fixed | Rowwise, Labels]], result: Labels) -> Marks | None:
    """A product of two tensors, with labels for their axes as in an einsum."""
    sizes, arrays, labels = dict.fromkeys(result, 1), list[Array](), list[list[object]]()
    operands = sorted(operands, key=lambda each: isinstance(each[0], Fixed))
    for value, own in operands:
        array = value.array if isinstance(value, Fixed) else value.marks
        arrays.append(array.squeeze())
        labels.append([label for label, size in zip(own, array.shape, strict=True) if size != 1])
        sizes |= dict(zip(labels[-1], arrays[-1].shape, strict=True))
    (left, right), rows, is_layer = labels, result[step.axis], isinstance(operands[1][0], Fixed)
    summed = [each for each in left if each not in result]
    shared = [each for each in left if each in right and each in result]
    of_left, of_right = ([each for each in own if each not in summed + shared] for own in labels)
    if step.dtype.kind != "f" or any(len(set(own)) < len(own) for own in labels):
        return None
    if set(summed) != set(right).difference(result):
        return None

    def arranged(index: int, loop: Labels, *merged: Labels) -> Array:
        order = [labels[index].index(each) for group in (loop, *merged) for each in group if each in labels[index]]
        shape = [sizes[each] if each in labels[index] else 1 for each in loop]
        return (
            arrays[index].transpose(order).reshape(shape + [math.prod(map(sizes.__getitem__, each)) for each in merged])
        )

    blocks, order = step.blocks, shared + of_left + of_right
    if not summed:
        factors = [arranged(0, result), arranged(1, result)]
        if is_layer:
            factors[1] = constant_marks(blocks.constant(factors[1]))
        return step.each(partial(blocks.map, "Mul"), *factors)
    if is_layer and rows in of_left:
        weights = arranged(1, shared, summed, of_right)

        def layers(cells: Cells) -> Cells:
            """One for each index of the axes that the weights share."""
            made = [blocks.linear(cells[each], weights[each]) for each in np.ndindex(weights.shape[:-2])]
            return np.stack(made).reshape(*cells.shape[:-1], -1)

        marks = by_row(len(shared) + of_left.index(rows), [arranged(0, shared + of_left, summed)], layers)
    elif not is_layer and rows in shared:
        matrices = [arranged(0, shared, of_left, summed), arranged(1, shared, summed, of_right)]
        marks = by_row(shared.index(rows), matrices, blocks.product)
    else:
        return None
    if marks is None:
        return None
    return marks.reshape([sizes[each] for each in order]).transpose(
        [order.index(each) for each in result if each in order]
    )


def _product_labels(step: Step, left: Array, right: Array) -> tuple[Labels, Labels, Labels] | None:
    attributes = step.attributes
    if step.op == "Gemm" and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1:
        return "km" if attributes.get("transA") else "mk", "nk" if attributes.get("transB") else "kn", "mn"
    if step.op == "MatMul":
        own = "mk"[-left.ndim :], "kn"[: right.ndim]
        result = [each for each in "".join(own) if each != "k"]
        batches = [range(2 - each.ndim, 0) for each in (left, right)]
        return [*batches[0], *own[0]], [*batches[1], *own[1]], [*max(batches, key=len), *result]
    if step.op == "Conv" and math.prod(right.shape[2:]) == 1 == attributes.get("group", 1):
        plain = not any(attributes.get("pads", ())) and set(attributes.get("strides", [1])) == {1}
        space = range(2, left.ndim)
        return (["b", "k", *space], ["n", "k", *space], ["b", "n", *space]) if plain else None
    if step.op == "Einsum" and len(step.node.input) == 2:
        terms, arrow, result_term = attributes["equation"].decode().replace(" ", "").partition("->")

        def spelt(term: str, rank: int) -> Labels:
            before, dots, after = term.partition("...")
            return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

        one, other = terms.split(",")
        return (spelt(one, left.ndim), spelt(other, right.ndim), spelt(result_term, len(step.shape))) if arrow else None
    return None


def _product(step: Step) -> Marks | None:
    left, right, bias = step.inputs[:3]
    if not left or not right or not (labels := _product_labels(step, left[0], right[0])):
        return None
    marks = _contracted(step, [(left, labels[0]), (right, labels[1])], labels[2])
    if marks is None or not bias:
        return marks
    step.may_fold, shifts = True, step.marks(2)
    shifts = shifts.reshape(-1, *[1] * (len(step.shape) - 2)) if step.op == "Conv" else without_repeats(shifts)
    return step.each(partial(step.arithmetic, "Add"), marks.reshape(step.shape), shifts)


RULES: dict[str, Callable[[Step], Marks | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys([*_REDUCTIONS, "LayerNormalization", "LogSoftmax", "Softmax"], _along),
    **dict.fromkeys(["Conv", "Einsum", "Gemm", "MatMul"], _product),
    **dict.fromkeys(["Gather", "GatherND"], _lookup),
    "BatchNormalization": _batch_norm,
}
