"""What the request path knows of whoever is waiting for the reply."""

from collections.abc import Callable
from typing import NamedTuple


class Caller(NamedTuple):
    deadline: float
    """On the clock of `time.monotonic`."""
    has_left: Callable[[], bool] = bool
