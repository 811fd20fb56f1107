"""The brake: the one object that users hold."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, get_args

from spendbrake._adapters import hooks, http, langchain, threads, workers
from spendbrake._adapters.functions import note_functions
from spendbrake._adapters.http import unseen
from spendbrake._adapters.recipes import Recipe
from spendbrake._calls import room
from spendbrake._calls.caller import Caller, current_caller, new_caller
from spendbrake._calls.keeper import Keeper
from spendbrake._calls.meter import INSTALL, Labeller, Listener, Meter, Policy, installed
from spendbrake._calls.reservation import ManualCall, Reservation
from spendbrake._calls.run import Run
from spendbrake._calls.scope import Scope
from spendbrake._controls import Controls, as_labels
from spendbrake._errors import nearest
from spendbrake._io import ASYNC, BLOCKING, IO, complete
from spendbrake._journal import UNITS
from spendbrake._ledger import Ledger, open_ledger
from spendbrake._money import Number, checked_amount
from spendbrake._pricing import Price
from spendbrake._rules.accounts import DAY_SECONDS, UNNAMED_PREFIX
from spendbrake._rules.budget import Budget, to_count
from spendbrake._rules.coverage import RuleSet
from spendbrake._rules.labels import BUILT_IN_LABELS, label_value
from spendbrake._rules.queries import with_tiers
from spendbrake._rules.records import Decision
from spendbrake._rules.rules import METER, OPERATOR, Rule, rules_for
from spendbrake._rules.windows import Window
from spendbrake._settings import Settings, load_settings
from spendbrake._telemetry import open_destination

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.embeddings import Embeddings
    from langchain_core.language_models import BaseChatModel
    from langchain_core.runnables import RunnableConfig
    from opentelemetry.sdk.trace.export import SpanExporter

    from spendbrake._event import Event

log = logging.getLogger("spendbrake")

# Told of each brake that is about to apply to calls. `spendbrake run` makes way for the program's own.
use_watchers: list[Callable[[Brake], None]] = []

_NAMES_A_LIMIT = re.compile(r"(^|_)(max|usd|cost|budget|limit|tokens|calls)($|_(?!center|centre))")

_attaching = threading.RLock()

P = ParamSpec("P")


class Brake(Controls):
    """Meters and limits the calls that it is attached to, by `install`, a `scope` or its `handler`.

    With no budget given or configured, it only meters, and warns once at $50 a thread.

    Args:
        budgets: Limits that must all agree.
        ledger: `sqlite:///<path>`, `postgresql://...`, `redis://...` or `memory://`.
        service: Keeps applications on one ledger apart. Processes that share budgets share it.
        prices: By model name. They beat a provider's reported cost, and the catalogue.
        tool_prices: By tool name: dollars for a call, or a function from the tool's result to dollars.
        request_prices: Dollars for each successful request to a host, with an optional port and path prefix.
        labels: A function of the run's config whose answer overrides the labels in it.
        policy: Asked before each action, sync or async. One that raises denies.
        on_event: Told of each warning and halt.
        exporter: Where spans go, in place of the OTLP endpoint in the environment.
        on_unknown_price: Whether a dollar budget refuses a model that has shown that it has no price.
        on_ledger_error: Whether an enforced budget refuses calls while the ledger is unreachable.
        on_settlement_error: Whether the caller hears that a known cost had to wait on local disk.
    """

    def __init__(
        self,
        *budgets: Budget,
        ledger: str | None = None,
        service: str | None = None,
        prices: Mapping[str, Price] | None = None,
        tool_prices: Mapping[str, Number | Callable[[Any], Number]] | None = None,
        request_prices: Mapping[str, Number] | None = None,
        labels: Callable[[RunnableConfig], Mapping[str, Any] | None] | None = None,
        policy: Policy | None = None,
        on_event: Listener | None = None,
        exporter: SpanExporter | None = None,
        on_unknown_price: Literal["refuse", "allow"] | None = None,
        on_ledger_error: Literal["refuse", "allow"] | None = None,
        on_settlement_error: Literal["log", "raise"] | None = None,
    ) -> None:
        for budget in budgets:
            if not isinstance(budget, Budget):
                raise TypeError(f"{budget!r} is not a Budget. Pass one such as Budget(usd=5).")
        for name, function in (("labels", labels), ("policy", policy), ("on_event", on_event)):
            if function is not None and not callable(function):
                raise TypeError(f"{name}={function!r} is not a function. Pass one, or leave it out.")
        settings = load_settings(
            budgets=budgets,
            ledger=ledger,
            service=service,
            prices=prices,
            tool_prices=tool_prices,
            request_prices=request_prices,
            on_unknown_price=on_unknown_price,
            on_ledger_error=on_ledger_error,
            on_settlement_error=on_settlement_error,
        )
        self._open(settings, labels, policy, on_event, exporter)

    @classmethod
    def _from_settings(
        cls,
        settings: Settings,
        on_event: Listener | None = None,
        labels: Labeller | None = None,
        policy: Policy | None = None,
    ) -> Self:
        """For the commands and for workers, whose brakes must not read the settings afresh."""
        brake = cls.__new__(cls)
        brake._open(settings, labels, policy, on_event)
        return brake

    def _open(
        self,
        settings: Settings,
        labels: Labeller | None,
        policy: Policy | None,
        on_event: Listener | None,
        exporter: SpanExporter | None = None,
    ) -> None:
        self.settings = settings
        self._rules = _checked_rules(settings)
        destination = open_destination(exporter, settings.otlp_endpoint, settings.otlp_headers)
        self.ledger: Ledger = open_ledger(settings.ledger, settings.service, retention=settings.retention)
        self._meter = Meter(
            settings,
            self._rule_set(self._rules or (METER,)),
            self.ledger,
            destination.name if destination else "",
            labeller=labels,
            policy=policy,
            listener=on_event,
        )
        with _attaching:
            note_functions(self._meter)
            _attach_adapters()
        if self._meter.can_halt:
            hooks.insist()
        unseen.ledgers.add(self.ledger)
        self._keeper = Keeper(self._meter, destination)

    @cached_property
    def handler(self) -> BaseCallbackHandler:
        """The callback handler, for `callbacks=[...]`. Passed on top of `install`, it counts nothing twice."""
        from spendbrake._adapters.langchain.runs import Handler

        return Handler(self._meter_in_use)

    def middleware(
        self,
        *,
        exit_behavior: Literal["end", "wrap_up", "error", "interrupt"] = "end",
        halt_message: str | Callable[[Event], str] | None = None,
        cheaper_model: BaseChatModel | str | None = None,
    ) -> AgentMiddleware[Any, Any]:
        """For `create_agent`: keeps the thread's totals in `state["spend"]`, and turns a halt into an outcome.

        Args:
            exit_behavior: End with a notice, have the model answer with what it has, raise `BudgetExceeded`, or
                pause with an interrupt.
            halt_message: The notice's text.
            cheaper_model: The model to use once one of the run's accounts has passed a warning threshold.
        """
        from spendbrake._adapters.langchain.middleware import SpendMiddleware

        return SpendMiddleware(self._meter_in_use, exit_behavior, halt_message, cheaper_model)

    def embeddings(self, inner: Embeddings) -> Embeddings:
        """The same embeddings, gated and charged even if they send no request that spendbrake knows."""
        from spendbrake._adapters.langchain.embeddings import MeteredEmbeddings

        return MeteredEmbeddings(self._meter_in_use, inner)

    def scope(
        self,
        thread: object = None,
        *,
        usd: Number | None = None,
        tokens: int | None = None,
        model_calls: int | None = None,
        tool_calls: int | None = None,
        **labels: object,
    ) -> Scope:
        """Name who pays for everything in a block. Limits give the block a budget of its own, under all the others."""
        given = zip(UNITS, (usd, tokens, model_calls, tool_calls), strict=False)
        limits = {unit: to_count(unit, value) for unit, value in given if value is not None}
        _check_scope(thread, labels, self._meter.rule_set)
        if limits:
            self._meter.can_halt = True
            hooks.insist()
        named = as_labels({name: value for name, value in {"thread": thread, **labels}.items() if value is not None})
        return Scope(self._meter_in_use, named, limits)

    def remaining(self) -> Decimal | None:
        """The dollars that the calling code may still spend under its tightest enforced limit, if it has one."""
        caller = current_caller() or new_caller()
        return room.remaining(caller.child(meters=(*caller.meters, self._meter)))

    def check(self, *, usd: Number = 0, **labels: object) -> Decision:
        """Whether this much could be reserved now. It holds nothing and tells of no halt."""
        return complete(self._check(BLOCKING, usd, labels))

    async def acheck(self, *, usd: Number = 0, **labels: object) -> Decision:
        return await self._check(ASYNC, usd, labels)

    def reserve(self, *, usd: Number, key: str | None = None, name: str = "reserve", **labels: object) -> Reservation:
        """Hold dollars for spend that no hook sees, in a `with` or `async with` block. A `key` is charged once."""
        given = as_labels(labels)
        self._meter.rule_set.check_spelling(given)
        return Reservation(current_caller() or new_caller(), self._meter, label_value(name), usd, key, given)

    def flush(self) -> bool:
        """Ship the waiting spans. Returns whether they all arrived; those that did not stay in the journal."""
        return self._keeper.flush()

    def close(self) -> None:
        """Detach from the process, ship what can be shipped within two seconds, and stop the background threads."""
        for slot, meter in list(installed.items()):
            if meter is self._meter:
                del installed[slot]
        unseen.ledgers.discard(self.ledger)
        self._keeper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _meter_in_use(self) -> Meter:
        for watcher in use_watchers:
            watcher(self)
        return self._meter

    def _install(self, slot: str = INSTALL) -> None:
        """Apply this brake to the whole process, in place of the one that had this slot."""
        meter, earlier = self._meter_in_use, installed.get(slot)
        if earlier and not earlier.is_inherited and earlier.settings.budgets not in ((), self.settings.budgets):
            log.warning("install() was called again with other budgets. The earlier ones no longer apply.")
        installed[slot] = meter

    async def _check(self, io: IO, usd: Number, labels: Mapping[str, object]) -> Decision:
        amount, given, meter = checked_amount("usd", usd), as_labels(labels), self._meter
        if not self._rules:
            meter = meter.with_rules(await io.run(self._known_rule_set))
        meter.rule_set.check_spelling(given)
        caller: Caller = current_caller() or new_caller()
        if labels and caller.run.is_one_call:
            # Asked about a tenant, say, before a run that will have a thread of its own.
            caller = caller.child(run=Run())
            caller.run.thread = f"{UNNAMED_PREFIX}{caller.run.id}"
            given = await io.run(with_tiers, self.ledger, meter.rule_set.rules, given)
        return await ManualCall(caller, meter, "check", amount, given).preview(io)

    def _catch_up(self) -> None:
        self._meter.recorder.catch_up()

    def _rule_set(self, rules: tuple[Rule, ...]) -> RuleSet:
        idle_days = self.settings.thread_idle_days
        return RuleSet(
            (*rules, OPERATOR) if any(rule.enforce for rule in rules) else rules,
            self.settings.record_labels,
            thread_idle_seconds=None if idle_days is None else max(1, round(idle_days * DAY_SECONDS)),
        )


@cache
def _attach_adapters() -> None:
    """They do nothing for a call to which no brake applies."""
    http.attach()
    threads.attach()
    workers.attach(_open_in_worker)
    langchain.attach()


def _with_arguments_of(_: Callable[P, Brake]) -> Callable[[Callable[..., Brake]], Callable[P, Brake]]:
    return lambda function: function


@_with_arguments_of(Brake)
def install(*budgets: Budget, **options: Any) -> Brake:
    """Build a `Brake` and attach it to every paid call in this process, in place of any installed before."""
    brake = Brake(*budgets, **options)
    brake._install()
    return brake


def _open_in_worker(recipe: Recipe) -> Meter:
    meter = Brake._from_settings(recipe.settings, recipe.listener, recipe.labeller, recipe.policy)._meter_in_use
    meter.recorder.destination, meter.is_inherited = recipe.destination, True
    return meter


def _check_scope(thread: object, labels: Mapping[str, object], rule_set: RuleSet) -> None:
    """Any keyword may be a label, so a misspelt one would leave a block with no limit or no payer."""
    if callable(thread) or isinstance(thread, float | Decimal):
        raise TypeError(f"thread={thread!r} is not a thread's id. Write @brake.scope() or brake.scope(usd=...).")
    for name in labels.keys() - {"thread_id", *BUILT_IN_LABELS, *rule_set.config_labels}:
        if name in Budget.__dataclass_fields__.keys() - {"name", "tier"} or _NAMES_A_LIMIT.search(name):
            raise TypeError(f"A scope takes no {name}=. Its limits are usd, tokens, model_calls and tool_calls.")
        if meant := nearest(name, ("thread", *rule_set.config_labels), likeness=0.85):
            raise TypeError(f"No budget reads the label {name!r}. Did you mean {meant!r}?")


def _check_per(per: tuple[str, ...]) -> None:
    for label in per:
        if label in get_args(Window):
            raise ValueError(f"per={label!r} names a label. For a budget that resets, pass window={label!r}.")
        if nearest(label, ["thread"], likeness=0.8):
            raise ValueError(f"per={label!r} names a label. Did you mean 'thread'?")


def _checked_rules(settings: Settings) -> tuple[Rule, ...]:
    rules = rules_for(settings.budgets)
    for rule in rules:
        if rule.enforce and not settings.ledger_named and not {"thread", "run"} & set(rule.per):
            _check_per(rule.per)
            raise ValueError(
                f"Budget {rule.name!r} is wider than a thread, and the default ledger counts this host only. "
                'Name one: ledger="postgresql://..." for a fleet, or ledger="sqlite:///ledger.db" if there is one host.'
            )
    return rules
