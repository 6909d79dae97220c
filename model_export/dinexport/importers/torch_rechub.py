"""torch-rechub's DIN."""

from typing import Any, Literal

from pydantic import Field, PositiveInt
from torch import Tensor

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
from dinexport.readers.pickles import class_name
from dinserve.bundle.features import Attention, Features, Frozen, History, IdFeature, MultiIdFeature, Table
from dinserve.errors import ExportError
from dinserve.request.parsing import Request

TITLE = "torch-rechub"
_DICE_EPS = 1e-3
_MODULES_PER_LAYER = 4  # Linear, batch norm, activation, dropout


class Column(Frozen):
    type: Literal["SparseFeature", "SequenceFeature"]
    name: str
    vocab_size: PositiveInt
    embed_dim: PositiveInt | None = None
    pooling: Literal["sum", "mean", "concat"] = "mean"
    shared_with: str | None = None
    padding_idx: int | None = None
    initializer: Any = None


class MlpParams(Frozen):
    dims: list[PositiveInt] | None = None
    dropout: Any = None
    output_layer: Literal[True] = True


class AttentionParams(Frozen):
    dims: list[PositiveInt] | None = None
    activation: ActivationName = "dice"
    use_softmax: bool = False


class Args(Frozen):
    features: list[Column]
    history_features: list[Column] = Field(min_length=1)
    target_features: list[Column]
    mlp_params: MlpParams
    attention_mlp_params: AttentionParams


def _layers(prefix: str, dims: list[int], name: str) -> tuple[Dense, ...]:
    layers = []
    for index, units in enumerate(dims):
        first, norm, last = (f"{prefix}.{_MODULES_PER_LAYER * index + step}" for step in range(3))
        dice = Activation(kind="RowDice", alpha=f"{last}.alpha", eps=_DICE_EPS)
        layers.append(
            linear(first, units, batch_norm(norm), dice if name.lower() == "dice" else torch_activation(name, last))
        )
    return (*layers, linear(f"{prefix}.{_MODULES_PER_LAYER * len(dims)}"))


def padded_length(name: str, maxlen: int | dict[str, int]) -> int:
    if length := maxlen if isinstance(maxlen, int) else maxlen.get(name):
        return length
    raise ExportError(f"scores depend on the padded length of {name}, which the model lacks: give it in maxlen")


def _recipe(args: Args, maxlen: int | dict[str, int]) -> Recipe:
    def max_length(column: Column) -> int:
        if column.padding_idx not in (None, 0, -1):
            raise ExportError(f"{column.name} has padding_idx={column.padding_idx}, and lists here are padded with 0")
        return padded_length(column.name, maxlen)

    def ids(column: Column) -> dict[str, Any]:
        return {"name": column.name, "table": column.shared_with or column.name}

    def head_input(column: Column) -> IdFeature:
        if column.type == "SparseFeature":
            return IdFeature(**ids(column))
        if column.pooling == "concat":
            raise ExportError(f"{column.name} has pooling 'concat', which is for history_features")
        pools: Any = "nonzero" if column.padding_idx == 0 else "padded"
        return MultiIdFeature(**ids(column), max_length=max_length(column), pooling=column.pooling, pools=pools)

    if len(args.target_features) < len(args.history_features):
        raise ExportError("each of history_features needs one of target_features")
    tables: dict[str, Table] = {}
    for each in args.features + args.history_features + args.target_features:
        if each.shared_with is None:
            tables.setdefault(
                each.name, Table(rows=each.vocab_size, width=each.embed_dim or int(6 * each.vocab_size**0.25))
            )

    params, histories, units = args.attention_mlp_params, {}, list[Attention]()
    for each, target in zip(args.history_features, args.target_features, strict=False):
        if (each.type, each.pooling) != ("SequenceFeature", "concat"):
            raise ExportError(
                f"{each.name} is in history_features, so it must be a SequenceFeature with pooling 'concat'"
            )
        feature = IdFeature(**ids(each))
        histories[each.name] = History(
            name=each.name, features=(feature,), max_length=max_length(each), attends="padded"
        )
        name = f"attention {len(units)} to {each.name}"
        units.append(Attention(name=name, history=each.name, query=(target.name,), softmax=params.use_softmax))

    inputs = [head_input(each) for each in args.target_features + args.features]
    activation = name_of(params.activation)
    dims = [36] if params.dims is None else params.dims
    return Recipe(
        features=Features(
            tables=tables,
            inputs=tuple(dict.fromkeys(inputs)),
            histories=tuple(histories.values()),
            attention=tuple(units),
        ),
        tables={name: f"embedding.embed_dict.{name}.weight" for name in tables},
        attention={
            unit.name: UnitRecipe(layers=_layers(f"attention_layers.{index}.attention.mlp", dims, activation))
            for index, unit in enumerate(units)
        },
        head=HeadRecipe(
            inputs=tuple(Part(of=name) for name in [each.name for each in units] + [each.name for each in inputs]),
            layers=_layers("mlp.mlp", args.mlp_params.dims or [], "dice"),
        ),
    )


def _args_of(model: Any) -> Args:
    def columns(given: Any) -> list[Column]:
        names = Column.model_fields.keys() - {"type", "initializer"}
        return [
            Column.model_validate(
                {"type": class_name(each)} | {name: getattr(each, name) for name in names if hasattr(each, name)}
            )
            for each in given
        ]

    def hidden(mlp: Any) -> tuple[list[int], str]:
        modules = list(unwrapped(mlp).mlp)[:-1]
        linears, activations = modules[::_MODULES_PER_LAYER], modules[2::_MODULES_PER_LAYER]
        return [each.out_features for each in linears], common_class(activations, "an MLP")

    check_unaltered(model, "torch_rechub", _DICE_EPS)
    (dims, activation, softmax), *others = [
        (*hidden(each.attention), each.use_softmax) for each in model.attention_layers
    ]
    if any(each != (dims, activation, softmax) for each in others):
        raise ExportError("the model's attention units differ, as torch-rechub's never do")
    return Args(
        features=columns(model.features),
        history_features=columns(model.history_features),
        target_features=columns(model.target_features),
        mlp_params=MlpParams(dims=hidden(model.mlp)[0]),
        attention_mlp_params=AttentionParams(dims=dims, activation=activation, use_softmax=softmax),
    )


def describes_itself(content: Any) -> bool:
    return is_a(content, "torch_rechub.models.ranking.din.DIN")


def load(trained: Trained) -> Imported:
    def recipe_of(args: Args) -> Recipe:
        return _recipe(args, trained.config.maxlen)

    own = recipe_of(_args_of(trained.content)) if describes_itself(trained.content) else None
    recipe = agreed(own, trained.configured(Args, recipe_of))
    return Imported(recipe, trained.tensors(recipe), {*SIDES, "maxlen"} if own else FROM_CONFIG)


def live_scores(model: Any, features: Features, batch: Batch, request: Request) -> Tensor:
    device = next(model.parameters()).device
    scores: Tensor = model({name: values.to(device) for name, values in batch.values.items()})
    return scores
