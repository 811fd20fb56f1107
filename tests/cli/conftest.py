import os
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest

from tests.support.commands import command


@pytest.fixture
def cli():
    return command


@pytest.fixture
def run(capfd):
    """`spendbrake run` in this process. Its command is a real child, whose output comes before the summary."""

    def run(*words, env=None):
        capfd.readouterr()
        with patch.dict(os.environ, env or {}):
            ours = command("run", *words)
        out, err = capfd.readouterr()
        return subprocess.CompletedProcess(words, ours.status, out + ours.out, err + ours.err)

    return run


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """`run` leaves its own behind. A pool that a later test forks would inherit them, and could not be ended."""
    handlers = {number: signal.getsignal(number) for number in signal.Signals}
    yield
    for number, handler in handlers.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


@pytest.fixture
def spawn():
    """Run a command in a process of its own."""

    def spawn(*words, env=None, **options):
        line = [sys.executable, "-m", "spendbrake", *words]
        return subprocess.run(line, capture_output=True, text=True, env=os.environ | (env or {}), **options)

    return spawn
