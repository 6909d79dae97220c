"""The FastAPI application: who may call what, errors, and start-up."""

import gc
import logging
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from dinserve.api.access import Access
from dinserve.api.openapi import events_operation, scoring_operations
from dinserve.api.page_routes import PAGE_PATHS, page_routes
from dinserve.api.parent_watch import ParentWatch
from dinserve.api.post_endpoint import PostEndpoint, error_headers
from dinserve.api.protocols.base import Protocol, StandardProtocol
from dinserve.api.protocols.events import EVENTS_PATH, Events
from dinserve.api.protocols.native import Native, error_body
from dinserve.api.protocols.open_inference import OpenInference
from dinserve.api.protocols.tensorflow_serving import TensorFlowServing
from dinserve.api.routes import ADMIN_PREFIX, OPEN_PATHS, routes
from dinserve.api.user_routes import USERS_PREFIX, user_routes
from dinserve.api.version_routes import version_routes
from dinserve.errors import Conflict, DinserveError, InvalidRequest, RequestError, field_path
from dinserve.events.event import MAX_BODY_BYTES
from dinserve.runtime.allocator import keep_freed_memory
from dinserve.runtime.service import Service
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Outcomes
from dinserve.telemetry.request_log import RequestLog

log = logging.getLogger(__name__)

_MAX_OTHER_BODY_BYTES = 4096
_NATIVE_PATHS = ("/predict", "/explain")
_MODEL = r"/models/(?P<name>[^/]+)(/versions/(?P<version>[^/]+))?"
_STANDARD_PREFIXES = ("/v1/", "/v2")
_KEPT_BYTES = 2**26
_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # At 700, the requests in a deep queue are walked again and again.
_SWITCH_SECONDS = 0.0005  # Python's 5 ms would be the wait of each step of each request while a model loads.


class App(FastAPI):
    def __init__(self, settings: Settings, shared_folder: Path, parent_watch: ParentWatch | None = None) -> None:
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
        self._parent_watch = parent_watch
        self._native, self._events = Native(self.service, self._access), Events(self.service)
        inference, serving = OpenInference(self.service), TensorFlowServing(self.service)
        self._standard = {re.compile(f"/v2{_MODEL}/infer"): inference, re.compile(f"/v1{_MODEL}:predict"): serving}
        for router in (
            routes(self.service),
            version_routes(self.service),
            user_routes(self.service),
            page_routes(),
            inference.routes(),
            serving.routes(),
        ):
            self.include_router(router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await super().__call__(scope, receive, _without_tracebacks(send))
        path = scope["path"]
        if scope["method"] == "POST" and (protocol := self._protocol(scope)):  # Skipping the router, for speed
            return await self._score(protocol, scope, receive, send)
        if path == EVENTS_PATH and scope["method"] == "POST":
            return await self._take_events(self._events, scope, receive, send)
        try:
            if path.startswith((ADMIN_PREFIX, USERS_PREFIX)):
                self._access.check_admin(scope["headers"])
            elif path not in OPEN_PATHS and path not in PAGE_PATHS:
                self._access.check(scope["headers"])
        except RequestError as error:
            return await (await _error_response(Request(scope), error))(scope, receive, send)
        return await super().__call__(scope, receive, send)

    def _protocol(self, scope: Scope) -> Protocol | None:
        if scope["path"] in _NATIVE_PATHS:
            return self._native
        for pattern, protocol in self._standard.items():
            if match := pattern.fullmatch(scope["path"]):
                scope["path_params"] = match.groupdict()
                return protocol
        return None

    @asynccontextmanager
    async def _run(self, _: FastAPI) -> AsyncIterator[None]:
        settings, request_log = self._settings, None
        if settings.request_log:
            size = int(settings.request_log_mb * 2**20)
            request_log = RequestLog(settings.request_log, settings.request_log_rate, size, settings.worker_count)
        await self.service.start()
        metrics, access, most_bytes = self.service.metrics, self._access, settings.max_body_bytes
        scored, stored = Outcomes("requests", metrics.success), Outcomes("event_requests", metrics.events_stored)
        self._score = PostEndpoint(settings, metrics, scored, access.check_scoring, most_bytes, request_log)
        self._take_events = PostEndpoint(
            settings, metrics, stored, access.check_writing, min(most_bytes, MAX_BODY_BYTES)
        )
        for path in (*_NATIVE_PATHS, EVENTS_PATH):  # So that other methods get a 405
            self.router.add_route(path, self._score, methods=["POST"], include_in_schema=False)  # type: ignore[arg-type]
        sys.setswitchinterval(_SWITCH_SECONDS)
        keep_freed_memory(_KEPT_BYTES)
        gc.collect()
        gc.freeze()  # A full collection would otherwise walk all the imported modules, during some request.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        with self._parent_watch or nullcontext():
            yield
            await self.service.stop()
            if request_log:
                request_log.close()

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        paths = scoring_operations(self.service) | events_operation() | schema["paths"]
        if not self._settings.events:
            paths = {path: each for path, each in paths.items() if not path.startswith((EVENTS_PATH, USERS_PREFIX))}
        schema = schema | {"paths": paths}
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


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    is_standard = request.scope["path"].startswith(_STANDARD_PREFIXES)
    if isinstance(error, HTTPException):
        code = HTTPStatus(error.status_code).name.lower()
        body = {"error": error.detail} if is_standard else error_body(code, error.detail)
        return JSONResponse(body, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = InvalidRequest(problem["msg"], field_path(*problem["loc"]).encode(errors="replace").decode())
    refusal = error if isinstance(error, RequestError) else Conflict(str(error))
    status, body = StandardProtocol.refusal(refusal) if is_standard else Native.refusal(refusal)
    return JSONResponse(body, status, error_headers(status))
