"""Which live updates a version takes."""

from typing import Self

from dinserve.bundle.features import Frozen
from dinserve.bundle.reader import Manifest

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
    folder: str | None = None
    """The one that its bundle was in when it was first published."""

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
