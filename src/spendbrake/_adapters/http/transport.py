"""What the hook on each HTTP client provides. With an async client, each method returns an awaitable."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from spendbrake._protocols import Form


class Response(ABC):
    """A response whose headers have arrived, and whose body has not been read."""

    status: int
    headers: Mapping[str, str]  # looked up by lowercase name

    @abstractmethod
    def chunks(self) -> Any:
        """The body with no compression, each piece as soon as it arrives: an iterator, or an async one. Not awaited."""

    @abstractmethod
    def close(self) -> Any:
        """Let go of the connection."""

    @abstractmethod
    def deliver(self, body: Any) -> Any:
        """The client's own response, as the caller would have got it, but that it reads `body`.

        That is `bytes`, once the response has been read and closed. Or it is a stream of bytes, to be read by `next`
        or `anext`. Closing the client's response must then call its `close()` or `aclose()`, or else its `drop()`,
        which never blocks. An error that it raises must reach the reader as it is.
        """

    @abstractmethod
    def untouched(self) -> Any:
        """The client's own response, for a body that we have no need to read."""


class Transport(ABC):
    """One request that a client is about to send."""

    method: str
    url: str
    headers: Mapping[str, str]  # by lowercase name
    body: bytes | None  # None where it is an upload, or a stream that can be read only once
    can_change = True  # False where it carries a signature that we cannot make again

    @property
    @abstractmethod
    def form(self) -> Form:
        """The fields of a multipart upload."""

    @abstractmethod
    def send(self, body: bytes | None = None) -> Any:
        """Send it, with this body in place of its own if one is given, and return the `Response`.

        It may be called several times. Whatever the status, it does not raise.
        """

    @abstractmethod
    def ask(self, url: str, body: bytes, seconds: float) -> Any:
        """Post other JSON to the same host, with the same credentials and this timeout. Returns the `Response`."""

    @abstractmethod
    def may_have_arrived(self, error: BaseException) -> bool:
        """False where this error from `send` shows that the request never reached the host. Not awaited."""
