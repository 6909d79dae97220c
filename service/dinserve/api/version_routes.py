"""The routes that show a model's versions, and choose among them."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends
from pydantic import Field, StrictBool, model_validator

from dinserve.api.routes import ADMIN_PREFIX, ModelName
from dinserve.bundle.features import Frozen
from dinserve.runtime.rollouts.board import RolloutInfo
from dinserve.runtime.rollouts.control import Control
from dinserve.runtime.service import Service
from dinserve.runtime.version_choice import Choice
from dinserve.runtime.version_folder import Entry
from dinserve.runtime.versions import Versions

_SHADOWS_SHARE = 0.1
State = Literal["serving", "canary", "shadow", "loaded", "refused", "held back", "not loaded"]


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
    rollout: RolloutInfo | None


class Pin(Frozen):
    version: str


class Share(Frozen):
    version: str
    share: float = Field(ge=0, le=1, strict=True)
    """Of users, or for a shadow, of requests."""
    shadow: StrictBool = False
    force: StrictBool = False
    """Overrules the gate."""

    @model_validator(mode="before")
    @classmethod
    def _give_a_shadow_its_share(cls, sent: Any) -> Any:
        return {"share": _SHADOWS_SHARE} | sent if isinstance(sent, dict) and sent.get("shadow") else sent


class Promotion(Frozen):
    version: str | None = None
    """By default, the one that is being rolled out."""
    force: StrictBool = False


def _describe(name: str, versions: Versions, choice: Choice) -> VersionInfo:
    entry, hold, refusal = choice.entries.get(name, Entry(name)), choice.held.get(name), versions.refused.get(name)
    why = refusal or versions.gated.get(name) or hold
    state: State = "refused" if refusal else "held back" if why else "not loaded"
    if loaded := next((each for each in versions.loaded if each.name == name), None):
        state = "serving" if loaded is versions.loaded[0] else "loaded"
        if (trial := versions.trial) and loaded is trial.new:
            state, why = trial.rollout.mode, refusal
        entry = Entry.of(name, loaded.model.manifest)  # Its folder may hold something else by now.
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


async def _listed(versions: Versions) -> VersionList:
    orders = await versions.orders()
    rollout = await versions.progress(orders.rollout) if orders.rollout else None
    choice = await versions.survey(orders.pin)
    names = dict.fromkeys([*choice.entries, *(each.name for each in versions.loaded)])
    described = [_describe(name, versions, choice) for name in names]
    return VersionList(pinned=orders.pinned, versions=described, rollout=rollout)


def version_routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def of_the_model(model: ModelName = None) -> Versions:
        return service.versions_of(model)

    Chosen = Annotated[Versions, Depends(of_the_model)]

    @router.get("/versions", summary="The versions in the folder, highest first, and how a canary or shadow differs")
    async def list_versions(versions: Chosen) -> VersionList:
        return await _listed(versions)

    @router.post(f"{ADMIN_PREFIX}pin", summary="Serve this version, whatever else arrives")
    async def pin(body: Pin, versions: Chosen) -> VersionList:
        await Control(versions).pin(body.version)
        return await _listed(versions)

    @router.delete(f"{ADMIN_PREFIX}pin", summary="Serve the newest version again")
    async def unpin(versions: Chosen) -> VersionList:
        await Control(versions).pin(None)
        return await _listed(versions)

    @router.post(f"{ADMIN_PREFIX}rollback", summary="Pin the version that users had before")
    async def roll_back(versions: Chosen) -> VersionList:
        await Control(versions).roll_back()
        return await _listed(versions)

    @router.post(f"{ADMIN_PREFIX}rollout", summary="Give a version a share of users, or have it shadow the current one")
    async def roll_out(body: Share, versions: Chosen) -> VersionList:
        await Control(versions).roll_out(body.version, body.share, body.shadow, body.force)
        return await _listed(versions)

    @router.post(f"{ADMIN_PREFIX}promote", summary="Make the canary, the shadow or a named version the current one")
    async def promote(versions: Chosen, body: Promotion | None = None) -> VersionList:
        body = body or Promotion()
        await Control(versions).promote(body.version, body.force)
        return await _listed(versions)

    @router.post(f"{ADMIN_PREFIX}abort", summary="End the rollout, and keep its version from being promoted")
    async def abort(versions: Chosen) -> VersionList:
        await Control(versions).abort()
        return await _listed(versions)

    return router
