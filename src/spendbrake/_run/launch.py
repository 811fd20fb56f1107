"""Starting the command, and standing aside until it ends."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from spendbrake._run.cap import GRACE_SECONDS, Cap

_STARTUP = str(Path(__file__).with_name("startup"))
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT", "SIGBREAK")
_FORWARDED = (*_FROM_KEYBOARD, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def launch(command: Sequence[str], cap: Cap) -> int:
    """The command's exit status, as a shell would give it."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []
    received: set[int] = set()

    def forward(number: int, _: object) -> None:
        received.add(number)
        if child is None:
            early.append(number)
        # The terminal has told the child already, and many programs take a second Ctrl-C as "quit at once".
        elif not (signal.Signals(number).name in _FROM_KEYBOARD and _in_foreground()):
            child.send_signal(number)

    for number in filter(None, (getattr(signal, name, None) for name in _FORWARDED)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the child should inherit
            signal.signal(number, forward)
    child = subprocess.Popen(command, env=_environment(cap), close_fds=False)
    for number in early:
        child.send_signal(number)
    threading.Thread(target=_end_after_a_spin, args=(child, cap), daemon=True).start()
    status = child.wait()
    if status == -signal.SIGINT and signal.SIGINT in received:
        atexit.register(_die_of_ctrl_c)  # after the summary
    return 128 - status if status < 0 else status


def _die_of_ctrl_c() -> None:
    """A shell takes any other ending to mean that Ctrl-C was handled, and goes on with its script."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def _end_after_a_spin(child: subprocess.Popen[bytes], cap: Cap) -> None:
    """A process that spins ends itself, but its parent may then start another, or wait for it for ever."""
    while not cap.first_spin():
        if child.returncode is not None:
            return
        time.sleep(0.5)
    time.sleep(2 * GRACE_SECONDS)
    child.terminate()
    time.sleep(GRACE_SECONDS)
    child.kill()


def _environment(cap: Cap) -> dict[str, str]:
    def prepended(name: str, path: str) -> tuple[str, str]:
        return name, os.pathsep.join(filter(None, [path, os.environ.get(name)]))

    # The caps of any runs around this one stay in force.
    ours = dict([prepended("SPENDBRAKE_RUN_CAPS", cap.folder), prepended("PYTHONPATH", _STARTUP)])
    return {**os.environ, **ours, "SPENDBRAKE_RUN_STARTUP": _STARTUP}


def _in_foreground() -> bool:
    if os.name != "posix":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
