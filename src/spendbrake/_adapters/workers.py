"""Handing the installed brake on to `multiprocessing` workers that are not forked. From Python 3.14, few are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from multiprocessing import current_process
from typing import Any

from msgspec import structs

from spendbrake._calls.meter import INSTALL, installed
from spendbrake._rules.budget import Budget
from spendbrake._rules.labels import label_value
from spendbrake._settings import Settings

PARENT = "the parent process"  # the origin of budgets that were handed on

Install = Callable[[Settings], None]


def hand_on(install: Install) -> None:
    """Each new process gets a copy of its parent's config. One that is not forked gets it by pickle."""
    current_process()._config["spendbrake"] = _Heir(install)  # type: ignore[attr-defined]


class _Heir:
    def __init__(self, install: Install) -> None:
        self._install = install

    def __reduce__(self) -> tuple[Any, ...]:
        if (meter := installed.get(INSTALL)) is None:
            return _Heir, (self._install,)
        return _arrive, (self._install, _portable(meter.settings))


def _portable(settings: Settings) -> Settings:
    """Without the application's functions and classes, which the worker may not be able to import."""
    return structs.replace(
        settings,
        budgets=tuple(map(_plain, settings.budgets)),
        tool_prices={name: price for name, price in settings.tool_prices.items() if not callable(price)},
        origins={**settings.origins, "budgets": PARENT},
    )


def _plain(budget: Budget) -> Budget:
    tiers: dict[str, Any] = {
        unit: {label_value(tier): most for tier, most in getattr(budget, unit).items()} for unit in budget.tiers
    }
    return replace(budget, where=budget.filters, **tiers)


def _arrive(install: Install, settings: Settings) -> _Heir:
    """The worker has imported the main module by now, which may have installed a brake of its own."""
    if INSTALL not in installed:
        install(settings)
    return _Heir(install)
