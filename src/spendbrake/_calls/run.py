"""A run: the outermost invocation or scope, and what everything beneath it shares."""

from __future__ import annotations

import os
import random
import time
from asyncio import AbstractEventLoop

from spendbrake._calls.meter import Meter
from spendbrake._event import Event
from spendbrake._journal import Account
from spendbrake._telemetry import current_trace

# Our own, so that an application's seed cannot repeat an id. Asking the system each time would hand over the GIL.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def random_id(digits: int = 16) -> str:
    return _random.getrandbits(4 * digits).to_bytes(digits // 2).hex()


class Run:
    def __init__(self) -> None:
        self.id = random_id(32)
        self.trace_id, self.parent_span_id = current_trace() or (random_id(32), "")
        self.is_one_call = True  # until a chain or a scope begins it
        self.is_open = False
        self.is_in_a_block = False  # In a worker: its parent has a hold that may be waiting for this work to end.
        self.thread = ""  # for the calls in it that name none; "" is the process's
        self.loop: AbstractEventLoop | None = None  # once it has made an async call
        # By store, budget, account and, for a loop, subrun. Each is told once, and refuses the rest of the run.
        self.halts: dict[tuple[object, str, str, str], Event] = {}
        self.repeats: dict[int, int] = {}  # by a keyed hash of a tool, its arguments and its result
        self.has_read: set[Account] = set()  # and follows from then on, by its settlements
        # When it last settled, and on which accounts, until another action has relied on those balances.
        self.just_settled: dict[Meter, tuple[float, tuple[Account, ...]]] = {}
        self.settlements = 0
        self.last_model_nanousd = 0
        self.warned: dict[Meter, bool] = {}

    def begin(self) -> None:
        self.is_one_call, self.is_open = False, True

    @property
    def has_ended(self) -> bool:
        return not (self.is_open or self.is_one_call)


class Subrun:
    """One invocation inside a scope, or else the whole run. Its time and its loops are its own."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.restart_clock()

    def restart_clock(self) -> None:
        self._started_ms = time.monotonic_ns() // 10**6
        self._charged_to_ms: dict[Meter, int] = {}

    def running_ms(self, meter: Meter) -> int:
        """Time that no entry on this meter's ledger has charged yet."""
        return time.monotonic_ns() // 10**6 - self._charged_to_ms.get(meter, self._started_ms)

    def take_running_ms(self, meter: Meter) -> int:
        now = time.monotonic_ns() // 10**6
        since, self._charged_to_ms[meter] = self._charged_to_ms.get(meter, self._started_ms), now
        return max(0, now - since)
