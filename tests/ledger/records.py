"""Short ways to write the ledger's records."""

import gc
import itertools
import multiprocessing
import resource
import traceback
from contextlib import contextmanager

from msgspec.structs import replace

from spendbrake._journal import Account, Amounts, Entry
from spendbrake._ledger import UNLIMITED, Claim
from spendbrake._ledger.records import SERVICE_KEY

THREAD, SERVICE = Account("thread", "thread note"), Account(SERVICE_KEY, "service note")
LIVE, OVERDUE = 600, 0  # times to live

forking = multiprocessing.get_context("fork")
_ids = itertools.count()


def usd(nanousd):
    return (nanousd, 0, 0, 0, 0)


def claim(account=THREAD, ceiling=UNLIMITED, note=""):
    return Claim(account, (ceiling, *[UNLIMITED] * 4), note)


def entry(id=None, nanousd=0, **fields):
    defaults = {
        "kind": "model",
        "name": "gpt",
        "started_ns": 0,
        "ended_ns": 1,
        "thread": "t",
        "run": "r",
        "trace_id": "a" * 32,
        "span_id": "b" * 16,
        "accounts": (THREAD, SERVICE),
        "amounts": Amounts(nanousd),
    }
    return Entry(id=id or f"entry-{next(_ids)}", **defaults | fields)


def as_read(*entries):
    """As the journal returns them."""
    return [replace(each, accounts=(), limits=(), destination="") for each in entries]


def standing(ledger, account=THREAD):
    """An account's nanodollars: spent, and held."""
    [balance] = ledger.read([account])
    return balance.spent.nanousd, balance.held[0]


def prune_all(ledger):
    while ledger.prune():
        pass


def fork(work, *args):
    process = forking.Process(target=work, args=args)
    gc.disable()  # Or the child's collector would copy all of this process's memory.
    process.start()
    gc.enable()
    return process


def in_processes(count, work):
    """What `work(index)` returns in each of `count` forked processes that start together."""
    start, results = forking.Barrier(count), forking.SimpleQueue()

    def run(index):
        start.wait()
        try:
            results.put(work(index))
        except BaseException:  # which includes a failed pytest.raises
            results.put(RuntimeError(traceback.format_exc()))

    processes = [fork(run, index) for index in range(count)]
    returned = [results.get() for _ in processes]
    for process in processes:
        process.join()
    assert not [result for result in returned if isinstance(result, Exception)]
    return returned


@contextmanager
def full_disk():
    """The kernel refuses this process's writes to any file, pytest's output included, so use it in a child."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
