"""A folded attention unit as an ONNX graph, for where the fused kernels don't run."""

import numpy as np

from dinexport.graph.cells import FLOAT
from dinexport.graph.samples import OPSET
from dinexport.graph.writer import Writer, declared
from dinserve.bundle.fused_weights import Activation, FoldedLayer, FoldedUnit
from dinserve.bundle.job import COUNT, ENTRY_EXTRAS


def _activated(writer: Writer, x: str, layer: FoldedLayer) -> str:
    node, (a, b, s, t) = writer.node, layer.shape
    if layer.activation == Activation.NONE:
        return x
    if layer.activation == Activation.LEAKY:
        return node("PRelu", x, a)
    if layer.activation == Activation.ROW_NORMED:
        return node("LayerNormalization", x, np.ones_like(t), epsilon=float(t[0]))
    gate = node("Add", node("Mul", node("Sigmoid", node("Add", node("Mul", x, s), t)), b), a)
    return node("Mul", x, gate) if layer.activation == Activation.GATED else gate


def unit_graph(unit: FoldedUnit, interest_width: int, softmax: bool) -> bytes:
    """With the inputs and outputs of `nn.layers.AttentionUnit`."""
    writer, first = Writer(), unit.layers[0]
    node = writer.node

    def leading(name: str, width: int) -> str:
        return node("Slice", name, [0], [width], [-1])

    query, entries = node("Unsqueeze", "query", [2]), node("Unsqueeze", "entries", [1])
    by_entry = node("Add", node("MatMul", leading(entries, len(unit.entry)), unit.entry), first.bias)
    x = node("Add", node("MatMul", query, unit.query), by_entry)
    if width := len(first.weight):
        x = node("Add", x, node("MatMul", node("Mul", leading(query, width), leading(entries, width)), first.weight))
    x = _activated(writer, x, first)
    for layer in unit.layers[1:]:
        x = _activated(writer, node("Add", node("MatMul", x, layer.weight), layer.bias), layer)
    scores, counts = node("Squeeze", x, [-1]), node("Gather", entries, np.array(COUNT), axis=-1)
    weights = node("Softmax", node("Add", scores, node("Log", counts))) if softmax else node("Mul", scores, counts)
    inputs = [
        declared("query", FLOAT, ["users", "candidates", len(unit.query)]),
        declared("entries", FLOAT, ["users", "length", len(unit.entry) + ENTRY_EXTRAS]),
    ]
    interest = node("MatMul", weights, leading("entries", interest_width))
    return writer.graph(inputs, {"interest": interest, "weights": weights}, {"": OPSET})
