"""The FastAPI application: its routes, and what happens at start-up."""

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from dinserve.errors import Unavailable
from dinserve.features import Features, Frozen
from dinserve.model import Model
from dinserve.openapi import predict_operation
from dinserve.predict_endpoint import PredictEndpoint, error_body
from dinserve.service import Service
from dinserve.settings import Settings


class ModelInfo(Frozen):
    model_version: str
    description: str
    verified_against: str | None
    features: Features


class App(FastAPI):
    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(
            title="dinserve",
            version=version("dinserve"),
            description=f"Click-through rates from model {model.manifest.model_version}.",
            lifespan=self._run,
            redoc_url=None,
            exception_handlers={HTTPException: _http_error},
        )
        self._model, self._settings = model, settings
        self.get("/healthz", summary="The process is alive, and needs no restart")(self.healthz)
        self.get("/readyz", summary="The model is checked, warm and taking requests")(self.readyz)
        self.get("/model", summary="The model's version and features")(self.model_info)
        self.get("/cache", summary="This worker's caches of rows from Redis")(self.cache)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Scoring skips the middleware and the router, which would add a fifth to a small request's time.
        if scope["type"] == "http" and scope["path"] == "/predict" and scope["method"] == "POST":
            await self._predict(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    @asynccontextmanager
    async def _run(self, _: FastAPI) -> AsyncIterator[None]:
        service = Service(self._model, self._settings)
        self._predict = PredictEndpoint(service, self._settings.deadline_ms)
        self.router.add_route("/predict", self._predict, methods=["POST"])  # type: ignore[arg-type]
        await service.start()
        gc.collect()
        gc.freeze()  # A full collection would otherwise walk all the imported modules, during some request.
        yield
        await service.stop()

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        return schema | {"paths": {"/predict": {"post": predict_operation(self._model)}, **schema["paths"]}}

    async def healthz(self) -> dict[str, str]:
        if fault := self._model.engine.fault:  # Only a restart can mend it.
            raise HTTPException(503, fault, {"Retry-After": "1"})
        return {"status": "ok"}

    async def readyz(self) -> dict[str, str]:
        if problem := self._model.engine.fault or self._model.source.why_not_ready:
            raise HTTPException(503, problem, {"Retry-After": "1"})
        return {"status": "ready", "model_version": self._model.manifest.model_version}

    async def cache(self) -> dict[str, dict[str, int]]:
        return self._model.source.statistics()

    async def model_info(self) -> ModelInfo:
        return ModelInfo.model_validate(self._model.manifest, from_attributes=True)


async def _http_error(request: Request, error: HTTPException) -> JSONResponse:
    code = Unavailable.code if error.status_code == Unavailable.status else HTTPStatus(error.status_code).name.lower()
    return JSONResponse(error_body(code, error.detail), error.status_code, error.headers)
