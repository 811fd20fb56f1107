"""Opening a SQLite ledger, and what it does when the file or the disk is at fault."""

import sqlite3
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

from spendbrake._errors import LedgerError
from spendbrake._journal import Amounts
from spendbrake._ledger import open_ledger
from spendbrake._ledger.sql import sqlite
from tests.ledger.records import THREAD, entry, forking, full_disk, in_processes, standing


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def path(tmp_path):
    """A closed ledger that has some spend."""
    path = tmp_path / "store" / "ledger.db"
    with closing(open_ledger(f"sqlite:///{path}", "s")) as ledger:
        ledger.settle([entry(nanousd=1) for _ in range(9)])
        ledger.prune()  # so that the spend is only partly in the totals
        ledger.settle([entry(nanousd=1)])
    return path


def test_a_relative_path_is_fixed_at_opening_and_its_files_are_private(tmp_path, monkeypatch):
    ledger = open_ledger("sqlite:///new/folder/ledger.db", "s")
    ledger.close()
    monkeypatch.chdir("new")
    ledger.settle([entry()])
    folder = tmp_path / "new" / "folder"
    assert ledger.url == f"sqlite:///{folder}/ledger.db"
    assert [stat.S_IMODE(file.stat().st_mode) for file in (folder, *folder.iterdir())] == [0o700, *[0o600] * 3]


def test_each_ledger_in_memory_is_its_own_and_a_forked_child_gets_a_copy():
    first, second = open_ledger("memory://", "s"), open_ledger("memory://", "s")
    first.settle([entry(nanousd=1)])
    assert in_processes(1, lambda _: first.settle([entry(nanousd=1)])[0][0].spent.nanousd) == [2]
    assert (standing(first), standing(second)) == ((1, 0), (0, 0))
    assert first.identity() != second.identity()


def test_many_processes_may_create_the_file_at_once(sqlite_url):
    start = forking.Barrier(24)

    def create(attempt):
        start.wait(60)
        return open_ledger(f"{sqlite_url}{attempt}", "s").identity()

    assert len(set(in_processes(24, lambda _: tuple(map(create, range(5)))))) == 1


@pytest.mark.parametrize("url", ["ledger.db", "sqlite://ledger.db", "sqlite:///", "mysql://me:secret@db/x"])
def test_an_unknown_url_is_refused_with_the_forms_that_work(url):
    with pytest.raises(LedgerError, match=r"is not a ledger URL\. Use sqlite:///") as raised:
        open_ledger(url, "s")
    assert repr(url.replace("me:secret@", "")) in str(raised.value)


@pytest.mark.parametrize("place", ["file/ledger.db", "folder"])
def test_a_path_that_cannot_be_written_is_refused_at_opening(tmp_path, place):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(LedgerError, match=f"{place} cannot be .* Name a file that this user can write"):
        open_ledger(f"sqlite:///{place}", "s")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: execute(path, "PRAGMA user_version = 3"), "has format 3.*Upgrade spendbrake"),
        (lambda path: (path.unlink(), execute(path, "CREATE TABLE mine (x)")), "another program's database"),
        (lambda path: execute(path, "DROP TABLE holds"), "no such table: holds.*Restore"),
        (lambda path: path.write_bytes(b"shopping list\n" * 99), "not a database.*Restore"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "malformed.*Restore"),
    ],
    ids=["newer", "foreign", "table missing", "not a database", "cut short"],
)
def test_a_newer_or_damaged_file_is_refused_and_left_untouched(path, spoil, message):
    spoil(path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(LedgerError, match=message):
        open_ledger(f"sqlite:///{path}", "s")
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_damaged_row_fails_reports_but_not_later_settlements(path):
    execute(path, "UPDATE journal SET details = x'c1' WHERE position = 3")
    ledger = open_ledger(f"sqlite:///{path}", "s")
    ledger.settle([entry(nanousd=1) for _ in range(300)])
    ledger.prune()
    assert standing(ledger) == (310, 0)
    with pytest.raises(LedgerError, match="damaged record"):
        ledger.entries()


def test_a_locked_file_fails_writes_in_bounded_time_and_still_reads(path, monkeypatch):
    monkeypatch.setattr(sqlite, "TIMEOUT_SECONDS", 0.1)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        ledger = open_ledger(f"sqlite:///{path}", "s")
        assert (ledger.expire(), standing(ledger), ledger.backlog("d")) == (0, (10, 0), 0)
        assert (len(list(ledger.entries())), ledger.summarize([])) == (10, {(): Amounts(10)})
        with pytest.raises(LedgerError, match=r"locked.*Resume or end that process"):
            ledger.settle([entry("a", 1)])
    ledger.settle([entry("a", 1)])
    assert standing(ledger) == (11, 0)


def test_a_full_disk_fails_a_write_whole_and_the_ledger_recovers(path):
    ledger = open_ledger(f"sqlite:///{path}", "s")

    def settle_on_a_full_disk(_):
        standing(ledger)
        with full_disk(), pytest.raises(LedgerError, match="space"):
            ledger.settle([entry("a", 1)])
        before = standing(ledger)
        ledger.settle([entry("a", 1)])
        return before, standing(ledger)

    assert in_processes(1, settle_on_a_full_disk) == [((10, 0), (11, 0))]


def test_a_call_from_inside_a_transaction_is_refused_without_harming_it(path):
    ledger = open_ledger(f"sqlite:///{path}", "s")

    refusals = []

    def reenter(_):  # as a finalizer or a signal handler would
        try:
            ledger.settle([entry(nanousd=100)])
        except LedgerError as error:
            refusals.append(str(error))

    ledger._database._calls._connection.set_trace_callback(reenter)
    assert ledger.mark(THREAD, "m", entry(nanousd=2))
    assert "mid-transaction" in refusals[0]
    assert standing(ledger) == (12, 0)


def test_the_log_is_checkpointed_only_with_writers_locked_out_and_stays_short(path, monkeypatch):
    """Otherwise SQLite up to 3.51.2 can lose commits."""
    monkeypatch.setattr(sqlite, "LONGEST_LOG_BYTES", 200_000)
    ledger, could_write = open_ledger(f"sqlite:///{path}", "s"), []

    def watch(statement):
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(path, timeout=0)) as other:
                try:
                    could_write.append(bool(other.execute("BEGIN IMMEDIATE")))
                except sqlite3.OperationalError:
                    could_write.append(False)

    ledger._database._calls._connection.set_trace_callback(watch)
    for _ in range(500):
        ledger.settle([entry(nanousd=1)])
    assert set(could_write) == {False}
    assert ledger._database.read("PRAGMA wal_autocheckpoint") == [(0,)]
    assert path.with_name("ledger.db-wal").stat().st_size < 2_000_000


def test_many_writers_that_checkpoint_all_the_time_lose_nothing(path, monkeypatch):
    monkeypatch.setattr(sqlite, "LONGEST_LOG_BYTES", 0)
    ledger = open_ledger(f"sqlite:///{path}", "s")
    in_processes(6, lambda child: [len(ledger.settle([entry(f"{child}-{n}", 1)])) for n in range(200)])
    assert (standing(ledger), execute(path, "PRAGMA integrity_check")) == ((1210, 0), [("ok",)])


@pytest.mark.parametrize(
    "work",
    [lambda ledger, n: ledger.settle([entry(n, 1)]), lambda ledger, n: ledger.mark(THREAD, n, entry(n, 1))],
    ids=["one statement", "a transaction"],
)
def test_an_interrupt_at_any_bytecode_leaks_no_lock_and_no_transaction(path, work):
    ledger, left = open_ledger(f"sqlite:///{path}", "s"), 0

    def trace(frame, event, _):
        nonlocal left
        if "sql/sqlite" not in frame.f_code.co_filename:
            return None
        frame.f_trace_opcodes = True
        left -= event == "opcode"
        if left == 0:
            left = -1
            raise KeyboardInterrupt
        return trace

    with ThreadPoolExecutor(1) as other_thread:
        for step in count(1):
            left, tracer = step, sys.gettrace()
            try:
                sys.settrace(trace)
                work(ledger, str(step))
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            execute(path, "BEGIN IMMEDIATE")
            other_thread.submit(work, ledger, str(step)).result(30)
            if left > 0:
                break
    assert step > 100
    assert standing(ledger) == (10 + step, 0)


def test_a_connection_that_cannot_even_roll_back_blocks_no_later_call(path, monkeypatch):
    """Tools that forbid blocking calls on an event loop make each of its methods raise."""

    class Forbidden(sqlite.Connection):
        def rollback(self):
            raise BlockingIOError

        def execute(self, sql, *values):
            if sql == "COMMIT" and forbid.is_set():
                raise BlockingIOError
            return super().execute(sql, *values)

    monkeypatch.setattr(sqlite, "Connection", Forbidden)
    ledger, forbid = open_ledger(f"sqlite:///{path}", "s"), threading.Event()
    forbid.set()
    with pytest.raises(BlockingIOError):
        ledger.mark(THREAD, "m", entry(nanousd=100))
    forbid.clear()
    assert ledger.mark(THREAD, "m", entry(nanousd=1))
    assert standing(ledger) == (11, 0)


def test_greenlets_share_a_ledger_that_was_opened_before_gevents_patching(path):
    program = f"""
import sqlite3
from spendbrake._ledger import open_ledger
ledger = open_ledger("sqlite:///{path}", "s")
import gevent, gevent.monkey
gevent.monkey.patch_all()
other = sqlite3.connect("{path}")
other.execute("BEGIN IMMEDIATE")
waiting = [gevent.spawn(ledger.swap_note, str(n), "", "x") for n in range(20)]
gevent.sleep(0.1)
other.rollback()
assert all(greenlet.get() for greenlet in waiting)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_exit_handler_can_still_settle_and_nothing_is_left_unclosed(sqlite_url):
    code = f"""
import atexit
atexit.register(lambda: (hold.settle(0.25), print(brake.status(thread="t")[0].spent)))
import spendbrake
brake = spendbrake.install(spendbrake.Budget(usd=5), ledger={sqlite_url!r})
hold = brake.reserve(usd=1, thread="t").__enter__()
"""
    result = subprocess.run([sys.executable, "-W", "default", "-c", code], capture_output=True, text=True)
    assert (float(result.stdout), result.stderr) == (0.25, "")


def test_the_views_give_calls_and_daily_totals_in_plain_sql(path):
    assert execute(path, "SELECT day, name, sum(nanousd) FROM daily_totals") == [("1970-01-01", "gpt", 10)]
    assert execute(path, "SELECT count(*), min(thread), min(usd) FROM calls") == [(10, "t", 1e-9)]
