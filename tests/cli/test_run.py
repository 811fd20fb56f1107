"""`spendbrake run`, on programs that never import spendbrake, against a provider that keeps its own bill."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
import venv
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest

from spendbrake._money import format_usd
from tests.support.commands import command
from tests.support.programs import wait_until
from tests.support.provider import Provider
from tests.support.sidecar import SidecarProcess

PYTHON = sys.executable
SPENDBRAKE = [PYTHON, "-m", "spendbrake"]
# For programs whose PYTHONPATH is not the tests' own, and so lacks `STARTUP`.
QUICKLY = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n"

AGENT = """
import sys
from langchain_openai import ChatOpenAI
from langchain.agents import create_agent

def search() -> str:
    "Search."
    return "nothing"

model = ChatOpenAI(model="gpt-4o", base_url=sys.argv[1], api_key="none")
create_agent(model, [search]).invoke({"messages": ["go"]}, {"recursion_limit": 200})
"""

# One process gets a bare environment, and the other ignores PYTHONPATH.
PARENT = """
import subprocess, sys
children = [
    subprocess.Popen([sys.executable, "agent.py", sys.argv[1]], env={"XDG_STATE_HOME": sys.argv[2]}),
    subprocess.Popen([sys.executable, "-I", "../agent.py", sys.argv[1]], cwd="elsewhere"),
]
for child in children:
    child.wait()
"""

CALLS = """
from langchain_core.language_models import FakeListChatModel
for number in range(1, 10):
    FakeListChatModel(responses=["hi"]).invoke("hi")
    print(number, flush=True)
"""

OWN_BRAKE = """
import spendbrake
from spendbrake.testing import Reply, ScriptedModel
prices = {{"mine": spendbrake.Price(input=0, output=10)}}
brake = spendbrake.{how}(spendbrake.Budget(usd=100), ledger="sqlite:///own.db", prices=prices)
model = ScriptedModel(model_name="mine", replies=[Reply(input_tokens=1, output_tokens=1000)])
for _ in range(50):
    model.invoke("hi", {{"callbacks": [brake.handler]}})
"""


RUNAWAY = """
import asyncio, spendbrake
from langchain.agents import create_agent
from spendbrake.testing import Reply, ScriptedModel

def search() -> str:
    "Search."
    {in_tool}
    return "nothing"

middleware = []
{setup}
model = ScriptedModel(replies=[Reply(tool="search", input_tokens=1, output_tokens=1000)])
run = {{"messages": ["go"]}}, {{"configurable": {{"thread_id": "t1"}}, "recursion_limit": 20}}
try:
    asyncio.run(create_agent(model, [search], middleware=middleware).ainvoke(*run))
except Exception:
    pass
"""


def runaway(setup="", in_tool=""):
    """A program that ends well whatever stops its agent."""
    return [PYTHON, "-c", RUNAWAY.format(setup=setup, in_tool=in_tool)]


def halts():
    report = json.loads(command("report", "--thread", "t1", "--json").out)
    assert report["state"] == "halted"
    return [(each["budget"], each["limit"]) for each in report["crossings"] if each["kind"] == "halt"]


def total(*words):
    return Decimal(json.loads(command("report", "--json", *words).out)["total"]["usd"])


@pytest.mark.promise(number=1)
def test_grandchildren_share_one_cap(spawn):
    Path("agent.py").write_text(QUICKLY + AGENT)
    Path("parent.py").write_text(PARENT)
    Path("elsewhere").mkdir()
    with Provider() as provider:
        shell = ["sh", "-c", '"$@"; exit 0', "sh", PYTHON, "parent.py", provider.url, os.environ["XDG_STATE_HOME"]]
        result = spawn("run", "--max-cost", "$0.25", "--", *shell)
    assert result.returncode == 3
    assert Decimal("0.2") < provider.usd <= Decimal("0.25")
    *_, row, halt = result.stderr.splitlines()
    assert (row.split()[0], row.split()[-1]) == ("Total", format_usd(provider.usd))
    assert halt.startswith("Halted: Budget 'spendbrake run' has spent")
    assert halt.endswith("a higher --max-cost.")
    assert total() == provider.usd


@pytest.mark.promise(number=5)
@pytest.mark.parametrize("how", ["install", "Brake"])
def test_program_with_its_own_brake_is_capped_at_its_own_prices_and_counted_once(run, how):
    result = run("--max-cost", "0.05", "--", PYTHON, "-c", OWN_BRAKE.format(how=how))
    assert result.returncode == 3
    assert Decimal("0.03") < total("--ledger", "sqlite:///own.db") <= Decimal("0.05")
    assert total() == 0


@pytest.mark.promise(number=8)
@pytest.mark.parametrize(
    ("flag", "setup"),
    [
        ("--max-model-calls", ""),
        ("--max-tool-calls", ""),
        ("--max-model-calls", "middleware = [spendbrake.install(spendbrake.Budget(usd=9)).middleware()]"),
    ],
    ids=["model", "tool", "own brake"],
)
def test_halt_by_the_cap_is_reported_and_exported_once(run, tmp_path, flag, setup):
    with SidecarProcess(tmp_path / "sidecar") as sidecar:
        result = run(flag, "2", "--", *runaway(setup), env={"SPENDBRAKE_OTLP_ENDPOINT": sidecar.url})
        metrics = sidecar.metrics()
    assert result.returncode == 3
    assert halts() == [("spendbrake run", "2")]
    assert metrics.total("spendbrake_halts_total") == 1
    [alert] = metrics.find("spendbrake_last_halt_timestamp_seconds")
    assert (alert.labels["budget"], alert.labels["thread_id"]) == ("spendbrake run", "t1")


def test_halt_by_the_cap_is_recorded_although_the_process_ends_abruptly(run):
    program = (
        "import os; from spendbrake.testing import ScriptedModel\n"
        "try: ScriptedModel().invoke('hi', {'configurable': {'thread_id': 't1'}})\n"
        "finally: os._exit(0)"
    )
    assert run("--max-model-calls", "0", "--", PYTHON, "-c", program).returncode == 3
    assert halts() == [("spendbrake run", "0")]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("spendbrake.Budget(model_calls=2)", 3),
        ("spendbrake.Budget(model_calls=2, enforce=False)", 0),
        ("policy=lambda action: spendbrake.Decision.deny()", 0),
    ],
)
def test_programs_own_budget_sets_the_status_but_its_policy_and_step_limit_do_not(run, arguments, status):
    assert run("--max-cost", "9", "--", *runaway(f"spendbrake.install({arguments})")).returncode == status


def test_halt_of_a_block_is_not_the_commands(run):
    program = """
import spendbrake, spendbrake.testing
try:
    with spendbrake.install().scope(model_calls=0):
        spendbrake.testing.ScriptedModel().invoke("hi")
except spendbrake.BudgetExceeded as halt:
    print(halt.budget)
"""
    result = run("--max-cost", "9", "--", PYTHON, "-c", program)
    assert (result.returncode, result.stdout) == (0, "scope\n")


WITHOUT_LANGCHAIN = """
import asyncio, atexit, sys
atexit.register(lambda: print("langchain_core" in sys.modules))
url, ask = sys.argv[1], dict(model="gpt-4o", messages=[{"role": "user", "content": "Go on."}])

def by_openai():
    import openai
    openai.OpenAI(base_url=url + "/v1", api_key="none").chat.completions.create(**ask)

def by_requests():
    import requests
    requests.post(url + "/v1/chat/completions", json=ask)

def by_httpx():
    import httpx
    httpx.post(url + "/v1/chat/completions", json=ask)

def by_aiohttp():
    import aiohttp
    async def post():
        async with aiohttp.request("POST", url + "/v1/chat/completions", json=ask):
            pass
    asyncio.run(post())

def by_boto3():
    import boto3
    keys = dict(aws_access_key_id="key", aws_secret_access_key="secret")
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    messages = [{"role": "user", "content": [{"text": "Go on."}]}]
    client.converse(modelId="global.anthropic.claude-sonnet-4-6", messages=messages)

for _ in range(9):
    globals()["by_" + sys.argv[2]]()
"""


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("client", ["openai", "requests", "httpx", "aiohttp", "boto3"])
def test_program_with_no_langchain_is_capped_from_its_first_call_and_never_imports_it(run, provider, client):
    provider.reply_tokens = 16_000
    if client == "boto3":
        provider.rates, provider.aws_secret = (Decimal(3), Decimal(15)), "secret"
    words = [PYTHON, "-c", WITHOUT_LANGCHAIN, provider.origin, client]
    result = run("--max-cost", "0.05", "--", *words, env={"AWS_EC2_METADATA_DISABLED": "true"})
    assert (result.returncode, result.stdout) == (3, "False\n")
    assert Decimal("0.04") < total() == provider.usd <= Decimal("0.05")


def test_request_price_caps_a_paid_search(run, provider):
    program = f"import requests\nfor _ in range(9): requests.get('{provider.origin}/search')"
    price = f"127.0.0.1:{provider.port}/search=$0.008"
    result = run("--max-cost", "0.02", "--request-price", price, "--", PYTHON, "-c", program)
    assert (result.returncode, provider.searches, total()) == (3, 2, provider.usd)


@pytest.mark.parametrize("typed", ["example.test", "example.test=cheap", "=1", "*.example.test=1"])
def test_bad_request_price_is_refused_before_the_command_starts(typed):
    result = command("run", "--request-price", typed, "--", "touch", "started")
    assert (result.status, "--request-price" in result.err, Path("started").exists()) == (2, True, False)


@pytest.mark.parametrize("flag", [["--max-cost", "1"], ["--max-tokens=9"]])
def test_limit_after_the_command_is_refused_unless_it_is_plainly_the_commands(flag):
    refused = command("run", "true", *flag)
    assert (refused.status, "would cap nothing" in refused.err) == (2, True)
    assert command("run", "--", "true", *flag).status == 0


KILLED = """
import os, sys, threading, time, urllib3
ask = dict(model="gpt-4o", messages=[{"role": "user", "content": "Go."}])
for _ in range(4):
    threading.Thread(target=urllib3.request, args=("POST", sys.argv[1]), kwargs=dict(json=ask)).start()
while not os.path.exists("sent"):
    time.sleep(0.01)
time.sleep(0.3)  # for the others to reach their wait
os._exit(0)
"""


@pytest.mark.promise(number=4)
def test_killed_program_is_charged_only_for_the_call_that_it_sent_and_only_what_that_was_allowed(provider, monkeypatch):
    provider.seconds = 60
    words = ["run", "--max-cost", "0.005", "--", PYTHON, "-c", KILLED, f"{provider.url}/chat/completions"]
    with subprocess.Popen([*SPENDBRAKE, *words], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: provider.received)
        Path("sent").touch()
        said = process.stderr.read()
    assert ("No call was finished" in said, "outside any run" in said) == (True, False)
    monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns: now() + 60 * 10**9)  # Its hold expires.
    assert Decimal("0.004") < total() <= Decimal("0.005")


def test_connection_that_no_hook_made_is_named_at_the_end(run, provider):
    program = f"""
import socket, urllib.request
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda _, *rest: resolve("127.0.0.1", *rest)
urllib.request.urlopen("http://test.openai.azure.com:{provider.port}/search")
"""
    result = run("--max-cost", "1", "--", PYTHON, "-c", program, env={"no_proxy": "*"})
    assert (result.returncode, provider.searches) == (0, 1)
    assert "Not capped: A connection to test.openai.azure.com" in result.stderr


SPINNER = """
import itertools, signal, sys, time, requests
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    for _ in {tries}:
        try:
            requests.post(sys.argv[1] + "/chat/completions", json=dict(model="gpt-4o", messages=[{{"role": "user"}}]))
        except {caught}:
            time.sleep(0.01)
finally:
    print("saved")
"""


@pytest.mark.parametrize(
    ("limit", "caught", "said"),
    [("flag", "Exception", "saved\n"), ("settings", "Exception", "saved\n"), ("flag", "BaseException", "")],
)
@pytest.mark.timeout(120)
def test_program_that_swallows_its_halt_and_spins_is_ended(run, provider, no_catalogue, limit, caught, said):
    flags, variables = (
        (["--max-model-calls", "1"], {}) if limit == "flag" else ([], {"SPENDBRAKE_BUDGET_MODEL_CALLS": "1"})
    )
    words = [PYTHON, "-c", SPINNER.format(tries="itertools.count()", caught=caught), provider.url]
    result = run(*flags, "--spin-seconds", "0", "--", *words, env=variables)
    assert (result.returncode, result.stdout, provider.calls) == (3, said, 1)
    assert "It was ended, because it went on trying" in result.stderr


SLOW_SPINNER = """
import signal, time
from langchain_core.runnables import RunnableLambda
from spendbrake.testing import ScriptedModel
signal.signal(signal.SIGINT, signal.default_int_handler)
chain = RunnableLambda(lambda text: time.sleep(0.01) or text) | ScriptedModel()
for _ in range(200):
    try:
        chain.invoke("Go.")
    except Exception:
        pass
"""


def test_program_that_spins_is_ended_though_its_refused_runs_use_up_more_seconds(run):
    result = run("--max-seconds", "0.05", "--spin-seconds", "0", "--", PYTHON, "-c", SLOW_SPINNER)
    assert (result.returncode, "It was ended" in result.stderr) == (3, True)


def test_program_that_is_refused_for_the_rest_of_its_batch_finishes(run, provider, no_catalogue):
    words = [PYTHON, "-c", SPINNER.format(tries="range(40)", caught="Exception"), provider.url]
    result = run("--max-model-calls", "1", "--spin-seconds", "100", "--", *words)
    assert (result.returncode, "It was ended" in result.stderr, "Traceback" in result.stderr) == (3, False, False)


def test_limit_of_zero_stops_a_capped_command(run):
    stop = f"import subprocess; subprocess.run({[*SPENDBRAKE, 'limit', '--thread', 't1', '--usd', '0']})"
    assert run("--max-cost", "9", "--", *runaway(in_tool=stop)).returncode == 3
    assert halts() == [("operator", "0")]
    assert total() < Decimal("0.02")


def test_nested_run_cannot_lift_the_cap_around_it(run):
    inner = [*SPENDBRAKE, "run", "--max-model-calls", "5", "--", PYTHON, "-c", CALLS]
    result = run("--max-model-calls", "2", "--", *inner)
    assert (result.returncode, result.stdout.split()) == (3, ["1", "2"])


def test_budget_in_the_settings_halts_the_command_too(run):
    result = run("--", PYTHON, "-c", CALLS, env={"SPENDBRAKE_BUDGET_MODEL_CALLS": "1"})
    assert (result.returncode, result.stdout.split()) == (3, ["1"])


@pytest.mark.promise(number=5)
@pytest.mark.parametrize("own", ["Brake(ledger='memory://').scope()", "install(ledger='memory://')"])
def test_settings_still_cover_the_calls_that_the_programs_own_brake_does_not(run, provider, no_catalogue, own):
    program = f"""
import httpx, spendbrake
messages = [{{"role": "user", "content": "Hi"}}]
def call():
    httpx.post("{provider.url}/chat/completions", json={{"model": "gpt-4o", "messages": messages}})
with spendbrake.{own}:
    call()
for _ in range(5):
    call()
"""
    result = run("--", PYTHON, "-c", program, env={"SPENDBRAKE_BUDGET_MODEL_CALLS": "2"})
    assert (result.returncode, provider.calls, total()) == (3, 3, provider.usd * 2 / 3)


@pytest.mark.parametrize(
    "first",
    [
        "import langgraph.graph",
        "import spendbrake.testing",
        "import importlib; importlib.import_module('langchain.agents')",
        "import concurrent.futures as f\n"
        "list(f.ThreadPoolExecutor().map(__import__, ['langchain_core.messages', 'langchain_core.tools']))",
    ],
)
def test_cap_attaches_whatever_is_imported_first(run, first):
    program = f"{QUICKLY}{first}\n{CALLS}"
    result = run("--max-model-calls", "1", "--", "env", "PYTHONPATH=.", PYTHON, "-c", program)
    assert (result.returncode, result.stdout.split()) == (3, ["1"])


def test_streams_status_and_sitecustomize_pass_through_and_nothing_heavy_loads(spawn):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 'theirs'")
    program = (
        "import asyncio, httpx, requests, sitecustomize, sys\n"
        "print(input(), sitecustomize.MARK, 'spendbrake' in sys.modules); sys.exit(7)"
    )
    result = spawn("run", "--max-cost", "1", PYTHON, "-c", program, input="hello", env={"PYTHONPATH": "site"})
    assert (result.returncode, result.stdout) == (7, "hello theirs False\n")


def test_import_errors_and_warnings_read_as_they_do_without_the_watch(run):
    Path("old.py").write_text("import warnings; warnings.warn('old', stacklevel=2); import absent")
    plain = subprocess.run([PYTHON, "-c", "import old"], capture_output=True, text=True)
    assert "<string>:1: UserWarning" in plain.stderr
    assert run("--", PYTHON, "-c", "import old").stderr.startswith(plain.stderr)


@pytest.mark.parametrize("module", ["langchain_core", "openai", "google.genai"])
def test_langchain_or_an_sdk_where_spendbrake_is_missing_fails_with_the_fix(run, module):
    venv.create("bare", symlinks=True)
    Path(module.replace(".", "/")).mkdir(parents=True)
    program = f"try:\n    import {module}\nexcept BaseException:\n    pass\nprint('uncapped')"
    result = run("--max-cost", "1", "--", "bare/bin/python", "-c", program)
    assert (result.returncode, result.stdout) == (2, "")
    assert "bare/bin/python -m pip install ." in result.stderr


def test_any_other_program_where_spendbrake_is_missing_goes_on_and_is_named(run, provider):
    venv.create("bare", symlinks=True)
    program = f"import urllib.request; print(urllib.request.urlopen('{provider.origin}/search').status)"
    result = run("--max-cost", "1", "--", "bare/bin/python", "-c", program)
    assert (result.returncode, result.stdout) == (0, "200\n")
    assert "bare/bin/python used the network but could not be capped" in result.stderr


def test_http_client_that_has_moved_ends_the_process(run):
    Path("httpx.py").touch()
    program = "import httpx, http.client; http.client.HTTPConnection('127.0.0.1'); print('uncapped')"
    result = run("--max-cost", "1", "--", PYTHON, "-c", program)
    assert (result.returncode, result.stdout, "cannot hook httpx" in result.stderr) == (2, "", True)


def test_process_that_outlives_the_command_does_not_get_a_new_cap(run):
    saved = run("--max-cost", "1", "--", PYTHON, "-c", "import os, json; print(json.dumps(dict(os.environ)))")
    late = subprocess.run([PYTHON, "-c", CALLS], env=json.loads(saved.stdout), capture_output=True, text=True)
    assert (late.returncode, late.stdout) == (2, "")
    assert "has ended" in late.stderr


def test_command_that_does_not_exist_is_named(spawn):
    result = spawn("run", "--", "./missing")
    assert (result.returncode, "'./missing' cannot be run" in result.stderr) == (127, True)


WAITER = """
import pathlib, signal, sys, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
pathlib.Path("ready").touch()
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(seen))
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 11), (signal.SIGTERM, 128 + signal.SIGTERM)])
def test_signal_reaches_the_command(number, status):
    # A shell starts its background jobs, and so maybe these tests, with SIGINT ignored, which `run` would respect.
    heed = partial(signal.signal, number, signal.SIG_DFL)
    words = [*SPENDBRAKE, "run", "--", PYTHON, "-c", WAITER]
    with subprocess.Popen(words, start_new_session=True, preexec_fn=heed) as process:
        wait_until(Path("ready").exists)
        process.send_signal(number)
    assert process.returncode == status


def test_ctrl_c_at_a_terminal_reaches_the_command_once():
    keyboard, terminal = pty.openpty()
    login = [PYTHON, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"]
    with subprocess.Popen([*login, *SPENDBRAKE, "run", "--", PYTHON, "-c", WAITER], stdin=terminal) as process:
        wait_until(Path("ready").exists)
        os.write(keyboard, b"\x03")
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 11
