"""Reading one of a model's columns off events, with the catalogue's help."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import SchemaValidator

from dinserve.bundle.features import Feature, Features
from dinserve.bundle.features.recall import Column
from dinserve.request.schema import column_schema
from dinserve.rows.catalogue import Entry
from dinserve.rows.overlay import Overlay
from dinserve.rows.row_source import Source
from dinserve.scoring.recall.selection import Selection


class _Typed:
    """Events are stored for any model, so a value may be one that this model's requests couldn't hold."""

    def __init__(self, feature: Feature) -> None:
        self._validate = SchemaValidator(column_schema(feature)).validate_python

    def __call__(self, values: list[Any]) -> tuple[list[Any], bool]:
        """With null for each such value, and whether there was none."""
        try:
            return self._validate(values), True
        except ValidationError:
            return list(map(self._one, values)), False

    def _one(self, value: Any) -> Any:
        with suppress(ValidationError):
            return self._validate([value])[0]
        return None


class Described:
    """The catalogue's entries for the items of one request's events."""

    __slots__ = ("entries", "unavailable")

    def __init__(self, entries: dict[Any, Entry | None], unavailable: set[Any]) -> None:
        self.entries, self.unavailable = entries, unavailable


class Describer:
    def __init__(self, features: Features, source: Source) -> None:
        assert features.catalogue
        self._source, self._key = source, features.catalogue.key
        self._typed = _Typed(features.by_name[self._key])

    async def __call__(self, items: list[Any], overlay: Overlay | None) -> Described:
        ids, key = self._typed(items)[0], self._key
        found, unavailable = await self._source.entries({key: overlay.items_to_fetch(ids) if overlay else ids})
        if overlay:
            overlay.patch_entries(ids, found[key])
        return Described(dict(zip(items, found[key], strict=True)), {items[at] for at in unavailable.get(key, ())})


class ColumnReader:
    def __init__(self, column: Column, features: Features) -> None:
        feature, self._holds, self._name = column
        self.name, self._typed = feature.name, _Typed(feature)
        self.are_numbers = feature.kind == "dense" or feature.coding.kind == "buckets"
        self.value_name = None if self._holds in ("item", "action") else self._name
        self.needs_values = self._holds == "value"
        self.follows_catalogue = self._holds == "present attribute"
        self.is_attribute = self.follows_catalogue or self._holds == "attribute"
        self._place = features.catalogue.attributes.index(self._name) if self.is_attribute and features.catalogue else 0
        self._has_changed = self._name in features.recall.changing

    def items_to_describe(self, events: Selection) -> Iterable[Any]:
        """An attribute that follows the catalogue is filled in later, as in any request, unless the event has it."""
        name, values = self._name, events.values
        if not any(values):
            return () if self.follows_catalogue else events.items
        pairs = zip(events.items, values, strict=True)
        if self.follows_catalogue:
            return [item for item, own in pairs if own.get(name) is not None]
        return [item for item, own in pairs if name not in own]

    def read(self, events: Selection, described: Described | None, reasons: set[str]) -> list[Any]:
        """`described` has the `items_to_describe`, if there are any. Reasons for `degraded` are added to `reasons`."""
        name = self._name
        if self._holds == "item":
            raw = events.items
        elif self._holds == "action":
            raw = events.actions
        elif self._holds == "value" or not described:
            raw = [own.get(name) for own in events.values]
        elif self.follows_catalogue:
            raw = self._unless_stored(events, described)
        else:
            raw = self._own_or_stored(events, described, reasons)
        values, is_valid = self._typed(raw)
        if not is_valid:
            reasons.add("null")
        return values

    def _unless_stored(self, events: Selection, described: Described) -> list[Any]:
        entries = map(described.entries.get, events.items)
        return [
            None if entry and entry[self._place] is not None else own.get(self._name)
            for entry, own in zip(entries, events.values, strict=True)
        ]

    def _own_or_stored(self, events: Selection, described: Described, reasons: set[str]) -> list[Any]:
        name, place, entries = self._name, self._place, described.entries
        if self._has_changed or described.unavailable:
            asked = set(self.items_to_describe(events))
            if not asked.isdisjoint(described.unavailable):
                reasons.add("unavailable")
            if self._has_changed and any(map(entries.get, asked)):
                reasons.add("stale")
        return [
            own[name] if name in own else entry and entry[place]
            for entry, own in zip(map(entries.get, events.items), events.values, strict=True)
        ]
