"""`spendbrake run` under the shells, pools and launchers that host real programs."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.programs import wait_until
from tests.support.provider import Provider
from tests.telemetry.receivers import HttpReceiver, attributes

PYTHON = sys.executable

SPENDER = """
import requests
def spend():
    for _ in range(3):
        requests.post("{url}/chat/completions", json={{"model": "gpt-4o", "messages": []}})
"""
CHILD = "import os, sys, spender; words = [sys.executable, '-c', 'import spender; spender.spend()']\n"


@pytest.fixture
def provider(no_catalogue):
    with Provider() as provider:
        Path("spender.py").write_text(SPENDER.format(url=provider.url))
        yield provider


@pytest.mark.promise(number=1)
@pytest.mark.parametrize(
    "start",
    [
        "import multiprocessing as m; os.environ.clear(); m.get_context('spawn').Process(target=spender.spend).start()",
        "import shlex; os.environ.clear(); os.system(shlex.join(words))",
        "os.execvpe(words[0], words, {})",
        "os.waitpid(os.posix_spawn(words[0], words, {}), 0)",
    ],
    ids=["multiprocessing", "system", "exec", "posix_spawn"],
)
def test_child_with_an_emptied_environment_is_capped_however_it_is_started(run, provider, start):
    result = run("--max-model-calls", "1", "--ledger", "memory://", "--", PYTHON, "-c", CHILD + start)
    assert (result.returncode, provider.calls) == (3, 1), result.stderr


@pytest.mark.promise(number=9)
@pytest.mark.parametrize(
    "start",
    [
        "import multiprocessing\nwith multiprocessing.Pool(1) as pool: pool.apply(spender.spend)",
        "import subprocess; subprocess.run(words, env={'XDG_STATE_HOME': os.environ['XDG_STATE_HOME']})",
    ],
    ids=["killed by its pool", "given a bare environment"],
)
def test_spend_and_halt_of_a_worker_are_shipped(run, provider, start):
    with HttpReceiver() as receiver:
        settings = {"SPENDBRAKE_OTLP_ENDPOINT": receiver.url}
        run("--max-model-calls", "1", "--", PYTHON, "-c", CHILD + start, env=settings)
    assert {"model", "halt"} <= {attributes(span)["spendbrake.kind"] for span in receiver.spans}


def test_ctrl_c_ends_a_shells_loop_whose_every_turn_would_get_a_new_cap():
    loop = 'for turn in 1 2; do "$0" -m spendbrake run -- sh -c "echo $turn >>turns; exec sleep 2"; done'
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(["bash", "-c", loop, PYTHON], start_new_session=True, preexec_fn=heed) as shell:
        wait_until(lambda: Path("turns").exists() and Path("turns").read_text())
        os.killpg(shell.pid, signal.SIGINT)
    assert Path("turns").read_text() == "1\n"


def test_status_is_kept_when_nobody_reads_the_summary(provider):
    reader, writer = os.pipe()
    os.close(reader)
    command = [PYTHON, "-m", "spendbrake", "run", "--max-model-calls", "1", "--ledger", "memory://", "--", PYTHON, "-c"]
    with os.fdopen(writer, "w") as pipe:
        assert subprocess.call([*command, "import spender; spender.spend()"], stdout=pipe, stderr=pipe) == 3
