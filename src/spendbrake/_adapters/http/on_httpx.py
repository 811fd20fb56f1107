"""The hook on httpx and httpx2. It sits below auth flows, redirects and event hooks, so it sees each attempt."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from types import ModuleType
from typing import Any

from spendbrake._adapters.hooks import require, wrap
from spendbrake._adapters.http.exchange import exchange, watches
from spendbrake._adapters.http.messages import (
    ChangedRequest,
    ClientTransport,
    Pairs,
    by_name,
    decoded,
    delivered_headers,
)
from spendbrake._adapters.http.transport import Response
from spendbrake._adapters.http.trio_bridge import exchange_under_trio
from spendbrake._adapters.http.unseen import in_hooked_client
from spendbrake._io import ASYNC, BLOCKING, complete, running_loop
from spendbrake._protocols import Form

_IN_PROCESS = {"ASGITransport", "WSGITransport", "_TestClientTransport"}  # The last is Starlette's.
_CLOSED = "The response was closed before its end."
_BEFORE_SENDING = (
    "ConnectError",
    "ConnectTimeout",
    "PoolTimeout",
    "ProxyError",
    "UnsupportedProtocol",
    "LocalProtocolError",
)


@cache  # `httpx2.alias_httpx()` gives one module both names.
def patch(httpx: ModuleType) -> None:
    def hook(original: Any) -> Any:
        def send(client: Any, request: Any) -> Any:
            in_hooked_client.set(True)
            try:
                if not _is_watched(client, request):
                    return original(client, request)
                return complete(exchange(BLOCKING, _Transport(httpx, partial(original, client), request)))
            finally:
                in_hooked_client.set(False)

        return send

    def async_hook(original: Any) -> Any:
        async def send(client: Any, request: Any) -> Any:
            in_hooked_client.set(True)
            try:
                if not _is_watched(client, request):
                    return await original(client, request)
                transport = _AsyncTransport(httpx, partial(original, client), request)
                return await (exchange(ASYNC, transport) if running_loop() else exchange_under_trio(transport))
            finally:
                in_hooked_client.set(False)

        return send

    for client in (httpx.Client, httpx.AsyncClient):
        require(client, "_send_single_request", "_transport_for_url")
    wrap(httpx.Client, "_send_single_request", hook)
    wrap(httpx.AsyncClient, "_send_single_request", async_hook)


def _is_watched(client: Any, request: Any) -> bool:
    url = request.url
    return watches(request.method, url.host, url.port, url.path) and _IN_PROCESS.isdisjoint(
        kind.__name__ for kind in type(client._transport_for_url(url)).__mro__
    )


class _Transport(ClientTransport):
    def __init__(self, httpx: ModuleType, send: Callable[[Any], Any], request: Any) -> None:
        stream = request.stream
        body = b"".join(stream) if isinstance(stream, httpx.ByteStream) else stream
        super().__init__(request.method, str(request.url), decoded(request.headers.raw), body)
        self.httpx = httpx
        self.request = request
        self.started = time.perf_counter()
        self._send = send

    @property
    def form(self) -> Form:
        if (fields := getattr(self.request.stream, "fields", None)) is None:
            return super().form
        return [(field.name, getattr(field, "value", None)) for field in fields]

    def transmit(self, changed: ChangedRequest | None) -> Any:
        return _Response(self, self._send(self._build(changed)))

    def never_left(self, error: BaseException) -> bool:
        return isinstance(error, tuple(getattr(self.httpx, name) for name in _BEFORE_SENDING))

    def _build(self, changed: ChangedRequest | None) -> Any:
        if changed is None:
            return self.request
        extensions = self.request.extensions
        if changed.seconds is not None:
            extensions = {**extensions, "timeout": self.httpx.Timeout(changed.seconds).as_dict()}
        url = self.request.url if changed.url == self.url else changed.url
        headers = _encoded(changed.headers)
        return self.httpx.Request(changed.method, url, headers=headers, content=changed.body, extensions=extensions)


class _AsyncTransport(_Transport):
    async def transmit(self, changed: ChangedRequest | None) -> Any:
        return _AsyncResponse(self, await self._send(self._build(changed)))


class _Response(Response):
    def __init__(self, transport: _Transport, response: Any) -> None:
        self.status = response.status_code
        self._pairs = decoded(response.headers.raw)
        self.headers = by_name(self._pairs)
        self._transport = transport
        self._response = response

    def chunks(self) -> Any:
        return self._response.iter_bytes()

    def close(self) -> Any:
        return self._response.close()

    def deliver(self, body: Any) -> Any:
        httpx, real = self._transport.httpx, self._response
        is_whole = isinstance(body, bytes)
        stream = httpx.ByteStream(body) if is_whole else _stream_class(httpx)(body, real)
        is_as_sent = is_whole and "content-encoding" not in self.headers
        response = httpx.Response(
            self.status,
            headers=real.headers if is_as_sent else _encoded(delivered_headers(self._pairs, body)),
            stream=stream,
            request=self._transport.request,
            extensions=real.extensions,
            default_encoding=real.default_encoding,
        )
        # Weakly, so that a response that is dropped unread lets go of its stream at once.
        stream.stop_clock = partial(_stop_clock, weakref.ref(response), self._transport.started)
        stream.stop_clock()
        return response

    def untouched(self) -> Any:
        self._response.request = self._transport.request
        return self._response


class _AsyncResponse(_Response):
    def chunks(self) -> Any:
        return self._response.aiter_bytes()

    def close(self) -> Any:
        return self._response.aclose()

    async def deliver(self, body: Any) -> Any:
        return super().deliver(body)

    async def untouched(self) -> Any:
        return super().untouched()


def _encoded(headers: Pairs) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def _stop_clock(reference: Callable[[], Any], started: float) -> None:
    if (response := reference()) is not None:
        response.elapsed = timedelta(seconds=time.perf_counter() - started)


class _Stream:
    stop_clock: Callable[[], None]
    read_error: type[Exception]

    def __init__(self, body: Any, real: Any) -> None:
        self._body, self._real = body, real

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return next(self._body)

    def __aiter__(self) -> Any:
        return self

    def __anext__(self) -> Any:
        return anext(self._body)

    def close(self) -> None:
        self.stop_clock()
        self._body.close(self.read_error(_CLOSED))

    async def aclose(self) -> None:
        self.stop_clock()
        await self._body.aclose(self.read_error(_CLOSED))
        await self._real.aclose()  # This wakes a task that is reading.


@cache
def _stream_class(httpx: ModuleType) -> Any:
    return type(
        "MeteredStream", (_Stream, httpx.SyncByteStream, httpx.AsyncByteStream), {"read_error": httpx.ReadError}
    )
