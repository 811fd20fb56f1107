"""`with_fallbacks` raises its first runnable's error, which would hide a halt that stopped a later one."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from types import ModuleType
from typing import Any

from spendbrake._adapters.hooks import wrap
from spendbrake._calls.halts import noting_refusals
from spendbrake._errors import REFUSALS
from spendbrake._io import END, adopt

Method = Callable[..., Any]


def patch(module: ModuleType) -> None:
    for name, make in (("invoke", _calling), ("ainvoke", _awaiting), ("stream", _streaming), ("astream", _astreaming)):
        wrap(module.RunnableWithFallbacks, name, make)


@contextmanager
def _halt_first() -> Iterator[None]:
    with noting_refusals() as noted:
        try:
            yield
        except Exception as error:
            if noted and not isinstance(error, REFUSALS):
                raise noted[-1] from error
            raise


def _calling(method: Method) -> Method:
    return _halt_first()(method)


def _awaiting(method: Method) -> Method:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with _halt_first():
            return await method(*args, **kwargs)

    return call


def _streaming(method: Method) -> Method:
    def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with closing(method(*args, **kwargs)) as chunks:
            with _halt_first():  # It falls back only until its first chunk.
                first = next(chunks, END)
            if first is not END:
                yield first
                yield from chunks

    return stream


def _astreaming(method: Method) -> Method:
    async def astream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(method(*args, **kwargs)) as chunks:
            with _halt_first():
                first = await adopt(chunks)
            if first is not END:
                yield first
                async for chunk in chunks:
                    yield chunk

    return astream
