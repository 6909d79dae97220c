"""Running a graph on a few rows, to see every value's shape and which values never change."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass
from onnxscript.version_converter import convert_version

from dinexport.graph.cells import Array
from dinserve.errors import ExportError, first_line
from dinserve.onnx_session import open_session

OPSET, IR_VERSION = 20, 10
FEW = 3
MANY = np.array([1, 0, 0, 1, 1, 0, 0, 0, 1, 0])
"""The second run repeats these rows of the first, and leaves one out, so that whatever mixes rows will differ."""
LOOKUPS = ("Gather", "GatherND")
_OLDEST_OPSET = 18  # From this one on, the operators that we read and write keep their forms.
_STAND_IN_ROWS = 64
_BATCH_TOLERANCE = 1e-4


class Source(NamedTuple):
    """A model in plain parts. Its stored arrays aren't copied."""

    nodes: list[NodeProto]
    stored: dict[str, Array]
    inputs: dict[str, np.dtype[Any]]
    outputs: list[str]
    opsets: dict[str, int]

    @classmethod
    def of(cls, model: ir.Model) -> "Source":
        InlinePass()(model)
        RemoveUnusedNodesPass()(model)
        if model.opset_imports.get("", OPSET) < _OLDEST_OPSET:
            logging.getLogger("onnxscript.version_converter").setLevel(logging.ERROR)  # It warns of its own fallback.
            convert_version(model, OPSET, fallback=True)
        graph, nodes = model.graph, []
        stored = {name: each.const_value.numpy() for name, each in graph.initializers.items() if each.const_value}
        for node in graph:
            if node.op_type == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])):
                stored[str(node.outputs[0].name)] = tensor.numpy()
            else:
                nodes.append(ir.serde.serialize_node(node))
                nodes[-1].ClearField("metadata_props")  # Stack traces, with this machine's paths
                nodes[-1].ClearField("doc_string")
        inputs = {str(each.name): each.dtype.numpy() for each in graph.inputs if each.dtype and each.name not in stored}
        return cls(nodes, stored, inputs, [str(each.name) for each in graph.outputs], dict(model.opset_imports))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def reads(node: NodeProto) -> list[str]:
    """Its inputs, then what its subgraphs take from outside."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for each in graph.node for name in each.output)
        names += [name for each in graph.node for name in reads(each) if name not in own]
    return names


def serialised(graph: GraphProto, opsets: Mapping[str, int]) -> bytes:
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    return bytes(helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION).SerializeToString())


def _with_small_tables(source: Source) -> tuple[list[NodeProto], dict[str, Array]]:
    """A table may be too large for a graph. What an id finds in it doesn't matter here, so its first rows will do."""
    nodes, stored, from_inputs = [], dict(source.stored), set(source.inputs)
    for node in source.nodes:
        if node.op_type not in ("Shape", "Size") and not from_inputs.isdisjoint(reads(node)):
            from_inputs.update(node.output)
        table = stored.get(node.input[0], ()) if is_lookup(node) and node.input[1] in from_inputs else ()
        if len(table) > _STAND_IN_ROWS:
            rows, size, own_size, index = (f"{node.output[0]} {each}" for each in ("rows", "size", "own size", "index"))
            stored[rows], stored[size] = np.array(table[:_STAND_IN_ROWS]), np.array(_STAND_IN_ROWS)
            nodes.append(helper.make_node("CastLike", [size, node.input[1]], [own_size]))
            nodes.append(helper.make_node("Mod", [node.input[1], own_size], [index]))
            node = helper.make_node(node.op_type, [rows, index], node.output)
        nodes.append(node)
    read = {name for node in nodes for name in reads(node)}
    return nodes, {name: array for name, array in stored.items() if name in read}


def is_lookup(node: NodeProto) -> bool:
    """Whether it takes whole rows of its first input."""
    return node.op_type in LOOKUPS and not any(each.i for each in node.attribute)


def sampled(source: Source, example: Mapping[str, Array]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Every value for the example's first `FEW` rows, and for the rows `MANY`."""
    nodes, stored = _with_small_tables(source)
    names = [name for node in nodes for name in node.output if name]
    graph = helper.make_graph(
        nodes,
        "samples",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each), None)
            for name, each in source.inputs.items()
        ],
        [ValueInfoProto(name=name) for name in names],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )

    def run(rows: Sequence[int] | Array) -> dict[str, Any]:
        feed = {name: np.asarray(example[name], dtype)[rows] for name, dtype in source.inputs.items()}
        return source.stored | feed | dict(zip(names, session.run(names, feed), strict=True))

    try:
        session = open_session(serialised(graph, source.opsets), optimised=False)
        runs = [(rows, run(rows)) for rows in (np.arange(FEW), MANY, np.array([FEW - 1] * 2))]
    except Exception as error:  # ONNX Runtime's errors have no common class.
        raise ExportError(f"ONNX Runtime can't run the graph on any number of rows: {first_line(error)}") from None
    for name in source.outputs:
        for rows, values in runs:
            if np.size(values[name]) != len(rows):
                raise ExportError(f"the output {name} has shape {np.shape(values[name])} for {len(rows)} rows")
            if not alike(np.ravel(values[name]), np.ravel(runs[0][1][name])[rows]):
                raise ExportError(
                    f"a row's {name} depends on the other rows of its batch, so it has no score of its own"
                )
    return runs[0][1], runs[1][1]


def alike(one: Array, other: Array) -> bool:
    """But for rounding."""
    if one.dtype.kind != "f":
        return bool(np.array_equal(one, other))
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return bool(np.allclose(one, other, _BATCH_TOLERANCE, _BATCH_TOLERANCE * min(largest, 1), equal_nan=True))
