"""Graphs served by the real `langgraph dev`, driven through its SDK, against a provider that keeps its own bill."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest
from langgraph_sdk import get_sync_client

from tests.manual.servers import serving
from tests.support.programs import STARTUP, program, wait_until
from tests.support.provider import Provider
from tests.support.sidecar import SidecarProcess

GRAPHS = ["end", "error", "interrupt", "factory", "plain", "blocking"]
GO = {"messages": [{"role": "user", "content": "Go on."}]}
LIMIT = Decimal("0.05")
BLOCKED = "Blocking call to"
TURNS = 8  # They cost more than the limit, and less than twice it.


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One server for all the graphs, on the default ledger and service, with export on."""
    command = [program("langgraph"), "dev", "--no-browser", "--no-reload"]
    home = tmp_path_factory.mktemp("served")
    project, log = home / "support", home / "server.log"
    project.mkdir()
    shutil.copy(Path(__file__).with_name("served_graphs.py"), project)
    # The server runs the file once for each graph in it, and so installs a brake each time.
    graphs = {name: f"./served_graphs.py:{name}" for name in GRAPHS}
    (project / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
    with Provider(turns=TURNS) as provider, SidecarProcess(home / "sidecar") as sidecar:
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": STARTUP,
            "HOME": str(home),
            "LANGGRAPH_CLI_NO_ANALYTICS": "1",
            "LANGGRAPH_NO_VERSION_CHECK": "true",
            "PROVIDER_URL": provider.url,
            "SPENDBRAKE_OTLP_ENDPOINT": sidecar.url,
        }
        with (
            serving(command, log, cwd=project, env=environment) as url,
            get_sync_client(url=url, api_key=None) as client,
        ):
            assert BLOCKED not in log.read_text()
            yield SimpleNamespace(
                client=client, log=log, provider=provider, sidecar=sidecar, project=project, environment=environment
            )


class Thread:
    """One thread on the server, and the provider's bill for it."""

    def __init__(self, served, graph):
        self._served, self._graph, self._billed_before = served, graph, served.provider.usd
        self._logged_before = served.log.stat().st_size
        self.id = served.client.threads.create()["thread_id"]

    @property
    def bill(self):
        return self._served.provider.usd - self._billed_before

    @property
    def state(self):
        return self._served.client.threads.get_state(self.id)

    @property
    def log(self):
        return self._served.log.read_bytes()[self._logged_before :].decode()

    def run(self, **request):
        """What was streamed, by kind of event."""
        streamed = {"custom": [], "error": [], "messages": []}
        modes = ["custom", "messages-tuple"]
        for part in self._served.client.runs.stream(self.id, self._graph, stream_mode=modes, **request):
            streamed.setdefault(part.event, []).append(part.data)
        return streamed

    def check_halted(self, streamed):
        [event] = streamed["custom"]
        assert event["spendbrake"]["halted"]["account"] == f"thread={self.id}"
        assert Decimal(event["spendbrake"]["halted"]["spent"]) == self.bill
        assert LIMIT / 2 < self.bill <= LIMIT

    def raise_limit(self, users_text):
        """Run the very command that the halt logged, in another process. The user is not shown it."""
        assert "reached its limit on spending" in users_text
        assert "spendbrake limit" not in users_text
        command = shlex.split(re.search(rf"spendbrake limit --thread {self.id} [\w .-]+", self.log)[0])
        done = subprocess.run(
            [sys.executable, "-m", *command],
            cwd=self._served.project,
            env=self._served.environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "$0.05 -> $0.10" in done.stdout

    def check_finished(self, streamed):
        assert (streamed["error"], streamed["custom"]) == ([], [])
        state = self.state
        assert state["next"] == []
        assert state["values"]["messages"][-1]["response_metadata"]["finish_reason"] == "stop"
        assert LIMIT < self.bill <= 2 * LIMIT
        assert self._served.provider.invalid == 0
        self._check_export()
        assert BLOCKED not in self.log, self.log

    def _check_export(self):
        sidecar, billed = self._served.sidecar, pytest.approx(float(self._served.provider.usd), abs=1e-12)
        wait_until(lambda: sidecar.total("spendbrake_cost_usd_total", service="support") == billed)
        wait_until(lambda: sidecar.total("spendbrake_thread_halts", thread_id=self.id) == 1)


@pytest.mark.promise(number=7)
@pytest.mark.parametrize("graph", ["end", "factory"])
def test_served_agent_ends_with_a_notice_and_goes_on_after_the_limit_command(served, graph):
    thread = Thread(served, graph)
    streamed = thread.run(input=GO)
    assert streamed["error"] == []
    thread.check_halted(streamed)
    values = thread.state["values"]
    assert Decimal(values["spend"]["usd"]) == thread.bill
    assert values["spend"]["halted"]["budget"] == "thread"

    thread.raise_limit(values["messages"][-1]["content"])
    thread.check_finished(thread.run(input=GO))
    spend = thread.state["values"]["spend"]
    assert (Decimal(spend["usd"]), spend["halted"]) == (thread.bill, None)


@pytest.mark.promise(number=7)
@pytest.mark.parametrize("graph", ["error", "plain"])
def test_served_run_fails_with_the_halt_and_resumes_after_the_limit_command(served, graph):
    thread = Thread(served, graph)
    streamed = thread.run(input=GO)
    thread.check_halted(streamed)
    [error] = streamed["error"]
    assert error["error"] == "BudgetExceeded"

    thread.raise_limit(error["message"])
    thread.check_finished(thread.run(input=None))


@pytest.mark.promise(number=7)
def test_served_agent_pauses_and_resumes_after_the_limit_command(served):
    thread = Thread(served, "interrupt")
    thread.check_halted(thread.run(input=GO))
    [pause] = thread.state["interrupts"]

    thread.raise_limit(pause["value"]["message"])
    thread.check_finished(thread.run(command={"resume": True}))


def test_a_call_that_blocks_the_servers_loop_is_noticed(served):
    thread = Thread(served, "blocking")
    assert [error["error"] for error in thread.run(input=GO)["error"]] == ["BlockingError"]
    assert BLOCKED in thread.log
