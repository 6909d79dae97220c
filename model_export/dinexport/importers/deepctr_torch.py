"""DeepCTR-Torch's DIN."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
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
from dinexport.importers.interface import FROM_CONFIG, SIDES, ActivationName, Imported, Trained, agreed, name_of
from dinexport.importers.recipe import Activation, Dense, HeadRecipe, Part, Recipe, UnitRecipe
from dinexport.importers.torch_modules import (
    batch_norm,
    check_unaltered,
    common_class,
    is_a,
    linear,
    torch_activation,
    unwrapped,
)
from dinexport.nn.model import Batch
from dinexport.readers.pickles import class_name, origin_of
from dinserve.bundle.features import Feature, Features, IdFeature, RowNumbers
from dinserve.errors import ExportError
from dinserve.request.parsing import Request

TITLE = "DeepCTR-Torch"
_DICE_EPS = 1e-8
_FIELDS = {
    "SparseFeat": ("name", "vocabulary_size", "embedding_dim", "use_hash", "dtype", "embedding_name", "group_name"),
    "VarLenSparseFeat": ("sparsefeat", "maxlen", "combiner", "length_name"),
    "DenseFeat": ("name", "dimension", "dtype"),
}


class Args(CommonArgs):
    dnn_hidden_units: list[PositiveInt] = Field([256, 128], min_length=1)
    att_hidden_size: list[PositiveInt] = Field([64, 16], min_length=1)
    init_std: Any = None
    device: Any = None
    gpus: Any = None


def _ids(column: SparseFeat) -> IdFeature:
    """The framework accepts `use_hash` and does nothing."""
    return IdFeature(name=column.name, table=column.table_name, coding=RowNumbers(through_float32=True))


def _hidden(prefix: str, sizes: list[int], given: ActivationName, use_bn: bool) -> list[Dense]:
    name = name_of(given)

    def activation(at: str) -> Activation:
        if name.lower() == "dice":
            return Activation(kind="Dice", alpha=f"{at}.alpha", batch_norm=batch_norm(f"{at}.bn", _DICE_EPS))
        return torch_activation(name, at)

    return [
        linear(
            f"{prefix}.linears.{index}",
            units,
            batch_norm(f"{prefix}.bn.{index}") if use_bn else None,
            activation(f"{prefix}.activation_layers.{index}"),
        )
        for index, units in enumerate(sizes)
    ]


def _recipe(args: Args) -> Recipe:
    roles = args.roles()
    if weighted := [each.name for each in roles.lists if each.weight_name]:
        raise ExportError(f"{weighted[0]} has a weight_name, which only DeepCTR for TensorFlow knows")
    # Attention takes the first length of all, even a pooled column's. No other history length is read.
    if not (measured := next((each for each in roles.lists if each.length_name), None)):
        raise ExportError("no VarLenSparseFeat has a length_name, which DeepCTR-Torch's DIN needs")
    own_lengths = list(dict.fromkeys(each.length_name for each in roles.keys if each.length_name))
    history = history_of(
        (_ids(each.sparsefeat) for each in by_group(roles.keys)),
        roles.keys[0].maxlen,
        length_name=next(iter(own_lengths), None),
        length_from=None if measured.length_name in own_lengths else measured.name,
    )
    before: list[Feature] = [_ids(each) for each in by_group(roles.sparse)]
    before += [
        pooled_feature(_ids(each.sparsefeat), each.maxlen, each.combiner, each.length_name) for each in roles.pooled
    ]
    after = [each.feature for each in roles.dense]
    tables = {each.table_name: each.table for each in roles.sparse + [column.sparsefeat for column in roles.lists]}
    query = [each.name for each in by_group(roles.query)]

    attention = _hidden("attention.local_att.dnn", args.att_hidden_size, args.att_activation, False)
    head = _hidden("dnn", args.dnn_hidden_units, args.dnn_activation, args.dnn_use_bn)
    order = [*(each.name for each in before), UNIT, *(each.name for each in after)]
    return Recipe(
        features=features_of(tables, [*before, *after], query, history, args.att_weight_normalization, own_lengths),
        tables={name: f"embedding_dict.{name}.weight" for name in tables},
        attention={UNIT: UnitRecipe(layers=(*attention, linear("attention.local_att.dense")))},
        head=HeadRecipe(
            inputs=tuple(Part(of=name) for name in order),
            layers=(*head, Dense(weight="dnn_linear.weight", bias="out.bias")),
        ),
    )


def _args_of(model: Any) -> Args:
    def column(given: Any) -> dict[str, Any]:
        kind = next((name for name in _FIELDS if is_a(given, f"deepctr_torch.inputs.{name}")), None)
        if kind is None:
            raise ExportError(f"a feature column is a custom {origin_of(given)}, which can't be reproduced")
        fields = dict(zip(_FIELDS[kind], given, strict=True))
        return {"type": kind} | {name: column(each) if name == "sparsefeat" else each for name, each in fields.items()}

    check_unaltered(model, "deepctr_torch", _DICE_EPS)
    pooling = unwrapped(model.attention)
    attention, head = unwrapped(pooling.local_att.dnn), unwrapped(model.dnn)
    if class_name(pooling) != "AttentionSequencePoolingLayer" or pooling.supports_masking:
        raise ExportError("the model's attention isn't the one that DeepCTR-Torch's DIN builds")
    return Args(
        dnn_feature_columns=[column(each) for each in model.dnn_feature_columns],
        history_feature_list=list(model.history_feature_list),
        dnn_use_bn=head.use_bn,
        dnn_hidden_units=[each.out_features for each in head.linears],
        dnn_activation=common_class(head.activation_layers, "the DNN"),
        att_hidden_size=[each.out_features for each in attention.linears],
        att_activation=common_class(attention.activation_layers, "attention"),
        att_weight_normalization=pooling.weight_normalization,
        task=model.out.task,
    )


def describes_itself(content: Any) -> bool:
    return is_a(content, "deepctr_torch.models.din.DIN")


def load(trained: Trained) -> Imported:
    own = _recipe(_args_of(trained.content)) if describes_itself(trained.content) else None
    recipe = agreed(own, trained.configured(Args, _recipe))
    return Imported(recipe, trained.tensors(recipe), SIDES if own else FROM_CONFIG)


def live_scores(model: Any, features: Features, batch: Batch, request: Request) -> Tensor:
    columns = dict(batch.values)
    for column in model.varlen_sparse_feature_columns:
        if column.length_name:
            columns.setdefault(column.length_name, batch.lengths[column.name])
    rows = torch.cat([columns[name].reshape(request.count, -1).float() for name in model.feature_index], dim=1)
    scores: Tensor = model(rows.to(model.out.bias.device))
    return scores
