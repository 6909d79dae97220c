"""The record of which model versions a Redis holds."""

import json
from itertools import islice
from typing import Any, Self

from pydantic import AwareDatetime

from dinserve.bundle.features import Frozen
from dinserve.errors import RemoteError
from dinserve.rows.remote.layout import Keys
from dinserve.rows.update_log.lineage import EARLIER_MODEL, Lineage

FORMAT_VERSION = 2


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
