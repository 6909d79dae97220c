"""A framework's padded rows, one for each candidate, as our requests. Rows that share a history make one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from dinserve.arrays import Ints
from dinserve.bundle.features import Feature, Features, History, IdFeature, MultiIdFeature
from dinserve.bundle.padding import PaddedList
from dinserve.errors import InvalidRequest
from dinserve.options import Limits
from dinserve.request.json_text import SMALL_BYTES, Pieces, parse_whole, parsed_in_pieces
from dinserve.request.pacing import STEP_VALUES, even_steps, pause, weighed_steps
from dinserve.request.schema import too_many_candidates

Array = NDArray[Any]
_NOW = "now"
_BYTES_PER_HIT = 6  # The fewest that a key of a map and its count take


class Input(NamedTuple):
    datatype: str
    """As the Open Inference Protocol names it."""
    width: int = 1
    optional: bool = False


class Unpadded(NamedTuple):
    body: dict[str, Any]
    """As /predict would take it."""
    is_large: bool
    """Its columns are `Pieces`."""


class _List(NamedTuple):
    """Tensors that are padded alike."""

    names: list[str]
    paddings: dict[str, tuple[Any, ...]]
    """The values that may be padding, for each of the id features."""
    length: str | None
    """The input that says where the padding starts. Without one, the padding is whatever trails, or leads."""
    on_left: bool
    reads_past_length: bool = False
    """The length doesn't hide the ids beyond it: it is needed for something else, or they come first."""
    caps_length: bool = False
    averages_padding: bool = False


def _datatype(feature: Feature) -> str:
    if isinstance(feature, IdFeature):
        return {"rows": "INT64", "buckets": "FP64"}.get(feature.coding.kind, "BYTES")
    if feature.kind == "dense" and feature.whole:
        return "INT64"
    return "BYTES" if feature.kind == "map" else "FP64" if feature.kind == "dense" and feature.scaling else "FP32"


class PaddedRows:
    def __init__(self, features: Features, limits: Limits) -> None:
        self._features, self._limits = features, limits
        optional = {name for supplied in features.from_catalogue.values() for name in supplied}
        self.inputs: dict[str, Input] = {}
        for each in features.sent_inputs:
            width = getattr(each, "max_length", 0) or getattr(each, "width", 1)
            self.inputs[each.name] = Input(_datatype(each), width, each.name in optional)
        for history in features.histories:
            for each in history.lists:
                self.inputs[each.name] = Input(_datatype(each), history.max_length, each.name in optional)
            if history.times:
                self.inputs |= {history.times.name: Input("FP64", history.max_length), _NOW: Input("FP64")}
        self._histories = [self._history(each) for each in features.histories]
        self._pooled = [self._list(each) for each in features.sent_inputs if isinstance(each, MultiIdFeature)]
        for names, _, length, *_ in self._histories + self._pooled:
            if length:
                self.inputs[length] = Input("INT64", 1, all(self.inputs[name].optional for name in names))
        self._optional = optional
        self._known = {*self.inputs, *features.length_inputs.values(), *features.lengths_of}
        lengths = [each.length for each in self._histories if each.length]
        self._shared = [*(name for each in self._histories for name in each.names), *lengths, _NOW]
        self._plain = [each.name for each in features.sent_inputs if each.kind not in ("multi_id", "weights")]
        self._maps = [each.name for each in features.sent_inputs if each.kind == "map"]
        self._row_width = sum(self.inputs[each.name].width for each in features.sent_inputs)

    def may_be_misspelt(self, names: Iterable[str]) -> bool:
        """Whether an input that the model doesn't know came without one that the catalogue then supplies."""
        given = set(names) if self._optional else set()
        return not given <= self._known and not self._optional <= given

    def telling_names(self, names: set[str], rows: list[dict[str, Any]]) -> set[str]:
        """A few of these and of the rows' keys, of which `may_be_misspelt` says the same as of all."""
        given = names.union(*rows) if self._optional else names
        return given & self._known | set(islice(given - self._known, 1))

    def _padded(self, rules: PaddedList, members: tuple[IdFeature, ...], others: list[str]) -> _List:
        # A model's own graph sees the whole padded list, and a length only as one of its inputs.
        by_length, on_left = rules.reads == "sent" and not self._features.graph, rules.padding == "left"
        features, paddings, counted = self._features, dict[str, tuple[Any, ...]](), False
        groups = (*features.same_length, features.lengths_of.values())
        for each in members:
            is_zero = each.coding.kind == "rows" or getattr(each.coding, "reserve_padding", False)
            unknown_is_zero = each.coding.kind == "vocabulary" and features.tables[each.table].unknown_row == 0
            paddings[each.name] = (0, "0") if is_zero else ("",)  # A vocabulary may give "0" a row.
            counted = counted or any(each.name in group for group in groups)
            by_length = by_length or not (is_zero or unknown_is_zero)
        length = features.length_inputs[members[0].name] if by_length or counted else None
        if on_left and by_length:
            paddings = dict.fromkeys(paddings, (0, "0", ""))
        return _List([*paddings, *others], paddings, length, on_left, on_left or (counted and not by_length))

    def _history(self, history: History) -> _List:
        softmax = any(unit.softmax for unit in self._features.attention if unit.history == history.name)
        padded = self._padded(history, history.features, history.list_names[len(history.features) :])
        return padded._replace(
            paddings=padded.paddings | {each.name: (0,) for each in history.numbers},
            caps_length=history.features[0].name not in self._features.lengths_of.values(),
            averages_padding=softmax and history.features[0].coding.kind == "rows",
        )

    def _list(self, feature: MultiIdFeature) -> _List:
        return self._padded(feature, (feature,), [feature.weighted_by] if feature.weighted_by else [])

    async def groups(self, tensors: Mapping[str, Array]) -> Iterable[Ints] | slice:
        """Of `checked` tensors: the rows with each history, or a slice of all if they have the same."""
        if not len(next(iter(tensors.values()))):
            return []
        return await _groups([tensors[name] for name in self._shared if name in tensors])

    async def unpadded(self, tensors: Mapping[str, Array], rows: Ints | slice) -> Unpadded:
        """One of the `groups` as a request."""
        first = rows[:1] if isinstance(rows, np.ndarray) else slice(1)
        body: dict[str, Any] = {"history": {}}
        for each in self._histories:
            body["history"] |= {name: lists[0] for name, lists in _unpadded(each, tensors, first).items()}
        if steps := self._steps(tensors, rows):
            columns = body["candidates"] = defaultdict(Pieces)
            for step in steps:
                for name, values in (await self._candidates(tensors, step)).items():
                    columns[name].add(values)
                await pause()
        else:
            body["candidates"] = await self._candidates(tensors, rows)
        if _NOW in tensors and _NOW not in self._features.by_name:
            body[_NOW] = tensors[_NOW][first].tolist()[0][0]
        return Unpadded(body, bool(steps))

    def _steps(self, tensors: Mapping[str, Array], rows: Ints | slice) -> list[Ints | slice]:
        """None if the rows are few enough for one."""
        count = len(next(iter(tensors.values())) if isinstance(rows, slice) else rows)
        if not self._maps and count * self._row_width <= 2 * STEP_VALUES:
            return []
        values = np.full(count, self._row_width)
        for name in filter(tensors.__contains__, self._maps):
            values += [len(each) // _BYTES_PER_HIT if isinstance(each, str) else 0 for each in tensors[name][rows, 0]]
        if values.sum() <= 2 * STEP_VALUES:
            return []
        return [step if isinstance(rows, slice) else rows[step] for step in weighed_steps(values)]

    async def _candidates(self, tensors: Mapping[str, Array], rows: Ints | slice) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {}
        for each in self._pooled:
            columns |= _unpadded(each, tensors, rows)
        for name in filter(tensors.__contains__, self._plain):
            values = tensors[name][rows]
            columns[name] = (values if self.inputs[name].width > 1 else values[:, 0]).tolist()
        for name in filter(columns.__contains__, self._maps):
            parsed = {text: await self._map(name, text) for text in set(columns[name])}
            columns[name] = [parsed[text] for text in columns[name]]
        return columns

    async def _map(self, name: str, text: Any) -> Any:
        if not isinstance(text, str):
            raise InvalidRequest("expected a JSON object as text", name)
        try:
            if len(encoded := text.encode()) <= SMALL_BYTES:
                return parse_whole(encoded, orjson.loads)
            async with parsed_in_pieces(encoded, orjson.loads, self._limits) as parsed:
                return parsed.copy() if isinstance(parsed, dict) else parsed
        except InvalidRequest as error:
            raise InvalidRequest(f"expected a JSON object as text ({error})", name) from None

    def checked(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """Those that the model reads, as [rows, width]."""
        tensors: dict[str, Array] = {}
        for name, (_, width, optional) in self.inputs.items():
            if (tensor := given.get(name)) is None:
                if optional:
                    continue
                raise InvalidRequest(f"missing; expected it with shape [rows, {width}]", name)
            shapes = [(width,), (width, 1), *[()] * (width == 1)]
            rows = len(next(iter(tensors.values()))) if tensors else "rows"
            if not tensor.ndim or (tensor.shape[1:] not in shapes and len(tensor)) or (tensors and len(tensor) != rows):
                raise InvalidRequest(f"has shape {list(tensor.shape)}; expected [{rows}, {width}]", name)
            if len(tensor) > self._limits.max_candidates:
                raise too_many_candidates(self._limits.max_candidates, name)
            tensors[name] = tensor.reshape(len(tensor), width)
        return tensors


async def _is_shared(tensor: Array) -> bool:
    if not tensor.strides[0]:
        return True
    if tensor.dtype != object:  # Even the most numbers that a body holds take only a millisecond.
        return not np.count_nonzero(tensor != tensor[0])
    for step in even_steps(len(tensor), tensor.shape[1]):
        if np.count_nonzero(tensor[step] != tensor[0]):
            return False
        await pause()
    return True


async def _groups(tensors: list[Array]) -> Iterable[Ints] | slice:
    """The rows that are equal in all of these."""
    if not (differing := [each for each in tensors if not await _is_shared(each)]):
        return slice(None)
    groups: dict[tuple[bytes, ...], list[int]] = {}
    for step in even_steps(len(tensors[0]), sum(10 + each.shape[1] for each in differing)):
        keys = [
            map(orjson.dumps, each[step].tolist()) if each.dtype == object else map(np.ndarray.tobytes, each[step])
            for each in differing
        ]
        for row, key in enumerate(zip(*keys, strict=True), step.start):
            groups.setdefault(key, []).append(row)
        await pause()
    return map(np.array, groups.values())


def _unpadded(padded: _List, tensors: Mapping[str, Array], rows: Ints | slice) -> dict[str, list[list[Any]]]:
    if not (present := {name: tensors[name][rows] for name in padded.names if name in tensors}):
        return {}
    width = next(iter(present.values())).shape[1]
    if padded.length:
        lengths = _lengths(padded, tensors, rows, width)
    if not padded.length or padded.reads_past_length or (padded.averages_padding and 0 in lengths):
        real = np.zeros_like(next(iter(present.values())), bool)
        for name in padded.paddings.keys() & present.keys():
            values = present[name]
            real |= (
                np.logical_and.reduce([values != each for each in padded.paddings[name]])
                if values.dtype == object
                else (values != 0) | (0 not in padded.paddings[name])
            )
        ends = ((real[:, ::-1] if padded.on_left else real) * np.arange(1, width + 1)).max(1)
        if not padded.length:
            lengths = ends.tolist()
        elif (ends > lengths).any():  # The framework would attend or average these ids.
            where = "before its last so many ids: the model pads on the left" if padded.on_left else "past this length"
            raise InvalidRequest(f"expected nothing but padding in {padded.names[0]} {where}", padded.length)
    longest = max(lengths)
    if padded.on_left:
        return {
            name: [row[longest - n :] for row, n in zip(values[:, width - longest :].tolist(), lengths, strict=True)]
            for name, values in present.items()
        }
    return {
        name: [row[:length] for row, length in zip(values[:, :longest].tolist(), lengths, strict=True)]
        for name, values in present.items()
    }


def _lengths(padded: _List, tensors: Mapping[str, Array], rows: Ints | slice, width: int) -> list[int]:
    if not padded.length or padded.length not in tensors:
        raise InvalidRequest(f"missing; expected the length of {padded.names[0]}", padded.length)
    lengths = tensors[padded.length][rows][:, 0].tolist()
    if not all(
        type(each) in (int, float) and each % 1 == 0 <= each and (each <= width or padded.caps_length)
        for each in lengths
    ):
        raise InvalidRequest(f"expected whole numbers from 0 to {width}", padded.length)
    return [min(int(each), width) for each in lengths]
