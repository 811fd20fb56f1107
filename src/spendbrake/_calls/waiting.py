"""Waiting for room that other calls hold: in order, and never for a hold that cannot end before this call does.

Every waiter wakes by its own clock, so no wait depends on another thread or event loop running.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from operator import add

from spendbrake._calls.hold import Hold, live_holds
from spendbrake._calls.loops import lending_a_thread, silent_seconds
from spendbrake._calls.sizing import MODEL_CALLS, Crowd
from spendbrake._io import IO, Owner, Signal
from spendbrake._journal import Account
from spendbrake._ledger import NO_UNITS, Balance

_SHORTEST_SLEEP_SECONDS, _LONGEST_SLEEP_SECONDS = 0.01, 10
_POLL_SECONDS = 0.2  # the longest sleep of a call that waits for another process, whose settlements wake nobody here
_UNREAD_SECONDS = 0.1  # A stream in the way that has been left this long is read ahead.
_STALLED_SECONDS = 1  # A loop this silent is worked around: its waiters are passed over, and its holds count as spent.
_STUCK_SECONDS = 10  # After this, a call makes do with however little such holds leave.
_DEADLOCK_SECONDS = 30
_LONGEST_STANDSTILL_SECONDS = 3600  # longer than the longest reply takes

Line = tuple[object, str]  # a store, and the key of an account

_lines: dict[Line, dict[Waiter, None]] = {}
_arriving: dict[Line, set[int]] = {}  # for each thread's account, the ids of the waiters on their way to the ledger
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lines.clear)
    os.register_at_fork(after_in_child=_arriving.clear)


def wake(hold: Hold) -> None:
    """Room may have come free on this hold's accounts."""
    if _lines:
        for account in hold.coverage.watched:
            _wake_line((hold.meter.store, account.key))


def _wake_line(line: Line) -> None:
    """Wake those who may ask: the first that can run, and any that stand in no order."""
    has_woken = False
    for waiter in list(_lines.get(line, ())):
        if waiter.skips_line or not has_woken:
            waiter.signal.set()
            has_woken = has_woken or not (waiter.skips_line or waiter.is_stalled())


class Waiter:
    """One call's way into the ledger. Most never have to wait."""

    signal: Signal
    skips_line = False  # Others cannot end before it does, so it must not stand behind them.
    _line: Line | None = None
    _joined_at = _due_at = 0.0
    _longest_sleep: float = _POLL_SECONDS
    _loops: Sequence[object] = ()
    _still: tuple[Sequence[Balance], float] = ((), 0.0)

    def __init__(self, io: IO, hold: Hold, around: Sequence[Hold]) -> None:
        self._io, self._hold, self._around = io, hold, around
        self._store = hold.meter.store
        # The calls of a fan-out set off together, so each can know how many it must share with.
        self._gate: Line = (self._store, hold.coverage.watched[0].key)
        self._together = _arriving.setdefault(self._gate, set())
        self._together.add(id(self))

    def is_stalled(self) -> bool:
        now, loop = self._io.now(), self._hold.owner.loop
        return now - self._due_at > _STUCK_SECONDS or (
            loop is not None and silent_seconds(loop, now) > _STALLED_SECONDS
        )

    def busy_account(self) -> Account | None:
        """The first of its accounts on which another call waits."""
        watched = self._hold.coverage.watched if _lines else ()
        return next((account for account in watched if (self._store, account.key) in _lines), None)

    async def turn(self, account: Account) -> None:
        """Returns when it is worth asking for room on this account."""
        line = (self._store, account.key)
        if line == self._line:
            await self._sleep(self._longest_sleep)
        else:
            self.leave()
            self.signal, self._line = self._io.signal(), line
            self._joined_at = self._due_at = self._io.now()
            self.crowd(self._hold.last_seen()[1])
        while not self._may_ask(line):
            await self._sleep(_LONGEST_SLEEP_SECONDS, shortest=_STALLED_SECONDS)

    def leave(self) -> None:
        self._together.discard(id(self))
        if not self._together:
            _arriving.pop(self._gate, None)
        line, self._line = self._line, None
        if line is not None:
            waiters = _lines.get(line, {})
            waiters.pop(self, None)
            if not waiters:
                _lines.pop(line, None)  # One that joins just now joins again when it wakes.
            _wake_line(line)

    def crowd(self, balances: Sequence[Balance]) -> Crowd:
        """Look at the calls in this one's way, and hurry the streams among them that nobody is reading."""
        mine, now = self._hold, self._io.now()
        waiters = max(len(self._together), len(_lines.get(self._line, ())) if self._line else 0, 1) - 1
        if self._line is None and not mine.bid.untried:
            return Crowd(waiters=waiters)
        accounts = set(mine.coverage.watched[:-1])  # Every call watches the last, for stops.
        others = [hold for hold in live_holds() if not accounts.isdisjoint(hold.coverage.watched)]
        others = [hold for hold in others if hold is not mine and hold.meter.store == self._store]
        self._loops = list({hold.owner.loop for hold in others} - {None})
        is_nested = mine.run.is_in_a_block or any(hold.taken for hold in self._around)
        # Another block may be waiting for a call inside it, just as ours is. It will spend its hold anyway.
        seconds = {hold: math.inf if is_nested and hold.encloses else self._stuck_seconds(hold, now) for hold in others}
        moving = [hold for hold in others if seconds[hold] < _STALLED_SECONDS]
        blocked = [hold for hold in others if seconds[hold] >= _STALLED_SECONDS and hold.taken]
        self.skips_line = self.skips_line or any(seconds[hold] == math.inf for hold in blocked)
        if balances != self._still[0]:
            self._still = balances, now
        # Another process cannot tell that a model call here is stuck, so it may be waiting for us as we wait for it.
        may_deadlock = any(seconds[hold] >= _STUCK_SECONDS and not hold.encloses for hold in blocked)
        stands_still = now - self._still[1] > (_DEADLOCK_SECONDS if may_deadlock else _LONGEST_STANDSTILL_SECONDS)

        stuck, self._longest_sleep = [], _LONGEST_SLEEP_SECONDS
        for account, balance in zip(mine.coverage.watched, balances, strict=True):
            ours = self._held_by(blocked, account)
            # Of other processes' holds, only a model call's is sure to end.
            only_blocks = is_nested and not moving and balance.held[MODEL_CALLS] <= ours[MODEL_CALLS]
            stuck.append(balance.held if only_blocks or stands_still else ours)
            if account.key == (self._line and self._line[1]) and not (
                moving and self._held_by(moving, account) == balance.held
            ):
                self._longest_sleep = _POLL_SECONDS
        untried = None if stands_still else mine.bid.untried
        return Crowd(
            waiters=waiters,
            stuck=stuck,
            may_clear=any(seconds[hold] < _STUCK_SECONDS for hold in blocked),
            kind_in_flight=untried is not None and any(hold.bid.untried == untried for hold in moving),
        )

    def _held_by(self, holds: Sequence[Hold], account: Account) -> tuple[int, ...]:
        total = NO_UNITS
        for hold in holds:
            if hold.taken and account in hold.coverage.watched:
                # The dollars of the block that a request draws on are its own to use.
                amount = (0, *hold.grant.amount[1:]) if hold is self._hold.draws_on else hold.grant.amount
                total = tuple(map(add, total, amount))
        return total

    def _stuck_seconds(self, hold: Hold, now: float) -> float:
        """How long a hold has been unable to end; infinite if it cannot until this call has."""
        stream = hold.stream and hold.stream()
        if stream and stream.idle_seconds() > _UNREAD_SECONDS:
            stream.read_ahead()
        if hold in self._around or _waits_for(hold.owner, self._hold.owner, reads_alone=stream is not None):
            return math.inf
        # A loop that this call is running on is not stalled.
        return 0 if hold.owner.loop in (None, self._hold.owner.loop) else silent_seconds(hold.owner.loop, now)

    def _may_ask(self, line: Line) -> bool:
        waiters, mine = _lines.setdefault(line, {}), self._hold
        waiters[self] = None
        if self.skips_line or (mine.deadline and self._io.now() >= mine.deadline[0]):
            return True
        for first in list(waiters):
            on_this_loop = mine.owner.loop is not None and first._hold.owner.loop is mine.owner.loop
            if self._io.now() - first._due_at > _LONGEST_STANDSTILL_SECONDS:
                waiters.pop(first, None)
            elif first is self or (not first.skips_line and (on_this_loop or not first.is_stalled())):
                return first is self
        return True

    async def _sleep(self, longest: float, shortest: float = _SHORTEST_SLEEP_SECONDS) -> None:
        """For half as long as it has waited, unless it is woken."""
        now, mine = self._io.now(), self._hold
        seconds = min(max((now - self._joined_at) / 2, shortest), longest)
        self._due_at = now + seconds
        with lending_a_thread(self._loops if mine.owner.loop is None else ()):
            await self.signal.wait(max(min(seconds, mine.deadline[0] - now), 0.01) if mine.deadline else seconds)


def _waits_for(holder: Owner, waiter: Owner, *, reads_alone: bool) -> bool:
    """Whether the waiter blocks what runs the holder. A stream that is read ahead needs only its event loop, if any."""
    if waiter.loop is None:
        return holder.thread == waiter.thread and not (reads_alone and holder.loop is None)
    return holder.task is waiter.task and not reads_alone
