"""Entries and counters as bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from msgspec import MsgspecError, msgpack
from msgspec.structs import replace

from spendbrake._errors import LedgerError
from spendbrake._journal import UNITS, Amounts, Entry

PACKED_AMOUNTS = struct.Struct(f"<{len(Amounts._fields)}Q")
PACKED_UNITS = struct.Struct(f"<{len(UNITS)}Q")
LARGEST = 2**63 - 1

# Version 0.1 shares Redis and the spool with this one, and cannot decode the unit "repeats".
_REPEATS = "repeats:"

encode = msgpack.Encoder().encode
_decode_entry = msgpack.Decoder(Entry).decode


class _Store(Protocol):
    url: str


P = ParamSpec("P")
S = TypeVar("S", bound=_Store)
T = TypeVar("T")


def encode_entry(entry: Entry) -> bytes:
    """Refuses what could not be read back, since one such row would block every report and all shipping."""
    if (crossing := entry.crossing) and crossing.limit.unit == "repeats":
        limit = replace(crossing.limit, unit="steps")
        entry = replace(entry, crossing=replace(crossing, limit=limit, reason=_REPEATS + crossing.reason))
    try:
        PACKED_AMOUNTS.pack(*entry.amounts)
        encoded = encode(entry)
        _decode_entry(encoded)
    except (struct.error, MsgspecError, TypeError, OverflowError, UnicodeError) as error:
        raise LedgerError(f"The ledger cannot store a value of the {entry.kind} {entry.name!r}: {error}.") from error
    return encoded


def decode_entry(encoded: bytes) -> Entry:
    entry = _decode_entry(encoded)
    if (crossing := entry.crossing) and crossing.reason.startswith(_REPEATS):
        limit = replace(crossing.limit, unit="repeats")
        entry.crossing = replace(crossing, limit=limit, reason=crossing.reason.removeprefix(_REPEATS))
    return entry


def guarded(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Report a value that cannot be encoded or decoded as the contract says."""

    @wraps(method)
    def guarded_method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(self, *args, **kwargs)
        except MsgspecError as error:
            raise LedgerError(
                f"The ledger {self.url} has a damaged record ({error}). Restore it from a backup."
            ) from error
        except (OverflowError, UnicodeError, struct.error) as error:
            raise LedgerError(f"The ledger {self.url} cannot store a value: {error}.") from error

    return guarded_method
