"""Reading a Keras SavedModel without TensorFlow.

Its variables are a "tensor bundle": a LevelDB table that says where each lies in the data files.
"""

import io
import json
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import ml_dtypes
import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

from dinexport.readers.keras import KerasModel, parse_graph, renumbered
from dinserve.errors import ExportError

_TABLE_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48
_FLOATS: dict[int, Any] = {1: np.float32, 2: np.float64, 14: ml_dtypes.bfloat16, 19: np.float16}
_NOT_THE_MODEL = ("optimizer/", "keras_api/")
_CHECKED_AT_ONCE = 2**24

# Field numbers in saved_metadata.proto, tensor_bundle.proto and trackable_object_graph.proto
_NODES, _NODE_PATH, _METADATA = 1, 3, 5
_SHARDS, _BYTE_ORDER = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM, _SLICES = range(1, 8)
_DIMENSIONS, _DIMENSION_SIZE = 2, 1
_ATTRIBUTES, _FULL_NAME, _CHECKPOINT_KEY = 2, 2, 3


class _Message:
    """A protocol buffer's fields by number."""

    def __init__(self, data: bytes) -> None:
        self.all: dict[int, list[Any]] = defaultdict(list)
        for field in UnknownFieldSet(Empty.FromString(data)):
            self.all[field.field_number].append(field.data)

    def __getitem__(self, number: int) -> Any:
        return self.all[number][-1] if self.all[number] else 0

    def each(self, number: int) -> Iterator["_Message"]:
        return map(_Message, self.all[number])


def _varint(stream: io.BytesIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + (_varint(stream) << 7)


def _check(data: NDArray[np.uint8], masked: int) -> None:
    checksum = 0
    for start in range(0, len(data), _CHECKED_AT_ONCE):
        checksum = google_crc32c.extend(checksum, data[start : start + _CHECKED_AT_ONCE].tobytes())
    if ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32 != masked:
        raise ValueError("its variables fail their checksum")


def _block(table: bytes, handle: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    start = _varint(handle)
    end = start + _varint(handle)
    _check(np.frombuffer(table[start : end + 1], np.uint8), *struct.unpack_from("<I", table, end + 1))
    if table[end]:
        raise ValueError("its index is compressed")
    (restarts,) = struct.unpack_from("<I", table, end - 4)
    entries, key = io.BytesIO(table[start:end]), b""
    while start + entries.tell() < end - 4 * (restarts + 1):
        shared, own, size = (_varint(entries) for _ in range(3))
        key = key[:shared] + entries.read(own)
        yield key, entries.read(size)


def _index(table: bytes) -> dict[bytes, _Message]:
    if not table.endswith(_TABLE_MAGIC):
        raise ValueError("variables.index is cut short")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _varint(footer), _varint(footer)  # The handle of a block that has nothing for us
    handles = [io.BytesIO(handle) for _, handle in _block(table, footer)]
    return {key: _Message(value) for handle in handles for key, value in _block(table, handle)}


def _variables(folder: Path, layers: dict[str, str]) -> Iterator[tuple[str, NDArray[Any]]]:
    """By the names that they had in Python. A table takes its layer's, since a graph renumbers its own."""
    index = _index((folder / "variables.index").read_bytes())
    shards = index[b""][_SHARDS]
    if index[b""][_BYTE_ORDER]:
        raise ExportError(f"{folder} was saved on a big-endian machine")

    def data(entry: _Message) -> NDArray[np.uint8]:
        pages = np.memmap(folder / f"variables.data-{entry[_SHARD]:05}-of-{shards:05}", np.uint8, "c")
        if len(pages) < entry[_OFFSET] + entry[_SIZE]:
            raise ValueError("its variables are cut short")
        return pages[entry[_OFFSET] : entry[_OFFSET] + entry[_SIZE]]

    text = io.BytesIO(data(index[b"_CHECKPOINTABLE_OBJECT_GRAPH"]).tobytes())
    size = _varint(text)
    text.read(4)  # The size's checksum
    for node in _Message(text.read(size)).each(_NODES):
        for attribute in node.each(_ATTRIBUTES):
            name, key = (attribute[_FULL_NAME] or b"").decode(), attribute[_CHECKPOINT_KEY].decode()
            entry = index.get(key.encode())
            if not name or not entry or key.startswith(_NOT_THE_MODEL) or ".OPTIMIZER_SLOT" in key:
                continue
            if entry[_DTYPE] in _FLOATS:
                if entry.all[_SLICES]:
                    raise ExportError(f"{name} is a partitioned variable: save the model as .h5")
                _check(stored := data(entry), entry[_CHECKSUM])
                shape = [each[_DIMENSION_SIZE] for each in _Message(entry[_SHAPE] or b"").each(_DIMENSIONS)]
                if name.endswith("/embeddings") and (layer := layers.get(f"root.{key.partition('/')[0]}")):
                    name = f"{layer}/embeddings"
                yield name, stored.view(_FLOATS[entry[_DTYPE]]).reshape(shape).astype(np.float32, copy=False)


def read_saved_model(folder: Path) -> KerasModel:
    if not (folder / "saved_model.pb").exists():
        raise ExportError(f"{folder} is a folder, and not a SavedModel: it has no saved_model.pb")
    graph, layers = None, {}
    if (metadata := folder / "keras_metadata.pb").exists():  # tf.saved_model.save writes none.
        nodes = {each[_NODE_PATH].decode(): each[_METADATA] for each in _Message(metadata.read_bytes()).each(_NODES)}
        graph = parse_graph(nodes["root"])
        layers = {path: json.loads(text).get("name") for path, text in nodes.items()}
    return KerasModel(graph, renumbered(_variables(folder / "variables", layers)), folder / "assets")
