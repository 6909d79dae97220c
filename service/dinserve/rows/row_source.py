"""Where a model's rows and catalogue entries come from. This source is the bundle's own files."""

from collections.abc import Collection, Mapping, Sequence

from dinserve.bundle.features import IdFeature
from dinserve.bundle.reader import Bundle
from dinserve.rows.catalogue import CatalogueFiles, Entry
from dinserve.rows.hiding import Hider
from dinserve.rows.overlay import Overlay
from dinserve.rows.tables import Rows, Tables
from dinserve.rows.vocabulary import Id

Entries = dict[str, list[Entry | None]]


class Source:
    """It answers as the model was exported. Live updates are in `overlay`, for the caller to lay on top."""

    def __init__(self, bundle: Bundle, by_reference: Collection[str] = ()) -> None:
        """`by_reference` names the features whose rows the engine holds."""
        self._by_reference = by_reference
        manifest = bundle.manifest
        self._features = manifest.features
        self._id_features = {each.name: each for each in manifest.features.id_features}
        self.tables = Tables.open(bundle)
        self.hider: Hider | None = None
        """Set by a server that has an event store, for the caller to apply."""
        has_catalogue = manifest.features.catalogue and "catalogue" not in manifest.left_out
        self._catalogue = CatalogueFiles.of(bundle) if has_catalogue else None

    @property
    def overlay(self) -> Overlay | None:
        return None

    @property
    def may_lack_updates(self) -> bool:
        return False

    @property
    def why_not_ready(self) -> str | None:
        return None

    def statistics(self) -> dict[str, dict[str, int]]:
        return {}

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        pass

    async def entries(self, items: Mapping[str, Sequence[Id]]) -> tuple[Entries, Mapping[str, Collection[int]]]:
        """For each list of item ids, their entries, and the positions of those that couldn't be fetched."""
        assert self._catalogue
        return {name: self._catalogue.entries(ids) for name, ids in items.items()}, {}

    async def rows(self, ids: Mapping[str, Sequence[Id]]) -> dict[str, Rows]:
        """`ids` has a list for some of the id features."""
        return {each.name: self._from_files(each, ids[each.name]) for each in self._features_in(ids)}

    def reads_from_files(self, feature: IdFeature) -> bool:
        """Whether its rows are always copied from `tables`."""
        return feature.table in self.tables and feature.name not in self._by_reference

    def _features_in(self, ids: Mapping[str, Sequence[Id]]) -> list[IdFeature]:
        return [self._id_features[name] for name in ids]

    def _from_files(self, feature: IdFeature, ids: Sequence[Id]) -> Rows:
        return self.tables.look_up(feature, ids, feature.name in self._by_reference)
