"""Which model versions a worker has loaded: it follows the folder, and swaps without a pause."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from dinserve.bundle.copies import Copies
from dinserve.errors import BundleError, DinserveError, UnknownVersion
from dinserve.request.schema import named_version
from dinserve.rows.hiding import IsErased
from dinserve.runtime.loading import Version, open_model, start_model
from dinserve.runtime.retiring import Retirement
from dinserve.runtime.rollouts.board import Board, Report, RolloutInfo, summed
from dinserve.runtime.rollouts.gate import Gate
from dinserve.runtime.rollouts.records import Records, Rollout, Verdict
from dinserve.runtime.rollouts.traffic import Traffic
from dinserve.runtime.rollouts.trial import Trial
from dinserve.runtime.rollouts.users import user_in
from dinserve.runtime.version_choice import Choice, Chooser
from dinserve.runtime.version_folder import Entry, Fingerprint, VersionFolder, unverified_in
from dinserve.runtime.version_names import is_newer
from dinserve.scoring.model import Model
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.25
_RETRY_SECONDS = 2.0  # After a refusal, unless the files change sooner. It doubles, up to a minute.


class Orders(NamedTuple):
    """What operators and the gate have stored in the folder."""

    rollout: Rollout | None
    pinned: str | None
    verdicts: dict[str, Verdict]

    @property
    def pin(self) -> str | None:
        """A rollout holds the current version in place, as a pin does."""
        return self.rollout.against if self.rollout and self.pinned is None else self.pinned

    def holds(self, entry: Entry) -> bool:
        return bool((verdict := self.verdicts.get(entry.model_version or "")) and verdict.holds)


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
        self.gated: dict[str, Verdict] = {}
        """By name, the newer versions that the gate or an abort holds back."""
        self._has_doubts = False
        self._unjudged: tuple[Entry, Entry] | None = None
        """The next version down and the one that this worker started with, until the gate has reviewed that."""
        own_folder = shared_folder / f"rollouts-{xxhash.xxh3_64_hexdigest(os.fsencode(settings.bundle))}"
        self.records, self.board = Records(settings.bundle, own_folder), Board(own_folder)
        self.gate = Gate(settings, self.traffic.recent, lambda *verdict: self.look(lambda: self.store(*verdict)))
        self.trial: Trial | None = None
        self._standing = Report(pid=os.getpid(), made_at=0)
        """This worker's part in the rollout, without its figures."""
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

    def for_request(self, body: bytes | dict[str, Any], is_large: bool = False) -> Version:
        """The one that a /predict body names, or else the one for its user."""
        if self._has_doubts and not is_large:  # The current one may be refusing them all.
            self.traffic.recent.keep(body, time.monotonic())
        if (name := named_version(body)) is None and (trial := self.trial) and not trial.rollout.shadow:
            return trial.version_for(user_in(body, trial.current.model.features.user_id))
        return self.named(name)

    def for_user(self, name: str | None, user: str | None) -> Version:
        """For a protocol that gives the version and the user outside its body."""
        if name is None and self.trial and not self.trial.rollout.shadow:
            return self.trial.version_for(user)
        return self.named(name)

    async def start(self) -> None:
        await self._post()  # So that a rollout waits for this worker
        async with self.changing():
            await self.follow()
            if not self.loaded and self.gated:  # There is no current version for the gate to protect.
                await self.follow(with_gate=False)
        if not self.loaded:
            await self.stop()
            reasons = [refusal.reason for refusal in self.refused.values()]
            reasons += [f"{name} is held back: {verdict.reason}" for name, verdict in self.gated.items()]
            reasons += filter(None, [(await self.survey((await self.orders()).pin)).doubt])
            raise BundleError("; ".join(reasons) or f"{self._settings.bundle} is not a bundle, and holds none")

    async def watch(self) -> None:
        await asyncio.gather(self._keep_following(), self._keep_freeing(), self._keep_posting())

    async def stop(self) -> None:
        await self.traffic.stop()
        self._end_trial()
        self._retire(list(self._open))
        await self._retirement.finish()

    async def leave(self) -> None:
        """Stops once its requests have finished, and frees its memory while the worker goes on."""
        try:
            while any(each.in_flight for each in self._open):
                await asyncio.sleep(WATCH_SECONDS)
        finally:
            await self.stop()
        self.loaded = []
        await self._retirement.free_all(WATCH_SECONDS)

    async def orders(self) -> Orders:
        return await self.look(lambda: Orders(self.records.rollout(), self.folder.pinned(), self.records.verdicts()))

    def store(self, model_version: str, verdict: Verdict) -> None:
        """It blocks."""
        self.records.write_verdict(model_version, verdict, self.folder.is_one_bundle)

    async def progress(self, rollout: Rollout) -> RolloutInfo:
        """Over the whole server, with every request that was answered before this call."""
        asked_at = time.monotonic()
        return summed(rollout, await self.board.heard(lambda report: report.made_at >= asked_at, 4 * WATCH_SECONDS))

    async def survey(self, pinned: str | None) -> Choice:
        """What this worker would choose now, with that pin."""
        entries, is_one_bundle = await self.look(lambda: (self.folder.entries(), self.folder.is_one_bundle))
        serving = self.loaded[0].model_version if self.loaded else None
        return self._chooser.choose(entries, pinned, serving, is_one_bundle)

    async def look[Result](self, at_the_folder: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._looker.submit(at_the_folder))

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        async with self._change_lock:
            try:
                yield
            finally:
                self._arriving.clear()

    async def _keep_following(self) -> None:
        problem = None
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                async with self.changing():
                    await self.follow()
                problem = None
            except Exception as error:  # Whatever it is, what is loaded keeps serving.
                if problem != (problem := str(error)):
                    log.error("Can't follow the folder of versions: %s", problem)

    async def _keep_freeing(self) -> None:
        while True:
            self._retire([each for each in self._open if not (each.in_flight or each in self.loaded + self._arriving)])
            await asyncio.sleep(WATCH_SECONDS)
            await self._retirement.free_memory(self._are_needed)

    def _are_needed(self, checksums: set[str]) -> bool:
        files = (file for each in self._open for file in each.model.manifest.files.values())
        return self._is_loading or checksums <= {file.checksum for file in files}

    def _retire(self, versions: Sequence[Version]) -> None:
        for version in versions:
            self._open.remove(version)
            self._metrics.retire_version(version.model_version)
            self._retirement.retire(version.model)

    async def prepare(self, names: Sequence[str], insist: bool) -> Version | None:
        """Loads a version beside the current one, even if it was refused a moment ago."""
        self.refused.pop(names[0], None)
        version = await self._get(names, insist)
        if version and version not in self.loaded:
            self.loaded.append(version)
        return None if not version or version.folder in self.refused else version

    async def follow(self, with_gate: bool = True) -> Orders:
        """Brings what is loaded into line with the folder. Only within `changing`."""
        orders = await self.orders()
        choice = await self.survey(orders.pin)
        self._take_note(choice, orders)
        wanted, gated = await self._choose(choice, orders, with_gate)
        versions = [version for version, _ in wanted.values()]
        new, problem = await self._rolled_out(orders, choice, next(iter(versions or self.loaded), None))
        if versions and new and new.model_version not in wanted:
            wanted[new.model_version] = new, [new.folder]
            versions.append(new)
        if versions and versions != self.loaded and orders != await self.orders():  # Changed during a load
            return await self.follow(with_gate)
        if versions:
            before = [(each, each.name) for each in self.loaded[:1]]
            for version, names in wanted.values():
                version.name, version.aliases = version.folder if names[0] in self.refused else names[0], names
            if before != [(versions[0], versions[0].name)]:
                log.info("Serving %s, model %s", versions[0].name, versions[0].model_version)
            self.loaded = versions
            self._chooser.settle(choice, versions[0].model.manifest.name)
        elif new and new not in self.loaded:
            self.loaded.append(new)
        await self._review(orders)
        self._note_gated(gated, choice)
        await self._run_rollout(orders.rollout, new, problem)
        return orders

    async def _choose(
        self, choice: Choice, orders: Orders, with_gate: bool
    ) -> tuple[dict[str, tuple[Version, list[str]]], dict[str, Verdict]]:
        """The versions to have loaded, with their names, by model version. Also those that were passed over."""
        wanted, gated = dict[str, tuple[Version, list[str]]](), dict[str, Verdict]()
        serving = self.loaded[0] if self.loaded else None
        current = Entry.of(serving.name, serving.model.manifest) if serving else None
        line = [choice.entries.get(names[0], Entry(names[0])) for names in choice.line]

        async def may_serve(entry: Entry, below: Sequence[Entry]) -> bool:
            stored, rival = orders.verdicts.get(entry.model_version or ""), current
            if entry.name == orders.pin and not (
                current and current.name == entry.name and current.model_version != entry.model_version
            ):
                if stored and current and current.name != entry.name:
                    await self.gate.overrule(entry, stored)
                return True  # A pin overrules, though not for what is later copied over the pinned version.
            if not with_gate:
                stored = stored if stored and stored.kind == "aborted" else None
            elif not current:  # At the start, the next one down is taken for the one that it followed.
                rival = next((each for each in below if each.model_version and not orders.holds(each)), None)
                if rival and not stored:
                    self._unjudged, rival = (rival, entry), None
            elif not stored and is_newer(current.name, entry.name):
                rival = None  # The newer ones are gone, so this is no promotion.
            if verdict := await self.gate.hold(rival, entry, stored):
                gated[entry.name] = verdict
            return not verdict

        for place, (names, listed) in enumerate(zip(choice.line, line, strict=True)):
            version = None
            if wanted or await may_serve(listed, line[place + 1 :]):
                version = await self._get(names, insist=names[0] == orders.pin or not (self.loaded or wanted))
            # Its folder may be turning into a copy of another version, whose names it must not answer to.
            is_as_listed = (
                not version or names[0] not in choice.entries or listed.model_version == version.model_version
            )
            if version and not (wanted or is_as_listed):
                version = version if await may_serve(Entry.of(listed.name, version.model.manifest), ()) else None
            is_overwritten = serving and serving.folder in names and serving.model_version != listed.model_version
            if not version and is_overwritten and listed.name in gated:
                version, is_as_listed = serving, False
            if version:
                wanted.setdefault(version.model_version, (version, names if is_as_listed else [version.folder]))
            elif names[0] == orders.pin:  # Never the highest instead: that may be just what was rolled back.
                break
            if len(wanted) == self._settings.loaded_versions:
                break
        return wanted, gated

    async def _review(self, orders: Orders) -> None:
        if self._unjudged and self.loaded:
            below, entry = self._unjudged
            is_moot = orders.pin or entry.model_version in orders.verdicts
            if is_moot or entry.model_version != self.loaded[0].model_version or await self.gate.review(below, entry):
                self._unjudged = None

    async def _rolled_out(
        self, orders: Orders, choice: Choice, current: Version | None
    ) -> tuple[Version | None, str | None]:
        """The rollout's version, or why it is suspended. That goes by the folder, so that a new worker would agree."""
        if not (rollout := orders.rollout):
            return None, None
        if not current:
            return None, f"a worker can't load {orders.pin}"
        if orders.pin != rollout.against or current.model_version == rollout.model_version:
            return None, f"it was begun against another version than {orders.pin}, which is pinned"
        if not (entry := choice.entries.get(rollout.name)):
            return None, f"the folder {rollout.name} is gone"
        if entry.model_version in (rollout.model_version, None):
            if not (version := await self._get([rollout.name], insist=False)):
                return None, f"{rollout.name} was refused: {self.refused[rollout.name].reason}"
            if version.model_version == rollout.model_version:
                return version, None
        return None, f"the folder {rollout.name} now holds another model version"

    async def _run_rollout(self, rollout: Rollout | None, new: Version | None, problem: str | None) -> None:
        trial, standing = self.trial, self._standing
        if trial and (trial.rollout.run, trial.current, trial.new) != (rollout and rollout.run, self.loaded[0], new):
            self._end_trial()
        if rollout and problem and problem != standing.problem:
            log.warning("The rollout of %s is suspended: %s", rollout.name, problem)
        if rollout and new:
            if not trial or (trial.rollout.run, trial.rollout.share) != (rollout.run, rollout.share):
                log.info("%s is a %s, with a share of %g", rollout.name, rollout.mode, rollout.share)
            self.trial = self.trial or Trial(rollout, self.loaded[0], new, self.traffic, self._metrics)
            self.trial.follow(rollout)
            if rollout.poll != standing.poll:
                pair = (Entry.of(each.name, each.model.manifest) for each in (self.loaded[0], new))
                standing.finding = await self.gate.examine(*pair)
        standing.run, standing.poll = (rollout.run, rollout.poll) if rollout else (None, None)
        standing.problem = problem
        self._metrics.gauges["rollout_suspended_workers",] = int(bool(problem))

    def _end_trial(self) -> None:
        if self.trial:
            self.trial.end()
        self.trial = None

    async def _keep_posting(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            self.traffic.recent.forget(self.loaded[0].model.features.user_id)
            if self._standing.run is not None:
                await self._post()

    async def _post(self) -> None:
        figures = self.trial.figures() if self.trial else {}
        await self.board.post(self._standing.model_copy(update={"made_at": time.monotonic(), **figures}))

    def _note_gated(self, gated: dict[str, Verdict], choice: Choice) -> None:
        in_service = {each.model_version for each in self.loaded[:1]}  # For want of any other
        gated = {name: each for name, each in gated.items() if choice.entries[name].model_version not in in_service}
        for name, verdict in gated.items():
            if self.loaded and (name not in self.gated or verdict.kind != self.gated[name].kind):
                level = logging.INFO if verdict.kind == "aborted" else logging.WARNING
                log.log(level, "Holding back %s: %s", name, verdict.reason)
        self.gated, kinds = gated, [each.kind for each in gated.values()]
        self._has_doubts = "doubted" in kinds or self._unjudged is not None
        held = sum(each.needs_attention for each in choice.held.values())
        self._metrics.gauges["held_versions",] = held + len(kinds) - kinds.count("aborted")

    def _take_note(self, choice: Choice, orders: Orders) -> None:
        """Logs what is held back, and forgets the refusals of what is no longer a candidate."""
        candidates = (choice.entries.keys() - choice.held.keys()).union(*choice.line)
        candidates |= {orders.rollout.name} if orders.rollout else set()
        self.refused = {name: each for name, each in self.refused.items() if name in candidates}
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
        fingerprint = await self.look(lambda: self.folder.fingerprint(name))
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
