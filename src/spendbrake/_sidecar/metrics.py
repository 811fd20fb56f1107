"""The counts as Prometheus metrics. docs/telemetry.md explains each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import TypeVar

from spendbrake._money import FEMTO_PER_USD, NANO_PER_USD
from spendbrake._rules.accounts import DAY_SECONDS
from spendbrake._sidecar.counts import Counts
from spendbrake._sidecar.lists import AccountItem, LastCrossing, ThreadItem
from spendbrake._sidecar.options import SidecarOptions

# Each has the prefix "spendbrake_". Those that end in "_total" are counters.
HELP = {
    "cost_usd_total": "Dollars spent. It steps down when a late settlement replaces an estimate.",
    "label_cost_usd_total": "Dollars spent, by the values of one label at a time.",
    "tokens_total": "Input and output tokens.",
    "token_details_total": "Cache and reasoning tokens, which are parts of spendbrake_tokens_total.",
    "calls_total": "Model, embedding, tool and manual calls.",
    "estimated_calls_total": "Calls that were charged an estimate.",
    "unpriced_calls_total": "Calls to a model with no price.",
    "cache_savings_usd_total": "Dollars that cache reads saved.",
    "runs_total": "Finished runs of agents and workflows.",
    "warnings_total": "Crossed thresholds.",
    "halts_total": "Halts and shadow halts.",
    "scope_halts_total": "Blocks of brake.scope() that met their own limit.",
    "repeats_total": "Times that a run got the same result from the same tool call for the fifth time.",
    "last_repeat_timestamp_seconds": "When a thread's latest such repeat was received.",
    "last_warning_timestamp_seconds": "When an account's latest warning was received.",
    "last_halt_timestamp_seconds": "When an account's latest halt was received.",
    "last_halt_info": "The thread and the trace of an account's latest halt.",
    "last_halt_advice": "The amounts of an account's latest halt, with commands and a link for its alert.",
    "last_resume_timestamp_seconds": "When the thread of an account's latest halt was seen to go on.",
    "last_unpriced_timestamp_seconds": "When a model's latest unpriced call was received.",
    "thread_cost_usd": "What a thread has cost.",
    "thread_tokens": "A thread's tokens.",
    "thread_warnings": "A thread's warnings.",
    "thread_halts": "A thread's halts.",
    "thread_last_seen_timestamp_seconds": "When a thread's latest span was received.",
    "thread_info": "A thread's agent, labels and latest trace.",
    "thread_budget_spent": "What a thread or its latest run has used of a budget.",
    "thread_budget_limit": "The limit of a budget on a thread or its latest run.",
    "account_budget_spent": "What an account wider than a thread has used of a budget.",
    "account_budget_limit": "The limit of a budget on an account wider than a thread.",
    "last_span_timestamp_seconds": "When a service's latest span was received.",
    "delivery_lag_seconds": "The age on arrival of the oldest span in the latest batch.",
    "backlog_rows": "Journal rows that waited behind the latest batch.",
    "dropped_rows_total": "Journal rows that will never arrive.",
    "ledger_outages_total": "Ledger outages that processes told of.",
    "last_ledger_outage_timestamp_seconds": "When news of the latest ledger outage was received.",
    "ledger_losses_total": "Times that a process found a ledger's totals to have gone backwards.",
    "last_ledger_loss_timestamp_seconds": "When news of the latest such loss was received.",
    "overflow_spans_total": "Spans counted under __other__, by the bound that was full.",
    "list_full": "Whether a list of threads or accounts leaves something out.",
    "sidecar_spans_total": "Spans received since the sidecar started.",
    "sidecar_requests_total": "Answers on /v1/traces since the sidecar started.",
    "sidecar_store_bytes": "The size of the sidecar's store.",
}

# For each measure of a series: its metric, its `type` label, and how many of it make one of the metric's unit.
MEASURES = {
    "femtousd": ("cost_usd_total", "", FEMTO_PER_USD),
    "label_femtousd": ("label_cost_usd_total", "", FEMTO_PER_USD),
    "input_tokens": ("tokens_total", "input", 1),
    "output_tokens": ("tokens_total", "output", 1),
    "cache_read_tokens": ("token_details_total", "cache_read", 1),
    "cache_write_tokens": ("token_details_total", "cache_write", 1),
    "reasoning_tokens": ("token_details_total", "reasoning", 1),
    "calls": ("calls_total", "", 1),
    "estimated_calls": ("estimated_calls_total", "", 1),
    "unpriced_calls": ("unpriced_calls_total", "", 1),
    "cache_savings_nanousd": ("cache_savings_usd_total", "", NANO_PER_USD),
    "runs": ("runs_total", "", 1),
    "warnings": ("warnings_total", "", 1),
    "halts": ("halts_total", "", 1),
    "scope_halts": ("scope_halts_total", "", 1),
    "repeats": ("repeats_total", "", 1),
    "last_unpriced_ms": ("last_unpriced_timestamp_seconds", "", 1000),
    "last_span_ms": ("last_span_timestamp_seconds", "", 1000),
    "lag_ms": ("delivery_lag_seconds", "", 1000),
    "dropped_rows": ("dropped_rows_total", "", 1),
    "outages": ("ledger_outages_total", "", 1),
    "last_outage_ms": ("last_ledger_outage_timestamp_seconds", "", 1000),
    "losses": ("ledger_losses_total", "", 1),
    "last_loss_ms": ("last_ledger_loss_timestamp_seconds", "", 1000),
    "overflow_spans": ("overflow_spans_total", "", 1),
}

_UNIT_SCALES = {"usd": NANO_PER_USD, "seconds": 1000}

T = TypeVar("T")


class Snapshot:
    """The metrics at one moment. It reads the counts when it is made."""

    def __init__(self, counts: Counts, options: SidecarOptions, now: float) -> None:
        self._lines = {
            name: [
                f"# HELP spendbrake_{name} {text}\n",
                f"# TYPE spendbrake_{name} {'counter' if name.endswith('_total') else 'gauge'}\n",
            ]
            for name, text in HELP.items()
        }
        self._counts = counts
        self._options = options
        self._now = now
        today = int(now // DAY_SECONDS)
        self._days = (today - 1, today)
        self._add_series()
        self._add_lists()
        self.add("sidecar_store_bytes", {}, counts.store.size_bytes())

    def text(self) -> bytes:
        """In Prometheus's text format. Its client library takes eight times as long over thousands of tenants."""
        return "".join(chain.from_iterable(self._lines.values())).encode()

    def add(self, name: str, labels: Mapping[str, str], value: float) -> None:
        self._add(name, _written(sorted(labels.items())), value)

    def _add(self, name: str, labels: str, value: float) -> None:
        self._lines[name].append(f"spendbrake_{name}{{{labels}}} {float(value)}\n")

    def _add_series(self) -> None:
        series = self._counts.series
        backlogs: Counter[str] = Counter()
        for service, rows in self._counts.store.execute(
            "SELECT service, backlog FROM origins WHERE backlog > 0 AND seen >= ?", (self._days[0] * DAY_SECONDS,)
        ):
            backlogs[series.bounded("service", service)] += rows
        for (_, pairs), measures in series.all.items():
            written = _written(pairs)
            for measure, amount in measures.items():
                name, type_, scale = MEASURES[measure]
                self._add(name, f'{written},type="{type_}"' if type_ else written, amount / scale)
            if "last_span_ms" in measures:
                self._add("backlog_rows", written, backlogs[dict(pairs)["service"]])

    def _add_lists(self) -> None:
        lists, days, most = self._counts.lists, self._days, self._options.max_shown + 1
        listed = [
            *self._shown("recent_threads", lists.threads.latest(days, most)),
            *self._shown("costliest_threads", lists.threads.highest(days, most)),
        ]
        threads: dict[tuple[str, str], ThreadItem | None] = {(thread.service, thread.name): thread for thread in listed}
        for stored in lists.crossings:
            for last in self._shown(stored.name, stored.latest(days, most)):
                self._add_crossing(last, is_halt=stored is not lists.warnings)
                if (key := (last.service, last.thread)) not in threads:
                    threads[key] = lists.threads.get(*key)
                if last.advice:
                    self._add_advice(last, threads[key])
        for last in self._shown("repeats", lists.repeats.latest(days, most)):
            self.add("last_repeat_timestamp_seconds", last.labels, last.seen)
        for thread in threads.values():
            if thread and thread.name:
                self._add_thread(thread)
        for account in self._shown("accounts", lists.accounts.highest(days, most)):
            self._add_readings("account", account, {"service": account.service})

    def _shown(self, name: str, items: list[T]) -> list[T]:
        self.add("list_full", {"list": name}, len(items) > self._options.max_shown)
        return items[: self._options.max_shown]

    def _add_crossing(self, last: LastCrossing, *, is_halt: bool) -> None:
        self.add(f"last_{'halt' if is_halt else 'warning'}_timestamp_seconds", last.labels, last.seen)
        if is_halt:
            account = {name: last.labels[name] for name in ("service", "budget", "account", "window", "shadow")}
            self.add("last_halt_info", {**account, "thread_id": last.thread, "trace_id": last.trace_id}, 1)

    def _add_advice(self, halt: LastCrossing, thread: ThreadItem | None) -> None:
        alert = {name: halt.labels.get(name, "") for name in ("service", "budget", "account", "window", "thread_id")}
        self.add("last_halt_advice", {**alert, **halt.advice}, 1)
        if thread and not thread.halted:
            self.add("last_resume_timestamp_seconds", alert, thread.resumed)

    def _add_thread(self, thread: ThreadItem) -> None:
        labels = {"service": thread.service, "thread_id": thread.name}
        self.add("thread_cost_usd", labels, thread.femtousd / FEMTO_PER_USD)
        self.add("thread_tokens", labels, thread.tokens)
        self.add("thread_warnings", labels, thread.warnings)
        self.add("thread_halts", {**labels, "shadow": "false"}, thread.halts)
        self.add("thread_halts", {**labels, "shadow": "true"}, thread.shadow_halts)
        self.add("thread_last_seen_timestamp_seconds", labels, thread.seen)
        self.add("thread_info", {**thread.labels, **labels, "agent": thread.agent, "trace_id": thread.trace_id}, 1)
        self._add_readings("thread", thread, labels)

    def _add_readings(self, prefix: str, account: AccountItem, owner: Mapping[str, str]) -> None:
        for reading in account.readings.values():
            use = reading.use
            if use.resets_at is None or use.resets_at > self._now:
                shadow, scale = str(use.shadow).lower(), _UNIT_SCALES.get(use.unit, 1)
                labels = {**owner, "budget": use.budget, "account": use.account, "unit": use.unit, "shadow": shadow}
                self.add(f"{prefix}_budget_spent", labels, use.spent / scale)
                self.add(f"{prefix}_budget_limit", labels, use.limit / scale)


def _written(labels: Iterable[tuple[str, str]]) -> str:
    return ",".join([_written_label(label) for label in labels if label[1]])


@lru_cache(maxsize=20_000)
def _written_label(label: tuple[str, str]) -> str:
    name, value = label
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'
