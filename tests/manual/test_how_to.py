"""The servers on the how-to pages, saved and used as the page says, with no setting that it does not give."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from decimal import Decimal
from types import SimpleNamespace

import pytest
import urllib3

from tests.manual.pages import fences
from tests.manual.servers import serving
from tests.support.programs import ROOT, STARTUP, program
from tests.support.provider import Provider


@contextmanager
def following(name, files, command, home):
    """`files` says where each kind of block is saved."""
    page, project = ROOT / "docs/how-to" / name, home / "project"
    project.mkdir()
    for kind, file in files.items():
        [fence] = fences(page, kind)
        (project / file).write_text(fence.content)
    with Provider(reply_tokens=12_000) as provider:
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": STARTUP,
            "HOME": str(home),
            "LANGGRAPH_CLI_NO_ANALYTICS": "1",
            "LANGGRAPH_NO_VERSION_CHECK": "true",
            "OPENAI_BASE_URL": provider.url,
            "OPENAI_API_KEY": "none",
        }

        def post(path, body, **headers):
            return urllib3.request("POST", url + path, json=body, headers=headers, retries=False, timeout=120)

        def run(line):
            words = shlex.split(line, comments=True)
            subprocess.run([sys.executable, "-m", *words], cwd=project, env=environment, check=True)

        with serving(command, home / "server.log", cwd=project, env=environment) as url:
            lines = [line for fence in fences(page, "sh") for line in fence.content.splitlines()]
            commands = [line for line in lines if line.startswith("spendbrake ")]
            yield SimpleNamespace(provider=provider, post=post, run=run, commands=commands)


@pytest.mark.promise(number=7)
def test_langgraph_server_pauses_a_thread_at_its_limit_and_resumes_it(tmp_path):
    command = [program("langgraph"), "dev", "--no-browser", "--no-reload"]
    with following("langgraph-server.md", {"python": "graph.py", "json": "langgraph.json"}, command, tmp_path) as page:
        thread = page.post("/threads", {}).json()["thread_id"]

        def run_until_paused(**request):
            state = page.post(f"/threads/{thread}/runs/wait", {"assistant_id": "agent", **request}).json()
            assert "__interrupt__" in state, state

        run_until_paused(input={"messages": [["user", "Do I need a coat?"]]})
        assert 4 < page.provider.usd <= 5

        [raise_limit] = page.commands
        page.run(raise_limit.replace("THREAD_ID", thread))
        run_until_paused(command={"resume": True})
        assert 8 < page.provider.usd <= 10


def test_web_service_holds_a_tenant_to_its_plan_and_obeys_the_operator(tmp_path):
    command = [sys.executable, "-m", "uvicorn", "service:app"]
    with following("web-service.md", {"python": "service.py", "toml": "spendbrake.toml"}, command, tmp_path) as page:

        def chat():
            return page.post("/chat", {"thread": "1", "message": "Hello"}, Authorization="Bearer acme-key").status

        assert [chat() for _ in range(5)] == [200, 200, 200, 200, 429]
        assert page.provider.usd <= Decimal("0.5")

        _quotas, raise_tier, _raise_tenant, stop, clear_stop, _changes = page.commands
        for line, status in ((raise_tier, 200), (stop, 429), (clear_stop, 200)):
            page.run(line)
            assert chat() == status
