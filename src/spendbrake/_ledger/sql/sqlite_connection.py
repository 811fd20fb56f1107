"""A SQLite connection that is safe across threads, greenlets, interrupts and `fork`."""

from __future__ import annotations

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from spendbrake._errors import LedgerError

T = TypeVar("T")

_everyone: list[weakref.ref[Shared]] = []
_forking = threading.local()


class Connection(sqlite3.Connection):
    def __del__(self) -> None:
        """It cannot be closed sooner, since the application's own exit handlers may still settle."""
        with suppress(sqlite3.ProgrammingError):  # It never opened.
            self.close()


class Shared:
    """Opened on use. Work must never sleep: a lock that was made before gevent's patching lets other greenlets in."""

    def __init__(self, url: str, connect: Callable[[], sqlite3.Connection], *, closes: bool) -> None:
        """A database in memory never closes, and lasts as long as this object."""
        self._url = url
        self._connect = connect
        self._closes = closes
        self._connection: sqlite3.Connection | None = None
        self._lock: Any = threading.RLock()
        _everyone.append(weakref.ref(self, _everyone.remove))

    def use(self, work: Callable[[sqlite3.Connection, Any], T], argument: object) -> T:
        if self._lock._is_owned():
            raise LedgerError(f"The ledger {self._url} was called by a finalizer or signal handler in mid-transaction.")
        try:
            self._lock.acquire()
            result = work(self._connection or self._open(), argument)
            self._lock.release()
            return result
        except BaseException:
            # An interrupt can come anywhere above, or in the middle of the first tidying.
            try:
                self._let_go()
            finally:
                self._let_go_at_any_cost()
            raise

    def close(self) -> None:
        if not self._lock._is_owned():
            with self._lock:
                self._close()

    def _open(self) -> sqlite3.Connection:
        self._connection = connection = self._connect()
        return connection

    def _close(self) -> None:
        if self._closes and self._connection:
            connection, self._connection = self._connection, None
            connection.close()

    def _let_go(self) -> None:
        if self._lock._is_owned():
            if self._connection:
                self._connection.rollback()
            self._lock.release()

    def _let_go_at_any_cost(self) -> None:
        try:
            self._let_go()
        finally:
            if self._lock._is_owned():  # It cannot roll back, and closing does so too.
                try:
                    self._close()
                finally:
                    self._lock.release()


def _before_fork() -> None:
    # A child that inherits a connection believes it holds file locks that it does not, even through a new
    # connection, and can corrupt the file. So none is open at the fork, and each side opens its own afterwards.
    _forking.locked = []
    for shared in filter(None, [reference() for reference in list(_everyone)]):
        if not shared._lock._is_owned():
            shared._lock.acquire()
            _forking.locked.append(shared)
            shared._close()


def _after_fork() -> None:
    while _forking.locked:
        _forking.locked.pop()._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
