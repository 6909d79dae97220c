"""DeepCTR-Torch's DIN."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dinexport.activations import Dice
from dinexport.layers import Mlp, MlpConfig
from dinexport.model import Batch, Din
from dinexport.tensors import Tensors
from dinserve.errors import ExportError
from dinserve.features import (
    Attention,
    DenseFeature,
    Features,
    Frozen,
    History,
    IdFeature,
    MultiIdFeature,
    RowNumbers,
    Table,
)

_UNIT = "attention to history"
_BATCH_NORM_EPS, _DICE_EPS = 1e-5, 1e-8
_NAMED_ACTIVATIONS = {"sigmoid": "Sigmoid", "relu": "ReLU", "prelu": "PReLU", "dice": "Dice", "linear": "Identity"}
# The framework calls an activation class with no arguments.
_TORCH_ACTIVATIONS = (
    "CELU", "ELU", "GELU", "Hardsigmoid", "Hardswish", "Hardtanh", "Identity", "LeakyReLU", "Mish", "PReLU", "ReLU",
    "ReLU6", "SELU", "Sigmoid", "SiLU", "Softplus", "Softsign", "Tanh",
)  # fmt: skip


class SparseFeat(Frozen):
    type: Literal["SparseFeat"] = "SparseFeat"
    name: str
    vocabulary_size: PositiveInt
    embedding_dim: PositiveInt | Literal["auto"] = 4
    embedding_name: str | None = None
    group_name: str = "default_group"
    use_hash: Any = None  # The framework accepts it and does nothing.
    dtype: Any = None

    @property
    def table(self) -> Table:
        width = 6 * int(self.vocabulary_size**0.25) if self.embedding_dim == "auto" else self.embedding_dim
        return Table(rows=self.vocabulary_size, width=width)

    @property
    def feature(self) -> IdFeature:
        return IdFeature(
            name=self.name, table=self.embedding_name or self.name, coding=RowNumbers(through_float32=True)
        )


class VarLenSparseFeat(Frozen):
    type: Literal["VarLenSparseFeat"]
    sparsefeat: SparseFeat
    maxlen: PositiveInt
    combiner: Literal["sum", "mean", "max"] = "mean"
    length_name: str | None = None

    @property
    def name(self) -> str:
        return self.sparsefeat.name

    @property
    def pooled(self) -> MultiIdFeature:
        return MultiIdFeature(
            **self.sparsefeat.feature.model_dump(exclude={"kind"}),
            max_length=self.maxlen,
            pooling=self.combiner,
            pools="sent" if self.length_name else "nonzero",
        )


class DenseFeat(Frozen):
    type: Literal["DenseFeat"]
    name: str
    dimension: PositiveInt = 1
    dtype: Any = None


Column = Annotated[SparseFeat | VarLenSparseFeat | DenseFeat, Field(discriminator="type")]


class Args(Frozen):
    """DIN's constructor arguments. A misspelt one is an error, since its default could give wrong scores."""

    dnn_feature_columns: list[Column]
    history_feature_list: list[str]
    dnn_use_bn: bool = False
    dnn_hidden_units: list[PositiveInt] = Field([256, 128], min_length=1)
    dnn_activation: str | dict[Literal["class"], str] = "relu"
    att_hidden_size: list[PositiveInt] = Field([64, 16], min_length=1)
    att_activation: str | dict[Literal["class"], str] = "Dice"
    att_weight_normalization: bool = False
    task: str = "binary"
    # These only shape training.
    l2_reg_dnn: Any = None
    l2_reg_embedding: Any = None
    dnn_dropout: Any = None
    init_std: Any = None
    seed: Any = None
    device: Any = None
    gpus: Any = None


def _by_group(columns: Iterable[SparseFeat]) -> list[SparseFeat]:
    groups = defaultdict(list)
    for column in columns:
        groups[column.group_name].append(column)
    return [column for group in groups.values() for column in group]


def _features(args: Args) -> tuple[Features, tuple[str, ...]]:
    """Also the order of the framework's DNN input, in which a column that is listed twice stands twice."""
    sparse = [each for each in args.dnn_feature_columns if isinstance(each, SparseFeat)]
    lists = [each for each in args.dnn_feature_columns if isinstance(each, VarLenSparseFeat)]
    dense = [each for each in args.dnn_feature_columns if isinstance(each, DenseFeat)]
    history_names = {f"hist_{name}" for name in args.history_feature_list}
    keys = [each for each in lists if each.name in history_names]
    pooled = [each for each in lists if each.name not in history_names]
    query = _by_group(each for each in sparse if each.name in args.history_feature_list)
    if not keys or not query:
        raise ExportError("history_feature_list must name a SparseFeat x that has a VarLenSparseFeat hist_x")
    if len({each.maxlen for each in keys}) > 1:
        raise ExportError(f"the history columns differ in maxlen: { ({each.name: each.maxlen for each in keys}) }")

    # Attention takes the first length of all, even a pooled column's. No other history length is read.
    length_name = next((each.length_name for each in lists if each.length_name), None)
    if length_name is None:
        raise ExportError("no VarLenSparseFeat has a length_name, which DeepCTR-Torch's DIN needs")
    history_lengths = {each.length_name for each in keys}
    own_length = length_name in history_lengths
    sharing: dict[str | None, list[str]] = {None: [keys[0].name]}  # The history's lengths are all one, None.
    for column in pooled:
        if column.length_name:
            key = None if column.length_name in history_lengths else column.length_name
            sharing.setdefault(key, []).append(column.name)

    before = [each.feature for each in _by_group(sparse)] + [each.pooled for each in pooled]
    after = [DenseFeature(name=each.name, width=each.dimension) for each in dense]
    features = Features(
        tables={each.feature.table: each.table for each in sparse + [column.sparsefeat for column in lists]},
        inputs=tuple(dict.fromkeys([*before, *after])),
        histories=(
            History(
                name="history",
                features=tuple(
                    each.feature.model_copy(update={"attribute": each.name.removeprefix("hist_")})
                    for each in _by_group(column.sparsefeat for column in keys)
                ),
                max_length=keys[0].maxlen,
                length_from=None if own_length else sharing[length_name][0],
            ),
        ),
        attention=(
            Attention(
                name=_UNIT,
                history="history",
                query=tuple(each.name for each in query),
                softmax=args.att_weight_normalization,
            ),
        ),
        same_length=tuple(tuple(names) for names in sharing.values() if len(set(names)) > 1),
        # A column that has a length input's name is that same input.
        lengths_of={
            each.length_name: each.name
            for each in reversed(lists)
            if each.length_name and any(column.name == each.length_name for column in args.dnn_feature_columns)
        },
    )
    return features, (*(each.name for each in before), _UNIT, *(each.name for each in after))


def _activation(given: str | dict[Literal["class"], str]) -> Callable[[int], nn.Module]:
    name = _NAMED_ACTIVATIONS.get(given.lower()) if isinstance(given, str) else given.get("class")
    if name == "Dice":
        return lambda units: Dice(units, _DICE_EPS, affine=True)
    if name not in _TORCH_ACTIVATIONS:
        raise ExportError(
            f"unknown activation {given!r}: expected one of {', '.join(_NAMED_ACTIVATIONS)}, "
            f'or {{"class": name}} with one of {", ".join(_TORCH_ACTIVATIONS)}'
        )
    return lambda units: getattr(nn, name)()


def _fill_hidden_layers(mlp: Mlp, tensors: Tensors, prefix: str, first_columns: list[int]) -> None:
    """`first_columns` says which of our inputs each input of the framework's first layer is."""
    for index, layer in enumerate(mlp.layers[:-1]):
        units, inputs = layer.linear.weight.shape
        columns = torch.tensor(first_columns) if index == 0 else torch.arange(inputs)
        weight = tensors.take(f"{prefix}.linears.{index}.weight", units, len(columns))
        layer.linear.weight.zero_().index_add_(1, columns, weight)
        layer.linear.bias.copy_(tensors.take(f"{prefix}.linears.{index}.bias", units))
        tensors.fill(layer.norm, f"{prefix}.bn.{index}")
        activation = f"{prefix}.activation_layers.{index}"
        if isinstance(layer.activation, Dice):
            layer.activation.alpha.copy_(tensors.take(f"{activation}.alpha", units, 1)[:, 0])
            tensors.fill(layer.activation.bn, f"{activation}.bn")
        else:
            tensors.fill(layer.activation, activation)


@torch.no_grad()
def build(args: Args, tensors: Tensors) -> Din:
    if args.task != "binary":
        raise ExportError(f"task is {args.task!r}, and only 'binary' gives a click probability")
    features, order = _features(args)
    model = Din(
        features,
        attention=MlpConfig(args.att_hidden_size, _activation(args.att_activation)),
        head=MlpConfig(
            args.dnn_hidden_units, _activation(args.dnn_activation), _BATCH_NORM_EPS if args.dnn_use_bn else None
        ),
        tables={
            name: tensors.take(f"embedding_dict.{name}.weight", table.rows, table.width)
            for name, table in features.tables.items()
        },
    )
    unit = model.units[_UNIT]
    _fill_hidden_layers(unit.mlp, tensors, "attention.local_att.dnn", list(range(4 * unit.key_width)))
    tensors.fill(unit.mlp.layers[-1].linear, "attention.local_att.dense")
    _fill_hidden_layers(model.head, tensors, "dnn", features.column_numbers(order))
    output = model.head.layers[-1].linear
    output.weight.copy_(tensors.take("dnn_linear.weight", *output.weight.shape))
    output.bias.copy_(tensors.take("out.bias", 1))
    tensors.check_all_taken()
    return model


def is_instance(model: Any) -> bool:
    return any(kind.__module__ == "deepctr_torch.models.din" for kind in type(model).__mro__)


def args_of(model: Any) -> Args:
    """The constructor arguments that a live model reveals."""

    def column(given: Any) -> dict[str, Any]:
        kind = next(each for each in type(given).__mro__ if each.__module__ == "deepctr_torch.inputs")
        fields = {name: column(value) if name == "sparsefeat" else value for name, value in given._asdict().items()}
        return {"type": kind.__name__, **fields}

    attention, head = model.attention.local_att.dnn, model.dnn
    return Args(
        dnn_feature_columns=[column(each) for each in model.dnn_feature_columns],
        history_feature_list=list(model.history_feature_list),
        dnn_use_bn=head.use_bn,
        dnn_hidden_units=[linear.out_features for linear in head.linears],
        dnn_activation={"class": type(head.activation_layers[0]).__name__},
        att_hidden_size=[linear.out_features for linear in attention.linears],
        att_activation={"class": type(attention.activation_layers[0]).__name__},
        att_weight_normalization=model.attention.weight_normalization,
        task=model.out.task,
    )


def live_scores(model: Any, batch: Batch) -> Tensor:
    """What the framework's own forward pass gives."""
    columns = dict(batch.values)
    for column in model.varlen_sparse_feature_columns:
        if column.length_name:
            columns.setdefault(column.length_name, batch.lengths[column.name])
    rows = torch.cat([columns[name].reshape(len(columns[name]), -1).float() for name in model.feature_index], dim=1)
    scores: Tensor = model(rows.to(model.out.bias.device))
    return scores
