"""Finding and waiting for the real programs that tests start."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STARTUP = str(ROOT / "tests/support/startup")  # On PYTHONPATH, it makes a Python start and end sooner.


def program(name):
    """The program's path. Where it is missing the test is skipped, except in CI, which installs them all."""
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]))
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; .ci/run installs it")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value
