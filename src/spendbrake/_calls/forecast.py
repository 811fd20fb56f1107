"""What a paid request may cost, from its prompt, its rates and its model's history; and what its reply adds to that."""

from __future__ import annotations

from functools import partial
from importlib import import_module

from spendbrake._calls.history import History
from spendbrake._calls.hold import Hold
from spendbrake._calls.sizing import TOKENS, UNKNOWN_PRICE_NANOUSD, USD, Bid, Grant
from spendbrake._estimate import Prompt, PromptEstimator
from spendbrake._io import BLOCKING, IO
from spendbrake._journal import Amounts, Units
from spendbrake._ledger import NO_UNITS
from spendbrake._money import FEMTO_PER_NANO, NANO_PER_USD, to_nanousd
from spendbrake._pricing import Quote, Request, Usage

# Only these are `model_calls`, and are refused for want of a price.
CHAT_OPERATIONS = ("chat", "text_completion", "decision")
SHORTEST_LAST_ANSWER = 250

_LONGEST_KNOWN_REPLY = 200_000  # for a model that does not say
_SHORTEST_USEFUL_REPLY = 16
# What an open-ended call holds, until one of its kind has shown what it costs.
_UNSEEN_TOKENS, _UNSEEN_FEES_NANOUSD = 100_000, NANO_PER_USD // 10
_FREE = Quote(0, 0)

_has_catalogue = False


class Forecast:
    """Each ledger's brakes have prices and a history of their own, so most of this takes the hold on that ledger."""

    def __init__(self, request: Request, prompt: Prompt, estimator: PromptEstimator) -> None:
        self.request, self._estimator = request, estimator
        self.size = estimator.measure(request.model, prompt)
        self.prompt_tokens = self.size.most  # those that are held
        self.is_counted = False
        self.is_chat = request.operation in CHAT_OPERATIONS
        longest = request.reply_limit or request.longest_reply or _LONGEST_KNOWN_REPLY
        self.longest = 0 if request.longest_reply == 0 else longest
        self._route = (request.provider, request.url, request.deployment, request.model, request.operation)
        self._open_kind = (request.open_ended, self.size.bounded)
        self._is_open = request.open_ended or not self.size.bounded

    def history(self, hold: Hold) -> History:
        return hold.meter.histories[self._route]

    def quote(self, hold: Hold) -> Quote | None:
        return hold.prices.book.quote(self.request, self.prompt_tokens)

    def has_output_rate(self, hold: Hold) -> bool:
        return (self.quote(hold) or _FREE).output_femtousd > 0

    def tighten(self, counted: int | None) -> None:
        """Hold the provider's own count or, with none, only the margin of the model's own tokenizer."""
        if counted:
            self.size = self._estimator.counted(self.size, counted)
        self.prompt_tokens, self.is_counted = self.size.tight, True

    def bid(self, hold: Hold, *, longest: int, allowed: int, shortest: int, takes_all: bool, is_last: bool) -> Bid:
        """For a reply of `shortest` to `longest` tokens, of which other ledgers have `allowed` so many.

        With `takes_all` it wants all the room, not a share.
        """
        request, history, known = self.request, self.history(hold), self.quote(hold)
        quote, likely = known or _FREE, self.size.likely
        least = min(longest, max(request.least_reply_limit, _SHORTEST_USEFUL_REPLY, shortest))
        floor = longest if takes_all or not request.boundable else max(history.floor(request.streams), 2 * least)
        typical = min(history.typical_reply, allowed) * request.choices
        unforeseen, allowance, untried = self._unforeseen(history, known)
        slack = 0 if self.is_counted else self.prompt_tokens - likely
        nanousd = _nanousd(quote, self.prompt_tokens, 0) + unforeseen[USD]

        hold.entry.source = "estimated" if known else "unpriced"
        hold.estimate = partial(_if_never_seen, known, likely, typical, self.is_chat)
        return Bid(
            fixed=(nanousd, self.prompt_tokens + unforeseen[TOKENS], int(self.is_chat), 0, 0),
            allowance=allowance,
            untried=untried,
            slack=(slack * quote.input_femtousd // FEMTO_PER_NANO, slack, 0, 0, 0),
            likely_nanousd=_nanousd(known, likely, max(typical, least)) if known else None,
            femtousd_per_token=quote.output_femtousd * request.choices,
            tokens_per_token=request.choices,
            longest=longest,
            floor=min(longest, floor),
            usual=0 if is_last else min(longest, history.shortest_reply),
            least=least,
        )

    def last_call(self, hold: Hold) -> Units:
        """What a last answer after this call would need, with no help from any cache."""
        history = self.history(hold)
        typical = history.typical_reply if history.longest_reply else 0
        answer = min(self.longest, 2 * max(typical, SHORTEST_LAST_ANSWER))
        prompt = self.prompt_tokens + answer  # for this reply and its results, which are shortened if they are longer
        return _nanousd(self.quote(hold) or _FREE, prompt, answer), prompt + answer, 1, 0, 3 * history.slowest_ms

    def learn_prompt(self, usage: Usage) -> None:
        shows_more = self._is_open and usage.input_tokens > self.prompt_tokens
        if not (usage.estimated or usage.passes or usage.units or shows_more):
            self._estimator.learn(self.size, usage.input_tokens, usage.output_tokens)

    def learn_unforeseen(self, hold: Hold, usage: Usage) -> None:
        if self._is_open:
            # A conversation that the provider keeps will hold this reply too.
            shown = self.size.likely - (0 if self.size.bounded else usage.output_tokens)
            nanousd = hold.entry.amounts.nanousd - _nanousd(self.quote(hold) or _FREE, shown, usage.output_tokens)
            self.history(hold).note_unforeseen(self._open_kind, nanousd, usage.input_tokens - shown)

    def _unforeseen(self, history: History, quote: Quote | None) -> tuple[Units, Units, object]:
        """For what the request does not show: what must fit, an allowance, and its kind if none has been tried."""
        if quote is None and not history.unpriced:
            return NO_UNITS, (UNKNOWN_PRICE_NANOUSD, 0, 0, 0, 0), self._route
        if not self._is_open:
            return NO_UNITS, NO_UNITS, None
        if seen := history.unforeseen.get(self._open_kind):
            return seen, (*seen, 0, 0, 0), None
        nanousd = _nanousd(quote, _UNSEEN_TOKENS, 0) + _UNSEEN_FEES_NANOUSD if quote and quote != _FREE else 0
        return NO_UNITS, (nanousd, _UNSEEN_TOKENS, 0, 0, 0), (self._route, self._open_kind)


async def load_catalogue(io: IO) -> None:
    """Describing a request may need the catalogue, which takes too long to load on an event loop."""
    global _has_catalogue
    if not _has_catalogue and io is not BLOCKING:
        await io.run(import_module, "spendbrake._pricing.catalogue")
        _has_catalogue = True


def amounts_of(usage: Usage, femtousd: int, *, is_chat: bool, is_estimate: bool, is_unpriced: bool) -> Amounts:
    nanousd, rounding = to_nanousd(femtousd)
    return Amounts(
        nanousd=nanousd,
        tokens=usage.input_tokens + usage.output_tokens,
        model_calls=int(is_chat),
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        estimated_calls=int(is_estimate),
        unpriced_calls=int(is_unpriced),
        rounding_femtousd=rounding,
    )


def _femtousd(quote: Quote, input_tokens: int, output_tokens: int) -> int:
    return input_tokens * quote.input_femtousd + output_tokens * quote.output_femtousd + quote.fee_femtousd


def _nanousd(quote: Quote, input_tokens: int, output_tokens: int) -> int:
    return to_nanousd(_femtousd(quote, input_tokens, output_tokens))[0]


def _if_never_seen(quote: Quote | None, prompt: int, typical: int, is_chat: bool, hold: Hold, grant: Grant) -> Amounts:
    reply = min(typical, grant.reply_tokens * hold.bid.tokens_per_token)
    usage, femtousd = Usage(input_tokens=prompt, output_tokens=reply), _femtousd(quote or _FREE, prompt, reply)
    return amounts_of(usage, femtousd, is_chat=is_chat, is_estimate=True, is_unpriced=quote is None)
