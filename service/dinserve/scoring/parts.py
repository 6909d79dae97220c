"""Dividing a request's candidates into parts that are each quick to look up and assemble, and joining them."""

from dataclasses import replace
from typing import Any

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Features
from dinserve.bundle.job import Job
from dinserve.bundle.layout import Layout
from dinserve.errors import TooManyCandidates
from dinserve.request.pacing import STEP_VALUES, is_paced, pause, weighed_steps
from dinserve.request.parsing import Request
from dinserve.scoring.assembly import Assembled

_LEFT_WHOLE = 2 * STEP_VALUES
_PARSED_PER_VALUE = 10  # An entry of the catalogue is parsed whole, which is so much quicker than using its values.
_COPIED_PER_VALUE = 20  # Copying a user row's floats is so much quicker than handling a value.
_MOST_USER_BYTES = 2**29  # Each candidate that has a user row of its own has an own graph's padded histories in it.
_USUAL_HITS = 100  # For a map that the catalogue will supply


class Divider:
    def __init__(self, features: Features) -> None:
        self._histories = [each.name for each in features.history_lists]
        self._supplied = {name for targets in features.from_catalogue.values() for name in targets}
        self._maps = [each.name for each in features.inputs if each.kind == "map"]
        self._widths = {
            each.name: getattr(each, "max_length", getattr(each, "width", 1)) for each in features.inputs
        } | dict.fromkeys(self._supplied.intersection(self._maps), _USUAL_HITS)
        self._nested = [
            each.name
            for each in features.sent_inputs
            if each.kind not in ("id", "dense") or self._widths[each.name] > 1
        ]
        self._attributes = features.catalogue.attributes if features.catalogue else ()
        self._entry_values = sum(self._widths[name] for name in self._attributes) // _PARSED_PER_VALUE
        self._user = [each.name for each in features.sent_inputs if each.name in features.user]
        self._user_width = Layout.of(features).user_width
        self._user_row_values = self._user_width // _COPIED_PER_VALUE
        self.values_per_candidate = sum(self._widths.values())
        """At most, but for maps."""

    def history_values(self, request: Request) -> int:
        return sum(len(request.columns[name]) for name in self._histories)

    def is_shared(self, request: Request, name: str) -> bool:
        """Whether all the candidates have one value, which the catalogue won't replace."""
        column = request.columns[name]
        return len(column) == 1 and (column[0] is not None or name not in self._supplied)

    def steps(self, request: Request) -> list[slice]:
        """None if it is small, or if no event loop is waiting."""
        may_be_large = request.count * (self.values_per_candidate + self._user_row_values) > _LEFT_WHOLE
        if not (may_be_large or (self._maps and any(len(request.columns[name]) > 1 for name in self._maps))):
            return []
        reads_entries = any(None in request.columns.get(name, ()) for name in self._attributes)
        values = np.full(request.count, len(self._widths) + self._entry_values * reads_entries)
        if is_paced() and (differing := [name for name in self._user if not self.is_shared(request, name)]):
            if request.count > (most := _MOST_USER_BYTES // (4 * self._user_width)):
                message = f"over the limit of {most} candidates that are each sent this feature of the user"
                raise TooManyCandidates(f"{message}; send it under user, in a request for each user", differing[0])
            values += self._user_row_values
        shared = self.history_values(request)
        for name in self._nested:
            column, if_null = request.columns[name], self._widths[name]
            if not self.is_shared(request, name):
                values += [if_null if each is None else len(each) for each in column]
            elif name not in self._maps:
                shared += min(len(column[0] or ()), if_null)
        most = max(STEP_VALUES, shared)  # Each part looks the shared values up again.
        return weighed_steps(values, most) if values.sum() > 2 * most and is_paced() else []

    def take(self, request: Request, step: slice) -> Request:
        """The values are moved out of the request, so that they are freed a part at a time."""
        count, columns, omitted = step.stop - step.start, dict(request.columns), dict(request.omitted)
        for name in columns.keys() & self._widths.keys():
            if len(column := columns[name]) > 1:
                emptied: list[Any] = [None] * count
                columns[name], column[step] = column[step], emptied
                if places := omitted.get(name):
                    omitted[name] = {place for place in range(count) if step.start + place in places}
        return replace(request, count=count, columns=columns, omitted=omitted, first=step.start)


async def joined(parts: list[Assembled], steps: list[slice]) -> Assembled:
    """Jobs that share all but their candidates become one, as the whole request would have made them."""
    groups: dict[tuple[bytes, ...], list[tuple[Job, Ints]]] = {}
    for part, step in zip(parts, steps, strict=True):
        places = np.arange(step.start, step.stop) if part.order is None else step.start + part.order
        for job in part.jobs:
            own, places = places[: len(job.inputs)], places[len(job.inputs) :]
            shared = (job.user, *job.histories) if len(job.user) == 1 else job.histories
            groups.setdefault(tuple(each.tobytes() for each in shared), []).append((job, own))
        await pause()
    jobs = []
    for group in groups.values():
        first = group[0][0]
        user = first.user if len(first.user) == 1 else await _stacked([job.user for job, _ in group])
        jobs.append(Job(await _stacked([job.inputs for job, _ in group]), first.histories, user))
    return Assembled(jobs, np.concatenate([own for group in groups.values() for _, own in group]))


async def _stacked(parts: list[Floats]) -> Floats:
    rows, start = np.empty((sum(map(len, parts)), parts[0].shape[1]), np.float32), 0
    for part in parts:
        rows[start : (start := start + len(part))] = part
        await pause()
    return rows
