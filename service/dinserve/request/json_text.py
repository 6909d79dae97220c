"""A body's JSON: what no schema checks, and reading or writing a large one a piece at a time."""

import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from dinserve.errors import InvalidRequest, TooManyCandidates
from dinserve.kernels.json_scans import needs_a_closer_look, next_cut
from dinserve.options import Limits
from dinserve.request.pacing import even_steps, pause

SMALL_BYTES = 256 * 1024
"""Up to this size, a text is parsed and validated in one step."""
MAX_KEYS = 100_000
MAX_DIGITS = 100  # A 256-bit hash has 78. Reading or writing an integer takes time by the square of its length.
_PIECE_BYTES = 48 * 1024
_MAX_CONTAINERS_PER_CANDIDATE = 30  # Parsing costs hundreds of bytes for each list or object, however empty.
_DEEPEST = 1025  # More than the parsers take
_CONTINUED = "continued from the last piece"
_OPENINGS = {ord("["): b"[", ord("{"): b'{"%b":' % _CONTINUED.encode()}
_CLOSINGS = {ord("["): b"]", ord("{"): b"}"}
_PLACE = re.compile(r"(:| at) line \d+ column \d+.*")


class Pieces(list[Any]):
    """A list that is too long for one step, and so knows the steps that it was made in."""

    def __init__(self, first: Iterable[Any] = ()) -> None:
        super().__init__(first)
        self._ends = [0, len(self)]

    def add(self, piece: Iterable[Any]) -> None:
        self.extend(piece)
        self._ends.append(len(self))

    async def discard(self) -> None:
        """Even freeing millions of values takes too long for one step."""
        while self._ends:
            del self[self._ends.pop() :]
            await pause()

    def steps(self) -> Iterator[slice]:
        """None is empty. An item that is itself in pieces has a step of its own."""
        for start, end in pairwise(self._ends):
            last = end - (start < end and isinstance(self[end - 1], Pieces))
            yield from (slice(*each) for each in ((start, last), (last, end)) if each[0] < each[1])


def pieces_of(values: list[Any]) -> Iterable[list[Any]]:
    return map(values.__getitem__, values.steps()) if isinstance(values, Pieces) else (values,)


def _repeated(key: str) -> InvalidRequest:
    return InvalidRequest("sent twice in one object; expected each key once", key)


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise _repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])


def _refuse_long(integer: str) -> None:
    if (digits := len(integer.lstrip("-"))) > MAX_DIGITS:
        message = f"the integer {integer[:20]}... has {digits} digits; expected at most {MAX_DIGITS}"
        raise InvalidRequest(f"{message}, and a longer id as text", "body")


def check_text(text: bytes, has_keys: bool = True) -> None:
    """Of valid JSON. Its parsers keep the last value of a key that comes twice, and say nothing."""
    if needs_a_closer_look(text, has_keys, MAX_DIGITS):
        try:
            json.loads(text, object_pairs_hook=_refuse_repeats, parse_int=_refuse_long, parse_float=bool)
        except RecursionError:
            raise InvalidRequest("nested too deeply", "body") from None


def parse_whole(text: bytes, loads: Callable[[bytes], Any]) -> Any:
    try:
        parsed = loads(text)
    except ValueError as error:
        raise InvalidRequest(f"expected JSON: {error}", "body") from None
    check_text(text)
    return parsed


class _Document:
    """Each piece is parsed as JSON of its own, inside brackets that stand for those which are open at its ends."""

    def __init__(self, text: bytes, loads: Callable[[bytes], Any], limits: Limits) -> None:
        self._text, self._loads, self._limits = text, loads, limits
        self._brackets, self._containers = np.zeros(_DEEPEST, np.int64), 0
        self._holder: list[Any] = []
        self._open: list[Any] = []
        """The lists and objects that the last piece ended in, from the outermost on."""
        self._added: list[tuple[Any, int]] = []
        """Each time that one of those grew: which, and its length before."""

    async def parse(self) -> Any:
        start = 0
        while start < len(self._text):
            start = self._read_piece(start)
            await pause()
        return self._holder[0]

    def _read_piece(self, start: int) -> int:
        opening = b"".join(map(_OPENINGS.__getitem__, self._brackets[: len(self._open)].tolist())) + b"0" * bool(start)
        end, depth, containers, keys = next_cut(self._text, start, _PIECE_BYTES, self._brackets, len(self._open))
        self._count(containers)
        closing = map(_CLOSINGS.__getitem__, self._brackets[:depth][::-1].tolist())
        text = b"".join((opening, memoryview(self._text)[start:end], *closing))
        try:
            piece = self._loads(text)
        except ValueError as error:
            problem = _PLACE.sub("", str(error))
            raise InvalidRequest(f"expected JSON: {problem}, between bytes {start} and {end}", "body") from None
        check_text(text, keys > 0)
        if start:
            self._merge(piece, start)
        else:
            self._holder.append(piece)
        self._follow_last_items(depth)
        return end

    def _count(self, containers: int) -> None:
        self._containers += containers
        candidates = self._limits.max_candidates
        if self._containers > (allowed := _MAX_CONTAINERS_PER_CANDIDATE * max(candidates, Limits.max_candidates)):
            message = f"over the limit of {allowed} lists and objects, for at most {candidates} candidates"
            raise TooManyCandidates(message, "body")

    def _merge(self, piece: Any, start: int) -> None:
        for container in self._open:
            rest, piece = piece, piece.pop(0 if isinstance(piece, list) else _CONTINUED)
            if not rest:
                continue
            if not container:
                raise InvalidRequest(f"expected JSON: a comma after no value, at byte {start}", "body")
            self._added.append((container, len(container)))
            if isinstance(container, Pieces):
                container.add(rest)
                continue
            if not container.keys().isdisjoint(rest.keys()):
                raise _repeated(next(key for key in rest if key in container))
            container.update(rest)
            if len(container) > MAX_KEYS:
                raise InvalidRequest(f"an object has more than {MAX_KEYS} keys", "body")

    def _follow_last_items(self, depth: int) -> None:
        container: Any = self._holder
        self._open = []
        for _ in range(depth):
            last = -1 if isinstance(container, list) else next(reversed(container))
            if type(container[last]) is list:
                container[last] = Pieces(container[last])
            self._open.append(container := container[last])

    async def discard(self) -> None:
        while self._added:
            container, length = self._added.pop()
            if isinstance(container, list):
                del container[length:]
            while len(container) > length:
                container.popitem()
            await pause()


@asynccontextmanager
async def parsed_in_pieces(text: bytes, loads: Callable[[bytes], Any], limits: Limits) -> AsyncIterator[Any]:
    """What `parse_whole` gives, except that a list which spans pieces is `Pieces`. Any plain list is thus short.

    Lists and objects that span pieces are good only within the block, and are then taken apart in steps.
    """
    document = _Document(text, loads, limits)
    try:
        yield await document.parse()
    finally:
        await document.discard()


async def to_json_in_steps(value: Any, dumps: Callable[[Any], bytes]) -> bytes:
    """For objects of lists, where a list that isn't `Pieces` has only short items."""
    texts: list[bytes] = []

    async def write(value: Any) -> None:
        if isinstance(value, dict) and value:
            for place, (key, each) in enumerate(value.items()):
                texts.append(b"%b%b:" % (b"," if place else b"{", dumps(key)))
                await write(each)
            texts.append(b"}")
        elif isinstance(value, list) and value:
            for step in value.steps() if isinstance(value, Pieces) else even_steps(len(value)):
                texts.append(b"%b%b" % (b"," if step.start else b"[", dumps(value[step])[1:-1]))
                await pause()
            texts.append(b"]")
        else:
            texts.append(dumps(value))

    await write(value)
    return b"".join(texts)
