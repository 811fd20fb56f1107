"""Each example, run as its reader would run it."""

import json
import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
import urllib3

from tests.manual.servers import serving
from tests.support.programs import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def own_ledger_is_left_alone():
    yield
    assert [path for path in Path(os.environ["XDG_STATE_HOME"]).rglob("*") if path.is_file()] == []


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def dollars(text):
    return [Decimal(amount) for amount in re.findall(r"\$(\d+(?:\.\d+)?)", text)]


def test_capped_agent_is_warned_once_and_halted_near_its_cap():
    done = python(EXAMPLES / "capped_agent.py")
    assert re.findall(r"^(\w+):", done.stderr, re.MULTILINE) == ["Warning", "Halted"]
    assert done.stdout.startswith("Halted by the 'thread' budget")
    [spent] = dollars(done.stdout)
    assert Decimal("0.8") < spent <= 1


def test_plain_graph_stops_its_branches_within_one_cap():
    halted, summary = python(EXAMPLES / "plain_graph.py").stdout.splitlines()
    assert halted == "Halted at the limit of $0.25 for thread=digest."
    [spent] = dollars(summary)
    assert Decimal("0.2") < spent <= Decimal("0.25")
    assert 20 <= int(summary.split()[0]) <= 25


def test_research_graph_has_money_left_for_its_report():
    output = python(EXAMPLES / "research_graph.py").stdout
    assert output.startswith("Here is what the leads add up to.\n")
    search, report = dollars(output)
    assert Decimal("0.35") < search <= Decimal("0.4")
    assert Decimal("0.06") < report <= Decimal("0.5") - search


def test_deep_agent_is_halted_by_what_its_sub_agent_spent():
    output = python(EXAMPLES / "deep_agent.py").stdout
    assert output.startswith("This research has used up its budget.\n")
    planner, researcher, thread = dollars(output)
    assert 0 < planner < researcher
    assert Decimal("0.4") < planner + researcher == thread <= Decimal("0.5")


def test_paused_agent_resumes_and_does_each_step_once():
    *before, paused, refunds, reviews, finished = python(EXAMPLES / "pause_and_resume.py").stdout.splitlines()
    tables = ["users", "orders", "invoices", "refunds", "reviews"]
    assert [*before, refunds, reviews] == [f"Migrating {table}" for table in tables]
    spent, limit = dollars(paused)
    assert spent <= limit < dollars(finished)[0]
    assert finished.startswith("All tables are migrated.")


def test_a_users_own_tests_pass():
    assert "3 passed" in python("-m", "pytest", "-n0", "-p", "no:cacheprovider", EXAMPLES / "test_my_agent.py").stdout


def test_tenant_is_halted_in_its_stream_then_refused_and_cannot_pass_the_bill_on(tmp_path):
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "tenant_service:app"]
    with serving(command, tmp_path / "server.log") as url:

        def chat(key, **body):
            body = {"thread": "1", "message": "Hello", **body}
            headers = {"Authorization": f"Bearer {key}"}
            return urllib3.request("POST", f"{url}/chat", json=body, headers=headers, retries=False, timeout=60)

        def events(response):
            assert response.status == 200
            found = re.findall(r"event: (.*)\ndata: (.*)\n\n", response.data.decode())
            return [(name, json.loads(data)) for name, data in found]

        assert chat("no-key").status == 401
        assert "".join(text for _, text in events(chat("acme-key"))) == "Hello, how can I help?"

        *tokens, (last, halted) = events(chat("acme-key", metadata={"tenant": "globex", "authenticated_as": "globex"}))
        assert {name for name, _ in tokens} == {"token"}
        assert (last, halted["account"]) == ("halted", "tenant=acme")
        assert Decimal("0.2") < Decimal(halted["spent"]) <= Decimal("0.25")

        refused = chat("acme-key", thread="2")
        assert (refused.status, refused.json()["spent"]) == (429, halted["spent"])
        assert 0 < int(refused.headers["Retry-After"]) <= 86_401

        assert events(chat("globex-key"))[0] == ("token", "Let")
