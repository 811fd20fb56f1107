"""Labels as budgets match them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping
from enum import Enum

from spendbrake._model_names import without_provider

# Labels that describe the action itself, and so are never read from a config.
BUILT_IN_LABELS = ("model", "tool", "agent", "node")

_LONGEST_LABEL = 256


def label_name(name: str) -> str:
    """LangGraph's name for the thread is as good as ours."""
    return "thread" if name == "thread_id" else name


def has_label(labels: Mapping[str, str], name: str, wanted: Collection[str]) -> bool:
    value = labels.get(name)
    return value in wanted or (name == "model" and value in [*map(without_provider, wanted)])


def label_value(value: object) -> str:
    """Any label as text of bounded length that can be stored. Distinct values stay distinct."""
    text = str(value.value if isinstance(value, Enum) else value).encode(errors="backslashreplace").decode()
    if len(text) <= _LONGEST_LABEL:
        return text
    return f"{text[: _LONGEST_LABEL - 33]}#{hashlib.sha256(text.encode()).hexdigest()[:32]}"
