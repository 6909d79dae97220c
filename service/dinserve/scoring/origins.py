"""For /explain: a request's values as the model saw them, and where each came from.

It reads what preparing the request has already resolved, at the same moment of the live updates as the scores.
"""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson
from pydantic_core import to_json

from dinserve.bundle.features import DenseFeature, Feature, Features, History, IdFeature, MultiIdFeature
from dinserve.request.pacing import pause
from dinserve.request.parsing import Request
from dinserve.rows.catalogue import Entry
from dinserve.rows.hiding import Hider
from dinserve.rows.overlay import Overlay
from dinserve.rows.row_source import Entries
from dinserve.rows.tables import Rows, bucket_rows
from dinserve.rows.vocabulary import Id
from dinserve.scoring.assembly import ids_of
from dinserve.scoring.dense import scaled, sent_time_inputs
from dinserve.scoring.derived_inputs import hit_counts
from dinserve.scoring.recall.recalled import Recalled

MAX_BYTES = 2**22
"""Of the candidates' values. Those that come after it are null."""
MAX_KEYS = 1000
"""Of a map. Its hits are shown whichever keys they found."""
_DECIMALS = 6
_CELLS_IN_A_STEP = 2000

type Cell = dict[str, Any]
"""An origin, and then also the value that has it. None is ever changed, so they may be shared."""

_REQUEST, _CATALOGUE, _EVENTS, _DERIVED, _MODEL = (
    {"from": each} for each in ("request", "catalogue", "events", "derived", "model")
)
_NULL, _UNKNOWN, _ERASED, _UNAVAILABLE = (
    {"from": "stand_in", "reason": each} for each in ("null", "unknown", "erased", "unavailable")
)


class Resolved(NamedTuple):
    """A request, or a part of one, once it is assembled."""

    request: Request
    sent: Mapping[str, list[Any]]
    """Its columns before the catalogue filled them."""
    entries: Entries
    lost: Mapping[str, Collection[int]]
    """Both as `Source.entries` gives them, with the updates laid over."""
    rows: Mapping[str, Rows]
    """A feature that isn't here had a row of the model's for each id."""
    overlay: Overlay | None
    hider: Hider | None


def _after_update(origin: Cell, number: int | None) -> Cell:
    """Updates from before the log was last compacted have lost their numbers, and come as 0."""
    if number is None:
        return origin
    return (origin if origin["from"] == "stand_in" else {"from": "update"}) | {"update": number or None}


def _stretched[Item](column: list[Item], length: int) -> list[Item]:
    return column * length if len(column) == 1 else column


def _numbers(feature: DenseFeature, column: list[Any]) -> list[Cell]:
    rows = [each if isinstance(each, list) else [each] * feature.width for each in column]
    raw = np.array(rows, np.float64).reshape(len(rows), feature.width)
    nulls = np.isnan(raw)
    raw[nulls] = feature.fill
    shown = {"value": raw} | ({"scaled": scaled(feature.scaling, raw).round(_DECIMALS)} if feature.scaling else {})
    lists = [(each if feature.width > 1 else each[:, 0]).tolist() for each in shown.values()]
    cells = [dict(zip(shown, each, strict=True)) for each in zip(*lists, strict=True)]
    for place in np.flatnonzero(nulls.any(axis=1) & ~nulls.all(axis=1)):
        cells[place]["reason"] = "null"
    return cells


def _shown(feature: Feature, column: list[Any]) -> list[Cell]:
    """With what stands in for nulls, as assembly has it."""
    if feature.kind == "dense":
        return _numbers(feature, column)
    if feature.kind == "map":
        maps = (each or {} for each in column)
        return [{"value": dict(islice(each.items(), MAX_KEYS)), "keys": len(each)} for each in maps]
    if feature.kind == "weights":
        return [{"value": each and [weight or 0.0 for weight in each]} for each in column]
    if isinstance(feature, MultiIdFeature):
        return [{"value": each or []} for each in column]
    if feature.coding.kind == "buckets":
        pairs = zip(column, bucket_rows(column, feature.coding).tolist(), strict=True)
        return [{"value": value} if value is None else {"value": value, "bucket": row} for value, row in pairs]
    return [{"value": each} for each in column]


class Origins:
    """Of one request. It is made before the request is prepared, and is given each part in turn."""

    def __init__(self, features: Features, request: Request, sees_events: bool) -> None:
        """Unless it `sees_events`, nothing is shown that was read off the user's stored events."""
        self._features, self._count, self.sees_events = features, request.count, sees_events
        self._supplier = {name: key for key, targets in features.from_catalogue.items() for name in targets}
        self._recalled_maps = set(request.maps_to_recall or ())
        by_user = request.maps_to_recall is not None
        stored = self._recalled_maps | ({each.name for each in features.history_lists} if by_user else set())
        own = {*request.under_user, *self._recalled_maps, features.user_id if request.user_key else None}
        self._of_user = {each.name for each in features.history_lists} | {
            name
            for name, column in request.columns.items()
            if name in own and len(column) == 1 and not (column[0] is None and name in self._supplier)
        }
        self._inputs_of = {name: (each,) for name, each in (features.lengths_of | features.copies).items()}
        self._inputs_of |= {name: (hit.map, hit.key) for name, hit in features.hits.items()}  # type: ignore[misc]
        for name, inputs in self._inputs_of.items():
            if self._of_user.issuperset(inputs):
                self._of_user.add(name)
            if not stored.isdisjoint(inputs):
                stored.add(name)
        self._withheld = set() if sees_events else stored
        self._shared: dict[str, Any] = {"user": {}, "history": {}}
        self._candidates: list[orjson.Fragment | None] = []
        self._bytes = 0

    def reply(self) -> dict[str, Any]:
        """For orjson, which can't itself write an id of over 64 bits."""
        return self._shared | {"candidates": self._candidates + [None] * (self._count - len(self._candidates))}

    async def add(self, part: Resolved, recalled: Recalled | None) -> None:
        request, features = part.request, self._features
        if not request.first:
            for each in features.inputs:
                if each.name in self._of_user:
                    self._shared["user"][each.name] = orjson.Fragment(to_json((await self._cells(each, part))[0]))
            for history in features.histories:
                await self._add_history(history, part, recalled)
        if self._bytes >= MAX_BYTES:
            return
        inputs = (each for each in features.inputs if each.name not in self._of_user)
        columns = {each.name: _stretched(await self._cells(each, part), request.count) for each in inputs}
        for place in range(request.count):
            text = to_json({name: cells[place] for name, cells in columns.items()})
            self._bytes += len(text)
            if self._bytes >= MAX_BYTES:
                return
            self._candidates.append(orjson.Fragment(text))
            await pause()

    async def _add_history(self, history: History, part: Resolved, recalled: Recalled | None) -> None:
        lists = self._shared["history"]
        if history.features[0].name in self._withheld:
            lists |= dict.fromkeys(history.list_names)
            return
        stored = self._of_events(history, part, recalled) if recalled else {}
        for each in history.lists:
            lists[each.name] = orjson.Fragment(to_json(await self._cells(each, part, stored.get(each.name))))
        if times := history.times:
            inputs, origin = sent_time_inputs(times, part.request), _EVENTS if recalled else _REQUEST
            ages = inputs.pop(times.name).astype(np.float64).round(_DECIMALS).tolist()
            lists[times.name] = [
                {"value": time, "scaled": age} | (_NULL if time is None else origin)
                for time, age in zip(part.request.columns[times.name], ages, strict=True)
            ]
            lists |= {name: [{"value": each} | _DERIVED for each in own.tolist()] for name, own in inputs.items()}

    def _of_events(self, history: History, part: Resolved, recalled: Recalled) -> dict[str, list[Cell]]:
        """By list, the origins of what the recaller wrote. It had asked the catalogue where an event lacked one."""
        (tied,) = (each for each in self._features.from_events.histories if each.history is history)
        events, described, origins = recalled.entries[history.name], recalled.described, {}
        for feature, holds, name in tied.columns:
            own = origins[feature.name] = [_NULL if each is None else _EVENTS for each in part.sent[feature.name]]
            if holds == "attribute" and described:
                for place, (item, values) in enumerate(zip(events.items, events.values, strict=True)):
                    if name not in values:
                        entry, is_lost = described.entries.get(item), item in described.unavailable
                        own[place] = self._in_catalogue(item, name, entry, is_lost, part.overlay)
        return origins

    async def _cells(self, feature: Feature, part: Resolved, origins: list[Cell] | None = None) -> list[Cell]:
        """One for each value in its column. `origins` are those that it had before the catalogue filled it."""
        name, features = feature.name, self._features
        if name in self._withheld:
            return [(_EVENTS if name in self._recalled_maps else _DERIVED) | {"withheld": True}]
        column = part.request.columns[name]
        if (hit := features.hits.get(name)) and hit.buckets:
            pairs = zip(hit_counts(hit, part.request), column, strict=True)
            shown = [{"value": count, "bucket": row} for count, row in pairs]
        else:
            shown = _shown(feature, column)
        await pause()
        origins = await self._origins(name, part, origins)
        cells = [value | origin for value, origin in zip(shown, origins, strict=True)]
        if isinstance(feature, IdFeature):
            embeddings = iter(await self._embeddings(feature, part))
            for cell, ids in zip(cells, column, strict=True):
                is_one = feature.kind == "id"
                cell["embedding"] = next(embeddings) if is_one else list(islice(embeddings, len(ids or ())))
        await pause()
        return cells

    async def _origins(self, name: str, part: Resolved, origins: list[Cell] | None) -> list[Cell]:
        length = len(part.request.columns[name])
        if name in self._inputs_of:
            return [_DERIVED] * length
        sent, given = _stretched(part.sent[name], length), _EVENTS if name in self._recalled_maps else _REQUEST
        origins = origins or [_NULL if each is None else given for each in sent]
        if (key := self._supplier.get(name)) and key in part.entries:
            attribute, lost = self._features.from_catalogue[key][name], set(part.lost.get(key, ()))
            items, entries = _stretched(part.sent[key], length), part.entries[key]
            for place in (place for place, each in enumerate(sent) if each is None):
                origins[place] = self._in_catalogue(
                    items[place], attribute, entries[place], place in lost, part.overlay
                )
                if not place % _CELLS_IN_A_STEP:
                    await pause()
        return origins

    def _in_catalogue(
        self, item: Id, attribute: str, entry: Entry | None, is_lost: bool, overlay: Overlay | None
    ) -> Cell:
        assert self._features.catalogue
        place = self._features.catalogue.attributes.index(attribute)
        number = overlay.update_of_attribute(item, place) if overlay and item is not None else None
        if entry and entry[place] is not None:
            return _after_update(_CATALOGUE, number)
        if is_lost and number is None:
            return _UNAVAILABLE
        return _after_update(_NULL if entry or item is None else _UNKNOWN, number)

    async def _embeddings(self, feature: IdFeature, part: Resolved) -> list[Cell]:
        """For each of its ids. That a user had themselves erased is shown only to those who may see events."""
        ids = ids_of(feature, part.request)
        origins = [_MODEL] * len(ids)
        if found := part.rows.get(feature.name):
            for place in found.absent:
                origins[place] = _NULL if ids[place] is None else _UNKNOWN
            for place in found.unavailable:
                origins[place] = _UNAVAILABLE
        await pause()
        for place, number in part.overlay.updates_of_rows(feature.name, ids).items() if part.overlay else ():
            origins[place] = _after_update(origins[place], number)
        for place in part.hider.places_hidden(feature.name, ids) if part.hider else ():
            origins[place] = _ERASED if self.sees_events else _UNKNOWN
        return origins
