"""The durable record of live updates: an SQLite file, from which Redis can always be refilled."""

import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from dinserve.errors import UpdateError

FORMAT_VERSION = 1
_APPLICATION_ID = 0x44494E55  # "DINU"


class Logged(NamedTuple):
    number: int
    token: str
    """Random, so that update 7 of one log is never taken for update 7 of another."""
    model_version: str
    """The version that its rows belong to."""
    body: str


class UpdateLog:
    """Several processes may use one at once. The file is created by the first update."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def _opened(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            target = self.path if create or self.path.exists() else ":memory:"
            with closing(sqlite3.connect(target, timeout=60, isolation_level=None)) as database:
                self._check_format(database)
                yield database
        except sqlite3.Error as error:
            raise UpdateError(f"can't use the update log {self.path}: {error}") from None

    def _check_format(self, database: sqlite3.Connection) -> None:
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, objects = database.execute(query).fetchone()
        if not objects:
            database.executescript(f"""
                BEGIN IMMEDIATE;
                PRAGMA application_id = {_APPLICATION_ID};
                PRAGMA user_version = {FORMAT_VERSION};
                CREATE TABLE IF NOT EXISTS updates (
                    number INTEGER PRIMARY KEY, token TEXT NOT NULL, model_version TEXT NOT NULL, body TEXT NOT NULL
                );
                COMMIT;
            """)
        elif application != _APPLICATION_ID:
            raise UpdateError(f"{self.path} isn't a dinserve update log")
        elif version != FORMAT_VERSION:
            raise UpdateError(f"{self.path} has format version {version}, and this release reads {FORMAT_VERSION}")

    def append(self, model_version: str, bodies: Sequence[str]) -> int:
        """Records all or none, and returns the last one's number."""
        rows = [(secrets.token_hex(8), model_version, body) for body in bodies]
        with self._opened(create=True) as database:
            database.execute("BEGIN IMMEDIATE")
            database.executemany("INSERT INTO updates (token, model_version, body) VALUES (?, ?, ?)", rows)
            (number,) = database.execute("SELECT last_insert_rowid()").fetchone()
            database.execute("COMMIT")
        return int(number)

    def read(self, first: int, size: int) -> list[Logged]:
        """The updates from number `first` on, until they hold more than `size` characters."""
        found = []
        query = "SELECT * FROM updates WHERE number >= ? ORDER BY number"
        with self._opened() as database, closing(database.execute(query, (first,))) as rows:
            for row in rows:
                found.append(Logged(*row))
                if (size := size - len(found[-1].body) - 100) < 0:
                    break
        return found
