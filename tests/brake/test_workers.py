"""Workers that share no memory with the process that installed the brake."""

import concurrent.futures
import math
import subprocess
import sys

import pytest

from spendbrake import Brake, Budget

PROGRAM = """
import enum, multiprocessing, sys
from contextlib import suppress
import spendbrake, urllib3

def work(url, own):
    if own:
        spendbrake.install(spendbrake.Budget(model_calls=1), ledger="memory://")
    with suppress(spendbrake.BudgetExceeded):
        for _ in range(5):
            urllib3.request("POST", url, json={"model": "gpt-4o", "messages": [{"role": "user", "content": "Go."}]})

if __name__ == "__main__":
    method, url, how = sys.argv[1:]
    Plan = enum.Enum("Plan", {"FREE": "free"})  # No worker can import this.
    budget = spendbrake.Budget(model_calls={Plan.FREE: 3}, tier="plan", per="tenant")
    brake = spendbrake.install(budget, ledger="sqlite:///ledger.db", service="s", tool_prices={"search": lambda _: 1})
    if how == "closed":
        brake.close()
    with brake.scope(tenant="acme") if how == "installed" else suppress():
        with multiprocessing.get_context(method).Pool(2) as pool:
            pool.starmap(work, [(url, how == "their own")] * 2)
"""


@pytest.fixture
def run_pool(provider, tmp_path):
    def run_pool(method, how):
        (tmp_path / "main.py").write_text(PROGRAM)
        command = [sys.executable, "main.py", method, f"{provider.url}/chat/completions", how]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=120).stderr

    return run_pool


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_share_the_cap_of_a_brake_that_was_installed_after_import(method, run_pool, provider, tmp_path):
    run_pool(method, "installed")
    with Brake(ledger=f"sqlite:///{tmp_path}/ledger.db", service="s") as reader:
        assert (provider.calls, reader.spend(tenant="acme").usd) == (3, provider.usd)


def test_a_workers_own_brake_takes_the_place_of_its_parents_without_a_warning(run_pool, provider):
    assert "called again" not in run_pool("spawn", "their own")
    assert provider.calls == 2


def test_a_closed_brake_is_not_handed_on(run_pool, provider):
    run_pool("spawn", "closed")
    assert provider.calls == 10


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
