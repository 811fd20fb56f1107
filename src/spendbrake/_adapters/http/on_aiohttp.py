"""The hook on aiohttp. It sits above the session's own timeout, which a wait for room must not use up."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

from spendbrake._adapters.hooks import require, wrap
from spendbrake._adapters.http.exchange import exchange, watches
from spendbrake._adapters.http.messages import ChangedRequest, ClientTransport, Pairs, delivered_headers
from spendbrake._adapters.http.transport import Response
from spendbrake._adapters.http.unseen import in_hooked_client, notice
from spendbrake._io import ASYNC
from spendbrake._protocols import Form


def patch(aiohttp: ModuleType) -> None:
    def hook(original: Any) -> Any:
        async def request(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
            try:
                url = session._build_url(str_or_url)
                port = None if url.is_default_port() else url.port
            except ValueError:
                url = None  # aiohttp has its own error for this.
            in_hooked_client.set(True)
            try:
                if url is None or not watches(method.upper(), url.host or "", port, url.path):
                    return await original(session, method, str_or_url, **options)
                transport = _Transport(aiohttp, partial(original, session), session, method.upper(), url, options)
                return await _checked(await exchange(ASYNC, transport), session, options.get("raise_for_status"))
            finally:
                in_hooked_client.set(False)

        return request

    def websocket_hook(original: Any) -> Any:
        def ws_connect(session: Any, url: Any, **options: Any) -> Any:
            with suppress(ValueError):
                notice(session._build_url(url).host)
            return original(session, url, **options)

        return ws_connect

    require(aiohttp.ClientSession, "_build_url", "_prepare_headers")
    require(aiohttp.StreamReader, "_wait")
    wrap(aiohttp.ClientSession, "_request", hook)
    wrap(aiohttp.ClientSession, "ws_connect", websocket_hook)


async def _checked(response: Any, session: Any, check: Any) -> Any:
    """Apply the caller's `raise_for_status`, which our own attempts go without."""
    check = session._raise_for_status if check is None else check
    try:
        if callable(check):
            await check(response)
        elif check:
            response.raise_for_status()
    except BaseException:
        response.close()
        raise
    return response


class _Transport(ClientTransport):
    def __init__(
        self, aiohttp: Any, send: Callable[..., Any], session: Any, method: str, url: Any, options: dict[str, Any]
    ) -> None:
        headers, body = session._prepare_headers(options.get("headers")), options.get("data")
        if body is None and options.get("json") is not None:
            body = (getattr(session, "_json_serialize_bytes", None) or session._json_serialize)(options["json"])
            headers.setdefault("Content-Type", "application/json")
        elif isinstance(body, aiohttp.BytesPayload):
            headers.setdefault("Content-Type", body.content_type)
            body = body._value
        query = url.with_query(options.get("params") or None).query
        self._url = url.with_query([*url.query.items(), *query.items()]) if query else url
        super().__init__(method, str(self._url), list(headers.items()), body)
        self._aiohttp = aiohttp
        self._send = send
        self._options = {**options, "params": None, "raise_for_status": False, "auto_decompress": True}
        wanted = options.get("auto_decompress")
        self._expects_compression = not (session.auto_decompress if wanted is None else wanted)

    @property
    def form(self) -> Form:
        if not isinstance(data := self._options.get("data"), self._aiohttp.FormData):
            return super().form
        return [(named["name"], value) for named, _, value in data._fields]

    async def transmit(self, changed: ChangedRequest | None) -> Any:
        method, url, options = self.method, self._url, self._options
        if changed is not None:
            method, url = changed.method, type(url)(changed.url, encoded=True)
            options = {**options, "headers": changed.headers, "data": changed.body, "json": None, "chunked": None}
            if changed.seconds is not None:
                options["timeout"] = self._aiohttp.ClientTimeout(total=changed.seconds)
        return _Response(self._aiohttp, await self._send(method, url, **options), self._expects_compression)

    def never_left(self, error: BaseException) -> bool:
        aiohttp = self._aiohttp
        timeout = getattr(aiohttp, "ConnectionTimeoutError", ())  # new in 3.10
        return isinstance(error, (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, timeout, ValueError))


class _Response(Response):
    def __init__(self, aiohttp: ModuleType, response: Any, expects_compression: bool) -> None:
        self.status = response.status
        self.headers = response.headers
        self._aiohttp = aiohttp
        self._response = response
        self._expects_compression = expects_compression

    def chunks(self) -> Any:
        return self._response.content.iter_any()

    async def close(self) -> None:
        self._response.close()  # A connection whose response was read is back in the pool already.

    async def deliver(self, body: Any) -> Any:
        # A copy, so that the connection stays ours to close.
        response = copy.copy(self._response)
        response._connection, response._released, response._closed = None, False, isinstance(body, bytes)
        response.content = _reader_class(self._aiohttp)(body, self._response)
        return _with_headers(response, delivered_headers(self.headers.items(), body))

    async def untouched(self) -> Any:
        if self._expects_compression and "Content-Encoding" in self.headers:
            return _with_headers(self._response, delivered_headers(self.headers.items(), None))
        return self._response


def _with_headers(response: Any, headers: Pairs) -> Any:
    changed = response.headers.copy()
    changed.clear()
    changed.extend(headers)
    response._headers, response._cache = type(response.headers)(changed), {}
    response._raw_headers = tuple((name.encode(), text.encode(errors="surrogateescape")) for name, text in headers)
    return response


class _NoSocket:
    """A reader tells its socket when to pause. Ours takes a chunk only when it is asked for one."""

    _reading_paused = False

    def pause_reading(self, *_: Any, **__: Any) -> None:
        pass

    resume_reading = pause_reading


@cache
def _reader_class(aiohttp: Any) -> Any:
    class MeteredReader(aiohttp.StreamReader):  # type: ignore[misc]
        def __init__(self, body: Any, real: Any) -> None:
            super().__init__(_NoSocket(), real.content.get_read_buffer_limits()[0])
            self._body, self._real = body, real
            if isinstance(body, bytes):
                self.feed_data(body)
                self.feed_eof()

        async def _wait(self, func_name: str) -> None:
            try:
                chunk = await anext(self._body, None)
            except Exception as error:
                super().set_exception(error)
                raise
            self.feed_eof() if chunk is None else self.feed_data(chunk)

        def set_exception(self, *args: Any) -> None:
            """This is how a response says that it was closed or released, and it cannot wait."""
            super().set_exception(*args)
            if not self.is_eof():
                self._body.drop()
                self._real.close()  # Otherwise the host goes on writing, and billing.

    return MeteredReader
