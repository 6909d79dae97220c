"""The feature description: what a model takes, as the exporter writes it and the server obeys it.

Row 0 of a table is its padding. Frameworks pad on the right, up to a list's `max_length`.
"""

from collections import Counter
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Table(Frozen):
    rows: PositiveInt
    width: PositiveInt
    unknown_row: NonNegativeInt | None = None
    """Stands in for unknown and null ids. Without one they are zeros."""


class RowNumbers(Frozen):
    """An id is its row's number."""

    kind: Literal["rows"] = "rows"
    through_float32: bool = False
    """The framework passed ids through float32, so above 2^24 it trained and scored a neighbouring row."""


class Vocabulary(Frozen):
    """An id's text is looked up in a vocabulary of the bundle."""

    kind: Literal["vocabulary"] = "vocabulary"
    name: str
    examples: tuple[int | str, ...] = ()
    """Known ids for sample requests. The server shows them to its callers."""


class Hashed(Frozen):
    """With h the FarmHash Fingerprint64 of an id's text, its row is h % rows."""

    kind: Literal["hash"] = "hash"
    reserve_padding: bool = False
    """Instead, "0" is row 0 and every other id is h % (rows - 1) + 1."""


class IdFeature(Frozen):
    kind: Literal["id"] = "id"
    name: str
    table: str
    coding: Annotated[RowNumbers | Vocabulary | Hashed, Field(discriminator="kind")] = RowNumbers()
    attribute: str | None = None
    """In a history: the input that says the same of a candidate, by which the catalogue can supply this one."""


class MultiIdFeature(IdFeature):
    """A list of ids, whose rows are pooled into one."""

    kind: Literal["multi_id"] = "multi_id"  # type: ignore[assignment]
    max_length: PositiveInt
    pooling: Literal["sum", "mean", "max"] = "mean"
    pools: Literal["sent", "nonzero", "padded"] = "sent"
    """The ids that were sent, those among them that aren't row 0, or the list padded to `max_length`."""


class DenseFeature(Frozen):
    kind: Literal["dense"] = "dense"
    name: str
    width: PositiveInt = 1
    fill: FiniteFloat = 0.0
    """Stands in for null."""


Feature = IdFeature | MultiIdFeature | DenseFeature


class History(Frozen):
    """Equally long lists of ids. An entry's key joins its features' rows, in this order."""

    name: str
    features: tuple[IdFeature, ...] = Field(min_length=1)
    max_length: PositiveInt
    attends: Literal["sent", "padded"] = "sent"
    length_from: str | None = None
    """A multi-valued feature whose length says how many positions are attended, padding included."""
    masked_by: tuple[str, ...] = ()
    """An entry isn't attended if any of these features has row 0 there."""


class Attention(Frozen):
    """A unit that pools a history into an interest vector, against the joined `query` features."""

    name: str
    history: str
    query: tuple[str, ...] = Field(min_length=1)
    softmax: bool = False
    """With it, a history with nothing attended gives the mean of its padded keys. Without it, zeros."""


class Catalogue(Frozen):
    """Inputs whose values the bundle stores for each item, so that callers needn't send them."""

    key: str
    attributes: tuple[str, ...] = Field(min_length=1)
    as_of_update: NonNegativeInt = 0
    """The live updates up to this number are already in it."""


class Features(Frozen):
    """The head's input is `inputs` in order, then each attention unit's interest."""

    tables: dict[str, Table]
    inputs: tuple[Annotated[Feature, Field(discriminator="kind")], ...] = Field(min_length=1)
    histories: tuple[History, ...] = ()
    attention: tuple[Attention, ...] = ()
    same_length: tuple[tuple[str, ...], ...] = ()
    """Groups of lists for which the framework has one length input, so that they must be equally long."""
    lengths_of: dict[str, str] = {}
    """Inputs that are the length of a list, by which list. Callers don't send them."""
    catalogue: Catalogue | None = None

    @cached_property
    def sent_inputs(self) -> tuple[Feature, ...]:
        return tuple(feature for feature in self.inputs if feature.name not in self.lengths_of)

    @cached_property
    def by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in (*self.inputs, *self.history_features)}

    @cached_property
    def from_catalogue(self) -> dict[str, dict[str, str]]:
        """For each feature that holds item ids, the features that the catalogue supplies by it, and from what."""
        if not (catalogue := self.catalogue):
            return {}
        supplied = {catalogue.key: {name: name for name in catalogue.attributes}}
        for history in self.histories:
            key = next((each.name for each in history.features if each.attribute == catalogue.key), None)
            targets = {
                each.name: str(each.attribute) for each in history.features if each.attribute in catalogue.attributes
            }
            if key and targets:
                supplied[key] = targets
        return supplied

    @cached_property
    def history_features(self) -> tuple[IdFeature, ...]:
        return tuple(feature for history in self.histories for feature in history.features)

    @cached_property
    def id_features(self) -> tuple[IdFeature, ...]:
        return tuple(each for each in self.inputs if isinstance(each, IdFeature)) + self.history_features

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Where each input and each unit's interest stands in the head's input."""
        widths = [(feature.name, self.width(feature)) for feature in self.inputs]
        widths += [(unit.name, self.key_width(self.history_of(unit))) for unit in self.attention]
        columns, start = {}, 0
        for name, width in widths:
            columns[name] = slice(start, start + width)
            start += width
        return columns

    @cached_property
    def input_width(self) -> int:
        return max(int(columns.stop) for columns in self.columns.values())

    def width(self, feature: Feature) -> int:
        return feature.width if isinstance(feature, DenseFeature) else self.tables[feature.table].width

    def key_width(self, history: History) -> int:
        return sum(map(self.width, history.features))

    def history_of(self, unit: Attention) -> History:
        return next(history for history in self.histories if history.name == unit.history)

    def column_numbers(self, names: tuple[str, ...]) -> list[int]:
        return [number for name in names for number in range(self.input_width)[self.columns[name]]]

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        def require(names: list[str], known: set[str], kind: str) -> None:
            for name in names:
                if name not in known:
                    raise ValueError(f"{name!r} is not {kind}")

        named = [each.name for each in (*self.inputs, *self.history_features, *self.attention)]
        for names in (named, [history.name for history in self.histories]):
            if repeated := [name for name, times in Counter(names).items() if times > 1]:
                raise ValueError(f"the name {repeated[0]!r} is used twice")
        multi_valued = {each.name for each in self.inputs if isinstance(each, MultiIdFeature)}
        lists = multi_valued | {each.name for each in self.history_features}
        require([feature.table for feature in self.id_features], set(self.tables), "a table")
        require([name for group in self.same_length for name in group], lists, "a list of ids")
        require(list(self.lengths_of.values()), lists, "a list of ids")
        for history in self.histories:
            require(list(history.masked_by), {each.name for each in history.features}, f"in {history.name}")
            require([history.length_from] if history.length_from else [], multi_valued, "multi-valued")
        for unit in self.attention:
            require([unit.history], {history.name for history in self.histories}, "a history")
            require(list(unit.query), {feature.name for feature in self.inputs}, "an input")
        if self.catalogue:
            require([self.catalogue.key], {each.name for each in self.inputs if each.kind == "id"}, "a single id")
            others = {each.name for each in self.inputs} - {self.catalogue.key}
            require(list(self.catalogue.attributes), others, "an input besides the catalogue's key")
        for name, table in self.tables.items():
            if table.unknown_row is not None and table.unknown_row >= table.rows:
                raise ValueError(f"table {name!r} has no row {table.unknown_row}")
        return self
