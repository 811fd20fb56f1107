"""Who pays for a call: scopes, threads, pools, and the blocks around a bare request."""

import asyncio
import contextvars
import multiprocessing
import queue
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from decimal import Decimal
from multiprocessing.pool import ThreadPool

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.types import RetryPolicy

import spendbrake
from spendbrake import Brake, Budget, BudgetExceeded
from spendbrake.testing import Reply, ScriptedModel
from tests.support.agents import GO, graph_of, held, invoke, on, work

CAP = Decimal("0.05")


def ask(url):
    with openai.OpenAI(base_url=url, api_key="none") as client:
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Go."}])


def until_halted(call, *args):
    with pytest.raises(BudgetExceeded) as raised:  # noqa: PT012
        for _ in range(100):
            call(*args)
    return raised.value


@pytest.mark.promise(number=1)
def test_an_sdk_in_a_node_is_charged_to_its_thread_and_its_halt_is_not_retried(mode, install, provider):
    brake, tries = install(Budget(usd=CAP)), []

    def loop(state):
        tries.append(1)
        while True:
            ask(provider.url)

    with pytest.raises(BudgetExceeded):
        invoke(mode, graph_of(loop, retry_policy=RetryPolicy(retry_on=Exception)), GO, on())
    assert brake.spend(thread="t").usd == brake.spend(node="step").usd == provider.usd <= CAP
    assert len(tries) == 1


def test_a_handler_passed_as_a_callback_gets_the_wire_and_nothing_else_does(provider):
    with Brake(Budget(usd=1), ledger="memory://") as brake:
        graph_of(lambda _: ask(provider.url)).invoke(GO, {**on(), "callbacks": [brake.handler]})
        graph_of(lambda _: ask(provider.url)).invoke(GO, on())
        ask(provider.url)
        assert (brake.spend().model_calls, provider.calls) == (1, 3)


def test_a_scope_names_the_payer_as_a_block_and_as_a_decorator(install, provider):
    brake = install(Budget(usd=1, per="tenant"))

    @brake.scope(tenant="acme")
    def plain():
        ask(provider.url)

    @brake.scope("t", tenant="globex")
    async def awaited():
        await asyncio.to_thread(ask, provider.url)

    async def block():
        async with brake.scope(tenant="initech") as scope:
            await provider.model().ainvoke("Go.")
        return scope.spend()

    plain(), plain(), asyncio.run(awaited())
    assert asyncio.run(block()) == brake.spend(tenant="initech")
    asked = [{"tenant": "acme"}, {"tenant": "globex"}, {"thread": "t"}, {"tenant": "initech"}]
    assert [brake.spend(**labels).model_calls for labels in asked] == [2, 1, 1, 1]


def test_a_scope_attaches_a_brake_that_is_not_installed(provider):
    with Brake(Budget(model_calls=2), ledger="memory://") as brake, brake.scope():
        until_halted(ask, provider.url)
    ask(provider.url)
    assert provider.calls == 3


def test_each_scope_is_a_thread_of_its_own_but_renews_no_named_thread(install):
    brake, model = install(Budget(model_calls=1)), ScriptedModel()
    for _ in range(3):
        with brake.scope():
            model.invoke("Go.")
    with brake.scope():
        model.invoke("Go.", on("a")), model.invoke("Go.", on("b"))
    with pytest.raises(BudgetExceeded), brake.scope():
        model.invoke("Go.", on("a"))


def test_a_scope_beats_the_configs_in_it_and_inside_a_run_only_fills_in(install):
    brake, model = install(Budget(usd=1, per="tenant"), Budget(usd=1, per="team")), ScriptedModel()

    def step(_):
        with brake.scope("inner", tenant="inner", team="red"):
            model.invoke("Go.")

    with brake.scope(tenant="acme"):
        graph_of(step).invoke(GO, on(tenant="claimed"))
    assert brake.spend(tenant="acme") == brake.spend(team="red") == brake.spend(thread="t") == brake.spend()


def test_the_labels_function_beats_a_scope_and_is_not_asked_about_a_bare_request(install, provider):
    asked = []
    brake = install(Budget(usd=1, per="tenant"), labels=lambda config: asked.append(config) or {"tenant": "chosen"})
    ask(provider.url)
    with brake.scope(tenant="scoped"):
        ask(provider.url)
        assert not asked
        graph_of(lambda _: ask(provider.url)).invoke(GO)
    assert [brake.spend(tenant=name).model_calls for name in ("", "scoped", "chosen")] == [1, 1, 1]


def test_an_outermost_scope_is_one_run(install):
    events = []
    brake, model = install(Budget(model_calls=2, per="run", warn_at=None), on_event=events.append), ScriptedModel()
    with brake.scope():
        until_halted(model.invoke, "Go."), until_halted(model.invoke, "Go.")
    assert (brake.spend().model_calls, len(events), len({entry.run for entry in brake.ledger.entries()})) == (2, 1, 1)


def in_executor(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def in_thread_pool(work):
    with ThreadPool(1) as pool:
        pool.map(lambda _: work(), [1])


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("elsewhere", [in_executor, in_thread_pool, in_thread])
def test_work_on_another_thread_belongs_to_the_run_and_inherits_nothing_else(elsewhere, install, provider):
    brake, secret, seen = install(Budget(usd=1)), contextvars.ContextVar("secret", default=None), []

    def step(_):
        secret.set("of this request")
        elsewhere(lambda: (seen.append(secret.get()), ask(provider.url), provider.model().invoke("Go.")))

    graph_of(step).invoke(GO, on())
    assert (brake.spend(thread="t").model_calls, seen) == (2, [None])


def test_a_timer_and_an_executor_keep_their_payer_after_the_run_and_a_plain_thread_does_not(install, provider):
    brake, jobs, ended, later = install(Budget(usd=1)), queue.Queue(), threading.Event(), []

    def afterwards():
        ended.wait(10)
        ask(provider.url)

    def step(_):
        later.extend([threading.Timer(0, afterwards), threading.Thread(target=lambda: jobs.get()())])
        for thread in later:
            thread.start()
        pool.submit(afterwards)

    with ThreadPoolExecutor(1) as pool:
        graph_of(step).invoke(GO, on())
        ended.set()
        jobs.put(afterwards)
    for thread in later:
        thread.join()
    assert (brake.spend(thread="t").model_calls, brake.spend().model_calls) == (2, 3)


def test_a_pools_workers_do_not_keep_the_payer_that_started_them(install, provider, tmp_path):
    brake = install(Budget(usd=1, per="tenant"), ledger=f"sqlite:///{tmp_path}/ledger.db")
    for pool in (ThreadPoolExecutor(1), ProcessPoolExecutor(1, multiprocessing.get_context("fork"))):
        with pool:
            for tenant in ("acme", "globex"):
                with brake.scope(tenant=tenant) as scope:
                    pool.submit(ask, provider.url).result()
                assert scope.spend().model_calls == 1
            pool.submit(ask, provider.url).result()
    assert [brake.spend(tenant=name).model_calls for name in ("acme", "globex", "")] == [2, 2, 2]


def test_work_that_a_pool_is_given_by_name_keeps_its_payer(install, provider):
    brake = install()
    with brake.scope() as scope, ThreadPool(1) as pool:
        pool.apply_async(func=ask, args=(provider.url,)).get()
    assert scope.spend().model_calls == 1


FORKED = {}


def ask_in_a_reservation(url):
    with FORKED["brake"].reserve(usd=0):
        ask(url)


@pytest.mark.parametrize("work", [ask, ask_in_a_reservation])
@pytest.mark.parametrize("make", [Brake, spendbrake.install])
def test_a_scopes_limit_reaches_a_forked_worker(make, work, provider, monkeypatch, tmp_path):
    with make(ledger=f"sqlite:///{tmp_path}/ledger.db") as brake:
        monkeypatch.setitem(FORKED, "brake", brake)
        with brake.scope("t", model_calls=2), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            until_halted(lambda: pool.submit(work, provider.url).result())
        assert provider.calls == brake.spend(thread="t").model_calls == 2


def test_a_reservation_covers_its_requests_after_another_install_on_its_ledger(install, provider, tmp_path):
    first, _ = (install(Budget(usd=5), ledger=f"sqlite:///{tmp_path}/ledger.db") for _ in range(2))
    with first.reserve(usd=CAP, thread="t"):
        ask(provider.url)
    assert first.spend().usd == CAP


def test_asking_about_another_thread_does_not_change_who_pays(install):
    brake, model = install(Budget(model_calls=2)), ScriptedModel()

    @tool
    def summarize() -> None:
        """Summarize."""
        brake.check(thread="other")
        model.invoke("Go.")

    until_halted(summarize.invoke, {})
    assert brake.spend().model_calls == 2


@pytest.mark.parametrize(("price", "requests"), [("0.04", 2), ("0.001", 2), ("0.05", 5)])
def test_a_reservation_costs_the_larger_of_its_price_and_what_was_metered_in_it(price, requests, install, provider):
    brake = install(Budget(usd=CAP))
    with brake.reserve(usd=Decimal(price), thread="t"):
        for _ in range(requests):
            ask(provider.url)
        assert held(brake) == max(0, Decimal(price) - provider.usd)
    assert (brake.spend(thread="t").usd, held(brake)) == (max(Decimal(price), provider.usd), 0)


@pytest.mark.promise(number=1)
def test_a_priced_tool_cannot_hide_a_loop_and_pays_for_it_though_it_raises(mode, install, provider):
    brake = install(Budget(usd=CAP), tool_prices={"remember": 0.02})

    @tool
    def remember() -> None:
        """Update the memory."""
        while True:
            ask(provider.url)

    with pytest.raises(BudgetExceeded):
        invoke(mode, remember, {}, on())
    assert CAP * Decimal("0.85") < brake.spend(thread="t").usd == provider.usd <= CAP


def test_two_brakes_on_one_ledger_keep_their_own_labels_and_policy_and_charge_once(install, tmp_path):
    (tmp_path / "link.db").symlink_to(tmp_path / "ledger.db")
    asked = []
    first = install(
        Budget(usd=1, per="tenant"),
        ledger=f"sqlite:///{tmp_path}/ledger.db",
        tool_prices={"search": 0.25},
        labels=lambda _: {"tenant": "acme"},
    )

    @tool
    def search() -> None:
        """Search."""

    def policy(action):
        asked.append(action.labels["tenant"])
        return spendbrake.Decision.allow()

    with Brake(Budget(tool_calls=9, per="tenant"), ledger=f"sqlite:///{tmp_path}/link.db", policy=policy) as second:
        RunnableLambda(lambda _: search.invoke({})).invoke(0, {**on(tenant="globex"), "callbacks": [second.handler]})
        assert (first.spend().usd, first.spend().tool_calls, asked) == (Decimal("0.25"), 1, ["globex"])
        assert first.spend(tenant="acme").tool_calls == second.spend(tenant="globex").tool_calls == 1


def test_a_call_may_name_another_model(mode, install, provider):
    brake = install(Budget(usd=1))
    invoke(mode, provider.model("gpt-4o-mini"), "Go.", on(), model="gpt-4o")
    list(provider.model("gpt-4o-mini").stream("Go.", on(), model="gpt-4o"))
    assert brake.spend(model="gpt-4o-2024-08-06").usd + brake.spend(model="gpt-4o").usd == provider.usd


def test_a_worker_that_outlives_its_scope_can_name_other_payers(install):
    brake, model = install(Budget(usd=1, per="tenant")), ScriptedModel()

    async def worker():
        await model.ainvoke("Handed over.")
        await model.ainvoke("Go.", on("a", tenant="globex"))
        async with brake.scope(tenant="initech"):
            await model.ainvoke("Go.")

    async def main():
        with brake.scope(tenant="acme"):
            task = asyncio.create_task(worker())
        await task

    asyncio.run(main())
    assert [brake.spend(tenant=name).model_calls for name in ("acme", "globex", "initech")] == [1, 1, 1]


@pytest.mark.promise(number=7)
def test_in_a_long_scope_a_halt_ends_when_its_limit_is_raised_or_its_stop_is_cleared(install):
    brake, model = install(Budget(model_calls=1)), ScriptedModel()
    with brake.scope("t"):
        until_halted(model.invoke, "Go.")
        brake.set_limit(thread="t", model_calls=9)
        model.invoke("Go.")
        brake.stop(thread="t")
        assert (until_halted(model.invoke, "Go.").reason, brake.remaining()) == ("stop", 0)
        brake.clear_stop(thread="t")
        model.invoke("Go.")
    assert brake.spend().model_calls == 3


@pytest.mark.parametrize("arguments", [{"max_usd": 1}, {"window": "day"}, {"tennant": "a"}, {"thread": 0.5}], ids=str)
def test_a_scope_refuses_an_argument_that_would_leave_it_with_no_limit_or_payer(arguments, install):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        install(Budget(usd=1, per="tenant")).scope(**arguments)


def test_blocks_that_begin_and_end_in_different_contexts_are_still_settled(install, caplog):
    brake = install(Budget(usd=1))

    def dependency():
        with brake.scope(), brake.reserve(usd=0.5):
            yield

    steps = dependency()
    for _ in range(2):
        contextvars.copy_context().run(next, steps, None)
    assert brake.spend().usd == Decimal("0.5")


def test_a_reservation_with_no_block_covers_its_threads_requests_and_so_do_nested_ones(install, provider):
    brake = install(Budget(usd=1))
    hold = brake.reserve(usd=1, thread="t")
    ask(provider.url)
    hold.settle(provider.usd)
    with brake.reserve(usd=0.001, thread="t"), brake.reserve(usd=0.001, thread="t"):
        in_thread(lambda: ask(provider.url))
    assert brake.spend(thread="t").usd == brake.spend().usd == provider.usd


def test_langchain_runs_in_a_reservation_keep_their_own_threads_and_runs(install):
    brake = install(Budget(model_calls=1, per="run"))
    with brake.reserve(usd=0.1, thread="job"):
        for thread in "ab":
            graph_of(lambda _: ScriptedModel().invoke("Go.") and None).invoke(GO, on(thread))
    assert [brake.spend(thread=thread).model_calls for thread in ("a", "b", "job")] == [1, 1, 0]


def test_a_forked_pool_works_for_whoever_hands_it_work(install, provider, tmp_path):
    brake = install(Budget(usd=1), ledger=f"sqlite:///{tmp_path}/ledger.db")
    with brake.scope("alice"):
        pool = multiprocessing.get_context("fork").Pool(1)
    with pool, brake.scope("bob"):
        pool.map(ask, [provider.url] * 2)
    assert brake.spend(thread="bob").model_calls == 2


def test_a_resume_by_thread_id_sees_its_tenants_room_and_a_new_tenant_does_not_get_its_plan(install):
    brake = install(Budget(usd={"free": 1, "pro": 20}, tier="plan", per="tenant"))
    with brake.scope("t", tenant="acme", plan="pro"):
        brake.reserve(usd=5).settle(5)
    with brake.scope("t"):
        assert (brake.remaining(), bool(brake.check(usd=16))) == (15, False)
    with brake.scope("t", tenant="globex"):
        assert brake.remaining() == 1


def test_a_budget_for_an_agent_covers_it_inside_another_agents_tool(mode, install):
    brake = install(Budget(model_calls=2, where={"agent": "researcher"}))
    researcher = create_agent(ScriptedModel(replies=[Reply(tool="work")]), [work], name="researcher")

    def delegate() -> str:
        """Ask the researcher."""
        return researcher.invoke(GO)["messages"][-1].text

    with pytest.raises(BudgetExceeded):
        invoke(mode, create_agent(ScriptedModel(replies=[Reply(tool="delegate")]), [delegate], name="lead"), GO, on())
    assert [brake.spend(agent=name).model_calls for name in ("lead", "researcher")] == [1, 2]


@pytest.mark.parametrize("kind", [ThreadPool, ThreadPoolExecutor])
def test_a_callback_that_runs_in_a_pool_keeps_its_payer(kind, install, provider):
    brake, may_end = install(), threading.Event()
    with brake.scope("t"), kind(1) as pool:
        if kind is ThreadPool:
            pool.apply_async(int, callback=lambda _: ask(provider.url)).get()
        else:
            pool.submit(may_end.wait).add_done_callback(lambda _: ask(provider.url))
            may_end.set()
    assert brake.spend(thread="t").model_calls == 1


def test_a_callback_on_anothers_work_is_paid_for_by_whoever_added_it(install, provider):
    brake = install()
    with brake.scope("alice"), ThreadPoolExecutor(1) as pool:
        future = pool.submit(int)
    with brake.scope("bob"):
        future.add_done_callback(lambda _: ask(provider.url))
    assert brake.spend(thread="bob").model_calls == 1
