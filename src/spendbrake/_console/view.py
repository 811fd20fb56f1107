"""What a link asks to see. All of a page's state is in its address, so that every view can be shared."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from spendbrake._reports.query import Query
from spendbrake._rules.labels import label_value

PERIODS = {"today": "Today", "7d": "7 days", "30d": "30 days", "12m": "12 months"}

T = TypeVar("T", bound=str)
Parameter = str | int | Mapping[str, str] | None  # a mapping is labels


class Period(NamedTuple):
    """Whole UTC days, which the ledger has totals for."""

    name: str
    title: str
    since: datetime
    until: datetime | None
    step: Literal["hour", "day", "month"]


def read_period(name: str) -> Period:
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if name == "today":
        return Period(name, PERIODS[name], today, None, "hour")
    if name in ("7d", "30d"):
        return Period(name, PERIODS[name], today - timedelta(days=int(name[:-1]) - 1), None, "day")
    if name == "12m":
        return Period(name, PERIODS[name], next_month(today.replace(year=today.year - 1, day=1)), None, "month")
    if re.fullmatch(r"2\d{3}-\d\d(-\d\d)?", name):
        try:
            start = datetime.fromisoformat(f"{name}-01"[:10]).replace(tzinfo=UTC)
        except ValueError:
            pass
        else:
            if name.count("-") == 1:
                return Period(name, f"{start:%B %Y}", start, next_month(start), "day")
            return Period(name, f"{start.day} {start:%B %Y}", start, start + timedelta(days=1), "hour")
    raise ValueError(f"{name!r} is not a period. Use {', '.join(PERIODS)}, a month such as 2027-01, or a day.")


def next_month(first: datetime) -> datetime:
    return (first + timedelta(days=32)).replace(day=1)


class View:
    def __init__(self, path: str, parameters: QueryParams) -> None:
        self.path = path
        self._parameters = parameters
        self.service = self.text("service")
        self.period = read_period(self.text("period") or "7d")
        pairs = [pair.partition("=") for pair in parameters.getlist("label")]
        if not all(name and equals for name, equals, _ in pairs):
            raise ValueError("A label in this link is not NAME=VALUE.")
        self.labels = {name: label_value(value) for name, _, value in sorted(pairs)}
        self.query = Query(self.period.since, self.period.until, self.labels)

    def text(self, name: str) -> str:
        return self._parameters.get(name, "")

    def choice(self, name: str, choices: Sequence[T]) -> T:
        """The first is the default."""
        given = self.text(name) or choices[0]
        for choice in choices:
            if choice == given:
                return choice
        raise ValueError(f"{name}={given!r} is not known. Use one of: {', '.join(filter(None, choices))}.")

    @property
    def page(self) -> int:
        if not re.fullmatch(r"[1-9][0-9]{0,5}", number := self.text("page") or "1"):
            raise ValueError(f"page={number!r} is not a page number.")
        return int(number)

    @property
    def periods(self) -> dict[str, str]:
        return PERIODS | {self.period.name: self.period.title}

    def labels_without(self, name: str) -> dict[str, str]:
        return {label: value for label, value in self.labels.items() if label != name}

    def narrowed(self, field: str, value: str) -> str:
        """The overview of only the calls that have this value."""
        if field == "service":
            return self.to("/", service=value, label=self.labels)
        return self.to("/", label=self.labels | {field: value})

    def kept(self, *dropped: str) -> list[tuple[str, str]]:
        """The parameters that carry over to another view of this page."""
        return [pair for pair in self._parameters.multi_items() if pair[0] not in ("page", "done", *dropped)]

    def but(self, **changes: Parameter) -> str:
        """This page's link, with some parameters changed. None removes one."""
        return _link(self.path, self.kept(*changes) + _pairs(changes))

    def to(self, path: str, **parameters: Parameter) -> str:
        """Another page's link, for the same service and period."""
        return _link(
            path, _pairs({"service": self.service or None, "period": self.text("period") or None} | parameters)
        )


def _pairs(parameters: Mapping[str, Parameter]) -> list[tuple[str, str]]:
    pairs = []
    for name, value in parameters.items():
        if isinstance(value, Mapping):
            pairs += [(name, f"{label}={text}") for label, text in value.items()]
        elif value is not None:
            pairs.append((name, str(value)))
    return pairs


def _link(path: str, pairs: list[tuple[str, str]]) -> str:
    return f"{path}?{urlencode(pairs)}" if pairs else path
