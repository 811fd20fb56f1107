"""The ledger's note of connections to providers that could not be metered."""

from __future__ import annotations

import time
from contextlib import suppress

from msgspec import Struct

from spendbrake._errors import LedgerError
from spendbrake._ledger import Ledger
from spendbrake._rules.rules import edit_note, read_note

_NOTE = "unseen-connections"
_MOST_HOSTS = 32


class Unseen(Struct, frozen=True):
    host: str
    at_ns: int


def noted(ledger: Ledger) -> list[Unseen]:
    return read_note(ledger.note(_NOTE), Unseen)


def explain(host: str) -> str:
    return (
        f"A connection to {host} was made by a client that spendbrake cannot see, such as urllib or a websocket. "
        "What it spends is not metered or capped. Use the provider's SDK over HTTP, or wrap it in brake.reserve()."
    )


def note(ledger: Ledger, host: str) -> None:
    def edit(known: list[Unseen]) -> list[Unseen]:
        return [*(each for each in known if each.host != host), Unseen(host, time.time_ns())][-_MOST_HOSTS:]

    with suppress(LedgerError):  # It is in the log, and the connection must go on.
        edit_note(ledger, _NOTE, Unseen, edit)
