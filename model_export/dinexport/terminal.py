"""Showing a command's progress and notes."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_to_the_terminal(quiet: bool = False) -> Iterator[None]:
    loggers = [logging.getLogger("dinexport"), logging.getLogger("dinserve.json_lines")]
    handler = logging.NullHandler() if quiet else logging.StreamHandler(sys.stderr)
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
