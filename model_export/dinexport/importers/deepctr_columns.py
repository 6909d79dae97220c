"""The feature columns and constructor arguments that DeepCTR and DeepCTR-Torch share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from dinexport.importers.interface import ActivationName
from dinserve.bundle.features import (
    Attention,
    DenseFeature,
    Feature,
    Features,
    Frozen,
    History,
    IdFeature,
    MultiIdFeature,
    Table,
)
from dinserve.errors import ExportError

UNIT = "attention to history"


class SparseFeat(Frozen):
    type: Literal["SparseFeat"] = "SparseFeat"
    name: str
    vocabulary_size: PositiveInt
    embedding_dim: PositiveInt | Literal["auto"] = 4
    embedding_name: str | None = None
    group_name: str = "default_group"
    use_hash: bool = False
    vocabulary_path: str | None = None
    dtype: Any = "int32"
    embeddings_initializer: Any = None
    trainable: Any = None

    @property
    def table_name(self) -> str:
        return self.embedding_name or self.name

    @property
    def table(self) -> Table:
        width = 6 * int(self.vocabulary_size**0.25) if self.embedding_dim == "auto" else self.embedding_dim
        return Table(rows=self.vocabulary_size, width=width)


class VarLenSparseFeat(Frozen):
    type: Literal["VarLenSparseFeat"]
    sparsefeat: SparseFeat
    maxlen: PositiveInt
    combiner: Literal["sum", "mean", "max"] = "mean"
    length_name: str | None = None
    weight_name: str | None = None
    weight_norm: bool = True

    @property
    def name(self) -> str:
        return self.sparsefeat.name

    @property
    def group_name(self) -> str:
        return self.sparsefeat.group_name


class DenseFeat(Frozen):
    type: Literal["DenseFeat"]
    name: str
    dimension: PositiveInt = 1
    dtype: Any = None
    transform_fn: Any = None

    @property
    def feature(self) -> DenseFeature:
        if self.transform_fn is not None:
            raise ExportError(f"{self.name} has a transform_fn, which is code and can't be reproduced")
        return DenseFeature(name=self.name, width=self.dimension)


def by_group[Column: (SparseFeat, VarLenSparseFeat)](columns: Iterable[Column]) -> list[Column]:
    groups = defaultdict(list)
    for column in columns:
        groups[column.group_name].append(column)
    return [column for group in groups.values() for column in group]


class Roles(NamedTuple):
    """Each in column order."""

    sparse: list[SparseFeat]
    query: list[SparseFeat]
    lists: list[VarLenSparseFeat]
    keys: list[VarLenSparseFeat]
    pooled: list[VarLenSparseFeat]
    dense: list[DenseFeat]


class CommonArgs(Frozen):
    """DIN's constructor arguments. A misspelt one is an error, since its default could give wrong scores."""

    dnn_feature_columns: list[Annotated[SparseFeat | VarLenSparseFeat | DenseFeat, Field(discriminator="type")]]
    history_feature_list: list[str]
    dnn_use_bn: bool = False
    dnn_activation: ActivationName = "relu"
    att_activation: ActivationName = "Dice"
    att_weight_normalization: bool = False
    task: str = "binary"
    # These only shape training.
    l2_reg_dnn: Any = None
    l2_reg_embedding: Any = None
    dnn_dropout: Any = None
    seed: Any = None

    def roles(self) -> Roles:
        check_task(self.task)
        columns, history_names = self.dnn_feature_columns, {f"hist_{name}" for name in self.history_feature_list}
        sparse = [each for each in columns if isinstance(each, SparseFeat)]
        query = [each for each in sparse if each.name in self.history_feature_list]
        lists = [each for each in columns if isinstance(each, VarLenSparseFeat)]
        keys = [each for each in lists if each.name in history_names]
        if not keys or not query:
            raise ExportError("history_feature_list must name a SparseFeat x that has a VarLenSparseFeat hist_x")
        if len({each.maxlen for each in keys}) > 1:
            raise ExportError(f"the history columns differ in maxlen: { ({each.name: each.maxlen for each in keys}) }")
        pooled = [each for each in lists if each.name not in history_names]
        return Roles(sparse, query, lists, keys, pooled, [each for each in columns if isinstance(each, DenseFeat)])


def check_task(task: str) -> None:
    if task != "binary":
        raise ExportError(f"task is {task!r}, and only 'binary' gives a click probability")


def pooled_feature(
    feature: IdFeature, maxlen: int, combiner: Any, length_name: str | None, **more: Any
) -> MultiIdFeature:
    return MultiIdFeature(
        **feature.model_dump(exclude={"kind"}),
        max_length=maxlen,
        pooling=combiner,
        pools="sent" if length_name else "nonzero",
        length_name=length_name,
        **more,
    )


def history_of(keys: Iterable[IdFeature], maxlen: int, **rules: Any) -> History:
    features = tuple(each.model_copy(update={"attribute": each.name.removeprefix("hist_")}) for each in keys)
    return History(name="history", features=features, max_length=maxlen, **rules)


def features_of(
    tables: dict[str, Table],
    inputs: Sequence[Feature],
    query: Iterable[str],
    history: History,
    softmax: bool,
    history_lengths: Iterable[str] = (),
) -> Features:
    """`history_lengths` are the names of length inputs that callers fill with the history's length."""
    first_key = history.features[0].name
    sharing: dict[str, list[str]] = {name: [first_key] for name in history_lengths}
    for each in inputs:
        if isinstance(each, MultiIdFeature) and each.length_name:
            sharing.setdefault(each.length_name, []).append(each.name)
    return Features(
        tables=tables,
        inputs=tuple(dict.fromkeys(inputs)),
        histories=(history,),
        attention=(Attention(name=UNIT, history=history.name, query=tuple(query), softmax=softmax),),
        same_length=tuple(tuple(names) for names in sharing.values() if len(set(names)) > 1),
        # A column that has a length input's name is that same input.
        lengths_of={each.name: sharing[each.name][0] for each in inputs if each.name in sharing},
    )
