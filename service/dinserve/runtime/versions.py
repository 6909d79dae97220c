"""Which model versions a worker has loaded: it follows the folder, and swaps without a pause."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dinserve.bundle.copies import Copies
from dinserve.errors import BundleError, Conflict, DinserveError, UnknownVersion
from dinserve.request.schema import named_version
from dinserve.rows.hiding import IsErased
from dinserve.runtime.loading import open_model, start_model
from dinserve.runtime.retiring import Retirement
from dinserve.runtime.rollouts.traffic import Traffic
from dinserve.runtime.version_choice import Choice, Chooser
from dinserve.runtime.version_folder import Fingerprint, VersionFolder, unverified_in
from dinserve.scoring.model import Model
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_RETRY_SECONDS = 2.0  # After a refusal, unless the files change sooner. It doubles, up to a minute.


@dataclass(slots=True, eq=False)
class Version:
    name: str
    folder: str
    """Where it was loaded from, which may be a link to `name` or a copy of it."""
    fingerprint: Fingerprint
    model: Model
    aliases: Sequence[str] = ()
    """Every folder that holds this model."""
    in_flight: int = 0
    reported: dict[tuple[str, str], int] = field(default_factory=dict)
    """Its caches' counts that are already in the metrics."""

    @property
    def model_version(self) -> str:
        return self.model.manifest.model_version

    def __enter__(self) -> Model:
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

    def __init__(
        self, settings: Settings, metrics: Metrics, shared_folder: Path, is_erased: IsErased | None = None
    ) -> None:
        self._settings, self._metrics, self._is_erased = settings, metrics, is_erased
        self.folder = VersionFolder(settings.bundle)
        self.loaded: list[Version] = []
        """The current one first."""
        self.refused: dict[str, Refusal] = {}
        self.traffic = Traffic(is_erased)
        self._chooser = Chooser()
        self._explained: set[tuple[str, str | None]] = set()
        """The name and model version of each bundle that the log has said is held back."""
        self._copies = Copies(shared_folder)
        self._retirement = Retirement(self._copies)
        self._open: list[Version] = []
        """Also those that requests are finishing on, and those in `_arriving`."""
        self._arriving: list[Version] = []
        """Loaded by the change that is under way, which may yet put them in service."""
        self._is_loading = False
        self._change_lock = asyncio.Lock()
        # Their own, so that a file system that hangs takes no thread that requests or health checks need.
        self._looker, self._loader = ThreadPoolExecutor(1, "folder"), ThreadPoolExecutor(1, "loading")

    def named(self, name: str | None) -> Version:
        """By its model version, or the name of any folder that holds it. None is the current one."""
        if name is None:
            return self.loaded[0]
        for version in self.loaded:
            if name in (version.name, version.model_version, *version.aliases):
                return version
        choices = ", ".join(f"{each.model_version} ({each.name})" for each in self.loaded)
        raise UnknownVersion(f"expected a loaded version: {choices}", "model_version")

    def for_request(self, body: bytes | dict[str, Any]) -> Version:
        """The one that a /predict body names, or else the one for its user."""
        return self.named(named_version(body))

    async def start(self) -> None:
        async with self._changing():
            await self._follow()
        if not self.loaded:
            await self.stop()
            reasons = [refusal.reason for refusal in self.refused.values()]
            reasons += filter(None, [(await self.survey(await self.pinned())).doubt])
            raise BundleError("; ".join(reasons) or f"{self._settings.bundle} is not a bundle, and holds none")

    async def watch(self) -> None:
        await asyncio.gather(self._keep_following(), self._keep_freeing())

    async def stop(self) -> None:
        await self.traffic.stop()
        self._retire(list(self._open))
        await self._retirement.finish()

    async def pinned(self) -> str | None:
        return await self._look(self.folder.pinned)

    async def survey(self, pinned: str | None) -> Choice:
        """What this worker would choose now, with that pin."""
        entries, is_one_bundle = await self._look(lambda: (self.folder.entries(), self.folder.is_one_bundle))
        serving = self.loaded[0].model_version if self.loaded else None
        return self._chooser.choose(entries, pinned, serving, is_one_bundle)

    async def pin(self, name: str | None) -> None:
        """Tells the other workers only once this one has loaded it."""
        await self._check_pinnable()
        async with self._changing():
            if name is not None:
                name = next((each.name for each in self.loaded if each.model_version == name), name)
                if name not in (names := await self._look(self.folder.names)):
                    raise UnknownVersion(f"expected one of {', '.join(names)}", "version")
                names = (await self.survey(name)).line[0]
                if not await self._prepare(names):
                    reasons = (self.refused[each].reason for each in names if each in self.refused)
                    raise Conflict(f"{name} was refused: {'; '.join(reasons)}")
            await self._write_pin(name)

    async def roll_back(self) -> None:
        """Pins the newest version below the current one that is another model version, and loads."""
        await self._check_pinnable()
        async with self._changing():
            await self._follow()  # Other workers may be ahead of this one.
            current = self.loaded[0]
            choice = await self.survey(current.name)
            for names in choice.line[1:]:
                version = await self._prepare(names)
                if version and version.model_version != current.model_version:
                    return await self._write_pin(version.name)
        raise Conflict(choice.doubt or f"there is no other working version below {current.name}")

    async def _look[Result](self, at_the_folder: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._looker.submit(at_the_folder))

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        async with self._change_lock:
            try:
                yield
            finally:
                self._arriving.clear()

    async def _keep_following(self) -> None:
        problem = None
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                async with self._changing():
                    await self._follow()
                problem = None
            except Exception as error:  # Whatever it is, what is loaded keeps serving.
                if problem != (problem := str(error)):
                    log.error("Can't follow the folder of versions: %s", problem)

    async def _keep_freeing(self) -> None:
        while True:
            self._retire([each for each in self._open if not (each.in_flight or each in self.loaded + self._arriving)])
            await asyncio.sleep(_WATCH_SECONDS)
            await self._retirement.free_memory(self._are_needed)

    def _are_needed(self, checksums: set[str]) -> bool:
        files = (file for each in self._open for file in each.model.manifest.files.values())
        return self._is_loading or checksums <= {file.checksum for file in files}

    def _retire(self, versions: Sequence[Version]) -> None:
        for version in versions:
            self._open.remove(version)
            self._metrics.retire_version(version.model_version)
            self._retirement.retire(version.model)

    async def _check_pinnable(self) -> None:
        if await self._look(lambda: self.folder.is_one_bundle):
            raise Conflict("pinning needs a folder of bundles, and this server has a single bundle")

    async def _prepare(self, names: Sequence[str]) -> Version | None:
        """Loads a version beside the current one, even if it was refused a moment ago."""
        self.refused.pop(names[0], None)
        version = await self._get(names, insist=True)
        if version and version not in self.loaded:
            self.loaded.append(version)
        return None if not version or version.folder in self.refused else version

    async def _write_pin(self, name: str | None) -> None:
        try:
            await self._look(lambda: self.folder.pin(name))
        except (OSError, DinserveError) as error:
            raise Conflict(f"can't write the pin in the folder of versions: {error}") from None
        await self._follow()

    async def _follow(self) -> None:
        pinned = await self.pinned()
        choice = await self.survey(pinned)
        self._take_note(choice)
        wanted: dict[str, tuple[Version, list[str]]] = {}
        for names in choice.line:
            if version := await self._get(names, insist=names[0] == pinned or not (self.loaded or wanted)):
                # Its folder may be turning into a copy of another version, whose names it must not answer to.
                listed = choice.entries.get(names[0])
                is_as_listed = not listed or listed.model_version == version.model_version
                wanted.setdefault(version.model_version, (version, names if is_as_listed else [version.folder]))
            elif names[0] == pinned:  # Never the highest instead: that may be just what was rolled back.
                break
            if len(wanted) == self._settings.loaded_versions:
                break
        versions = [version for version, _ in wanted.values()]
        if versions and versions != self.loaded and pinned != await self.pinned():  # It was changed during a load.
            await self._follow()
        elif versions:
            before = [(each, each.name) for each in self.loaded[:1]]
            for version, names in wanted.values():
                version.name, version.aliases = version.folder if names[0] in self.refused else names[0], names
            if before != [(versions[0], versions[0].name)]:
                log.info("Serving %s, model %s", versions[0].name, versions[0].model_version)
            self.loaded = versions
            self._chooser.settle(choice, versions[0].model.manifest.name)

    def _take_note(self, choice: Choice) -> None:
        """Logs and counts what is held back, and forgets the refusals of what is no longer a candidate."""
        candidates = (choice.entries.keys() - choice.held.keys()).union(*choice.line)
        self.refused = {name: each for name, each in self.refused.items() if name in candidates}
        self._metrics.gauges["held_versions",] = sum(each.needs_attention for each in choice.held.values())
        present = {(name, each.model_version) for name, each in choice.entries.items()}
        self._explained = {each for each in self._explained if each in present}
        for name, hold in choice.held.items():
            bundle = name, choice.entries[name].model_version
            if bundle[1] and bundle not in self._explained and (self.loaded or choice.line):
                self._explained.add(bundle)
                level = logging.WARNING if hold.needs_attention else logging.INFO
                log.log(level, "Holding back %s: %s", name, hold.reason)

    async def _get(self, names: Sequence[str], insist: bool) -> Version | None:
        """From any of the folders that hold one model. The loaded one will do, unless the first needs a retry."""
        loaded = () if names[0] in self.refused else [each.folder for each in self.loaded]
        for name in sorted(names, key=lambda name: name not in loaded):
            if version := await self._get_from(name, insist):
                return version
        return None

    async def _get_from(self, name: str, insist: bool) -> Version | None:
        """Loads it if need be. If its files were changed and don't load, what was loaded stays."""
        fingerprint = await self._look(lambda: self.folder.fingerprint(name))
        held = next((each for each in reversed(self.loaded) if each.folder == name), None)
        refusal = self.refused.get(name)
        if held and held.fingerprint == fingerprint:
            self.refused.pop(name, None)
            return held
        same_files = refusal and refusal.fingerprint == fingerprint
        if refusal and same_files and time.monotonic() < refusal.retry_at:
            return held
        try:
            self._is_loading = True
            version = await self._load(name, held, insist)
        except Exception as error:
            if not refusal or refusal.reason != str(error):
                log.error("Refused %s: %s", name, error, exc_info=not isinstance(error, DinserveError))
            wait = min(2 * refusal.wait, 60) if refusal and same_files else _RETRY_SECONDS
            self.refused[name] = Refusal(str(error), fingerprint, time.monotonic() + wait, wait)
            return held
        finally:
            self._is_loading = False
        self.refused.pop(name, None)
        version.fingerprint = fingerprint
        return version

    def _read(self, name: str, held: Version | None) -> Model | None:
        """None if the folder still holds that version, and whole, as after a touch or a copy of the same bundle."""
        bundle = self._copies.open(self.folder.path(name))
        if not held or held.model.manifest != bundle.manifest:
            return open_model(bundle, self._settings, self._is_erased)
        for role in bundle.roles:
            bundle.check(role)
        return None

    async def _load(self, name: str, held: Version | None, insist: bool) -> Version:
        if not (model := await asyncio.wrap_future(self._loader.submit(self._read, name, held))):
            assert held
            return held
        manifest = model.manifest
        try:
            await start_model(model)
            # It would serve without the new ads, or not at all. That is only better than having no model.
            if self.loaded and (model.source.why_not_ready or (model.source.may_lack_updates and not insist)):
                raise DinserveError(f"model {manifest.model_version} isn't to be had from Redis: is it published?")
        except BaseException:
            self._retirement.retire(model)
            raise
        level = logging.WARNING if unverified_in(manifest) else logging.INFO
        log.log(
            level, "Loaded model %s: %s. It is %s", manifest.model_version, manifest.description, manifest.verification
        )
        self._metrics.describe_version(manifest.model_version, model.features)
        self._open.append(version := Version(name, name, {}, model))
        self._arriving.append(version)
        return version
