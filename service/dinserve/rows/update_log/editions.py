"""A model's latest catalogue, which the update log keeps in order to tell what the next items file has changed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from dinserve.bundle.features import Frozen
from dinserve.bundle.reader import Bundle
from dinserve.rows.catalogue import CatalogueFiles, Entry
from dinserve.rows.update_log.changes import DELETED, ItemChange, UpdateLog
from dinserve.rows.update_log.lineage import Lineage

_ROLES = "catalogue", "catalogue_index"
_PART_BYTES = 2**26
_SAMPLED_ITEMS = 5000
_FILE_CLOCK_LAG = 0.02  # Files are dated by the kernel's last tick.
_Listing = dict[str, Any] | None  # Some of an item's attributes, or None if a catalogue lacks it


class Edition(Frozen):
    attributes: tuple[str, ...]
    checksums: tuple[str, ...]
    time: float
    is_dated: bool
    """A bundle of format 1 isn't. Its own file's time stands in, and it overtakes no update."""

    @property
    def rank(self) -> tuple[bool, float, int]:
        """Of two readings of one file, the one with more columns tells more of what the next file changes."""
        return self.is_dated, self.time, len(self.attributes)


class Outcome(NamedTuple):
    """Among the updated values that a new items file has changed."""

    overtaken: int = 0
    newer: int = 0
    """Those that were updated after the file was written, and so stay."""
    uncompared: int = 0
    """Those that stay because the log has no earlier catalogue."""


def latest_edition(log: UpdateLog, model: str) -> Edition | None:
    stored = log.database.execute("SELECT description FROM catalogues WHERE model = ?", (model,)).fetchall()
    return Edition.model_validate_json(stored[0][0]) if stored else None


def _files(log: UpdateLog, model: str) -> CatalogueFiles:
    query = "SELECT data FROM catalogue_parts WHERE model = ? AND role = ? ORDER BY rowid"
    lines, index = (b"".join(data for (data,) in log.database.execute(query, (model, role))) for role in _ROLES)
    return CatalogueFiles(lines, index)


def take_edition(log: UpdateLog, lineage: Lineage, bundle: Bundle) -> Outcome:
    """Lets the bundle's catalogue overtake the older updates of what it has changed. The latest is kept."""
    manifest, model = bundle.manifest, lineage.model
    if not lineage.attributes or "catalogue" in manifest.left_out:
        return Outcome()
    exported_at = bundle.file("catalogue").stat().st_mtime if manifest.format_version == 1 else 0  # Or it is a copy.
    edition = Edition(
        attributes=lineage.attributes,
        checksums=tuple(manifest.files[role].checksum for role in _ROLES),
        time=lineage.items_time or exported_at,
        is_dated=bool(lineage.items_time),
    )
    before = latest_edition(log, model)
    is_new_file = edition.is_dated and not _readers(log, lineage)
    outcome = _overtake(log, lineage, before, edition, bundle) if is_new_file else Outcome()
    if before and edition.rank <= before.rank:
        return outcome
    log.database.execute("REPLACE INTO catalogues VALUES (?, ?)", (model, edition.model_dump_json()))
    if not before or before.checksums != edition.checksums:
        log.database.execute("DELETE FROM catalogue_parts WHERE model = ?", (model,))
        for role in _ROLES:
            with bundle.map(role) as data:
                while part := data.read(_PART_BYTES):
                    log.database.execute("INSERT INTO catalogue_parts VALUES (?, ?, ?)", (model, role, part))
    return outcome


def withdraw_edition(log: UpdateLog, lineage: Lineage) -> None:
    """Undoes `take_edition` for a version that has turned out to be another model's."""
    model, latest = lineage.model, latest_edition(log, lineage.model)
    if latest and (not latest.is_dated or (latest.time == lineage.items_time and _readers(log, lineage) == 1)):
        log.reinstate(model, latest.time)
        for table in ("catalogues", "catalogue_parts"):
            log.database.execute(f"DELETE FROM {table} WHERE model = ?", (model,))


def _readers(log: UpdateLog, lineage: Lineage) -> int:
    """How many of the model's versions have this one's items file."""
    return sum((each.model, each.items_time) == (lineage.model, lineage.items_time) for each in log.versions().values())


def _overtake(log: UpdateLog, lineage: Lineage, before: Edition | None, edition: Edition, bundle: Bundle) -> Outcome:
    changes = [each for each in log.item_changes(lineage.model, edition.time) if each.number > lineage.as_of_update]
    if not before:
        return Outcome(uncompared=len(changes))
    if edition.rank > before.rank:
        listings = _listings(before, _files(log, lineage.model), changes)
    else:  # Newer files came first, as during a long training. This one may have made their changes before them.
        changes = [each for each in changes if each.listing]
        listings = [orjson.loads(each.listing or b"") for each in changes]
    compared = zip(changes, listings, _listings(edition, CatalogueFiles.of(bundle), changes), strict=True)
    changed = [each._replace(listing=orjson.dumps(old)) for each, old, new in compared if _differs(each, old, new)]
    older = [each for each in changed if each.time <= edition.time + _FILE_CLOCK_LAG]
    log.overtake(lineage.model, older, edition.time)
    return Outcome(len(older), len(changed) - len(older))


def _listings(edition: Edition, files: CatalogueFiles, changes: Sequence[ItemChange]) -> list[_Listing]:
    """What a catalogue says of each thing that was changed."""
    return [
        None
        if entry is None
        else {name: each for name, each in zip(edition.attributes, entry, strict=True) if change.is_about(name)}
        for change, entry in zip(changes, files.entries([each.id for each in changes]), strict=True)
    ]


def _differs(change: ItemChange, old: _Listing, new: _Listing) -> bool:
    """An item's arrival or removal changes all of it. A column that only one catalogue has is unchanged."""
    if old is None:  # If neither has the item, its deletion has done its work.
        return change.name == DELETED or any(each is not None for each in (new or {}).values())
    return new is None or any(_spelt(old[name]) != _spelt(new[name]) for name in old.keys() & new.keys())


def _value(edition: Edition, entry: Entry | None, name: str) -> Any:
    """One spelling of it: an id is its text, and an importer may have read 3 as a number and the next as an id."""
    return _spelt(entry[edition.attributes.index(name)]) if entry and name in edition.attributes else None


def _spelt(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_spelt, value))
    if isinstance(value, dict):
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    return value if value is None else str(value).removesuffix(".0" * isinstance(value, float))


def has_same_items(log: UpdateLog, model: str, bundle: Bundle, attributes: tuple[str, ...]) -> bool | None:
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
