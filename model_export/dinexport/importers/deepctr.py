"""DeepCTR's DIN, for TensorFlow."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from dinexport.importers.deepctr_columns import (
    UNIT,
    CommonArgs,
    SparseFeat,
    by_group,
    features_of,
    history_of,
    pooled_feature,
)
from dinexport.importers.interface import FROM_CONFIG, SIDES, Imported, Trained, agreed, name_of
from dinexport.importers.keras_graph import Net, Wiring, coding, read_wiring
from dinexport.importers.recipe import Activation, Dense, HeadRecipe, Norm, Part, Recipe, UnitRecipe
from dinexport.importers.tensors import Tensors
from dinexport.nn.model import Batch
from dinexport.nn.padding import padded
from dinexport.readers.keras import KerasModel
from dinserve.bundle.features import Feature, Features, IdFeature, MultiIdFeature, Vocabulary, WeightsFeature
from dinserve.errors import ExportError
from dinserve.request.parsing import Request

TITLE = "DeepCTR"
_BATCH_NORM_EPS, _DICE_EPS = 1e-3, 1e-9
_ATTENTION = "attention_sequence_pooling_layer/local_activation_unit"
# Keras's functions and its layer classes, whose defaults aren't always torch's.
_SAME_AS_TORCH = ("elu", "gelu", "linear", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softplus",
                  "softsign", "tanh", "ELU", "ReLU", "Softmax")  # fmt: skip
_ACTIVATIONS = {name: Activation(kind=name) for name in _SAME_AS_TORCH} | {
    "swish": Activation(kind="SiLU"),
    "hard_sigmoid": Activation(kind="KerasHardSigmoid"),
    "exponential": Activation(kind="Exponential"),
    "leaky_relu": Activation(kind="PReLU", alpha=0.2),
    "LeakyReLU": Activation(kind="PReLU", alpha=0.3),
}


class Args(CommonArgs):
    dnn_hidden_units: list[PositiveInt] = [256, 128, 64]  # noqa: RUF012
    att_hidden_size: list[PositiveInt] = [80, 40]  # noqa: RUF012


def _wiring(args: Args) -> Wiring:
    roles = args.roles()
    # The last column that names a table makes its layer, and any list comes after every single id.
    makers = [(f"sparse_emb_{each.table_name}", each) for each in roles.sparse]
    makers += [(f"sparse_seq_emb_{each.name}", each.sparsefeat) for each in roles.lists]
    layers = {column.table_name: (layer, column.table) for layer, column in makers}

    def ids(column: SparseFeat, in_list: bool = False) -> IdFeature:
        layer, table = layers[column.table_name]
        hashing = {
            "num_buckets": column.vocabulary_size,
            "mask_zero": in_list or column.name in args.history_feature_list,
            "vocabulary_path": column.vocabulary_path,
        }
        how = coding(column.name, column.dtype, table, hashing if column.use_hash else None)
        return IdFeature(name=column.name, table=layer, coding=how)

    pooled = [
        pooled_feature(
            ids(each.sparsefeat, in_list=True), each.maxlen, each.combiner, each.length_name,
            weighted_by=each.weight_name, softmax_weights=bool(each.weight_name) and each.weight_norm,
        )
        for each in by_group(roles.pooled)
    ]  # fmt: skip
    return Wiring(
        dict(layers.values()),
        [*map(ids, by_group(roles.sparse)), *pooled, None, *(each.feature for each in roles.dense)],
        [ids(each) for each in by_group(roles.query)],
        [ids(each.sparsefeat, in_list=True) for each in by_group(roles.keys)],
        roles.keys[0].maxlen,
        args.att_weight_normalization,
        Net(args.att_hidden_size, name_of(args.att_activation)),
        Net(args.dnn_hidden_units, name_of(args.dnn_activation), args.dnn_use_bn),
    )


def _hidden(prefix: str, net: Net) -> list[Dense]:
    def norm(at: str, eps: float, **learnt: str) -> Norm:
        return Norm(mean=f"{at}/moving_mean", variance=f"{at}/moving_variance", eps=eps, **learnt)

    def activation(suffix: str) -> Activation:
        if net.activation in ("dice", "Dice"):
            at = f"{prefix}/dice{suffix}"
            return Activation(
                kind="Dice", alpha=f"{at}/dice_alpha", batch_norm=norm(f"{at}/batch_normalization", _DICE_EPS)
            )
        if net.activation == "PReLU":  # It has a slope for each element of its input, the batch axis aside.
            kind = "PositionalPReLU" if prefix.startswith(_ATTENTION) else "PReLU"
            return Activation(kind=kind, alpha=f"{prefix}/p_re_lu{suffix}/alpha")
        if net.activation not in _ACTIVATIONS:
            raise ExportError(f"unknown activation {net.activation!r}: expected dice, PReLU, {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[net.activation]

    layers = []
    for index, units in enumerate(net.hidden):
        suffix = f"_{index}" if index else ""
        at = f"{prefix}/batch_normalization{suffix}"
        layers.append(
            Dense(
                weight=f"{prefix}/kernel{index}",
                bias=f"{prefix}/bias{index}",
                units=units,
                batch_norm=norm(at, _BATCH_NORM_EPS, scale=f"{at}/gamma", shift=f"{at}/beta") if net.use_bn else None,
                activation=activation(suffix),
            )
        )
    return layers


def _vocabulary_paths(wiring: Wiring) -> dict[str, str]:
    """By the name that the bundle gives it: the file's own, where that tells them apart."""
    codings = [each.coding for each in (*wiring.head_inputs, *wiring.keys) if isinstance(each, IdFeature)]
    paths = dict.fromkeys(each.name for each in codings if each.kind == "vocabulary")
    names = Counter(Path(path).name for path in paths)
    return {Path(path).name if names[Path(path).name] == 1 else path: path for path in paths}


def _recipe(wiring: Wiring) -> Recipe:
    names = {path: name for name, path in _vocabulary_paths(wiring).items()}
    tables = dict(wiring.tables)

    def settled(feature: Any) -> Any:
        if not isinstance(feature, IdFeature) or feature.coding.kind != "vocabulary":
            return feature
        tables[feature.table] = tables[feature.table].model_copy(update={"unknown_row": 0})
        return feature.model_copy(update={"coding": Vocabulary(name=names[feature.coding.name])})

    inputs: list[Feature] = [settled(each) for each in (*wiring.head_inputs, *wiring.query) if each]
    lists = [each for each in inputs if isinstance(each, MultiIdFeature)]
    inputs += [WeightsFeature(name=each.weighted_by, max_length=each.max_length) for each in lists if each.weighted_by]
    history = history_of(map(settled, wiring.keys), wiring.maxlen, masked_by=tuple(each.name for each in wiring.keys))
    output = Dense(weight=f"{_ATTENTION}/kernel", bias=f"{_ATTENTION}/bias")
    return Recipe(
        features=features_of(
            dict(sorted(tables.items())), inputs, [each.name for each in wiring.query], history, wiring.softmax
        ),
        tables={name: f"{name}/embeddings" for name in tables},
        attention={UNIT: UnitRecipe(layers=(*_hidden(f"{_ATTENTION}/dnn", wiring.attention), output))},
        head=HeadRecipe(
            inputs=tuple(Part(of=each.name if each else UNIT) for each in wiring.head_inputs),
            layers=(*_hidden("dnn", wiring.head), Dense(weight="dense/kernel", bias="prediction_layer/global_bias")),
        ),
        weight_layout="in_out",
    )


def _read_vocabulary(path: Path) -> dict[int | str, int]:
    """As TensorFlow reads it: cut at every comma, with no quoting and no trimming."""
    rows: dict[int | str, int] = {}
    try:
        lines = path.read_bytes().decode("utf-8-sig").replace("\r", "").split("\n")
    except UnicodeDecodeError:
        raise ExportError(f"can't read {path}: save it as UTF-8") from None
    for number, line in enumerate(lines, 1):
        row, *cells = line.split(",")
        if line and not (cells and row.strip().isdecimal()):
            raise ExportError(f"{path} line {number}: expected row,token")
        if line and rows.setdefault(cells[0], int(row)) != int(row):
            raise ExportError(f"{path} line {number}: its token already has another row")
    return rows


def describes_itself(content: Any) -> bool:
    return isinstance(content, KerasModel) and content.graph is not None


def load(trained: Trained) -> Imported:
    if not isinstance(model := trained.content, KerasModel):
        raise ExportError("the config's framework is deepctr, and the checkpoint isn't a Keras .h5 or a SavedModel")
    args, graph = trained.args(Args), trained.config.keras_graph
    own = read_wiring(model.graph) if model.graph else None
    configured = _wiring(args) if args else read_wiring(graph) if graph else None
    recipe = agreed(own and _recipe(own), configured and _recipe(configured))

    vocabularies = {}
    for name, path in _vocabulary_paths(configured or own).items():  # type: ignore[arg-type]
        if name != Path(path).name and not any((folder / path).is_file() for folder in trained.folders):
            raise ExportError(f"can't find the vocabulary {path}, and another one has the same file name")
        # A SavedModel holds a copy, which is the one that it scores with.
        copy = model.assets / name if model.assets and name == Path(path).name else None
        vocabularies[name] = _read_vocabulary(
            copy if copy and copy.is_file() else trained.locate(Path(path), "the vocabulary")
        )
    masked = [*recipe.features.history_features]
    masked += [each for each in recipe.features.inputs if isinstance(each, MultiIdFeature) and each.pools == "nonzero"]
    for each in masked:
        if each.coding.kind == "vocabulary" and vocabularies[each.coding.name].get("0"):
            raise ExportError(
                f'{each.coding.name} has the token "0", so the model took the padding of {each.name} for an id'
            )
    return Imported(recipe, Tensors(model.weights), SIDES if own or graph else FROM_CONFIG, vocabularies=vocabularies)


def live_scores(model: Any, features: Features, batch: Batch, request: Request) -> Tensor:
    """Features that the model hashes get their ids as sent. Inputs that nothing reads get zeros."""
    known = {features.length_inputs[name]: lengths for name, lengths in batch.lengths.items()} | batch.values
    inputs = []
    for name, expected in zip(model.input_names, model.inputs, strict=True):
        shape, feature = (request.count, *expected.shape[1:]), features.by_name.get(name)
        values = known[name].numpy() if name in known else np.zeros(shape)
        if isinstance(feature, IdFeature) and feature.coding.kind != "rows":
            column = [request.columns[name]] if feature in features.history_features else request.columns[name]
            side = features.padding_of.get(name)
            ids = padded(column, shape[1], side) if side else [[each] for each in column]
            values = np.broadcast_to(np.array(ids, object), shape)
        inputs.append(values.astype(str if expected.dtype.name == "string" else expected.dtype.name).reshape(shape))
    return torch.from_numpy(np.array(model.predict_on_batch(inputs)))
