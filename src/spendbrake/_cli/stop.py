"""`spendbrake stop`: refuse everything of a thread, a label's value or the service."""

from __future__ import annotations

from typing import Annotated

import typer

from spendbrake._cli.flags import LedgerFlag, ServiceFlag, option, read_labels
from spendbrake._cli.limit import print_facts, refuse_unseen
from spendbrake._reports.text import ONLY_METERED


def stop(
    thread: Annotated[str | None, option("ID", "Stop one thread.")] = None,
    label: Annotated[list[str] | None, option("NAME=VALUE", "Stop calls with this label. May be repeated.")] = None,
    reason: Annotated[str, option("TEXT", "Why, for the halt's message and the record of changes.")] = "",
    clear: Annotated[bool, typer.Option("--clear", help="End the stop.")] = False,
    show: Annotated[bool, typer.Option("--list", help="Change nothing, and list the stops.")] = False,
    create: Annotated[bool, typer.Option("--create", help="Accept an account that was never seen.")] = False,
    service: ServiceFlag = None,
    ledger: LedgerFlag = None,
) -> None:
    """Stop a thread, a label's value or the whole service, whatever its budgets.

    With neither --thread nor --label, it stops the whole service. Processes of version 0.1 ignore stops.
    """
    from spendbrake._reports.changes import describe_stop, stops
    from spendbrake._reports.service import Service
    from spendbrake._rules.accounts import display_name
    from spendbrake._rules.coverage import RuleSet
    from spendbrake._rules.stops import check_labels, clear_stop, set_stop
    from spendbrake._settings import load_settings

    labels = read_labels(thread, label)
    if show and (labels or clear or reason):
        raise ValueError("--list changes nothing and lists every stop, so give it alone.")
    settings = load_settings(service=service, ledger=ledger)
    if settings.ledger == "memory://":
        raise ValueError("A memory:// ledger is out of this command's reach. Call brake.stop() in its process.")
    chosen = Service(settings, create=create)
    if clear:
        if labels not in [each.labels for each in stops(chosen)]:
            raise ValueError(f"There is no stop on {display_name(labels)!r} in {chosen}. See: spendbrake stop --list")
        chosen = chosen.writable()
        clear_stop(chosen.ledger, labels, reason)
    elif not show:
        if not create:
            check_labels(chosen.ledger, labels, RuleSet(chosen.rules, settings.record_labels).config_labels)
            refuse_unseen(chosen, labels)
        chosen = chosen.writable()
        set_stop(chosen.ledger, labels, reason)
    standing = list(map(describe_stop, stops(chosen)))
    if standing and not chosen.enforces:
        typer.echo(ONLY_METERED, err=True)
    cleared = [("Cleared", f"the stop on {display_name(labels)}")] if clear else []
    print_facts(chosen, [*cleared, *(("Stopped", each) for each in standing or ["nothing"])])
