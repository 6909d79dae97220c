"""One loaded version of a model."""

import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from dinserve.arrays import Floats
from dinserve.bundle.reader import Bundle
from dinserve.bundle.summary import Summary
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.engines.engine import Engine
from dinserve.engines.probes import replay_probes
from dinserve.errors import BundleError, InvalidRequest, Unavailable
from dinserve.events.record import Past
from dinserve.options import Limits
from dinserve.request.pacing import pause
from dinserve.request.pacing import without_waiting as without_waiting
from dinserve.request.padded_rows import PaddedRows
from dinserve.request.parsing import Request, RequestParser
from dinserve.rows.overlay import Overlay
from dinserve.rows.row_source import Source
from dinserve.scoring.assembly import Assembled, Assembler, ids_of
from dinserve.scoring.catalogue_values import Filler
from dinserve.scoring.derived_inputs import derive
from dinserve.scoring.direct_rows import DirectRows
from dinserve.scoring.explaining import Explainer
from dinserve.scoring.oddities import MapCheck
from dinserve.scoring.origins import Origins, Resolved
from dinserve.scoring.parts import Divider, joined
from dinserve.scoring.recall.recaller import ReadEvents, Recaller
from dinserve.scoring.reply_notes import Notes

_DEFAULT_LIMITS = Limits()

Runner = Callable[[Engine, Assembled], Awaitable[list[Floats]]]
"""Encodes the jobs in place, and gives each one's scores. It decides only when, and on which thread."""


def scores_in(reply: dict[str, Any]) -> Floats:
    """All its outputs, in the shape that `Engine.run` gives."""
    outputs = list(reply.get("outputs", {}).values())
    return np.stack(outputs, 1) if len(outputs) > 1 else np.asarray(reply["scores"])


def run_here(engine: Engine, assembled: Assembled) -> list[Floats]:
    assembled.jobs = list(map(engine.encode, assembled.jobs))
    return [engine.run([job]) for job in assembled.jobs]


def _one_moment_of(live: Overlay | None) -> AbstractContextManager[Overlay | None]:
    return live.as_it_is_now() if live else nullcontext()


class Preparer:
    """The first half of a request's path, from its body to the engine's jobs."""

    def __init__(self, bundle: Bundle, source: Source, limits: Limits = _DEFAULT_LIMITS) -> None:
        self.features = features = bundle.manifest.features
        self.source, self.parse, self._filler = source, RequestParser(features, limits), Filler(features)
        self._assemble = Assembler(features, {name: bundle.special_rows(name)[0] for name in features.tables})
        self._direct = DirectRows(features, source)
        self.divider, self._map_checks = Divider(features), [MapCheck(features, hit) for hit in features.hits.values()]

    async def prepare(
        self, request: Request, read_events: ReadEvents | None = None, origins: Origins | None = None
    ) -> tuple[Assembled, Notes]:
        """With the bundle's files as the source, and outside a server, this never suspends."""
        notes, overlay = Notes(self.features, request), self.source.overlay
        if not request.count:
            return Assembled([]), notes
        if request.maps_to_recall is not None:
            return await self._by_user(request, notes, read_events, origins), notes
        if (steps := self.divider.steps(request)) or origins:
            with _one_moment_of(overlay) as moment:
                return await self._in_parts(request, steps, notes, overlay, moment, origins), notes
        return await self._at_once(request, notes, overlay, overlay, self._map_checks), notes

    @cached_property
    def _recaller(self) -> Recaller:
        return Recaller(self.features, self.source)

    async def _by_user(
        self, request: Request, notes: Notes, read_events: ReadEvents | None, origins: Origins | None
    ) -> Assembled:
        if not read_events:
            message = "there is no event store to read the user's past from. Serve with --events, or send the history"
            raise InvalidRequest(message, "user_key")
        past = await read_events(str(request.user_key))
        if problem := self.source.why_not_ready:
            raise Unavailable(problem)
        with _one_moment_of(live := self.source.overlay) as moment:
            notes.recalled = await self._recaller.complete(request, past, moment)
            return await self._in_parts(request, self.divider.steps(request), notes, live, moment, origins)

    async def _in_parts(
        self,
        request: Request,
        steps: list[slice],
        notes: Notes,
        live: Overlay | None,
        moment: Overlay | None,
        origins: Origins | None,
    ) -> Assembled:
        """Each part is a request of its own. All see the live updates of one moment. With no steps, it is one part."""
        if not steps:
            return await self._at_once(request, notes, live, moment, self._map_checks, origins)
        shared, parts = [each for each in self._map_checks if self.divider.is_shared(request, each.name)], []
        for check in shared:
            await check.note(request, notes)
        map_checks = [each for each in self._map_checks if each not in shared]
        for step in steps:
            await pause()
            part = self.divider.take(request, step)
            own = Notes(self.features, part)
            own.recalled = notes.recalled
            parts.append(await self._at_once(part, own, live, moment, map_checks, origins))
            notes.include(own)
        return await joined(parts, steps)

    async def _at_once(
        self,
        request: Request,
        notes: Notes,
        live: Overlay | None,
        overlay: Overlay | None,
        map_checks: list[MapCheck],
        origins: Origins | None = None,
    ) -> Assembled:
        """`overlay` is `live`, or a moment of it."""
        source = self.source
        if problem := source.why_not_ready:
            raise Unavailable(problem)
        sent = dict(request.columns) if origins else request.columns
        if wanted := self._filler.wanted(request):
            to_fetch = {key: overlay.items_to_fetch(ids) for key, ids in wanted.items()} if overlay else wanted
            entries, unavailable = await source.entries(to_fetch)
            # From here to the next await is the one moment at which the request reads the live updates.
            if overlay:
                for key, ids in wanted.items():
                    overlay.patch_entries(ids, entries[key])
            self._filler.fill(request, wanted, entries, unavailable, notes)
        derive(self.features, request)
        all_ids = {each.name: ids_of(each, request) for each in self.features.id_features}
        if source.hider:
            notes.is_of_erased = source.hider.is_of_erased(request.user_key, all_ids)
            source.hider.hide(all_ids)
        notes.id_counts = tuple(map(len, all_ids.values()))
        patches = overlay.take_rows(all_ids) if overlay else None
        notes.last_update = overlay.last_update if overlay else None
        stale = source.may_lack_updates or live is not source.overlay
        blank = self._assemble.blank(request.count)
        rows = self._direct.write(all_ids, *blank) | await source.rows(all_ids)
        if overlay and patches:
            overlay.patch_rows(patches, all_ids, rows)
        if stale or source.may_lack_updates:
            notes.degrade_all("stale:updates")
        assembled = self._assemble(request, rows, notes, *blank)
        for check in map_checks:
            await check.note(request, notes)
        if origins:
            described = (entries, unavailable) if wanted else ({}, {})
            await origins.add(Resolved(request, sent, *described, rows, overlay, source.hider), notes.recalled)
        return assembled


class Model(Preparer):
    """Proven on its probes. A request holds one from start to end."""

    summary: Summary | None = None
    """Set by a server that compares its traffic with it."""

    def __init__(
        self,
        bundle: Bundle,
        engine: Engine | None = None,
        limits: Limits = _DEFAULT_LIMITS,
        source: Source | None = None,
    ) -> None:
        if bundle.manifest.left_out and not source:
            raise BundleError(f"{bundle.path} is a thin bundle, whose rows are in Redis: it needs --redis-url")
        self.manifest, self.limits, self.engine = bundle.manifest, limits, engine or CpuEngine(bundle.network())
        replay_probes(bundle.read("probes"), self.engine)
        super().__init__(bundle, source or Source(bundle, self.engine.holds_rows_of), limits)
        self.explainer, self.padded_rows = Explainer(self.features, self.engine), PaddedRows(self.features, limits)

    async def answer(
        self, request: Request, run: Runner, read_events: ReadEvents | None = None, origins: Origins | None = None
    ) -> tuple[dict[str, Any], Notes, Assembled]:
        """The whole path of a parsed request, for every caller."""
        assembled, notes = await self.prepare(request, read_events, origins)
        return self.reply(request, assembled, notes, await run(self.engine, assembled)), notes, assembled

    def reply(self, request: Request, assembled: Assembled, notes: Notes, job_scores: list[Floats]) -> dict[str, Any]:
        scores, outputs = job_scores[0] if job_scores else np.empty(0, np.float32), None
        if assembled.order is not None:
            scores = np.empty((request.count, *scores.shape[1:]), np.float32)
            scores[assembled.order] = np.concatenate(job_scores)
        if names := self.features.output_names:
            columns = np.ascontiguousarray(scores.reshape(-1, len(names)).T)
            if np.isnan(columns).any():
                position, place = np.argwhere(np.isnan(columns.T))[0]
                raise self._not_finite(position, f"output {names[place]}")
            scores, outputs = columns[0], dict(zip(names, columns, strict=True))
        elif math.isnan(scores.dot(scores)):
            raise self._not_finite(int(np.isnan(scores).argmax()), "score")
        reply: dict[str, Any] = {"scores": scores, "model_version": self.manifest.model_version}
        if outputs:
            reply["outputs"] = outputs
        if request.ranking:
            reply |= request.ranking.of(scores, outputs)
        if notes.unknown:
            reply["unknown"] = notes.unknown
        if request.ignored:
            reply["ignored"] = request.ignored
        if notes.degraded:
            reply["degraded"] = notes.degraded
        return reply

    def _not_finite(self, position: int, what: str) -> InvalidRequest:
        message = f"its {what} isn't finite; expected numbers of the size that the model was trained on"
        if self.engine.precision == "fp16":
            message += ", and embeddings small enough for the server's --precision fp16"
        return InvalidRequest(message, f"candidates[{position}]")

    def predict(self, body: bytes | dict[str, Any], past: Past | None = None) -> dict[str, Any]:
        """The reply to a /predict body, computed on this thread from the bundle's files and the user's `past`."""
        return self.answer_here(body, past)[0]

    def answer_here(self, body: bytes | dict[str, Any], past: Past | None = None) -> tuple[dict[str, Any], Notes]:

        async def read_events(_: str) -> Past | None:
            return past

        async def run(engine: Engine, assembled: Assembled) -> list[Floats]:
            return run_here(engine, assembled)

        return without_waiting(self.answer(self.parse(body), run, None if past is None else read_events))[:2]
