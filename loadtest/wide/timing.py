"""A request's cost on a busy server."""

import statistics
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

from loadtest.benchmarks.contenders import BASELINE, OURS, Contender, check_same_scores
from loadtest.benchmarks.interfaces import Body
from loadtest.benchmarks.reporting import figure, ratio
from loadtest.traffic.driver import seconds_each

_ROUNDS, _ROUND_SECONDS, _MOST_DISTINCT = 5, 0.12, 100


class Cost(NamedTuple):
    milliseconds: float
    gain: float | None = None
    """Over the baseline"""

    def __str__(self) -> str:
        return figure(self.milliseconds) + (f" ({self.gain:.1f}x)" if self.gain else "")


def _round(contender: Contender, draw: Callable[[], Body]) -> Callable[[], float]:
    """Warms the server, and sizes a round for it."""
    messages = contender.messages([draw()])
    seconds = min(seconds_each(contender.server, messages) for _ in range(2))
    count = max(1, round(_ROUND_SECONDS / seconds))
    messages += contender.messages([draw() for _ in range(min(count, _MOST_DISTINCT) - 1)])
    count = max(1, round(_ROUND_SECONDS / seconds_each(contender.server, messages)))
    return partial(seconds_each, contender.server, list(islice(cycle(messages), count)))


def cost(servers: Mapping[str, Contender], draw: Callable[[], Body]) -> Cost:
    check_same_scores(servers, [draw()])
    rounds = {name: _round(each, draw) for name, each in servers.items()}
    seconds = dict(
        zip(rounds, zip(*([each() for each in rounds.values()] for _ in range(_ROUNDS)), strict=True), strict=True)
    )
    gain = ratio(seconds[BASELINE], seconds[OURS]) if BASELINE in servers else None
    return Cost(1000 * statistics.median(seconds[OURS]), gain)
