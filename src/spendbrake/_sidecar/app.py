"""The sidecar's HTTP routes."""

from __future__ import annotations

import asyncio
import hmac
import logging
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from spendbrake._rules.accounts import DAY_SECONDS
from spendbrake._sidecar.otlp_json import JSON
from spendbrake._sidecar.otlp_protobuf import PROTOBUF
from spendbrake._sidecar.request import MOST_REQUEST_BYTES, Encoding, RefusedRequest, too_large
from spendbrake._sidecar.sidecar import Sidecar

log = logging.getLogger("spendbrake")

_ENCODINGS = {encoding.content_type: encoding for encoding in (PROTOBUF, JSON)}
_MOST_WAITING_BYTES = 2 * MOST_REQUEST_BYTES
_UPLOAD_SECONDS = 30
_PRUNE_PAUSE_SECONDS = 0.01
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_NEEDS_TOKEN = "Send the sidecar's token, as the header `Authorization: Bearer TOKEN`."

T = TypeVar("T")


def make_app(sidecar: Sidecar, token: str | None) -> Starlette:
    """An application that owns the sidecar, and closes it on shutdown."""
    routes = _Routes(sidecar, token)
    return Starlette(
        routes=[
            Route("/v1/traces", routes.traces, methods=["POST"]),
            Route("/metrics", routes.metrics),
            Route("/healthz", routes.health),
        ],
        lifespan=routes.lifespan,
    )


class _Routes:
    def __init__(self, sidecar: Sidecar, token: str | None) -> None:
        self._sidecar = sidecar
        self._token = token
        self._worker = ThreadPoolExecutor(max_workers=1)  # All work on the store takes its turn here.
        self._answers: Counter[int] = Counter()
        self._waiting_bytes = 0

    @asynccontextmanager
    async def lifespan(self, _app: Starlette) -> AsyncIterator[None]:
        pruning = asyncio.create_task(self._prune_daily())
        yield
        pruning.cancel()
        await self._in_turn(self._sidecar.close)
        self._worker.shutdown()

    async def traces(self, request: Request) -> Response:
        encoding = _ENCODINGS.get(request.headers.get("content-type", "").partition(";")[0].strip().lower())
        try:
            if not self._is_authorized(request):
                raise RefusedRequest(401, _NEEDS_TOKEN)
            if encoding is None:
                raise RefusedRequest(415, f"This Content-Type is not supported. Use {' or '.join(_ENCODINGS)}.")
            status, content = 200, await self._receive(request, encoding)
        except RefusedRequest as refusal:
            encoding = encoding or JSON
            status, content = refusal.status, encoding.status(str(refusal))
        self._answers[status] += 1
        return Response(content, status, _HEADERS_BY_STATUS.get(status), encoding.content_type)

    async def metrics(self, request: Request) -> Response:
        if not self._is_authorized(request):
            return PlainTextResponse(_NEEDS_TOKEN, 401, _HEADERS_BY_STATUS[401])
        return Response(await self._in_turn(self._sidecar.scrape, dict(self._answers)), media_type=_METRICS_TYPE)

    async def health(self, _request: Request) -> Response:
        if self._sidecar.healthy:
            return PlainTextResponse("ok\n")
        return PlainTextResponse("The store cannot be written.\n", 503)

    def _is_authorized(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return self._token is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self._token.encode())
        )

    async def _receive(self, request: Request, encoding: Encoding) -> bytes:
        if int(request.headers.get("content-length", 0)) > MOST_REQUEST_BYTES:
            raise too_large()
        body = bytearray()
        try:
            await self._upload(request, body)
            content_encoding = request.headers.get("content-encoding", "").lower()
            return await self._in_turn(lambda: self._sidecar.receive(bytes(body), encoding, content_encoding))
        finally:
            self._waiting_bytes -= len(body)

    async def _upload(self, request: Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._waiting_bytes += len(chunk)
                    if len(body) > MOST_REQUEST_BYTES:
                        raise too_large()
                    if self._waiting_bytes > _MOST_WAITING_BYTES:
                        raise RefusedRequest(503, "The sidecar is busy. Send this again in a moment.")
        except (TimeoutError, ClientDisconnect):
            # Not 408: OTLP senders would drop the spans for good.
            raise RefusedRequest(503, f"The body did not arrive within {_UPLOAD_SECONDS} s. Send it again.") from None

    async def _prune_daily(self) -> None:
        while True:
            steps = self._sidecar.prune()
            try:
                while await self._in_turn(next, steps, "done") != "done":
                    await asyncio.sleep(_PRUNE_PAUSE_SECONDS)
            except sqlite3.Error as error:
                log.error("Old rows cannot be removed from the store (%s). The next try is in a day.", error)
            await asyncio.sleep(DAY_SECONDS)

    async def _in_turn(self, work: Callable[..., T], *args: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, work, *args)
