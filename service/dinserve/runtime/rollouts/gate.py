"""Whether a new version would refuse requests that the current one answers. Neither has to be loaded for that."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from dinserve.bundle.features import Features
from dinserve.errors import RequestError
from dinserve.options import Limits
from dinserve.request.padded_rows import PaddedRows
from dinserve.request.parsing import RequestParser
from dinserve.runtime.rollouts.recent import KEPT_SECONDS, Body, Recent, Tensors
from dinserve.runtime.rollouts.records import Verdict
from dinserve.runtime.version_folder import Entry
from dinserve.scoring.sampling import RequestSampler
from dinserve.settings import Settings

log = logging.getLogger(__name__)

ENOUGH_REQUESTS = 10
"""So many real ones outweigh a doubt."""
_AGAIN_SECONDS, _AGAIN_SECONDS_IF_CLEAN = 0.5, 60
_CLEARING = Verdict("doubted", "it takes this worker's requests, and the others have a moment to try theirs")
_CLEARING_SECONDS = 1.5
_PASSED = Verdict("passed", "it takes the requests that callers send")


class Finding(NamedTuple):
    refusal: str | None
    """Of a real request."""
    doubt: str | None
    """Its refusal of a made-up request, which callers may or may not send."""
    accepted: int
    refused: int


def objection(findings: Sequence[Finding], enough: int = ENOUGH_REQUESTS) -> Verdict | None:
    if refusal := next(filter(None, (each.refusal for each in findings)), None):
        return Verdict("refusing", refusal)
    doubt = next(filter(None, (each.doubt for each in findings)), None)
    return Verdict("doubted", doubt) if doubt and sum(each.accepted for each in findings) < enough else None


def _made_up(features: Features, has_events: bool) -> Iterator[dict[str, Any]]:
    """Each way of asking that a model allows."""
    yield (full := RequestSampler(features).request(candidates=8, history=4))
    supplied = {name for targets in features.from_catalogue.values() for name in targets}
    sections = {key: each for key, each in full.items() if isinstance(each, dict)}
    yield full | {key: {name: each[name] for name in each.keys() - supplied} for key, each in sections.items()}
    if features.outputs:
        yield full | {"powers": dict.fromkeys(features.output_names, 1), "top_k": 1}
    if has_events:
        user = {name: value for name, value in full["user"].items() if name != features.user_id}
        yield {"user_key": 1, "user": user, "candidates": full["candidates"]}


def _fits(sent: str, expected: str, is_typed: bool) -> bool:
    """Of two datatypes. Integers pass for text, and where a request names no types, any number for a float."""
    if sent == expected or (sent, expected) == ("INT64", "BYTES"):
        return True
    return not is_typed and sent != "BYTES" and expected.startswith("FP")


class _Rules:
    """What one version takes."""

    def __init__(self, entry: Entry, limits: Limits) -> None:
        assert entry.features
        self.features, self._parse = entry.features, RequestParser(entry.features, limits)
        self._inputs = PaddedRows(entry.features, limits).inputs

    def refusal(self, body: Body, current: Self) -> str | None:
        """Tensors have the shapes and types that `current` asks for, since it took them."""
        if isinstance(body, Tensors):
            return next(self._misfits(body, current), None)
        try:
            self._parse(body)
        except RequestError as error:
            return str(error)
        return None

    def _misfits(self, tensors: Tensors, current: Self) -> Iterator[str]:
        for name, own in self._inputs.items():
            sent = current._inputs.get(name, own)
            if name not in tensors.names:
                if not own.optional:
                    yield f"{name}: missing; expected it with shape [rows, {own.width}]"
            elif sent.width != own.width:
                yield f"{name}: has shape [rows, {sent.width}]; expected [rows, {own.width}]"
            elif not _fits(sent.datatype, own.datatype, tensors.are_typed):
                yield f"{name}: has datatype {sent.datatype}; expected {own.datatype}"


def _examine(current: Entry, new: Entry, bodies: Sequence[Body], settings: Settings) -> Finding:
    before, after = _Rules(current, settings.limits), _Rules(new, settings.limits)

    def lost(bodies: Sequence[Body]) -> tuple[list[str], int]:
        refusals = [(body, why) for body in bodies if (why := after.refusal(body, before))]
        return [why for body, why in refusals if not before.refusal(body, before)], len(bodies) - len(refusals)

    real, accepted = lost(bodies)
    made_up, _ = lost(list(_made_up(before.features, settings.events is not None)))
    refusal = doubt = None
    if real:
        count = f"{len(real)} of {len(real) + accepted} recent requests"
        refusal = f"it would refuse {count} that {current.name} answers ({real[0]})"
    if made_up:
        doubt = (
            f"it would refuse a request that {current.name} takes ({made_up[0]}), "
            "and too few have arrived to show that callers send none like it"
        )
    return Finding(refusal, doubt, accepted, len(real))


class Gate:
    """One worker's. Workers come to agree through the verdicts that they store."""

    def __init__(self, settings: Settings, recent: Recent, store: Callable[[str, Verdict], Awaitable[None]]) -> None:
        self._settings, self._recent, self._store = settings, recent, store
        self._last: dict[tuple[str | None, str | None], tuple[float, Verdict | None]] = {}
        """By pair of model versions: until when an answer stands."""
        self._first_seen: dict[tuple[str | None, str | None], float] = {}
        self._review_at = 0.0

    async def examine(self, current: Entry, new: Entry) -> Finding:
        return await asyncio.to_thread(_examine, current, new, self._recent.bodies(), self._settings)

    async def hold(self, current: Entry | None, new: Entry, stored: Verdict | None) -> Verdict | None:
        """Why `new` may not take the place of `current`. Only a doubt is looked at again."""
        if stored and stored.kind != "doubted":
            return stored if stored.holds else None
        if not (current and new.model_version) or current.model_version == new.model_version:
            return None
        now, pair = time.monotonic(), (current.model_version, new.model_version)
        until, before = self._last.get(pair, (0, None))
        if now < until:
            return before
        finding = await self.examine(current, new)
        # Where callers are so few that enough requests are never in memory at once, one must do.
        has_waited = now >= self._first_seen.setdefault(pair, now) + KEPT_SECONDS
        verdict = found = objection([finding], 1 if has_waited else ENOUGH_REQUESTS)
        if finding.doubt and not found and before is not _CLEARING:
            verdict = _CLEARING
        wait = _CLEARING_SECONDS if verdict is _CLEARING else _AGAIN_SECONDS if verdict else _AGAIN_SECONDS_IF_CLEAN
        self._last = {key: each for key, each in self._last.items() if each[0] + _AGAIN_SECONDS_IF_CLEAN > now}
        self._last[pair] = time.monotonic() + wait, verdict
        self._first_seen = {key: each for key, each in self._first_seen.items() if key in self._last}
        if found and (not stored or found.kind != stored.kind):
            await self._share(new.model_version, found)
        elif not verdict and (finding.doubt or stored):
            await self._share(new.model_version, _PASSED)
        return verdict

    async def review(self, below: Entry, serving: Entry) -> bool:
        """Judges a version that a start put in service unjudged. Whether that is done.

        It has probably been serving for long, so a few stray requests mustn't turn it out.
        """
        bodies, now = self._recent.bodies(), time.monotonic()
        if self._review_at and (now < self._review_at or len(bodies) < ENOUGH_REQUESTS):
            return False
        self._review_at = now + _AGAIN_SECONDS
        native = [each for each in bodies if not isinstance(each, Tensors)]
        finding = await asyncio.to_thread(_examine, below, serving, native, self._settings)
        accepted = finding.accepted + len(bodies) - len(native)  # Tensors are kept only once it has answered them.
        if finding.doubt and serving.model_version:
            if max(accepted, finding.refused) < ENOUGH_REQUESTS:
                return False
            verdict = (
                Verdict("refusing", finding.refusal) if finding.refusal and finding.refused > accepted else _PASSED
            )
            await self._share(serving.model_version, verdict)
        return True

    async def overrule(self, pinned: Entry, stored: Verdict) -> None:
        """So that a version that was pinned by hand stays in service once the pin is gone."""
        if pinned.model_version and stored.kind in ("doubted", "refusing"):
            await self._share(pinned.model_version, Verdict("passed", "an operator pinned it"))

    async def _share(self, model_version: str, verdict: Verdict) -> None:
        try:
            await self._store(model_version, verdict)
        except Exception as error:
            log.warning("Can't tell the other workers of the gate's verdict on %s: %s", model_version, error)
