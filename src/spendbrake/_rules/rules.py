"""Budgets as the brake applies them, and the notes in which processes share lists through the ledger."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count
from typing import TypeVar

import msgspec
from msgspec import Struct, field

from spendbrake._errors import LedgerError
from spendbrake._journal import UNITS, Unit
from spendbrake._ledger import Change, Ledger
from spendbrake._money import NANO_PER_USD
from spendbrake._rules.budget import Budget
from spendbrake._rules.windows import Window

T = TypeVar("T")

_NOTE_VERSION = 1


class Pin(Struct):
    """What keeps a named budget on the accounts that it had before it was edited. The ledger gives it."""

    filter_key: str | None = None  # the filter's part of an account's key; None until the ledger has been asked
    window_key: str = ""  # the window's part, for the one window that ends at `window_end`
    window_end: int = 0
    ask_again_at: float | None = None  # set where a process that never saw this pin would use other accounts

    @property
    def sure_until(self) -> float:
        return 0 if self.filter_key is None else self.ask_again_at or math.inf


class Rule(Struct, frozen=True, eq=False):
    name: str
    per: tuple[str, ...]
    limits: dict[Unit, int]
    enforce: bool = True
    window: Window | None = None
    timezone: str = "UTC"
    where: dict[str, tuple[str, ...]] = {}
    warn_at: tuple[float, ...] = ()
    repeats: int | None = None
    tier: str | None = None
    tiers: dict[Unit, dict[str, int]] = {}  # for these units, `limits` has the lowest
    named: bool = False
    pin: Pin = field(default_factory=Pin)

    @property
    def singles_out_tools(self) -> bool:
        """Such a rule denies a tool and lets the run go on."""
        return "tool" in self.per or "tool" in self.where


# A brake with no budget only meters, and says so once when a thread gets dear.
METER = Rule("default", ("thread",), {"usd": 50 * NANO_PER_USD}, enforce=False, warn_at=(1.0,))

# Every enforcing brake has this rule, so that `set_limit` can stop a thread which no budget limits.
OPERATOR = Rule("operator", ("thread",), {}, warn_at=(0.8,))

# What halts an action that `stop` covers.
STOP = Rule("stop", (), {})

# The budget of `spendbrake run`, whose ledger ends with the command.
COMMAND_BUDGET = "spendbrake run"
COMMAND_FLAGS = {unit: "--max-cost" if unit == "usd" else f"--max-{unit.replace('_', '-')}" for unit in UNITS}

# The budget of a `brake.scope()` block, and the label that names its account.
SCOPE = "scope"


def rules_for(budgets: Iterable[Budget]) -> tuple[Rule, ...]:
    rules: dict[str, Rule] = {}
    budgets = tuple(budgets)
    given = [budget.name for budget in budgets if budget.name]
    for budget in budgets:
        if given.count(budget.name or "") > 1:
            raise ValueError(f"Two budgets are named {budget.name!r}. Give each a name of its own.")
        name = budget.name or _default_name(budget, taken={*rules, *given})
        rules[name] = Rule(
            name,
            budget.labels,
            budget.limits,
            budget.enforce,
            budget.window,
            budget.timezone,
            budget.filters,
            budget.thresholds,
            budget.repeats and int(budget.repeats),
            budget.tier,
            budget.tiers,
            named=budget.name is not None,
        )
    return tuple(rules.values())


def _default_name(budget: Budget, taken: set[str]) -> str:
    # No amount is in the name, so that a changed limit keeps its overrides and its place on dashboards.
    parts = [*(budget.labels or ["service"]), budget.window, *chain(*budget.filters.values())]
    scope = "-".join(filter(None, [*parts, None if budget.enforce else "shadow"]))
    candidates = chain([scope, "-".join([scope, *(budget.limits or ["repeats"])])], (f"{scope}-{n}" for n in count(2)))
    return next(name for name in candidates if name not in taken)


def read_note(note: str, item_type: type[T]) -> list[T]:
    if not note:
        return []
    try:
        version, items = msgspec.json.decode(note, type=tuple[int, msgspec.Raw])
        if version == _NOTE_VERSION:
            return msgspec.json.decode(items, type=list[item_type])  # type: ignore[valid-type]
    except msgspec.DecodeError as error:
        raise LedgerError(f"The ledger's limits are damaged ({error}). Restore it from a backup.") from None
    raise LedgerError(f"The ledger's limits have format {version}, which is newer than this. Upgrade spendbrake.")


def edit_note(
    ledger: Ledger,
    key: str,
    item_type: type[T],
    edit: Callable[[list[T]], list[T]],
    describe: Callable[[list[T]], Sequence[Change]] = lambda _: (),
) -> None:
    """`describe` gives the changes to record, from the items as they were."""
    while True:
        old = ledger.note(key)
        items = edit(read_note(old, item_type))
        new = msgspec.json.encode((_NOTE_VERSION, items)).decode() if items else ""
        if new == old or ledger.swap_note(key, old, new, describe(read_note(old, item_type))):
            return
