"""Workers that share no memory with the process that made the brake."""

import concurrent.futures
import math
import subprocess
import sys
from textwrap import indent

import pytest

from spendbrake import Brake, Budget

PROGRAM = """
import enum, multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
import spendbrake, urllib3
from spendbrake import Brake, Budget, Decision, install

SHARED = dict(ledger="sqlite:///ledger.db", service="s")
{on_import}

def work(url, own=False):
    if own:
        install(Budget(model_calls=1), ledger="memory://")
    with suppress(spendbrake.BudgetExceeded):
        for _ in range(5):
            urllib3.request("POST", url, json=dict(model="gpt-4o", messages=[dict(role="user", content="Go.")]))

def in_pool(own=False):
    with context.Pool(2) as pool:
        pool.starmap(work, [(url, own)] * 2)

def in_executor():
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(work, url).result()

def in_process():
    process = context.Process(target=work, args=(url,))
    process.start()
    process.join()
    assert process.exitcode == 0

if __name__ == "__main__":
    context, url = multiprocessing.get_context(sys.argv[1]), sys.argv[2]
{main}
"""


@pytest.fixture
def run(provider, tmp_path, no_catalogue):
    def run(main, on_import="", method="forkserver"):
        (tmp_path / "main.py").write_text(PROGRAM.format(main=indent(main, "    "), on_import=on_import))
        command = [sys.executable, "main.py", method, f"{provider.url}/chat/completions"]
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=120)

    return run


def spend(**labels):
    with Brake(ledger="sqlite:///ledger.db", service="s") as reader:
        return reader.spend(**labels)


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_share_the_cap_of_a_brake_that_was_installed_after_import(method, run, provider):
    main = """
Plan, Name = enum.Enum("Plan", {"FREE": "free"}), type("Name", (str,), {})  # No worker can import these.
budget = type("Quota", (Budget,), {})(model_calls={Plan.FREE: 3}, tier="plan", per="tenant", name=Name("plans"))
with install(budget, tool_prices={enum.StrEnum("Tool", "search").search: lambda _: 1}, **SHARED).scope(tenant="acme"):
    in_pool()
"""
    run(main, method=method)
    assert (provider.calls, spend(tenant="acme").usd) == (3, provider.usd)


@pytest.mark.promise(number=1)
@pytest.mark.parametrize(
    "main",
    [
        "with install(**SHARED).scope('t', model_calls=3): in_process()",
        "with install(Budget(model_calls=3), **SHARED).scope('t'): work(url), in_process()",
        "with Brake(Budget(model_calls=3), **SHARED).scope('t'): in_executor()",
        "with Brake(**SHARED).scope('t', model_calls=3): in_process()",
    ],
)
def test_a_worker_is_in_the_scope_that_gave_it_work(main, run, provider):
    run(main)
    assert provider.calls == spend(thread="t").model_calls == 3


def test_a_scopes_limit_reaches_a_worker_though_its_ledger_cannot(run, provider):
    run("with install(ledger='memory://').scope(model_calls=3): in_executor()")
    assert provider.calls == 3


@pytest.mark.promise(number=1)
def test_joblibs_workers_work_for_whoever_hands_them_each_batch(run, provider):
    main = """
from joblib import Parallel, delayed
brake = install(**SHARED)
for thread, calls in ("first", 3), ("second", 7):
    with brake.scope(thread, model_calls=calls):
        Parallel(2, pre_dispatch=2, batch_size=1)(delayed(work)(url) for _ in range(6))
"""
    run(main)
    assert (provider.calls, spend(thread="first").model_calls, spend(thread="second").model_calls) == (10, 3, 7)


def test_the_brake_installed_last_beats_one_that_the_worker_gets_by_import(run, provider):
    run("install(Budget(model_calls=3), **SHARED), in_executor()", on_import="install(**SHARED)")
    assert provider.calls == 3


def test_a_brake_that_the_worker_gets_by_import_keeps_its_lambda(run, provider):
    result = run("in_executor()", on_import="install(policy=lambda action: Decision.allow(), **SHARED)")
    assert (provider.calls, "cannot import" in result.stderr) == (5, False)


def test_a_worker_imports_the_brakes_functions_and_its_parent_exports_its_spans(run, provider):
    functions = """
verdicts = [Decision.deny(), Decision.allow(), Decision.allow()]
def policy(action): return verdicts.pop()
def tell(event): print("told of", event.reason)
"""
    main = """
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
brake = install(policy=policy, on_event=tell, exporter=(exporter := InMemorySpanExporter()), **SHARED)
in_process()
brake.flush()
print(sum(span.name == "chat gpt-4o" for span in exporter.get_finished_spans()), "spans")
"""
    assert (run(main, functions).stdout, provider.calls) == ("told of policy\n2 spans\n", 2)


@pytest.mark.promise(number=6)
def test_a_policy_that_the_worker_cannot_import_denies_and_is_named(run, provider):
    result = run("install(policy=lambda action: Decision.allow(), **SHARED), in_executor()")
    assert (provider.calls, "cannot import __main__:<lambda>" in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("main", "calls"),
    [("os.mkdir('out'), os.chdir('out')", 5), ("set_up(Decision.deny())", 0), ("install(policy=guard.check)", 5)],
    ids=["its settings differ", "the parent's is another of that name", "a method"],
)
def test_a_worker_finds_the_very_policy_that_its_parent_has(main, calls, run, provider):
    on_import = """
import os
def set_up(verdict): install(policy=lambda action: verdict, **SHARED)
class Guard:
    def check(self, action): return Decision.allow()
guard = Guard()
set_up(Decision.allow())
"""
    run(f"{main}, in_process()", on_import)
    assert provider.calls == calls


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_pool_follows_the_brakes_that_are_installed_and_closed_while_it_lives(method, run, provider):
    main = """
with context.Pool(1) as pool:
    for service, calls in ("first", 1), ("second", 3):
        with install(Budget(model_calls=calls), ledger="sqlite:///ledger.db", service=service):
            pool.apply(work, [url])
    pool.apply(work, [url])
"""
    run(main, method=method)
    assert provider.calls == 1 + 3 + 5


@pytest.mark.promise(number=2)
def test_a_worker_does_not_wait_for_the_reservation_that_waits_for_it(run, provider):
    run("with (brake := install(Budget(usd=1), **SHARED)).scope('t'), brake.reserve(usd=0.9): in_process()")
    assert provider.calls == 5


def test_a_workers_own_brake_takes_the_place_of_its_parents_without_a_warning(run, provider):
    result = run("install(Budget(model_calls=3), **SHARED), in_pool(own=True)")
    assert (provider.calls, "called again" in result.stderr) == (2, False)


def test_a_closed_brake_is_not_handed_on(run, provider):
    run("install(Budget(model_calls=3), **SHARED).close(), in_executor()")
    assert provider.calls == 5


@pytest.mark.promise(number=1)
def test_spawned_workers_share_their_parents_thread(run, provider):
    run("in_pool()", on_import="install(Budget(model_calls=3), **SHARED)", method="spawn")
    assert provider.calls == 3


def test_a_forked_worker_that_is_first_to_import_spendbrake_ships_its_spans_as_it_ends():
    code = """
import multiprocessing

def work():
    import spendbrake
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter
    with spendbrake.install(ledger="memory://", exporter=ConsoleSpanExporter()).reserve(usd=1, thread="t9") as hold:
        hold.settle(1)

multiprocessing.get_context("fork").Process(target=work).start()
"""
    assert '"t9"' in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stdout


if sys.version_info >= (3, 14):

    def test_a_pool_of_interpreters_still_works_inside_a_scope(install):
        with install(Budget(usd=1)).scope(), concurrent.futures.InterpreterPoolExecutor(1) as pool:
            assert pool.submit(math.sqrt, 4).result() == 2
