"""Applying the update log offline, to score as a server did after a given update."""

from dinserve.bundle import Bundle
from dinserve.errors import UpdateError
from dinserve.overlay import Overlay
from dinserve.remote.update_log import UpdateLog
from dinserve.source import Source


class ReplayedSource(Source):
    """It only goes forward."""

    def __init__(self, bundle: Bundle, log: UpdateLog) -> None:
        super().__init__(bundle)
        version = bundle.manifest.model_version
        if not (lineage := log.lineage(version)):
            raise UpdateError(f"model {version} was never published with {log.path}, which has no updates for it")
        self._path, self._overlay = log.path, Overlay(bundle.manifest.features)
        with log.locked(to_read=True):
            self._horizon, self.last_update = log.horizon(lineage.model), log.last_number(lineage.model)
            self._start = list(log.state_at_horizon(lineage))
            self._pending = list(log.updates_after(lineage, self._horizon))[::-1]

    @property
    def overlay(self) -> Overlay:
        return self._overlay

    def advance_to(self, number: int) -> None:
        if number > self.last_update:
            raise UpdateError(f"update {number} isn't in {self._path}: name the log that holds it with --update-log")
        if 0 < number < self._horizon:
            raise UpdateError(f"{self._path} was compacted, and has the state after update {self._horizon} or later")
        while number and self._start:
            self._overlay.apply(self._start.pop(0), self._horizon)
        while self._pending and self._pending[-1].number <= number:
            logged = self._pending.pop()
            self._overlay.apply(logged.body, logged.number)
