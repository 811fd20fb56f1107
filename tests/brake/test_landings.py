"""A run that meets its budget still gives an answer, and a loop is caught for cents."""

import asyncio
import itertools
import time
import traceback
from contextlib import suppress
from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, wrap_model_call
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from spendbrake import Brake, Budget, BudgetExceeded
from spendbrake.testing import Reply, ScriptedModel
from tests.support.agents import GO, agent, invoke, on, open_calls, recording_tool, work
from tests.support.runaways import wrap_up

CAP = Decimal("0.1")


def ends_with_the_models_answer(state):
    last = state["messages"][-1]
    assert last.text.startswith("the ")
    assert not open_calls(state["messages"])
    assert last.response_metadata["spendbrake"]["halted"] == state["spend"]["halted"]
    return state["spend"]["halted"]["unit"]


@pytest.mark.promise(number=7)
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("limit", [{"usd": CAP}, {"tokens": 30_000}, {"model_calls": 4}, {"tool_calls": 3}], ids=str)
def test_a_runaway_wraps_up_within_its_limit_and_can_be_resumed(limit, streaming, mode, install, provider):
    events, [(unit, most)] = [], limit.items()
    brake = install(Budget(**limit, warn_at=None), on_event=events.append)
    runaway = agent(brake, provider.model(streaming=streaming), exit_behavior="wrap_up")
    state = invoke(mode, runaway, GO, on())
    assert ends_with_the_models_answer(state) == unit
    assert most * Decimal("0.7") <= getattr(brake.spend(), unit) <= most
    assert (Decimal(state["spend"]["usd"]), provider.cut, len(events)) == (provider.usd, 0, 1)

    brake.set_limit(thread="t", **{unit: 100 * most})
    provider.turns = 0
    assert (invoke(mode, runaway, GO, on())["spend"]["halted"], provider.invalid) == (None, 0)


def test_a_runaway_wraps_up_before_its_time_is_over(mode, install, provider):
    brake, provider.seconds = install(Budget(seconds=6)), 0.4
    assert ends_with_the_models_answer(invoke(mode, agent(brake, provider.model(), exit_behavior="wrap_up"), GO, on()))


def test_a_wrap_up_gives_structured_output(mode, install, provider):
    class Answer(BaseModel):
        text: str

    brake, provider.prefers = install(Budget(usd=CAP)), {"work": {}, "Answer": {"text": "So far, so good."}}
    middleware = [brake.middleware(exit_behavior="wrap_up")]
    runaway = create_agent(provider.model(), [work], response_format=ToolStrategy(Answer), middleware=middleware)
    state = invoke(mode, runaway, GO, on())
    assert (state["structured_response"].text, bool(state["spend"]["halted"])) == ("So far, so good.", True)
    assert provider.usd <= CAP


def test_sub_agents_that_run_away_cannot_spend_what_is_kept_for_the_answer(mode, install, provider):
    from deepagents import create_deep_agent

    brake = install(Budget(usd=0.5))
    provider.fan_out = lambda number: 4 if number == 1 else 1
    provider.prefers = {"task": {"description": "Research.", "subagent_type": "researcher"}, "work": {}}
    researcher = {"name": "researcher", "description": "Researches.", "system_prompt": "Research.", "tools": [work]}
    middleware = [brake.middleware(exit_behavior="wrap_up")]
    deep = create_deep_agent(
        provider.model(), subagents=[researcher], middleware=middleware, checkpointer=InMemorySaver()
    )
    ends_with_the_models_answer(invoke(mode, deep, GO, on()))
    assert Decimal("0.4") <= brake.spend().usd == provider.usd <= Decimal("0.5")


def test_a_result_too_large_to_send_is_shortened_for_the_answer_and_kept_whole_in_the_thread(install, provider):
    brake, huge = install(Budget(usd=CAP)), "the " * 100_000
    state = agent(brake, provider.model(), [recording_tool("read", [], huge)], exit_behavior="wrap_up").invoke(GO, on())
    ends_with_the_models_answer(state)
    assert (state["messages"][2].text, provider.calls) == (huge, 2)


def test_where_no_last_call_fits_it_ends_with_the_notice(install, provider):
    state = agent(install(Budget(usd=0)), provider.model(), exit_behavior="wrap_up").invoke(GO, on())
    assert (state["messages"][-1].text.startswith("This run was halted"), provider.calls) == (True, 0)


def test_work_that_ends_by_itself_is_not_wrapped_up(install, provider):
    provider.turns = 3
    state = agent(install(Budget(usd=CAP)), provider.model(), exit_behavior="wrap_up").invoke(GO, on())
    assert (state["spend"]["halted"], provider.calls) == (None, 4)


@pytest.mark.promise(number=1)
def test_runaways_with_uneven_replies_and_results_end_with_an_answer_within_their_caps():
    outcomes = [wrap_up(seed) for seed in range(12)]
    assert all(answered and share <= 1 for answered, share in outcomes)


def test_the_cheaper_model_takes_over_at_the_warning_and_also_when_the_thread_comes_back(mode, install):
    brake = install(Budget(model_calls=10, warn_at=0.5))
    dear, cheap = (ScriptedModel(model_name=name, replies=[Reply(tool="work")]) for name in ("gpt-4o", "gpt-4o-mini"))
    runaway = agent(brake, dear, cheaper_model=cheap)
    invoke(mode, runaway, GO, on())
    brake.set_limit(thread="t", model_calls=12)
    invoke(mode, runaway, GO, on())
    assert [brake.spend(model=name).model_calls for name in ("gpt-4o", "gpt-4o-mini")] == [5, 7]


def test_a_hand_built_graph_keeps_money_for_its_report(mode, install, provider):
    brake, model = install(Budget(usd=CAP)), provider.model()

    def search(_):
        with suppress(BudgetExceeded), brake.scope(usd=brake.remaining() * Decimal("0.8")):
            while True:
                model.invoke("Search.")

    research = StateGraph(MessagesState).add_node(search).add_edge(START, "search").compile()
    steps = [("research", research), ("write", lambda _: {"messages": model.invoke("Report.")})]
    invoke(mode, StateGraph(MessagesState).add_sequence(steps).add_edge(START, "research").compile(), GO, on())
    assert Decimal("0.07") < brake.spend(node="research/search").usd <= Decimal("0.08")
    assert brake.spend(node="write").model_calls == 1


def test_a_budget_may_name_a_node(install):
    install(Budget(model_calls=1, where={"node": "draft"}))
    twice = lambda _: {"messages": ScriptedModel().batch(["Go."] * 2, {"max_concurrency": 1})}  # noqa: E731
    StateGraph(MessagesState).add_node("edit", twice).add_edge(START, "edit").compile().invoke(GO, on())
    with pytest.raises(BudgetExceeded):
        StateGraph(MessagesState).add_node("draft", twice).add_edge(START, "draft").compile().invoke(GO, on())


def test_remaining_follows_the_tightest_limit_and_reads_the_ledger_once(install, provider, monkeypatch):
    assert install(Budget(usd=1, enforce=False)).remaining() is None
    brake = install(Budget(usd=1))
    with brake.scope("t"):
        assert brake.remaining() == 1
        with brake.scope(usd=5), brake.scope(usd=0.5):
            assert brake.remaining() == Decimal("0.5")
        monkeypatch.setattr(brake.ledger, "read", None)
        provider.model().invoke("Go.")
        assert brake.remaining() == 1 - provider.usd


def test_a_loop_is_halted_early_and_nothing_of_it_is_stored(mode, install, provider):
    brake, ran = install(Budget(usd=5, repeats=3)), []
    state = invoke(mode, agent(brake, provider.model(), [recording_tool("poll", ran, "a secret")]), GO, on())
    assert (state["spend"]["halted"]["unit"], len(ran), provider.calls) == ("repeats", 3, 3)
    assert "secret" not in repr(list(brake.ledger.entries()))


def test_polling_that_makes_progress_is_not_a_loop(install):
    brake, pages = install(Budget(model_calls=12, repeats=3)), itertools.count()

    @tool
    def poll() -> str:
        """Ask how far the job is."""
        return f"{next(pages) // 2}% done"

    state = agent(brake, ScriptedModel(replies=[Reply(tool="poll")]), [poll]).invoke(GO, on())
    assert state["spend"]["halted"]["unit"] == "model_calls"


def test_with_no_budget_on_repeats_a_loop_is_logged_once_and_is_no_event(install, caplog):
    events = []
    brake = install(Budget(model_calls=9, warn_at=None), on_event=events.append)
    agent(brake, ScriptedModel(replies=[Reply(tool="work")])).invoke(GO, on())
    assert (caplog.text.count("same result"), [event.unit for event in events]) == (1, ["model_calls"])


def test_a_window_of_a_minute_limits_the_rate(install, monkeypatch):
    install(Budget(model_calls=2, window="minute"))
    for now in (1_800_000_001, 1_800_000_061):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        ScriptedModel().batch(["Go."] * 2, on())
        with pytest.raises(BudgetExceeded) as raised:
            ScriptedModel().invoke("Go.", on())
        assert raised.value.resets_at.timestamp() == now + 59


def test_a_halts_text_is_fit_for_an_end_user_and_its_traceback_has_the_advice(install, tmp_path):
    install(Budget(usd=0, per="tenant"), ledger=f"sqlite:///{tmp_path}/ledger.db")
    with pytest.raises(BudgetExceeded) as raised:
        asyncio.run(ScriptedModel().ainvoke("Go.", on(tenant="acme")))
    assert not any(word in f"{raised.value} {raised.value!r}" for word in ("acme", "spendbrake", "sqlite"))
    assert "spendbrake limit --label tenant=acme" in "".join(traceback.format_exception(raised.value))


def test_agents_that_share_a_tenants_budget_each_keep_enough_for_an_answer(install, provider):
    brake, provider.seconds = install(Budget(usd=1, per="tenant")), 0.01
    runaway = agent(brake, provider.model(), exit_behavior="wrap_up")
    for state in asyncio.run(runaway.abatch([GO] * 8, [on(f"t{number}", tenant="acme") for number in range(8)])):
        ends_with_the_models_answer(state)
    assert provider.usd <= 1


def test_a_last_call_that_the_provider_refuses_ends_with_the_notice(install, provider):
    brake, provider.status = install(Budget(model_calls=2)), lambda number: 200 if number == 1 else 500
    state = agent(brake, provider.model(), exit_behavior="wrap_up").invoke(GO, on())
    assert state["messages"][-1].text.startswith("This run was halted")


@pytest.mark.parametrize("budget", [Budget(model_calls=1, enforce=False), Budget(tool_calls=1, where={"tool": "work"})])
def test_a_shadow_budget_or_a_limit_on_one_tool_does_not_change_the_model(budget, install, provider):
    brake, provider.turns = install(budget), 4
    agent(brake, provider.model(), cheaper_model=provider.model("gpt-4o-mini")).invoke(GO, on())
    assert {request["model"] for request in provider.requests} == {"gpt-4o"}


def test_jobs_in_one_scope_that_each_call_a_tool_once_are_no_loop(install, provider):
    brake, provider.turns = install(Budget(repeats=2)), 1
    with brake.scope():
        states = [agent(brake, provider.model()).invoke(GO, on(f"t{number}")) for number in range(3)]
    assert not any(state["spend"]["halted"] for state in states)


def test_the_cheaper_model_takes_over_before_a_call_that_would_jump_past_the_warning(install):
    brake = install(Budget(usd=0.1))
    dear, cheap = (
        ScriptedModel(model_name=name, replies=[*[Reply(tool="work", output_tokens=2500)] * 5, Reply("Done.")])
        for name in ("gpt-4o", "gpt-4o-mini")
    )
    state = agent(brake, dear, cheaper_model=cheap).invoke(GO, on())
    assert (state["messages"][-1].text, brake.spend(model="gpt-4o").model_calls) == ("Done.", 3)


@pytest.mark.parametrize("exit_behavior", ["end", "wrap_up"])
def test_the_cheaper_model_takes_a_call_that_does_not_fit_and_no_halt_is_told(exit_behavior, mode, install, provider):
    events = []
    brake = install(Budget(usd=0.02), on_event=events.append)
    middleware = brake.middleware(exit_behavior=exit_behavior, cheaper_model=provider.model("gpt-4o-mini"))
    chat = create_agent(provider.model(), middleware=[middleware])
    state = invoke(mode, chat, {"messages": [("user", "the " * 12_000)]}, on())
    assert [request["model"] for request in provider.requests] == ["gpt-4o-mini"]
    assert (state["spend"]["halted"], events) == (None, [])


def test_a_call_that_fits_neither_model_is_one_halt(install, provider):
    events = []
    brake = install(Budget(usd=0.001), on_event=events.append)
    chat = agent(brake, provider.model(), cheaper_model=provider.model("gpt-4o-mini"))
    assert chat.invoke({"messages": [("user", "the " * 12_000)]}, on())["spend"]["halted"]
    assert (provider.calls, [event.kind for event in events]) == (0, ["halt"])


@pytest.mark.promise(number=2)
@pytest.mark.parametrize("is_one_ledger", [True, False])
def test_a_call_that_fits_neither_its_scope_nor_its_thread_ends_only_the_scope(is_one_ledger, install, provider):
    brake, model = install(Budget(usd=CAP)), provider.model()
    with Brake(ledger="memory://") as other, brake.scope("t"):
        with pytest.raises(BudgetExceeded) as halt, (brake if is_one_ledger else other).scope(usd=0.08):
            model.invoke("the " * 50_000)
        model.invoke("Report.")
    assert (halt.value.budget, provider.calls) == ("scope", 1)


TOO_LONG = {"messages": [("user", "the " * 12_000)]}


@wrap_model_call
def apologize(request, handler):
    try:
        return handler(request)
    except Exception:
        return AIMessage("Sorry.", response_metadata={"canned": True})


@pytest.mark.parametrize("is_ours_first", [True, False])
@pytest.mark.parametrize("other", ["fallback", "apology", "its own fallback"])
def test_the_cheaper_model_takes_over_beside_middleware_that_handles_errors(other, is_ours_first, install, provider):
    @wrap_model_call
    def fall_back(request, handler):
        try:
            return handler(request)
        except Exception:
            return handler(request.override(model=provider.model("gpt-4o-mini")))

    others = {
        "fallback": ModelFallbackMiddleware(provider.model()),
        "apology": apologize,
        "its own fallback": fall_back,
    }
    both = [install(Budget(usd=0.02)).middleware(cheaper_model=provider.model("gpt-4o-mini")), others[other]]
    chat = create_agent(provider.model(), middleware=both if is_ours_first else both[::-1])
    chat.invoke(TOO_LONG, on())
    assert [request["model"] for request in provider.requests] == ["gpt-4o-mini"]


def test_the_cheaper_model_takes_over_from_an_apology_though_a_guard_was_paid_first(install, provider):
    @wrap_model_call
    def guard(request, handler):
        provider.model("gpt-4o-mini").invoke("Is this safe?")
        return handler(request)

    chat = agent(
        install(Budget(usd=0.02)),
        provider.model(),
        (),
        inner=[apologize, guard],
        cheaper_model=provider.model("gpt-4o-mini"),
    )
    assert chat.invoke(TOO_LONG, on())["messages"][-1].response_metadata["model_name"].startswith("gpt-4o-mini")


def test_a_switch_to_the_cheaper_model_does_not_hide_a_later_error(install, provider):
    @tool
    def work() -> str:
        """Fail."""
        raise KeyError("a bug")

    chat = agent(install(Budget(usd=0.02)), provider.model(), [work], cheaper_model=provider.model("gpt-4o-mini"))
    with pytest.raises(KeyError, match="a bug"):
        chat.with_fallbacks([RunnableLambda(lambda _: 1 / 0)]).invoke(TOO_LONG, on())


def test_a_halt_that_other_middleware_swallows_still_ends_the_run_as_a_halt(install, provider):
    brake = install(Budget(usd=0.02))
    assert agent(brake, provider.model(), inner=[apologize]).invoke(TOO_LONG, on())["spend"]["halted"]["unit"] == "usd"
    with pytest.raises(BudgetExceeded):
        agent(brake, provider.model(), inner=[apologize], exit_behavior="error").invoke(TOO_LONG, on())


def test_a_halt_is_raised_from_an_agent_that_is_a_fallback(install, provider):
    chat = agent(install(Budget(usd=0.02)), provider.model(), exit_behavior="error")
    with pytest.raises(BudgetExceeded):
        RunnableLambda(lambda _: 1 / 0).with_fallbacks([chat]).invoke(TOO_LONG, on())


def test_a_reply_stands_though_a_check_of_it_does_not_fit(install, provider):
    @wrap_model_call
    def check(request, handler):
        reply = handler(request)
        with suppress(BudgetExceeded):
            provider.model().invoke(TOO_LONG["messages"])
        return reply

    state = agent(install(Budget(usd=0.02)), provider.model(), (), inner=[check]).invoke(GO, on())
    assert state["messages"][-1].usage_metadata["output_tokens"] == provider.reply_tokens
