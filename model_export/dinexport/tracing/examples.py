"""What an example batch shows of a model's lists: their lengths, their masks and how they are padded."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinexport.graph.samples import FEW
from dinexport.importers.interface import Config
from dinexport.tracing.ranker import Lists, Mask, Rows, Score
from dinserve.bundle.padding import Padding
from dinserve.engines.probes import TOLERANCE, differences
from dinserve.errors import ExportError

Histories = Sequence[str] | Sequence[Sequence[str]]
_MASK_NAME, _LENGTH_NAME = re.compile("mask|pad|valid", re.IGNORECASE), re.compile("len", re.IGNORECASE)
_LENGTH_WORDS = "sequence history behaviours behaviors valid lengths lens"
_SEVERAL = 3


def histories_in(history: Histories) -> list[list[str]]:
    """One history's names, or a list of those."""
    names = [history] if isinstance(history, str) else [each for each in history if isinstance(each, str)]
    if names and not isinstance(history, str) and len(names) < len(history):
        raise ExportError("history is a list of names, or for several histories a list of such lists")
    return [names] if names else [list(each) for each in history if each]


def entries_of(lengths: NDArray[Any], max_length: int, side: Padding) -> NDArray[np.bool_]:
    """[rows, max_length]: where the lists have entries, and not padding."""
    return (np.arange(max_length) < lengths.reshape(-1, 1))[:, :: -1 if side == "left" else 1]


def matrix(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(len(values), -1)


def _is_whole(values: NDArray[Any]) -> bool:
    return values.dtype.kind != "b" and bool(np.isfinite(values).all()) and not (values % 1).any()


def _counts(real: NDArray[np.bool_], side: Padding) -> NDArray[np.int64]:
    """Up to the last real entry, since a real id may look like padding."""
    return np.asarray((real[:, :: -1 if side == "left" else 1] * np.arange(1, real.shape[1] + 1)).max(1))


def filler_in(ids: NDArray[Any]) -> float:
    """0, unless rows end or start in runs of an id that is negative or the highest, and is nowhere else."""
    for value in sorted((ids.min(), ids.max()), key=lambda each: -(ids == each).sum()):
        real = ids != value
        is_padding = any((_counts(real, side) == real.sum(1)).all() for side in ("left", "right"))
        runs = ((~real).sum(1) > 1) & real.any(1)
        if is_padding and (value <= 0 or (value == ids.max() and runs.sum() > 1 and len(np.unique(ids)) > _SEVERAL)):
            return float(value)
    return 0


class _Group:
    """Lists whose entries line up, as a history's do. The one with the most ids shows where the padding is."""

    def __init__(self, names: Sequence[str], example: Rows, known: Lists, is_history: bool) -> None:
        self.names, self.is_history = list(names), is_history
        self.key = max(
            names, key=lambda name: (name in known.fillers, _is_whole(example[name]), len(np.unique(example[name])))
        )
        self.ids = matrix(example[self.key])
        self.filler = known.fillers.get(self.key, filler_in(self.ids))
        if self.filler not in self.ids and ((self.ids == 0).sum(1) > 1).any():  # Whatever the table's padding_idx
            self.filler = filler_in(self.ids)
        self.real, self.max_length = self.ids != self.filler, self.ids.shape[1]
        self.side: Padding = "right"
        self.lengths = _counts(self.real, "right")

    def shown_side(self) -> tuple[Padding | None, bool]:
        """And whether so much shows it that it isn't an id which happens to look like padding."""
        sides: list[Padding] = ["left", "right"]
        padding = {side: (self.max_length - _counts(self.real, side))[self.real.any(1)].sum() for side in sides}
        fewer, more = sorted(sides, key=padding.__getitem__)
        inside = (~self.real[self.real.any(1)]).sum() - padding[more]
        return (more if padding[more] > padding[fewer] else None), padding[more] > 1 + 4 * inside

    @property
    def entries(self) -> NDArray[np.bool_]:
        return entries_of(self.lengths, self.max_length, self.side)

    def is_meant_by(self, name: str) -> bool:
        """Whether a length's name has no word but the usual ones and those in the lists' names."""
        words = re.findall("[a-z]+", name.lower())
        known = " ".join([*self.names, _LENGTH_WORDS]).lower()
        return all(word in known for word in words)

    def likeness(self, name: str) -> tuple[bool, float, bool]:
        return (
            name in self.names,
            max(SequenceMatcher(None, name, each).ratio() for each in self.names),
            self.is_history,
        )


class _Reading:
    def __init__(self, example: Rows, score: Score, known: Lists, config: Config) -> None:
        self._example, self._score, self._known = example, score, known
        self._widths = widths = {name: matrix(each).shape[1] for name, each in example.items()}
        self._named_lengths: dict[str, _Group] = {}
        self.groups: list[_Group] = []
        named = [name for names in known.histories for name in names]
        for name in named:
            if name not in example:
                raise ExportError(f"history names {name}, and the model's inputs are {', '.join(example)}")
            if named.count(name) > 1 and widths[name] > 1:
                raise ExportError(f"history names {name} twice")
        for names in known.histories:
            lists = [name for name in names if widths[name] > 1 or name in known.others]
            if len({widths[name] for name in lists}) != 1:
                shapes = ", ".join(f"{name} is {list(example[name].shape)}" for name in names)
                raise ExportError(f"a history's lists must be [rows, length], with one length, and {shapes}")
            self.groups.append(_Group(lists, example, known, is_history=True))
            self._named_lengths |= {name: self.groups[-1] for name in names if name not in lists}
        self.groups += [
            _Group([name], example, known, is_history=False)
            for name, values in example.items()
            if name not in named and (widths[name] > 1 or name in known.others)
            if _is_whole(values) and not self._may_be_mask(name)
        ]
        self.sides = dict(known.sides)
        for group in self.groups:
            self._settle_side(group, config)

    def _settle_side(self, group: _Group, config: Config) -> None:
        given, (shown, is_sure) = config.side("padding", group.names), group.shown_side()
        is_open = "padding" not in self.sides.get(group.key, {})
        if shown and is_sure and is_open:
            self.sides |= {name: {**self.sides.get(name, {}), "padding": shown} for name in group.names}
        elif shown == "left" and group.is_history and not given and is_open:
            moved = {name: np.roll(self._example[name], -1, 1) for name in group.names}
            rows = ~group.real[:, 0] & group.real.any(1)
            if self._differ({}, moved, TOLERANCE)[rows].any():
                raise ExportError(
                    f"scores depend on which side {group.key} is padded, and the example is unclear: give padding="
                )
        group.side = self.sides.get(group.key, {}).get("padding") or given or "right"
        group.lengths = _counts(group.real, group.side)

    def _differ(self, one: Rows, other: Rows, tolerance: float = 0) -> NDArray[np.bool_]:
        """For each row, whether the example scores differently with these two changes."""
        first, second = (self._score({**self._example, **each}) for each in (one, other))
        return np.asarray((differences(first, second) > tolerance).any(1))

    def _may_be_mask(self, name: str) -> bool:
        return bool(_MASK_NAME.search(name) and np.isin(self._example[name], (0, 1)).all())

    def _hides(self, name: str, group: _Group) -> bool:
        """Whether the model reads the group's first entry, and none past this length."""
        length, ids = self._example[name], self._example[group.key]
        short, first = {name: np.minimum(length, 1)}, np.arange(group.max_length) == 0

        def cleared(places: NDArray[np.bool_]) -> Rows:
            return {**short, group.key: np.where(places, group.filler, group.ids).astype(ids.dtype).reshape(ids.shape)}

        return not self._differ(short, cleared(~first)).any() and bool(self._differ(short, cleared(first)).any())

    def _measured(self, name: str) -> list[_Group]:
        values, is_named = self._example[name].ravel(), bool(_LENGTH_NAME.search(name))
        if name in self._known.lengths:
            return [each for each in self.groups if set(each.names) & set(self._known.lengths[name])]
        fitting = [
            each for each in self.groups if _is_whole(values) and np.isin(values, range(each.max_length + 1)).all()
        ]
        if group := self._named_lengths.get(name):
            if group not in fitting:
                raise ExportError(f"history names {name}, which is neither a list nor a length of {group.key}")
            return [group]
        equal = [each for each in fitting if (each.lengths == values).all()]
        if not is_named and (len(np.unique(values)) < _SEVERAL or not equal):
            return []
        if len(np.unique(values)) == 1:  # One number may be equal by chance, as a title's length is.
            equal = [each for each in equal if each.is_meant_by(name) or self._hides(name, each)]
        if len(equal) == 1:
            return equal
        # A batch may hold anything past a length. But one that counts an empty list as 1 is the caller's to send.
        tried = equal or [each for each in fitting if not values[each.lengths == 0].any()]
        hidden = [each for each in tried if self._hides(name, each)]
        return hidden or sorted(equal, key=lambda each: each.likeness(name))[-1:]

    def lengths(self) -> dict[str, Sequence[str]]:
        found: dict[str, Sequence[str]] = {}
        grouped = {name for group in self.groups for name in group.names}
        for name in (name for name, width in self._widths.items() if width == 1 and name not in grouped):
            for group in self._measured(name):
                found[name] = [*found.get(name, ()), group.key]
                group.lengths = self._example[name].ravel().astype(np.int64)
        return found | dict(self._known.lengths)

    def masks(self) -> dict[str, Mask]:
        found = {}
        for name in filter(self._may_be_mask, self._example):
            marked = matrix(self._example[name]) != 0
            for group in sorted(self.groups, key=lambda each: each.likeness(name)):
                for marks_padding in (True, False):
                    if name != group.key and np.array_equal(marked != marks_padding, group.entries):
                        found[name] = Mask(group.key, marks_padding)
        return found

    def fillers(self, masks: dict[str, Mask]) -> dict[str, float]:
        """Raises if the model reads padding that no one value can stand for."""
        found = {}
        for group in self.groups:
            for name in (name for name in group.names if name not in masks):
                values, shape = matrix(self._example[name]), self._example[name].shape
                seen = np.unique(values[~group.entries])
                filler = float(seen[0]) if len(seen) == 1 else self._known.fillers.get(name, 0)
                repadded = np.where(group.entries, values, filler).astype(values.dtype).reshape(shape)
                if len(seen) > 1 and group.is_history and self._differ({}, {name: repadded}, TOLERANCE).any():
                    raise ExportError(
                        f"in the example, {name} has varying values where {group.key} is padded, and they change "
                        "scores. Callers send a history without its padding: pad all its lists alike, or leave "
                        f"{name} out of history="
                    )
                found[name] = filler
        return {name: filler for name, filler in found.items() if filler}


def lists_in(example: Rows, known: Lists, config: Config, score: Score) -> Lists:
    """What is `known`, and what the example adds to it. A history may name its length and its mask too."""
    reading = _Reading(example, score, known, config)
    lengths, masks = reading.lengths(), reading.masks()
    histories = [[name for name in each.names if name not in masks] for each in reading.groups if each.is_history]
    return Lists(histories, lengths, masks, known.others, reading.fillers(masks), reading.sides)


def telling_rows(example: Rows, lists: Lists, score: Score) -> Rows:
    """Those that have a score, without repeats, and with smaller ids and numbers in further rows if they are few."""
    scored = np.isfinite(score(example)).all(1)
    joined = np.concatenate([matrix(each).astype(np.float64) for each in example.values()], axis=1)
    rows = [at for at in np.sort(np.unique(joined, axis=0, return_index=True)[1]) if scored[at]] or [0]

    def varied(name: str, values: NDArray[Any], step: int) -> NDArray[Any]:
        if name in lists.lengths or name in lists.masks or values.dtype.kind == "b":
            return values
        smaller = np.where(values > step, values - step, values) if _is_whole(values) else values * (1 - step / 10)
        return np.where(values == lists.fillers.get(name, 0), values, smaller).astype(values.dtype)

    steps = range(1, FEW - len(rows) + 1)
    return {
        name: np.concatenate([each[rows], *(varied(name, each[rows[:1]], step) for step in steps)])
        for name, each in example.items()
    }
