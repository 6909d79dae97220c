"""Keeping refusals from taking the core that scoring needs.

A refusal is cheap, but callers that retry it at once can ask for so many that nothing else gets done. They can't retry
before they have their answer, so in such a storm the answers are held back. The requests are still read at once, and
each has its chance with its whole deadline.
"""

import time

_REPLY_SECONDS, _CONNECTION_SECONDS, _BYTE_SECONDS = 50e-6, 150e-6, 1e-9  # Roughly what HTTP alone costs a core
_LONGEST_PARSE = 0.002  # Longer ones were sliced, and the rest of their time may have been others'.
_STORM_SHARE, _STORM_SECONDS = 0.25, 0.03  # A storm begins when refusals have taken this much more than that share.
_BRAKING_SECONDS = 2
_BRAKED_SHARE = 0.06
_LONGEST_DELAY = 3


class RefusalBrake:
    """It begins at a higher share than it then allows.

    Callers that keep to a schedule aren't slowed by it, and only open more connections, so it spares them while it can.
    """

    def __init__(self) -> None:
        self._excess = self._charged_at = self._braking_until = self._next_turn = 0.0

    def delay(self, body_bytes: int = 0, parsing_seconds: float = 0) -> float:
        """For one refusal. A request that was parsed has had its ids looked up too, which takes about as long."""
        return self._charge(_REPLY_SECONDS + body_bytes * _BYTE_SECONDS + 2 * min(parsing_seconds, _LONGEST_PARSE))

    def note_closed(self) -> None:
        """A refused caller closed its connection, and so its retry will need a new one."""
        self._charge(_CONNECTION_SECONDS)

    def _charge(self, seconds: float) -> float:
        now = time.monotonic()
        self._excess = max(self._excess - _STORM_SHARE * (now - self._charged_at), 0) + seconds
        self._charged_at = now
        if self._excess > _STORM_SECONDS:
            self._excess, self._braking_until = _STORM_SECONDS, now + _BRAKING_SECONDS
        if now >= self._braking_until:
            return 0
        self._excess = max(self._excess, 0.8 * _STORM_SECONDS)  # A storm that goes on is soon noticed again.
        turn = max(self._next_turn, now)
        self._next_turn = min(turn + seconds / _BRAKED_SHARE, now + _LONGEST_DELAY)
        return turn - now
