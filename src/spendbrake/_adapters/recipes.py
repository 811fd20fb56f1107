"""A recipe: what another process needs to open the same brake."""

from __future__ import annotations

import io
import logging
import pickle
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from enum import Enum
from functools import cache, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from spendbrake._calls.meter import Labeller, Listener, Meter, Policy
from spendbrake._rules.records import Decision
from spendbrake._settings import Settings

log = logging.getLogger("spendbrake")

_NO_POLICY = Decision.deny("this worker process cannot import it. Define it at the top level of a module.")

_pickled: WeakKeyDictionary[Meter, bytes] = WeakKeyDictionary()


class Recipe(Struct, frozen=True):
    settings: Settings
    labeller: Labeller | None
    policy: Policy | None
    listener: Listener | None
    destination: str  # An exporter stays behind, but ships the rows that other processes write for it.


def pickled_recipe(meter: Meter) -> bytes:
    if meter not in _pickled:
        tool_prices = {
            name: _by_name(price) if callable(price) else price for name, price in meter.settings.tool_prices.items()
        }
        recipe = Recipe(
            replace(meter.settings, tool_prices=tool_prices),
            _by_name(meter.labeller),
            _by_name(meter.policy, otherwise=_NO_POLICY),
            _by_name(meter.listener),
            meter.recorder.destination,
        )
        _PlainPickler(file := io.BytesIO()).dump(recipe)
        _pickled[meter] = file.getvalue()
    return _pickled[meter]


@lru_cache
def read_recipe(pickled: bytes) -> Recipe:
    recipe: Recipe = pickle.loads(pickled)
    return recipe


class _PlainPickler(pickle.Pickler):
    """Leaves out the application's classes. A pool whose workers cannot import one starts new workers for ever."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return copy, (value.value,)
        if isinstance(value, str):
            return str, (str.__str__(value),)
        if isinstance(value, Mapping):
            return dict, (list(value.items()),)
        return NotImplemented


class _Function(Struct, frozen=True):
    """One of the application's, which is imported only when it is needed. Many workers make no paid call."""

    name: str
    otherwise: object  # the answer if it cannot be imported

    def __call__(self, argument: object) -> Any:
        function = _imported(self.name)
        return function(argument) if function else self.otherwise


def _by_name(function: Any, otherwise: object = None) -> Any:
    if function is None or isinstance(function, _Function):
        return function
    # A worker knows its parent's main module by both names.
    module = str(getattr(function, "__module__", "")).replace("__mp_main__", "__main__")
    name = f"{module}:{getattr(function, '__qualname__', type(function).__name__)}"
    with suppress(Exception):
        if pkgutil.resolve_name(name) is function:
            return _Function(name, otherwise)
    return _Function(f"<{name}>", otherwise)  # A bound method's name would give another function.


@cache
def _imported(name: str) -> Callable[[object], Any] | None:
    try:
        function: Callable[[object], Any] = pkgutil.resolve_name(name)
    except Exception as error:
        log.error(
            "This worker process cannot import %s (%s), which was given to its parent's brake. "
            "Define it as a function at the top level of a module.",
            name.removeprefix("<").removesuffix(">"),
            type(error).__name__,
        )
        return None
    return function
