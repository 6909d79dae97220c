"""Showing a command's progress and notes."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_to_the_terminal(quiet: bool = False, repeats: bool = True) -> Iterator[None]:
    loggers = [logging.getLogger("dinexport"), logging.getLogger("dinserve.json_lines")]
    handler = logging.NullHandler() if quiet else logging.StreamHandler(sys.stderr)
    if not repeats:
        said: dict[str, logging.LogRecord] = {}
        handler.addFilter(lambda record: said.setdefault(record.getMessage(), record) is record)
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
