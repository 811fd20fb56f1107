"""What is the same in every HTTP client: the headers of a request that we change, and of a response that we read."""

from __future__ import annotations

import io
import re
from abc import abstractmethod
from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any, NamedTuple

from spendbrake._adapters.http import sigv4
from spendbrake._adapters.http.transport import Transport
from spendbrake._protocols import Form

Pairs = list[tuple[str, str]]

_VOUCH_FOR_THE_BODY = ("content-md5", "content-digest", "digest", "x-content-sha256", "signature", "x-signature")
_FRAMING = ("content-length", "transfer-encoding")
_OF_ONE_REQUEST = ("accept", "content-type", "idempotency-key")
_JSON = [("Accept", "application/json"), ("Content-Type", "application/json")]
_FORM_FIELD = re.compile(rb'form-data; name="([^"]+)"\r\n\r\n(.{0,1000}?)\r\n--', re.DOTALL)
_FILE = re.compile(rb'form-data; name="([^"]+)"; filename')
_MOCKS = ("vcr", "respx", "pytest_socket", "pytest_httpx")


class ChangedRequest(NamedTuple):
    """A request to send in place of the caller's, whose own object stays as it is."""

    method: str
    url: str
    headers: Pairs
    body: bytes
    seconds: float | None  # None keeps the caller's timeout.


class ClientTransport(Transport):
    """A transport but for the two things that only its client knows: how to send, and what its errors mean."""

    def __init__(self, method: str, url: str, headers: Pairs, body: object) -> None:
        self.method = method
        self.url = url
        self._pairs = headers
        self.headers = named = by_name(headers)
        self._bytes = _in_memory(body) if named.get("content-encoding", "identity") == "identity" else None
        self._is_form = named.get("content-type", "").startswith("multipart/")
        self.body = None if self._is_form else self._bytes
        is_signed = sigv4.is_signed(url, named)
        self._signer = sigv4.signer_of(named) if is_signed else None
        self.can_change = named.keys().isdisjoint(_VOUCH_FOR_THE_BODY) and not (is_signed and self._signer is None)

    @abstractmethod
    def transmit(self, changed: ChangedRequest | None) -> Any:
        """Send this, or else the caller's own request, and return the `Response`."""

    @abstractmethod
    def never_left(self, error: BaseException) -> bool:
        """Whether the client raises this only before it has sent a request."""

    @property
    def form(self) -> Form:
        data = (self._is_form and self._bytes) or b""
        return [*decoded(_FORM_FIELD.findall(data)), *((name.decode("latin-1"), None) for name in _FILE.findall(data))]

    def send(self, body: bytes | None = None) -> Any:
        return self.transmit(None if body is None else self._change(self.method, self.url, self._pairs, body, None))

    def ask(self, url: str, body: bytes, seconds: float) -> Any:
        return self.transmit(self._change("POST", url, _without(self._pairs, _OF_ONE_REQUEST) + _JSON, body, seconds))

    def may_have_arrived(self, error: BaseException) -> bool:
        return not (self.never_left(error) or type(error).__module__.partition(".")[0] in _MOCKS)

    def _change(self, method: str, url: str, headers: Pairs, body: bytes, seconds: float | None) -> ChangedRequest:
        headers = [*_without(headers, _FRAMING), ("Content-Length", str(len(body)))]
        if self._signer is not None:
            signed = sigv4.sign_again(self._signer, method, url, headers, body)
            headers = _without(headers, [name.lower() for name, _ in signed]) + signed
        return ChangedRequest(method, url, headers, body, seconds)


def decoded(pairs: Iterable[tuple[bytes, bytes]]) -> Pairs:
    texts = map(bytes.decode, chain.from_iterable(pairs), repeat("latin-1"))
    return list(zip(texts, texts, strict=True))


def by_name(headers: Pairs) -> dict[str, str]:
    return {name.lower(): value for name, value in headers}


def delivered_headers(headers: Iterable[tuple[str, str]], body: object) -> Pairs:
    """A response's headers, made true of the body that we deliver, which is not compressed."""
    pairs = _without(headers, ["content-encoding"])
    if not isinstance(body, bytes):
        return _without(pairs, ["content-length"])
    return [(name, str(len(body)) if name.lower() == "content-length" else value) for name, value in pairs]


def _without(headers: Iterable[tuple[str, str]], names: Iterable[str]) -> Pairs:
    return [(name, value) for name, value in headers if name.lower() not in names]


def _in_memory(body: object) -> bytes | None:
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, io.BytesIO):
        return body.getvalue()[body.tell() :]
    return b"" if body is None else None
