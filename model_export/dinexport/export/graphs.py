"""Exporting the model's encoders, attention units and head to ONNX."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from onnx import ModelProto
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from dinexport.nn.layers import AttentionUnit
from dinexport.nn.sequence_encoders import OneHistory, SequenceEncoder
from dinserve.bundle.job import ENTRY_EXTRAS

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
    return bytes(traced(module, tuple(examples.values()), tuple(shapes), list(examples), outputs).SerializeToString())


def traced(module: nn.Module, arguments: Any, shapes: Any, inputs: list[str], outputs: list[str]) -> ModelProto:
    with quiet_exporter():
        program = torch.onnx.export(
            module,
            arguments,
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=shapes,
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    # The metadata holds stack traces with this machine's paths, which would also change the model's version.
    ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto


def head_graph(head: nn.Module, input_width: int) -> bytes:
    return export_graph(head, {"inputs": torch.zeros(2, input_width)}, ["logits"])


def attention_graph(unit: AttentionUnit) -> bytes:
    examples = {
        "query": torch.zeros(2, 3, unit.query_width),
        "entries": torch.zeros(2, 5, unit.entry_width + ENTRY_EXTRAS),
    }
    return export_graph(unit, examples, ["interest", "weights"])


def encoder_graph(encoder: SequenceEncoder) -> bytes:
    return export_graph(OneHistory(encoder).eval(), {"keys": torch.zeros(3, encoder.width)}, ["encoded"])
