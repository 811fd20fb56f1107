"""The errors that callers catch."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar

from msgspec import convert, to_builtins

from spendbrake._event import Event
from spendbrake._money import format_usd

T = TypeVar("T")

# Each of these libraries passes its own kind of error on, and would retry or wrap any other.
_PASSED_ON = (
    ("langgraph.errors", "GraphBubbleUp"),
    ("langchain_core.exceptions", "ModelError"),
    ("openai", "OpenAIError"),
    ("anthropic", "AnthropicError"),
)
_OWN_ACCOUNTS = ("thread=", "run=", "scope=")


class LedgerError(Exception):
    """The ledger cannot be opened, reached or trusted."""


class UnknownPrice(Exception):
    """A dollar budget refused a call that it cannot price."""

    def __init__(self, provider: str, model: str, cause: str = "") -> None:
        super().__init__(provider, model, cause)
        self.provider = provider
        self.model = model

    def __str__(self) -> str:
        if cause := self.args[2]:
            return f"A paid request to {self.provider} could not be read ({cause}), so a budget cannot cap it."
        return (
            f"No price is known for model {self.model!r} ({self.provider}), so a dollar budget cannot cap it. "
            f"Pass prices={{{self.model!r}: Price(input=..., output=...)}} in dollars per million tokens, "
            'or on_unknown_price="allow".'
        )


class BudgetExceeded(Exception):
    """A budget or the policy stopped an action. The attributes are those of its `event`.

    Servers send an error's text to their users, so the operator's advice is only in the event and in tracebacks.
    """

    def __init__(self, event: Event | dict[str, Any]) -> None:
        # A task queue such as Celery sends an error's arguments as JSON, and builds it again from them.
        event = convert(event, Event) if isinstance(event, dict) else event
        super().__init__(to_builtins(event))
        self.event = event
        self.budget: str = event.budget
        self.account: str = event.account
        self.unit: str = event.unit
        self.limit: Decimal = event.limit
        self.spent: Decimal = event.spent
        self.needed: Decimal | None = event.needed
        self.resets_at: datetime | None = event.resets_at
        self.reason: str = event.reason
        self.thread: str = event.thread
        if event.message != str(self):
            self.add_note(event.message)

    def __str__(self) -> str:
        if self.reason == "policy":
            return self.event.message
        if self.unit == "repeats":
            return "This run was halted because it kept repeating itself."
        if self.reason != "limit":
            return "This run was stopped by an operator." if self.reason == "stop" else "This run was halted."
        what = "spending" if self.unit == "usd" else self.unit.replace("_", " ")
        text = f"This run was halted because it reached its limit on {what}."
        if self.unit == "usd" and self.account.startswith(_OWN_ACCOUNTS):
            text += f" It has spent {format_usd(self.spent)} of {format_usd(self.limit)}."
        if self.unit == "usd" and self.needed:
            text += f" Its next call needed about {format_usd(self.needed)}."
        return text + (f" The limit resets at {self.resets_at:%Y-%m-%d %H:%M} UTC." if self.resets_at else "")

    def __repr__(self) -> str:
        return f"BudgetExceeded({str(self)!r})"


class ToolDenied(BudgetExceeded):
    """A refusal of one tool, after which the run goes on."""


class TooDear(BudgetExceeded):
    """A refusal of a model that has a cheaper one to take its place. Nobody is told of it."""


REFUSALS = (BudgetExceeded, UnknownPrice, LedgerError)


def unretried(kind: type[Exception], *args: object) -> Exception:
    """A refusal that the SDKs and LangGraph let through as it is, at once."""
    loaded = (getattr(sys.modules.get(module), name, None) for module, name in _PASSED_ON)
    bases: Any = (kind, *filter(None, loaded))
    return _also(bases)(*args)


@cache
def _also(bases: tuple[type[Exception], ...]) -> type[Exception]:
    kind = bases[0]
    members = {
        "__module__": "spendbrake",
        "__reduce__": lambda error: (unretried, (kind, *error.args)),
        "status_code": 400,  # LiteLLM retries some others, or takes the model out of service for every tenant.
    }
    return type(kind.__name__, bases, members)


def checked_choice(name: str, value: T, choices: Sequence[Any]) -> T:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Pass one of {', '.join(map(repr, choices))}.")
    return value


def nearest(word: str, known: Collection[str], likeness: float) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word.lower(), known, n=1, cutoff=likeness)), None)
