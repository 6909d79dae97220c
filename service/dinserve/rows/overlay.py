"""The live updates to one model version, held in memory and laid over what was exported.

What was exported never changes, so nothing that is cached or being fetched can be out of date. A request reads
the overlay between two awaits, or a frozen view of it, and so sees all of an update or none.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import ValidationError
from pydantic_core import SchemaValidator

from dinserve.bundle.features import Features, IdFeature
from dinserve.request.schema import id_schema, value_schema
from dinserve.rows.catalogue import Entry
from dinserve.rows.tables import Rows, number_past_table
from dinserve.rows.vocabulary import Id

_UNCHANGED = ...
Patches = dict[str, dict[int, bytes | None]]


class _Item(NamedTuple):
    values: tuple[Any, ...] | None
    """None if it was deleted. A value may be _UNCHANGED."""
    numbers: tuple[int | None, ...]
    """For each attribute, the update that last set it."""

    @property
    def needs_exported_entry(self) -> bool:
        return self.values is not None and _UNCHANGED in self.values


class _Row(NamedTuple):
    vector: bytes | None
    """None if it was deleted."""
    number: int


class _AsItWas(Mapping[Id, Any]):
    """A view of a dictionary that only gains keys, and that calls `keep` before each change."""

    def __init__(self, live: dict[Id, Any]) -> None:
        self.live, self._length, self._before = live, len(live), dict[Id, Any]()

    def keep(self, key: Id) -> None:
        self._before.setdefault(key, self.live.get(key, _UNCHANGED))

    def __contains__(self, key: Any) -> bool:
        return key in self.live and self._before.get(key) is not _UNCHANGED

    def __getitem__(self, key: Id) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._before.get(key, self.live[key])

    def __iter__(self) -> Iterator[Id]:
        return filter(self.__contains__, self.live)

    def __len__(self) -> int:
        return self._length


def id_space(feature: IdFeature) -> tuple[str, str, str]:
    """Features in one space mean the same thing by an id."""
    return feature.table, feature.coding.kind, feature.coding.name if feature.coding.kind == "vocabulary" else ""


def _keys(feature: IdFeature, ids: Sequence[Id]) -> Sequence[Id]:
    """One spelling for each id. Validation has already made row numbers integers."""
    return ids if feature.coding.kind == "rows" else [None if id_ is None else str(id_) for id_ in ids]


def _valid(validator: SchemaValidator, value: Any) -> Any:
    try:
        return validator.validate_python(value)
    except ValidationError:
        return None


class Overlay:
    def __init__(self, features: Features) -> None:
        self._features = features
        self._attributes = features.catalogue.attributes if features.catalogue else ()
        self._values = {name: SchemaValidator(value_schema(features.by_name[name])) for name in self._attributes}
        self._ids = {feature.name: SchemaValidator(id_schema(feature)) for feature in features.id_features}
        self.last_update = 0
        self._items: dict[Id, _Item] = {}
        spaces: dict[tuple[str, str, str], dict[Id, _Row]] = {}
        self._rows = {each.name: (each, spaces.setdefault(id_space(each), {})) for each in features.id_features}
        self._views: dict[int, list[_AsItWas]] = {}

    @contextmanager
    def as_it_is_now(self) -> Iterator[Self]:
        """For reading over several turns of the event loop. It costs only what is changed meanwhile."""
        frozen: Any = copy.copy(self)
        frozen._items = _AsItWas(self._items)
        frozen._rows = {name: (feature, _AsItWas(rows)) for name, (feature, rows) in self._rows.items()}
        self._views[id(frozen)] = [frozen._items, *(rows for _, rows in frozen._rows.values())]
        try:
            yield frozen
        finally:
            del self._views[id(frozen)]

    def _set(self, held: dict[Id, Any], key: Id, value: Any) -> None:
        for views in self._views.values():
            for view in views:
                if view.live is held:
                    view.keep(key)
        held[key] = value

    def apply(self, update: Mapping[str, Any], number: int) -> None:
        """Items may have been written for another version: what this one can't read becomes null."""
        self.last_update = number
        if catalogue := self._features.catalogue:
            for text, changes in update.get("items", {}).items():
                if (key := self._key(catalogue.key, text)) is not None:
                    self._set(self._items, key, self._changed(key, changes, number))
        for name, vectors in update.get("rows", {}).items():
            for text, vector in vectors.items():
                row = None if vector is None else np.array(vector, np.float32).tobytes()
                self._set(self._rows[name][1], self._key(name, text), _Row(row, number))

    def _key(self, name: str, text: str) -> Id:
        return _keys(self._rows[name][0], [_valid(self._ids[name], text)])[0]

    def _changed(self, key: Id, changes: Mapping[str, Any] | None, number: int) -> _Item:
        width = len(self._attributes)
        if changes is None:
            return _Item(None, (number,) * width)
        values, numbers = self._items.get(key) or ((_UNCHANGED,) * width, (None,) * width)
        after = [
            (_valid(self._values[name], changes[name]), number) if name in changes else (value, set_by)
            for name, value, set_by in zip(self._attributes, values or (None,) * width, numbers, strict=True)
        ]
        return _Item(*zip(*after, strict=True))

    def update_of_attribute(self, item: Id, place: int) -> int | None:
        """The number of the update that last set it or deleted its item, if any did."""
        assert self._features.catalogue
        found = self._items and self._items.get(self._key(self._features.catalogue.key, str(item)))
        return found.numbers[place] if found else None

    def updates_of_rows(self, name: str, ids: Sequence[Id]) -> dict[int, int]:
        """By position, the number of the update that last set or deleted the id's row."""
        feature, rows = self._rows[name]
        return {place: rows[key].number for place, key in enumerate(_keys(feature, ids) if rows else ()) if key in rows}

    def _updated_items(self, ids: Sequence[Id]) -> dict[int, _Item]:
        if not self._items:
            return {}
        assert self._features.catalogue
        keys = _keys(self._rows[self._features.catalogue.key][0], ids)
        if self._items.keys().isdisjoint(keys):
            return {}
        return {place: self._items[key] for place, key in enumerate(keys) if key in self._items}

    def items_to_fetch(self, ids: Sequence[Id]) -> list[Id]:
        """None for each item that updates describe in full. No later update can undo that."""
        remaining = list(ids)
        for place, item in self._updated_items(ids).items():
            if not item.needs_exported_entry:
                remaining[place] = None
        return remaining

    def patch_entries(self, ids: Sequence[Id], entries: list[Entry | None]) -> None:
        for place, (values, _) in self._updated_items(ids).items():
            exported = entries[place] or [None] * len(self._attributes)
            entries[place] = values and [  # type: ignore[assignment]
                old if new is _UNCHANGED else new for old, new in zip(exported, values, strict=True)
            ]

    def take_rows(self, ids: dict[str, list[Id]]) -> Patches:
        """The updated rows by feature and position. In `ids` they become None, so that nobody fetches them.

        A `numbered` feature's are still looked up, for their numbers.
        """
        patches: Patches = {}
        for name, (feature, rows) in self._rows.items():
            if rows and not rows.keys().isdisjoint(keys := _keys(feature, ids[name])):
                patch = patches[name] = {place: rows[key].vector for place, key in enumerate(keys) if key in rows}
                skipped = {place for place, row in patch.items() if row is None or not feature.numbered}
                ids[name] = [None if place in skipped else id_ for place, id_ in enumerate(ids[name])]
        return patches

    def patch_rows(self, patches: Patches, ids: dict[str, list[Id]], found: dict[str, Rows]) -> None:
        """A deleted row stays absent, and so its id is unknown."""
        for name, patch in patches.items():
            if vectors := {place: row for place, row in patch.items() if row is not None}:
                rows, places = found[name], list(vectors)
                rows.vectors[places] = np.frombuffer(b"".join(vectors.values()), np.float32).reshape(len(places), -1)
                feature, added = self._rows[name][0], [place for place in rows.absent if place in vectors]
                size = self._features.tables[feature.table].rows
                # Unless a graph reads the numbers, they need only differ from the padding's 0.
                rows.numbers[added] = (
                    [number_past_table(ids[name][place], feature, size) for place in added]
                    if feature.numbered
                    else size
                )
                found[name] = rows._replace(absent=[place for place in rows.absent if place not in vectors])
