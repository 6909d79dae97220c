"""The page for trying a model. Its files hold nothing of the model, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

PAGE_PATHS = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    async def file(request: Request) -> FileResponse:
        return FileResponse(
            Path(__file__).with_name("page") / PAGE_PATHS[request.scope["route"].path], headers=_HEADERS
        )

    for path in PAGE_PATHS:
        router.add_api_route(path, file)
    return router
