"""Lists that a caller has padded, as a framework would want them. The server would take the padding for entries."""

from typing import Any, NamedTuple

from dinserve.bundle.padding import Padding

NO_ID = frozenset((0, "0", ""))
FILLERS = NO_ID | {-1, "-1"}
"""What lists get padded with. Callers also send -1 for an id that they don't know."""


class SentPadding(NamedTuple):
    filler: Any
    side: Padding
    entries: int


def sent_padding(ids: list[Any], max_length: int, usual_run: int = 0) -> SentPadding | None:
    """A run of one filler at an end: two or more, or one that completes `max_length`, and more than is usual."""
    sides: tuple[tuple[Padding, list[Any]], ...] = (("right", ids[::-1]), ("left", ids))
    for side, inwards in sides:
        if inwards[0] in FILLERS:
            run = next((place for place, each in enumerate(inwards) if each != inwards[0]), len(ids))
            if run > usual_run and (run > 1 or len(ids) == max_length > 1):
                return SentPadding(inwards[0], side, run)
    return None
