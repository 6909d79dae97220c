"""Reading a /predict body into columns, by the rules that span several fields."""

from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from dinserve.bundle.features import Features
from dinserve.errors import InvalidRequest, RequestError, field_path
from dinserve.options import Limits
from dinserve.request.json_text import Pieces, pieces_of
from dinserve.request.pacing import pause, without_waiting
from dinserve.request.ranking import Ranking
from dinserve.request.schema import BodyValidator, too_many_candidates
from dinserve.request.sent_padding import FILLERS, SentPadding, sent_padding
from dinserve.request.timeline import Timeline
from dinserve.request.user_key import UserKeyRules

Section = dict[str, Any]
_MAX_IGNORED = 10_000
_SORTED_IN_ONE_STEP = 1000


@dataclass(slots=True)
class Request:
    count: int
    """How many candidates there are. With none, `columns` may lack features."""
    columns: dict[str, list[Any]]
    """For an input, each candidate's value, or one value for all. For a history feature, the entries kept."""
    ignored: list[str]
    doubts: list[str]
    """Reasons for `degraded` that lie in the histories, such as null lists, which may hide entries."""
    omitted: dict[str, Collection[int]]
    """The places in a column that were left to the catalogue. They hold None until it fills them."""
    sent_lengths: dict[str, int]
    """How many entries each history had, before any were cut."""
    now: float | None = None
    ranking: Ranking | None = None
    orders: dict[str, Sequence[int]] | None = None
    """For each history that had to be sorted by time: where each of its entries was sent, the cut ones too."""
    padded: dict[str, SentPadding] | None = None
    """By history, for those that look padded."""
    first: int = 0
    """Of a part of a large request: the position of its first candidate in the whole."""
    user_key: str | None = None
    maps_to_recall: list[str] | None = None
    """None unless it is left to the event store, which then supplies these maps and every history."""
    under_user: Collection[str] = ()
    """For /explain: the features that were sent there."""
    model: str | list[str] | None = None
    joint_ranking: Ranking | None = None
    """In place of `ranking` if `model` is a list. It is of them all, so each model can read the body on its own."""


class RequestParser:
    def __init__(self, features: Features, limits: Limits) -> None:
        self._limits, self._outputs = limits, features.output_names
        self._validate = BodyValidator(features, limits)
        self._inputs = dict.fromkeys(feature.name for feature in features.sent_inputs)
        self._optional = {name for targets in features.from_catalogue.values() for name in targets}
        self._user = [name for name in features.user if name in self._inputs and name not in self._optional]
        self._histories = [(each.name, each.list_names, each.max_length, each.kept_part) for each in features.histories]
        self._timelines = {each.name: Timeline(each, features.seen) for each in features.histories if each.times}
        self._cut_is_unknown = {each.name for each in features.histories if not each.keeps}
        self._user_key = UserKeyRules(features)
        self._filler_runs = features.seen.filler_runs
        self._history_features = {name for each in features.histories for name in each.list_names}

    def __call__(self, body: bytes | dict[str, Any]) -> Request:
        return without_waiting(self._read(self._validate(body)))

    def read(self, body: bytes | dict[str, Any]) -> Awaitable[Request]:
        """On an event loop, where sorting long histories may take several steps."""
        return self._read(self._validate(body))

    async def read_large(self, body: dict[str, Any]) -> Request:
        """Of a body whose long lists are `Pieces`."""
        made: list[Pieces] = []
        try:
            return await self._read(await self._validate.in_steps(body, made))
        except RequestError:
            for each in made:
                await each.discard()
            raise

    async def _read(self, sections: Section) -> Request:
        user, history, candidates = (sections.get("user") or {}, sections.get("history"), sections["candidates"])
        request = Request(0, {}, [], ["null:history"] if history is None and "history" in sections else [], {}, {})
        if isinstance(candidates, list):
            request.count, candidates = len(candidates), await self._transpose(request, candidates)
        else:
            request.count = self._count(candidates)

        request.under_user = user
        for name, value in user.items():
            if name not in self._inputs:
                self._ignore(request, "user", name)
            elif name in candidates:
                raise InvalidRequest("also sent under candidates; expected it in one place", f"user.{name}")
            else:
                request.columns[name] = [value]
        for name, values in candidates.items():
            if name in self._inputs:
                request.columns[name] = [None] if values is None else values
            else:
                self._ignore(request, "candidates", name)
        for name in filter(candidates.get, self._user):  # A value that every candidate repeats is looked up once.
            values = candidates[name]
            if not isinstance(values, Pieces) and values.count(values[0]) == len(values):
                request.columns[name] = values[:1]
        if self._timelines:
            request.now = sections.get("now")
        if sections.get("user_key") is not None:
            self._read_user_key(request, sections)
        if request.count and len(request.columns) < len(self._inputs):
            for name in self._inputs:
                if name not in request.columns:
                    if name not in self._optional:
                        raise InvalidRequest("missing; expected it under user or candidates", name)
                    request.columns[name], request.omitted[name] = [None], range(request.count)

        if request.maps_to_recall is None:
            await self._read_history(request, history or {})
        request.model = sections.get("model")
        if isinstance(request.model, list):
            request.joint_ranking = Ranking.asked_for(sections)
        elif "bids" in sections or "top_k" in sections or "powers" in sections:
            request.ranking = Ranking.asked_for(sections)
            if request.ranking:
                request.ranking.check(request.count, self._outputs)
        if request.ignored:
            request.ignored = list(dict.fromkeys(request.ignored))
        return request

    def _read_user_key(self, request: Request, sections: Section) -> None:
        request.user_key, rules = str(sections["user_key"]), self._user_key
        rules.fill_user_id(request.user_key, request.columns)
        if sections.get("history") is not None:
            return
        maps = [name for name in rules.maps() if name not in request.columns]
        if maps or self._histories:
            request.maps_to_recall, request.now, request.doubts = maps, rules.now(sections.get("now")), []
            request.columns |= {name: [None] for name in maps}
            request.sent_lengths = {title: max_length for title, _, max_length, _ in self._histories}  # At most

    def _ignore(self, request: Request, section: str, name: str) -> None:
        """A feature that the model does use is never ignored for being in the wrong place."""
        if name in self._history_features:
            raise InvalidRequest("a history feature; expected it under history", f"{section}.{name}")
        if name in self._inputs:
            raise InvalidRequest("not a history feature; expected it under user or candidates", f"history.{name}")
        request.ignored.append(name)
        if len(request.ignored) > _MAX_IGNORED:
            raise _too_many_ignored(section)

    async def _transpose(self, request: Request, rows: list[Section]) -> Section:
        names: set[str] = set()
        is_long = isinstance(rows, Pieces)
        for piece in pieces_of(rows):
            names.update(*piece)
            if len(names) > len(self._inputs) + _MAX_IGNORED:
                raise _too_many_ignored("candidates")
            if is_long:
                await pause()
        columns: Section = dict.fromkeys(sorted(names))
        for name in filter(columns.__contains__, self._inputs):
            try:
                columns[name] = [row[name] for row in rows]
            except KeyError:
                positions = [position for position, row in enumerate(rows) if name not in row]
                if name not in self._optional:
                    field = field_path("candidates", positions[0], name)
                    raise InvalidRequest("missing; expected it in every candidate, null if not known", field) from None
                columns[name], request.omitted[name] = [row.get(name) for row in rows], set(positions)
            if is_long:
                await pause()
        return columns

    def _count(self, columns: Section) -> int:
        lists = {name: each for name, each in columns.items() if name in self._inputs and each is not None}
        # Features that the model doesn't use say how many candidates there are only if nothing else does.
        lists = lists or {name: each for name, each in columns.items() if isinstance(each, list)}
        if columns and not lists:
            raise InvalidRequest("expected a list with a value for each candidate", f"candidates.{min(columns)}")
        count = _common_length("candidates", lists)
        if count > self._limits.max_candidates:
            raise too_many_candidates(self._limits.max_candidates, "candidates")
        return count

    async def _read_history(self, request: Request, history: Section) -> None:
        new_user = True
        for name, values in history.items():
            if name not in self._history_features:
                self._ignore(request, "history", name)
            new_user = new_user and values == []
        for title, names, max_length, kept in self._histories:
            lists = {}
            for name in names:
                if (values := history.get(name)) is not None:
                    lists[name] = values
                elif name not in history and not new_user:
                    if name not in self._optional:
                        raise InvalidRequest("missing; expected it unless the history is empty", f"history.{name}")
                    request.omitted[name] = range(max_length)
            length = request.sent_lengths[title] = _common_length("history", lists)
            if (ids := lists.get(names[0])) and (ids[-1] in FILLERS or ids[0] in FILLERS):
                self._look_for_padding(request, title, ids, max_length)
            if length > max_length and title in self._cut_is_unknown:
                request.doubts.append(f"cut:{names[0]}")
            if length and title in self._timelines:
                lists = self._in_order_of_time(request, title, lists, kept)
                if length > _SORTED_IN_ONE_STEP:
                    await pause()
            for name in names:
                request.columns[name] = (lists.get(name) or [None] * length)[kept]
            if not lists:
                request.doubts += [f"null:{name}" for name in names if name in history]

    def _look_for_padding(self, request: Request, title: str, ids: list[Any], max_length: int) -> None:
        if padding := sent_padding(ids, max_length, self._filler_runs.get(title, 0)):
            request.padded = (request.padded or {}) | {title: padding}

    def _in_order_of_time(self, request: Request, title: str, lists: Section, kept: slice) -> Section:
        if request.now is None:
            raise InvalidRequest("missing; expected the current Unix time in seconds", "now")
        timeline = self._timelines[title]
        if order := timeline.order(lists):
            request.orders = (request.orders or {}) | {title: order}
            lists = {name: [values[place] for place in order] for name, values in lists.items()}
        request.doubts += timeline.doubts(lists.get(timeline.name, [None]), kept, request.now)
        return lists


def _too_many_ignored(section: str) -> InvalidRequest:
    return InvalidRequest(f"has more than {_MAX_IGNORED} features that the model doesn't use", section)


def _common_length(section: str, lists: Section) -> int:
    first, length = None, 0
    for name, values in lists.items():
        if first is None:
            first, length = name, len(values)
        elif len(values) != length:
            raise InvalidRequest(f"expected {length} values, as in {first}, got {len(values)}", f"{section}.{name}")
    return length
