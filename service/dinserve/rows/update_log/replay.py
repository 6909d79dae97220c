"""Applying the update log offline, to score as a server did after a given update."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dinserve.bundle.reader import Bundle
from dinserve.errors import BundleError, UpdateError
from dinserve.rows.overlay import Overlay
from dinserve.rows.row_source import Source
from dinserve.rows.update_log.changes import Logged
from dinserve.rows.update_log.log_file import opened_log


class _Unapplied(NamedTuple):
    horizon: int
    last: int
    state_at_horizon: list[dict[str, Any]]
    updates: list[Logged]
    """The last first."""


class ReplayedSource(Source):
    """It starts as the model was exported, and only goes forward. The log isn't opened until it is needed."""

    def __init__(self, bundle: Bundle, log: Path) -> None:
        if bundle.manifest.left_out:
            raise BundleError(f"{bundle.path} is a thin bundle, whose rows are in Redis: name the full one")
        super().__init__(bundle)
        self.log, self._version, self._overlay = log, bundle.manifest.model_version, Overlay(bundle.manifest.features)

    @property
    def overlay(self) -> Overlay:
        return self._overlay

    @cached_property
    def _unapplied(self) -> _Unapplied | None:
        with opened_log(self.log) as log, log.locked(to_read=True):
            if not (lineage := log.lineage(self._version)):
                return None
            horizon, last = log.horizon(lineage.model), log.last_number(lineage.model)
            later = list(log.updates_after(lineage, horizon))
            return _Unapplied(horizon, last, list(log.state_at_horizon(lineage)), later[::-1])

    def advance_to(self, number: int | None) -> None:
        """None is the last update that there is."""
        if number == self._overlay.last_update:
            return
        if not (unapplied := self._unapplied):
            problem = f"doesn't know model {self._version}" if self.log.exists() else "isn't there"
            raise UpdateError(f"the update log {self.log} {problem}")
        horizon, last, state, updates = unapplied
        if (number := last if number is None else number) > last:
            raise UpdateError(f"update {number} isn't among this model's in {self.log}")
        if number < horizon:
            raise UpdateError(f"{self.log} has been compacted, and can give no state before update {horizon}")
        while state:
            self._overlay.apply(state.pop(0), horizon)
        while updates and updates[-1].number <= number:
            logged = updates.pop()
            self._overlay.apply(logged.body, logged.number)
