"""A file's inputs as features: each with its own input of the graph, for any number of rows."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dinexport.onnx_files.config import OnnxConfig
from dinexport.tracing.ranker import Rows
from dinserve.errors import ExportError

_ROWS = "rows"


class FileInput(NamedTuple):
    value: ir.Value
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Of one row."""
    features: dict[str, int]
    """Each with its number of columns."""
    fixed_rows: int | None
    has_open_length: bool

    def joined(self, rows: Rows) -> NDArray[Any]:
        """A list may be longer than its `shape` says, if the file leaves its length open."""
        matrix = np.concatenate([rows[name].reshape(len(rows[name]), -1) for name in self.features], 1)
        return matrix.astype(self.dtype).reshape(len(matrix), *[-1, *self.shape[1:]][: len(self.shape)])


def _file_input(value: ir.Value, config: OnnxConfig) -> FileInput:
    name = str(value.name)
    plain = name.removesuffix(":0")  # TensorFlow's mark of an operation's first result
    if value.dtype == ir.DataType.STRING:
        raise ExportError(
            f"the input {name} takes text. Convert a model that takes row numbers there. With its vocabulary in "
            "--encoders, callers still send text"
        )
    if not isinstance(value.type, ir.TensorType) or not value.shape:
        raise ExportError(f"the input {name} must be a tensor with a declared shape, whose first axis is the rows")
    rows, *sizes = (each if isinstance(each, int) and each > 0 else None for each in value.shape)
    given = config.columns.get(name) or config.columns.get(plain)
    if is_open := None in sizes:
        maxlen = config.maxlen.get(plain) if isinstance(config.maxlen, dict) else config.maxlen
        sizes[0] = sizes[0] or (sum(given.values()) // math.prod(filter(None, sizes)) if given else maxlen)
        if None in sizes:
            raise ExportError(
                f"the input {name} has the shape {value.shape}, and only its first axis may vary. Give a list's padded "
                f'length in the config, as "maxlen": {{"{plain}": 50}}'
            )
    shape = tuple(filter(None, sizes))
    features = given or {plain: math.prod(shape)}
    if (count := sum(features.values())) != math.prod(shape):
        raise ExportError(f"the config gives {name} {count} columns, and it has {math.prod(shape)}")
    return FileInput(value, name, value.type.dtype.numpy(), shape, features, rows, is_open and len(features) == 1)


def file_inputs(graph: ir.Graph, config: OnnxConfig) -> list[FileInput]:
    """Older files also list their weights as inputs."""
    values = [each for each in graph.inputs if not each.is_initializer()]
    if not (names := [str(each.name) for each in values]):
        raise ExportError("the graph has no inputs")
    if unknown := [name for name in config.columns if name not in names and f"{name}:0" not in names]:
        raise ExportError(f"columns names {unknown[0]}, and the file's inputs are {', '.join(names)}")
    inputs = [_file_input(each, config) for each in values]
    for name, times in Counter(name for each in inputs for name in each.features).items():
        if times > 1:
            raise ExportError(f"two inputs have the feature {name}")
    return inputs


def _constant(values: list[int]) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.array(values, np.int64))})


def _reshapes_of_rows(graph: ir.Graph, rows: int) -> Iterator[tuple[ir.Node, list[int]]]:
    """Those whose target starts with the number of rows that the file was written for."""
    varying = {each for each in graph.inputs if not each.is_initializer()}
    for node in list(graph):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            target = node.inputs[1] if node.op_type == "Reshape" else None
            tensor = ir.convenience.get_const_tensor(target) if target else None
            if tensor is not None and (shape := tensor.numpy().tolist())[:1] == [rows]:
                yield node, shape


def free_the_rows(graph: ir.Graph, rows: int) -> None:
    """A guess at where else a fixed number of rows is written, which the proof tests."""
    for node, (_, *rest) in _reshapes_of_rows(graph, rows):
        graph.insert_before(node, target := _constant([0 if -1 in rest else -1, *rest]))
        node.replace_input_with(1, target.outputs[0])
        node.attributes.pop("allowzero", None)


def with_an_input_for_each_feature(graph: ir.Graph, inputs: list[FileInput]) -> None:
    """Each is [rows, columns]."""
    front: list[ir.Node] = []
    graph.inputs.clear()
    for each in inputs:
        own = [ir.val(name, each.value.dtype, [_ROWS, width]) for name, width in each.features.items()]
        graph.inputs.extend(own)
        front.append(joined := ir.node("Concat", own, {"axis": 1}) if len(own) > 1 else ir.node("Identity", own))
        if len(each.shape) != 1:
            front += [target := _constant([-1, *each.shape]), ir.node("Reshape", [*joined.outputs, *target.outputs])]
        each.value.replace_all_uses_with(front[-1].outputs[0])
    graph.insert_before(graph[0], front)
