"""Writing an ONNX graph whose tensors have a first axis of rows, and a fixed shape after it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from dinexport.graph.cells import Array, Cells, Shape
from dinexport.graph.samples import reads, serialised
from dinserve.errors import ExportError

_MOST_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the nodes


class Tensor(NamedTuple):
    name: str
    shape: Shape
    """Of one row."""


def declared(name: str, dtype: Any, shape: Sequence[int | str]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _run_length(numbers: Cells, step: int) -> int:
    """The longest length at which all of `numbers` divide into runs that go up by `step`."""
    return int(np.gcd.reduce(np.flatnonzero(np.diff(numbers) != step) + 1, initial=len(numbers)))


def _transposition(order: Cells) -> tuple[list[int], list[int]] | None:
    """The shape in which 0, 1, 2... must stand, and the order of its axes that gives `order`."""
    sizes, steps, rest = list[int](), list[int](), order
    while len(rest) > 1:
        steps.insert(0, int(rest[1] - rest[0]))
        sizes.insert(0, _run_length(rest, steps[0]))
        if sizes[0] == 1:
            return None
        rest = rest[:: sizes[0]]
    stored = np.argsort(steps)[::-1]
    shape, axes = [sizes[each] for each in stored], np.argsort(stored).tolist()
    return (
        (shape, axes) if np.array_equal(np.arange(len(order)).reshape(shape).transpose(axes).ravel(), order) else None
    )


class Writer:
    """It writes a node or a constant once, however often it is asked for, and drops those that go unused."""

    def __init__(self) -> None:
        self._nodes: list[NodeProto] = []
        self._constants: dict[str, Array] = {}
        self._known: dict[object, str] = {}
        self._reshaped_from: dict[str, Tensor] = {}
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"t.{next(self._numbers)}"

    def constant(self, values: ArrayLike) -> str:
        array = np.asarray(values)
        name = self._known.setdefault((array.dtype, array.shape, array.tobytes()), self.new_name())
        self._constants[name] = array
        return name

    def append(self, node: NodeProto) -> None:
        self._nodes.append(node)

    def node(self, op: str, *inputs: str | ArrayLike | None, **attributes: Any) -> str:
        """An input is a name, a constant, or None to leave it out."""
        names = ["" if each is None else each if isinstance(each, str) else self.constant(each) for each in inputs]
        if (key := (op, *names, repr(attributes))) not in self._known:
            self._known[key] = self.new_name()
            self.append(helper.make_node(op, names, [self._known[key]], **attributes))
        return self._known[key]

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The number of rows follows from the new shape."""
        if tensor.shape == (shape := tuple(shape)):
            return tensor
        tensor = self._reshaped_from.get(tensor.name, tensor)
        if tensor.shape == shape:
            return tensor
        reshaped = Tensor(self.node("Reshape", tensor.name, [-1, *shape]), shape)
        self._reshaped_from[reshaped.name] = tensor
        return reshaped

    def transpose(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        name = self.node("Transpose", tensor.name, perm=[0, *(each + 1 for each in axes)])
        return Tensor(name, tuple(tensor.shape[each] for each in axes))

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        shape = list(tensors[0].shape)
        shape[axis] = sum(each.shape[axis] for each in tensors)
        return Tensor(self.node("Concat", *(each.name for each in tensors), axis=axis + 1), tuple(shape))

    def _slice(self, tensor: Tensor, starts: Sequence[int], shape: Shape) -> Tensor:
        if shape == tensor.shape:
            return tensor
        axes = np.arange(1, len(shape) + 1)
        return Tensor(self.node("Slice", tensor.name, starts, np.add(starts, shape), axes), shape)

    def select(self, tensor: Tensor, places: Cells) -> Tensor:
        """The elements at these places of each flattened row, copied in runs that are as long as they can be."""
        flat = places.ravel()
        distinct, order = np.unique(flat, return_inverse=True)
        if (np.diff(flat) < 0).any() and len(distinct) == len(flat) and (found := _transposition(order)):
            selected = self.transpose(self.select(tensor, distinct.reshape(found[0])), found[1])
        else:
            selected = self._runs(tensor, flat)
        return self.reshape(selected, places.shape)

    def _runs(self, tensor: Tensor, places: Cells) -> Tensor:
        """Views the row as lines that each hold one run, and takes the lines that are wanted."""
        size, length, lowest = math.prod(tensor.shape), _run_length(places, 1), int(places.min())
        if length == len(places):
            return tensor if length == size else self._slice(self.reshape(tensor, [size]), [lowest], (length,))
        pitch = int(np.gcd.reduce(places[::length] - lowest)) or length
        if pitch < length or int(places[::length].max()) - lowest + pitch > size:
            pitch = length = math.gcd(pitch, length)
        lines = (places[::length] - lowest) // pitch
        count = int(lines.max()) + 1
        if size % pitch or lowest % pitch + length > pitch:
            start = min(lowest, size - count * pitch)
            tensor, lowest = self._slice(self.reshape(tensor, [size]), [start], (count * pitch,)), lowest - start
        tensor = self.reshape(tensor, [math.prod(tensor.shape) // pitch, pitch])
        in_order = np.array_equal(lines, np.arange(count))
        if in_order or length < pitch:
            tensor, lowest = self._slice(tensor, divmod(lowest, pitch), (count, length)), 0
        if in_order:
            return tensor
        return Tensor(self.node("Gather", tensor.name, lines + lowest // pitch, axis=1), (len(lines), length))

    def graph(self, inputs: Sequence[ValueInfoProto], outputs: Mapping[str, str], opsets: Mapping[str, int]) -> bytes:
        """`outputs` gives the float32 tensor for each name."""
        nodes, wanted = (
            [helper.make_node("Identity", [each], [name]) for name, each in outputs.items()],
            {*outputs.values()},
        )
        for node in reversed(self._nodes):
            if not wanted.isdisjoint(node.output):
                nodes.append(node)
                wanted.update(reads(node))
        constants = {name: array for name, array in self._constants.items() if name in wanted}
        if (size := sum(each.nbytes for each in constants.values())) > _MOST_BYTES:
            raise ExportError(
                f"{size / 2**30:.1f} GiB of weights would stay in the graph, which holds under 2. "
                "A table leaves it only if it is looked up by an input itself, or that plus a constant"
            )
        results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        stored = [numpy_helper.from_array(array, name) for name, array in constants.items()]
        return serialised(helper.make_graph(nodes[::-1], "dinserve", inputs, results, stored), opsets)
