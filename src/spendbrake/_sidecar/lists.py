"""Threads, accounts, warnings and halts: stored in any number, and shown a few at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from hashlib import blake2b
from heapq import nlargest
from itertools import chain, islice
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from spendbrake._rules.accounts import DAY_SECONDS
from spendbrake._sidecar.store import Store
from spendbrake._telemetry.conventions import BudgetUse

_MOST_LOGGED_BYTES = 4 * 2**20  # for each list; it bounds memory, and the time of a start and of a scrape


class Item(Struct, array_like=True, gc=False):
    service: str
    name: str
    seen: float = 0

    def rank(self) -> float:
        return 0


class Reading(Struct, array_like=True, gc=False):
    use: BudgetUse
    shipped_ns: int

    def supersedes(self, other: Reading) -> bool:
        """Batches can overtake each other on the way, and a late call can belong to a window that has ended."""
        mine, theirs = self.use.resets_at, other.use.resets_at
        if mine and theirs and mine != theirs:
            return mine > theirs
        return self.shipped_ns >= other.shipped_ns


class AccountItem(Item):
    readings: dict[str, Reading] = {}  # by budget and unit

    def rank(self) -> float:
        uses = [reading.use for reading in self.readings.values()]
        return max((use.spent / use.limit if use.limit > 0 else 1 for use in uses), default=0)


class ThreadItem(AccountItem):
    femtousd: int = 0
    tokens: int = 0
    warnings: int = 0
    halts: int = 0
    shadow_halts: int = 0
    agent: str = ""
    trace_id: str = ""
    labels: dict[str, str] = {}
    halted: tuple[str, int] | None = None  # the run and the nanosecond of a halt that no later run has got past
    resumed: float = 0

    def rank(self) -> float:
        return float(self.femtousd)


class LastCrossing(Item):
    labels: dict[str, str] = {}
    thread: str = ""
    trace_id: str = ""
    advice: dict[str, str] = {}


T = TypeVar("T", bound=Item)


class StoredList(Generic[T]):
    """Changes are appended to a log, and filed in the indexed table many at a time, which is several times cheaper."""

    def __init__(self, store: Store, name: str, item_type: type[T]) -> None:
        self.name = name
        self._store = store
        self._type = item_type
        self._decode = msgspec.json.Decoder(item_type).decode
        self._changed: dict[tuple[str, str], T] = {}
        self._unfiled: dict[tuple[str, str], T] = {}
        self._logged_bytes = 0
        for (states,) in store.execute("SELECT states FROM item_log WHERE board = ? ORDER BY rowid", (name,)):
            items: list[T] = msgspec.json.decode(states, type=list[item_type])  # type: ignore[valid-type]
            self._unfiled.update({(item.service, item.name): item for item in items})
            self._logged_bytes += len(states)

    def change(self, service: str, name: str) -> T:
        """The item, new if need be. `save` writes it."""
        item = self._changed.get((service, name))
        if item is None:
            item = self._changed[service, name] = self.get(service, name) or self._type(service, name)
        return item

    def get(self, service: str, name: str) -> T | None:
        if item := self._unfiled.get((service, name)):
            return item
        key = self.name, _key(service, name)
        row = self._store.execute("SELECT state FROM items WHERE board = ? AND key = ?", key).fetchone()
        return self._decode(row[0]) if row else None

    def save(self, now: float) -> None:
        if not self._changed:
            return
        for item in self._changed.values():
            item.seen = now
        states = msgspec.json.encode(list(self._changed.values()))
        self._store.execute("INSERT INTO item_log VALUES (?, ?)", (self.name, states))
        self._unfiled |= self._changed
        self._changed.clear()
        self._logged_bytes += len(states)
        if self._logged_bytes > _MOST_LOGGED_BYTES:
            self.file()

    def file(self) -> None:
        self._store.executemany(
            f"INSERT INTO items VALUES (?1, ?2, ?3, CAST(?3 / {DAY_SECONDS} AS INTEGER), ?4, ?5) "
            "ON CONFLICT (board, key) DO UPDATE SET seen = ?3, day = excluded.day, rank = ?4, state = ?5",
            (
                (self.name, _key(*names), item.seen, _coarse(item.rank()), msgspec.json.encode(item))
                for names, item in self._unfiled.items()
            ),
        )
        self._store.execute("DELETE FROM item_log WHERE board = ?", (self.name,))
        self._unfiled, self._logged_bytes = {}, 0

    def latest(self, days: Sequence[int], most: int) -> list[T]:
        filed = self._filed("seen >= ? ORDER BY seen DESC", min(days) * DAY_SECONDS, most)
        return nlargest(most, chain(self._unfiled_of(days), filed), key=attrgetter("seen"))

    def highest(self, days: Sequence[int], most: int) -> list[T]:
        filed = (self._filed("day = ? ORDER BY rank DESC", day, 2 * most) for day in days)
        return nlargest(most, chain(self._unfiled_of(days), *filed), key=self._type.rank)

    def _unfiled_of(self, days: Sequence[int]) -> Iterator[T]:
        start = min(days) * DAY_SECONDS
        return (item for item in reversed(self._unfiled.values()) if item.seen >= start)

    def _filed(self, condition: str, value: int, most: int) -> list[T]:
        """The first few that have not changed since they were filed."""
        query = f"SELECT state FROM items WHERE board = ? AND {condition}"
        with closing(self._store.execute(query, (self.name, value))) as rows:
            items = (self._decode(state) for (state,) in rows)
            return list(islice((item for item in items if (item.service, item.name) not in self._unfiled), most))


class Lists:
    def __init__(self, store: Store) -> None:
        self.threads = StoredList(store, "threads", ThreadItem)
        self.accounts = StoredList(store, "accounts", AccountItem)
        self.warnings = StoredList(store, "warnings", LastCrossing)
        self.halts = StoredList(store, "halts", LastCrossing)
        self.window_halts = StoredList(store, "window_halts", LastCrossing)
        self.shadow_halts = StoredList(store, "shadow_halts", LastCrossing)
        self.repeats = StoredList(store, "repeats", LastCrossing)
        self.crossings = (self.warnings, self.halts, self.window_halts, self.shadow_halts)
        self.all: tuple[StoredList[Any], ...] = (self.threads, self.accounts, self.repeats, *self.crossings)


def _coarse(rank: float) -> float:
    """In steps of 1%, so that new items go to a few places in the index and not to all of its pages."""
    return round(100 * math.log(rank)) if rank > 0 else -math.inf


def _key(service: str, name: str) -> bytes:
    """Short, so that the index of a million threads stays in the page cache."""
    return blake2b(msgspec.json.encode((service, name)), digest_size=12).digest()
