"""A brake's background work, and its life across `fork` and exit: keeping holds alive, tidying and shipping."""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import parent_process, util

from spendbrake._calls import hold as holds
from spendbrake._calls.hold import Hold
from spendbrake._calls.labels import process_thread
from spendbrake._calls.loops import silent_seconds
from spendbrake._calls.meter import Meter
from spendbrake._calls.run import random_id
from spendbrake._errors import LedgerError
from spendbrake._journal import Entry
from spendbrake._ledger.losses import TELL_LOSS_SECONDS, TotalsWentBackwards
from spendbrake._rules.registry import REGISTER_EVERY_SECONDS, register
from spendbrake._rules.rules import METER, OPERATOR
from spendbrake._telemetry import Destination, Shipper

log = logging.getLogger("spendbrake")

_TICK_SECONDS = 1
_RENEW_SECONDS = 2.5
_PRUNE_SECONDS = 60
_LOOK_FOR_CALLS_SECONDS = 5
# After this, a stream that nobody reads is read ahead, and the holds of a silent event loop expire into estimates.
_ABANDONED_SECONDS = 60


class Keeper:
    def __init__(self, meter: Meter, destination: Destination | None) -> None:
        """It stops by itself once nothing else refers to the meter."""
        self._meter = weakref.ref(meter)
        self._recorder = meter.recorder
        self._rules = [rule for rule in meter.rule_set.rules if rule not in (METER, OPERATOR)]
        self._may_register = bool(self._rules)
        self._began_ns = time.time_ns()
        self._saw_loss = False
        self._destination = destination
        self._shipper: Shipper | None = None
        self._running: dict[int, threading.Event] = {}  # by process id, what stops it there
        self._due: dict[Callable[[], float], float] = {
            self._renew: 0,
            self._catch_up: 0,
            self._identify: 0,
            self._register: 0,
            self._prune: time.monotonic() + _TICK_SECONDS,
        }
        meter.start, meter.recorder.on_outage = self.start, self._tell_outage
        meter.recorder.ledger.on_loss = self._note_loss
        self.start()
        # Now, or the first call would be admitted without what an earlier process left in the spool.
        self._do(self._catch_up)
        for chore in (self._identify, self._register):
            if not self._recorder.failing:
                self._do(chore)

    def start(self) -> None:
        """Make sure that this process has its background threads. Cheap enough for every call."""
        if self._running:
            return
        stop = threading.Event()
        if self._running.setdefault(os.getpid(), stop) is stop:
            _started.add(self)
            threading.Thread(target=self._loop, args=(stop,), name="spendbrake-keeper", daemon=True).start()
            if self._destination:
                ledger = self._recorder.ledger
                self._shipper = Shipper(ledger, self._destination, ledger.service)
                self._shipper.start()

    def flush(self) -> bool:
        self.start()
        try:
            self._recorder.catch_up()
        except LedgerError:
            return False
        return self._shipper is None or self._shipper.flush()

    def close(self) -> None:
        if (stop := self._running.get(os.getpid())) is None:
            return
        _started.discard(self)
        stop.set()
        self._recorder.flush()
        if (self._saw_loss or not self._may_register) and not self._recorder.failing:
            self._do(self._register)
        if self._shipper:
            self._shipper.close()
        self._running.clear()
        with suppress(LedgerError):
            self._recorder.ledger.close()

    def _loop(self, stop: threading.Event) -> None:
        # gevent's threads go on in a forked child, which starts its own.
        pid = os.getpid()
        while not stop.wait(_TICK_SECONDS) and pid == os.getpid():
            if self._meter() is None:
                self.close()
            else:
                self._tick()
        # A call that was in flight when its brake closed keeps its hold to the end.
        while pid == os.getpid() and self._holds():
            self._tick()
            time.sleep(_TICK_SECONDS)
            self._recorder.flush()

    def _tick(self) -> None:
        if self._saw_loss:
            self._due[self._register] = 0
        for chore, due in self._due.items():
            if time.monotonic() >= due:
                self._do(chore)

    def _do(self, chore: Callable[[], float]) -> None:
        """A chore returns the seconds until it is due again. One that fails is tried on the next tick."""
        try:
            self._due[chore] = time.monotonic() + chore()
        except LedgerError as error:
            self._recorder.note_failure(error)
        except Exception:
            log.exception("A background chore failed.")

    def _holds(self) -> list[Hold]:
        return [hold for hold in holds.live_holds() if hold.recorder is self._recorder and hold.taken]

    def _renew(self) -> float:
        alive = []
        for hold in self._holds():
            read_ahead_if_abandoned(hold)
            if (loop := hold.owner.loop) is not None and silent_seconds(loop, time.monotonic()) > _ABANDONED_SECONDS:
                hold.drop()
            else:
                alive.append(hold.entry.id)
        if alive:
            self._recorder.ledger.renew(alive, holds.HOLD_TTL_SECONDS)
        return _RENEW_SECONDS

    def _catch_up(self) -> float:
        self._recorder.catch_up()
        return 0

    def _identify(self) -> float:
        if meter := self._meter():
            meter.store = self._recorder.ledger.identity(), self._recorder.ledger.service
        return math.inf

    def _register(self) -> float:
        saw_loss, self._saw_loss = self._saw_loss, False
        self._may_register = self._may_register or self._makes_calls()
        if not self._may_register:
            return _LOOK_FOR_CALLS_SECONDS if self._recorder.seen else 0
        register(self._recorder.ledger, self._rules)
        # A loss that follows another so soon is not told.
        return TELL_LOSS_SECONDS if saw_loss else REGISTER_EVERY_SECONDS

    def _makes_calls(self) -> bool:
        """With no budget, only calls show that the service has none. An operator's brake reads, and may check."""
        since_ns = max(self._began_ns, time.time_ns() - 2 * _LOOK_FOR_CALLS_SECONDS * 10**9)
        return bool(self._recorder.seen and self._recorder.ledger.summarize((), since_ns=since_ns))

    def _note_loss(self) -> None:
        self._saw_loss = True
        self._tell_outage(TotalsWentBackwards(), None)

    def _prune(self) -> float:
        # At most a fifth of each tick, so that renewals are never late and agents keep the ledger.
        until = time.monotonic() + _TICK_SECONDS / 5
        while self._recorder.ledger.prune():
            if time.monotonic() > until:
                return 0
        return _PRUNE_SECONDS

    def _tell_outage(self, error: LedgerError, call: Entry | None) -> None:
        if self._shipper:
            now_ns = time.time_ns()
            outage = Entry(
                id=random_id(32),
                kind="outage",
                name="ledger",
                started_ns=now_ns,
                ended_ns=now_ns,
                thread=call.thread if call else process_thread(),
                run=call.run if call else random_id(32),
                trace_id=call.trace_id if call else random_id(32),
                span_id=random_id(),
                error=type(error).__name__,
            )
            self._shipper.send_outage(outage)

    def _forked(self) -> None:
        self._running.clear()
        self._recorder.forget_pending()


def read_ahead_if_abandoned(hold: Hold) -> None:
    """Calls in other processes may be waiting for this hold, and cannot hurry its stream themselves."""
    stream = hold.stream and hold.stream()
    if stream and stream.idle_seconds() > _ABANDONED_SECONDS:
        stream.read_ahead()


_started: set[Keeper] = set()


@atexit.register
def _close_all() -> None:
    # Side by side, so that exit waits for the slowest and not for their sum.
    *others, last = [keeper.close for keeper in list(_started)] or [lambda: None]
    threads = [threading.Thread(target=close, name="spendbrake-closer", daemon=True) for close in others]
    for thread in threads:
        try:
            thread.start()
        except RuntimeError:  # It is too late in the exit to start a thread.
            thread.run()
    last()
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join()


def _at_worker_exit(work: Callable[[], None]) -> None:
    util.Finalize(None, work, exitpriority=0)


# A forked `multiprocessing` worker forgets its parent's `atexit` functions, and its finalizers too.
util.register_after_fork(_close_all, _at_worker_exit)
if parent_process():  # This is a worker already, and an older Python's runs no `atexit` function.
    _at_worker_exit(_close_all)


def _after_fork() -> None:
    for keeper in _started:
        keeper._forked()
    _started.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
