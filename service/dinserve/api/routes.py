"""The routes that don't score."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST

from dinserve.bundle.features import Features, Frozen
from dinserve.bundle.features.recall import in_words
from dinserve.errors import Conflict
from dinserve.options import AttentionChoice, Limits
from dinserve.runtime.models.served import Served
from dinserve.runtime.service import Service
from dinserve.runtime.version_folder import unverified_in

OPEN_PATHS = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}
ADMIN_PREFIX = "/admin/"
ModelName = Annotated[str | None, Query(description="Which model, on a server that has several.")]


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


class ModelState(Frozen):
    name: str
    model_version: str | None
    problem: str | None


class ModelList(Frozen):
    several: bool
    """The server has a folder of models, so requests must name one."""
    models: list[ModelState]


def _state(served: Served) -> ModelState:
    version = None if (problem := served.why_not_ready) else served.current.manifest.model_version
    return ModelState(name=served.name, model_version=version, problem=problem)


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz", summary="The process is alive, and needs no restart")
    async def healthz() -> dict[str, str]:
        await service.check_alive()
        return {"status": "ok"}

    @router.get("/readyz", summary="The model is checked, warm and taking requests")
    async def readyz(model: ModelName = None) -> dict[str, Any]:
        await service.check_ready(model)
        ready: dict[str, Any] = {"status": "ready"}
        if service.models.only or model:
            ready["model_version"] = service.models.named(model).current.manifest.model_version
        else:
            ready["models"] = {each.name: _state(each).model_version for each in service.models.by_name.values()}
        # Every replica shares the store, so to fail here would also stop the callers that send their own histories.
        return ready | {"event_store": service.events.fault or "ok"} if service.events else ready

    @router.get("/models", summary="The models, each with its current version or why it isn't in service")
    async def list_models() -> ModelList:
        models = service.models
        return ModelList(several=models.are_several, models=list(map(_state, models.by_name.values())))

    @router.get("/model", summary="The current model's version, device and features, the limits, and an example")
    async def model(model: ModelName = None) -> ModelInfo:
        current = service.models.named(model).current
        described = {
            name: getattr(current.manifest, name) for name in ModelInfo.model_fields if hasattr(current.manifest, name)
        }
        engine = current.engine
        described |= {"device": engine.device, "gpu_failure": engine.gpu_failure, "attention": engine.paths}
        described |= {"unverified": unverified_in(current.manifest), "features": service.shown_features(current)}
        described["by_user"] = in_words(current.features)
        return ModelInfo(**described, limits=current.limits, example=service.example_of(current))

    @router.get("/cache", summary="This worker's caches of rows from Redis")
    async def cache(model: ModelName = None) -> dict[str, dict[str, int]]:
        return service.models.named(model).current.source.statistics()

    @router.get("/metrics", summary="Prometheus metrics, summed over the workers", response_class=Response)
    async def metrics() -> Response:
        if not service.metrics.enabled:
            raise Conflict("this server's metrics are off")
        return Response(await service.scrape(), media_type=CONTENT_TYPE_LATEST)

    return router
