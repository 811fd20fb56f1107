"""`brake.scope()`: a block that names who pays for everything inside it, and may have limits of its own."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping
from contextvars import Token
from functools import cache, wraps
from typing import Any, Self, TypeVar

from spendbrake._calls.caller import Caller, current, current_caller, leave, new_caller
from spendbrake._calls.labels import LabelSource
from spendbrake._calls.meter import Meter
from spendbrake._calls.run import random_id
from spendbrake._calls.spans import end_span
from spendbrake._journal import Unit
from spendbrake._rules.accounts import UNNAMED_PREFIX, lifetime_account
from spendbrake._rules.coverage import RuleSet
from spendbrake._rules.records import Spend
from spendbrake._rules.rules import SCOPE, Rule

log = logging.getLogger("spendbrake")

F = TypeVar("F", bound=Callable[..., Any])


class Scope:
    """Use it with `with` or `async with`, or as a decorator, where each call of the function is a scope."""

    def __init__(self, meter: Meter, labels: Mapping[str, str], limits: dict[Unit, int]) -> None:
        self._meter, self._labels, self._limits = meter, labels, limits
        self._account = f"{UNNAMED_PREFIX}{random_id()}"
        self._entered: tuple[Caller, Token[Caller | None], bool] | None = None

    def spend(self) -> Spend:
        """What has been spent inside the block."""
        recorder = self._meter.recorder
        recorder.flush()
        return Spend.of(recorder.ledger.read([lifetime_account({SCOPE: self._account}, None)])[0].spent)

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("This scope is in use. Call brake.scope() again for each block.")
        meter, outer = self._meter, current_caller() or new_caller()
        if outer.run.has_ended:  # A task that a run left behind, such as a queue's worker, is naming a new payer.
            outer = new_caller().child(config=outer.config, meters=outer.meters)
        is_outermost = outer.span is None
        if is_outermost:
            outer = outer.spanning("workflow", SCOPE)
            outer.run.begin()
            outer.run.thread = f"{UNNAMED_PREFIX}{outer.run.id}"
        rules = RuleSet([Rule(SCOPE, (SCOPE,), self._limits)], thread_idle_seconds=meter.rule_set.thread_idle_seconds)
        caller = outer.child(
            source=LabelSource(outer.source, self._labels),
            meters=(*outer.meters, meter),
            scopes=(*outer.scopes, (meter, rules, self._account)),
        )
        self._entered = caller, current.set(caller), is_outermost
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._entered is not None
        (caller, token, is_outermost), self._entered = self._entered, None
        if not leave(token) and error_type is not GeneratorExit:  # An abandoned generator is closed from elsewhere.
            _warn_of_lost_context()
        if is_outermost and caller.source:
            caller.source.lapse()
            end_span(caller, error_type.__name__ if error_type else "")

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.__exit__(error_type)

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("A scope cannot decorate a generator, which runs later. Use `with` around its reader.")

        def call(*args: Any, **kwargs: Any) -> Any:
            with Scope(self._meter, self._labels, self._limits):
                return function(*args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            with Scope(self._meter, self._labels, self._limits):
                return await function(*args, **kwargs)

        return wraps(function)(acall if inspect.iscoroutinefunction(function) else call)  # type: ignore[return-value]


@cache
def _warn_of_lost_context() -> None:
    log.error(
        "A scope ended in another context than it began in, so the calls in its block were charged as if it were not "
        "there. FastAPI and Starlette do that to sync dependencies and sync generators: make yours `async def`."
    )
