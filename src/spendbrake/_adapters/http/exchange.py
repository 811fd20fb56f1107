"""One paid HTTP request, from admission to settlement, whichever client sends it."""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from spendbrake._adapters.http.changes import (
    Host,
    Hosts,
    RequestChange,
    blames_the_caller,
    blames_the_limit,
    smaller_changes,
)
from spendbrake._adapters.http.transport import Response, Transport
from spendbrake._calls.call import Late
from spendbrake._calls.caller import Caller, current_caller, new_caller
from spendbrake._calls.forecast import load_catalogue
from spendbrake._calls.meter import Meter, installed, open_meters, with_request_prices
from spendbrake._calls.model_call import ModelCall
from spendbrake._calls.stream import Stream
from spendbrake._errors import UnknownPrice, unretried
from spendbrake._io import BLOCKING, END, IO
from spendbrake._protocols import PaidRequest, WireReply, describe, job_in, may_be_paid, priced_request

log = logging.getLogger("spendbrake")

_DISLIKED = (400, 413, 422)
_GATEWAY_TIMEOUTS = (504, 524)  # The proxy gave up, and the model behind it may have carried on.
_NO_SUCH_ROUTE = (400, 401, 403, 404, 405, 422, 501)
_COUNT_SECONDS = 5
_ESTIMATE_MARGIN = 1.25  # before a stream is taken to have passed a limit that its host may be obeying
_MOST_JOBS = 4096

_has_the_request: ContextVar[bool] = ContextVar("spendbrake_has_the_request", default=False)
_hosts: WeakKeyDictionary[Meter, Hosts] = WeakKeyDictionary()
_jobs: dict[str, Exchange] = {}  # background responses that are charged their worst case until they are read


def watches(method: str, host: str, port: int | None, path: str) -> bool:
    """Whether a request may be paid for, and a brake applies to it."""
    if _jobs and job_in(method, path) in _jobs:
        return not _has_the_request.get()
    if not (may_be_paid(method, host, path) or (with_request_prices and _has_a_price(host, port, path))):
        return False
    if _has_the_request.get() or not open_meters:  # One client can run over another.
        return False
    return bool(installed or ((caller := current_caller()) and caller.meters))


async def exchange(io: IO, transport: Transport) -> Any:
    """Send the request, and return the client's own response."""
    if _jobs and (job := _jobs.get(job_id := job_in(transport.method, urlsplit(transport.url).path))):
        return await job.read_job(io, transport, job_id)
    caller = (current_caller() or new_caller()).pinned()
    await load_catalogue(io)
    if caller.meters and (paid := _described(transport, caller)):
        return await Exchange(io, transport, caller, paid).run()
    return await io.result((await _sent(io, transport.send)).untouched())


class _CutReply(NamedTuple):
    """A reply that ended at a limit which we had lowered for its host."""

    response: Response
    body: bytes
    limit: int


class Exchange:
    def __init__(self, io: IO, transport: Transport, caller: Caller, paid: PaidRequest) -> None:
        self._io, self._transport, self._paid = io, transport, paid
        request = paid.request
        self._host = _hosts.setdefault(caller.meters[0], Hosts())[request.url, request.deployment, request.model]
        self._fields = self._host.fields(paid.limit_fields) if transport.can_change else []
        if request.boundable and not self._fields:
            request = replace(request, boundable=False)
        counter = partial(_count, transport, paid, self._host)
        self._call = ModelCall(caller, request, paid.prompt, on_the_wire=True, counter=counter)
        can_be_ended = self._fields or (request.streams and self._call.forecast.is_chat)
        self._call.must_fit_whole = not can_be_ended and bool(request.longest_reply)
        self._change = RequestChange()
        self._cut: _CutReply | None = None

    async def run(self) -> Any:
        while True:
            call = self._call
            try:
                await call.admit(self._io)
                response, body = await self._attempt()
                if isinstance(body, Stream) or not call.was_cut:
                    return await self._io.result(response.untouched() if body is None else response.deliver(body))
            except BaseException as error:
                await call.fail(self._io, error)
                raise
            if call.sent_limit and call.sent_limit != call.limit and body:
                self._cut = _CutReply(response, body, call.sent_limit)
            self._call = await call.repeat(self._io)

    async def read_job(self, io: IO, transport: Transport, job_id: str) -> Any:
        """Pass on a request that reads this background response, and charge its true cost once that shows."""
        response = await _sent(io, transport.send)
        if response.status != 200:
            return await io.result(response.untouched())
        reader = self._paid.reader(response.headers, False)
        call, reader.job = self._call, job_id
        if reader.streams:
            if _jobs.pop(job_id, None) is None:  # Another request is reading it.
                return await io.result(response.untouched())
            call.reopen(reader)
            source = _Body(io, response, reader, partial(call.finish, io), self._learn)
            return await io.result(response.deliver(Stream(io, call, source, math.inf)))
        reader.read(body := b"".join(await _read(io, response)))
        has_ended = reader.usage(0) is not None or (reader.refused and reader.finished)
        if has_ended and _jobs.pop(job_id, None) is not None:
            call.reopen(reader)
            await call.finish(io)
            if call.was_cut:
                raise await io.run(call.halt_for_reply)
        return await io.result(response.deliver(body))

    async def _attempt(self) -> tuple[Response, bytes | Stream | None]:
        """Send it, with smaller changes for as long as the host refuses them. A body of None is left unread."""
        io, call, host = self._io, self._call, self._host
        if host.prefers_no_limit:
            await io.run(call.enlarge)
        first = self._first_change()
        response, body, refusal = await self._try(first)
        if refusal is not None:
            shortest = self._cut.limit + 1 if self._cut else call.request.least_reply_limit
            tried = {first}
            for change in smaller_changes(first, host, self._fields, refusal, shortest, call.forecast.size.tight):
                if change.limit is None and call.limit is not None:
                    await io.run(call.enlarge)
                if change not in tried and (change.limit or call.limit is None):
                    tried.add(change)
                    *answer, refused_again = await self._try(change)
                    if refused_again is None:
                        response, body = answer
                        break
            else:
                return await self._give_up(first, response, body, refusal)
        if response.status < 300:
            host.note_success(first, self._change, refusal or "", call.forecast.size.likely)
        return response, body

    def _first_change(self) -> RequestChange:
        call, host = self._call, self._host
        limit = call.limit if self._fields else None
        if limit is not None:
            limit = int(min(limit, host.highest_limit(call.forecast.size.likely)))
        elif len(self._paid.limit_fields) > 1 and self._fields and call.is_capped:
            limit = call.request.reply_limit  # The hold rests on the caller's limit, which must have a name that works.
        asks_for_usage = self._paid.hides_usage and self._transport.can_change and host.gives_usage is not False
        return RequestChange(self._fields[0] if self._fields else "", limit, asks_for_usage)

    async def _try(self, change: RequestChange) -> tuple[Response, Any, str | None]:
        """The response, its body, and the host's words if it refused a request that we had changed."""
        io, call, transport = self._io, self._call, self._transport
        self._change = change
        limit = None if change.limit is None else (change.field, change.limit)
        changed = self._paid.body(limit, change.asks_for_usage)
        is_ours = change.limit not in (call.request.reply_limit, self._host.stated_maximum)
        call.sent_limit, call.reply = change.limit if is_ours else None, None
        try:
            response = await call.before_deadline(io, _sent(io, transport.send, changed))
        except Exception as error:
            if isinstance(error, Late) or transport.may_have_arrived(error):
                await call.settle_unfinished(io, type(error).__name__)
            else:
                await call.settle_refused(io, type(error).__name__)
            raise
        if response.status < 300:
            return await self._receive(response)
        if response.status in _DISLIKED and changed is not None:
            body = b"".join(await _read(io, response))
            return response, body, body[:4000].decode(errors="replace")
        settle = call.settle_unfinished if response.status in _GATEWAY_TIMEOUTS else call.settle_refused
        await settle(io, str(response.status))
        return response, None, None

    async def _receive(self, response: Response) -> tuple[Response, Any, str | None]:
        io, call, change, host = self._io, self._call, self._change, self._host
        reader = call.reply = self._paid.reader(response.headers, change.asks_for_usage)
        if not reader.streams:
            reader.read(body := b"".join(await call.before_deadline(io, _read(io, response))))
            await call.finish(io)
            self._learn()
            return response, body, None
        source, opening = _Body(io, response, reader, partial(call.finish, io), self._learn), []
        is_proven = (change.limit is None or host.field) and (not change.asks_for_usage or host.gives_usage)
        if not is_proven:  # Some hosts refuse a request in the first event of a stream.
            first = await call.before_deadline(io, source.next())
            if first is not END and (refusal := self._refusal_in(first, response)):
                return response, b"".join([first, *await _read(io, response, source.pieces)]), refusal
            opening = [first]
        if change.limit is None or not call.request.boundable:
            cut_past = 1.0
        else:
            cut_past = math.inf if host.obeys or len(self._paid.limit_fields) == 1 else _ESTIMATE_MARGIN
        return response, Stream(io, call, source, cut_past, opening), None

    def _refusal_in(self, first: bytes, response: Response) -> str | None:
        probe: WireReply = self._paid.reader(response.headers, self._change.asks_for_usage)
        probe.feed(first)
        probe.rest()
        text = first[:4000].decode(errors="replace")
        return text if probe.refused and "overloaded" not in text.lower() else None

    async def _give_up(self, first: RequestChange, response: Response, body: Any, refusal: str) -> tuple[Response, Any]:
        """No change worked. Mostly the fault is in the request itself, and the caller gets the host's answer."""
        io, call = self._io, self._call
        call.reply = None
        await call.settle_refused(io, str(response.status))
        if self._cut:  # The host allows no longer reply, so it would have cut that one with no brake too.
            return self._cut.response, self._cut.body
        may_take_no_limit = len(self._paid.limit_fields) > 1 and not self._host.field
        is_our_doing = blames_the_limit(refusal) or (
            may_take_no_limit and not blames_the_caller(refusal, self._transport.body or b"{}")
        )
        if first.limit and call.limit and not call.request.reply_limit and is_our_doing:
            why = f"the host answered {response.status} to every reply limit, and an unlimited reply does not fit"
            halt = await io.run(call.halt_for_reply, why)
            halt.add_note(f"The host said: {refusal[:500]!r}")
            raise halt
        return response, body

    def _learn(self) -> None:
        call, change, host = self._call, self._change, self._host
        if call.reply and call.reply.job:
            if len(_jobs) >= _MOST_JOBS:
                _jobs.pop(next(iter(_jobs)), None)
            _jobs[call.reply.job] = self
        elif change.limit and call.request.boundable:
            if call.written > 1.1 * change.limit + 16 or (call.stopped and len(self._fields) > 1):
                host.ignored, host.obeys = host.ignored | {change.field}, False
            elif call.written == change.limit:
                host.obeys = True
            if call.was_cut and change.limit == host.ceiling:
                host.ceiling = None


async def _count(transport: Transport, paid: PaidRequest, host: Host, io: IO) -> int | None:
    """Not a method: its call would then refer to its exchange, and leave the prompt to the garbage collector."""
    asking = host.counts_tokens and transport.can_change and paid.counting_request()
    if asking:
        with suppress(Exception):  # The estimate will do.
            response = await _sent(io, transport.ask, *asking, _COUNT_SECONDS)
            body = b"".join(await _read(io, response))
            tokens = paid.counted_tokens(body) if response.status == 200 else None
            host.counts_tokens = bool(tokens) or response.status not in (200, *_NO_SUCH_ROUTE)
            return tokens
    return None


class _Body:
    """A streamed response, as a `Stream` reads it."""

    def __init__(
        self,
        io: IO,
        response: Response,
        reader: WireReply,
        finish: Callable[[], Awaitable[None]],
        learn: Callable[[], None],
    ) -> None:
        self._io, self._response, self._reader, self._finish, self._learn = io, response, reader, finish, learn
        self.pieces = response.chunks()
        self.feed = reader.feed

    @property
    def complete(self) -> bool:
        return self._reader.complete

    def next(self) -> Awaitable[Any]:
        return self._io.next(self.pieces)

    def rest(self) -> bytes:
        rest = self._reader.rest()
        if self._reader.job:  # Its reader may leave, and read the job later.
            self._learn()
        return rest

    async def finish(self) -> None:
        await self._finish()
        self._learn()

    async def close(self) -> None:
        await self._io.result(self._response.close())


def _has_a_price(host: str, port: int | None, path: str) -> bool:
    return any(meter.prices.book.charges_for(host, port, path) for meter in list(with_request_prices))


def _described(transport: Transport, caller: Caller) -> PaidRequest | None:
    try:
        form = transport.form if transport.body is None else ()
        paid = describe(transport.method, transport.url, transport.headers, transport.body, form)
    except Exception as error:
        host = urlsplit(transport.url).hostname or ""
        cause = str(error) if type(error) is ValueError else type(error).__name__  # Only ours never quote the body.
        if any(meter.can_halt for meter in caller.all_meters()):
            raise unretried(UnknownPrice, host, "", cause) from error
        log.error("A paid request to %s could not be read (%s), and is not counted.", host, cause)
        return None
    if paid is None and with_request_prices:
        url = urlsplit(transport.url)
        where = url.hostname or "", url.port, unquote(url.path)
        if any(meter.prices.book.charges_for(*where) for meter in caller.all_meters()):
            return priced_request(transport.url)
    return paid


def _sent(io: IO, send: Callable[..., Any], *args: Any) -> Awaitable[Response]:
    return io.call_with(_has_the_request, True, partial(send, *args))


async def _read(io: IO, response: Response, pieces: Any = None) -> list[bytes]:
    try:
        pieces = response.chunks() if pieces is None else pieces
        return list(pieces) if io is BLOCKING else [piece async for piece in pieces]
    finally:
        await io.result(response.close())
