"""What the request path knows of whoever is waiting for the reply."""

from collections.abc import Callable
from typing import NamedTuple


class Caller(NamedTuple):
    deadline: float
    """On the clock of `time.monotonic`."""
    has_left: Callable[[], bool] = bool
    is_alone: bool = False
    """The worker has no other request in hand, so none is worth waiting a turn of the loop for."""
    is_new: bool = False
    """This is the first request of its connection."""
