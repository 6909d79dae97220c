"""The update log's file: an SQLite database, its tables, and its migration from earlier formats."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import orjson

from dinserve.errors import UpdateError
from dinserve.rows.update_log.changes import UpdateLog
from dinserve.rows.update_log.lineage import EARLIER_MODEL, Lineage

FORMAT_VERSION = 2
_APPLICATION_ID = 0x44494E55  # "DINU"

_TABLES = """
CREATE TABLE updates (number INTEGER PRIMARY KEY AUTOINCREMENT, token TEXT NOT NULL, model TEXT NOT NULL);
CREATE INDEX by_model ON updates (model, number);
CREATE TABLE changes (
    model TEXT NOT NULL,
    weights TEXT NOT NULL,  -- Empty for an item
    id TEXT NOT NULL,
    name TEXT NOT NULL,  -- An item's attribute, or a row's feature
    value BLOB NOT NULL,  -- JSON
    number INTEGER NOT NULL,
    time REAL NOT NULL,
    replaced_by INTEGER,  -- The number of the next update of the same thing
    overtaken_at REAL,  -- The time of the first items file that changed it afterwards
    listing BLOB  -- What the files had said until then
);
CREATE INDEX by_key ON changes (model, weights, id) WHERE replaced_by IS NULL;
CREATE INDEX by_number ON changes (model, number);
CREATE TABLE models (
    model TEXT PRIMARY KEY, horizon INTEGER NOT NULL, current INTEGER NOT NULL, replaced INTEGER NOT NULL
);
CREATE TABLE versions (version TEXT PRIMARY KEY, lineage TEXT NOT NULL);
CREATE TABLE catalogues (model TEXT PRIMARY KEY, description TEXT NOT NULL);
CREATE TABLE catalogue_parts (model TEXT NOT NULL, role TEXT NOT NULL, data BLOB NOT NULL)
"""


@contextmanager
def opened_log(path: Path, create: bool = False) -> Iterator[UpdateLog]:
    """Several processes may use one at once. Unless it is created, a missing file is an empty log in memory."""
    try:
        is_stored = create or path.exists()
        with closing(sqlite3.connect(path if is_stored else ":memory:", timeout=600, isolation_level=None)) as database:
            log = UpdateLog(database, path)
            if _format_of(database, path) != FORMAT_VERSION:
                with log.locked():
                    _upgrade(database, log)
            yield log
    except sqlite3.Error as error:
        raise UpdateError(f"can't use the update log {path}: {error}") from None


def _format_of(database: sqlite3.Connection, path: Path) -> int:
    """0 if it is empty."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, objects = database.execute(query).fetchone()
    if objects and application != _APPLICATION_ID:
        raise UpdateError(f"{path} isn't a dinserve update log")
    if version > FORMAT_VERSION:
        raise UpdateError(f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}")
    return int(version) if objects else 0


def _upgrade(database: sqlite3.Connection, log: UpdateLog) -> None:
    if (version := _format_of(database, log.path)) == FORMAT_VERSION:  # Another process got the lock first.
        return
    written_at = log.path.stat().st_mtime if version else 0  # Format 1 has no times, and no update is later.
    if version:
        database.execute("ALTER TABLE updates RENAME TO earlier")
    for statement in _TABLES.split(";"):
        database.execute(statement)
    if version:
        for number, token, model_version, body in database.execute("SELECT * FROM earlier ORDER BY number"):
            log.note_version(model_version, lineage := Lineage(model=EARLIER_MODEL, weights=model_version))
            log.record(lineage, orjson.loads(body), written_at, (number, token))
        database.execute("DROP TABLE earlier")
    database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
