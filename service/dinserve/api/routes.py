"""The routes that don't score."""

from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from dinserve.bundle.features import Features, Frozen
from dinserve.bundle.features.recall import in_words
from dinserve.errors import Conflict
from dinserve.options import AttentionChoice, Limits
from dinserve.runtime.service import Service
from dinserve.runtime.version_folder import unverified_in

OPEN_PATHS = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
ADMIN_PREFIX = "/admin/"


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


def routes(service: Service) -> APIRouter:
    router = APIRouter()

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

    return router
