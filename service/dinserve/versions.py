"""Which model versions a worker has loaded: it follows the folder, and swaps without a pause."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from dinserve.errors import BundleError, Conflict, DinserveError, Unavailable, UnknownVersion
from dinserve.loading import load_model
from dinserve.metrics import Metrics
from dinserve.model import Model
from dinserve.settings import Settings
from dinserve.version_folder import Fingerprint, VersionFolder, mapped_file_was_written

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_RETRY_SECONDS = 2.0  # After a refusal, unless the files change sooner. It doubles, up to a minute.


@dataclass(slots=True, eq=False)
class Version:
    name: str
    fingerprint: Fingerprint
    model: Model
    in_flight: int = 0
    damage: str | None = None
    """Why its scores can no longer be trusted."""
    reported: dict[tuple[str, str], int] = field(default_factory=dict)
    """Its caches' counts that are already in the metrics."""

    def __enter__(self) -> Model:
        if self.damage:
            raise Unavailable(self.damage)
        self.in_flight += 1
        return self.model

    def __exit__(self, *exception: object) -> None:
        self.in_flight -= 1


class Refusal(NamedTuple):
    reason: str
    fingerprint: Fingerprint
    retry_at: float
    wait: float


class Versions:
    """Belongs to one event loop."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self.folder = VersionFolder(settings.bundle)
        self.loaded: list[Version] = []
        """The current one first."""
        self.refused: dict[str, Refusal] = {}
        self._retiring: list[Version] = []
        self._changing = asyncio.Lock()

    def named(self, name: str | None) -> Version:
        """By its folder's name or its model version. None is the current one."""
        if name is None:
            return self.loaded[0]
        for version in self.loaded:
            if name in (version.name, version.model.manifest.model_version):
                return version
        choices = ", ".join(f"{each.model.manifest.model_version} ({each.name})" for each in self.loaded)
        raise UnknownVersion(f"expected a loaded version: {choices}", "model_version")

    async def start(self) -> None:
        await self._follow()
        if not self.loaded:
            reasons = [refusal.reason for refusal in self.refused.values()]
            raise BundleError("; ".join(reasons) or f"{self._settings.bundle} is not a bundle, and holds none")

    async def watch(self) -> None:
        problem = None
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                async with self._changing:
                    await self._follow()
                problem = None
            except Exception as error:  # Whatever it is, what is loaded keeps serving.
                if problem != (problem := str(error)):
                    log.error("Can't follow the folder of versions: %s", problem)
            await self._release([each for each in self._retiring if not each.in_flight])

    async def stop(self) -> None:
        self._retiring += self.loaded
        await self._release(list(self._retiring))

    async def pin(self, name: str | None) -> None:
        """Tells the other workers only once this one has loaded it."""
        if self.folder.is_one_bundle:
            raise Conflict("pinning needs a folder of bundles, and this server has a single bundle")
        async with self._changing:
            if name is not None:
                name = next((each.name for each in self.loaded if each.model.manifest.model_version == name), name)
                if name not in self.folder.names():
                    raise UnknownVersion(f"expected one of {', '.join(self.folder.names())}", "version")
                self.refused.pop(name, None)
                if not (version := await self._get(name, insist=True)):
                    raise Conflict(f"{name} was refused: {self.refused[name].reason}")
                if version not in self.loaded:
                    self.loaded.append(version)
            try:
                self.folder.pin(name)
            except OSError as error:
                raise Conflict(f"can't write the pin in the folder of versions: {error.strerror}") from None
            await self._follow()

    async def roll_back(self) -> None:
        """Pins the highest version below the current one that loads."""
        async with self._changing:
            await self._follow()  # Other workers may be ahead of this one.
        current = self.loaded[0].name
        for name in self.folder.names_below(current):
            if await self._try_pin(name):
                return
        raise Conflict(f"there is no working version below {current}")

    async def _try_pin(self, name: str) -> bool:
        try:
            await self.pin(name)
        except Conflict:
            if name not in self.refused:
                raise
        return name not in self.refused

    async def _follow(self) -> None:
        pinned, names = await asyncio.to_thread(lambda: (self.folder.pinned(), self.folder.names()))
        self.refused = {name: each for name, each in self.refused.items() if name in (*names, pinned)}
        if pinned is not None:
            names = [pinned, *await asyncio.to_thread(self.folder.names_below, pinned)]
        wanted: list[Version] = []
        for name in names:
            if version := await self._get(name, insist=name == pinned or not (self.loaded or wanted)):
                wanted.append(version)
            elif name == pinned:  # Never the highest instead: that may be just what was rolled back.
                return
            if len(wanted) == self._settings.loaded_versions:
                break
        if wanted != self.loaded and pinned != self.folder.pinned():  # It was changed during a load.
            self._retiring += [each for each in wanted if each not in self.loaded]
            await self._follow()
        elif wanted:
            if wanted[:1] != self.loaded[:1]:
                log.info("Serving %s, model %s", wanted[0].name, wanted[0].model.manifest.model_version)
            self._retiring += [each for each in self.loaded if each not in wanted]
            self.loaded = wanted

    async def _get(self, name: str, insist: bool) -> Version | None:
        """Loads it if need be. If its files were changed and don't load, what was loaded stays, if it is intact."""
        fingerprint = await asyncio.to_thread(self.folder.fingerprint, name)
        held, refusal = next((each for each in self.loaded if each.name == name), None), self.refused.get(name)
        if held and not held.damage and mapped_file_was_written(held.fingerprint, fingerprint):
            held.damage = f"a file of version {name} was written to while it was being served"
            log.error("%s", held.damage)
        if held and held.damage:
            held = None
        if held and held.fingerprint == fingerprint:
            return held
        same_files = refusal and refusal.fingerprint == fingerprint
        if refusal and same_files and time.monotonic() < refusal.retry_at:
            return held
        try:
            model = await self._load(name, insist)
        except Exception as error:
            if not refusal or refusal.reason != str(error):
                log.error("Refused %s: %s", name, error, exc_info=not isinstance(error, DinserveError))
            wait = min(2 * refusal.wait, 60) if refusal and same_files else _RETRY_SECONDS
            self.refused[name] = Refusal(str(error), fingerprint, time.monotonic() + wait, wait)
            return held
        self.refused.pop(name, None)
        return Version(name, fingerprint, model)

    async def _load(self, name: str, insist: bool) -> Model:
        model = await load_model(self.folder.path(name), self._settings)
        manifest = model.manifest
        # It would serve without the new ads, or not at all. That is only better than having no model.
        if self.loaded and (model.source.why_not_ready or (model.source.may_lack_updates and not insist)):
            await model.source.stop()
            raise DinserveError(f"model {manifest.model_version} isn't to be had from Redis: is it published?")
        level = logging.INFO if manifest.verified_against else logging.WARNING
        log.log(
            level, "Loaded model %s: %s. It is %s", manifest.model_version, manifest.description, manifest.verification
        )
        self._metrics.describe_version(manifest.model_version, [each.name for each in model.features.id_features])
        return model

    async def _release(self, versions: list[Version]) -> None:
        for version in versions:
            self._retiring.remove(version)
            await version.model.source.stop()
