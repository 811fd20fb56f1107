"""Telling of warnings and halts: once each, to the journal, the log and the application."""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Mapping, Sequence
from decimal import Decimal

from msgspec.structs import replace

from spendbrake._calls.hold import Hold
from spendbrake._calls.meter import Meter
from spendbrake._calls.run import random_id
from spendbrake._errors import LedgerError
from spendbrake._event import Event
from spendbrake._io import before_slow_code, block_on
from spendbrake._journal import Crossing, Entry, Limit, Unit
from spendbrake._ledger import Balance
from spendbrake._money import format_usd, to_usd
from spendbrake._rules.accounts import UNNAMED_PREFIX
from spendbrake._rules.budget import from_count
from spendbrake._rules.coverage import Clause, part_of
from spendbrake._rules.remedy import command_line, raised_limit
from spendbrake._rules.rules import COMMAND_BUDGET, COMMAND_FLAGS, SCOPE, STOP

log = logging.getLogger("spendbrake")

_MOST_STANDING_HALTS = 1024

Halt = tuple[Crossing, Event]  # not yet told


def review(hold: Hold, balances: Sequence[Balance]) -> None:
    """Tell of the thresholds, and the shadow limits, that these balances have passed."""
    warned = False
    try:
        limits = hold.coverage.limits(balances, time.time())
        for clause in limits.clauses:
            balance = balances[clause.limit.account_index]
            spent = balance.spent[clause.unit_index]
            if spent >= clause.warns_from:
                warned = True
                _warn(hold, clause, balance)
            if spent > clause.limit.limit and clause in limits.shadows:
                tell_halt(hold, over_limit(hold, clause, spent))
    except LedgerError as error:  # An unmarked warning is told after the next call.
        hold.recorder.note_failure(error, hold.entry)
    hold.run.warned[hold.meter] = warned


def over_limit(hold: Hold, clause: Clause, spent: int, why: str = "the next call does not fit") -> Halt:
    needed = hold.bid.likely_nanousd
    if clause.stop is not None:
        crossing = Crossing(clause.limit, 0, per=tuple(clause.labels), reason=STOP.name, needed_nanousd=needed)
        command = _command(hold.meter, clause.labels, "clear_stop", ["stop", "--clear"], {})
        stopped = f"An operator has stopped {clause.limit.account!r}{f' ({clause.stop})' if clause.stop else ''}."
        return crossing, _event(hold, crossing, f"{stopped} To go on, clear the stop: {command}")
    crossing = Crossing(clause.limit, spent, None, clause.rule.per, clause.rule.window, needed_nanousd=needed)
    message = _use(clause.limit, spent) + (f", and {why}." if spent < clause.limit.limit else ".")
    if needed and clause.limit.unit == "usd":
        message += f" The call needed about {format_usd(to_usd(needed))}."
    if clause.limit.enforced:
        message += f" {_remedy(hold.meter, clause, spent, needed or 0)}"
    return crossing, _event(hold, crossing, message)


def stopped_by(hold: Hold, name: str, unit: Unit, count: int, reason: str, message: str, enforced: bool = True) -> Halt:
    """A halt of the whole run, which no account's limit called for."""
    limit = Limit(name, f"thread={hold.entry.thread}", unit, count, enforced)
    crossing = Crossing(limit, count, per=("thread",), reason=reason)
    return crossing, _event(hold, crossing, message)


def tell_halt(hold: Hold, halt: Halt) -> Event:
    """Tell of a halt, unless this run has been told of that budget's. Returns the one that stands."""
    crossing, event = halt
    looping = hold.subrun.id if event.unit == "repeats" else ""
    standing = hold.run.halts.setdefault((hold.meter.store, event.budget, event.account, looping), event)
    if standing is event and not (hold.run.is_one_call and _was_told(hold.meter, event)):
        journal(hold, crossing)
        _notify(hold, event)
    return standing


def journal(hold: Hold, crossing: Crossing) -> None:
    hold.recorder.post(entry_beside(hold.entry, crossing))
    hold.recorder.flush()  # At once, because a pool ends its workers with a signal.


def entry_beside(call: Entry, crossing: Crossing) -> Entry:
    now_ns, span_id = time.time_ns(), random_id()
    return Entry(
        id=now_ns.to_bytes(8).hex() + span_id,
        kind="warning" if crossing.threshold else "halt",
        name=crossing.limit.budget,
        started_ns=now_ns,
        ended_ns=now_ns,
        span_id=span_id,
        crossing=crossing,
        **{
            name: getattr(call, name)
            for name in ("thread", "run", "trace_id", "parent_span_id", "agent", "labels", "node")
        },
    )


def rearm(hold: Hold) -> None:
    """A call has been admitted, so the next refusal on its accounts is news again."""
    for limit in hold.limits.limits if hold.limits else ():
        hold.meter.told_halts.pop((limit.budget, limit.account), None)


def _was_told(meter: Meter, halt: Event) -> bool:
    told, key = meter.told_halts, (halt.budget, halt.account)
    if len(told) >= _MOST_STANDING_HALTS:
        told.clear()
    earlier = told.setdefault(key, halt)
    if (earlier.limit, earlier.resets_at) != (halt.limit, halt.resets_at):
        earlier = told[key] = halt
    return earlier is not halt


def _warn(hold: Hold, clause: Clause, balance: Balance) -> None:
    limit, spent = clause.limit, balance.spent[clause.unit_index]
    for threshold in clause.rule.warn_at:
        # The mark names its limit, so only a higher one arms the warning again.
        topic = f"{limit.budget} {limit.unit} {threshold}"
        marked = (mark.rpartition(" ") for mark in balance.marks)
        told = any(about == topic and int(at) >= limit.limit for about, _, at in marked)
        if told or spent < part_of(limit.limit, threshold):
            continue
        crossing = Crossing(limit, spent, threshold, clause.rule.per, clause.rule.window)
        entry = replace(entry_beside(hold.entry, crossing), destination=hold.recorder.destination)
        if hold.recorder.ledger.mark(hold.coverage.watched[limit.account_index], f"{topic} {limit.limit}", entry):
            _notify(hold, _event(hold, crossing, f"{_use(limit, spent)}, which is past {threshold:.0%}."))


def _notify(hold: Hold, event: Event) -> None:
    title = "Warning" if event.kind == "warning" else "Halted" if event.enforced else "Would have halted"
    # A policy's reason is the application's own text, and may quote a tool's arguments.
    log.warning("%s: %s", title, "The policy denied a call." if event.reason == "policy" else event.message)
    for listener in (listener for meter in hold.meters for listener in meter.listeners):
        before_slow_code()
        try:
            if inspect.isawaitable(outcome := listener(event)):
                block_on(outcome, hold.run.loop)
        except Exception:
            log.exception("on_event raised; the run is not affected.")


def _event(hold: Hold, crossing: Crossing, message: str) -> Event:
    limit = crossing.limit
    return Event(
        kind="warning" if crossing.threshold else "halt",
        budget=limit.budget,
        account=limit.account,
        unit=limit.unit,
        limit=from_count(limit.unit, limit.limit),
        spent=from_count(limit.unit, crossing.spent),
        resets_at=limit.reset_time,
        thread=hold.entry.thread,
        enforced=limit.enforced,
        threshold=crossing.threshold,
        reason=crossing.reason,
        message=message,
        needed=None if crossing.needed_nanousd is None else to_usd(crossing.needed_nanousd),
    )


def _use(limit: Limit, spent: int) -> str:
    used, allowed = (from_count(limit.unit, count) for count in (spent, limit.limit))
    if limit.unit == "usd":
        amounts = f"spent {format_usd(used)} of {format_usd(allowed)}"
    else:
        amounts = f"used {used:,f} of {allowed:,f} {limit.unit.replace('_', ' ')}"
    whose = "" if limit.budget == COMMAND_BUDGET else f" for {limit.account!r}"
    return f"Budget {limit.budget!r} has {amounts}{whose}"


def _remedy(meter: Meter, clause: Clause, spent: int, needed_nanousd: int) -> str:
    limit, labels = clause.limit, clause.labels
    if limit.budget == SCOPE:
        return "The rest of its block is refused, and the run goes on after it."
    if limit.budget == COMMAND_BUDGET:
        return f"To go on, run it again with a higher {COMMAND_FLAGS[limit.unit]}."
    if "run" in labels or labels.get("thread", "").startswith(UNNAMED_PREFIX):
        return "To go on, raise the budget's limit and run it again."
    raised = raised_limit(limit.unit, limit.limit, spent, needed_nanousd)
    if not limit.limit:  # An operator has closed the account, so the budget's own limit is the one to go back to.
        raised = max(raised, from_count(limit.unit, clause.rule.limits.get(limit.unit, 0)))
    command = _command(meter, labels, "set_limit", ["limit"], {limit.unit: raised, "budget": limit.budget})
    wait = f"wait for the reset at {limit.reset_time:%Y-%m-%d %H:%M} UTC, or " if limit.resets_at else ""
    return f"To go on, {wait}raise the limit and invoke the thread again: {command}"


def _command(
    meter: Meter, labels: Mapping[str, str], method: str, words: list[str], options: Mapping[str, Decimal | str]
) -> str:
    """What to paste into a shell or, where no other process can reach the ledger, into Python."""
    ledger = meter.recorder.ledger
    if ledger.url == "memory://":
        given = {**labels, **options}
        arguments = [
            f"{name}={value!r}" if isinstance(value, str) else f"{name}={value:f}" for name, value in given.items()
        ]
        return f"brake.{method}({', '.join(arguments)})"
    for label, value in labels.items():
        words += ["--thread", value] if label == "thread" else ["--label", f"{label}={value}"]
    for name, option in options.items():
        words += [f"--{name.replace('_', '-')}", option if isinstance(option, str) else f"{option:f}"]
    words += ["--service", ledger.service]
    # A URL with a password cannot be printed, and one without it would not work.
    if meter.settings.ledger_named and ledger.url == meter.settings.ledger:
        words += ["--ledger", ledger.url]
    return command_line(*words)
