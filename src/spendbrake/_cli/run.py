"""`spendbrake run`: cap a command without touching its code."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from spendbrake._cli.flags import LedgerFlag, ServiceFlag, option, read_limits
from spendbrake._reports import text

if TYPE_CHECKING:
    from decimal import Decimal

    from spendbrake._ledger import Ledger
    from spendbrake._run.cap import Cap


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command and its arguments.")],
    max_cost: Annotated[str | None, option("AMOUNT", "Dollars for the whole command.")] = None,
    max_tokens: Annotated[str | None, option("N", "Input and output tokens.")] = None,
    max_model_calls: Annotated[str | None, option("N", "Model calls.")] = None,
    max_tool_calls: Annotated[str | None, option("N", "Tool calls.")] = None,
    max_seconds: Annotated[str | None, option("N", "Seconds that its agents' runs take, added up.")] = None,
    request_price: Annotated[
        list[str] | None, option("HOST/PATH=AMOUNT", "Dollars for each successful request there. May be repeated.")
    ] = None,
    spin_seconds: Annotated[str, option("N", "How long a halted program may go on trying. The default is 10.")] = "10",
    service: ServiceFlag = None,
    ledger: LedgerFlag = None,
) -> None:
    """Run a command under one budget for all its processes.

    Exits with 3 if a budget halted it, and otherwise with the command's own status.
    """
    from spendbrake._ledger import open_ledger
    from spendbrake._rules.rules import COMMAND_FLAGS
    from spendbrake._run.cap import CAP_SERVICE, HALTED, new_cap
    from spendbrake._run.launch import launch
    from spendbrake._settings import load_settings
    from spendbrake._settings.values import located, number

    flags = tuple(COMMAND_FLAGS.values())
    limits = read_limits(flags, max_cost, max_tokens, max_model_calls, max_tool_calls, max_seconds)
    misplaced = [word for word in command if word.partition("=")[0] in flags]
    if misplaced and not limits and sys.argv[-len(command) - 1] != "--":
        raise ValueError(
            f"{misplaced[0]} comes after the command, so it would cap nothing. Put it before the command. "
            "If it is the command's own flag, put -- before the command."
        )
    settings = load_settings(service=service, ledger=ledger, request_prices=_read_prices(request_price or []) or None)
    with located("--spin-seconds"):
        patience = float(number(spin_seconds))
    with new_cap(limits, settings, patience) as cap:
        cap_ledger = open_ledger(cap.own_ledger, CAP_SERVICE)
        try:
            status = launch(command, cap)
        except OSError as error:
            typer.echo(f"Error: {command[0]!r} cannot be run: {error.strerror}.", err=True)
            raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
        try:
            _summarize(cap, cap_ledger)
        except (BrokenPipeError, SystemExit):  # Rich exits when nobody reads, as after `2>&1 | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # or Python's last flush would replace the status
        finally:
            cap_ledger.close()
        halted = bool(cap.first_halt())
    raise typer.Exit(HALTED if halted else status)


def _read_prices(pairs: list[str]) -> dict[str, Decimal]:
    from spendbrake._pricing.request_prices import RequestPrices
    from spendbrake._settings.values import dollars, located

    prices = {}
    with located("--request-price"):
        for pair in pairs:
            url, equals, amount = pair.rpartition("=")
            if not equals:
                raise ValueError("it has no price. Write one such as api.example.com/search=0.008.")
            prices[url] = dollars(amount)
        RequestPrices(prices)  # A bad address is refused before the command starts.
    return prices


def _summarize(cap: Cap, cap_ledger: Ledger) -> None:
    from spendbrake._cli.breakdown import print_by_model
    from spendbrake._cli.screen import Screen, styled
    from spendbrake._ledger.spool import Spool
    from spendbrake._rules import connections
    from spendbrake._rules.accounts import lifetime_account
    from spendbrake._rules.budget import from_count

    Spool(cap.spool_dir, cap_ledger).replay()
    cap_ledger.expire()
    screen = Screen(stderr=True)
    screen.line()
    [balance] = cap_ledger.read([lifetime_account({}, None)])
    if not print_by_model(screen, cap_ledger):
        screen.line("No call was finished." if any(balance.held) else "No model or tool was called.")
    if held := balance.held[0]:
        most = text.amount("usd", from_count("usd", held))
        screen.line(styled(f"Calls that were in flight at the end may cost up to {most} more.", "warned"))
    for gap in [*(connections.explain(each.host) for each in connections.noted(cap_ledger)), *cap.uncapped()]:
        screen.line(styled("Not capped: ", "warned"), gap)
    if halt := cap.first_halt():
        screen.line(styled("Halted: ", "bold red"), f"{halt} {cap.first_spin()}".rstrip())
