"""Noticing a connection to a provider that none of our hooks made, such as one by urllib or a websocket.

What goes over it cannot be metered. So it is logged once, and noted in the ledger for `run` and `doctor` to show.
"""

from __future__ import annotations

import logging
import re
from contextvars import ContextVar
from types import ModuleType
from typing import Any
from weakref import WeakSet

from spendbrake._adapters.hooks import wrap
from spendbrake._io import in_background, running_loop
from spendbrake._ledger import Ledger
from spendbrake._rules.connections import explain, note

log = logging.getLogger("spendbrake")

in_hooked_client: ContextVar[bool] = ContextVar("spendbrake_in_hooked_client", default=False)
ledgers: WeakSet[Ledger] = WeakSet()  # those of the open brakes

# Only hosts that serve little but paid requests.
_PROVIDER = re.compile(
    r"""
    ([\w-]+\.)?api\.(openai|anthropic|cohere|deepseek|groq|tavily|voyageai|search\.brave)\.com
    | api\.(cerebras|cohere|exa|fireworks|mistral|moonshot|perplexity|together|x|z)\.ai
    | api\.together\.xyz | openrouter\.ai | open\.bigmodel\.cn
    | (generativelanguage|([\w-]+-)?aiplatform)\.googleapis\.com
    | bedrock-(runtime|mantle)[\w.-]*\.(amazonaws\.com|api\.aws)
    | [\w-]+\.(openai|services\.ai)\.azure\.com
    """,
    re.VERBOSE | re.IGNORECASE,
)
_logged: set[str] = set()


def notice(host: object) -> None:
    if not ledgers or in_hooked_client.get() or not isinstance(host, str) or not _PROVIDER.fullmatch(host):
        return
    if (host := host.lower()) not in _logged:
        _logged.add(host)
        log.warning("%s", explain(host))
        for ledger in list(ledgers):
            in_background(note, ledger, host) if running_loop() else note(ledger, host)


def watch_socket(socket: ModuleType) -> None:
    def hook(original: Any) -> Any:
        def create_connection(address: Any, *args: Any, **options: Any) -> Any:
            notice(address[0])
            return original(address, *args, **options)

        return create_connection

    wrap(socket, "create_connection", hook)


def watch_asyncio(events: ModuleType) -> None:
    def hook(original: Any) -> Any:
        async def create_connection(loop: Any, protocol_factory: Any, host: Any = None, *args: Any, **more: Any) -> Any:
            notice(host)
            return await original(loop, protocol_factory, host, *args, **more)

        return create_connection

    wrap(events.BaseEventLoop, "create_connection", hook)


def watch_tls(ssl: ModuleType) -> None:
    """TLS names its host however the socket was made: by hand, by uvloop, or through a proxy."""

    def hook(original: Any) -> Any:
        def start(*args: Any, **options: Any) -> Any:
            notice(options.get("server_hostname"))
            return original(*args, **options)

        return start

    wrap(ssl.SSLContext, "wrap_socket", hook)
    wrap(ssl.SSLContext, "wrap_bio", hook)
