"""A call: one action's passage from admission to settlement, on every ledger that it is charged to."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from spendbrake._calls import admission, events, halts, settlement
from spendbrake._calls.caller import Caller
from spendbrake._calls.hold import Hold
from spendbrake._calls.labels import process_thread, warn_of_no_payer
from spendbrake._calls.meter import Meter
from spendbrake._calls.policy import decide
from spendbrake._calls.run import random_id
from spendbrake._calls.savings import kept_on
from spendbrake._calls.sizing import FREE_TOOL, Bid, Refusal, size
from spendbrake._calls.thread_labels import complete_labels
from spendbrake._calls.waiting import wake
from spendbrake._errors import BudgetExceeded, LedgerError, TooDear
from spendbrake._io import ASYNC, IO, running_loop
from spendbrake._journal import NOTHING, Entry, Kind, Units
from spendbrake._rules.coverage import Coverage, RuleSet
from spendbrake._rules.records import Action
from spendbrake._rules.rules import SCOPE

T = TypeVar("T")

_ACTION_LABELS = {"model": "model", "embedding": "model", "tool": "tool"}
_MOST_COVERAGES = 2048


class State(Enum):
    NEW = auto()
    ADMITTED = auto()  # It may be running, and so may be billed.
    PRICED = auto()  # Its entries hold its cost, and are on their way to the ledgers.
    ENDED = auto()


class Late(Exception):
    """A call's deadline has passed. It becomes a halt once the call is settled."""


class Call:
    """Each kind of call says what it bids for and what it cost. Only these methods change its state."""

    why_refused = "the next call does not fit"
    policy_limit: int | None = None  # the lowest reply limit that a policy gave

    def __init__(
        self, caller: Caller, kind: Kind, name: str, meters: Sequence[Meter], given: Mapping[str, str] | None = None
    ) -> None:
        """`given` are labels that beat the caller's."""
        self.caller, self.kind, self.name, self.state = caller, kind, name, State.NEW
        self.span_id, self.started_ns = random_id(), time.time_ns()
        self._given = given or {}
        if not caller.run.is_open:
            caller.subrun.restart_clock()
        stores: dict[object, list[Meter]] = {}
        for meter in meters:
            meter.start()
            stores.setdefault(meter.store, []).append(meter)
        # In the order that every call uses, so that none wait in a circle. A command's cap comes first: a call that
        # is killed while it waits there must not be charged an estimate on the ledger that lasts.
        in_order = sorted(stores.values(), key=lambda group: (not group[0].is_temporary, group[0].store))
        self.holds = list(map(self._new_hold, in_order))
        span = caller.span
        while span is not None and span.first_caller is None:
            span.first_caller, span = replace(caller, span=None, holds=(), model=None), span.parent

    def bid(self, hold: Hold) -> Bid:
        return FREE_TOOL

    def facts(self, hold: Hold) -> dict[str, Any]:
        """What a policy is told, besides who pays."""
        return {}

    async def count(self, io: IO) -> bool:
        """Make the bid exact, and say whether that was news."""
        return False

    def price_unfinished(self) -> None:
        """Write into the entries what a call costs that broke off."""

    async def admit(self, io: IO) -> None:
        """Returns once the call may run. Raises a refusal, with nothing held."""
        run = self.caller.run
        may_lack_a_payer = run.is_one_call and not self._given
        if io is ASYNC:
            run.loop = running_loop()
        try:
            await self.complete_labels(io)
            for hold in self.holds:
                if may_lack_a_payer and hold.meter.limits_threads and hold.entry.thread == process_thread():
                    warn_of_no_payer()
                if run.halts:
                    await io.run(halts.raise_if_standing, self.caller, hold)
                if denial := await self.ask_policies(io, hold):
                    raise await io.run(halts.by_policy, self.holds, hold, denial)
            for hold in self.holds:
                verdict = await admission.admit(io, hold, self._bid_and_save, self.caller.holds, self.count)
                if hold.limits and hold.limits.shadows:
                    await io.run(halts.tell_shadows, hold)
                if isinstance(verdict, Refusal):
                    raise await io.run(self._refused, hold, verdict)
                if hold.meter.told_halts:
                    events.rearm(hold)
        except (BudgetExceeded, LedgerError) as refusal:
            await self.release(io)
            raise halts.to_raise(self.caller, refusal) from None
        self.state = State.ADMITTED

    async def complete_labels(self, io: IO) -> None:
        await complete_labels(io, self.holds, self._new_hold)

    def presume_admitted(self) -> None:
        """It is under way with nothing held for it, or has been charged an estimate that it is about to replace."""
        self.state = State.ADMITTED
        for hold in self.holds:
            hold.entry, hold.ended = replace(hold.entry, amounts=NOTHING, provisional=False), False

    def kept_from(self, hold: Hold) -> list[Units]:
        """On each account, what this call must leave for last answers. A last answer leaves only its parents'."""
        caller = self.caller
        only = caller.savings if caller.is_last_call else None
        return [kept_on(hold, account, only) for account in hold.coverage.watched] if caller.savings else []

    async def settle(self, io: IO, error: str = "") -> None:
        """Charge what the entries say in place of the holds, and tell of what that crossed."""
        self.state = State.PRICED
        for hold in self.holds if error else ():
            hold.entry.error = error
        await io.run(settlement.settle_all, self.holds)
        self.state = State.ENDED

    def settle_soon(self) -> None:
        """As `settle`, for a call that costs nothing and so need not wait for the ledger."""
        self.state = State.PRICED
        self.abandon()

    async def fail(self, io: IO, error: BaseException) -> None:
        """End a call that raised. If that was its deadline, raise the halt."""
        self.abandon(error)
        if isinstance(error, Late):
            raise await io.run(self._halt_for_deadline) from None

    async def release(self, io: IO) -> None:
        """Give back the holds of a call that did not happen."""
        self.state = State.NEW
        for hold in self.holds:
            if hold.taken:
                await io.run(hold.release)
                wake(hold)

    def abandon(self, error: BaseException | None = None) -> None:
        """End the call in whatever state it was left. It never blocks, and does nothing to a call that has ended."""
        if self.state is State.ADMITTED:
            self.price_unfinished()
        for hold in self.holds:
            if not hold.ended and (hold.taken or self.state is not State.NEW):
                if self.state is State.NEW:
                    hold.entry.source = None
                if self.state is not State.PRICED and error is not None:
                    hold.entry.error = type(error).__name__
                settlement.settle_soon(hold)
            hold.drop()
        self.state = State.ENDED

    def before_deadline(self, io: IO, work: Awaitable[T]) -> Awaitable[T]:
        """A sync call cannot be stopped safely, so only async work is."""
        deadline = self.deadline() if io is ASYNC else None
        return work if deadline is None else _until(deadline, work)

    def deadline(self) -> float | None:
        return min((hold.deadline[0] for hold in self.holds if hold.deadline), default=None)

    def _refused(self, hold: Hold, refusal: Refusal) -> BudgetExceeded:
        if refusal.clause.stop is None:
            if self.caller.has_cheaper_model and self.kind == "model":
                return TooDear(events.over_limit(hold, refusal.clause, refusal.spent)[1])
            hold, refusal = next(self._refusals_by_scopes(), (hold, refusal))
        return halts.at_limit(self.holds, hold, refusal.clause, self.why_refused, refusal.spent)

    def _refusals_by_scopes(self) -> Iterator[tuple[Hold, Refusal]]:
        """Innermost first. A scope's halt leaves the rest of the run its money, so it beats a wider budget's."""
        for hold in self.holds:
            limits, balances = hold.last_seen()
            if scopes := [clause for clause in reversed(limits.enforced) if clause.rule.name == SCOPE]:
                verdict = size(self._bid_and_save(hold), scopes, balances, kept=hold.kept)
                if isinstance(verdict, Refusal):
                    yield hold, verdict

    def _halt_for_deadline(self) -> Exception:
        hold = next(hold for hold in self.holds if hold.deadline and hold.deadline[0] == self.deadline())
        assert hold.deadline is not None
        hold.recorder.flush()
        return halts.to_raise(self.caller, halts.at_limit(self.holds, hold, hold.deadline[1], "its time is up"))

    async def ask_policies(self, io: IO, hold: Hold) -> str:
        """Why a policy denies the call, or "" if none does."""
        for meter in hold.meters:
            if meter.policy is None:
                continue
            caller, own = self.caller, self._labels(meter)
            chosen = caller.source.labels(meter).chosen if caller.source else None
            labels = {
                **(chosen or {}),
                "agent": own["agent"],
                **{name: own[name] for name in meter.rule_set.config_labels},
            }
            facts = {"kind": self.kind, "name": self.name, "thread": own["thread"], **self.facts(hold)}
            action = Action(labels=labels | ({"node": caller.node} if caller.node else {}), **facts)
            decision = await decide(io, meter.policy, action, caller.run.loop)
            if not decision:
                what = f"The policy denied {action.kind} {action.name!r}"
                return f"{what}: {decision.reason}" if decision.reason else f"{what}."
            self.policy_limit = min(filter(None, (self.policy_limit, decision.max_tokens)), default=None)
        return ""

    def _new_hold(self, meters: list[Meter]) -> Hold:
        caller, views = self.caller, [(meter.rule_set, self._labels(meter)) for meter in meters]
        own = views[0][1]
        entry = Entry(
            id=self.started_ns.to_bytes(8).hex() + self.span_id,  # In order of time, which keeps indexes compact.
            kind=self.kind,
            name=self.name,
            started_ns=self.started_ns,
            ended_ns=self.started_ns,
            thread=own["thread"],
            run=caller.run.id,
            trace_id=caller.run.trace_id,
            span_id=self.span_id,
            parent_span_id=caller.span_id,
            agent=own["agent"],
            node=own["node"],
            labels={name: labels[name] for rule_set, labels in reversed(views) for name in rule_set.config_labels},
        )
        key: list[tuple[object, ...]] = [
            (meter.rule_set, *map(labels.get, meter.deciding_labels))
            for meter, (_, labels) in zip(meters, views, strict=True)
        ]
        for meter, rule_set, account in caller.scopes:
            if meter.store == meters[0].store:
                views.append((rule_set, {"thread": own["thread"], SCOPE: account}))
                key.append((account,))
        return Hold(meters, caller.run, caller.subrun, entry, partial(_coverage, meters[0], tuple(key), views))

    def _labels(self, meter: Meter) -> dict[str, str]:
        labels = self.caller.labels(meter, self._given)
        if self.kind in _ACTION_LABELS:
            labels[_ACTION_LABELS[self.kind]] = self.name
        return labels

    def _bid_and_save(self, hold: Hold) -> Bid:
        bid = self.bid(hold)
        hold.kept = self.kept_from(hold)
        return bid


def _coverage(meter: Meter, key: object, views: Sequence[tuple[RuleSet, Mapping[str, str]]]) -> Coverage:
    now, coverage = time.time(), meter.coverages.get(key)
    if coverage is None or now >= coverage.valid_until:
        if len(meter.coverages) >= _MOST_COVERAGES:
            meter.coverages.clear()
        coverage = meter.coverages[key] = Coverage(views, now)
    return coverage


async def _until(deadline: float, work: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(deadline - time.monotonic()) as timeout:
            return await work
    except TimeoutError:
        if timeout.expired():
            raise Late from None
        raise
