"""What a budget counts, for whom, and over what time."""

import asyncio
import re
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.errors import GraphRecursionError

import spendbrake
from spendbrake import Brake, Budget, BudgetExceeded, Price
from spendbrake.testing import Reply, ScriptedModel
from tests.support.agents import GO, agent, invoke, on, work
from tests.support.programs import wait_until


def runaway():
    return ScriptedModel(replies=[Reply(tool="work")])


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), True, "5", [5], Decimal("-0.1"), 1e30])
def test_a_bad_limit_raises_naming_the_value(value):
    with pytest.raises((TypeError, ValueError), match=re.escape(f"usd={value!r}")):
        Budget(usd=value)


@pytest.mark.parametrize(
    "option",
    [
        {"window": "year"},
        {"timezone": "Mars/Base"},
        {"warn_at": 80},
        {"per": ""},
        {"per": 3},
        {"where": {"tool": []}},
        {"enforce": "no"},
        {"tokens": 1.5},
        {"seconds": 5, "where": {"model": "x"}},
    ],
    ids=str,
)
def test_a_bad_option_raises_naming_it(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Budget(usd=1, **option)


@pytest.mark.parametrize(
    "option",
    [{"on_ledger_error": "shrug"}, {"policy": 3}, {"tool_prices": {"x": -1}}, {"ledger": "sqlite:////proc/no/l.db"}],
    ids=str,
)
def test_a_bad_brake_option_raises_at_construction(option):
    with pytest.raises((TypeError, ValueError, spendbrake.LedgerError), match=f"(?i){next(iter(option))}"):
        Brake(**option)


def test_a_budget_wider_than_a_thread_needs_its_ledger_named():
    with pytest.raises(ValueError, match="ledger="):
        Brake(Budget(usd=1, per="tenant"))


def test_a_thread_budget_spans_runs_and_a_run_budget_does_not(install):
    brake = install(Budget(model_calls=5), Budget(model_calls=3, per="run"))
    looping = agent(brake, runaway())
    halts = [looping.invoke(GO, on())["spend"] for _ in range(2)]
    assert [(each["halted"]["budget"], each["model_calls"]) for each in halts] == [("run", 3), ("thread", 5)]


def test_a_filter_counts_only_its_model(install):
    install(Budget(model_calls=1, where={"model": ["gpt-4o", "o3"]}))
    dear, cheap = ScriptedModel(), ScriptedModel(model_name="gpt-4o-mini")
    for model in (cheap, dear, cheap):
        model.invoke("Go.")
    with pytest.raises(BudgetExceeded):
        dear.invoke("Go.")


def test_a_tuple_of_labels_has_an_account_for_each_combination(install):
    brake = install(Budget(model_calls=1, per=("tenant", "user")))
    for tenant, user in [("a,user=b", "c"), ("a", "b,user=c"), ("a", "c")]:
        ScriptedModel().invoke("Go.", on(tenant=tenant, user=user))
    assert (brake.spend(tenant="a").model_calls, brake.spend(tenant="a", user="c").model_calls) == (2, 1)


@dataclass
class Context:
    tenant: str


@pytest.mark.parametrize(
    "given",
    [{"config": {"configurable": {"tenant": "acme"}}}, {"config": on(tenant="acme")}, {"context": Context("acme")}],
    ids=["configurable", "metadata", "context"],
)
def test_the_outermost_run_names_the_labels_and_inner_runs_fill_in_the_rest(given, mode, install):
    brake = install(Budget(usd=1, per="tenant"), Budget(usd=1, per="team"))
    child = create_agent(ScriptedModel())

    @tool
    def delegate() -> str:
        """Hand work to a sub-agent."""
        inner = {"configurable": {"thread_id": "inner", "tenant": "other", "team": "red"}, "callbacks": []}
        return child.invoke(GO, inner)["messages"][-1].text

    parent = create_agent(ScriptedModel(replies=[Reply(tool="delegate"), Reply("Done.")]), [delegate])
    invoke(mode, parent, GO, **given)
    asked = [{"tenant": "acme"}, {"tenant": "other"}, {"team": "red"}, {"thread": "inner"}]
    assert [brake.spend(**labels).model_calls for labels in asked] == [3, 0, 1, 0]


def test_a_chain_names_the_thread_for_all_beneath_it(mode, install):
    brake, model = install(Budget(usd=1)), ScriptedModel()
    inner = RunnableLambda(lambda text: model.invoke(text, on("innermost")))
    invoke(mode, RunnableLambda(lambda text: inner.invoke(text, on("inner"))), "Go.", on("outer"))
    assert brake.spend(thread="outer").model_calls == 1


def test_the_labels_function_overrides_what_clients_send(install):
    brake = install(Budget(usd=1, per="tenant"), labels=lambda config: {"tenant": config["configurable"].get("user")})
    for configurable in ({"user": "acme", "tenant": "victim"}, {"tenant": "victim"}):
        create_agent(ScriptedModel()).invoke(GO, {"configurable": configurable})
    assert [brake.spend(tenant=name).model_calls for name in ("acme", "victim", "")] == [1, 0, 1]


def test_nothing_is_unlimited_for_want_of_a_name(install, caplog):
    brake = install(Budget(model_calls=2), Budget(model_calls=5, per="department"))
    unnamed = create_agent(runaway(), [work], middleware=[brake.middleware()])
    assert [unnamed.invoke(GO)["spend"]["model_calls"] for _ in range(3)] == [2, 2, 1]
    assert "no label 'department'" in caplog.text


def test_calls_outside_any_graph_share_the_process_thread_even_from_bare_threads(install):
    install(Budget(model_calls=2))
    for _ in range(2):
        worker = threading.Thread(target=ScriptedModel().invoke, args=("Go.",))
        worker.start()
        worker.join()
    with pytest.raises(BudgetExceeded):
        ScriptedModel().invoke("Go.")


@pytest.fixture
def clock(monkeypatch):
    """Sets the wall clock."""

    def move_to(moment):
        monkeypatch.setattr(time, "time", moment.timestamp)
        monkeypatch.setattr(time, "time_ns", lambda: int(moment.timestamp() * 1e9))

    return move_to


@pytest.mark.parametrize(
    ("window", "now", "resets"),
    [
        ("hour", "2027-11-07 01:30", "2027-11-07 06:00"),  # The clocks go back in this hour.
        ("day", "2027-03-14 00:30", "2027-03-15 04:00"),  # This day has 23 hours.
        ("week", "2027-03-14 23:59", "2027-03-15 04:00"),
        ("month", "2027-12-31 22:00", "2028-01-01 05:00"),
    ],
)
def test_a_window_resets_by_its_own_calendar(window, now, resets, install, clock):
    clock(datetime.fromisoformat(now).replace(tzinfo=ZoneInfo("America/New_York")))
    brake = install(Budget(model_calls=1, window=window, timezone="America/New_York"))
    resets_at, model = datetime.fromisoformat(resets).replace(tzinfo=UTC), ScriptedModel()
    model.invoke("Go.", on())
    brake.set_limit(thread="t", model_calls=2)
    model.invoke("Go.", on())
    clock(resets_at - timedelta(seconds=1))
    with pytest.raises(BudgetExceeded) as raised:
        model.invoke("Go.", on())
    assert raised.value.resets_at == resets_at
    clock(resets_at)
    model.invoke("Go.", on())
    [status] = brake.status(thread="t")
    assert (status.limit, status.spent, status.remaining) == (1, 1, 0)
    assert (brake.spend(window, thread="t").model_calls, brake.spend(thread="t").model_calls) == (1, 3)


@pytest.mark.parametrize("enforce", [False, True])
def test_shadow_mode_reports_the_halt_that_enforcing_would_make(enforce, install, provider):
    events, provider.rates = [], (Decimal(1), Decimal(2))
    budget = Budget(usd=Decimal("0.003"), enforce=enforce)
    brake = install(budget, prices={"gpt-4o": Price(input=1, output=2)}, on_event=events.append)
    provider.reply_tokens = lambda number: 300 * number
    provider.model().invoke("the " * 796, on())
    assert brake.spend().usd == Decimal("0.0014")
    if enforce:
        with pytest.raises(BudgetExceeded):
            provider.model().invoke("the " * 1196, on())
        assert provider.usd <= Decimal("0.003")
    else:
        provider.model().invoke("the " * 1196, on())
        assert (brake.spend().usd, brake.spend().tokens) == (Decimal("0.0038"), 2900)
    assert [event.enforced for event in events if event.kind == "halt"] == [enforce]


@pytest.mark.parametrize("how", ["call", "stream", "sync stream", "tool"])
def test_work_in_flight_ends_at_a_seconds_deadline(how, install, provider):
    brake = install(Budget(seconds=1))

    @tool
    async def nap() -> str:
        """Sleep."""
        await asyncio.sleep(600)

    provider.seconds = 600 * (how == "call")
    provider.reply_tokens, provider.chunk_seconds = 16_000, 1 * ("stream" in how)
    slow = agent(brake, provider.model(streaming="stream" in how), [nap])
    state = invoke("sync" if how == "sync stream" else "async", slow, GO, on())
    assert state["spend"]["halted"]["unit"] == "seconds"
    assert state["spend"]["estimated_calls"] == (how != "tool")


def test_a_threads_seconds_add_up_over_its_runs_and_not_between_them(mode, install):
    brake = install(Budget(seconds=600))
    model = ScriptedModel(replies=[Reply("Done.", seconds=0.2)])
    started = time.monotonic()
    for _ in range(2):
        invoke(mode, create_agent(model), GO, on())
        time.sleep(0.3)
    assert 0.4 <= brake.status(thread="t")[0].spent <= time.monotonic() - started - 0.59


def test_the_recursion_limit_is_reported_as_a_halt_on_steps(mode, install):
    events = []
    brake = install(Budget(usd=5), on_event=events.append)
    with pytest.raises(GraphRecursionError):
        invoke(mode, agent(brake, runaway()), GO, {**on(), "recursion_limit": 7})
    [halt] = wait_until(lambda: events)
    assert (halt.kind, halt.unit, halt.limit, halt.thread) == ("halt", "steps", 7, "t")


def test_a_model_may_be_named_with_its_provider_as_langchain_does(install, provider):
    budget = Budget(model_calls=1, where={"model": "openai:gpt-4o"})
    brake = install(budget, prices={"openai:gpt-4o": Price(input=0, output=1)})
    provider.model().invoke("Go.", on())
    assert brake.spend().usd == Decimal(provider.reply_tokens) / 10**6
    provider.model("gpt-4o-mini").invoke("Go.", on())
    brake.stop(model="openai:gpt-4o-mini")
    for name, reason in ("gpt-4o", "limit"), ("gpt-4o-mini", "stop"):
        with pytest.raises(BudgetExceeded) as halt:
            provider.model(name).invoke("Go.", on())
        assert halt.value.reason == reason


def test_the_first_brakes_price_stands_whichever_provider_it_names(install, provider):
    first = install(ledger="sqlite:///ledger.db", prices={"openai:gpt-4o": Price(0, 1)})
    with Brake(ledger="sqlite:///ledger.db", prices={"azure_openai:gpt-4o": Price(0, 2)}) as second, second.scope():
        provider.model().invoke("Go.")
    assert first.spend().usd == Decimal(provider.reply_tokens) / 10**6


def test_two_providers_prices_for_one_name_are_refused(install):
    with pytest.raises(ValueError, match="two prices for 'gpt-4o'"):
        install(prices={"openai:gpt-4o": Price(1, 2), "azure_openai:gpt-4o": Price(2, 4)})


@pytest.mark.parametrize(("per", "advice"), [("day", "window='day'"), ("thred", "Did you mean 'thread'")])
def test_a_slip_in_per_is_named(per, advice):
    with pytest.raises(ValueError, match=advice):
        spendbrake.Brake(Budget(usd=1, per=per))
