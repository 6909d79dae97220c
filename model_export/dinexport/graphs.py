"""Exporting the model's networks to ONNX."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from dinexport.layers import AttentionUnit, Mlp
from dinserve.job import ENTRY_EXTRAS

OPSET = 20


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """The exporter's remarks are about its own workings. Whether the graph is right, the export checks."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def export_graph(module: nn.Module, examples: dict[str, Tensor], outputs: list[str]) -> bytes:
    """Every axis of an input but the last may vary."""
    shapes = [dict.fromkeys(range(each.dim() - 1), torch.export.Dim.DYNAMIC) for each in examples.values()]
    with quiet_exporter():
        program = torch.onnx.export(
            module,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=outputs,
            dynamic_shapes=tuple(shapes),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    # The metadata holds stack traces with this machine's paths, which would also change the model's version.
    ClearMetadataAndDocStringPass()(program.model)
    graph: bytes = program.model_proto.SerializeToString()
    return graph


def head_graph(head: Mlp) -> bytes:
    return export_graph(head, {"inputs": torch.zeros(2, head.layers[0].linear.in_features)}, ["logits"])


def attention_graph(unit: AttentionUnit) -> bytes:
    examples = {
        "query": torch.zeros(2, 3, unit.query_width),
        "entries": torch.zeros(2, 5, unit.key_width + ENTRY_EXTRAS),
    }
    return export_graph(unit, examples, ["interest", "weights"])
