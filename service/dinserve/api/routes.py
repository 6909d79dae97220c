"""The routes that don't score."""

from typing import Any, Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from dinserve.bundle.features import Features, Frozen
from dinserve.bundle.features.recall import in_words
from dinserve.errors import Conflict
from dinserve.options import AttentionChoice, Limits
from dinserve.runtime.service import Service
from dinserve.runtime.version_choice import Choice
from dinserve.runtime.version_folder import Entry, unverified_in
from dinserve.runtime.versions import Versions

OPEN_PATHS = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
ADMIN_PREFIX = "/admin/"
State = Literal["serving", "loaded", "refused", "held back", "not loaded"]


class ModelInfo(Frozen):
    model_version: str
    model: str
    weights_digest: str
    description: str
    verified_against: str | None
    unverified: tuple[str, ...]
    device: str
    gpu_failure: str | None
    attention: dict[str, AttentionChoice]
    features: Features
    by_user: str
    """What a request's `user_key` fills in, or why it can't."""
    limits: Limits
    example: dict[str, Any]


class VersionInfo(Frozen):
    name: str
    state: State
    model_version: str | None
    refusal: str | None
    """Why it was refused or is held back."""
    same_as: str | None
    """The version that it is a link to or a copy of."""
    model_name: str | None
    verified_against: str | None
    unverified: tuple[str, ...]


class VersionList(Frozen):
    pinned: str | None
    versions: list[VersionInfo]


class Pin(Frozen):
    version: str


def _describe(name: str, versions: Versions, choice: Choice) -> VersionInfo:
    entry, hold, refusal = choice.entries.get(name, Entry(name)), choice.held.get(name), versions.refused.get(name)
    state: State = "refused" if refusal else "held back" if hold else "not loaded"
    if loaded := next((each for each in versions.loaded if each.name == name), None):
        state = "serving" if loaded is versions.loaded[0] else "loaded"
        entry = Entry.of(name, loaded.model.manifest)  # Its folder may hold something else by now.
    why = refusal or hold
    return VersionInfo(
        name=name,
        model_version=entry.model_version,
        model_name=entry.model_name,
        verified_against=entry.verified_against,
        unverified=entry.unverified,
        state=state,
        refusal=why.reason if why else None,
        same_as=hold.same_as if hold else None,
    )


def routes(service: Service) -> APIRouter:
    router, versions = APIRouter(), service.versions

    @router.get("/healthz", summary="The process is alive, and needs no restart")
    async def healthz() -> dict[str, str]:
        await service.check_alive()
        return {"status": "ok"}

    @router.get("/readyz", summary="The model is checked, warm and taking requests")
    async def readyz() -> dict[str, str]:
        await service.check_ready()
        ready = {"status": "ready", "model_version": service.model.manifest.model_version}
        # Every replica shares the store, so to fail here would also stop the callers that send their own histories.
        return ready | {"event_store": service.events.fault or "ok"} if service.events else ready

    @router.get("/model", summary="The current model's version, device and features, the limits, and an example")
    async def model() -> ModelInfo:
        current = service.model
        described = {
            name: getattr(current.manifest, name) for name in ModelInfo.model_fields if hasattr(current.manifest, name)
        }
        engine = current.engine
        described |= {"device": engine.device, "gpu_failure": engine.gpu_failure, "attention": engine.paths}
        described |= {"unverified": unverified_in(current.manifest), "features": service.shown_features(current)}
        described["by_user"] = in_words(current.features)
        return ModelInfo(**described, limits=current.limits, example=service.example_of(current))

    @router.get("/cache", summary="This worker's caches of rows from Redis")
    async def cache() -> dict[str, dict[str, int]]:
        return service.model.source.statistics()

    @router.get("/metrics", summary="Prometheus metrics, summed over the workers", response_class=Response)
    async def metrics() -> Response:
        if not service.metrics.enabled:
            raise Conflict("this server's metrics are off")
        return Response(await service.scrape(), media_type=CONTENT_TYPE_LATEST)

    @router.get("/versions", summary="The versions in the folder, highest first, as this worker has them")
    async def list_versions() -> VersionList:
        pinned = await versions.pinned()
        choice = await versions.survey(pinned)
        names = dict.fromkeys([*choice.entries, *(each.name for each in versions.loaded)])
        return VersionList(pinned=pinned, versions=[_describe(name, versions, choice) for name in names])

    @router.post(f"{ADMIN_PREFIX}pin", summary="Serve this version, whatever else arrives")
    async def pin(body: Pin) -> VersionList:
        await versions.pin(body.version)
        return await list_versions()

    @router.delete(f"{ADMIN_PREFIX}pin", summary="Serve the newest version again")
    async def unpin() -> VersionList:
        await versions.pin(None)
        return await list_versions()

    @router.post(
        f"{ADMIN_PREFIX}rollback", summary="Pin the next working version below the current one that differs from it"
    )
    async def roll_back() -> VersionList:
        await versions.roll_back()
        return await list_versions()

    return router
