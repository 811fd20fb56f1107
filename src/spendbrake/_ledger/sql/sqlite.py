"""SQLite as the ledger's database, in a file or in memory."""

from __future__ import annotations

import os
import random
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from spendbrake._errors import LedgerError
from spendbrake._ledger.sql import dialect, sqlite_format
from spendbrake._ledger.sql.database import Database, Rows, Statement, Values, placeholders
from spendbrake._ledger.sql.sqlite_connection import Connection, Shared
from spendbrake._ledger.sql.sqlite_dialect import translate

TIMEOUT_SECONDS = 5.0
LONGEST_LOG_BYTES = 16 * 2**20
_WRITES_BETWEEN_LOOKS = 50  # at the size of the write-ahead log
_ROWS_IN_A_CALL = 16

# Each change of writer empties a cache, so a crowd tries less often. SQLite's own wait backs off to 100 ms, which
# starves the process that has waited longest.
_FIRST_PAUSE_SECONDS, _LATER_PAUSE_SECONDS = 0.004, 0.06

_SETTINGS = (
    "page_size = 2048",  # A call changes a few bytes in each of several pages, and writes each whole.
    "journal_mode = WAL",
    "synchronous = NORMAL",
    "secure_delete = OFF",
    "temp_store = MEMORY",
    "wal_autocheckpoint = 0",
)

_RESTORE = "Restore it from a backup, or name another file."
_REMEDIES = {
    sqlite3.SQLITE_BUSY: f"Another process kept it locked for {TIMEOUT_SECONDS:g} s. Resume or end that process.",
    sqlite3.SQLITE_FULL: "Free some disk space.",
    sqlite3.SQLITE_IOERR: "Check that the disk has space and works.",
    sqlite3.SQLITE_CORRUPT: _RESTORE,
    sqlite3.SQLITE_NOTADB: _RESTORE,
    sqlite3.SQLITE_ERROR: _RESTORE,  # a table is missing
}
_UNWRITABLE = "Name a file that this user can write, with ledger= or SPENDBRAKE_LEDGER."

T = TypeVar("T")

_jitter = random.SystemRandom()  # leaves the application's seeded generator alone


class Sqlite(Database):
    parts = 1

    def __init__(self, path: Path | None, *, migrate: bool = True) -> None:
        self.url = f"sqlite:///{path}" if path else "memory://"
        self._path = path
        self._log = f"{os.path.realpath(path)}-wal" if path else ""
        self._migrate = migrate
        self._writes = 0
        self._copy_lasts_until = 0.0
        self._calls = self._reports = Shared(self.url, self._connect, closes=path is not None)
        if path:
            self._create_file(path)
        self._open()
        if path and not self.read_only:
            self._reports = Shared(self.url, self._connect, closes=True)

    def write(self, statements: Sequence[Statement], then: Statement | None = None) -> Rows:
        if statements and self.read_only:
            raise LedgerError(f"The ledger {self.url} has an older format. The first brake to open it will migrate it.")
        if statements:
            self._use(self._calls, self._commit, statements)
        return self._use(self._calls, _fetch, then) if then else []

    def report(self, query: Statement) -> Rows:
        return self._use(self._reports, _fetch, query)

    def call(self, procedure: str, rows: Sequence[Values], only_if: Statement | None = None) -> list[Statement]:
        if only_if:
            select = f"INSERT INTO {procedure} SELECT {placeholders(rows[0])[1:-1]} WHERE {only_if[0]}"
            return [(select, (*row, *only_if[1])) for row in rows]
        if len(rows) == 1:
            return [(_invocation(procedure, 1), rows[0])]
        batches = [rows[start : start + _ROWS_IN_A_CALL] for start in range(0, len(rows), _ROWS_IN_A_CALL)]
        return [(_invocation(procedure, len(some)), sum(some, ())) for some in batches]

    def query(self, procedure: str, *arguments: Any) -> Statement:
        return _query(procedure), arguments

    def lock(self, service: str, ids: Iterable[str], accounts: Iterable[tuple[int, str]] = ()) -> list[Statement]:
        return []  # There is one writer at a time.

    def now(self) -> int:
        return time.time_ns() // 1_000_000

    def last_position(self) -> int:
        return int(self.read("SELECT coalesce(max(position), 0) FROM journal")[0][0])

    def risks(self) -> list[str]:
        return []

    def close(self) -> None:
        self._calls.close()
        self._reports.close()

    def _commit(self, connection: sqlite3.Connection, statements: Sequence[Statement]) -> None:
        if self._path and self._writes % _WRITES_BETWEEN_LOOKS == 0 and self._log_bytes() > LONGEST_LOG_BYTES:
            self._checkpoint(connection)
        # A lone statement takes the write lock and gives it back without needing the GIL in between.
        if len(statements) > 1:
            statements = [("BEGIN IMMEDIATE", ()), *statements, ("COMMIT", ())]
        for sql, values in statements:
            connection.execute(translate(sql), values)
        self._writes += 1

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        # Most of a checkpoint is the wait for the log to reach the disk, and other processes can write meanwhile.
        with suppress(OSError), open(self._log, "r+b") as log:  # noqa: PTH123
            os.fsync(log.fileno())
        # Up to 3.51.2, SQLite can lose commits if one connection writes while another checkpoints
        # (sqlite.org/wal.html#walresetbug). So it never checkpoints by itself, and we do with writers locked out.
        with closing(sqlite3.connect(str(self._path), timeout=0, isolation_level=None)) as guard:
            guard.execute("BEGIN IMMEDIATE")
            if self._log_bytes() > LONGEST_LOG_BYTES:  # Another process may have done it meanwhile.
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _log_bytes(self) -> int:
        try:
            return os.stat(self._log).st_size  # noqa: PTH116
        except OSError:
            return 0

    def _use(self, shared: Shared, work: Callable[[sqlite3.Connection, Any], T], argument: object) -> T:
        """Run `work`, and again for a bounded time while the file is locked. No lock is held during a pause."""
        deadline, pause_seconds = 0.0, _FIRST_PAUSE_SECONDS
        if self.read_only and time.monotonic() > self._copy_lasts_until:
            shared.close()
        while True:
            try:
                return shared.use(work, argument)
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                deadline = deadline or time.monotonic() + TIMEOUT_SECONDS
                if code != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    remedy = _REMEDIES.get(code, _UNWRITABLE)
                    raise LedgerError(f"The ledger {self.url} cannot be used: {error}. {remedy}") from error
            time.sleep(_jitter.uniform(0.0002, pause_seconds))
            pause_seconds = _LATER_PAUSE_SECONDS

    def _open(self) -> None:
        """Wait for as long as another process is seen to be migrating the file."""
        while True:
            before = self._log_bytes()
            try:
                self.read("SELECT 1")
                return
            except LedgerError as error:
                is_locked = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                if not is_locked or self._log_bytes() == before:
                    raise

    def _create_file(self, path: Path) -> None:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Never open one that exists: closing any descriptor drops all of this process's locks on the file.
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
            if not os.access(path, os.W_OK):
                raise PermissionError("it is read-only")
        except (OSError, ValueError) as error:
            raise LedgerError(f"The ledger {self.url} cannot be written: {error}. {_UNWRITABLE}") from error

    def _connect(self) -> sqlite3.Connection:
        connection, started = _connection(str(self._path or ":memory:")), time.monotonic()
        try:
            self.read_only = sqlite_format.is_old(connection, self.url) and not self._migrate
            if self.read_only:
                with closing(connection) as original:
                    connection = _connection("")  # a temporary file, which goes when it is closed
                    original.backup(connection)
            for setting in (*_SETTINGS, f"journal_size_limit = {LONGEST_LOG_BYTES}"):
                connection.execute(f"PRAGMA {setting}").fetchall()
            sqlite_format.bring_up_to_date(connection, self.url)
        except BaseException:
            connection.close()
            raise
        self._copy_lasts_until = started + 10 + 20 * (time.monotonic() - started)  # for a reader that lives long
        return connection


def _connection(name: str) -> sqlite3.Connection:
    return sqlite3.connect(name, timeout=0, isolation_level=None, check_same_thread=False, factory=Connection)


def _fetch(connection: sqlite3.Connection, query: Statement) -> Rows:
    return connection.execute(translate(query[0]), query[1]).fetchall()


@lru_cache
def _invocation(procedure: str, rows: int) -> str:
    values = placeholders(list(dialect.procedures()[procedure].parameters))
    return f"INSERT INTO {procedure} VALUES {', '.join([values] * rows)}"


@lru_cache
def _query(procedure: str) -> str:
    found = dialect.procedures()[procedure]
    return re.sub(r":(\w+)", lambda name: f"?{list(found.parameters).index(name[1]) + 1}", found.body)
