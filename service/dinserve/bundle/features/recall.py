"""Where a model's histories and maps of hits come from, for a request that names a user and sends no history."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import Field

from dinserve.bundle.features.histories import History
from dinserve.bundle.features.inputs import DenseFeature, Frozen, IdFeature

if TYPE_CHECKING:
    from dinserve.bundle.features.description import Features

_USUAL_ACTION = "clicked"
_USUAL_USER_IDS = ("user_id", "userid", "user", "uid")


class Recall(Frozen):
    """What the trainer knew, or an export was told. The rest has defaults, which `tie_to_events` applies."""

    user: str | None = None
    """The input that is the user's id, or "" if none is."""
    item: str | None = None
    """The input that says of a candidate what an event's item says."""
    actions: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """By history: the actions whose events are its entries."""
    counted: dict[str, str] = Field(default_factory=dict)
    """By map of hits: the action whose events it counts."""
    item_lists: tuple[str, ...] = ()
    """Lists that hold their events' items, though they have no `attribute` to say so."""
    action_lists: tuple[str, ...] = ()
    """Lists that hold their events' actions."""
    values: dict[str, str] = Field(default_factory=dict)
    """By list: which of an event's values it holds, if that is named neither as its `attribute` nor as itself."""
    changing: tuple[str, ...] = ()
    """Attributes that changed for some item in training, so that the catalogue can't say what they once were."""
    lacking: tuple[str, ...] = ()
    """Maps for which training had events without the key."""


class Column(NamedTuple):
    """One thing that a model reads of each event."""

    feature: IdFeature | DenseFeature
    holds: Literal["item", "action", "value", "attribute", "present attribute"]
    """An attribute is the event's own value, or else the catalogue's. For a present one, the catalogue comes first."""
    name: str
    """Of the value or the attribute."""


class TiedHistory(NamedTuple):
    history: History
    actions: tuple[str, ...]
    columns: tuple[Column, ...]


class TiedMap(NamedTuple):
    name: str
    action: str
    key: Column


class FromEvents(NamedTuple):
    histories: tuple[TiedHistory, ...]
    maps: tuple[TiedMap, ...]


def user_id_of(features: "Features") -> str | None:
    """A row number is never taken for a user's key unless the export said so: it is most often an encoder's."""
    if features.recall.user is not None:
        return features.recall.user or None
    raw = [
        each.name for each in features.sent_inputs if each.kind == "id" and each.coding.kind in ("vocabulary", "hash")
    ]
    return next((name for usual in _USUAL_USER_IDS for name in raw if name.lower() == usual), None)


def attributes_of(features: "Features") -> dict[str, str]:
    """By list of a history, the input that says the same of a candidate: its `attribute`, or else its query."""
    found: dict[str, str] = {}
    for unit in features.attention:
        if len(lists := features.history_of(unit).features) == len(unit.query):
            pairs = zip(lists, map(features.by_name.__getitem__, unit.query), strict=True)
            found |= {each.name: query.name for each, query in pairs if each.table == getattr(query, "table", None)}
    return found | {each.name: each.attribute for each in features.history_features if each.attribute}


def item_id_of(features: "Features") -> str | None:
    """Without a catalogue it is the candidate's id with the largest table, provided that a history has it."""
    if known := features.recall.item or (features.catalogue and features.catalogue.key):
        return known
    of_user = {*features.user, features.user_id}
    rows = {
        each.name: features.tables[each.table].rows
        for each in features.sent_inputs
        if each.kind == "id" and each.name not in of_user and each.name.lower() not in _USUAL_USER_IDS
    }
    largest = [name for name, count in rows.items() if count == max(rows.values())]
    return largest[0] if len(largest) == 1 and largest[0] in attributes_of(features).values() else None


def tie_to_events(features: "Features") -> FromEvents:
    """Raises a ValueError that says what the bundle doesn't tell."""
    said, item = features.recall, item_id_of(features)
    names = attributes_of(features) | said.values
    attributes = features.catalogue.attributes if features.catalogue and features.catalogue.key == item else ()
    present = {name for targets in features.from_catalogue.values() for name in targets}

    def column(feature: IdFeature | DenseFeature, name: str) -> Column:
        if feature.name in said.action_lists:
            return Column(feature, "action", name)
        if feature.name in said.item_lists or name == item:
            return Column(feature, "item", name)
        if name in attributes:
            is_present = feature.name in present and feature in features.history_features
            return Column(feature, "present attribute" if is_present else "attribute", name)
        return Column(feature, "value", name)

    def tied(history: History) -> TiedHistory:
        first = history.features[0].name
        actions = said.actions.get(history.name) or (_USUAL_ACTION,) * (len(features.histories) == 1)
        if not actions:
            raise ValueError(f"it has several histories, and doesn't say which action's events {first} has")
        columns = tuple(column(each, names.get(each.name, each.name)) for each in history.lists)
        if all(each.holds == "value" and not (item and each.feature.name in names) for each in columns):
            raise ValueError(f"it doesn't say whether {first} holds the events' items")
        return TiedHistory(history, actions, columns)

    maps: dict[str, TiedMap] = {}
    for hit in features.hits.values():
        if hit.map in attributes:  # It describes the item.
            continue
        if hit.map not in said.counted:
            raise ValueError(f"it doesn't say which events {hit.map} counts")
        key = features.by_name[hit.key]
        assert isinstance(key, IdFeature)
        maps[hit.map] = TiedMap(hit.map, said.counted[hit.map], column(key, hit.key))
    return FromEvents(tuple(map(tied, features.histories)), tuple(maps.values()))


def in_words(features: "Features") -> str:
    """For people, who must check that the defaults are true of their model."""
    try:
        histories, maps = features.from_events
    except ValueError as reason:
        return f"It can't be scored by user_key: {reason}."

    def source(column: Column) -> str:
        return f"the {column.name if column.holds not in ('item', 'action') else column.holds}"

    parts = [
        f"{', '.join(f'{each.feature.name} has {source(each)}' for each in columns)} of {' and '.join(actions)} events"
        for _, actions, columns in histories
    ]
    parts += [f"{name} counts {action} events by {source(key)}" for name, action, key in maps]
    parts += [f"{features.user_id} is the key"] * bool(features.user_id)
    return f"By user_key, {'; '.join(parts) or 'nothing is filled in'}."
