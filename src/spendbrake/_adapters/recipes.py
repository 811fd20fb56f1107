"""A recipe: what another process needs to open the same brake."""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from copy import copy
from dataclasses import fields
from enum import Enum
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from spendbrake._adapters.functions import by_name
from spendbrake._calls.meter import Labeller, Listener, Meter, Policy
from spendbrake._pricing import Price
from spendbrake._rules.budget import Budget
from spendbrake._rules.records import Decision
from spendbrake._settings import Settings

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
        tool_prices = {name: by_name(meter, price) for name, price in meter.settings.tool_prices.items()}
        recipe = Recipe(
            replace(meter.settings, tool_prices=tool_prices),
            by_name(meter, meter.labeller),
            by_name(meter, meter.policy, otherwise=_NO_POLICY),
            by_name(meter, meter.listener),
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
        for kind in (Budget, Price):
            if isinstance(value, kind):
                return partial(kind, **{field.name: getattr(value, field.name) for field in fields(kind)}), ()
        return NotImplemented
