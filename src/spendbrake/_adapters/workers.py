"""Carrying brakes and the caller to worker processes. From Python 3.14, few are forked, and so inherit neither."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable
from functools import lru_cache, partial
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from msgspec import Struct

from spendbrake._adapters import hooks
from spendbrake._adapters.functions import lend_functions
from spendbrake._adapters.recipes import Recipe, pickled_recipe, read_recipe
from spendbrake._adapters.threads import (
    Function,
    calling_back,
    handed_over,
    handing_over,
    run_as,
    serves_a_pool,
    work_in,
)
from spendbrake._calls.caller import Caller, current, current_caller, new_caller
from spendbrake._calls.hold import unentered_here
from spendbrake._calls.labels import LabelSource
from spendbrake._calls.meter import INSTALL, Meter, installed, open_meters
from spendbrake._rules.coverage import RuleSet

Opener = Callable[[Recipe], Meter]

_EXECUTORS = ("concurrent.futures.process", "loky.process_executor", "joblib.externals.loky.process_executor")

_has_sent_a_brake = False
_parents_brake = b""  # in a worker, the id of what its parent had installed when it last heard


def attach(open_meter: Opener) -> None:
    """`open_meter` is called in the workers, and so must be one that they can import."""
    sending_over = partial(_sending_over, open_meter)
    hooks.wrap(BaseProcess, "start", partial(_starting, open_meter))
    for name in _EXECUTORS:
        hooks.when_imported(name, lambda module: hooks.wrap(module.ProcessPoolExecutor, "submit", sending_over))
    hooks.when_imported("multiprocessing.pool", partial(_patch_pools, sending_over))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_parents_brake)


class _SentMeter(Struct, frozen=True):
    id: bytes
    recipe: bytes
    can_halt: bool
    open_meter: Opener

    @classmethod
    def of(cls, meter: Meter, open_meter: Opener) -> _SentMeter:
        return cls(meter.id, pickled_recipe(meter), meter.can_halt, open_meter)

    def arrive(self) -> Meter:
        """A forked worker has the very same meter. Another may have made its like by importing the main module."""
        meters, recipe = list(open_meters), read_recipe(self.recipe)
        same = (meter for meter in meters if meter.id == self.id)
        alike = (meter for meter in meters if read_recipe(pickled_recipe(meter)) == recipe)
        meter = next(same, None) or next(alike, None) or _opened(self.open_meter, self.recipe)
        if self.can_halt:
            meter.can_halt = True
            hooks.insist()
        return meter


@lru_cache(maxsize=32)  # It keeps the meter open from one piece of work to the next.
def _opened(open_meter: Opener, recipe: bytes) -> Meter:
    lend_functions()
    return open_meter(read_recipe(recipe))


class _SentCaller(Struct, frozen=True):
    run: dict[str, Any]
    labels: dict[str, str]
    meters: list[_SentMeter]
    scopes: list[tuple[int, RuleSet, str]]  # each with its meter's place in `meters`
    agent: str
    node: str
    span_id: str

    @classmethod
    def of(cls, caller: Caller, open_meter: Opener) -> _SentCaller:
        labels: dict[str, str] = {}
        for meter in reversed(caller.all_meters()):
            labels |= caller.source.labels(meter).found if caller.source else {}
        handed = [meter for meter in caller.meters if meter not in installed.values()]
        meters = list(dict.fromkeys([*handed, *(meter for meter, _, _ in caller.scopes)]))
        run = {name: getattr(caller.run, name) for name in ("id", "trace_id", "thread", "is_one_call", "is_open")}
        holds = (*caller.holds, *unentered_here())
        return cls(
            run=run | {"is_in_a_block": caller.run.is_in_a_block or any(hold.taken for hold in holds)},
            labels=labels,
            meters=[_SentMeter.of(meter, open_meter) for meter in meters],
            scopes=[(meters.index(meter), rules, account) for meter, rules, account in caller.scopes],
            agent=caller.agent,
            node=caller.node,
            span_id=caller.span_id,
        )

    def arrive(self) -> Caller:
        caller, meters = new_caller(), tuple(meter.arrive() for meter in self.meters)
        vars(caller.run).update(self.run)
        return caller.child(
            source=LabelSource(None, self.labels),
            meters=meters,
            scopes=tuple((meters[place], rules, account) for place, rules, account in self.scopes),
            agent=self.agent,
            node=self.node,
            span_id=self.span_id,
        )


class _Handover(Struct, frozen=True):
    """What goes with each piece of work, and with each process that is not forked."""

    installed: _SentMeter | None
    caller: _SentCaller | None

    @classmethod
    def of(cls, caller: Caller | None, open_meter: Opener) -> _Handover | None:
        """None where the worker need not even import spendbrake."""
        global _has_sent_a_brake
        meter = installed.get(INSTALL)
        _has_sent_a_brake |= meter is not None
        if not (_has_sent_a_brake or caller):
            return None
        return cls(
            _SentMeter.of(meter, open_meter) if meter else None, _SentCaller.of(caller, open_meter) if caller else None
        )

    def arrive(self) -> Caller | None:
        """A pool may be older than the brake, or outlive it. A worker's own stays until its parent's changes."""
        global _parents_brake
        if (brake := self.installed.id if self.installed else b"") != _parents_brake:
            if self.installed:
                installed[INSTALL] = self.installed.arrive()
            else:
                installed.pop(INSTALL, None)
            _parents_brake = brake
        return self.caller.arrive() if self.caller else None


def _note_parents_brake() -> None:
    global _parents_brake
    _parents_brake = installed[INSTALL].id if INSTALL in installed else b""


class _Inheritance:
    """Goes with a process by pickle, and gives it what a fork would have."""

    def __init__(self, handover: _Handover) -> None:
        self._handover = handover

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self._handover,)


def _inherit(handover: _Handover) -> None:
    current.set(handover.arrive())


def _starting(open_meter: Opener, start: Function) -> Function:
    def start_with_brakes(process: Any) -> Any:
        if handover := _Handover.of(None if serves_a_pool(process) else current_caller(), open_meter):
            process._spendbrake_inheritance = _Inheritance(handover)
        return start(process)

    return start_with_brakes


def _sending_over(open_meter: Opener, submit: Function) -> Function:
    def submit_for_caller(pool: Any, *args: Any, **kwargs: Any) -> Any:
        args = args or work_in(kwargs)
        if args and (handover := _Handover.of(current_caller(), open_meter)):
            args = (partial(_work_for, handover, args[0]), *args[1:])
        return handed_over(_with_no_caller(submit)(pool, *args, **kwargs))

    return submit_for_caller


def _work_for(handover: _Handover, work: Function, /, *args: Any, **kwargs: Any) -> Any:
    return run_as(handover.arrive() or current.get(), work, *args, **kwargs)


def _with_no_caller(start_workers: Function) -> Function:
    """A worker that is forked would keep its starter's context for good."""
    return lambda *args, **kwargs: contextvars.Context().run(start_workers, *args, **kwargs)


def _patch_pools(sending_over: Function, module: ModuleType) -> None:
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        hooks.wrap(module.ThreadPool, name, handing_over)  # First, because it inherits these.
        hooks.wrap(module.Pool, name, sending_over)
    for name in ("apply_async", "map_async", "starmap_async"):
        hooks.wrap(module.ThreadPool, name, calling_back)
        hooks.wrap(module.Pool, name, calling_back)
    hooks.wrap(module.Pool, "_repopulate_pool_static", _with_no_caller)
