"""Carrying the caller, and nothing else, to the threads and greenlets that do its work."""

from __future__ import annotations

import contextvars
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec.structs import replace

from spendbrake._adapters.hooks import when_imported, wrap
from spendbrake._calls.caller import Caller, current, current_caller
from spendbrake._calls.meter import open_meters

Function = Callable[..., Any]

_POOLS = ("concurrent.futures.", "multiprocessing.", "anyio.", "trio.", "joblib.", "loky.", "spendbrake.")
_THREADS_INHERIT = getattr(sys.flags, "thread_inherit_context", False)  # their starter's context, from Python 3.14
_CALLBACKS = ("callback", "error_callback")


def attach() -> None:
    wrap(threading.Thread, "start", _starting)
    when_imported("concurrent.futures.thread", lambda module: wrap(module.ThreadPoolExecutor, "submit", handing_over))
    wrap(Future, "add_done_callback", _following_up)
    when_imported("gevent.greenlet", lambda module: module.Greenlet.add_spawn_callback(_spawning))


def run_as(caller: Caller | None, work: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = current.set(caller)
    try:
        return work(*args, **kwargs)
    finally:
        current.reset(token)


def serves_a_pool(worker: object) -> bool:
    """Whoever happens to start such a thread or process is not the payer of what it does later."""
    does = getattr(worker, "_target", None) or worker
    return str(getattr(does, "__module__", "")).startswith(_POOLS)


def handed_over(outcome: Any) -> Any:
    """Mark a future, so that each of its callbacks runs for whoever adds it."""
    if isinstance(outcome, Future):
        outcome._spendbrake_has_payer = True  # type: ignore[attr-defined]
    return outcome


def _starting(start: Function) -> Function:
    def start_for_caller(thread: Any) -> Any:
        if serves_a_pool(thread):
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
    run_as(caller, run)


def _spawning(greenlet: Any) -> None:
    """A greenlet starts with an empty context. One that stands in for a thread has been seen to as a thread."""
    is_thread = isinstance(getattr(greenlet._run, "__self__", None), threading.Thread)
    if open_meters and not is_thread and greenlet.gr_context is None and (caller := current_caller()):
        greenlet.gr_context = contextvars.Context()
        greenlet.gr_context.run(current.set, replace(caller, ends_with_run=True))


def handing_over(submit: Function) -> Function:
    def submit_for_caller(pool: Any, *args: Any, **kwargs: Any) -> Any:
        args = args or work_in(kwargs)
        # Work that runs in a context of its own, as LangGraph's and `asyncio.to_thread`'s does, has the caller in it.
        work = args and (args[0].func if type(args[0]) is partial else args[0])
        brings_context = type(getattr(work, "__self__", None)) is contextvars.Context
        if args and not brings_context and open_meters and (caller := current_caller()) and _runs_threads(pool):
            return handed_over(submit(pool, partial(run_as, caller, args[0]), *args[1:], **kwargs))
        return submit(pool, *args, **kwargs)

    return submit_for_caller


def _runs_threads(pool: object) -> bool:
    """Another interpreter can load neither a caller nor a brake."""
    module = sys.modules.get("concurrent.futures.interpreter")  # from Python 3.14
    return not isinstance(pool, getattr(module, "InterpreterPoolExecutor", ()))


def _following_up(add_callback: Function) -> Function:
    """Only for work that we handed over, since LangGraph and asyncio add callbacks at every step."""

    def add_for_caller(future: Any, fn: Function) -> Any:
        caller = current_caller() if hasattr(future, "_spendbrake_has_payer") else None
        return add_callback(future, partial(run_as, caller, fn) if caller else fn)

    return add_for_caller


def calling_back(submit: Function) -> Function:
    """A callback may hand over the next piece of work, as joblib's does."""

    def submit_for_caller(*args: Any, **kwargs: Any) -> Any:
        if open_meters and (caller := current_caller()):
            kwargs |= {name: partial(run_as, caller, kwargs[name]) for name in _CALLBACKS if kwargs.get(name)}
        return submit(*args, **kwargs)

    return submit_for_caller


def work_in(kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The pools of `multiprocessing` also take their work by name."""
    return (kwargs.pop("func"),) if "func" in kwargs else ()
