"""The feature description: what a model takes, as the exporter writes it and the server obeys it.

Row 0 of a table is its padding. Frameworks pad a list, or cut it, to its `max_length`.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from itertools import chain
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from dinserve.bundle.padding import Keeps, PaddedList, Padding, Reads


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Table(Frozen):
    rows: PositiveInt
    width: PositiveInt
    unknown_row: NonNegativeInt | None = None
    """Stands in for unknown and null ids. Without one they are zeros."""
    max_pooled: tuple[tuple[NonNegativeInt, PositiveInt], ...] = ()
    """Spans of columns into which the export max-pooled a list. One that is all zeros had an empty list."""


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
    null_id: str | None = None
    """The id that null is looked up as, where training gave gaps a row of their own."""


class Hashed(Frozen):
    """With h the FarmHash Fingerprint64 of an id's text, its row is h % rows."""

    kind: Literal["hash"] = "hash"
    reserve_padding: bool = False
    """Instead, "0" is row 0 and every other id is h % (rows - 1) + 1."""
    rows: PositiveInt | None = None
    """By default, the table's."""


class Buckets(Frozen):
    """A number is sent in place of an id. Its row is 1 plus how many of the boundaries it has reached."""

    kind: Literal["buckets"] = "buckets"
    boundaries: tuple[FiniteFloat, ...]


class IdFeature(Frozen):
    kind: Literal["id"] = "id"
    name: str
    table: str
    coding: Annotated[RowNumbers | Vocabulary | Hashed | Buckets, Field(discriminator="kind")] = RowNumbers()
    attribute: str | None = None
    """In a history: the input that says the same of a candidate, by which the catalogue can supply this one."""
    numbered: bool = False
    """The model's own graph reads the row numbers too, as a mask does."""


class MultiIdFeature(IdFeature, PaddedList):
    """A list of ids, whose rows are pooled into one."""

    kind: Literal["multi_id"] = "multi_id"  # type: ignore[assignment]
    max_length: PositiveInt
    padding: Padding = "right"
    keeps: Keeps | None = None
    """Which ids of a longer list the framework keeps. If that isn't known, such a list is refused."""
    pooling: Literal["sum", "mean", "max", "mean_of_nonzero", "none"] = "mean"
    """`mean_of_nonzero` divides the sum by the number of rows whose components don't add up to 0. With `none`, the
    model's own graph is given the padded list."""
    pools: Literal["sent", "nonzero", "padded"] = "sent"
    """The first positions of the padded list, as many as ids were sent; the ids that aren't row 0; or all positions."""
    length_name: str | None = None
    """What the framework calls the input that gives the length of a padded list."""
    weighted_by: str | None = None
    """The input whose numbers multiply the rows before they are pooled."""
    softmax_weights: bool = False
    """The weights of the pooled ids first go through a softmax."""

    @property
    def reads(self) -> Reads:
        return self.pools


class WeightsFeature(Frozen):
    """A number for each id of a list. It takes no room in the head's input."""

    kind: Literal["weights"] = "weights"
    name: str
    max_length: PositiveInt


class MapFeature(Frozen):
    """An object from ids to counts, which hits are looked up in. It takes no room in the head's input."""

    kind: Literal["map"] = "map"
    name: str


class Hit(Frozen):
    """The count that a map has for a candidate's id. A miss is 0, and a count of 0 is a miss."""

    map: str
    key: str
    buckets: Buckets | None = None
    """With these, it is that number's row, and a miss is row 0."""


class Scaling(Frozen):
    """From a raw number to the model's: its logarithm if there is one, then (x - subtract) / divide, then `clip`."""

    log: Literal["log1p", "signed_log1p"] | None = None
    subtract: tuple[FiniteFloat, ...] = (0.0,)
    divide: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = (1.0,)
    """Like `subtract`, one number for all of the feature's columns, or one for each."""
    clip: tuple[FiniteFloat, FiniteFloat] | None = None


class DenseFeature(Frozen):
    kind: Literal["dense"] = "dense"
    name: str
    width: PositiveInt = 1
    fill: FiniteFloat = 0.0
    """The raw number that stands in for null."""
    scaling: Scaling | None = None
    whole: bool = False
    """The model takes integers, so a fraction is refused, and so is what float32 can't hold exactly."""

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.scaling and not {len(self.scaling.subtract), len(self.scaling.divide)} <= {1, self.width}:
            raise ValueError(f"{self.name} is {self.width} wide, and its scaling isn't")
        return self


Feature = IdFeature | MultiIdFeature | WeightsFeature | MapFeature | DenseFeature


class Times(Frozen):
    """A list of each entry's time. Its age in seconds, scaled, informs attention and isn't part of its key."""

    name: str
    scaling: Scaling
    ties: Literal["as_sent", "by_value"] = "as_sent"
    """The order of entries with one time. By value, the history's features decide in turn: null is first, then ids by
    their text and numbers by their size."""


class History(Frozen, PaddedList):
    """Equally long lists of ids. An entry's key joins its features' rows, in this order."""

    name: str
    features: tuple[IdFeature, ...] = Field(min_length=1)
    max_length: PositiveInt
    padding: Padding = "right"
    keeps: Keeps | None = "last"
    """Which entries of a longer history the framework keeps. If that isn't known, the last, with a note."""
    length_name: str | None = None
    """As for a multi-valued feature."""
    attends: Literal["sent", "padded"] = "sent"
    """The first positions of the padded lists, as many as entries were sent, or all. `masked_by` replaces this."""
    length_from: str | None = None
    """A multi-valued feature whose length says how many positions are attended, padding included."""
    masked_by: tuple[str, ...] = ()
    """An entry isn't attended if any of these features has row 0 there."""
    times: Times | None = None
    numbers: tuple[DenseFeature, ...] = ()
    """Lists with a number for each entry, for the model's own graph. They are padded with 0."""
    encoder_outputs: NonNegativeInt = 0
    """If not 0, the attended keys pass through an encoder, which gives so many sequences of the same shape."""

    @property
    def lists(self) -> tuple[IdFeature | DenseFeature, ...]:
        """All but the times."""
        return *self.features, *self.numbers

    @property
    def list_names(self) -> list[str]:
        return [each.name for each in (*self.lists, self.times) if each]

    @property
    def streams(self) -> int:
        return self.encoder_outputs or 1

    @property
    def reads(self) -> Reads:
        return "nonzero" if self.masked_by else "borrowed" if self.length_from else self.attends

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        if self.encoder_outputs and self.padding == "left":
            raise ValueError(f"{self.name} has an encoder, which takes only lists that are padded on the right")
        return self


class Attention(Frozen):
    """A unit that pools a history into an interest vector, against the joined `query` features."""

    name: str
    history: str
    stream: NonNegativeInt = 0
    """Which of the outputs of the history's encoder."""
    query: tuple[str, ...] = Field(min_length=1)
    softmax: bool = False
    """With it, a history with nothing attended gives the mean of its padded keys. Without it, zeros."""


class FusedUnit(Frozen):
    """An attention unit that was found in a model's own graph, and taken out of it."""

    name: str
    history: str | None
    """The one whose padded positions it weighs, if there is just one."""
    length: PositiveInt
    entry_width: PositiveInt
    query: tuple[NonNegativeInt, ...]
    interest: tuple[NonNegativeInt, PositiveInt]
    """Like `query`, columns of a candidate's row."""
    softmax: bool


class OwnGraph(Frozen):
    """The network is the model's own graph, which does its own pooling and masking. See network.py for its parts."""

    units: tuple[FusedUnit, ...] = ()
    queries: tuple[NonNegativeInt, PositiveInt] | None = None
    """The columns of a candidate's row that are computed before attention runs."""
    working_bytes: PositiveInt = 1
    """About how much memory the head needs at once for each candidate."""
    summary: dict[str, str] = {}
    """For people: what runs once for a request, what is fused and what is left."""


class Output(Frozen):
    name: str
    is_probability: bool = True
    """If not, as for a predicted watch time, the head gives the value itself, which has no sigmoid or calibration."""


class Catalogue(Frozen):
    """Inputs whose values the bundle stores for each item, so that callers needn't send them."""

    key: str
    attributes: tuple[str, ...] = Field(min_length=1)
    as_of_update: NonNegativeInt = 0
    """The live updates up to this number are already in it."""


class SeenMap(Frozen):
    keys: tuple[str, ...] = ()
    """Every key, unless there were too many."""
    characters: str = Field(min_length=1)
    """All that its keys were spelt with."""
    highest_count: PositiveInt


class Seen(Frozen):
    """What is known of the data that the model was trained on. It decides what a reply notes, and never a score."""

    ranges: dict[str, tuple[tuple[FiniteFloat, FiniteFloat], ...]] = {}
    """By feature that takes numbers: the lowest and the highest raw value, of all its columns or of each."""
    lacked: tuple[str, ...] = ()
    """The features that had nulls or empty lists, whose stand-ins the model has learnt."""
    maps: dict[str, SeenMap] = {}
    filler_runs: dict[str, PositiveInt] = {}
    """By history: the most entries in a row whose real id looks like padding, as 0 does."""
    period: tuple[FiniteFloat, FiniteFloat] | None = None
    """The times of the first event and of the last, in seconds."""


def _require(names: Iterable[str], known: Container[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{name!r} is not {kind}")


def in_a_row(spans: Mapping[str, int]) -> dict[str, slice]:
    end = 0
    return {name: slice(end, end := end + span) for name, span in spans.items()}


class Features(Frozen):
    """Our torch model's head takes `inputs` in order, then each unit's interest. For a job's rows, see layout.py."""

    tables: dict[str, Table]
    inputs: tuple[Annotated[Feature, Field(discriminator="kind")], ...] = Field(min_length=1)
    histories: tuple[History, ...] = ()
    attention: tuple[Attention, ...] = ()
    same_length: tuple[tuple[str, ...], ...] = ()
    """Groups of lists for which the framework has one length input, so that they must be equally long."""
    lengths_of: dict[str, str] = {}
    """Inputs that are the length of a list, by which list. Callers don't send them."""
    copies: dict[str, str] = {}
    """Inputs that look another input's ids up in a second table, by which input. Callers don't send them."""
    hits: dict[str, Hit] = {}
    """Inputs that the server looks up in a map."""
    catalogue: Catalogue | None = None
    separators: dict[str, str] = {}
    """By list feature: what stood between its ids in a cell of the tables that the model was trained on."""
    seen: Seen = Seen()
    user: tuple[str, ...] = ()
    """Inputs that are expected to be the same for a whole request, so that work on them is done once."""
    outputs: tuple[Output, ...] = ()
    """The first gives `scores`. A model with one probability needn't name it."""
    graph: OwnGraph | None = None

    @cached_property
    def sent_inputs(self) -> tuple[Feature, ...]:
        return tuple(each for each in self.inputs if each.name not in (*self.lengths_of, *self.copies, *self.hits))

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.outputs)

    @cached_property
    def by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in (*self.inputs, *self.history_lists)}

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
    def equally_long(self) -> tuple[tuple[str, ...], ...]:
        """`same_length` with each list and its weights, merged so that no name is in two groups."""
        weighted = [(each.name, each.weighted_by) for each in self.inputs if isinstance(each, MultiIdFeature)]
        groups: list[tuple[str, ...]] = []
        for group in [*self.same_length, *((name, weights) for name, weights in weighted if weights)]:
            touched = [each for each in groups if not set(each).isdisjoint(group)]
            groups = [each for each in groups if each not in touched]
            groups.append(tuple(dict.fromkeys(chain(*touched, group))))
        return tuple(groups)

    @cached_property
    def padding_of(self) -> dict[str, Padding]:
        """For each list, whether of ids, weights or times."""
        lists = [each for each in self.inputs if isinstance(each, MultiIdFeature)]
        sides = {name: each.padding for each in lists for name in (each.name, each.weighted_by) if name}
        return sides | {name: history.padding for history in self.histories for name in history.list_names}

    @cached_property
    def null_ids(self) -> dict[str, str]:
        """By feature with one id for each candidate or entry."""
        codings = {each.name: each.coding for each in self.id_features if each.kind == "id"}
        return {name: each.null_id for name, each in codings.items() if each.kind == "vocabulary" and each.null_id}

    @cached_property
    def cut_lists(self) -> tuple[MultiIdFeature, ...]:
        """Those that may be sent longer than their `max_length`."""
        return tuple(each for each in self.inputs if isinstance(each, MultiIdFeature) and each.keeps)

    @cached_property
    def length_inputs(self) -> dict[str, str]:
        """For each list of ids, the name of the input that gives its length where lists are padded."""
        lists = [each for each in self.inputs if isinstance(each, MultiIdFeature)]
        counted = {of_list: name for name, of_list in self.lengths_of.items() if self.graph}
        names = {each.name: each.length_name or counted.get(each.name, f"{each.name}_length") for each in lists}
        for history in self.histories:
            members = [each.name for each in history.features]
            name = history.length_name or next(filter(None, map(counted.get, members)), f"{members[0]}_length")
            names |= dict.fromkeys(members, name)
        return names

    @cached_property
    def history_features(self) -> tuple[IdFeature, ...]:
        return tuple(feature for history in self.histories for feature in history.features)

    @cached_property
    def id_features(self) -> tuple[IdFeature, ...]:
        return tuple(each for each in self.inputs if isinstance(each, IdFeature)) + self.history_features

    @cached_property
    def history_lists(self) -> tuple[IdFeature | DenseFeature, ...]:
        return tuple(feature for history in self.histories for feature in history.lists)

    @cached_property
    def spans(self) -> dict[str, int]:
        """How many columns each input takes, and then each unit's interest."""
        interests = {unit.name: self.key_width(self.history_of(unit)) for unit in self.attention}
        return {feature.name: self.span(feature) for feature in self.inputs} | interests

    @cached_property
    def columns(self) -> dict[str, slice]:
        """In the input of our torch model's head, which has the user's features among the rest."""
        return in_a_row(self.spans)

    @cached_property
    def input_width(self) -> int:
        return sum(self.spans.values())

    def span(self, feature: Feature) -> int:
        """How many columns one value takes. See layout.py."""
        length = feature.max_length if isinstance(feature, MultiIdFeature) and feature.pooling == "none" else 1
        return length * (self.width(feature) + (isinstance(feature, IdFeature) and feature.numbered))

    def width(self, feature: Feature) -> int:
        if isinstance(feature, IdFeature):
            return self.tables[feature.table].width
        return feature.width if feature.kind == "dense" else 0

    def key_width(self, history: History) -> int:
        return sum(map(self.width, history.features))

    def entry_width(self, history: History) -> int:
        return self.key_width(history) + bool(history.times)

    def first_stream(self, history: History) -> int:
        """Its place among the sequences that attention reads."""
        return sum(each.streams for each in self.histories[: self.histories.index(history)])

    def attention_widths(self, unit: Attention) -> tuple[int, int]:
        """Of its query and of its keys."""
        return sum(self.spans[name] for name in unit.query), self.key_width(self.history_of(unit))

    def history_of(self, unit: Attention) -> History:
        return next(history for history in self.histories if history.name == unit.history)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        named = [each.name for each in (*self.inputs, *self.history_lists, *self.attention)]
        named += [history.times.name for history in self.histories if history.times]
        for names in (named, [history.name for history in self.histories], [each.name for each in self.outputs]):
            if repeated := [name for name, times in Counter(names).items() if times > 1]:
                raise ValueError(f"the name {repeated[0]!r} is used twice")
        multi_valued = {each.name for each in self.inputs if isinstance(each, MultiIdFeature)}
        lists = multi_valued | {each.name for each in self.history_features}
        _require([feature.table for feature in self.id_features], set(self.tables), "a table")
        _require([name for group in self.same_length for name in group], lists, "a list of ids")
        _require(list(self.lengths_of.values()), lists, "a list of ids")
        layouts: dict[str, tuple[Padding, Keeps | None]] = {}
        for each in self.inputs:
            if isinstance(each, MultiIdFeature) and each.weighted_by:
                _require(
                    [each.weighted_by], {one.name for one in self.inputs if one.kind == "weights"}, "of kind weights"
                )
                if each.pools == "padded":
                    raise ValueError(f"{each.name} can't have weights and pool its padding")
                if layouts.setdefault(each.weighted_by, layout := (each.padding, each.keeps)) != layout:
                    raise ValueError(f"the lists that {each.weighted_by} weighs must be padded and cut alike")
        for feature in self.id_features:
            if feature.coding.kind == "hash" and (feature.coding.rows or 0) > self.tables[feature.table].rows:
                raise ValueError(f"{feature.name} is hashed into more rows than table {feature.table!r} has")
        single_ids = {each.name for each in self.sent_inputs if each.kind == "id"}
        _require([*self.copies.values(), *(hit.key for hit in self.hits.values())], single_ids, "a single id")
        _require(
            [hit.map for hit in self.hits.values()], {each.name for each in self.inputs if each.kind == "map"}, "a map"
        )
        for history in self.histories:
            _require(list(history.masked_by), {each.name for each in history.features}, f"in {history.name}")
            _require([history.length_from] if history.length_from else [], multi_valued, "multi-valued")
        for unit in self.attention:
            _require([unit.history], {history.name for history in self.histories}, "a history")
            if unit.stream >= self.history_of(unit).streams:
                raise ValueError(f"{unit.history} has no stream {unit.stream}")
            _require(list(unit.query), {feature.name for feature in self.inputs}, "an input")
        if self.catalogue:
            _require([self.catalogue.key], {each.name for each in self.inputs if each.kind == "id"}, "a single id")
            others = {each.name for each in self.inputs} - {self.catalogue.key}
            _require(list(self.catalogue.attributes), others, "an input besides the catalogue's key")
        for name, ranges in self.seen.ranges.items():
            numeric = self.by_name.get(name)
            if not isinstance(numeric, DenseFeature) and not isinstance(getattr(numeric, "coding", None), Buckets):
                raise ValueError(f"{name!r} is not a feature that takes numbers")
            if len(ranges) not in (1, getattr(numeric, "width", 1)):
                raise ValueError(f"{name} has {len(ranges)} ranges: expected one, or one for each column")
        for name, table in self.tables.items():
            if table.unknown_row is not None and table.unknown_row >= table.rows:
                raise ValueError(f"table {name!r} has no row {table.unknown_row}")
        return self

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        _require(self.user, {each.name for each in self.inputs}, "an input")
        for unit in self.attention:
            _require(unit.query, self.spans.keys() - set(self.user), "a candidate's input, as a query must be")
        return self

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        lists = [each for each in self.inputs if isinstance(each, MultiIdFeature)]
        if not self.graph:
            names = [each.name for each in self.id_features if each.numbered]
            names += [each.name for history in self.histories for each in history.numbers]
            if names := names + [each.name for each in lists if each.pooling == "none"]:
                raise ValueError(f"only a model's own graph can read {names[0]} as it is described")
            return self
        if self.attention or any(each.times or each.encoder_outputs for each in self.histories):
            raise ValueError("a model's own graph has its attention, ages and encoders inside it")
        for each in lists:
            if each.weighted_by if each.pooling == "none" else each.numbered:
                raise ValueError(f"{each.name} can have weights only if it is pooled, and row numbers only if not")
        lengths = {each.name: each.max_length for each in self.histories}
        for fused in self.graph.units:
            if fused.history and lengths.get(fused.history, 0) < fused.length:
                raise ValueError(f"{fused.history!r} is not a history of {fused.length} entries")
        return self
