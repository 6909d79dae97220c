"""A model's latest catalogue, which the update log keeps in order to tell what the next items file has changed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from dinserve.bundle import Bundle
from dinserve.catalogue import CatalogueFiles, Entry
from dinserve.features import Frozen
from dinserve.remote.update_log import DELETED, LISTED, ItemChange, UpdateLog
from dinserve.remote.versions import Lineage

_ROLES = "catalogue", "catalogue_index"
_PART_BYTES = 2**26
_SAMPLED_ITEMS = 5000
_FILE_CLOCK_LAG = 0.02  # Files are dated by the kernel's last tick.


class Edition(Frozen):
    attributes: tuple[str, ...]
    checksums: tuple[str, ...]
    time: float
    is_dated: bool
    """A bundle of format 1 isn't. Its own file's time stands in, and it overtakes no update."""


class Outcome(NamedTuple):
    """Among the updated values that a new items file has changed."""

    overtaken: int = 0
    newer: int = 0
    """Those that were updated after the file was written, and so stay."""


def latest_edition(log: UpdateLog, model: str) -> Edition | None:
    stored = log.database.execute("SELECT description FROM catalogues WHERE model = ?", (model,)).fetchall()
    return Edition.model_validate_json(stored[0][0]) if stored else None


def _files(log: UpdateLog, model: str) -> CatalogueFiles:
    query = "SELECT data FROM catalogue_parts WHERE model = ? AND role = ? ORDER BY rowid"
    lines, index = (b"".join(data for (data,) in log.database.execute(query, (model, role))) for role in _ROLES)
    return CatalogueFiles(lines, index)


def take_edition(log: UpdateLog, lineage: Lineage, bundle: Bundle) -> Outcome:
    """If the bundle's catalogue is the model's latest, it overtakes the older updates of what it has changed."""
    manifest, model = bundle.manifest, lineage.model
    if not lineage.attributes or "catalogue" in manifest.left_out:
        return Outcome()
    edition = Edition(
        attributes=lineage.attributes,
        checksums=tuple(manifest.files[role].checksum for role in _ROLES),
        time=lineage.items_time or bundle.file("catalogue").stat().st_mtime,
        is_dated=bool(lineage.items_time),
    )
    before, outcome = latest_edition(log, model), Outcome()
    if before and (edition.is_dated, edition.time) <= (before.is_dated, before.time):
        return outcome
    if edition.is_dated:
        standing = log.standing_item_changes(model)
        changed = _changed(standing, before, _files(log, model), edition, CatalogueFiles.of(bundle)) if before else []
        older = {each for each in changed if each.time <= edition.time + _FILE_CLOCK_LAG}
        older.update(each for each in standing if each.number <= lineage.as_of_update)
        log.overtake(model, older, edition.time)
        outcome = Outcome(len(older), len(set(changed) - older))
    log.database.execute("REPLACE INTO catalogues VALUES (?, ?)", (model, edition.model_dump_json()))
    if not before or before.checksums != edition.checksums:
        log.database.execute("DELETE FROM catalogue_parts WHERE model = ?", (model,))
        for role in _ROLES:
            with bundle.map(role) as data:
                while part := data.read(_PART_BYTES):
                    log.database.execute("INSERT INTO catalogue_parts VALUES (?, ?, ?)", (model, role, part))
    return outcome


def _value(edition: Edition, entry: Entry | None, name: str) -> Any:
    """One spelling of it: an id is its text, and an importer may have read 3 as a number and the next as an id."""
    return _spelt(entry[edition.attributes.index(name)]) if entry and name in edition.attributes else None


def _spelt(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_spelt, value))
    if isinstance(value, dict):
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    return value if value is None else str(value).removesuffix(".0" * isinstance(value, float))


def _changed(
    changes: Sequence[ItemChange], before: Edition, old: CatalogueFiles, after: Edition, new: CatalogueFiles
) -> list[ItemChange]:
    """Those whose value differs between the catalogues. An item's arrival or removal changes all of it."""
    ids, shared = [each.id for each in changes], [name for name in after.attributes if name in before.attributes]

    def differs(change: ItemChange, one: Entry | None, other: Entry | None) -> bool:
        if (one and not other) or (other and not one and change.name == DELETED):
            return True
        names = shared if change.name in (DELETED, LISTED) else [change.name]
        return any(_value(before, one, name) != _value(after, other, name) for name in names)

    return [
        each for each, *both in zip(changes, old.entries(ids), new.entries(ids), strict=True) if differs(each, *both)
    ]


def has_the_same_items(log: UpdateLog, model: str, bundle: Bundle, attributes: tuple[str, ...]) -> bool | None:
    """Whether the bundle's catalogue describes the items of the model's latest. None if the log has no such thing.

    Two shops may both number their items from 1, so the ids alone prove nothing. Half of the shared items must be
    unchanged, or one attribute must agree far more often than it would by chance.
    """
    if not (before := latest_edition(log, model)):
        return None
    pairs, share = CatalogueFiles.of(bundle).shared_with(_files(log, model), _SAMPLED_ITEMS)
    after = before.model_copy(update={"attributes": attributes})
    columns = [
        ([_value(after, new, name) for new, _ in pairs], [_value(before, old, name) for _, old in pairs])
        for name in attributes
        if name in before.attributes
    ]
    if share < 0.1 or not columns:
        return False
    agrees = np.array([[one == other for one, other in zip(*column, strict=True)] for column in columns])
    for (new, old), agreement in zip(columns, agrees.mean(1), strict=True):
        counts = Counter(old)
        chance = sum(counts[value] for value in new) / len(pairs) ** 2
        if chance < 1 and agreement - chance >= 0.75 * (1 - chance):
            return True
    return bool(agrees.all(0).mean() >= 0.5 and max(len(set(new)) for new, _ in columns) > min(1, len(pairs) - 1))
