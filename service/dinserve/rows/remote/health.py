"""Whether Redis is worth waiting for, so that a dead one isn't waited for on every request."""

import asyncio
import logging

log = logging.getLogger(__name__)


class Health:
    """Any call may report a fault. Only the follower's next prompt answer from Redis clears it."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.fault: str | None = "Redis hasn't answered yet"
        self.changed = asyncio.Event()
        self._logged: str | None = None

    def report(self, fault: str | None) -> None:
        if fault and not self.fault:
            self.changed.set()
        self.fault = fault
        if fault != self._logged:
            self._logged = fault
            log.log(logging.WARNING if fault else logging.INFO, "%s", fault or "Redis is serving again")

    def report_failure(self, error: Exception) -> None:
        self.report(f"Redis: {str(error) or type(error).__name__}")

    def report_slow(self) -> None:
        self.report(self.fault or f"Redis didn't answer within {self.timeout * 1000:g} ms")
