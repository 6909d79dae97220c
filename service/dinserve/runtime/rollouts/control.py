"""What an operator can ask of a model's versions: pins, rollbacks, rollouts, promotions and aborts.

Each writes the verdicts and the pin before it removes the rollout, and workers read them in the other order. So no
worker, and no crash, finds a moment in which nothing holds the wrong version back.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from dinserve.errors import Conflict, DinserveError, UnknownVersion
from dinserve.runtime.loading import Version
from dinserve.runtime.rollouts.gate import Finding, objection
from dinserve.runtime.rollouts.records import Rollout, Verdict
from dinserve.runtime.version_folder import Entry
from dinserve.runtime.versions import WATCH_SECONDS, Orders, Versions

_LOADING_SECONDS = 300
_NOTICE_SECONDS = 4 * WATCH_SECONDS  # In which every worker of every replica reads a change
_ABORTED = Verdict("aborted", "its rollout was aborted. Roll it out again, promote it or pin it to serve it")


def _entry(version: Version) -> Entry:
    return Entry.of(version.name, version.model.manifest)


def _check(name: str, findings: Sequence[Finding]) -> None:
    if verdict := objection(findings):
        raise Conflict(f'the gate holds {name} back: {verdict.reason}. Send "force": true to overrule it')


class Control:
    def __init__(self, versions: Versions) -> None:
        self._versions = versions

    async def pin(self, name: str | None) -> None:
        """Tells the other workers only once this one has loaded it. It overrules the gate, and an abort."""
        versions = self._versions
        await self._check_folder("pinning")
        async with versions.changing():
            if name is None:
                await self._pin(None)
                return
            name = await self._folder_name(name)
            version, current = await self._load(name, insist=True), versions.loaded[0]
            rollout, _, verdicts = await versions.orders()
            if rollout and rollout.model_version == version.model_version:
                await self._approve(version.model_version, rollout.against)
            elif version.model_version in verdicts or any((await self._examine(version))[:2]):
                await self._approve(version.model_version, None)
            is_over = rollout is not None and rollout.against != name
            if rollout and is_over and rollout.model_version not in (version.model_version, current.model_version):
                await self._write("abort", lambda: versions.store(rollout.model_version, _ABORTED))
            await self._pin(name, is_over)

    async def roll_back(self) -> None:
        """Takes a canary's users back. With no canary, it goes back from the current version."""
        versions = self._versions
        await self._check_folder("pinning")
        async with versions.changing():
            orders = await versions.follow()  # Other workers may be ahead of this one.
            # By what is stored, since a canary may be suspended in this worker alone, or only just now.
            rollout = orders.rollout
            has_users = rollout and not rollout.shadow and rollout.share and rollout.against == orders.pin
            name = orders.pin if has_users else await self._previous(orders)
            if rollout and rollout.name != name:
                await self._write("abort", lambda: versions.store(rollout.model_version, _ABORTED))
            await self._pin(name, ends_rollout=True)
        await asyncio.sleep(2 * WATCH_SECONDS * bool(rollout))

    async def roll_out(self, name: str, share: float, shadow: bool, force: bool) -> None:
        """Returns once the share holds. No user moves until all of this server's workers have loaded the version."""
        versions = self._versions
        await self._check_folder("a rollout")
        async with versions.changing():
            orders = await versions.follow()
            name, before, current = await self._folder_name(name), orders.rollout, versions.loaded[0]
            if before and before.name != name:
                raise Conflict(f"{before.name} is being rolled out: promote it or abort it first")
            version = await self._load(name, insist=False)
            if version.model_version == current.model_version:
                raise Conflict(f"{name} is the current version. Pin the one before it, and then roll it out")
            against, run = orders.pin or current.name, secrets.token_hex(8)
            rollout = Rollout(name=name, model_version=version.model_version, against=against, run=run, shadow=shadow)
            kept = {"model_version", "against", "shadow"}
            if before and before.model_dump(include=kept) == rollout.model_dump(include=kept):
                rollout = before
            rollout = await self._begin_poll(rollout)
        try:
            findings = await self._polled(rollout)
            if not (shadow or force or rollout.forced) and share > rollout.share:
                _check(name, findings)
        except Conflict:
            await self._replace(rollout, before)
            raise
        await self._set_share(rollout, share, forced=rollout.forced or (force and not shadow))

    async def promote(self, name: str | None, force: bool) -> None:
        """Makes it the current version. By default that is the one being rolled out."""
        versions = self._versions
        if rollout := await versions.look(versions.records.rollout):
            if name not in (None, rollout.name, rollout.model_version):
                raise Conflict(f"{rollout.name} is being rolled out: promote it or abort it first")
            await self._give_everybody(rollout, force)
            name = rollout.name
        elif name is None:
            raise Conflict("no version is being rolled out: name the one to promote")
        async with versions.changing():
            orders = await versions.follow()
            if (rollout and rollout.run) != (orders.rollout and orders.rollout.run):
                raise Conflict("the rollout was changed meanwhile")
            name, current = await self._folder_name(name), versions.loaded[0]
            version = await self._load(name, insist=False)
            if rollout and version.model_version != rollout.model_version:
                raise Conflict(f"{name} was overwritten meanwhile")
            if not (rollout or force):
                _check(name, [await self._examine(version)])
            if version.model_version != current.model_version:
                await self._approve(version.model_version, current.name)
            needs_pin = orders.pinned or await self._newest() != version.model_version
            await self._pin(name if needs_pin else None, ends_rollout=True)

    async def abort(self) -> None:
        versions = self._versions
        async with versions.changing():
            orders = await versions.follow()
            if not (rollout := orders.rollout):
                raise Conflict("no version is being rolled out")
            await self._write("abort", lambda: versions.store(rollout.model_version, _ABORTED))
            needs_pin = orders.pinned or await self._newest() != versions.loaded[0].model_version
            await self._pin(orders.pin if needs_pin else None, ends_rollout=True)
        await asyncio.sleep(2 * WATCH_SECONDS)

    async def _give_everybody(self, rollout: Rollout, force: bool) -> None:
        """At one moment, so that no user goes to and fro while the workers change their current version."""
        async with self._versions.changing():
            rollout = await self._begin_poll(await self._still(rollout))
        findings = await self._polled(rollout)
        if not (force or rollout.forced):
            _check(rollout.name, findings)
        if not rollout.shadow and rollout.share < 1:
            await self._set_share(rollout, 1, rollout.forced)

    async def _begin_poll(self, rollout: Rollout) -> Rollout:
        await self._write_rollout(rollout := rollout.model_copy(update={"poll": secrets.token_hex(8)}))
        return rollout

    async def _polled(self, rollout: Rollout) -> list[Finding]:
        """What the gate finds in each worker, once all are running the rollout."""
        give_up_at = time.monotonic() + _LOADING_SECONDS
        while time.monotonic() < give_up_at:
            heard = await self._versions.board.heard(lambda report: report.poll == rollout.poll, seconds=1)
            reports = [each for each in heard if each.is_live]
            if all(each.poll == rollout.poll for each in reports):
                if problem := next(filter(None, (each.problem for each in reports)), None):
                    raise Conflict(f"{rollout.name} can't be rolled out: {problem}")
                return [each.finding for each in reports if each.finding]
            await self._still(rollout)
        raise Conflict(f"not every worker loaded {rollout.name} within {_LOADING_SECONDS} s")

    async def _still(self, rollout: Rollout) -> Rollout:
        stored = await self._versions.look(self._versions.records.rollout)
        if not stored or stored.poll != rollout.poll:
            raise Conflict("the rollout was changed meanwhile")
        return stored

    async def _replace(self, rollout: Rollout, by: Rollout | None) -> None:
        async with self._versions.changing():
            await self._still(rollout)
            await self._write_rollout(by)

    async def _set_share(self, rollout: Rollout, share: float, forced: bool) -> None:
        notice = WATCH_SECONDS if rollout.shadow else _NOTICE_SECONDS
        changes: dict[str, Any] = {"earlier_share": rollout.users_share(), "since": (since := time.time() + notice)}
        await self._replace(rollout, rollout.model_copy(update=changes | {"share": share, "forced": forced}))
        await asyncio.sleep(since - time.time() + 0.01)

    async def _previous(self, orders: Orders) -> str:
        """The one that the current version was promoted over, or else the next one down that works and may serve."""
        versions = self._versions
        choice = await versions.survey((current := versions.loaded[0]).name)
        replaced = verdict.replaced if (verdict := orders.verdicts.get(current.model_version)) else None
        for names in sorted(choice.line[1:], key=lambda names: replaced not in names):
            if not orders.holds(choice.entries[names[0]]):
                version = await versions.prepare(names, insist=True)
                if version and version.model_version != current.model_version:
                    return version.name
        raise Conflict(choice.doubt or f"there is no other working version below {current.name}")

    async def _newest(self) -> str | None:
        """The model version that would be tried with no pin."""
        orders, choice = await self._versions.orders(), await self._versions.survey(None)
        entries = (choice.entries[names[0]] for names in choice.line)
        return next((each.model_version for each in entries if each.model_version and not orders.holds(each)), None)

    async def _examine(self, version: Version) -> Finding:
        return await self._versions.gate.examine(_entry(self._versions.loaded[0]), _entry(version))

    async def _check_folder(self, purpose: str) -> None:
        if await self._versions.look(lambda: self._versions.folder.is_one_bundle):
            raise Conflict(f"{purpose} needs a folder of bundles, and this server has a single bundle")

    async def _folder_name(self, name: str) -> str:
        """`name` may be a model version."""
        versions = self._versions
        entries = await versions.look(versions.folder.entries)
        if name in (names := [each.name for each in entries]):
            return name
        known = [*map(_entry, versions.loaded), *entries]
        if found := next((each.name for each in known if each.model_version == name and each.name in names), None):
            return found
        raise UnknownVersion(f"expected one of {', '.join(names)}", "version")

    async def _load(self, name: str, insist: bool) -> Version:
        versions = self._versions
        choice = await versions.survey(name)
        if not choice.line:
            raise Conflict(f"{name} is held back: {choice.held[name].reason}")
        if version := await versions.prepare(names := choice.line[0], insist):
            return version
        reasons = (versions.refused[each].reason for each in names if each in versions.refused)
        raise Conflict(f"{name} was refused: {'; '.join(reasons)}")

    async def _approve(self, model_version: str, replaced: str | None) -> None:
        def write() -> None:
            before = self._versions.records.verdicts().get(model_version)
            verdict = Verdict("passed", "an operator chose it", replaced or (before and before.replaced) or None)
            self._versions.store(model_version, verdict)
            self._versions.records.forget_abort(model_version)

        await self._write("verdict", write)

    async def _pin(self, name: str | None, ends_rollout: bool = False) -> None:
        await self._write("pin", lambda: self._versions.folder.pin(name))
        if ends_rollout:
            await self._write("rollout", lambda: self._versions.records.write_rollout(None))
        await self._versions.follow()

    async def _write_rollout(self, rollout: Rollout | None) -> None:
        await self._write("rollout", lambda: self._versions.records.write_rollout(rollout))
        await self._versions.follow()

    async def _write(self, what: str, write: Callable[[], None]) -> None:
        try:
            await self._versions.look(write)
        except (OSError, DinserveError) as error:
            raise Conflict(f"can't write the {what} in the folder of versions: {error}") from None
