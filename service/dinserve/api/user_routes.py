"""Showing and erasing what is held of a user."""

from typing import Annotated, Any
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter, Depends, Path, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor

from dinserve.bundle.features import Frozen
from dinserve.errors import InvalidRequest
from dinserve.runtime.service import Service

USERS_PREFIX = "/users/"


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # Starlette's own stops at a line break, and would take "a\n" for "a".


register_url_convertor("text", _AnyText())


class Held(Frozen):
    user: str
    events: list[dict[str, Any]]
    dropped: dict[str, float]
    """For each action, the time of the newest event that is no longer kept."""
    erased_at: float | None


class Erasure(Frozen):
    user: str
    hidden_in: list[str]
    """The current models' features in which this id is now unknown."""


async def _user_key(request: Request, key: Annotated[str, Path(description="The user's id, percent-encoded.")]) -> str:
    """The router would turn bytes that aren't UTF-8 into another user's key."""
    try:
        unquote_to_bytes(request.scope["raw_path"]).decode()
    except UnicodeDecodeError:
        raise InvalidRequest("expected percent-encoded UTF-8", "key") from None
    if not key:
        raise InvalidRequest("expected a user's id after /users/", "key")
    return key


def user_routes(service: Service) -> APIRouter:
    router, path = APIRouter(), USERS_PREFIX + "{key:text}"

    @router.get(path, summary="What the event store holds of a user. It needs the admin key.")
    async def show_user(user: Annotated[str, Depends(_user_key)], response: Response) -> Held:
        response.headers["Cache-Control"] = "no-store"
        return Held(user=user, **await service.event_keeper().describe(user))

    @router.delete(path, summary="Erase a user's events and hide their embedding, for good. It needs the admin key.")
    async def erase_user(user: Annotated[str, Depends(_user_key)]) -> Erasure:
        await service.event_keeper().erase(user)
        hiders = filter(None, (each.current.source.hider for each in service.models.working))
        return Erasure(user=user, hidden_in=list(dict.fromkeys(name for each in hiders for name in each.names)))

    return router
