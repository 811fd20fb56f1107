import gc
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import certifi
import pytest

from tests.support.programs import STARTUP

# The tests start hundreds of processes, each of which would otherwise compile LangChain and the SDKs again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads spin for a tenth of a second in each that imports NumPy.
gc.set_threshold(100_000)  # Collections during the import of LangChain and the SDKs find nothing to free.

# The two longest parts keep the cores busy while those that mostly wait go by. The shortest come last.
FIRST = ("ledger", "pricing", "stack", "cli", "console", "simulation", "brake", "manual", "telemetry", "wire")
# One worker runs each file, and each of these groups, so that servers start and SDKs load only once.
GROUPS = {"ledger": "ledgers", "pricing": "SDKs", "test_clients.py": "SDKs", "test_real_clients.py": "SDKs"}


def pytest_xdist_auto_num_workers(config):
    """Tests often wait for a server, so there are workers to spare. Those that are named run in this process."""
    return min(os.cpu_count() + 2, 8) if config.args_source is config.ArgsSource.TESTPATHS else 0


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    ranks = {folder: rank for rank, folder in enumerate(FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(FIRST)))
    for item in items:
        group = GROUPS.get(item.path.parent.name) or GROUPS.get(item.path.name) or str(item.path)
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    gc.freeze()  # Tests that collect garbage would otherwise walk every imported module each time.


@pytest.fixture(scope="module", autouse=True)
def frozen_afterwards():
    """The same for what a file's tests import, and for the schemas that SDKs build on first use."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def one_certificate(tmp_path_factory):
    """To trust in place of the usual bundle, which each new client would spend 20 to 60 ms on reading."""
    path, end = tmp_path_factory.mktemp("trust") / "one.pem", b"-----END CERTIFICATE-----"
    path.write_bytes(Path(certifi.where()).read_bytes().partition(end)[0] + end)
    return str(path)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path, one_certificate):
    """No test reads the developer's settings or writes to their ledger."""
    for name in list(os.environ):
        if name.startswith(("SPENDBRAKE_", "OTEL_", "LANGSMITH_", "LANGCHAIN_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("SSL_CERT_FILE", one_certificate)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def provider():
    from tests.support.provider import Provider

    with Provider() as provider:
        yield provider


@pytest.fixture
def no_catalogue(monkeypatch):
    """The provider's rates as a setting, for many short programs that would each load the price catalogue."""
    monkeypatch.setenv("SPENDBRAKE_PRICES", '{"gpt-4o": {"input": 2.5, "output": 10}}')


@pytest.fixture
def install():
    """`spendbrake.install` on a ledger in memory, undone after the test."""
    import spendbrake

    with ExitStack() as brakes:
        yield lambda *budgets, **options: brakes.enter_context(
            spendbrake.install(*budgets, **{"ledger": "memory://", **options})
        )


@pytest.fixture(params=["sync", "async"])
def mode(request):
    return request.param
