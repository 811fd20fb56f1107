"""Work that fits its budget finishes, is paid for once, and never hangs."""

import asyncio
import itertools
import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from decimal import Decimal

import openai
import pytest
from langchain.agents.middleware import SummarizationMiddleware, after_model
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

import spendbrake
from spendbrake import Budget, BudgetExceeded, Price
from spendbrake.testing import Reply, ScriptedModel
from tests.support.agents import GO, agent, held, invoke, on, open_calls, recording_tool
from tests.support.programs import wait_until
from tests.support.provider import prompt_tokens

pytestmark = pytest.mark.promise(number=2)

LONG = {"prices": {"long": Price(input=2.5, output=10)}}  # a model whose worst case is $2


async def drain(chunks):
    return [chunk async for chunk in chunks]


def test_long_replies_in_turn_are_whole_up_to_nine_tenths_of_the_cap(mode, install, provider):
    install(Budget(usd=0.5))
    provider.reply_tokens = 15_000
    for _ in range(3):
        invoke(mode, provider.model(), "Write.", on())
    assert (provider.calls, provider.cut) == (3, 0)


def test_a_halt_says_what_the_call_needed(install, provider):
    install(Budget(usd=0.1))
    with pytest.raises(BudgetExceeded) as raised:
        provider.model().invoke("the " * 100_000, on())
    halt = raised.value
    assert Decimal("0.2") < halt.needed == halt.event.needed < Decimal("0.35")
    assert all("needed about $0." in text for text in (str(halt), halt.event.message))
    assert not provider.calls


def test_a_large_call_beside_an_open_stream_has_the_stream_read_ahead(mode, install, provider):
    brake, model = install(Budget(usd=1), **LONG), provider.model("long")
    provider.chunk_seconds, large = 0.02, "the " * 50_000

    async def both():
        stream = model.astream("Write.", on())
        first = await anext(stream)
        await model.ainvoke(large, on())
        return [first, *await drain(stream)]

    if mode == "sync":
        stream = model.stream("Write.", on())
        chunks = [next(stream)]
        model.invoke(large, on())
        chunks += stream
    else:
        chunks = asyncio.run(both())
    assert "".join(chunk.text for chunk in chunks) == "the " * 500
    assert (provider.calls, brake.spend().usd) == (2, provider.usd)


@pytest.mark.parametrize("loop_is", ["blocked", "stopped"])
def test_a_batch_goes_on_while_the_loop_of_the_calls_in_its_way_stands_still(loop_is, install, provider):
    install(Budget(usd=1), **LONG)
    model, provider.seconds = provider.model("long"), lambda number: 0.5 * (number == 1)

    async def begin():
        calls = [asyncio.create_task(drain(model.astream("Write.", on()))) for _ in range(10)]
        while not provider.requests:
            await asyncio.sleep(0.01)
        return calls

    async def blocking():
        return model.batch(["One.", "Two."], on())

    with asyncio.Runner() as runner:
        calls = runner.run(begin())
        replies = runner.run(blocking()) if loop_is == "blocked" else model.batch(["One.", "Two."], on())
        runner.get_loop().run_until_complete(asyncio.gather(*calls))
    assert (len(replies), provider.calls, provider.cut) == (2, 12, 0)


def test_a_first_call_of_unknown_cost_needs_no_idle_account_and_leaves_the_rest_free(install, provider):
    brake, answer = install(Budget(usd=100, per="service")), threading.Event()
    provider.seconds = lambda number: 0 * answer.wait(20)
    searching = provider.model(model_kwargs={"web_search_options": {}})
    with brake.reserve(usd=20, thread="other"):
        search = threading.Thread(target=searching.invoke, args=("News?", on()))
        search.start()
        wait_until(lambda: provider.requests)
        assert brake.check(usd=75)
        answer.set()
        search.join()


@pytest.mark.promise(number=1)
def test_parallel_tools_that_are_priced_by_their_result_wait_for_the_first_to_show_its_price(mode, install, provider):
    brake, ran, provider.fan_out = install(Budget(usd=10), tool_prices={"render": lambda _: 3}), [], 8

    @tool
    def render() -> None:
        """Render a video."""
        ran.append(time.sleep(0.1))

    assert invoke(mode, agent(brake, provider.model(), [render]), GO, on())["spend"]["halted"]
    assert len(ran) == 3


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("call", ["invoke", "stream", "tool"])
def test_an_interrupt_at_any_line_of_ours_leaks_no_hold_and_no_lock(call, install, provider, monkeypatch, tmp_path):
    monkeypatch.setattr("spendbrake._calls.hold.HOLD_TTL_SECONDS", 1)
    brake = install(Budget(usd=1000), ledger=f"sqlite:///{tmp_path}/ledger.db", tool_prices={"buy": 0.01})
    model, buy, provider.reply_tokens = provider.model(), recording_tool("buy", []), 10
    act = {
        "invoke": lambda: model.invoke("Go.", on()),
        "stream": lambda: list(model.stream("Go.", on())),
        "tool": lambda: buy.invoke({}, on()),
    }[call]
    act()

    def interrupted_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(spendbrake.__path__[0]) or frame.f_code.co_name == "__del__":
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        with suppress(KeyboardInterrupt):
            try:
                act()
            finally:
                sys.settrace(None)
        return next(lines) > line

    interrupts = sum(1 for _ in itertools.takewhile(interrupted_at, itertools.count(0, 11)))
    assert interrupts > 30
    wait_until(lambda: not held(brake))
    before = brake.spend(thread="later").usd
    model.invoke("Go.", on("later"))
    assert brake.spend(thread="later").usd > before
    assert brake.spend().usd >= provider.usd


@pytest.mark.promise(number=4)
@pytest.mark.parametrize("block", ["tool", "reservation"])
def test_a_process_that_dies_in_a_paid_block_is_charged_for_it(block, install, monkeypatch, tmp_path):
    monkeypatch.setattr("spendbrake._calls.hold.HOLD_TTL_SECONDS", 0.5)
    brake = install(Budget(usd=1), ledger=f"sqlite:///{tmp_path}/ledger.db", tool_prices={"render": 0.9})

    @tool
    def render() -> None:
        """Render a video."""
        os._exit(9)

    def die():
        if block == "tool":
            render.invoke({}, on())
        with brake.reserve(usd=0.9, thread="t"):
            os._exit(9)

    child = multiprocessing.get_context("fork").Process(target=die)
    child.start()
    child.join()
    assert wait_until(lambda: brake.spend(thread="t").usd) == Decimal("0.9")


@pytest.mark.promise(number=5)
def test_a_resume_that_is_replayed_pays_for_its_tool_each_time(install):
    brake, ran = install(Budget(usd=1), tool_prices={"pay": 0.25}), []

    @tool
    def pay() -> None:
        """Pay for something."""
        ran.append(interrupt("May I?"))

    paying = agent(brake, ScriptedModel(replies=[Reply(tool="pay")]), [pay])
    paying.invoke(GO, on())
    paused = paying.get_state(on()).config
    for _ in range(6):
        paying.invoke(Command(resume=True), paused)
    assert (len(ran), brake.spend(tool="pay").usd) == (3, Decimal("0.75"))


@pytest.mark.promise(number=7)
@pytest.mark.parametrize("exit_behavior", ["end", "wrap_up", "interrupt", "error"])
def test_a_halt_in_a_summarizer_ends_as_the_exit_behavior_says(exit_behavior, mode, install, provider):
    brake = install(Budget(model_calls=0, where={"model": "gpt-4o-mini"}))
    summarizer = SummarizationMiddleware(provider.model("gpt-4o-mini"), trigger=("messages", 4), keep=("messages", 2))
    runaway = agent(brake, provider.model(), inner=[summarizer], exit_behavior=exit_behavior)
    if exit_behavior == "error":
        with pytest.raises(BudgetExceeded):
            invoke(mode, runaway, GO, on())
        return
    state = invoke(mode, runaway, GO, on())
    if exit_behavior == "interrupt":
        assert state["__interrupt__"][0].value["spendbrake"]["halted"]
    else:
        assert state["spend"]["halted"] == state["messages"][-1].response_metadata["spendbrake"]["halted"]
        assert state["messages"][-1].text.startswith("the " if exit_behavior == "wrap_up" else "This run was halted")


@pytest.mark.promise(number=7)
def test_a_reply_whose_guard_was_halted_is_not_acted_on(mode, install):
    brake, ran = install(Budget(model_calls=1)), []

    @after_model
    def guard(state, runtime):
        ScriptedModel().invoke("Is that safe?")

    model = ScriptedModel(replies=[Reply(tool="send")])
    state = invoke(mode, agent(brake, model, [recording_tool("send", ran)], inner=[guard]), GO, on())
    assert state["messages"][-1].response_metadata["spendbrake"]["halted"]
    assert (ran, open_calls(state["messages"])) == ([], set())


@pytest.mark.promise(number=8)
def test_a_retry_loop_outside_any_run_is_one_halt_until_a_call_has_been_admitted(install, provider):
    events = []
    brake = install(Budget(usd=0.01, warn_at=None), on_event=events.append)
    for expected in (1, 2):
        for _ in range(5):
            with pytest.raises(BudgetExceeded):
                provider.model().invoke("the " * 10_000)
        assert len(events) == len(list(brake.ledger.entries(kinds=["halt"]))) == expected
        ScriptedModel().invoke("Go.")


@pytest.mark.promise(number=7)
@pytest.mark.parametrize("call", ["invoke", "ainvoke", "stream", "astream"])
def test_a_halt_that_stops_a_fallback_is_not_hidden_by_the_first_error(call, install):
    install(Budget(model_calls=0))
    chain = RunnableLambda(lambda _: 1 / 0).with_fallbacks([ScriptedModel()])
    finish = {"ainvoke": asyncio.run, "stream": list, "astream": lambda chunks: asyncio.run(drain(chunks))}
    with pytest.raises(BudgetExceeded):
        finish.get(call, str)(getattr(chain, call)("Go."))


def test_a_brake_that_only_meters_adds_nothing_to_a_prompt(install, provider):
    install()
    unanswered = AIMessage("", tool_calls=[{"name": "work", "args": {}, "id": "1"}])
    with pytest.raises(Exception, match="no answer"):
        agent(None, provider.model()).invoke({"messages": [("user", "Go."), unanswered, ("user", "Well?")]}, on())


def test_a_mistake_in_the_callers_request_is_the_hosts_error_and_no_halt(install, provider):
    brake, provider.error_text = install(Budget(usd=0.1)), "Invalid value for 'seed'."
    provider.refuses = lambda request: 400 if "seed" in request else None
    with brake.scope():
        with pytest.raises(openai.BadRequestError):
            provider.model(seed=-1).invoke("Go.")
        provider.model().invoke("Go.")


def test_the_low_limit_that_a_long_prompt_needed_does_not_cut_the_replies_to_short_ones(install, provider):
    install(Budget(usd=0.15))
    provider.error_text, provider.reply_tokens = "The maximum context length is 8192 tokens.", 500
    provider.refuses = lambda request: 400 if prompt_tokens(request) + request.get("max_tokens", 0) > 8192 else None
    provider.model().invoke("the " * 7000, on("long"))
    provider.reply_tokens = 3000
    list(provider.model().stream("Go.", on("short")))
    assert (provider.calls, provider.cut) == (2, 0)


def test_a_cut_reply_is_not_bought_again_with_less_room(install, provider):
    brake, provider.reply_tokens = install(Budget(usd=1)), 16_000
    with pytest.raises(BudgetExceeded), brake.reserve(usd=0.9, thread="t"):
        provider.model().invoke("Go.", on())
    assert provider.calls == 1


def test_a_call_that_has_no_room_to_think_says_what_it_needed(install, provider):
    import anthropic

    install(Budget(usd=0.1))
    client = anthropic.Anthropic(base_url=provider.origin, api_key="none")
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    with pytest.raises(BudgetExceeded) as halt:
        client.messages.create(
            model="claude-sonnet-4-6",
            max_tokens=16_000,
            thinking=thinking,
            messages=[{"role": "user", "content": "Hi"}],
        )
    assert Decimal("0.15") < halt.value.needed < Decimal("0.16")
