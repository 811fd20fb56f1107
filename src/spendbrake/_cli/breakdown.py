"""Spend summed into groups, as a table, JSON or CSV."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spendbrake._cli.screen import Cell, Screen, styled
from spendbrake._journal import Amounts
from spendbrake._ledger import Ledger
from spendbrake._reports import text
from spendbrake._reports.breakdown import breakdown, summed
from spendbrake._reports.query import Query
from spendbrake._reports.service import Service
from spendbrake._reports.states import ThreadState
from spendbrake._reports.tables import Sum, table_of
from spendbrake._rules.records import Spend

_FIGURES = ("Calls", "Input", "Output", "Cost")


def heading(service: Service, query: Query, *, of_all: bool = False) -> str:
    ends = [f"{word} {text.moment(when)}" for word, when in (("from", query.since), ("to", query.until)) if when]
    labels = [f"{name}={value}" for name, value in query.labels.items()]
    return ", ".join(
        [f"{'All services' if of_all else f'Service {service.name!r}'} on {service.ledger.url}", *labels, *ends]
    )


def json_heading(service: Service, query: Query, *, of_all: bool = False) -> dict[str, Any]:
    return {"version": 1, "service": None if of_all else service.name, "ledger": service.ledger.url, **vars(query)}


def show_breakdown(
    service: Service, query: Query, by: Sequence[str], form: str, most: int | None, *, of_all: bool
) -> None:
    by = list(dict.fromkeys("thread" if name == "thread_id" else name for name in by))
    services = service.all() if of_all else [service]
    if of_all and "thread" in by and "service" not in by:
        by.insert(0, "service")  # Two services' threads are not one, whatever their names.
    found = breakdown(services, by, query)
    table = table_of(services, by, found, most)
    if form == "table":
        screen = Screen()
        screen.line(styled(heading(service, query, of_all=of_all), "dim"))
        if table.groups:
            print_groups(screen, table.by, table.groups, table.shown, table.states)
        elif found.kept_from is None:
            flags = "--label, --service" if query.labels else "--service"
            screen.line(f"Nothing was spent. If you expected some, check {flags} and --ledger.")
            if not of_all:
                print_other_services(screen, service)
    elif form == "json":
        facts = {"by": by, "kept_from": found.kept_from, "total": vars(Spend.of(found.total.amounts))}
        text.print_json({**json_heading(service, query, of_all=of_all), **facts, "rows": table.rows()})
    else:
        text.print_csv(table.columns, table.rows())
    if found.kept_from:
        warning = (
            f"This leaves out spend from before {text.moment(found.kept_from)}, which is no longer kept "
            "in this detail. Whole UTC days are kept for ever, by everything but thread."
        )
        Screen(stderr=form != "table").line(styled(warning, "warned"))


def print_by_model(screen: Screen, ledger: Ledger) -> bool:
    """Returns whether there was any charge to print."""
    sums = ledger.summarize(["provider", "name"])
    if groups := sorted(
        ((key, spent) for key, spent in sums.items() if spent.is_charge), key=lambda g: (-g[1].nanousd, g[0])
    ):
        print_groups(screen, ("provider", "model"), groups, groups)
    return bool(groups)


def print_other_services(screen: Screen, service: Service) -> None:
    """Where an answer is empty, the likeliest cause is the wrong service."""
    names = [each.name for each in service.all()]
    if names and service.name not in names:
        screen.line(f"This ledger has no service {service.name!r}. It has {', '.join(map(repr, names))}.")


def print_groups(
    screen: Screen,
    by: Sequence[str],
    groups: Sequence[Sum],
    shown: Sequence[Sum],
    states: Sequence[ThreadState] = (),
) -> None:
    rows: list[list[Cell]] = [[*(value or "-" for value in key), *_figures(amounts)] for key, amounts in shown]
    headers = ["Model or tool" if name == "model" else name.capitalize() for name in by] + [*_FIGURES]
    if states:
        headers += ["Budget", "Limit", "State"]
        for row, state in zip(rows, states, strict=True):
            row += state_cells(screen, state)
    total = summed(amounts for _, amounts in groups)
    screen.table(headers, rows, figures=(*_FIGURES, "Limit"), total=["Total", *[""] * (len(by) - 1), *_figures(total)])
    if hidden := len(groups) - len(shown):
        screen.line(styled(f"The total includes {text.counted(hidden, 'more row')}. Show all with --rows 0.", "dim"))
    print_doubts(screen, total)


def state_cells(screen: Screen, state: ThreadState) -> list[Cell]:
    if (near := state.nearest) is None:
        return ["", "none", styled(state.name, state.name)]
    limit = text.amount(near.unit, near.limit) + ("" if near.rule.enforce else " (soft)")
    return [screen.bar(near.spent, near.limit, state.name), limit, styled(state.name, state.name)]


def print_doubts(screen: Screen, total: Amounts) -> None:
    if total.estimated_calls:
        screen.line(
            styled(f"The cost includes an estimate for {text.counted(total.estimated_calls, 'call')}.", "warned")
        )
    if total.unpriced_calls:
        calls = text.counted(total.unpriced_calls, "call")
        screen.line(styled(f"The cost leaves out {calls} with no known price. See: spendbrake doctor", "warned"))


def _figures(amounts: Amounts) -> list[str]:
    spend = Spend.of(amounts)
    counts = (spend.model_calls + spend.tool_calls, spend.input_tokens, spend.output_tokens)
    return [*(f"{count:,}" for count in counts), text.cost(amounts)]
