"""Reads values out of JSON that may hold anything."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from spendbrake._pricing import Terms

Json = Mapping[str, Any]
Form = Sequence[tuple[str, object]]  # The fields of an upload, in which whatever is not a `str` is a file.
NOTHING: Json = {}
_STANDARD_TIERS = frozenset({"auto", "default", "standard", "standard_only", "on_demand", "unspecified"})


def mapping(value: object) -> Json:
    return value if isinstance(value, dict) else NOTHING


def mappings(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text(value: object) -> str:
    return value if isinstance(value, str) else ""


def positive(value: object) -> int | None:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and value > 0 else None


def with_tier(terms: Terms, tier: object) -> Terms:
    """The terms at this service tier, if one is named."""
    name = text(tier).lower().removeprefix("service_tier_")  # as Gemini may spell it
    if not name:
        return terms
    name = "" if name in _STANDARD_TIERS else name
    return terms if name == terms.tier else replace(terms, tier=name)
