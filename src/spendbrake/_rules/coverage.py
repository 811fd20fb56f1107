"""Which accounts an action is charged to, and which limits stand on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from spendbrake._errors import nearest
from spendbrake._journal import UNITS, Account, Limit
from spendbrake._ledger import UNLIMITED, Balance, Claim
from spendbrake._rules.accounts import SERVICE, display_name, lifetime_account, rule_account
from spendbrake._rules.labels import BUILT_IN_LABELS, has_label
from spendbrake._rules.overrides import Override, limits_in_force, read_shared, unexpired
from spendbrake._rules.rules import METER, OPERATOR, STOP, Rule, read_note
from spendbrake._rules.stops import stop_on

THREAD_INDEX = 0  # The thread's own account comes first in every coverage.

_note = attrgetter("note")


class RuleSet:
    """All that a brake asks of the actions that it sees."""

    def __init__(
        self,
        rules: Iterable[Rule],
        record_labels: Iterable[str] = (),
        thread_idle_seconds: int | None = None,
    ) -> None:
        self.rules = tuple(dict.fromkeys(rules))
        self.thread_idle_seconds = thread_idle_seconds
        named = {
            *record_labels,
            *(label for rule in self.rules for label in (*rule.per, *rule.where, rule.tier) if label),
        }
        self.config_labels = tuple(sorted(named - {"thread", "run", *BUILT_IN_LABELS}))
        self.counts_tools = any("tool_calls" in rule.limits for rule in self.rules)
        self.has_run_accounts = "run" in named
        self.times_runs = any("seconds" in rule.limits for rule in self.rules)

    def check_spelling(self, labels: Mapping[str, str]) -> None:
        """A label that nothing reads is harmless, unless it stands in for one that a budget needs."""
        unknown = labels.keys() - {"thread", "run", *BUILT_IN_LABELS, *self.config_labels}
        if unknown and (missing := set(self.config_labels) - labels.keys()):
            meant = nearest(min(unknown), missing, likeness=0)
            raise ValueError(f"No budget reads the label {min(unknown)!r}. Did you mean {meant!r}?")

    def lacking(self, label: str) -> str:
        """What happens to calls that lack a label, for a warning. It is empty where no budget reads the label."""
        effects = []
        for rule in self.rules:
            if label in rule.where and "" not in rule.where[label]:
                effects.append(f"budget {rule.name!r} neither counts nor limits them")
            elif label in rule.per:
                effects.append(f"they share one account of budget {rule.name!r}")
            elif label == rule.tier:
                effects.append(f"they get the lowest tier of budget {rule.name!r}")
        return f"A call has no label {label!r}. For such calls, {'; '.join(effects)}." if effects else ""


class Clause(Struct, frozen=True):
    """One limit on one account."""

    rule: Rule
    limit: Limit
    labels: dict[str, str]  # those that name the account
    unit_index: int
    warns_from: float
    stop: str | None = None  # for a stop, the operator's reason, which may be empty


class Limits(Struct, frozen=True):
    """The limits in force, given the overrides in `notes`."""

    notes: list[str]
    clauses: tuple[Clause, ...]
    enforced: tuple[Clause, ...]
    shadows: tuple[Clause, ...]
    limits: tuple[Limit, ...]
    claims: tuple[Claim, ...]
    counts_tools: bool
    valid_until: float


def part_of(limit: int, fraction: float) -> int:
    """The count at which a threshold is crossed."""
    return math.ceil(limit * Decimal(str(fraction)))


class Coverage:
    """The accounts of one action. `watched` are the first of them: those with limits, then the service's.

    Each brake on the ledger, and each scope around the action, brings rules and labels of its own.
    """

    def __init__(self, views: Sequence[tuple[RuleSet, Mapping[str, str]]], now: float) -> None:
        self._all_rules = [rule for rule_set, _ in views for rule in rule_set.rules]
        self._limits: Limits | None = None
        self.valid_until = math.inf
        self.is_guess = False  # The ledger has to say, or say again, which accounts a named budget has.
        self._rules: list[tuple[Rule, dict[str, str], str, int, int | None]] = []
        self._stoppable = [labels for rule_set, labels in views if OPERATOR in rule_set.rules]
        watched: dict[Account, int] = {}
        lifetimes = []
        for rule_set, labels in views:
            idle_seconds = rule_set.thread_idle_seconds
            watched.setdefault(lifetime_account({"thread": labels.get("thread", "")}, idle_seconds), len(watched))
            for rule in rule_set.rules:
                if any(label in rule.per and label not in labels for label in ("model", "tool")):
                    continue
                # Calls that lack a label share the account of the empty value, so nothing is unlimited for want of one.
                own = {name: labels.get(name, "") for name in rule.per}
                lifetimes.append(lifetime_account(own, idle_seconds))
                if all(has_label(labels, name, wanted) for name, wanted in rule.where.items()):
                    account, resets_at = rule_account(rule, lifetimes[-1], now)
                    tier = labels.get(rule.tier or "", "")
                    self._rules.append((rule, own, tier, watched.setdefault(account, len(watched)), resets_at))
                    self.valid_until = min(self.valid_until, resets_at or math.inf)
                    if rule.named:
                        sure_until = rule.pin.sure_until
                        self.is_guess |= now >= sure_until
                        self.valid_until = min(self.valid_until, sure_until)
        self.watched = (*watched, SERVICE)
        keys = {account.key for account in self.watched}
        self.accounts = (*self.watched, *{each.key: each for each in lifetimes if each.key not in keys}.values())
        self.rules = [rule for rule, *_ in self._rules]

    def limits(self, balances: Sequence[Balance], now: float) -> Limits:
        notes = list(map(_note, balances))
        limits = self._limits
        if limits is None or limits.notes != notes or now >= limits.valid_until:
            limits = self._limits = self._work_out(notes, now)
        return limits

    def _work_out(self, notes: list[str], now: float) -> Limits:
        clauses = []
        valid_until = math.inf
        ceilings = [[UNLIMITED] * len(UNITS) for _ in self.watched]
        shared = unexpired(read_shared(notes[-1]), now)
        for rule, labels, tier, index, resets_at in self._rules:
            limits = rule.limits
            overrides = unexpired(read_note(notes[index], Override), now)
            if overrides or rule.tiers:
                overrides += [each for each in shared if each.tier is not None]
                peers = [peer for peer in self._all_rules if peer.per == rule.per]
                limits = limits_in_force(rule, peers, overrides, tier)
                valid_until = min([valid_until, *(override.until or math.inf for override in overrides)])
            for unit, most in limits.items():
                limit = Limit(rule.name, display_name(labels), unit, most, rule.enforce, resets_at, index)
                unit_index = UNITS.index(unit)
                warns_from = part_of(most, rule.warn_at[0]) if rule.warn_at and most else math.inf
                clauses.append(Clause(rule, limit, labels, unit_index, warns_from))
                if rule.enforce and not UNLIMITED < ceilings[index][unit_index] < most:
                    ceilings[index][unit_index] = most
        return Limits(
            notes,
            tuple(clauses),
            (*self._stops(notes), *(clause for clause in clauses if clause.limit.enforced)),
            tuple(clause for clause in clauses if not clause.limit.enforced and clause.rule is not METER),
            tuple(clause.limit for clause in clauses),
            tuple(map(Claim, self.watched, map(tuple, ceilings), notes)),
            any(clause.limit.unit == "tool_calls" for clause in clauses),
            valid_until,
        )

    def _stops(self, notes: list[str]) -> list[Clause]:
        """A stop is a limit of zero dollars, which nothing fits."""
        for labels in self._stoppable if notes[THREAD_INDEX] or notes[-1] else ():
            if stop := stop_on(labels, notes[THREAD_INDEX], notes[-1]):
                limit = Limit(STOP.name, display_name(stop.labels), "usd", 0, True, None, THREAD_INDEX)
                rule = replace(STOP, per=("tool",)) if "tool" in stop.labels else STOP
                return [Clause(rule, limit, stop.labels, 0, math.inf, stop.reason)]
        return []
