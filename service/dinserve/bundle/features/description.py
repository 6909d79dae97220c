"""A model's whole description, and what follows from it."""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, model_validator

from dinserve.bundle.features.checks import check_features
from dinserve.bundle.features.histories import Attention, History
from dinserve.bundle.features.inputs import DenseFeature, Feature, Frozen, Hit, IdFeature, MultiIdFeature, Table
from dinserve.bundle.features.own_graph import OwnGraph
from dinserve.bundle.features.recall import FromEvents, Recall, item_id_of, tie_to_events, user_id_of
from dinserve.bundle.features.seen import Seen
from dinserve.bundle.padding import Padding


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
    lengths_of: dict[str, str] = Field(default_factory=dict)
    """Inputs that are the length of a list, by which list. Callers don't send them."""
    copies: dict[str, str] = Field(default_factory=dict)
    """Inputs that look another input's ids up in a second table, by which input. Callers don't send them."""
    hits: dict[str, Hit] = Field(default_factory=dict)
    """Inputs that the server looks up in a map."""
    catalogue: Catalogue | None = None
    separators: dict[str, str] = Field(default_factory=dict)
    """By list feature: what stood between its ids in a cell of the tables that the model was trained on."""
    seen: Seen = Seen()
    user: tuple[str, ...] = ()
    """Inputs that are expected to be the same for a whole request, so that work on them is done once."""
    outputs: tuple[Output, ...] = ()
    """The first gives `scores`. A model with one probability needn't name it."""
    graph: OwnGraph | None = None
    recall: Recall = Recall()

    @cached_property
    def user_id(self) -> str | None:
        """The input that is the user's id, if that is known."""
        return user_id_of(self)

    @cached_property
    def item_id(self) -> str | None:
        """The input that is a candidate's item, if that is known."""
        return item_id_of(self)

    @cached_property
    def from_events(self) -> FromEvents:
        """Raises a ValueError with the reason if the model can't be scored from a user's events."""
        return tie_to_events(self)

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
    def _check(self) -> Self:
        check_features(self)
        return self
