"""A halt is an outcome, and the thread stays usable."""

import asyncio
import json
import pickle
from contextlib import suppress
from decimal import Decimal

import pytest
from langchain.agents import create_agent, middleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import spendbrake
from spendbrake import Budget, BudgetExceeded
from spendbrake.testing import Reply, ScriptedModel
from tests.support.agents import GO, agent, held, invoke, on, open_calls, recording_tool, work

pytestmark = pytest.mark.promise(number=7)

CAP = Decimal("0.05")


def delegating(child):
    @tool
    def delegate() -> str:
        """Hand work to a sub-agent."""
        return child.invoke(GO)["messages"][-1].text[:20]

    return delegate


def test_a_halt_tells_the_user_what_was_spent_and_the_operator_how_to_go_on(mode, install, provider):
    events = []
    brake = install(Budget(usd=CAP), service="support", ledger=None, on_event=events.append)
    state = invoke(mode, agent(brake, provider.model()), GO, on())
    notice, spend = state["messages"][-1], json.loads(json.dumps(state["spend"]))
    assert "of $0.05" in notice.text
    assert "spendbrake" not in notice.text
    assert events[-1].message.endswith("spendbrake limit --thread t --usd 0.1 --budget thread --service support")
    assert notice.response_metadata["spendbrake"]["halted"] == spend["halted"]
    assert spend["halted"] == {
        "budget": "thread",
        "account": "thread=t",
        "unit": "usd",
        "limit": "0.05",
        "spent": spend["usd"],
        "resets_at": None,
        "reason": "limit",
    }
    assert (Decimal(spend["usd"]), spend["model_calls"], spend["tool_calls"]) == (provider.usd, *[provider.calls] * 2)
    assert not open_calls(state["messages"])


def test_after_the_limit_is_raised_the_thread_carries_on_and_is_no_longer_halted(install, provider):
    brake = install(Budget(usd=CAP))
    runaway = agent(brake, provider.model())
    runaway.invoke(GO, on())
    brake.set_limit(thread="t", usd=5)
    provider.turns = 0
    spend = runaway.invoke(GO, on())["spend"]
    assert (spend["halted"], spend["warned"], Decimal(spend["usd"]), provider.invalid) == (None, False, provider.usd, 0)


@pytest.mark.parametrize("nested", [False, True])
def test_a_front_end_gets_one_custom_event_and_its_own_words(nested, mode, install, provider):
    brake = install(Budget(usd=CAP))
    provider.fan_out = 3
    tools = [delegating(create_agent(provider.model(), [work]))] if nested else [work]
    runaway = agent(brake, provider.model(), tools, halt_message="Come back tomorrow.")
    modes = {"stream_mode": ["custom", "messages"]}

    async def stream():
        return [item async for item in runaway.astream(GO, on(), **modes)]

    items = list(runaway.stream(GO, on(), **modes)) if mode == "sync" else asyncio.run(stream())
    [event] = [item for kind, item in items if kind == "custom"]
    assert event["spendbrake"]["halted"]["budget"] == "thread"
    assert items[-1][1][0].text == "Come back tomorrow."


@pytest.mark.parametrize("stream_mode", ["values", "updates", "messages", "custom", "tasks", "debug"])
@pytest.mark.parametrize("with_middleware", [True, False])
def test_a_halt_is_raised_through_retries_and_fallbacks_in_each_stream_mode(
    stream_mode, with_middleware, install, provider
):
    brake, model = install(Budget(usd=CAP)), provider.model()
    inner = [middleware.ModelRetryMiddleware(initial_delay=60), middleware.ModelFallbackMiddleware(model)]
    runaway = agent(brake if with_middleware else None, model, inner=inner, exit_behavior="error")
    with pytest.raises(BudgetExceeded) as raised:
        list(runaway.stream(GO, on(), stream_mode=stream_mode))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.budget, error.unit, error.limit, error.spent) == ("thread", "usd", CAP, provider.usd)


def test_a_halt_can_be_built_again_from_its_arguments_as_json_as_task_queues_do(install):
    with pytest.raises(BudgetExceeded) as raised:
        install(Budget(usd=1, window="day")).reserve(usd=2)
    assert BudgetExceeded(*json.loads(json.dumps(raised.value.args))).event == raised.value.event


def test_structured_output_does_not_keep_a_halted_agent_looping(install, provider):
    class Answer(BaseModel):
        text: str

    brake = install(Budget(usd=0))
    for tools in ([work], []):
        runaway = create_agent(
            provider.model(), tools, response_format=ToolStrategy(Answer), middleware=[brake.middleware()]
        )
        state = runaway.invoke(GO, on())
        assert (len(state["messages"]), state["spend"]["halted"]["limit"]) == (2, "0")


@pytest.mark.parametrize("resume", [Command(resume=True), None], ids=["command", "none"])
def test_paused_parallel_sub_agents_resume_and_pay_for_nothing_twice(resume, mode, provider, tmp_path):
    ledger = f"sqlite:///{tmp_path}/ledger.db"
    provider.reply_tokens, provider.turns, provider.fan_out = 100, 3, lambda number: 3 if number == 1 else 1
    with spendbrake.install(Budget(model_calls=6), ledger=ledger) as brake:
        child = create_agent(provider.model(), [work])
        parent = agent(brake, provider.model(), [delegating(child)], exit_behavior="interrupt")
        for _ in range(2):  # Resuming before the limit is raised pauses again.
            [pause] = invoke(mode, parent, resume if provider.calls else GO, on())["__interrupt__"]
            assert (pause.value["spendbrake"]["halted"]["unit"], provider.calls) == ("model_calls", 6)
        with spendbrake.Brake(ledger=ledger) as operator:
            operator.set_limit(thread="t", model_calls=100)
        state = invoke(mode, parent, resume, on())
    assert "__interrupt__" not in state
    assert provider.calls == state["spend"]["model_calls"] == 4 + 5 * 4  # The parent's turns, and five children's.


@pytest.mark.parametrize("as_node", [False, True])
def test_resuming_a_pause_does_not_answer_the_applications_own_interrupt(as_node, mode, install):
    brake, approvals = install(Budget(tool_calls=0)), []

    @tool
    def wire() -> None:
        """Send money, if a person agrees."""
        approvals.append(interrupt("Send it?"))

    model = ScriptedModel(replies=[Reply(tool="wire"), Reply("Done.")])
    careful = agent(brake, model, [wire], exit_behavior="interrupt")
    if as_node:
        careful.checkpointer = None
        careful = StateGraph(MessagesState).add_node("a", careful).add_edge(START, "a").compile(InMemorySaver())
    invoke(mode, careful, GO, on())
    brake.set_limit(thread="t", tool_calls=5)
    assert invoke(mode, careful, Command(resume=True), on())["__interrupt__"][0].value == "Send it?"
    invoke(mode, careful, Command(resume="no"), on())
    assert approvals == ["no"]


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("exit_behavior", ["error", "interrupt"])
@pytest.mark.parametrize("then", [None, GO], ids=["resumed", "new message"])
def test_a_thread_halted_inside_a_sub_agent_keeps_its_cap_on_a_new_ledger(then, exit_behavior, mode, install, provider):
    saver, tools = InMemorySaver(), [delegating(create_agent(provider.model(), [work]))]
    for given in (GO, then):
        ours = install(Budget(usd=CAP)).middleware(exit_behavior=exit_behavior)
        with suppress(BudgetExceeded):
            invoke(mode, create_agent(provider.model(), tools, middleware=[ours], checkpointer=saver), given, on())
    assert CAP / 2 < provider.usd <= CAP


def test_a_plain_graph_that_raised_resumes_from_its_last_checkpoint(mode, install, provider):
    brake, model, sent = install(Budget(model_calls=1)), provider.model(), []
    graph = StateGraph(MessagesState).add_sequence(
        [
            ("draft", lambda state: {"messages": model.invoke("Draft.")}),
            ("edit", lambda state: {"messages": model.invoke("Edit.")}),
            ("send", lambda state: sent.append(1)),
        ]
    )
    graph = graph.add_edge(START, "draft").add_edge("send", END).compile(InMemorySaver())
    with pytest.raises(BudgetExceeded):
        invoke(mode, graph, GO, on())
    assert not sent
    brake.set_limit(thread="t", model_calls=2)
    invoke(mode, graph, None, on())
    assert (sent, provider.calls) == ([1], 2)


def test_without_the_middleware_calls_that_a_halt_left_open_are_answered_in_later_requests(install, provider):
    brake = install(Budget(model_calls=3))
    parent = agent(None, provider.model(), [delegating(create_agent(provider.model(), [work]))])
    with pytest.raises(BudgetExceeded):
        parent.invoke(GO, on())
    brake.set_limit(thread="t", model_calls=100)
    provider.turns = 2
    parent.invoke(GO, on())
    assert provider.invalid == 0


def test_a_nested_agents_notice_is_never_taken_for_its_answer(install, provider):
    brake, sent = install(Budget(usd=CAP)), []
    child = create_agent(provider.model(), [work], middleware=[brake.middleware()])
    graph = StateGraph(MessagesState).add_sequence(
        [("draft", lambda state: child.invoke(state, on("own"))), ("send", sent.append)]
    )
    with pytest.raises(BudgetExceeded):
        graph.add_edge(START, "draft").compile().invoke(GO, on())
    assert not sent


def test_the_budget_that_halted_a_run_refuses_the_rest_of_it(install, provider):
    brake, model, ran = install(Budget(usd=CAP)), provider.model(), []

    def stubborn(state):
        with pytest.raises(BudgetExceeded):
            model.invoke("many words " * 20_000)
        with pytest.raises(BudgetExceeded):
            model.invoke("Small.")
        with pytest.raises(BudgetExceeded):
            recording_tool("send", ran).invoke({})

    StateGraph(MessagesState).add_node(stubborn).add_edge(START, "stubborn").compile().invoke(GO, on())
    assert (ran, provider.calls) == ([], 0)
    model.invoke("A new run may use what is left.", on())
    assert brake.spend(thread="t").model_calls == 1


def test_a_halt_in_a_tool_that_returns_directly_is_still_a_halt(install, provider):
    brake = install(Budget(model_calls=2))
    last = delegating(create_agent(provider.model(), [work]))
    last.return_direct = True
    state = agent(brake, provider.model(), [last]).invoke(GO, on())
    assert (state["spend"]["model_calls"], state["spend"]["halted"]["unit"]) == (2, "model_calls")
    assert not open_calls(state["messages"])


def test_a_deep_agent_with_parallel_sub_agents_halts_with_all_spend_on_its_thread(mode, install, provider):
    from deepagents import create_deep_agent

    events = []
    brake = install(Budget(usd=1), on_event=events.append)
    provider.seconds, provider.reply_tokens = 0.02, 1500
    provider.fan_out = lambda number: 4 if number == 1 else 1
    provider.prefers = {"task": {"description": "Research.", "subagent_type": "researcher"}, "work": {}}
    researcher = {"name": "researcher", "description": "Researches.", "system_prompt": "Research.", "tools": [work]}
    deep = create_deep_agent(
        provider.model(), subagents=[researcher], middleware=[brake.middleware()], checkpointer=InMemorySaver()
    )
    state = invoke(mode, deep, GO, on())
    assert state["spend"]["halted"]
    assert not open_calls(state["messages"])
    assert Decimal(state["spend"]["usd"]) == brake.spend(thread="t").usd == brake.spend().usd == provider.usd
    assert Decimal("0.85") <= provider.usd <= 1
    assert brake.spend(agent="researcher").model_calls == provider.calls - 1
    assert (provider.peak > 1, held(brake), [event.kind for event in events]) == (True, 0, ["warning", "halt"])


def test_middleware_whose_brake_is_not_attached_raises_before_the_first_call():
    with spendbrake.Brake(Budget(usd=1), ledger="memory://") as brake:
        scripted = agent(brake, ScriptedModel(replies=[Reply("Hello.")]))
        with pytest.raises(RuntimeError, match=r"brake\.handler"):
            scripted.invoke(GO, on())
        assert scripted.invoke(GO, {**on(), "callbacks": [brake.handler]})["spend"]["model_calls"] == 1
