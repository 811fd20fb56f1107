"""A call to a model, or any other paid request: its reply limit, how it ended, and what it is charged."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from spendbrake._calls import admission, events, halts
from spendbrake._calls.call import Call
from spendbrake._calls.caller import Caller
from spendbrake._calls.forecast import SHORTEST_LAST_ANSWER, Forecast, amounts_of
from spendbrake._calls.hold import Hold, unentered_here
from spendbrake._calls.sizing import TOKENS, USD, Bid
from spendbrake._errors import UnknownPrice
from spendbrake._estimate import Prompt
from spendbrake._io import IO
from spendbrake._journal import Kind
from spendbrake._money import FEMTO_PER_NANO, to_usd
from spendbrake._pricing import Request, Usage
from spendbrake._protocols import ReceivedReply
from spendbrake._rules.labels import label_value

log = logging.getLogger("spendbrake")

_KINDS: dict[str, Kind] = {"embeddings": "embedding", "request": "manual"}
_WAS_CUT = "a reply was cut short"

Counter = Callable[[IO], Awaitable[int | None]]


class ModelCall(Call):
    """One attempt. The repeat of a reply that was cut is a new call."""

    # Set by whoever sends it.
    reply: ReceivedReply | None = None  # as soon as any of it has arrived
    sent_limit: int | None = None  # if a limit of ours is in the request
    must_fit_whole = False  # where nothing can end the reply early
    stopped = False  # where we ended its stream, because no reply limit did

    written = 0  # the length of each choice, once the provider has said
    _cut_at = 0  # the length of the reply that this call repeats

    def __init__(
        self,
        caller: Caller,
        request: Request,
        prompt: Prompt,
        *,
        on_the_wire: bool = False,
        counter: Counter | None = None,
    ) -> None:
        blocks = _priced_blocks(caller) if on_the_wire and caller.model is None else []
        if on_the_wire and caller.model:
            caller.model.add_to(request)
        name = label_value(request.model or request.deployment or "unknown")
        given = {label: value for block in blocks for label, value in block.given.items()}
        super().__init__(caller, _KINDS.get(request.operation, "model"), name, caller.all_meters(), given)
        self.request, self._prompt, self._counter, self._on_the_wire = request, prompt, counter, on_the_wire
        self.forecast = Forecast(request, prompt, self.holds[0].meter.estimator)
        self._sent_at = time.monotonic()
        for hold in self.holds:
            hold.covered_by = [block for block in blocks if block.meter.store == hold.meter.store]
            hold.entry.provider, hold.entry.requested_model = request.provider, request.model
            hold.entry.operation = "" if request.operation in ("chat", "embeddings") else request.operation

    @property
    def limit(self) -> int | None:
        """The reply limit that its holds allow, if that is less than its own."""
        tokens = min(hold.grant.reply_tokens for hold in self.holds)
        return tokens if tokens < self.forecast.longest else None

    @property
    def is_capped(self) -> bool:
        """Whether a limit on dollars or tokens rests on the length of its reply."""
        return any(clause.unit_index <= TOKENS for hold in self.holds if hold.limits for clause in hold.limits.enforced)

    @property
    def was_cut(self) -> bool:
        """Whether the reply ended at a limit of ours, and so must not be passed off as whole."""
        reply, limit = self.reply, self.sent_limit
        if self.stopped or reply is None or limit is None or reply.job:
            return self.stopped
        # Some hosts give no reason, and some end at the model's own maximum, which is no doing of ours.
        at_limit = self.written == limit or (reply.cut and not 0 < self.written < 0.9 * limit)
        # A policy's limit is the application's own, and a last answer is all there will be. Half a tool call is not.
        return at_limit and not ((self.caller.is_last_call or self._is_policys(limit)) and not reply.asks_for_tools)

    async def admit(self, io: IO) -> None:
        if self.caller.model:
            await self.caller.model.make_way(io, self.request, self._on_the_wire, self.holds)
        for hold in self.holds:
            if self.forecast.history(hold).unpriced is None:
                await io.run(self._look_up_price, hold)
        await super().admit(io)
        self._sent_at = time.monotonic()
        # Checked once admitted, because the reply that showed it may have come while this call waited.
        for hold in filter(self._lacks_a_price, self.holds):
            await self.release(io)
            error = UnknownPrice(self.request.provider, self.name)
            halt = events.stopped_by(hold, "unknown-price", "usd", 0, "unknown_price", str(error))
            await io.run(halts.tell, self.holds, hold, halt)
            raise halts.to_raise(self.caller, error)

    def bid(self, hold: Hold) -> Bid:
        caller, forecast = self.caller, self.forecast
        longest = min(forecast.longest, max(self.policy_limit or forecast.longest, self.request.least_reply_limit))
        # What is not sold by the token, such as some images, may well use none.
        is_whole = self.must_fit_whole and (forecast.is_chat or forecast.has_output_rate(hold))
        shortest = max(self._cut_at * 5 // 4, SHORTEST_LAST_ANSWER * caller.is_last_call, longest * is_whole)
        if caller.saves_for and forecast.is_chat:
            caller.saves_for.keep(hold, forecast.last_call(hold))
        earlier = self.holds[: self.holds.index(hold)]
        allowed = min([longest, *(each.grant.reply_tokens for each in earlier if each.taken)])
        return forecast.bid(
            hold,
            longest=longest,
            allowed=allowed,
            shortest=shortest,
            takes_all=self._cut_at > 0,
            is_last=caller.is_last_call,
        )

    def facts(self, hold: Hold) -> dict[str, Any]:
        likely = self.bid(hold).likely_nanousd
        return {
            "kind": "request" if self.kind == "manual" else self.kind,
            "usd": None if likely is None else to_usd(likely),
            "input_tokens": self.forecast.size.likely,
            "max_tokens": self.request.reply_limit,
        }

    async def count(self, io: IO) -> bool:
        before = self.forecast.prompt_tokens
        if not self.forecast.is_counted:
            self.forecast.tighten(await self._counter(io) if self._counter else None)
        return self.forecast.prompt_tokens != before

    def enlarge(self) -> None:
        """Take all the room that is free now, for a reply that no limit will stop."""
        for hold in self.holds:
            if hold.grant.tightest:
                admission.enlarge(hold, self.bid(hold))

    async def finish(self, io: IO) -> None:
        """Settle a reply that has ended."""
        reply = self.reply
        usage = reply.usage(self.forecast.size.likely) if reply and not reply.refused else None
        if reply is None or usage is None:
            await self.settle_unfinished(io, "" if reply and reply.job else "NoReply")
            return
        if usage.estimated and self.sent_limit and reply.cut:
            usage.output_tokens = max(usage.output_tokens, self.sent_limit)  # Reasoning may not have been shown.
        self.written = 0 if usage.estimated else usage.output_tokens // self.request.choices
        self._price(usage)
        self.forecast.learn_prompt(usage)
        for hold in self.holds:
            hold.entry.discarded = self.was_cut
            if self._learn(hold, usage):
                await io.run(hold.meter.unpriced.add, self.request, hold.entry.name, hold.entry.amounts.tokens > 0)
        await self.settle(io)

    async def settle_refused(self, io: IO, error: str) -> None:
        """Settle an attempt that the host refused or never received."""
        self._price(None)
        await self.settle(io, error)

    async def settle_unfinished(self, io: IO, error: str) -> None:
        """Settle an attempt that may have been billed, though its reply never ended."""
        self.price_unfinished()
        await self.settle(io, error)

    def price_unfinished(self) -> None:
        reply, forecast, choices = self.reply, self.forecast, self.request.choices
        usage = reply and reply.usage(forecast.size.likely)
        if reply and reply.refused:
            usage = None
        elif reply and reply.job:  # It is charged its worst case, until a later request reads its true cost.
            longest = (self.sent_limit or forecast.longest) * choices
            usage = Usage(input_tokens=forecast.prompt_tokens, output_tokens=longest, estimated=True)
        elif not (reply and usage and reply.finished and not usage.estimated):
            # The provider went on writing for some time after we stopped reading.
            unseen = forecast.history(self.holds[0]).unseen_reply(grows=not self.request.streams)
            likely = max(min(unseen, self.limit or forecast.longest) * choices, reply.reply_tokens if reply else 0)
            usage = usage or Usage(input_tokens=forecast.size.likely)
            usage = replace(usage, output_tokens=max(usage.output_tokens, likely), estimated=True)
        self._price(usage)

    def reopen(self, reply: ReceivedReply) -> None:
        """A background job has been read, and its true cost is about to replace its worst case."""
        self.presume_admitted()
        self.reply = reply
        for hold in self.holds:
            hold.covered_by = ()

    async def repeat(self, io: IO) -> ModelCall:
        """The same call with all the room that is left. Its admission halts the run if that is not clearly more."""
        if not self.sent_limit or self._is_policys(self.sent_limit):
            raise await io.run(self.halt_for_reply)
        call = ModelCall(self.caller, self.request, self._prompt, on_the_wire=self._on_the_wire, counter=self._counter)
        call.forecast, call._cut_at, call.why_refused = self.forecast, self.sent_limit, _WAS_CUT
        return call

    def halt_for_reply(self, why: str = _WAS_CUT) -> Exception:
        hold = min(self.holds, key=lambda hold: (hold.grant.reply_tokens, hold.grant.tightest is None))
        if clause := hold.grant.tightest:
            return halts.to_raise(self.caller, halts.at_limit(self.holds, hold, clause, why))
        message = "The policy's reply limit cut the reply short."
        return halts.to_raise(self.caller, halts.by_policy(self.holds, hold, message))

    def _price(self, usage: Usage | None) -> None:
        """With no usage, the call was not billed."""
        if usage and self.caller.model:
            self.caller.model.note_usage(usage)
        for hold in self.holds:
            entry = hold.entry
            if usage is None:
                entry.source = None
                continue
            cost = hold.prices.book.cost(self.request, usage)
            entry.name, entry.provider, entry.source = label_value(cost.model) or entry.name, cost.provider, cost.source
            entry.provisional = bool(self.reply and self.reply.job)
            entry.cache_savings_nanousd = cost.cache_savings_femtousd // FEMTO_PER_NANO
            entry.amounts = amounts_of(
                usage,
                cost.femtousd,
                is_chat=self.forecast.is_chat,
                is_estimate=usage.estimated or cost.source == "estimated",
                is_unpriced=cost.source == "unpriced",
            )

    def _learn(self, hold: Hold, usage: Usage) -> bool:
        """Take in what a whole reply shows. Returns whether that is, for the first time, that it has no price."""
        history, entry = self.forecast.history(hold), hold.entry
        if not entry.discarded:
            milliseconds = math.ceil(1000 * (time.monotonic() - self._sent_at))
            history.note_reply(usage.output_tokens // self.request.choices, milliseconds)
        self.forecast.learn_unforeseen(hold, usage)
        if usage.estimated and self.forecast.is_chat and not history.told_of_estimates:
            history.told_of_estimates = True
            log.warning("Model %r did not report all of its usage, so its cost is an estimate.", entry.name)
        was_unpriced, history.unpriced = history.unpriced, entry.source == "unpriced"
        return history.unpriced and not was_unpriced

    def _look_up_price(self, hold: Hold) -> None:
        """The first time, this loads the catalogue or asks the ledger."""
        history = self.forecast.history(hold)
        unpriced = self.forecast.quote(hold) is None and hold.meter.unpriced.has(self.request)
        history.unpriced = history.unpriced or unpriced

    def _lacks_a_price(self, hold: Hold) -> bool:
        if not (self.forecast.is_chat and self.forecast.history(hold).unpriced and hold.limits):
            return False
        caps_dollars = any(clause.unit_index == USD for clause in hold.limits.enforced)
        return caps_dollars and hold.meter.settings.on_unknown_price == "refuse" and self.forecast.quote(hold) is None

    def _is_policys(self, limit: int) -> bool:
        return self.policy_limit is not None and limit >= self.policy_limit


def _priced_blocks(caller: Caller) -> list[Hold]:
    """The reservations and paid tools that cover a bare request, from the outermost in."""
    return [hold for hold in (*unentered_here(), *caller.holds) if hold.encloses and hold.estimate and not hold.ended]
