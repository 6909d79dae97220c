"""The models in service. Those of a folder of models come and go with their folders, each on its own."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from dinserve.errors import BundleError, DinserveError, InvalidRequest, Unavailable, UnknownVersion
from dinserve.rows.hiding import IsErased
from dinserve.runtime.models.folder import is_bundle, is_folder_of_models, model_names
from dinserve.runtime.rollouts.skew_watch import SkewWatch
from dinserve.runtime.versions import Versions
from dinserve.scoring.model import Model
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_GONE_AFTER_SECONDS = 2.0  # So that a folder can be replaced by two renamings.


@dataclass(slots=True, eq=False)
class Served:
    """One model."""

    name: str
    versions: Versions
    metrics: Metrics
    """In a folder of models, whatever is counted here gets the label `model`."""
    skew: SkewWatch
    problem: str | None = "it is still loading"
    """Why it has no version yet."""
    seen_at: float = field(default_factory=time.monotonic)
    task: asyncio.Task[None] | None = None

    @property
    def current(self) -> Model:
        return self.versions.loaded[0].model

    @property
    def why_not_ready(self) -> str | None:
        return self.problem or self.current.source.why_not_ready

    def count(self, outcome: str) -> None:
        """Of a request. An only model's are the server's own."""
        if self.metrics.model and self.metrics.enabled:
            self.metrics.counts["model_requests", outcome] += 1


class Models:
    """Belongs to one event loop."""

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        shared_folder: Path,
        is_erased: IsErased | None,
        equip: Callable[[Served], None],
    ) -> None:
        """`equip` is given each model before it loads."""
        self._settings, self._metrics, self._shared_folder = settings, metrics, shared_folder
        self._is_erased, self._equip = is_erased, equip
        self.are_several = is_folder_of_models(settings.bundle, shared_folder)
        """The server has a folder of models, however many are in it just now."""
        self.by_name: dict[str, Served] = {}
        self._default = settings.model_name if "model_name" in settings.model_fields_set else None
        self._looker = ThreadPoolExecutor(1, "models")
        self.only = None if self.are_several else self._add(settings.model_name, settings, metrics)

    @property
    def working(self) -> list[Served]:
        return [each for each in self.by_name.values() if not each.problem]

    def named(self, name: str | None, field: str | None = "model", or_default: bool = True) -> Served:
        """With a version loaded. Without a name it is the server's only model, or the one that `--model-name` gives."""
        if self.only and (name is None or name == self.only.name):
            return self.only
        if served := self.by_name.get((self._default if name is None and or_default else name) or ""):
            if served.problem:
                served.count(Unavailable.code)
                raise Unavailable(f"the model {served.name} isn't in service: {served.problem}")
            return served
        choices = ", ".join(map(repr, self.by_name))
        if name is None:
            raise InvalidRequest(f"missing; expected one of this server's models: {choices}", field)
        raise UnknownVersion(f"no model is named {name[:100]!r}: this server has {choices}", field)

    def check_only(self, name: str | list[str] | None) -> None:
        """What a request to a server with one model says under `model`."""
        if isinstance(name, list):
            raise InvalidRequest("a list needs a server with a folder of models, and this one has one model", "model")
        self.named(name)

    async def start(self) -> None:
        """It fails only if no model can be served."""
        if self.only:
            await self.only.versions.start()
            self.only.problem = None
            return
        for name in await self._names():
            await self._try_to_start(self._add_from_folder(name))
        if not self.working:
            reasons = "; ".join(f"{each.name}: {each.problem}" for each in self.by_name.values())
            raise BundleError(reasons or f"{self._settings.bundle} holds no model")

    async def watch(self) -> None:
        if self.only:
            return await self.only.versions.watch()
        async with asyncio.TaskGroup() as tasks:
            while True:
                for served in self.by_name.values():
                    served.task = served.task or tasks.create_task(self._keep(served))
                await asyncio.sleep(_WATCH_SECONDS)
                await self._follow(tasks)

    async def stop(self) -> None:
        await asyncio.gather(*(each.versions.stop() for each in self.by_name.values()))

    def _add(self, name: str, settings: Settings, metrics: Metrics) -> Served:
        versions = Versions(settings, metrics, self._shared_folder, self._is_erased)
        self.by_name[name] = served = Served(name, versions, metrics, SkewWatch(versions.traffic, settings.skew_time))
        self.by_name = dict(sorted(self.by_name.items()))
        self._equip(served)
        return served

    def _add_from_folder(self, name: str) -> Served:
        own = self._settings.model_copy(update={"bundle": self._settings.bundle / name, "model_name": name})
        return self._add(name, own, Metrics(self._metrics.enabled, name))

    async def _look[Result](self, at: Callable[[Path], Result], *steps: str) -> Result:
        return await asyncio.wrap_future(self._looker.submit(at, self._settings.bundle.joinpath(*steps)))

    async def _names(self) -> list[str]:
        try:
            return await self._look(model_names)
        except (OSError, BundleError):
            return []

    async def _follow(self, tasks: asyncio.TaskGroup) -> None:
        """A folder that is empty or can't be read may be a volume that has failed, and takes no model away."""
        names = await self._names() or list(self.by_name)
        now = time.monotonic()
        for name in names:
            (self.by_name.get(name) or self._add_from_folder(name)).seen_at = now
        for name in [name for name, each in self.by_name.items() if now - each.seen_at > _GONE_AFTER_SECONDS]:
            log.info("The model %s has left the folder, and is no longer served", name)
            served = self.by_name.pop(name)
            tasks.create_task(_let_go(served.task, served.versions))

    async def _try_to_start(self, served: Served) -> None:
        try:
            if await self._look(is_bundle, served.name):  # The next start would serve it as the only model.
                raise BundleError(f"it is a bundle, and not a folder of versions: move it to {served.name}/v1")
            await served.versions.start()
        except Exception as error:
            if served.problem != str(error):
                unexpected = not isinstance(error, DinserveError)
                log.error("Can't serve the model %s: %s", served.name, error, exc_info=unexpected)
            served.problem = str(error)
        else:
            log.info("The model %s is in service", served.name)
            served.problem = None

    async def _keep(self, served: Served) -> None:
        while served.problem:
            await asyncio.sleep(_WATCH_SECONDS)
            await self._try_to_start(served)
        await served.versions.watch()


async def _let_go(task: asyncio.Task[None] | None, versions: Versions) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])
    await versions.leave()
