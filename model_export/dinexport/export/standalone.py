"""One self-contained ONNX model, from padded rows of ids to scores, for running in another server."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn

from dinexport.export.graphs import traced
from dinexport.nn.model import Batch, Din
from dinexport.nn.padding import padded
from dinserve.bundle.features import Feature, IdFeature
from dinserve.errors import ExportError
from dinserve.onnx_session import open_session
from dinserve.outputs import replacing
from dinserve.request.parsing import Request
from dinserve.scoring.dense import scaled

_MOST_BYTES = 2**31 - 2**20  # Protobuf's limit, less room for the graph


class _FromIds(nn.Module):
    """Takes ids as the server does. ONNX's own look-up would wrap -1 round to the last row."""

    def __init__(self, model: Din, names: list[str], shift: float) -> None:
        super().__init__()
        self.model, self._names, self._shift = model, names, shift

    def forward(self, inputs: list[Tensor]) -> Tensor:
        features, given = self.model.features, dict(zip(self._names, inputs, strict=True))
        batch = Batch({}, {name: given[length] for name, length in features.length_inputs.items()})
        for name, feature in features.by_name.items():
            values = batch.lengths[features.lengths_of[name]] if name in features.lengths_of else given[name]
            if isinstance(feature, IdFeature):
                table = features.tables[feature.table]
                if feature.coding.kind == "rows" and feature.coding.through_float32 and table.rows > 2**24:
                    values = torch.where(values < table.rows, values.float().long(), values)
                unknown = -1 if table.unknown_row is None else table.unknown_row
                values = torch.where((values >= 0) & (values < table.rows), values, unknown)
                if name in batch.lengths:
                    steps = torch.arange(values.shape[1])
                    from_ids = values.shape[1] - 1 - steps if features.padding_of[name] == "left" else steps
                    values = values * (from_ids < batch.lengths[name][:, None])
            elif feature.kind == "dense":
                values = values.reshape(-1, feature.width)
                values = (scaled(feature.scaling, values, torch) if feature.scaling else values).float()
            batch.values[name] = values
        return (self.model(batch) + self._shift).sigmoid()  # type: ignore[no-any-return]


class Standalone:
    def __init__(self, model: Din, vocabularies: Mapping[str, Mapping[int | str, int]], shift: float) -> None:
        """`shift` is added to the logits."""
        self._features = features = model.features
        self._sent = {each.name: each for each in (*features.sent_inputs, *features.history_features)}
        size = sum(each.nbytes for each in model.parameters())
        looked_up = {name: each.coding.name for name, each in self._sent.items() if _coding(each) == "vocabulary"}  # type: ignore[union-attr]
        size += sum(len(str(token)) + 16 for name in looked_up.values() for token in vocabularies[name])
        if size > _MOST_BYTES:
            raise ExportError(f"--onnx: the model has {size / 2**30:.1f} GiB, and one ONNX file holds under 2")
        has_times = any(each.times for each in features.histories)
        if features.copies or features.hits or has_times or "buckets" in map(_coding, self._sent.values()):
            raise ExportError("--onnx has no buckets, hits, second tables or times")
        if clashing := self._sent.keys() & features.length_inputs.values():
            raise ExportError(f"--onnx: {min(clashing)} would be both a feature and the length of a list")

        examples = {name: self._example(each) for name, each in self._sent.items()}
        examples |= {name: torch.ones(2).long() for name in features.length_inputs.values()}
        names = [self._input_name(name) for name in examples]
        shapes = [{0: torch.export.Dim("rows")}] * len(examples)
        proto = traced(
            _FromIds(model, list(examples), shift).eval(), (list(examples.values()),), (shapes,), names, ["scores"]
        )
        for name, vocabulary in looked_up.items():
            _take_text(proto, name, vocabularies[vocabulary])
        self._graph: bytes = proto.SerializeToString()
        self._session = open_session(self._graph)

    def _input_name(self, name: str) -> str:
        """ONNX has no FarmHash, so the caller of a hashed feature sends its row, under a name that says so."""
        return f"{name}_row" if _coding(self._sent.get(name)) == "hash" else name

    def _example(self, feature: Feature) -> Tensor:
        if feature.kind == "dense":
            return torch.zeros(2, feature.width, dtype=torch.float64 if feature.scaling else torch.float32)
        holder = next((each for each in self._features.histories if feature in each.features), feature)
        shape = (2, holder.max_length) if hasattr(holder, "max_length") else (2,)
        return torch.zeros(shape, dtype=torch.float32 if feature.kind == "weights" else torch.int64)

    def score(self, batch: Batch, request: Request) -> Tensor:
        feed = {self._features.length_inputs[name]: lengths.numpy() for name, lengths in batch.lengths.items()}
        for name, feature in self._sent.items():
            values, column = batch.values[name].numpy(), request.columns[name]
            if _coding(feature) == "vocabulary":
                lists = column if name in self._features.columns else [column]
                side = self._features.padding_of.get(name)
                ids = padded(lists, values.shape[1], side) if side else column
                values = np.broadcast_to(np.array(ids, object).astype(str).astype(object), values.shape)
            elif feature.kind == "dense" and feature.scaling:
                values = np.broadcast_to(np.array(column, np.float64).reshape(-1, feature.width), values.shape)
            feed[self._input_name(name)] = values
        return torch.from_numpy(self._session.run(None, {name: each.copy() for name, each in feed.items()})[0])

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(self._graph)


def _coding(feature: Feature | None) -> str | None:
    return feature.coding.kind if isinstance(feature, IdFeature) else None


def _take_text(proto: Any, name: str, rows: Mapping[int | str, int]) -> None:
    """Puts a vocabulary before an input of row numbers."""
    inner = f"{name} as rows"
    for node in proto.graph.node:
        node.input[:] = [inner if each == name else each for each in node.input]
    next(each for each in proto.graph.input if each.name == name).type.tensor_type.elem_type = TensorProto.STRING
    mapping = {"keys_strings": list(map(str, rows)), "values_int64s": list(rows.values()), "default_int64": -1}
    proto.graph.node.insert(0, helper.make_node("LabelEncoder", [name], [inner], domain="ai.onnx.ml", **mapping))  # type: ignore[arg-type]
    if all(each.domain != "ai.onnx.ml" for each in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
