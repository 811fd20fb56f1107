"""Carrying the caller, and nothing else, to the threads and processes that do its work."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import starmap
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from spendbrake._adapters.hooks import when_imported, wrap
from spendbrake._calls.caller import Caller, current, current_caller, new_caller
from spendbrake._calls.labels import LabelSource
from spendbrake._calls.meter import Meter, installed, open_meters

Function = Callable[..., Any]

# Whoever happens to start one of these is not the payer of what it does later.
_WORKERS = ("concurrent.futures.", "multiprocessing.", "anyio.", "trio.", "spendbrake.")
_THREADS_INHERIT = getattr(sys.flags, "thread_inherit_context", False)  # their starter's context, from Python 3.14
_CALLBACKS = ("callback", "error_callback")


def attach() -> None:
    wrap(threading.Thread, "start", _starting)
    when_imported("concurrent.futures.thread", lambda module: wrap(module.ThreadPoolExecutor, "submit", _handing_over))
    when_imported(
        "concurrent.futures.process", lambda module: wrap(module.ProcessPoolExecutor, "submit", _sending_over)
    )
    wrap(Future, "add_done_callback", _following_up)
    when_imported("multiprocessing.pool", _patch_pools)
    when_imported("gevent.greenlet", lambda module: module.Greenlet.add_spawn_callback(_spawning))


def _as(caller: Caller | None, work: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = current.set(caller)
    try:
        return work(*args, **kwargs)
    finally:
        current.reset(token)


def _starting(start: Function) -> Function:
    def start_for_caller(thread: Any) -> Any:
        does = getattr(thread, "_target", None) or thread
        if str(getattr(does, "__module__", "")).startswith(_WORKERS):
            if _THREADS_INHERIT and open_meters and current_caller():
                return contextvars.Context().run(start, thread)
        elif open_meters and (caller := current_caller()):
            # A timer does one piece of work. Any other thread may be a worker that outlives the run.
            heir = replace(caller, ends_with_run=not isinstance(thread, threading.Timer))
            thread.run = partial(_run_once, thread, heir, thread.run)
        return start(thread)

    return start_for_caller


def _run_once(thread: Any, caller: Caller, run: Function, *_: object) -> None:
    """Sentry takes this for a method, and passes the thread again."""
    del thread.run  # It refers to the thread, which would otherwise wait for the garbage collector.
    _as(caller, run)


def _spawning(greenlet: Any) -> None:
    """A greenlet starts with an empty context. One that stands in for a thread has been seen to as a thread."""
    is_thread = isinstance(getattr(greenlet._run, "__self__", None), threading.Thread)
    if open_meters and not is_thread and greenlet.gr_context is None and (caller := current_caller()):
        greenlet.gr_context = contextvars.Context()
        greenlet.gr_context.run(current.set, replace(caller, ends_with_run=True))


def _handing_over(submit: Function) -> Function:
    def submit_for_caller(pool: Any, *args: Any, **kwargs: Any) -> Any:
        args = args or _work_in(kwargs)
        # Work that runs in a context of its own, as LangGraph's and `asyncio.to_thread`'s does, has the caller in it.
        work = args and (args[0].func if type(args[0]) is partial else args[0])
        brings_context = type(getattr(work, "__self__", None)) is contextvars.Context
        # Another interpreter can load neither a caller nor a brake.
        can_carry = args and not brings_context and not _is_of_interpreters(pool)
        if can_carry and open_meters and (caller := current_caller()):
            outcome = submit(pool, partial(_as, caller, args[0]), *args[1:], **kwargs)
            if isinstance(outcome, Future):
                outcome._spendbrake_has_payer = True  # type: ignore[attr-defined]
            return outcome
        return submit(pool, *args, **kwargs)

    return submit_for_caller


def _is_of_interpreters(pool: object) -> bool:
    module = sys.modules.get("concurrent.futures.interpreter")  # from Python 3.14
    return module is not None and isinstance(pool, module.InterpreterPoolExecutor)


def _following_up(add_callback: Function) -> Function:
    """Only for work that we handed over, since LangGraph and asyncio add callbacks at every step."""

    def add_for_caller(future: Any, fn: Function) -> Any:
        caller = current_caller() if hasattr(future, "_spendbrake_has_payer") else None
        return add_callback(future, partial(_as, caller, fn) if caller else fn)

    return add_for_caller


def _calling_back(submit: Function) -> Function:
    """A callback may hand over the next piece of work, as joblib's does."""

    def submit_for_caller(*args: Any, **kwargs: Any) -> Any:
        if open_meters and (caller := current_caller()):
            kwargs |= {name: partial(_as, caller, kwargs[name]) for name in _CALLBACKS if kwargs.get(name)}
        return submit(*args, **kwargs)

    return submit_for_caller


def _sending_over(submit: Function) -> Function:
    def submit_for_caller(pool: Any, *args: Any, **kwargs: Any) -> Any:
        args = args or _work_in(kwargs)
        if args and open_meters and (caller := current_caller()):
            args = (partial(_in_other_process, _portable(caller), args[0]), *args[1:])
        return _with_no_caller(submit)(pool, *args, **kwargs)

    return submit_for_caller


def _work_in(kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The pools of `multiprocessing` also take their work by name."""
    return (kwargs.pop("func"),) if "func" in kwargs else ()


def _with_no_caller(start_workers: Function) -> Function:
    """A worker that is forked would keep its starter's context for good."""
    return lambda *args, **kwargs: contextvars.Context().run(start_workers, *args, **kwargs)


def _patch_pools(module: ModuleType) -> None:
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        wrap(module.ThreadPool, name, _handing_over)  # First, because it inherits these.
        wrap(module.Pool, name, _sending_over)
    for name in ("apply_async", "map_async", "starmap_async"):
        wrap(module.ThreadPool, name, _calling_back)
        wrap(module.Pool, name, _calling_back)
    wrap(module.Pool, "_repopulate_pool_static", _with_no_caller)


def _portable(caller: Caller) -> dict[str, Any]:
    """What can be pickled of a caller."""
    labels: dict[str, str] = {}
    for meter in reversed(caller.all_meters()):
        labels |= caller.source.labels(meter).found if caller.source else {}
    run = {name: getattr(caller.run, name) for name in ("id", "trace_id", "thread", "is_one_call", "is_open")}
    scopes = [(meter.store, rules, account) for meter, rules, account in caller.scopes]
    return {
        "labels": labels,
        "run": run,
        "meters": [(id(meter), meter.store) for meter in caller.meters if meter not in installed.values()],
        "scopes": scopes,
        "agent": caller.agent,
        "node": caller.node,
        "span_id": caller.span_id,
    }


def _counterpart(meter_id: int, store: object) -> Meter | None:
    """A forked worker has the very same meter. A spawned one may have made its own on that store."""
    on_store = [meter for meter in list(open_meters) if meter.store == store]
    return max(on_store, key=lambda meter: id(meter) == meter_id, default=None)


def _in_other_process(portable: dict[str, Any], work: Function, /, *args: Any, **kwargs: Any) -> Any:
    caller, facts = new_caller(), dict(portable)
    vars(caller.run).update(facts.pop("run"))
    caller = caller.child(meters=tuple(filter(None, starmap(_counterpart, facts.pop("meters")))))
    scopes = tuple(
        (meter, rules, account)
        for store, rules, account in facts.pop("scopes")
        for meter in caller.all_meters()
        if meter.store == store
    )
    return _as(
        caller.child(source=LabelSource(None, facts.pop("labels")), scopes=scopes, **facts), work, *args, **kwargs
    )
