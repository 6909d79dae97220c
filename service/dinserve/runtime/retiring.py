"""Freeing the models that a worker no longer needs. Nothing here can hold up a swap."""

import asyncio
import gc
import logging
import operator
from collections.abc import Callable

from dinserve.bundle.copies import Copies
from dinserve.scoring.model import Model

log = logging.getLogger(__name__)

_STOP_SECONDS = 10
_LOOKS_BEFORE_THAWING = 4


class Retirement:
    """Belongs to one event loop."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self._stopping: set[asyncio.Task[None]] = set()
        self._looks = 0
        """How many times in a row `free_memory` has found copies that no model needs."""

    def retire(self, model: Model) -> None:
        """No request may be using it."""
        self._stopping.add(task := asyncio.create_task(self._stop(model)))
        task.add_done_callback(self._stopping.discard)

    async def _stop(self, model: Model) -> None:
        try:
            async with asyncio.timeout(_STOP_SECONDS):
                await model.source.stop()
        except Exception as error:
            log.warning("Model %s didn't stop cleanly: %r", model.manifest.model_version, error)
        self._looks = 0

    async def free_memory(self, are_needed: Callable[[set[str]], bool]) -> None:
        """`are_needed` is given the checksums of the copies that something still refers to.

        A cycle, such as an exception's, may keep a model. The collector can't tell how much memory hangs on that, and
        passes over all that was frozen at the start, so it is called here.
        """
        in_use = await asyncio.to_thread(self._copies.free_unused)
        self._looks = 0 if are_needed(in_use) else self._looks + 1
        if self._looks == 1:
            gc.collect()
        elif self._looks == _LOOKS_BEFORE_THAWING:
            gc.unfreeze()
            gc.collect()
            gc.freeze()

    async def free_all(self, seconds_between: float) -> None:
        """When no model is left."""
        for _ in range(_LOOKS_BEFORE_THAWING + 1):
            await asyncio.sleep(seconds_between)
            await self.free_memory(operator.not_)

    async def finish(self) -> None:
        if self._stopping:
            await asyncio.wait(self._stopping, timeout=_STOP_SECONDS)
