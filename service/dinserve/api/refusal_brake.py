"""Keeping refusals from taking the core that scoring needs.

A refusal is cheap, but callers that retry it at once can ask for so many that nothing else gets done. They can't retry
before they have their answer, so in such a storm the answers are held back. The requests are still read at once, and
each has its chance with its whole deadline.
"""

import time

_LONGEST_READ = 0.01  # A longer one was a stall of the whole process.
_LONGEST_PARSE = 0.002  # Longer ones were sliced, and the rest of their time may have been others'.
_REFUSALS_IN_A_CONNECTION = 3  # Opening and closing one costs about as much as so many.
_STORM_SHARE, _STORM_SECONDS = 0.25, 0.03  # A storm begins when refusals have taken this much more than that share.
_BRAKING_SECONDS = 2
_BRAKED_SHARE = 0.06
_LONGEST_DELAY = 10


class RefusalBrake:
    """It begins at a higher share than it then allows.

    Callers that keep to a schedule aren't slowed by it, and only open more connections, so it spares them while it can.
    """

    def __init__(self) -> None:
        self._excess = self._charged_at = self._braking_until = self._next_turn = self._last_cost = 0.0

    def delay(self, http_seconds: float, parsing_seconds: float = 0) -> float:
        """For one refusal. Its cost is timed, since that differs severalfold between machines.

        Each time is about half of its kind: HTTP's lacks the loop's and the application's, and parsing's the look-up.
        """
        self._last_cost = 2 * min(http_seconds, _LONGEST_READ)
        return self._charge(self._last_cost + 2 * min(parsing_seconds, _LONGEST_PARSE))

    def note_closed(self) -> None:
        """A refused caller closed its connection, and so its retry will need a new one."""
        self._charge(_REFUSALS_IN_A_CONNECTION * self._last_cost)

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
