"""The TOML config of `dinserve train`."""

import tomllib
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, PositiveFloat, PositiveInt, ValidationError, model_validator

from dinexport.tables.columns import plain
from dinexport.tables.row_filter import Filter
from dinexport.training.architecture import Architecture
from dinexport.training.model_checks import check_model
from dinexport.training.models import MODELS
from dinexport.training.models.form import Needs
from dinexport.training.models.multi_task import Labels
from dinexport.training.schedule import Training
from dinserve.bundle.features import Frozen
from dinserve.bundle.reader import ModelName
from dinserve.errors import TrainingError, first_problem

CLICKED, NOT_CLICKED = "clicked", "not_clicked"
Moment = int | float | str | datetime | date


class File(Frozen):
    file: Path
    header: tuple[str, ...] | None = None
    """The columns' names, for a file that has none."""


class Log(File):
    user: str
    item: str
    time: str
    label: str
    positive_from: float | None = None
    time_format: str | None = None
    weight: str | None = None
    """The column that says how many rows each stands for."""
    sequence: str | None = None
    """The column of whole numbers that orders a user's rows of one time."""
    id: str | None = None
    """The column with the `id` that each row has as a live event."""
    joined: Path | None = None
    """Tables from `dinserve join`, with the rows that came after those of `file`."""
    drop: Filter = ()
    """Rows that are treated as if the log didn't have them."""
    train_on: Filter = ()
    """The rows that are trained on and judged. The others still go into histories and hits."""


class Label(Frozen):
    """An outcome besides the log's label. Where its cell is blank, it is unknown."""

    column: str | None = None
    positive_from: float | None = None
    loss_weight: Annotated[FiniteFloat, Field(gt=0)] = 1.0
    """What its loss is multiplied by. That of the log's label is multiplied by 1."""


class KeyedFile(File):
    key: str | None = None
    """By default, as in the log."""


class SideTable(KeyedFile):
    time: str | None = None
    """The column that says from when each row holds."""
    time_format: str | None = None

    @model_validator(mode="after")
    def _check_time(self) -> Self:
        if self.time_format and not self.time:
            raise ValueError("time_format needs a time, which is the column that dates the rows")
        return self


class EarlierEvents(File):
    """Actions that go into histories, and aren't trained on. Columns are by default named as in the log."""

    action: str = CLICKED
    user: str | None = None
    item: str | None = None
    time: str | None = None
    item_separator: str | None = Field(None, min_length=1)
    time_format: str | None = None


class Vectors(KeyedFile):
    trainable: bool = False


class Split(Frozen):
    validation_from: Moment | None = None
    test_from: Moment | None = None


class Column(Frozen):
    kind: Literal["id", "ids", "number", "buckets"] = "id"
    column: str | None = None
    first_of: str | None = Field(None, min_length=1)
    separator: str = Field("|", min_length=1)
    max_length: PositiveInt = 20
    pooling: Literal["sum", "mean", "max"] = "mean"
    hash: Annotated[int, Field(ge=2)] | None = None
    min_count: PositiveInt = 1
    width: PositiveInt | None = None
    buckets: Annotated[int, Field(ge=2)] = 10
    log: bool | None = None
    regularise: bool | None = None
    history_only: bool = False
    log_only: bool = False
    """The items' column of the same name is something else, and stays out of the catalogue."""


class HitColumn(Frozen):
    key: str
    action: str = CLICKED
    gives: Literal["id", "value"] = "id"


class Histories(Frozen):
    max_length: PositiveInt = 50
    cross_max_length: PositiveInt = 100
    attributes: tuple[str, ...] | None = None
    time_aware: bool = False


class Neighbours(Frozen):
    count: PositiveInt = 10
    visit_minutes: PositiveFloat = 30


def _kind_alone(given: Any) -> Any:
    return {"kind": given} if isinstance(given, str) else given


class Config(Frozen):
    model: str = "din"
    name: ModelName | None = None
    description: str | None = None
    log: Log
    labels: dict[str, Label] = Field(default_factory=dict)
    items: SideTable | None = None
    users: SideTable | None = None
    events: tuple[EarlierEvents, ...] = ()
    item_vectors: Vectors | None = None
    split: Split = Split()
    features: dict[str, Annotated[Column, BeforeValidator(_kind_alone)]] = Field(default_factory=dict)
    hits: dict[str, HitColumn] = Field(default_factory=dict)
    history: Histories = Histories()
    neighbours: Neighbours | None = None
    network: Architecture = Architecture()
    training: Training = Training()

    @property
    def columns(self) -> dict[str, Column]:
        """The features, of which the item's id is always one."""
        return {self.log.item: Column()} | self.features

    @property
    def files(self) -> list[Path]:
        tables = (self.log, self.items, self.users, self.item_vectors, *self.events)
        return [*(each.file for each in tables if each), *filter(None, [self.log.joined])]

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.log.label, *self.labels

    @property
    def loss_weights(self) -> tuple[float, ...]:
        """In the order of `label_names`."""
        return 1.0, *(each.loss_weight for each in self.labels.values())

    @property
    def needs(self) -> Needs:
        return MODELS[self.model].needs

    @property
    def tasks(self) -> Labels:
        return Labels(self.label_names, self.network.multi_task == "esmm", self.training.negative_rate)

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.log.label in self.labels:
            raise ValueError(f"labels.{self.log.label} has the name of log.label: [labels] is for the other labels")
        outcomes = {plain(each.column or name): f"the label {name}" for name, each in self.labels.items()}
        outcomes[plain(self.log.label)] = "the label"
        for name, each in self.columns.items():
            if (outcome := outcomes.get(plain(each.column or name))) and not each.history_only:
                raise ValueError(f"features.{name} is {outcome}, which isn't known when a row is scored")
        return self

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        columns = self.columns
        singles = {name for name, each in columns.items() if each.kind in ("id", "buckets")}
        of_candidate = {name for name, each in columns.items() if not each.history_only}
        ids = {name for name in of_candidate if columns[name].kind == "id"}
        if self.log.item not in ids or columns[self.log.item].column not in (None, self.log.item):
            raise ValueError(f"features.{self.log.item} is the log's item, so it must be that column as an id")
        for name, each in columns.items():
            if each.history_only and name not in singles:
                raise ValueError(f"features.{name}: history_only is for an id or buckets")
        named = [("history.attributes", name, singles & of_candidate) for name in self.history.attributes or ()]
        named += [(f"hits.{name}.key", hit.key, ids) for name, hit in self.hits.items()]
        for setting, name, allowed in named:
            if name not in allowed:
                raise ValueError(f"{setting} is {name!r}: expected one of {', '.join(sorted(allowed))}")
        actions = {CLICKED, NOT_CLICKED, *(each.action for each in self.events)}
        if odd := {hit.action for hit in self.hits.values()} - actions:
            raise ValueError(f"hits: no event has the action {min(odd)!r}: expected {', '.join(sorted(actions))}")
        check_model(self)
        return self


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    both = {key for key, each in changes.items() if isinstance(each, dict) and isinstance(base.get(key), dict)}
    return base | changes | {key: merged(base[key], changes[key]) for key in both}


def read_settings(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """With those of the config that it `extends`."""
    if path.resolve() in children:
        raise TrainingError(f"{path} extends itself")
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise TrainingError(f"{path} isn't valid TOML: {error}") from None
    if (parent := settings.pop("extends", None)) is None:
        return settings
    return merged(read_settings(path.parent / str(parent), (*children, path.resolve())), settings)


def read_config(path: Path) -> Config:
    try:
        return Config.model_validate(read_settings(path))
    except ValidationError as error:
        raise TrainingError(f"{path}: {first_problem(error)}") from None
