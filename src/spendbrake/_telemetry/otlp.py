"""The OTLP receiver that the environment names, and how to talk to it.

As OpenTelemetry's specification asks, a bad value is warned of and ignored: it never keeps a program from starting.
"""

from __future__ import annotations

import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from msgspec import Struct

from spendbrake._telemetry.spans import Value

_TRACES_PATH = "/v1/traces"
_DEFAULT_TIMEOUT_SECONDS = 10.0
_LONGEST_TIMEOUT_SECONDS = 30.0

T = TypeVar("T")
Warn = Callable[[str], None]
_Given = list[tuple[str, str]]  # the variables that give one setting, with their values; the first good one wins


class Receiver(Struct, frozen=True):
    url: SplitResult  # with no user name or password
    grpc: bool
    headers: dict[str, str]
    timeout_seconds: float
    compression: str
    certificate: str | None
    client_certificate: str | None
    client_key: str | None


def own_receiver(endpoint: str, headers: str | None, warn: Warn) -> Receiver | None:
    """The receiver at SPENDBRAKE_OTLP_ENDPOINT."""
    # Where the standard variables name another receiver, their headers are its credentials and stay with it.
    shared = all(other.rstrip("/") == endpoint.rstrip("/") for _, other in _standard("ENDPOINT")[:1])

    def lookup(setting: str) -> _Given:
        if setting == "HEADERS" and headers:
            return [("SPENDBRAKE_OTLP_HEADERS", headers)]
        return _standard(setting) if shared else []

    return _receiver("SPENDBRAKE_OTLP_ENDPOINT", endpoint, lookup, warn)


def standard_receiver(warn: Warn) -> Receiver | None:
    """The receiver that the OTEL_EXPORTER_OTLP_* variables name, unless OpenTelemetry's tracing is turned off."""
    if _variable("OTEL_SDK_DISABLED").lower() == "true" or _variable("OTEL_TRACES_EXPORTER").lower() == "none":
        return None
    # A bad endpoint does not give way to the next, which would be sent its headers.
    endpoints = _standard("ENDPOINT")
    return _receiver(*endpoints[0], _standard, warn) if endpoints else None


def resource_attributes(warn: Warn) -> dict[str, Value]:
    return dict(_first_good(_given("OTEL_RESOURCE_ATTRIBUTES"), _pairs, warn) or {})


def printable(url: SplitResult) -> str:
    """The URL without the parts that may hold a credential."""
    return _without_user(url)._replace(query="", fragment="").geturl()


def _receiver(variable: str, endpoint: str, lookup: Callable[[str], _Given], warn: Warn) -> Receiver | None:
    def read(setting: str, parse: Callable[[str], T]) -> T | None:
        return _first_good(lookup(setting), parse, warn)

    # Receivers of OTLP/HTTP take protobuf as well as JSON.
    grpc = read("PROTOCOL", partial(_choice, ("http/protobuf", "http/json", "grpc"))) == "grpc"
    if grpc and "://" not in endpoint:
        plain = read("INSECURE", partial(_choice, ("false", "true"))) == "true"
        endpoint = ("http://" if plain else "https://") + endpoint
    url = _first_good([(variable, endpoint)], _url, warn)
    if url is None:
        return None
    if not grpc and variable != "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT":
        url = url._replace(path=url.path.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH)
    headers = read("HEADERS", _headers) or {}
    if url.username is not None:
        user = unquote(f"{url.username}:{url.password or ''}")
        headers.setdefault("authorization", f"Basic {b64encode(user.encode()).decode()}")
    return Receiver(
        url=_without_user(url),
        grpc=grpc,
        headers=headers,
        timeout_seconds=read("TIMEOUT", _timeout) or _DEFAULT_TIMEOUT_SECONDS,
        compression=read("COMPRESSION", partial(_choice, ("none", "gzip", "deflate"))) or "none",
        certificate=read("CERTIFICATE", _file),
        client_certificate=read("CLIENT_CERTIFICATE", _file),
        client_key=read("CLIENT_KEY", _file),
    )


def _first_good(given: _Given, parse: Callable[[str], T], warn: Warn) -> T | None:
    for variable, value in given:
        try:
            return parse(value)
        except ValueError as error:
            warn(f"{variable} is ignored: {error}")
    return None


def _variable(name: str) -> str:
    return os.environ.get(name, "").encode(errors="replace").decode().strip()


def _given(*names: str) -> _Given:
    return [(name, value) for name in names if (value := _variable(name))]


def _standard(setting: str) -> _Given:
    return _given(f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}")


def _url(endpoint: str) -> SplitResult:
    try:
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    shown = endpoint.rpartition("@")[2].partition("?")[0]
    raise ValueError(f"{shown!r} is not an HTTP URL, so no spans are sent. Write it like http://127.0.0.1:4318.")


def _without_user(url: SplitResult) -> SplitResult:
    return url._replace(netloc=url.netloc.rpartition("@")[2])


def _choice(choices: Iterable[str], value: str) -> str:
    if value.lower() not in choices:
        raise ValueError(f"{value!r} is not known. Use one of: {', '.join(choices)}.")
    return value.lower()


def _timeout(value: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", value) or not float(value):
        raise ValueError(f"{value!r} is not a timeout. Give seconds, such as 10.")
    # Python's SDK reads seconds and the others milliseconds, so a shared value can be a thousand times too long.
    return min(float(value), _LONGEST_TIMEOUT_SECONDS)


def _file(path: str) -> str:
    if not os.access(path, os.R_OK) or not Path(path).is_file():
        raise ValueError(f"{path!r} is not a file that can be read. Give the path of a PEM file.")
    return path


def _pairs(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise ValueError("it has an item that is not name=value. Write it like a=1,b=2, with %2C for a comma.")
    return {unquote(key.strip()): unquote(value.strip()) for key, _, value in pairs}


def _headers(text: str) -> dict[str, str]:
    headers = {name.lower(): value for name, value in _pairs(text).items()}
    if not all(re.fullmatch(r"[a-z0-9_.-]+", name) and re.fullmatch(r"[ -~]*", headers[name]) for name in headers):
        raise ValueError("it has a header that HTTP cannot carry. Use printable ASCII, and no space in names.")
    return headers
