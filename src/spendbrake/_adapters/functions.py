"""The application's functions in a worker that was not forked, which has to find them again."""

from __future__ import annotations

import logging
import pkgutil
import sys
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from spendbrake._calls.meter import Meter

log = logging.getLogger("spendbrake")

# A function's name, and how many of that name had been given to brakes. A worker that imports the main module gives
# the same ones in the same order, so this identifies even a closure.
Turn = tuple[str, int]

_given: Counter[str] = Counter()
_turns: WeakKeyDictionary[Meter, dict[int, Turn]] = WeakKeyDictionary()  # by each function's id
_found: dict[Turn, Callable[[Any], Any] | None] = {}


class _Named(Struct, frozen=True):
    """It is imported only when it is needed, since many workers make no paid call."""

    turn: Turn
    path: str  # by which it can be imported, if it is at the top level of a module
    otherwise: object  # the answer if it cannot be found

    def __call__(self, argument: object) -> Any:
        if self.turn not in _found:
            _found[self.turn] = self._imported()
        function = _found[self.turn]
        return self.otherwise if function is None else function(argument)

    def _imported(self) -> Any:
        try:
            return pkgutil.resolve_name(self.path)
        except Exception as error:
            log.error(
                "This worker process cannot import %s (%s), which was given to its parent's brake. "
                "Define it at the top level of a module.",
                self.turn[0],
                type(error).__name__,
            )
            return None


def note_functions(meter: Meter) -> None:
    _turns[meter] = turns = {}
    for function in _functions_of(meter):
        name = f"{_module_of(function)}:{getattr(function, '__qualname__', type(function).__name__)}"
        _given[name] += 1
        turns[id(function)] = name, _given[name]


def lend_functions() -> None:
    """Those that this worker has given to its own brakes will serve its parent's."""
    for meter, turns in list(_turns.items()):
        _found.update({turns[id(function)]: function for function in _functions_of(meter)})


def by_name(meter: Meter, value: Any, otherwise: object = None) -> Any:
    """What to send in place of one of the meter's functions. Any other value stays as it is."""
    turn = _turns[meter].get(id(value))
    return _Named(turn, _path_of(value), otherwise) if turn else value


def _functions_of(meter: Meter) -> list[Callable[[Any], Any]]:
    given = (meter.labeller, meter.policy, meter.listener, *meter.settings.tool_prices.values())
    return [each for each in given if callable(each) and not isinstance(each, _Named)]


def _module_of(function: object) -> str:
    """A worker knows its parent's main module by both names."""
    return str(getattr(function, "__module__", "")).replace("__mp_main__", "__main__")


def _path_of(function: object) -> str:
    wanted, rest = (function.__self__, f".{function.__name__}") if isinstance(function, MethodType) else (function, "")
    for module in (_module_of(function), "__main__"):
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if value is wanted:
                return f"{module}:{name}{rest}"
    return ""
