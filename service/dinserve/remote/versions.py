"""The record of which model versions a Redis holds, and of which live updates each one takes."""

import json
from itertools import islice
from typing import Any, Self

from pydantic import AwareDatetime

from dinserve.bundle import Manifest
from dinserve.errors import RemoteError
from dinserve.features import Frozen
from dinserve.remote.layout import Keys

FORMAT_VERSION = 2
EARLIER_MODEL = "unnamed-earlier"
"""In format 1, all the versions under a prefix were of one model."""


class Lineage(Frozen):
    """Where a version stands among the others. The update log keeps it, and Redis has a copy."""

    model: str
    """Whose item updates it takes. Unlike what a bundle calls itself, no two models under a prefix share it."""
    weights: str
    """Whose rows it takes."""
    signature: str | None = None
    """None for a version from format 1, until a command names its bundle. Its `weights` are then its version."""
    name: str | None = None
    purpose: str | None = None
    item_key: str | None = None
    attributes: tuple[str, ...] = ()
    items_time: float = 0
    as_of_update: int = 0
    revision: int = 0
    """It rises when the updates that it has already been given change."""
    choice: str | None = None
    """Random, and new each time that an operator says which model it belongs to."""

    @classmethod
    def of(cls, manifest: Manifest, model: str) -> Self:
        catalogue = manifest.features.catalogue
        return cls(
            model=model,
            weights=manifest.weights_digest,
            signature=manifest.signature,
            name=manifest.name,
            purpose=manifest.purpose,
            item_key=catalogue.key if catalogue else None,
            attributes=catalogue.attributes if catalogue else (),
            items_time=manifest.items_time.timestamp() if manifest.items_time else 0,
            as_of_update=catalogue.as_of_update if catalogue else 0,
        )


class Published(Frozen):
    format_version: int = FORMAT_VERSION
    complete: bool
    """Until then, servers don't use the version."""
    time: AwareDatetime
    description: str
    tables: tuple[str, ...]
    lineage: Lineage

    @classmethod
    def read(cls, version: str, stored: bytes) -> Self:
        record = json.loads(stored)
        if (found := record.pop("format_version", None)) not in (1, FORMAT_VERSION):
            raise RemoteError(
                f"Redis holds a model in format version {found}; this release reads up to {FORMAT_VERSION}"
            )
        return cls.model_validate({"lineage": {"model": EARLIER_MODEL, "weights": version}} | record)


def list_versions(client: Any, keys: Keys) -> dict[str, Published]:
    """Oldest first."""
    stored = {version.decode(): each for version, each in client.hgetall(keys.versions).items()}
    found = {version: Published.read(version, each) for version, each in stored.items()}
    return dict(sorted(found.items(), key=lambda each: each[1].time))


def remove_version(client: Any, keys: Keys, version: str) -> None:
    """It stays listed as incomplete until the last key is gone, so that an interrupted removal can be rerun."""
    if not (published := list_versions(client, keys).get(version)):
        raise RemoteError(f"Redis holds no version {version!r} under the prefix {keys.prefix!r}")
    client.hset(keys.versions, version, published.model_copy(update={"complete": False}).model_dump_json())
    found = client.scan_iter(match=f"{keys.of_version(version)}*", count=5000)
    while batch := list(islice(found, 5000)):
        client.unlink(*batch)
    client.hdel(keys.versions, version)
