"""The part of `spendbrake doctor` that proves that each installed client is metered."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from spendbrake._ledger import Ledger
from spendbrake._rules import connections

_SECONDS = 300
_RECENT_NS = 7 * 86_400 * 10**9
# The probes must use none of the user's settings, keys, proxies or tracing.
_KEPT_VARIABLES = ("PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "HOME", "LD_LIBRARY_PATH", "SYSTEMROOT")


def check_clients() -> Iterator[tuple[str, bool, str]]:
    """What was checked, whether it is well, and what was found. It runs in a process of its own."""
    command = [sys.executable, "-m", "spendbrake._cli.probes"]
    variables = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    with tempfile.TemporaryDirectory(prefix="spendbrake-doctor-") as folder:
        variables |= {"XDG_STATE_HOME": folder, "SPENDBRAKE_SPOOL_DIR": folder}
        try:
            done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            yield "Clients", False, f"The calls on loopback did not end within {_SECONDS} seconds."
            return
    if done.returncode:
        yield "Clients", False, f"The calls on loopback could not be made: {done.stderr.strip().rpartition(chr(10))[2]}"
        return
    faults: dict[str, str | None] = json.loads(done.stdout.splitlines()[-1])
    if metered := [name for name, fault in faults.items() if fault is None]:
        yield "Clients", True, f"A call on loopback was metered through each of {', '.join(metered)}."
    yield from (("Clients", False, f"{name} {fault}") for name, fault in faults.items() if fault)


def check_connections(ledger: Ledger) -> Iterator[tuple[str, bool, str]]:
    for connection in connections.noted(ledger):
        if time.time_ns() - connection.at_ns < _RECENT_NS:
            yield "Clients", False, connections.explain(connection.host)
