"""Halts: making one, keeping it in force for its run, and raising it in the form that libraries let through."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from msgspec.structs import replace

from spendbrake._calls import events
from spendbrake._calls.caller import Caller
from spendbrake._calls.hold import Hold
from spendbrake._calls.sizing import Refusal, size
from spendbrake._errors import BudgetExceeded, LedgerError, TooDear, ToolDenied, unretried
from spendbrake._event import Event
from spendbrake._journal import Limit, Unit
from spendbrake._ledger import Balance
from spendbrake._money import to_usd
from spendbrake._rules.budget import from_count
from spendbrake._rules.coverage import Clause
from spendbrake._rules.rules import SCOPE

_noted: ContextVar[list[Exception] | None] = ContextVar("spendbrake_refusals", default=None)

# Told of every refusal, though a retry loop is one halt. They must not block.
refusal_watchers: list[Callable[[Exception], None]] = []


def at_limit(holds: Sequence[Hold], hold: Hold, clause: Clause, why: str, spent: int | None = None) -> BudgetExceeded:
    """`holds` are all of the call's. A limit on certain tools only denies them, and the run goes on."""
    balances = hold.last_seen()[1]
    events.review(hold, balances)
    spent = balances[clause.limit.account_index].spent[clause.unit_index] if spent is None else spent
    halt = events.over_limit(hold, clause, spent, why)
    return ToolDenied(halt[1]) if clause.rule.singles_out_tools else BudgetExceeded(tell(holds, hold, halt))


def by_policy(holds: Sequence[Hold], hold: Hold, message: str) -> BudgetExceeded:
    """The policy only denies a tool. Any other call that it denies halts its run."""
    unit: Unit = "tool_calls" if hold.entry.kind == "tool" else "model_calls"
    halt = events.stopped_by(hold, "policy", unit, 0, "policy", message)
    return ToolDenied(halt[1]) if unit == "tool_calls" else BudgetExceeded(tell(holds, hold, halt))


def tell(holds: Sequence[Hold], hold: Hold, halt: events.Halt) -> Event:
    """Returns the halt that stands, which may be an earlier one."""
    crossing, event = halt
    standing = events.tell_halt(hold, halt)
    if standing is event and hold.meter.is_temporary and event.enforced:
        # Like a run's budget, a command's cap cannot be raised afterwards, and its alert names the thread.
        if event.account == "service":
            crossing = replace(crossing, limit=replace(crossing.limit, account="command"), per=("run",))
        for other in holds:
            if not other.meter.is_temporary:
                events.journal(other, crossing)
    return standing


def tell_shadows(hold: Hold) -> None:
    limits, balances = hold.last_seen()
    for clause in limits.shadows:
        verdict = size(hold.bid, [clause], balances, running_ms=hold.running_ms())
        if isinstance(verdict, Refusal):
            events.tell_halt(hold, events.over_limit(hold, clause, verdict.spent))


def raise_if_standing(caller: Caller, hold: Hold) -> None:
    """Applications swallow halts, so one refuses the rest of its run."""
    (limits, balances), halts = hold.last_seen(), hold.run.halts
    with suppress(LedgerError):
        limits, balances = hold.read()
    for key, halt in halts.copy().items():
        if key[0] != hold.meter.store or not halt.enforced or (caller.is_last_call and halt.reason == "limit"):
            continue
        is_own = halt.thread == hold.entry.thread
        if is_own and (halt.reason == "policy" or key[-1] == hold.subrun.id):
            raise BudgetExceeded(halt)
        for limit in (clause.limit for clause in limits.enforced):
            if (limit.budget, limit.account, limit.unit) == (halt.budget, halt.account, halt.unit):
                if not _has_lapsed(halt, limit, balances[limit.account_index]):
                    raise BudgetExceeded(halt)
                halts.pop(key, None)
        if is_own and halt.reason == "stop":  # It has been cleared.
            halts.pop(key, None)


@contextmanager
def noting_refusals() -> Iterator[list[Exception]]:
    """For code that may swallow a refusal."""
    noted: list[Exception] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
        if (outer := _noted.get()) is not None:
            outer += noted


def forget_too_dear() -> None:
    """A cheaper model has taken over, so there is no refusal for the code around it to raise."""
    if noted := _noted.get():
        noted[:] = [refusal for refusal in noted if not isinstance(refusal, TooDear)]


def to_raise(caller: Caller, refusal: Exception) -> Exception:
    """The refusal as it leaves for the application."""
    error = unretried(type(refusal), *refusal.args)
    if not isinstance(error, ToolDenied):
        if caller.model:
            caller.model.refusal = error
        if (noted := _noted.get()) is not None:
            noted.append(error)
    if not isinstance(error, ToolDenied | TooDear):
        for watcher in refusal_watchers:
            watcher(error)
        if isinstance(error, BudgetExceeded) and error.budget != SCOPE and caller.source:
            caller.source.announce(error.event)
    return error


def _has_lapsed(halt: Event, limit: Limit, balance: Balance) -> bool:
    """Its limit was changed, its window ended, or an estimate gave way to a lower cost."""
    if (from_count(limit.unit, limit.limit), limit.reset_time) != (halt.limit, halt.resets_at):
        return True
    return limit.unit == "usd" and to_usd(balance.spent.nanousd) < halt.spent
