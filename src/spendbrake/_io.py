"""The two ways to wait, so that logic is written once, as coroutines, for sync and async callers alike.

A coroutine given `BLOCKING` never suspends, so `complete` runs it to its end with no event loop.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import queue
import sys
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")

END: Any = object()  # what `IO.next` gives after the last item
_MOST_WORKERS = 8
_STUCK_LOOP_SECONDS = 5


class Signal(Protocol):
    """Wakes one waiter, from any thread."""

    def set(self) -> None: ...

    async def wait(self, seconds: float | None) -> None: ...


class Owner(NamedTuple):
    """What runs a call, and stands still while that call waits."""

    thread: object
    task: object = None
    loop: Any = None  # None for a sync call


class IO(Protocol):
    def run(self, blocking: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Call a function that blocks. Once asked for it always runs, and a cancellation waits for it."""

    def result(self, outcome: Any) -> Awaitable[Any]:
        """What a call to the wrapped library gave: itself for sync callers, awaited for async ones."""

    def call_with(self, variable: ContextVar[T], value: T, work: Callable[[], Any]) -> Coroutine[Any, Any, Any]:
        """The `result` of work that sees this value, which not even an interrupt can leave set."""

    def next(self, items: Any) -> Awaitable[Any]: ...

    def close(self, items: Any) -> Awaitable[None]: ...

    def signal(self) -> Signal: ...

    def owner(self) -> Owner: ...

    def now(self) -> float: ...

    def start(self, work: Callable[[], Coroutine[Any, Any, None]], owner: Owner) -> None:
        """Run work that never raises beside its owner, without waiting for it. Any thread may ask."""


class _ThreadSignal:
    """Not an `Event`, whose lock a finalizer that sets it could find held by its own thread."""

    def __init__(self) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._wakes.put(None)

    async def wait(self, seconds: float | None) -> None:
        with suppress(queue.Empty):
            self._wakes.get(timeout=seconds)
            while True:
                self._wakes.get_nowait()


class _Blocking:
    async def run(self, blocking: Callable[..., T], *args: Any) -> T:
        return blocking(*args)

    async def result(self, outcome: Any) -> Any:
        return outcome

    async def call_with(self, variable: ContextVar[T], value: T, work: Callable[[], Any]) -> Any:
        context = contextvars.copy_context()
        context.run(variable.set, value)
        return context.run(work)

    async def next(self, items: Any) -> Any:
        return next(items, END)

    async def close(self, items: Any) -> None:
        if hasattr(items, "close"):
            items.close()

    def signal(self) -> Signal:
        return _ThreadSignal()

    def owner(self) -> Owner:
        return Owner(threading.get_ident())

    def now(self) -> float:
        return time.monotonic()

    def start(self, work: Callable[[], Coroutine[Any, Any, None]], owner: Owner) -> None:
        threading.Thread(target=lambda: complete(work()), name="spendbrake-reader", daemon=True).start()


class _LoopSignal:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()

    def set(self) -> None:
        with suppress(RuntimeError):  # The waiter's loop has closed.
            self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        self._event.clear()


class _Uncancellable(asyncio.Future[Any]):
    def cancel(self, msg: Any = None) -> bool:
        # The task then delivers its cancellation when this future is done, so cleanup sees the work's outcome.
        return False


class _Async:
    def run(self, blocking: Callable[..., T], *args: Any) -> Awaitable[T]:
        loop = asyncio.get_running_loop()
        future = _Uncancellable(loop=loop)
        context = contextvars.copy_context()

        def job() -> None:
            outcome: Any
            try:
                deliver, outcome = future.set_result, context.run(blocking, *args)
            except BaseException as error:
                deliver, outcome = future.set_exception, error
            with suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(deliver, outcome)

        _workers.submit(job)
        return future

    def result(self, outcome: Any) -> Awaitable[Any]:
        return outcome  # type: ignore[no-any-return]

    async def call_with(self, variable: ContextVar[T], value: T, work: Callable[[], Any]) -> Any:
        token = variable.set(value)
        try:
            return await work()
        finally:
            with suppress(ValueError):  # A task that is collected unfinished is closed in another context.
                variable.reset(token)

    def next(self, items: Any) -> Awaitable[Any]:
        return anext(items, END)

    async def close(self, items: Any) -> None:
        if hasattr(items, "aclose"):
            await items.aclose()

    def signal(self) -> Signal:
        return _LoopSignal()

    def owner(self) -> Owner:
        return Owner(threading.get_ident(), asyncio.current_task(), running_loop())

    def now(self) -> float:
        return time.monotonic()

    def start(self, work: Callable[[], Coroutine[Any, Any, None]], owner: Owner) -> None:
        def begin() -> None:
            _tasks.add(task := asyncio.create_task(work()))
            task.add_done_callback(_tasks.discard)

        with suppress(RuntimeError):  # The loop has closed.
            owner.loop.call_soon_threadsafe(begin)


class _Workers:
    """Threads of our own for ledger calls: the loop's default pool may be full of the calls that wait on them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._idle: list[None] = []
        self._working: set[threading.Thread] = set()

    def submit(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)
        if not self._idle:
            self._hire()

    def retire(self) -> None:
        """If this thread is a worker, let another take its place, and end it after this job."""
        if (thread := threading.current_thread()) in self._working:
            self._working.discard(thread)
            self._hire()

    def _hire(self) -> None:
        if len(self._working) < _MOST_WORKERS:
            thread = threading.Thread(target=self._work, name="spendbrake-ledger", daemon=True)
            self._working.add(thread)
            thread.start()

    def _work(self) -> None:
        thread = threading.current_thread()
        while thread in self._working:
            self._idle.append(None)
            job = self._jobs.get()
            self._idle.pop()
            job()
            del job  # An idle thread must not keep a run alive.


_workers = _Workers()
_tasks: set[asyncio.Task[None]] = set()  # A loop does not keep its own tasks alive.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.reset)

BLOCKING: IO = _Blocking()
ASYNC: IO = _Async()


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that was given `BLOCKING`."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a coroutine that was given BLOCKING suspended")


def block_on(awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop | None) -> T:
    """Await from sync code. The application's own loop is best, since its clients and queues belong to it."""

    started, turn = threading.Event(), threading.Lock()

    async def wait() -> Any:
        if turn.acquire(blocking=False):  # Only one of the two loops gets to run it.
            started.set()
            return await awaitable
        return None

    if loop is not None and loop.is_running() and loop is not running_loop():
        outcome: futures.Future[T] = asyncio.run_coroutine_threadsafe(wait(), loop)
        # The loop may be stuck in a sync call that is waiting for this very thread.
        if started.wait(_STUCK_LOOP_SECONDS) or not turn.acquire(blocking=False):
            while loop.is_running() and not outcome.done():
                futures.wait([outcome], 0.1)
            return outcome.result(0)
    with futures.ThreadPoolExecutor(1) as pool:  # This thread may be running a loop, which cannot be re-entered.
        return pool.submit(contextvars.copy_context().run, asyncio.run, _awaited(awaitable)).result()


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


def adopt(items: AsyncGenerator[T, None]) -> Awaitable[Any]:
    """The first item of a generator that only its caller may close, where a loop that shuts down would too."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return _first(items.__anext__())
    finally:
        sys.set_asyncgen_hooks(*hooks)


async def _first(item: Awaitable[T]) -> Any:
    try:
        return await item
    except StopAsyncIteration:
        return END


def before_slow_code() -> None:
    """Call before an application's listener, which may take long or itself need the ledger."""
    _workers.retire()


def in_background(work: Callable[..., object], *args: Any) -> None:
    """Run a function that never raises, without waiting for it."""
    _workers.submit(partial(work, *args))


running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
