"""The durable record of live updates, from which Redis can always be refilled.

An update is kept as its changes, one for each attribute of an item and for each row. Those that later updates
replaced are dropped in time, up to a number called the model's horizon. So the log can give the state at the horizon,
and each update since.
"""

import secrets
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from dinserve.rows.update_log.lineage import Lineage

KEPT_REPLACED_CHANGES = 100_000
"""At least so many of a model's stay, so that recent requests can be scored again as they were."""
DELETED, LISTED = "", "{}"
"""In place of an attribute's name: the item was deleted, or was named with no attributes."""

_CHANGES_PER_PART = 5000
_APPLIES = """changes.model = :model AND (
    weights = :weights
    OR weights = '' AND changes.number > :as_of_update AND (overtaken_at IS NULL OR overtaken_at > :items_time)
)"""
_NOT_OVERTAKEN = "model = ? AND weights = '' AND (overtaken_at IS NULL OR overtaken_at > ?)"


class Logged(NamedTuple):
    number: int
    token: str
    """Random, so that update 7 of one log is never taken for update 7 of another."""
    body: dict[str, Any]
    """As `Updater` takes it, with only what applies to the version that was asked for."""


class ItemChange(NamedTuple):
    id: str
    name: str
    number: int
    time: float
    listing: bytes | None
    """If it was overtaken, what the items file had said until then, as JSON."""

    def is_about(self, attribute: str) -> bool:
        return self.name in (attribute, DELETED, LISTED)


def _changes(weights: str, update: Mapping[str, Any]) -> Iterator[tuple[str, str, str, bytes]]:
    for item, values in update.get("items", {}).items():
        for name, value in (values or {DELETED if values is None else LISTED: None}).items():
            yield "", item, name, orjson.dumps(value)
    for name, vectors in update.get("rows", {}).items():
        yield from ((weights, id_, name, orjson.dumps(vector)) for id_, vector in vectors.items())


def _body(changes: Iterable[Any]) -> dict[str, Any]:
    """Of database rows that end as `_changes` gives them."""
    body: dict[str, Any] = {}
    for *_, weights, id_, name, value in changes:
        if weights:
            body.setdefault("rows", {}).setdefault(name, {})[id_] = orjson.loads(value)
        elif name == DELETED:
            body.setdefault("items", {})[id_] = None
        elif id_ is not None:
            values = body.setdefault("items", {}).setdefault(id_, {})
            if name != LISTED:
                values[name] = orjson.loads(value)
    return body


class UpdateLog:
    """Whatever writes, or reads more than once, does so inside `locked`."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self.database, self.path = database, path

    @contextmanager
    def locked(self, to_read: bool = False) -> Iterator[None]:
        """All that is written inside is recorded, or none of it, and other processes wait."""
        with self.database:
            self.database.execute("BEGIN" if to_read else "BEGIN IMMEDIATE")
            yield

    def _one(self, query: str, parameters: Any = ()) -> Any:
        return next((value for (value,) in self.database.execute(query, parameters).fetchall()), None)

    def versions(self) -> dict[str, Lineage]:
        """In the order in which they were first published."""
        found = self.database.execute("SELECT * FROM versions ORDER BY rowid")
        return {version: Lineage.model_validate_json(lineage) for version, lineage in found}

    def lineage(self, version: str) -> Lineage | None:
        stored = self._one("SELECT lineage FROM versions WHERE version = ?", (version,))
        return Lineage.model_validate_json(stored) if stored else None

    def note_version(self, version: str, lineage: Lineage) -> None:
        statement = "INSERT INTO versions VALUES (?, ?) ON CONFLICT (version) DO UPDATE SET lineage = excluded.lineage"
        self.database.execute(statement, (version, lineage.model_dump_json()))

    def last_number(self, model: str | None = None) -> int:
        query = "SELECT number FROM updates WHERE model = coalesce(?, model) ORDER BY number DESC LIMIT 1"
        return int(self._one(query, (model,)) or 0)

    def horizon(self, model: str) -> int:
        return int(self._one("SELECT horizon FROM models WHERE model = ?", (model,)) or 0)

    def token(self, number: int) -> str | None:
        token: str | None = self._one("SELECT token FROM updates WHERE number = ?", (number,))
        return token

    def has(self, model: str, number: int, token: str) -> bool:
        """Before the horizon, only the number can be compared."""
        return not number or number < self.horizon(model) or self.token(number) == token

    def record(
        self, lineage: Lineage, update: Mapping[str, Any], time: float, numbered: tuple[int, str] | None = None
    ) -> int:
        """Returns its number. Ids are text."""
        database, model = self.database, lineage.model
        number, token = numbered or (None, secrets.token_hex(8))
        number = database.execute("INSERT INTO updates VALUES (?, ?, ?)", (number, token, model)).lastrowid
        changes = [(model, *each, number, time) for each in _changes(lineage.weights, update)]
        replaced = database.executemany(
            "UPDATE changes SET replaced_by = ?5 WHERE (model, weights, id) = (?1, ?2, ?3) AND replaced_by IS NULL "
            f"AND ?4 IN (name, '{DELETED}')",
            [(*each[:4], number) for each in changes],
        ).rowcount
        database.executemany("INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL)", changes)
        database.execute(
            "INSERT INTO models VALUES (?1, 0, ?2, ?3) "
            "ON CONFLICT (model) DO UPDATE SET current = current + ?2, replaced = replaced + ?3",
            (model, len(changes) - replaced, replaced),
        )
        return int(number or 0)

    def current_changes(self, model: str) -> int:
        """It costs nothing, and no version has more distinct items and rows."""
        return int(self._one("SELECT current FROM models WHERE model = ?", (model,)) or 0)

    def distinct_changes(self, lineage: Lineage) -> int:
        """The items and rows that a worker holds for this version."""
        current = f"FROM changes INDEXED BY by_key WHERE {_APPLIES} AND replaced_by IS NULL"
        items, rows = f"count(DISTINCT id) {current} AND weights = ''", f"count(*) {current} AND weights = :weights"
        return int(self._one(f"SELECT (SELECT {items}) + (SELECT {rows})", dict(lineage)))

    def compact(self, model: str) -> None:
        """Only once that drops as much as it keeps, since every stream of the model is then written again."""
        query = "SELECT replaced >= 2 * ? + current FROM models WHERE model = ?"
        if not self._one(query, (KEPT_REPLACED_CHANGES, model)):
            return
        query = "SELECT replaced_by FROM changes WHERE model = ? ORDER BY replaced_by DESC LIMIT 1 OFFSET ?"
        horizon = self._one(query, (model, KEPT_REPLACED_CHANGES))
        run = self.database.execute
        dropped = run("DELETE FROM changes WHERE model = ? AND replaced_by <= ?", (model, horizon)).rowcount
        run("DELETE FROM updates WHERE model = ? AND number < ?", (model, horizon))
        run("UPDATE models SET horizon = ?, replaced = replaced - ? WHERE model = ?", (horizon, dropped, model))

    def state_at_horizon(self, lineage: Lineage) -> Iterator[dict[str, Any]]:
        """As updates, to be applied in order."""
        query = f"""SELECT CASE WHEN weights = '' AND name != '{DELETED}' THEN NULL ELSE name END AS part,
            weights, id, name, value FROM changes WHERE {_APPLIES} AND number <= :horizon
            ORDER BY weights, part IS NULL, rowid"""  # An item's deletion is older than its attributes that remain.
        found = self.database.execute(query, dict(lineage, horizon=self.horizon(lineage.model)))
        for _, changes in groupby(found, itemgetter(0)):
            while part := list(islice(changes, _CHANGES_PER_PART)):
                yield _body(part)

    def updates_after(self, lineage: Lineage, number: int) -> Iterator[Logged]:
        """Each of the model's, even one with nothing for this version. `number` is at least the horizon."""
        query = f"""SELECT updates.number, token, weights, id, name, value FROM updates
            LEFT JOIN changes INDEXED BY by_number ON changes.number = updates.number AND {_APPLIES}
            WHERE updates.model = :model AND updates.number > :after ORDER BY updates.number, changes.rowid"""
        found = self.database.execute(query, dict(lineage, after=number))
        for (own_number, token), changes in groupby(found, itemgetter(0, 1)):
            yield Logged(own_number, token, _body(changes))

    def item_changes(self, model: str, items_time: float) -> list[ItemChange]:
        """Those that no update has come after, and no items file up to this time."""
        query = f"SELECT id, name, number, time, listing FROM changes WHERE {_NOT_OVERTAKEN} AND replaced_by IS NULL"
        return [ItemChange(*each) for each in self.database.execute(query, (model, items_time))]

    def overtake(self, model: str, changes: Iterable[ItemChange], time: float) -> None:
        """Versions whose items file is from this time or later go without these, and without what they replaced."""
        last = {each[:2]: each for each in changes}
        query = f"SELECT rowid, id, name, number FROM changes WHERE {_NOT_OVERTAKEN}"
        overtaken = [
            (time, change.listing, row)
            for row, id_, name, number in self.database.execute(query, (model, time))
            for change in (last.get((id_, name)), last.get((id_, DELETED)))
            if change and number <= change.number
        ]
        self.database.executemany("UPDATE changes SET overtaken_at = ?, listing = ? WHERE rowid = ?", overtaken)

    def reinstate(self, model: str, time: float) -> None:
        """Undoes `overtake`."""
        self.database.execute(
            "UPDATE changes SET overtaken_at = NULL, listing = NULL WHERE (model, overtaken_at) = (?, ?)", (model, time)
        )

    def was_overtaken(self, model: str, after: float, until: float) -> bool:
        query = "SELECT 1 FROM changes WHERE model = ? AND overtaken_at > ? AND overtaken_at <= ? LIMIT 1"
        return bool(self._one(query, (model, after, until)))

    def identify_rows(self, model: str, version: str, weights: str) -> None:
        """Format 1 knew rows only by their version."""
        self.database.execute(
            "UPDATE changes SET weights = ? WHERE (model, weights) = (?, ?)", (weights, model, version)
        )
