"""The caller: where in a run a call is made, and so who pays for it."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar, Token
from typing import Any, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from spendbrake._calls.hold import Hold
from spendbrake._calls.labels import LabelSource, process_thread, remembered
from spendbrake._calls.meter import STAND_IN, Meter, installed
from spendbrake._calls.run import Run, Subrun, random_id
from spendbrake._calls.savings import Savings
from spendbrake._io import IO
from spendbrake._journal import Kind
from spendbrake._pricing import Request, Usage
from spendbrake._rules.coverage import RuleSet

T = TypeVar("T")


class Span:
    """An agent's, a workflow's or a scope's run, which is journalled at its end if anything happened in it."""

    def __init__(self, kind: Kind, name: str, outside: Caller) -> None:
        self.id = random_id()
        self.kind = kind
        self.name = name
        self.parent = outside.span
        self.parent_id = outside.span_id
        self.outer_subrun = outside.subrun
        self.started_ns = time.time_ns()
        self.first_caller: Caller | None = None


class OuterModel(Protocol):
    """A framework's model, from within which calls are made."""

    refusal: Exception | None  # the latest that a call from within it met

    def add_to(self, request: Request) -> None:
        """Fill in what the wire does not show of a request that it sends."""

    async def make_way(self, io: IO, request: Request, on_the_wire: bool, holds: Sequence[Hold]) -> None: ...

    def note_usage(self, usage: Usage) -> None: ...


class Caller(Struct, frozen=True, eq=False):
    run: Run
    subrun: Subrun
    depth: int = 0
    source: LabelSource | None = None
    config: Any = None  # the framework's own context, as it was when this caller was made
    meters: tuple[Meter, ...] = ()  # those that were handed to this part of the run, rather than installed
    scopes: tuple[tuple[Meter, RuleSet, str], ...] = ()  # each with its limits, and the name of its account
    holds: tuple[Hold, ...] = ()  # of the calls that enclose it
    model: OuterModel | None = None
    agent: str = ""
    node: str = ""
    span: Span | None = None
    span_id: str = ""
    savings: tuple[Savings, ...] = ()  # which it may not spend
    saves_for: Savings | None = None  # its model call shows how much that must be
    is_last_call: bool = False  # it spends what was saved, though its run has been halted
    has_cheaper_model: bool = False  # which is tried if its call is refused
    starts_runs: bool = False  # it is a block outside any run, in which each call is a run of its own
    ends_with_run: bool = False  # it was inherited by a thread that may outlive the run

    def child(self, **changes: Any) -> Caller:
        return replace(self, depth=self.depth + 1, ends_with_run=False, **changes)

    def spanning(self, kind: Kind, name: str, **changes: Any) -> Caller:
        span = Span(kind, name, self)
        return self.child(span=span, span_id=span.id, **changes)

    def labels(self, meter: Meter, given: Mapping[str, str] = {}) -> dict[str, str]:
        """Every label that this brake reads. `given` beat the caller's own."""
        found = self.source.labels(meter).found if self.source else {}
        labels = {"agent": self.agent, "node": self.node, **found, **given, "run": self.run.id}
        if not labels.get("thread"):
            labels["thread"] = self.run.thread or process_thread()
        for name in meter.rule_set.config_labels:
            if not labels.setdefault(name, ""):
                labels[name] = remembered.get(self.run, {}).get((meter, labels["thread"]), {}).get(name, "")
        return labels

    def pinned(self) -> Caller:
        """The same, with the brakes that apply now, even if one is closed while its call is in flight."""
        return replace(self, meters=tuple(self.all_meters()))

    def all_meters(self) -> list[Meter]:
        meters = dict.fromkeys([*installed.values(), *self.meters])
        stand_in = installed.get(STAND_IN)
        if stand_in and any(meter is not stand_in and not meter.is_temporary for meter in meters):
            del meters[stand_in]
        return list(meters)


def new_caller() -> Caller:
    """The start of a run."""
    run = Run()
    return Caller(run, Subrun(run.id), span_id=run.parent_span_id)


# Set, and reset, around a scope, a tool, a model's call, and work that was handed to another thread.
current: ContextVar[Caller | None] = ContextVar("spendbrake_caller", default=None)

# A framework's adapter knows of runs that set nothing here. It is given what was set, and finds the innermost.
finders: list[Callable[[Caller | None], Caller | None]] = []


async def step_as(caller: Caller | None, step: Callable[[], Awaitable[T]]) -> T:
    """For a step of a generator, which must keep its own context. Elsewhere `IO.call_with` will do."""
    outside = current.get()
    try:  # With `finally`, an interrupt could come before its first line.
        current.set(caller or outside)
        outcome = await step()
        current.set(outside)
    except BaseException as error:
        if not isinstance(error, GeneratorExit):  # That one may come from the collector, in any context.
            current.set(outside)
        raise
    return outcome


def leave(token: Token[Caller | None]) -> bool:
    """End a block that set the caller. False if it began in another context, so that its body may not have seen it."""
    try:
        current.reset(token)
    except ValueError:  # Servers run each step of a sync generator in a fresh copy of the context.
        return False
    return True


def inherited_caller() -> Caller | None:
    """The caller that was set in this context, unless what it stood for is over."""
    caller = current.get()
    if caller is None or (
        caller.ends_with_run and not (caller.run.is_open or any(hold.taken for hold in caller.holds))
    ):
        return None
    return replace(new_caller(), holds=caller.holds) if caller.starts_runs else caller


def current_caller() -> Caller | None:
    """Who pays for what the running code does, if it is in any run."""
    caller = inherited_caller()
    for find in finders:
        caller = find(caller)
    return caller
