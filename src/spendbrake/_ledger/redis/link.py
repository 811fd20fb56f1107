"""Reaching the server that has a service's keys, through redis-py's client for one server, a Cluster or Sentinel."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

import hiredis
from redis import ConnectionPool, Redis, RedisCluster, Sentinel, exceptions
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from spendbrake._errors import LedgerError
from spendbrake._ledger.urls import printable

FORMAT = 1  # What was added since version 0.1 is in keys of its own, so the two can share a server.
TIMEOUT_SECONDS = 2.0

# In the order in which lua/common.lua reads them.
KEYS = (
    *("meta", "accounts", "expiries", "notes", "holds", "deadlines", "settled", "cursors", "replaced", "digests"),
    *("buckets", "left_out", "changes"),
)

Argument = str | bytes | int
T = TypeVar("T")

_REMEDIES: tuple[tuple[type[Exception], str], ...] = (
    (exceptions.AuthenticationError, "Check the user and password in the URL."),
    (exceptions.NoPermissionError, "Allow this user scripts, and the keys spendbrake:*."),
    (exceptions.OutOfMemoryError, "Raise the server's maxmemory, or keep the journal for fewer days."),
    (exceptions.ReadOnlyError, "Name the primary, not a replica."),
    (Exception, "Check that the server is running and healthy, and that this host can reach it."),
)


@cache
def _script(name: str) -> tuple[str, str]:
    """A script's SHA-1 and its source, with the files that its "-- uses" line names put in."""
    folder = Path(__file__).with_name("lua")
    flags, _, body = (folder / f"{name}.lua").read_text().partition("\n")
    uses = re.match("-- uses (.*)", body)
    shared = [(folder / f"{part}.lua").read_text() for part in ("common", *(uses[1].split() if uses else ()))]
    source = "\n".join([flags, *shared, body])
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source


class _Packer:
    """As redis-py's own, but hiredis is given no number: it crashes if a signal handler raises as it converts one."""

    def pack(self, command: str, *args: Argument) -> list[bytes]:
        texts = [str(arg) if isinstance(arg, int) else arg for arg in args]
        return [hiredis.pack_command((*command.split(), *texts))]  # type: ignore[arg-type]


class RedisLink:
    def __init__(self, url: str, service: str) -> None:
        self._options, self._sentinels = _parse(url)
        self.url = printable(url)
        self.prefix = f"spendbrake:{{{quote(service, safe='') or '%'}}}:"
        self._keys = tuple(f"{self.prefix}{name}".encode() for name in KEYS)
        self._identity = ""  # until the store has been checked on the newest connection
        self._client: Any = None
        self._pid = 0

    def identity(self) -> str:
        return self._using(lambda _: self._identity)

    def run(self, script: str, *args: Argument, keys: Sequence[str] = ()) -> Any:
        """Run a script, which is given all of the service's fixed keys and then these. It may be sent twice."""
        return self._using(lambda client: self._evaluate(client, script, args, keys))

    def command(self, *args: Argument) -> Any:
        """redis-py's reply to a command whose first argument is one of the service's keys."""
        return self._using(lambda client: client.execute_command(*args))

    def info(self) -> dict[str, Any]:
        return self._using(lambda client: _info(lambda: _owner(client, self._keys[0]).info()))

    def services(self) -> list[str]:
        """Those that have a journal."""

        def scan(client: Any) -> set[bytes]:
            servers = map(client.get_redis_connection, client.get_primaries()) if _is_cluster(client) else [client]
            return {key for server in servers for key in server.scan_iter("spendbrake:{*}:cursors", 5000)}

        names = [key.decode().removeprefix("spendbrake:{").removesuffix("}:cursors") for key in self._using(scan)]
        return sorted("" if name == "%" else unquote(name) for name in names)

    def close(self) -> None:
        client, self._client = self._client, None
        # Another thread may be using a connection. Those, and a Cluster's, close when the client is collected.
        if client is not None and self._pid == os.getpid() and not _is_cluster(client):
            client.connection_pool.disconnect(inuse_connections=False)

    def _using(self, work: Callable[[Any], T]) -> T:
        try:
            # A child makes its own client, with its own sockets, and locks that suit gevent if that has come since.
            if (client := self._client) is None or self._pid != os.getpid():
                client = self._client = self._connect()
                self._pid = os.getpid()
            if not self._identity:
                self._greet(client)
            return work(client)
        except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
            raise self._failure(error) from None
        except (KeyboardInterrupt, SystemExit):
            self._client = None  # Its pool may have been left locked.
            raise

    def _connect(self) -> Any:
        options: dict[str, Any] = {
            **self._options,
            "redis_connect_func": self._check_server,
            "command_packer": _Packer(),
        }
        if self._sentinels is None:
            client: Any = Redis(connection_pool=ConnectionPool(**options))
            try:
                client.execute_command("CLUSTER", "SLOTS")
            except exceptions.ResponseError:
                return client
            client.connection_pool.disconnect()
        if options.pop("connection_class", None):
            options["ssl"] = True
        if self._sentinels is None:
            options.pop("db", None)
            # A later try asks the other nodes who has the slot now. The node in the URL need not be up by then.
            options.update(retry=Retry(NoBackoff(), 2), require_full_coverage=False)
            return RedisCluster(**options)
        (name, addresses), password = self._sentinels, options.pop("sentinel_password", None)
        shared = {key: value for key, value in options.items() if key.startswith(("socket_", "ssl", "retry"))}
        del options["host"], options["port"]
        return Sentinel(addresses, sentinel_kwargs={**shared, "password": password}).master_for(name, **options)

    def _evaluate(self, client: Any, script: str, args: Sequence[Argument], keys: Sequence[str] = ()) -> Any:
        digest, source = _script(script)
        rest = (len(self._keys) + len(keys), *self._keys, *keys, *args)
        try:
            return client.execute_command("EVALSHA", digest, *rest)
        except exceptions.NoScriptError:
            return client.execute_command("EVAL", source, *rest)

    def _check_server(self, connection: Any) -> None:
        """Refuse a server that cannot be trusted with totals. Every new connection asks again."""

        def ask() -> dict[str, Any]:
            connection.send_command("INFO")
            return dict(re.findall(r"^(\w+):(.*)\r$", connection.read_response().decode("latin-1"), re.MULTILINE))

        connection.on_connect()
        self._identity = ""
        info = _info(ask)
        version, policy = info.get("redis_version", "7"), info.get("maxmemory_policy", "")
        problem = ""
        if int(version.partition(".")[0]) < 7:
            problem = f"is Redis {version}. Use Redis 7 or later, or Valkey."
        elif policy.startswith("allkeys"):  # The volatile policies choose only keys with a time to live.
            problem = (
                f"has maxmemory-policy {policy}, which could drop totals. "
                "Set it to noeviction, or use a server that is not a cache."
            )
        if problem:
            connection.disconnect()
            raise LedgerError(f"The ledger {self.url} {problem}")

    def _greet(self, client: Any) -> None:
        found = self._evaluate(client, "greet", (FORMAT, os.urandom(16).hex()))
        if not found:
            raise LedgerError(
                f"The keys {self.prefix}* in {self.url} are damaged or belong to another program. "
                "Restore them from a backup, or name another service or server."
            )
        if len(found) == 1:
            raise LedgerError(
                f"The ledger {self.url} has format {found[0].decode(errors='replace')}, and this spendbrake reads "
                f"format {FORMAT}. Upgrade spendbrake, or name another service or server."
            )
        self._identity = found[1].decode()

    def _failure(self, error: Exception) -> LedgerError:
        cause = str(error).rstrip(".")
        if password := self._options.get("password"):
            cause = cause.replace(f"'{password}'", "'***'")  # A server that lacks a command quotes its arguments.
        remedy = next(remedy for kind, remedy in _REMEDIES if isinstance(error, kind))
        return LedgerError(f"The ledger {self.url} cannot be used: {cause}. {remedy}")


def _is_cluster(client: object) -> bool:
    return isinstance(client, RedisCluster)


def _owner(client: Any, key: bytes) -> Any:
    return client.get_redis_connection(client.get_node_from_key(key)) if _is_cluster(client) else client


def _info(ask: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return ask()
    except exceptions.ResponseError:  # Some hosted servers do not let us ask.
        return {}


def _parse(url: str) -> tuple[dict[str, Any], tuple[str, list[tuple[str, int]]] | None]:
    """A connection's options, and for Sentinel the primary's name and the sentinels' addresses.

    The error shows only the scheme, as a malformed URL may have a password anywhere.
    """
    scheme = url.partition(":")[0]
    with suppress(ValueError, TypeError, exceptions.RedisError):
        sentinels = None
        if found := re.fullmatch(r"(rediss?)\+sentinel://([^/]*@)?([^/@]+)/([^/?]+)(.*)", url):
            places = [urlsplit(f"//{place}") for place in found[3].split(",")]
            sentinels = unquote(found[4]), [(place.hostname or "", place.port or 26379) for place in places]
            url = f"{found[1]}://{found[2] or ''}primary{found[5]}"
        parts = urlsplit(url)
        if parts.hostname and re.fullmatch(r"/?\d*", parts.path) and "@" not in parts.query + parts.fragment:
            options: dict[str, Any] = {
                "port": 6379,
                "socket_timeout": TIMEOUT_SECONDS,
                "max_connections": 2**31,
                **parse_url(url),  # type: ignore[no-untyped-call]
                "protocol": 2,
                "decode_responses": False,
                "retry": Retry(NoBackoff(), 1, (exceptions.ConnectionError,)),  # A call that times out is not repeated.
            }
            options.setdefault("socket_connect_timeout", options["socket_timeout"])
            checked = {key: value for key, value in options.items() if not (sentinels and key == "sentinel_password")}
            ConnectionPool(**checked).make_connection()  # which does not connect, and refuses an unknown option
            return options, sentinels
    place = "sentinel-1:26379,sentinel-2:26379/primary" if "sentinel" in scheme else "host:6379"
    raise LedgerError(
        f"The ledger's {scheme}:// URL is malformed or has an unknown option. "
        f"Write {scheme}://user:password@{place}/0?socket_timeout=2, with the password percent-encoded."
    )
