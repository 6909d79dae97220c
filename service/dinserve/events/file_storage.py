"""The store as a file: an SQLite database with a write-ahead log, which one machine's workers share.

A request's read runs on the event loop, since it takes microseconds and no writer blocks it. All else runs on a thread.
Each step of a statement gives up Python's lock and must wait to get it back, so a statement takes many users at once.
"""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import batched, chain
from pathlib import Path
from typing import Any

from dinserve.errors import StoreError
from dinserve.events.record import FORMAT_VERSION
from dinserve.events.storage import BASE_IDENTITY_BYTES, Fold, Stored, check_format

_APPLICATION_ID = 0x44494E45  # "DINE"
_LOCK_SECONDS = 5.0
_READ_LOCK_SECONDS = 0.05  # Only recovery after a crash, or another program, locks a reader out.
_USERS_IN_A_STATEMENT = 500
_MARKS_AT_ONCE = 10_000
_PAGES_RELEASED_AT_ONCE = 4096
_PAGE_BYTES = 2048  # Each event puts a whole page in the log. A smaller one wouldn't hold a long tail in its row.
_LOG_PAGES = 8192
_CACHE_KIB = 32 * 1024  # The writer's, for the inner pages of a million users' tails
_TABLES = """
CREATE TABLE bases (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL);
CREATE TABLE tails (digest BLOB PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE erasures (number INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE store (identity BLOB NOT NULL, retention BLOB, turn INTEGER NOT NULL, turns INTEGER NOT NULL);
INSERT INTO store VALUES (randomblob(16), NULL, 0, 0)
"""
_STORED = """coalesce((SELECT data FROM bases WHERE digest = {0}), x''),
    coalesce((SELECT data FROM tails WHERE digest = {0}), x'')"""
_READ = f"SELECT {_STORED.format('?1')}"
_APPEND = "INSERT INTO tails VALUES {} ON CONFLICT DO UPDATE SET data = CAST(data || excluded.data AS BLOB)"
_LONG = "SELECT group_concat(hex(digest)) FROM tails WHERE length(data) >= ? AND digest IN ({})"
# Inserting into this view folds, so that one statement does many.
_FOLDS = f"""
CREATE TEMP VIEW folds (digest, identity, tail, base) AS SELECT NULL, NULL, NULL, NULL;
CREATE TEMP TABLE done (count INTEGER);
INSERT INTO done VALUES (0);
CREATE TEMP TRIGGER fold INSTEAD OF INSERT ON folds
WHEN new.identity = coalesce((SELECT substr(data, 1, {BASE_IDENTITY_BYTES}) FROM bases WHERE digest = new.digest), x'')
    AND new.tail = coalesce((SELECT substr(data, 1, length(new.tail)) FROM tails WHERE digest = new.digest), x'')
BEGIN
    DELETE FROM tails WHERE digest = new.digest AND length(data) = length(new.tail);
    UPDATE tails SET data = substr(data, length(new.tail) + 1) WHERE digest = new.digest;
    DELETE FROM bases WHERE digest = new.digest AND new.base = x'';
    INSERT INTO bases SELECT new.digest, new.base WHERE new.base != x'' ON CONFLICT DO UPDATE SET data = new.base;
    UPDATE done SET count = count + 1;
END
"""


def _rows(count: int, width: int) -> str:
    return ",".join([f"({','.join('?' * width)})"] * count)


class FileStorage:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self.name = f"the event store {path}"
        self._thread = ThreadPoolExecutor(1, "events")
        self._connections: list[sqlite3.Connection] = []
        self._inodes: dict[str, int] = {}
        self._last_mark = 0

    def _failure(self, error: sqlite3.Error | OSError) -> StoreError:
        return StoreError(f"can't use {self.name}: {error.strerror if isinstance(error, OSError) else error}")

    def _check_files(self) -> None:
        """SQLite would carry on with a deleted file, whose writes nobody will read again."""
        for name, inode in self._inodes.items():
            try:
                if os.stat(name).st_ino == inode:  # noqa: PTH116 (Every request calls this.)
                    continue
            except FileNotFoundError:
                pass
            raise StoreError(f"can't use {self.name}: {Path(name).name} was deleted or replaced")

    async def _on_thread[Result](self, work: Callable[..., Result], *arguments: Any) -> Result:
        try:
            result = await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
            self._check_files()
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from None
        return result

    @contextmanager
    def _transaction(self, durable: bool = True) -> Iterator[sqlite3.Connection]:
        with self._writer as database:
            database.executescript(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}; BEGIN IMMEDIATE")
            yield database

    def _connect(self, lock_seconds: float) -> sqlite3.Connection:
        address = f"{self._path.as_uri()}?mode=rw"
        database = sqlite3.connect(
            address, timeout=lock_seconds, isolation_level=None, check_same_thread=False, uri=True
        )
        self._connections.append(database)
        return database

    async def open(self, create: bool) -> bool:
        return await self._on_thread(self._open, create)

    def _open(self, create: bool) -> bool:
        if create:
            with suppress(FileExistsError):  # SQLite gives its other two files the same mode.
                self._path.touch(0o600, exist_ok=False)
            if (found := self._path.stat()).st_size == 0 and found.st_mode & 0o077 and self._path.is_file():
                self._path.chmod(0o600)
        elif not self._path.exists():
            raise StoreError(f"{self.name} doesn't exist")
        self._writer = self._connect(_LOCK_SECONDS)
        self._writer.executescript(
            f"PRAGMA secure_delete = ON; PRAGMA fullfsync = ON; PRAGMA temp_store = MEMORY; "
            f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}; PRAGMA journal_size_limit = {2 * _PAGE_BYTES * _LOG_PAGES}; "
            f"PRAGMA cache_size = -{_CACHE_KIB}"
        )
        is_new = self._is_empty() and create and self._create()
        if self._is_empty():
            raise StoreError(f"{self.name} is an empty file")
        self._writer.executescript(_FOLDS)
        self._reader = self._connect(_READ_LOCK_SECONDS)
        (self._identity,) = self._reader.execute("SELECT identity FROM store").fetchone()
        self._inodes = {(name := f"{self._path}{end}"): Path(name).stat().st_ino for end in ("", "-wal", "-shm")}
        return is_new

    def _is_empty(self) -> bool:
        query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, objects = self._writer.execute(query).fetchone()
        if objects and application != _APPLICATION_ID:
            raise StoreError(f"{self._path} isn't a dinserve event store")
        if objects:
            check_format(version, self.name)
        return not objects

    def _create(self) -> bool:
        layout = f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL"
        self._retrying(lambda: self._writer.executescript(layout))
        with self._transaction() as database:
            if not self._is_empty():  # Another process got the lock first.
                return False
            for statement in _TABLES.split(";"):
                database.execute(statement)
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        return True

    def _retrying(self, work: Callable[[], object]) -> None:
        """For what SQLite doesn't itself wait to lock. `work` raises, or returns something false, if it is busy."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            try:
                if work():
                    return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
            time.sleep(0.01)
        raise sqlite3.OperationalError("database is locked")

    async def retention(self, new: bytes | None) -> bytes | None:
        query = "UPDATE store SET retention = coalesce(?, retention) RETURNING retention"
        kept: bytes | None = (await self._on_thread(self._execute, query, new))[0][0]
        return kept

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        with self._transaction() as database:
            return database.execute(statement, parameters).fetchall()

    def _query(self, query: str, *parameters: object) -> list[Any]:
        try:
            self._check_files()
            return self._reader.execute(query, parameters).fetchall()
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from None

    async def read(self, digest: bytes) -> Stored:
        return Stored(*self._query(_READ, digest)[0])

    async def read_many(self, digests: Sequence[bytes]) -> list[Stored]:
        query = f"SELECT {_STORED.format('column1')} FROM (VALUES {_rows(len(digests), 1)})"
        return list(map(Stored._make, self._query(query, *digests)))

    async def append(self, tails: Mapping[bytes, bytes], long: int) -> list[bytes]:
        return await self._on_thread(self._append, tails, long)

    def _append(self, tails: Mapping[bytes, bytes], long: int) -> list[bytes]:
        found: list[bytes] = []
        with self._transaction() as database:
            for part in batched(tails.items(), _USERS_IN_A_STATEMENT):
                values = list(chain.from_iterable(part))
                database.execute(_APPEND.format(_rows(len(part), 2)), values)
                found += _digests(database.execute(_LONG.format(_rows(len(part), 1)), [long, *values[::2]]))
        return found

    async def fold(self, folds: Sequence[Fold]) -> bool:
        return await self._on_thread(self._fold, folds)

    def _fold(self, folds: Sequence[Fold]) -> bool:
        rows = [(each.digest, each.read.base[:BASE_IDENTITY_BYTES], each.read.tail, each.base) for each in folds]
        with self._transaction(durable=False) as database:
            database.execute("UPDATE done SET count = 0")
            database.execute(f"INSERT INTO folds VALUES {_rows(len(rows), 4)}", list(chain.from_iterable(rows)))
            return bool(database.execute("SELECT count FROM done").fetchall() == [(len(rows),)])

    async def mark(self, erasure: bytes) -> None:
        await self._on_thread(self._execute, "INSERT INTO erasures (data) VALUES (?)", erasure)
        await self._on_thread(self._retrying, self._empty_log)

    def _empty_log(self) -> bool:
        """It holds earlier versions of pages."""
        return not self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]

    async def new_marks(self) -> list[bytes]:
        if self._query("SELECT identity FROM store") != [(self._identity,)]:
            raise StoreError(f"can't use {self.name}: it was overwritten")
        query = "SELECT number, data FROM erasures WHERE number > ? ORDER BY number LIMIT ?"
        if rows := self._query(query, self._last_mark, _MARKS_AT_ONCE):
            self._last_mark = rows[-1][0]
        return [data for _, data in rows]

    async def take_turn(self, turn: int) -> int | None:
        if self._query("SELECT turn FROM store")[0][0] >= turn:
            return None
        statement = "UPDATE store SET turn = ?1, turns = turns + 1 WHERE turn < ?1 RETURNING turns"
        return next((turns for (turns,) in await self._on_thread(self._execute, statement, turn)), None)

    async def digests_in(self, shard: int) -> list[bytes]:
        part = "SELECT digest FROM {} WHERE digest BETWEEN ?1 AND ?2"
        query = f"SELECT group_concat(hex(digest)) FROM ({part.format('bases')} UNION {part.format('tails')})"
        ends = (shard << 116).to_bytes(16), ((shard + 1 << 116) - 1).to_bytes(16)
        return await self._on_thread(lambda: _digests(self._writer.execute(query, ends)))

    async def release_space(self) -> None:
        script = f"PRAGMA incremental_vacuum({_PAGES_RELEASED_AT_ONCE}); PRAGMA wal_checkpoint(PASSIVE)"
        await self._on_thread(self._writer.executescript, script)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        while self._connections:
            with suppress(sqlite3.Error):
                self._connections.pop().close()


def _digests(cursor: sqlite3.Cursor) -> list[bytes]:
    [(listed,)] = cursor.fetchall()
    return list(map(bytes.fromhex, listed.split(","))) if listed else []
