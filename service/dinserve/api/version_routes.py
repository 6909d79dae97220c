"""The routes that show a model's versions, and choose among them."""

from typing import Literal

from fastapi import APIRouter

from dinserve.api.routes import ADMIN_PREFIX
from dinserve.bundle.features import Frozen
from dinserve.runtime.service import Service
from dinserve.runtime.version_choice import Choice
from dinserve.runtime.version_folder import Entry
from dinserve.runtime.versions import Versions

State = Literal["serving", "loaded", "refused", "held back", "not loaded"]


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


def version_routes(service: Service) -> APIRouter:
    router, versions = APIRouter(), service.versions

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
