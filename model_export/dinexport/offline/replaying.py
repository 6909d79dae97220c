"""Which live updates an offline command scores each request with."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from dinserve.bundle.reader import Bundle
from dinserve.errors import UpdateError
from dinserve.rows.row_source import Entries
from dinserve.rows.update_log.replay import ReplayedSource
from dinserve.rows.vocabulary import Id

log = logging.getLogger(__name__)


class _Source(ReplayedSource):
    def __init__(self, bundle: Bundle, log: Path) -> None:
        super().__init__(bundle, log)
        catalogue = bundle.manifest.features.catalogue
        self._attributes, self._left_out = catalogue.attributes if catalogue else (), set[int]()

    def leave_out(self, attributes: Collection[str]) -> None:
        """Their nulls in a request then stay null, as where an item wasn't yet described at a row's time."""
        self._left_out = {at for at, name in enumerate(self._attributes) if name in attributes}

    async def entries(self, items: Mapping[str, Sequence[Id]]) -> tuple[Entries, Mapping[str, Collection[int]]]:
        found, lost = await super().entries(items)
        for entries in found.values() if self._left_out else ():
            entries[:] = [
                entry and [None if at in self._left_out else each for at, each in enumerate(entry)] for entry in entries
            ]
        return found, lost


class Replay:
    """By default, a logged request gets the updates that its server had, and anything else gets none."""

    def __init__(self, bundle: Bundle, update_log: Path, wanted: bool | None = None) -> None:
        """If they are `wanted`, anything else gets them all. If not, nothing gets any."""
        self.source, self._wanted = _Source(bundle, update_log), wanted
        self._version, self._has_warned = bundle.manifest.model_version, False

    def place(self, last_update: int | None) -> float:
        """Requests must come to `prepare_for` in this order."""
        return last_update if last_update is not None else float("inf") if self._wanted else 0

    def prepare_for(self, last_update: int | None, model_version: str | None) -> None:
        """The arguments are what the request log says of the reply."""
        if self._wanted is False or (last_update is None and not self._wanted):
            return
        try:
            self.source.advance_to(last_update)
        except UpdateError as error:
            if self._wanted or model_version == self._version:
                raise UpdateError(
                    f"can't apply the live updates: {error}. Name their log with --update-log, or give --no-updates"
                ) from None
            if not self._has_warned:  # A model that has yet to be published is often tried on another's requests.
                log.warning("Some requests are scored without the live updates that their server had: %s", error)
            self._has_warned = True

    def summary(self) -> list[str]:
        number = self.source.overlay.last_update
        return [f"Live updates up to {number} were applied, from {self.source.log}."] if number else []
