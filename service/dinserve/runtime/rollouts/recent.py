"""A few of the requests that a model has had lately, in memory, for the gate."""

import time
from collections import deque
from collections.abc import Hashable, Iterable
from itertools import islice
from typing import Any, NamedTuple, Self

from dinserve.request.json_text import SMALL_BYTES
from dinserve.rows.hiding import IsErased
from dinserve.runtime.rollouts.users import user_in

_KEPT, _KINDS = 48, 16
_SECONDS_BETWEEN = 0.1
KEPT_SECONDS = 300
_MOST_NAMES, _LONGEST_NAME = 2000, 256


class Tensors(NamedTuple):
    """What is kept of a standard protocol's request."""

    names: frozenset[str]
    are_typed: bool

    @classmethod
    def named(cls, names: Iterable[str], are_typed: bool) -> Self:
        return cls(frozenset(each for each in islice(names, _MOST_NAMES) if len(each) <= _LONGEST_NAME), are_typed)


Body = bytes | dict[str, Any] | Tensors
_Kept = tuple[float, Body]


class Recent:
    """An even sample, and the last request of each kind, so that a rare caller isn't missed among the busy ones."""

    def __init__(self, is_erased: IsErased | None) -> None:
        self._is_erased = is_erased
        self._sample = deque[_Kept](maxlen=_KEPT)
        self._kinds: dict[Hashable, _Kept] = {}
        self._users: dict[float, str | None] = {}
        self._next_at = 0.0

    def keep(self, body: Body, now: float, kind: Hashable = None) -> None:
        if len(body) > SMALL_BYTES:
            return
        if kind is not None and (kind in self._kinds or len(self._kinds) < _KINDS):
            self._kinds[kind] = now, body
        if now >= self._next_at:
            self._sample.append((now, body))
            self._next_at = now + _SECONDS_BETWEEN * (len(self._sample) == _KEPT)

    def bodies(self) -> list[Body]:
        return list({id(body): body for _, body in (*self._sample, *self._kinds.values())}.values())

    def forget(self, user_id: str | None) -> None:
        """Those that are old, or of a user who has been erased. `user_id` is the model's feature for that."""
        oldest, kept = time.monotonic() - KEPT_SECONDS, (*self._sample, *self._kinds.values())
        gone = {when for when, _ in kept if when < oldest}
        if is_erased := self._is_erased:
            known, bodies = self._users, [(when, body) for when, body in kept if not isinstance(body, Tensors)]
            self._users = {when: known[when] if when in known else user_in(body, user_id) for when, body in bodies}
            gone.update(when for when, user in self._users.items() if is_erased(user))
        if gone:
            self._sample = deque((each for each in self._sample if each[0] not in gone), _KEPT)
            self._kinds = {kind: each for kind, each in self._kinds.items() if each[0] not in gone}
