"""A Keras 2 model as plain data, from an .h5 file or from memory."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import torch
from numpy.typing import NDArray
from torch import Tensor

from dinserve.errors import ExportError

_NUMBERED = re.compile(r"(.*?)(?:_(\d+))?")
_WRAPPER = re.compile(r"/activation(_\d+)?(?=/p_re_lu)")
"""Keras puts a layer that is named by a string, such as "PReLU", inside an Activation."""


class KerasModel(NamedTuple):
    graph: dict[str, Any] | None
    """The model's `get_config()`, if it is known."""
    weights: dict[str, Tensor]
    """By path, as `renumbered` names them."""
    assets: Path | None = None


def parse_graph(text: str | bytes) -> dict[str, Any]:
    """From what `to_json()` gives or a saved model holds, or from `get_config()` as JSON."""
    model = json.loads(text, object_hook=lambda each: each["items"] if each.get("class_name") == "__tuple__" else each)
    if "output_layers" not in (graph := model.get("config", model)):
        raise ExportError(f"the Keras model is a {model.get('class_name')}, and DeepCTR's DIN is a functional one")
    return dict(graph)


def renumbered(weights: Iterable[tuple[str, NDArray[Any]]]) -> dict[str, Tensor]:
    """Keras numbers layers (dnn_2, dice_7) across a whole process. Here each counts from 0 among its siblings."""
    paths = {tuple(_WRAPPER.sub("", name).removesuffix(":0").split("/")): array for name, array in weights}
    siblings: dict[tuple[tuple[str, ...], str], set[int]] = defaultdict(set)

    def steps(path: tuple[str, ...]) -> Iterable[tuple[tuple[tuple[str, ...], str], int]]:
        for depth, step in enumerate(path[:-1]):
            match = _NUMBERED.fullmatch(step)
            assert match
            yield (path[:depth], match[1]), int(match[2] or 0)

    def renamed(path: tuple[str, ...]) -> str:
        if path[-1] == "embeddings":  # These layers are named after features.
            return "/".join(path)
        ranks = [(family[1], sorted(siblings[family]).index(number)) for family, number in steps(path)]
        return "/".join([*(f"{name}_{rank}" if rank else name for name, rank in ranks), path[-1]])

    for path in paths:
        for family, number in steps(path):
            siblings[family].add(number)
    return {renamed(path): torch.as_tensor(array) for path, array in paths.items()}


def _under(layer: str, weight: str) -> str:
    """A weight's own name starts with its layer's name scope, which may have another number."""
    return f"{layer}/embeddings" if weight.endswith("embeddings:0") else f"{layer}/{weight.partition('/')[2]}"


def read_h5(path: Path) -> KerasModel:
    with h5py.File(path, "r") as file:
        root = file.get("model_weights", file)
        if "keras_version" not in root.attrs:
            raise ExportError(
                f"{path} isn't in Keras 2's .h5 format. Save it under a name that doesn't end in .weights.h5"
            )
        weights = [
            (_under(layer, name), root[layer][name][()])
            for layer in _names(root, "layer_names")
            for name in _names(root[layer], "weight_names")
        ]
        graph = file.attrs.get("model_config")
        return KerasModel(None if graph is None else parse_graph(graph), renumbered(weights))


def _names(group: Any, attribute: str) -> list[str]:
    """A long list is split over numbered attributes."""
    names = [name for key, part in group.attrs.items() if key.startswith(attribute) for name in part]
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def from_live(model: Any) -> KerasModel:
    """The model's own `get_config()` fails if an activation is a class, and `numpy()` without eager execution."""

    def made_by(tensors: Iterable[Any]) -> list[tuple[str, int]]:
        return [(each._keras_history.layer.name, each._keras_history.node_index) for each in tensors]

    layers = [
        {
            "name": layer.name,
            "class_name": type(layer).__name__,
            "config": {
                key: each.__name__ if isinstance(each, type) else each for key, each in layer.get_config().items()
            },
            "inbound_nodes": [made_by(node.keras_inputs) for node in layer.inbound_nodes],
        }
        for layer in model.layers
    ]
    weights = [
        (_under(layer.name, each.name), array)
        for layer in model.layers
        for each, array in zip(layer.weights, layer.get_weights(), strict=True)
    ]
    return KerasModel({"layers": layers, "output_layers": made_by(model.outputs)}, renumbered(weights))
