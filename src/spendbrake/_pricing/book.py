"""Decides which price applies to a call: the user's, then the provider's own figure, then the catalogue's."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from datetime import date
from decimal import Decimal
from operator import attrgetter
from types import MappingProxyType
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from spendbrake._journal import Source
from spendbrake._model_names import without_provider
from spendbrake._money import Number
from spendbrake._pricing.markups import NO_MARKUP, Markup, ReportedCosts, divide_up
from spendbrake._pricing.price import Price
from spendbrake._pricing.rates import Rates, Tariff
from spendbrake._pricing.records import STANDARD, Cost, Listing, Quote, Request, Terms, Usage
from spendbrake._pricing.request_prices import RequestPrices

_PERIOD_SECONDS = 900  # Rates change only on the quarter hour, so they are worked out once for each.
_MOST_REMEMBERED = 2048
_MOST_SERVED_MODELS = 8
# No token rate applies to these: a batch is billed later and unseen, and a video by its length.
_WITHOUT_TARIFF = frozenset({"request", "batch", "video_generation"})
_STEEPEST_OUTPUT_RATIO = 8  # Output commonly costs between one and eight times what input does.

_Route = tuple[str, str, str, str]  # provider, URL, deployment, requested model
_route: Callable[[Request], _Route] = attrgetter("provider", "url", "deployment", "model")
_rate_choices = attrgetter("operation", "model_is_known", "terms", "cache_lifetimes", "media", "fallbacks")
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class _Served(Struct, frozen=True, cache_hash=True):
    """What replies have shown to stand behind a requested name."""

    models: tuple[str, ...] = ()  # the latest last
    terms: Terms = STANDARD  # those that the account applied unasked
    markup: Markup = NO_MARKUP  # of reported costs over the catalogue's
    implied: Quote | None = None  # by the last reported cost of a model that the catalogue lacks


_UNSEEN = _Served()


class PriceBook:
    """Quotes calls before they are sent and prices them afterwards, from the same rates.

    The first quote or cost for a model with no configured price blocks while the catalogue loads.
    """

    def __init__(
        self,
        prices: Mapping[str, Price],
        request_prices: Mapping[str, Number] = MappingProxyType({}),
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._request_prices = RequestPrices(request_prices)
        self.charges_for = self._request_prices.charges_for
        self._prices = checked_prices(prices)
        self._configured = {
            name.lower(): Tariff("", {0: Rates(_listed(price))}) for name, price in self._prices.items()
        }
        self._clock = clock
        self._served: dict[_Route, _Served] = {}
        self._reported: dict[_Route, ReportedCosts] = {}
        self._tariffs: dict[object, Tariff | None] = {}
        self._quotes: dict[object, list[tuple[int, Quote]]] = {}

    def quote(self, request: Request, prompt_tokens: int) -> Quote | None:
        """The dearest rates that a prompt of up to this size could be settled at, or None if no price is known."""
        if request.list_femtousd is not None:
            return self._flat_quote(request)
        route, period = _route(request), self._clock() // _PERIOD_SECONDS
        served = self._served.get(route, _UNSEEN)
        key = (route, served, period, _rate_choices(request), *request.units.items())
        steps = self._quotes.get(key)
        if steps is None:
            steps = _remember(self._quotes, key, self._quote_steps(request, served, period))
        for start, quote in steps:
            if prompt_tokens > start or not start:
                return quote
        return self._flat_quote(request)

    def cost(self, request: Request, usage: Usage) -> Cost:
        period, model = self._clock() // _PERIOD_SECONDS, usage.model or request.model
        tariff = self._tariff(request, usage.model, usage.terms, period)
        if tariff is None:
            return self._unlisted_cost(request, usage, model)
        if usage.passes:
            femtousd, savings, doubtful = self._charge_passes(request, usage, tariff, period)
        else:
            femtousd, savings, doubtful = tariff.at(usage.input_tokens).charge(usage)
        if not (femtousd or tariff.at(0).is_free) and request.operation != "chat":
            return self._unlisted_cost(request, usage, model)  # The reply does not say how much was used.
        source: Source = "catalogue" if tariff.provider else "configured"
        reported = usage.reported_femtousd if tariff.provider else None
        self._learn(request, usage, femtousd, reported)
        if reported is not None:
            source, femtousd, doubtful = "reported", reported, False
        if doubtful or usage.estimated:
            source = "estimated"
        return Cost(femtousd, source, tariff.provider or request.provider, model, savings)

    def explain(self, model: str | None) -> list[Listing]:
        """The rates that would apply to one model now, or with None the plain rates of every model."""
        configured = [
            Listing("", name, _listed(price), "configured")
            for name, price in self._prices.items()
            if model is None or name.lower() == model.lower()
        ]
        if configured and model is not None:
            return configured
        from spendbrake._pricing import catalogue

        return [*configured, *catalogue.listings(model, self._clock())]

    def catalogue_date(self) -> date | None:
        """The latest day on which the catalogue says that a price was checked."""
        from spendbrake._pricing import catalogue

        return catalogue.checked_on()

    def _tariff(self, request: Request, served: str, terms: Terms, period: float) -> Tariff | None:
        if request.operation in _WITHOUT_TARIFF:
            return None
        if self._configured:
            for name in (request.deployment, served, request.model):
                if configured := self._configured.get(name.lower()):
                    return configured
        name = served or (request.model if request.model_is_known else "")
        if not name:
            return None
        key = (request.operation, request.provider, request.url, request.model, name, terms, period)
        try:
            return self._tariffs[key]
        except KeyError:
            from spendbrake._pricing import catalogue

        tariff = catalogue.tariff(request, name, terms, period * _PERIOD_SECONDS)
        return _remember(self._tariffs, key, tariff)

    def _flat_quote(self, request: Request) -> Quote | None:
        configured = self._request_prices.cost(request, Usage())
        femtousd = configured.femtousd if configured else request.list_femtousd
        return None if femtousd is None else Quote(0, 0, femtousd)

    def _unlisted_cost(self, request: Request, usage: Usage, model: str) -> Cost:
        reported = usage.reported_femtousd
        if by_url := self._request_prices.cost(request, usage):
            return by_url
        implied = self._learn(request, usage, 0, reported).implied
        if reported is not None:
            return Cost(reported, "estimated" if usage.estimated else "reported", request.provider, model)
        if request.list_femtousd is not None:
            return Cost(request.list_femtousd, "estimated", request.provider, model)
        if implied:  # Earlier replies reported a cost, and this one broke off before it could.
            femtousd = usage.input_tokens * implied.input_femtousd + usage.output_tokens * implied.output_femtousd
            return Cost(femtousd + implied.fee_femtousd, "estimated", request.provider, model)
        return Cost(0, "unpriced", request.provider, model)

    def _charge_passes(self, request: Request, usage: Usage, tariff: Tariff, period: float) -> tuple[int, int, bool]:
        femtousd, savings, doubtful = tariff.at(0).charge(Usage(units=usage.units))
        for part in usage.passes:
            own: Tariff | None = tariff
            if part.model and part.model != usage.model:  # an advisor, or a model that declined the request
                other = Request(provider=request.provider, url=request.url)
                own = self._tariff(other, part.model, Terms(regional=usage.terms.regional), period)
            cost, saved, unsure = (own or tariff).at(part.input_tokens).charge(part)
            femtousd, savings, doubtful = femtousd + cost, savings + saved, doubtful or unsure or own is None
        return femtousd, savings, doubtful

    def _quote_steps(self, request: Request, served: _Served, period: float) -> list[tuple[int, Quote]]:
        """The quote above each prompt size, largest first. Empty if no price is known."""
        if served.implied:
            return [(0, served.implied)]
        if self._tariff(request, served.models[-1] if served.models else "", STANDARD, period) is None:
            return []
        models = {*served.models, *request.fallbacks}
        if not (request.deployment and served.models):
            models.add("")  # the one that was asked for
        # Another model or standard terms may stand in for what was asked, and a call may end in the next period.
        tariffs = [
            tariff
            for model in models
            for terms in {STANDARD, request.terms, _combined(request.terms, served.terms)}
            for when in (period, period + 1)
            if (tariff := self._tariff(request, model, terms, when))
        ]
        steps = []
        for start in sorted({start for tariff in tariffs for start, _ in tariff.steps}, reverse=True):
            quotes = [rates.dearest(request) for tariff in tariffs for low, rates in tariff.steps if low <= start]
            dearest = Quote(*map(max, zip(*map(astuple, quotes), strict=True)))
            steps.append((start, served.markup.on(dearest)))
        return steps

    def _learn(self, request: Request, usage: Usage, listed_femtousd: int, reported_femtousd: int | None) -> _Served:
        """Note what served the call, for the next quote."""
        route = _route(request)
        known = self._served.get(route, _UNSEEN)
        models = known.models
        if usage.model and (usage.model,) != models[-1:]:
            # A router that fell back to a dearer model once may do so again.
            models = (*[model for model in models if model != usage.model], usage.model)[-_MOST_SERVED_MODELS:]
        elif usage.terms == STANDARD and reported_femtousd is None:
            return known
        terms = known.terms if usage.terms == request.terms or usage.terms == STANDARD else usage.terms
        markup, implied = known.markup, known.implied
        if reported_femtousd is not None and listed_femtousd:
            implied = None
            if not request.open_ended:  # An open-ended call's cost has fees in it.
                reported = self._reported.get(route) or _remember(self._reported, route, ReportedCosts())
                markup = reported.add(listed_femtousd, reported_femtousd)
        # Gateways charge nothing for a cached or an empty reply, which does not make a paid model free.
        elif reported_femtousd or (reported_femtousd == 0 and implied is None):
            implied = _implied(usage, reported_femtousd)
        served = _Served(models, terms, markup, implied)
        return known if served == known else _remember(self._served, route, served)


def _combined(asked: Terms, unasked: Terms) -> Terms:
    return Terms(asked.tier or unasked.tier, asked.fast or unasked.fast, asked.regional or unasked.regional)


def _implied(usage: Usage, femtousd: int) -> Quote:
    """The highest rates that one total allows, for any common ratio between them."""
    if not (usage.input_tokens or usage.output_tokens):
        return Quote(0, 0, femtousd)
    read = max(usage.input_tokens - usage.cache_read_tokens * 9 // 10, 1)
    written, ratio = usage.output_tokens, _STEEPEST_OUTPUT_RATIO
    return Quote(divide_up(femtousd, read + written), divide_up(femtousd * ratio, read + written * ratio))


def _remember(cache: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


def _listed(price: Price) -> dict[str, Decimal]:
    return {name: rate for name, rate in asdict(price).items() if rate is not None}


def checked_prices(prices: object) -> dict[str, Price]:
    """Each name that has LangChain's provider before it is also listed without."""
    fix = 'Pass prices={"my-model": Price(input=1, output=2)}, in dollars per million tokens.'
    if not isinstance(prices, Mapping):
        raise TypeError(f"prices={prices!r} is not a mapping. {fix}")
    seen: dict[str, str] = {}
    for name, price in prices.items():
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"prices has the key {name!r}, which is not a model's name. {fix}")
        if not isinstance(price, Price):
            raise TypeError(f"prices[{name!r}] is {price!r}, not a Price. {fix}")
        if (first := seen.setdefault(name.lower(), name)) != name:
            raise ValueError(f"prices names both {first!r} and {name!r}, and case is ignored. Keep one of them.")
    as_sent: dict[str, Price] = {}
    for name, price in prices.items():
        if (sent := without_provider(name.lower())) not in seen and as_sent.setdefault(sent, price) != price:
            raise ValueError(f"prices has two prices for {sent!r}, and the provider in {name!r} is ignored. Keep one.")
    return {**prices, **as_sent}
