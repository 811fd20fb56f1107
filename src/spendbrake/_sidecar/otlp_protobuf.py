"""OTLP's binary encoding.

The envelope is walked here, and only the parts in it go to protobuf. Parsed whole, one span with bad UTF-8 would fail
its batch, and a few megabytes of empty messages would take gigabytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spendbrake._sidecar.request import (
    MOST_ATTRIBUTES,
    MOST_PART_BYTES,
    MOST_SPANS,
    Attributes,
    Encoding,
    ScopeSpans,
    too_large,
)
from spendbrake._telemetry.conventions import SCOPE

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

M = TypeVar("M", bound=Message)


class _Envelope:
    def __init__(self) -> None:
        self._fields_left = 2 * MOST_SPANS  # The spans, and as many again for what is around them.

    def open(self, message: bytes) -> tuple[list[bytes], list[bytes]]:
        """The values of a message's fields 1 and 2, which is all that any level of the envelope needs."""
        values: tuple[list[bytes], list[bytes]] = [], []
        at = 0
        while at < len(message):
            self._fields_left -= 1
            if self._fields_left < 0:
                raise too_large()
            tag, at = _varint(message, at)
            field, wire_type = tag >> 3, tag & 7
            if not field or (field <= 2 and wire_type != _SIZED):
                raise ValueError("a field has the wrong type")
            if wire_type == _SIZED:
                size, at = _varint(message, at)
                if field <= 2:
                    values[field - 1].append(message[at : at + size])
                at += size
            elif wire_type == _VARINT:
                _, at = _varint(message, at)
            elif wire_type in _FIXED_BYTES:
                at += _FIXED_BYTES[wire_type]
            else:
                raise ValueError("a field has no known type")
        if at > len(message):
            raise ValueError("it ends in mid-field")
        return values


def _varint(message: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    for byte in message[at : at + 10]:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return number, at + shift // 7
    raise ValueError("it ends in mid-number")


def _parse(message_type: type[M], encoded: bytes) -> M:
    if len(encoded) > MOST_PART_BYTES:
        raise ValueError(f"a {message_type.__name__} is too large")
    try:
        return message_type.FromString(encoded)
    except DecodeError:
        raise ValueError(f"a {message_type.__name__} is damaged") from None


def _attributes(pairs: Sequence[KeyValue]) -> Attributes:
    if len(pairs) > MOST_ATTRIBUTES:
        raise ValueError("there are too many attributes")
    attributes = {}
    for pair in pairs[:]:  # A slice is made in one call, where iterating makes one for each item.
        held = pair.value
        if value := held.string_value or held.int_value or held.bool_value or held.double_value:
            attributes[pair.key] = value
    return attributes


def _scopes(body: bytes) -> Iterator[ScopeSpans]:
    envelope = _Envelope()
    for resource_spans in envelope.open(body)[0]:
        resource_parts, scopes = envelope.open(resource_spans)
        resource = None
        for scope_spans in scopes:
            scope_parts, spans = envelope.open(scope_spans)
            scope = _parse(InstrumentationScope, b"".join(scope_parts))
            if scope.name != SCOPE:
                yield ScopeSpans({}, scope.name, scope.version, {}, spans)
                continue
            if resource is None:
                resource = _attributes(_parse(Resource, b"".join(resource_parts)).attributes)
            yield ScopeSpans(resource, scope.name, scope.version, _attributes(scope.attributes), spans)


def _span(encoded: bytes) -> tuple[str, int, int, Attributes]:
    span = _parse(Span, encoded)
    return span.trace_id.hex(), span.start_time_unix_nano, span.end_time_unix_nano, _attributes(span.attributes)


def _response(rejected: int, why: str) -> bytes:
    response = ExportTraceServiceResponse()
    if rejected:
        response.partial_success.rejected_spans = rejected
        response.partial_success.error_message = why
    return response.SerializeToString()


def _status(message: str) -> bytes:
    return bytes(Status(message=message).SerializeToString())


PROTOBUF = Encoding("application/x-protobuf", _scopes, _span, _response, _status)
