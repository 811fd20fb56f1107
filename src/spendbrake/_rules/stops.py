"""Stops: an operator's refusal of everything that has some labels.

A thread's stop is in that thread's note, so that there may be any number. The others are in the one that all calls see.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from spendbrake._ledger import Change, Ledger, Selection
from spendbrake._ledger.totals import read_labels
from spendbrake._rules.accounts import SERVICE, display_name, note_key
from spendbrake._rules.labels import BUILT_IN_LABELS, has_label, label_value
from spendbrake._rules.overrides import STOPPED, Override, change_now, read_shared
from spendbrake._rules.rules import edit_note, read_note


class Stop(NamedTuple):
    labels: dict[str, str]
    reason: str


def stop_on(labels: Mapping[str, str], thread_note: str, shared_note: str) -> Stop | None:
    """The stop that covers an action with these labels."""
    for each in read_note(thread_note, Override):
        if each.budget == STOPPED:
            return Stop({"thread": labels.get("thread", "")}, each.reason)
    for each in read_shared(shared_note):
        if each.budget == STOPPED and all(has_label(labels, name, [value]) for name, value in each.labels.items()):
            return Stop(each.labels, each.reason)
    return None


def set_stop(ledger: Ledger, labels: Mapping[str, str], reason: str = "") -> None:
    _put(ledger, dict(sorted(labels.items())), reason, stopped=True)


def clear_stop(ledger: Ledger, labels: Mapping[str, str], reason: str = "") -> None:
    _put(ledger, dict(sorted(labels.items())), reason, stopped=False)


def check_labels(ledger: Ledger, labels: Mapping[str, str], configured: Collection[str]) -> None:
    """A stop on a label that no brake reads would seem to work, and stop nothing."""
    if unknown := labels.keys() - {"thread", *BUILT_IN_LABELS, *configured}:
        recorded = {name for (text,) in ledger.tally(Selection.of(["labels"])) for name in read_labels(text)}
        # Before a service's first call, nothing is known of its labels.
        if unknown - recorded and (recorded or configured or ledger.tally(Selection.of())):
            raise ValueError(
                f"No brake of this service reads the label {min(unknown - recorded)!r}, so a stop on it would stop "
                f"nothing. They read {', '.join(['thread', *BUILT_IN_LABELS, *sorted({*recorded, *configured})])}. "
                "To add one, name it in a budget or in the record_labels setting."
            )


def _put(ledger: Ledger, labels: dict[str, str], reason: str, *, stopped: bool) -> None:
    of_a_thread = labels.keys() == {"thread"}
    new = [Override(STOPPED, "usd", 0, None, labels=labels, reason=label_value(reason))] if stopped else []

    def others(old: list[Override]) -> list[Override]:
        return [each for each in old if each.budget != STOPPED or not (of_a_thread or each.labels == labels)]

    def changes(old: list[Override]) -> list[Change]:
        was, becomes = ("stopped" if side else None for side in (others(old) != old, stopped))
        return [change_now(reason, account=display_name(labels), action="stop", old=was, new=becomes)]

    edit_note(
        ledger, note_key(labels) if of_a_thread else SERVICE.note_key, Override, lambda old: others(old) + new, changes
    )
