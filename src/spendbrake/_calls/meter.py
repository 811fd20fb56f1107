"""What one brake brings to a call: its rules, its prices, its side of the ledger, and what it has learned."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from decimal import Decimal
from typing import Any
from weakref import WeakSet

from spendbrake._calls.history import Histories
from spendbrake._calls.recorder import Recorder
from spendbrake._calls.unpriced import UnpricedModels
from spendbrake._estimate import PromptEstimator
from spendbrake._event import Event
from spendbrake._ledger import Ledger
from spendbrake._ledger.spool import Spool
from spendbrake._money import checked_amount
from spendbrake._pricing import PriceBook, checked_prices
from spendbrake._rules.coverage import Coverage, RuleSet
from spendbrake._rules.labels import BUILT_IN_LABELS
from spendbrake._rules.records import Action
from spendbrake._settings import Settings

Policy = Callable[[Action], Any]
Listener = Callable[[Event], Any]
Labeller = Callable[[Any], Mapping[str, Any] | None]
ToolPrice = Decimal | Callable[[Any], Any]


class Prices:
    def __init__(self, *settings: Settings) -> None:
        """Where several name the same thing, the first one's price stands."""

        def merged(name: str, read: Callable[[Any], Mapping[str, Any]] = dict) -> dict[str, Any]:
            return {key: price for each in reversed(settings) for key, price in read(getattr(each, name)).items()}

        self.book = PriceBook(merged("prices", checked_prices), merged("request_prices"))
        self.tools: dict[str, ToolPrice] = {
            name: price if callable(price) else checked_amount(f"tool_prices[{name!r}]", price)
            for name, price in merged("tool_prices").items()
        }


class Meter:
    def __init__(
        self,
        settings: Settings,
        rule_set: RuleSet,
        ledger: Ledger,
        destination: str = "",
        *,
        labeller: Labeller | None = None,
        policy: Policy | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.id = os.urandom(8)  # A forked worker knows it by this.
        self.settings = settings
        self._follow(rule_set)
        self.labeller = labeller
        self.policy = policy
        self.can_halt |= policy is not None
        self.listener = listener
        self.listeners = [listener] if listener else []  # `spendbrake run` adds its own.
        self.is_inherited = False  # It was opened in a worker, for the parent process.
        self.is_temporary = False  # Its ledger ends with the command, so the other ledgers record its halts.
        self.start: Callable[[], None] = lambda: None  # makes sure that this process has its background threads
        self.recorder = Recorder(ledger, Spool(settings.spool_dir, ledger), destination)
        self.prices = Prices(settings)
        self.estimator = PromptEstimator()
        self.histories = Histories()
        self.unpriced = UnpricedModels(ledger, self.prices.book)
        self.told_halts: dict[object, Event] = {}  # of calls outside any run, so that a retry loop is one halt
        # The same for all brakes whose charges land in the same accounts, by whatever path they name the ledger.
        self.store = ledger.url, ledger.service  # The keeper puts the ledger's identity in place of its URL.
        self._joint_prices: tuple[Sequence[Meter], Prices] = (), self.prices
        open_meters.add(self)
        if settings.request_prices:
            with_request_prices.add(self)

    def with_rules(self, rule_set: RuleSet) -> Meter:
        """For asking about other processes' budgets."""
        other = copy(self)
        other._follow(rule_set)
        return other

    def _follow(self, rule_set: RuleSet) -> None:
        self.rule_set = rule_set
        self.enforces = any(rule.enforce for rule in rule_set.rules)
        self.limits_threads = any(rule.enforce and rule.limits and "thread" in rule.per for rule in rule_set.rules)
        self.can_halt = self.enforces  # A policy, or a scope with limits, can too.
        self.coverages: dict[object, Coverage] = {}
        # A stop may name any built-in label, though no budget does.
        self.deciding_labels = (
            "thread",
            *rule_set.config_labels,
            *BUILT_IN_LABELS,
            *["run"] * rule_set.has_run_accounts,
        )

    def prices_with(self, others: Sequence[Meter]) -> Prices:
        """Brakes on one store record a call once, so they must agree on its price."""
        known, prices = self._joint_prices
        if known != others:
            prices = Prices(self.settings, *(other.settings for other in others))
            self._joint_prices = others, prices
        return prices


# The meters that apply to every call in the process, each under the name of what put it there.
installed: dict[str, Meter] = {}
INSTALL = "install"
STAND_IN = "stand-in"  # the name of one that applies only where none of the program's own does
open_meters: WeakSet[Meter] = WeakSet()
with_request_prices: WeakSet[Meter] = WeakSet()
