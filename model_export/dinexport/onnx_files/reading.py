"""Reading an ONNX file, with the tensors that it keeps in files beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from dinserve.errors import ExportError, first_line


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """At any depth: in attributes, subgraphs and functions too."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(each)


def _check_place(tensor: onnx.TensorProto, path: Path, folder: Path) -> None:
    for location in (each.value for each in tensor.external_data if each.key == "location"):
        if not (file := (folder / location).resolve()).is_relative_to(folder):
            raise ExportError(f"{path} keeps {tensor.name} in {location}, which is outside the model's folder")
        if not file.is_file():
            raise ExportError(f"{path} keeps {tensor.name} in {location}, which is missing: put it beside the model")


def read_onnx(path: Path) -> ir.Model:
    """External weights are mapped, and not read."""
    content, folder = path.read_bytes(), path.parent.resolve()
    try:
        proto = onnx.load_from_string(content)
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no graph")
        weights = list(proto.graph.initializer)
        mapped = set(map(id, weights))
        for tensor in filter(uses_external_data, _tensors(proto)):
            _check_place(tensor, path, folder)
            if id(tensor) not in mapped:  # It may end up in the bundle, inside its node.
                load_external_data_for_tensor(tensor, str(folder))
        model = ir.from_proto(proto)
        ir.external_data.set_base_dir(model.graph, folder)
        for weight in model.graph.initializers.values():
            if isinstance(weight.const_value, ir.ExternalTensor):
                weight.const_value.numpy()
    except ExportError:
        raise
    except Exception as error:  # A damaged file fails with nearly any kind of error.
        raise ExportError(f"{path} is damaged or isn't an ONNX model: {first_line(error)[:200]}") from None
    return model
