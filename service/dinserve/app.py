"""The FastAPI application: who may call what, errors, and start-up."""

import gc
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from dinserve.access import Access
from dinserve.errors import Conflict, DinserveError, InvalidRequest, RequestError, field_path
from dinserve.openapi import predict_operation
from dinserve.predict_endpoint import PredictEndpoint, error_body, error_headers
from dinserve.request_log import RequestLog
from dinserve.routes import ADMIN_PREFIX, OPEN_PATHS, routes
from dinserve.service import Service
from dinserve.settings import Settings

log = logging.getLogger(__name__)

_MAX_OTHER_BODY_BYTES = 4096
_SWITCH_SECONDS = 0.0005  # Python's 5 ms would be the wait of each step of each request while a model loads.


class App(FastAPI):
    def __init__(self, settings: Settings, shared_folder: Path) -> None:
        """`shared_folder` is an empty one that all of the server's workers are given."""
        super().__init__(
            title="dinserve",
            version=version("dinserve"),
            description="Click-through rates from a Deep Interest Network.",
            lifespan=self._run,
            redoc_url=None,
            max_body_size=_MAX_OTHER_BODY_BYTES,
            exception_handlers=dict.fromkeys((HTTPException, RequestValidationError, DinserveError), _error_response),
        )
        self.service, self._settings, self._access = Service(settings, shared_folder), settings, Access(settings)
        self.include_router(routes(self.service))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await super().__call__(scope, receive, _without_tracebacks(send))
        path = scope["path"]
        if path == "/predict" and scope["method"] == "POST":  # It skips the middleware and the router, for speed.
            return await self._predict(scope, receive, send)
        try:
            if path.startswith(ADMIN_PREFIX):
                self._access.check_admin(scope["headers"])
            elif path not in OPEN_PATHS:
                self._access.check(scope["headers"])
        except RequestError as error:
            return await (await _error_response(None, error))(scope, receive, send)
        return await super().__call__(scope, receive, send)

    @asynccontextmanager
    async def _run(self, _: FastAPI) -> AsyncIterator[None]:
        settings, request_log = self._settings, None
        if settings.request_log:
            size = int(settings.request_log_mb * 2**20)
            request_log = RequestLog(settings.request_log, settings.request_log_rate, size, settings.worker_count)
        await self.service.start()
        self._predict = PredictEndpoint(self.service, self._access, request_log, settings)
        self.router.add_route("/predict", self._predict, methods=["POST"])  # type: ignore[arg-type]
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.collect()
        gc.freeze()  # A full collection would otherwise walk all the imported modules, during some request.
        yield
        await self.service.stop()
        if request_log:
            request_log.close()

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema = schema | {"paths": {"/predict": {"post": predict_operation(self.service.model)}, **schema["paths"]}}
        schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
        return schema | {"components": schema["components"] | schemes, "security": [{"key": []}, {}]}


def _without_tracebacks(send: Send) -> Send:
    """A start that fails for a cause that we name is logged as that cause alone."""

    async def send_briefly(message: Any) -> None:
        if message["type"] == "lifespan.startup.failed" and isinstance(
            error := sys.exception(), DinserveError | OSError
        ):
            message = message | {"message": str(error)}
        await send(message)

    return send_briefly


async def _error_response(request: Request | None, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        code = HTTPStatus(error.status_code).name.lower()
        return JSONResponse(error_body(code, error.detail), error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = InvalidRequest(problem["msg"], field_path(*problem["loc"]).encode(errors="replace").decode())
    refusal = error if isinstance(error, RequestError) else Conflict(str(error))
    body = error_body(refusal.code, str(refusal), refusal.field)
    return JSONResponse(body, refusal.status, error_headers(refusal.status))
