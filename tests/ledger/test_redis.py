"""Reaching a Redis ledger, and what it does when the server is at fault."""

import subprocess
import sys
import time
import traceback

import pytest

from spendbrake._errors import LedgerError
from spendbrake._ledger import Retention, open_ledger
from tests.ledger.records import LIVE, OVERDUE, THREAD, claim, entry, in_processes, prune_all, standing, usd
from tests.ledger.relay import relay_to
from tests.support.programs import free_port, program, wait_until
from tests.support.redis_servers import Server, cluster, cluster_node, sentinel


def failure(call, *args):
    """All that a log would show of the LedgerError that a call raises."""
    with pytest.raises(LedgerError) as raised:
        call(*args)
    return "".join(traceback.format_exception(raised.value))


def answers(ledger):
    try:
        return standing(ledger)
    except LedgerError:
        return None


def test_holding_and_settling_are_one_round_trip_each(server):
    with relay_to(server) as relay:
        ledger = open_ledger(relay.url, "s")
        for index in range(51):
            ledger.hold(str(index), [claim()], usd(1), entry(str(index), provisional=True), LIVE)
            ledger.settle([entry(str(index), 1)])
            if index == 0:  # That one connected, and loaded the scripts.
                relay.requests.clear()
        assert len(relay.requests) == 100


@pytest.mark.promise(number=5)
def test_a_call_whose_reply_is_lost_takes_effect_once(server):
    with relay_to(server) as relay:
        ledger = open_ledger(relay.url, "s")
        for attempt in ("first", "doomed"):  # The first loads the scripts.
            relay.lose_replies(to=b"doomed")
            assert ledger.hold(attempt, [claim(ceiling=10)], usd(5), None, LIVE)[0]
            relay.lose_replies(to=b"doomed")
            ledger.settle([entry(attempt, 5)])
            relay.lose_replies(to=b"doomed")
            assert ledger.mark(THREAD, attempt, entry(kind="warning"))
        assert (relay.lost, standing(ledger), len(list(ledger.entries()))) == (3, (10, 0), 4)


def test_a_server_that_is_down_fails_calls_but_not_opening_and_is_picked_up_again(server):
    before = open_ledger(server.url, "s")
    before.settle([entry(nanousd=3)])
    server.kill()
    during = open_ledger(server.url, "s")
    assert "Check that the server is running" in failure(during.read, [THREAD])
    server.start()
    assert wait_until(lambda: answers(during)) == standing(before) == (3, 0)
    assert during.identity() == before.identity()


def test_a_server_that_lost_its_data_has_a_new_identity(tmp_path):
    with Server(tmp_path) as forgetful:
        ledger = open_ledger(forgetful.url, "s")
        identity = ledger.identity()
        forgetful.kill()
        forgetful.start()
        assert standing(ledger) == (0, 0)
        assert ledger.identity() != identity


def test_a_server_that_hangs_times_out_and_its_late_reply_answers_no_other_call(server):
    ledger = open_ledger(f"{server.url}?socket_timeout=0.2", "s")
    ledger.swap_note("a", "", "late")
    with server.paused():
        assert "Timeout" in failure(ledger.note, "a")
    assert wait_until(lambda: answers(ledger))
    assert ledger.note("b") == ""


def test_expiry_goes_by_the_servers_clock(server, monkeypatch):
    ledger = open_ledger(server.url, "s")
    ledger.hold("a", [claim()], usd(1), None, LIVE)
    monkeypatch.setattr(time, "time", lambda: 2**33)
    monkeypatch.setattr(time, "time_ns", lambda: 2**63)
    ledger.hold("b", [claim()], usd(2), None, OVERDUE)
    assert (ledger.expire(), standing(ledger)) == (1, (0, 1))


def test_a_server_that_could_evict_totals_is_refused(server):
    server.ask("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    ledger = open_ledger(server.url, "s")
    assert "allkeys-lru, which could drop totals. Set it to noeviction" in failure(ledger.read, [THREAD])
    assert server.ask("DBSIZE") == 0


def test_a_server_out_of_memory_refuses_holds_and_evicts_nothing(server):
    ledger = open_ledger(server.url, "s")
    ledger.settle([entry(nanousd=3)])
    server.ask("CONFIG", "SET", "maxmemory-policy", "volatile-lru", "maxmemory", 1)
    assert "Raise the server's maxmemory" in failure(ledger.hold, "a", [claim()], usd(1), None, LIVE)
    assert (standing(ledger), ledger.prune()) == ((3, 0), False)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("HSET", "spendbrake:{s}:meta", "format", 2), "has format 2, and this spendbrake reads format 1"),
        (("SET", "spendbrake:{s}:meta", "text"), "damaged or belong to another program"),
        (("SET", "spendbrake:{s}:accounts", "text"), "damaged or belong to another program"),
    ],
)
def test_a_newer_or_damaged_store_is_refused_and_left_untouched(server, command, message):
    server.ask(*command)
    before = server.ask("DUMP", command[1])
    assert message in failure(open_ledger(server.url, "s").settle, [entry()])
    assert (server.ask("DBSIZE"), server.ask("DUMP", command[1])) == (1, before)


@pytest.mark.promise(number=6)
def test_a_damaged_account_is_an_error_and_never_reads_as_empty(server):
    server.ask("HSET", "spendbrake:{s}:accounts", THREAD.key, "cut short")
    ledger = open_ledger(server.url, "s")
    assert "damaged" in failure(ledger.hold, "a", [claim()], usd(1), None, LIVE)
    assert "damaged" in failure(ledger.read, [THREAD])


def test_pruning_digests_full_blocks_and_later_leaves_nothing_of_them(server):
    ledger = open_ledger(server.url, "s")
    ledger.settle([entry("a", provisional=True), entry("a"), *(entry() for _ in range(600))])
    prune_all(ledger)
    assert server.ask("HLEN", "spendbrake:{s}:digests") == 2
    prune_all(open_ledger(server.url, "s", retention=Retention(journal_days=0)))
    assert (
        server.ask("EXISTS", *(f"spendbrake:{{s}}:{key}" for key in ("digests", "settled", "replaced", "left_out")))
        == 0
    )
    assert server.ask("XLEN", "spendbrake:{s}:journal:") == 0


@pytest.mark.promise(number=10)
def test_a_password_is_used_and_never_shown(server):
    allowed = ("~spendbrake:*", "+@all", "-@dangerous")  # which denies INFO, as some hosted servers do
    server.ask("ACL", "SETUSER", "app", "on", ">hunter/2@", *allowed)
    server.ask("CONFIG", "SET", "requirepass", "hunter3")
    address = server.url.removeprefix("redis://")
    for url in (
        f"redis://app:hunter%2F2%40@{address}",
        f"redis://:hunter3@{address}",
        f"{server.url}?password=hunter3",
    ):
        ledger = open_ledger(url, "s")
        ledger.settle([entry("a", 1)])
        assert (ledger.url, standing(ledger)) == (server.url, (1, 0))
    for url in (server.url, f"redis://app:hunter4@{address}"):
        shown = failure(open_ledger(url, "s").read, [THREAD])
        assert "Check the user and password" in shown
        assert "hunter" not in shown


@pytest.mark.promise(number=10)
@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter/2@127.0.0.1",
        "redis://me:12?hunter@127.0.0.1",
        "redis://me:hunter",
        "redis://127.0.0.1/hunter",
        "redis://127.0.0.1?pasword=hunter",
        "redis://127.0.0.1?socket_timeout=hunter",
    ],
)
def test_a_malformed_url_is_refused_at_opening_without_showing_it(url):
    shown = failure(open_ledger, url, "s")
    assert "percent-encoded" in shown
    assert "hunter" not in shown


def test_tls_works_and_checks_the_certificate(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=ledger -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True)
    files = ("--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no")
    with Server(tmp_path, *files, tls=True) as server:
        assert "certificate verify failed" in failure(open_ledger(server.url, "s").read, [THREAD])
        ledger = open_ledger(f"{server.url}?ssl_ca_certs={certificate}", "s")
        ledger.settle([entry(nanousd=1)])
        assert in_processes(2, lambda _: standing(ledger)) == [standing(ledger)] * 2 == [(1, 0)] * 2


def test_without_the_extra_the_error_gives_the_install_command():
    code = "import sys; sys.modules['redis'] = None; from spendbrake._ledger import *; open_ledger('redis://x', 's')"
    assert (
        b"pip install 'spendbrake[redis]'" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    )


def test_a_cluster_spreads_services_and_a_client_follows_a_failover(tmp_path):
    options = ("--cluster-node-timeout", 500, "--repl-diskless-sync-delay", 0)
    with cluster(tmp_path, *options) as nodes, cluster_node(tmp_path / "replica", *options) as replica:
        ledgers = [open_ledger(nodes[0].url, service) for service in "abcdefgh"]
        for ledger in ledgers:
            ledger.settle([entry(nanousd=1)])
        assert all(node.ask("DBSIZE") for node in nodes)

        primary_id = nodes[0].ask("CLUSTER", "MYID")
        replica.ask("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, nodes[0].bus_port)
        wait_until(lambda: primary_id in replica.ask("CLUSTER", "NODES"))
        replica.ask("CLUSTER", "REPLICATE", primary_id)
        wait_until(lambda: replica.ask("DBSIZE") == nodes[0].ask("DBSIZE"))
        wait_until(lambda: all(b"slave" in node.ask("CLUSTER", "NODES") for node in nodes))
        # A replica ignores news of a failure from a node that it has not met.
        wait_until(lambda: all(node.ask("CLUSTER", "MYID") in replica.ask("CLUSTER", "NODES") for node in nodes))
        nodes[0].kill()  # the one that the URL names

        for ledger in ledgers:
            assert wait_until(lambda ledger=ledger: answers(ledger)) == (1, 0)


def test_sentinel_names_the_primary_and_a_client_follows_its_failover(tmp_path):
    quick = ("--repl-diskless-sync-delay", 0)
    with Server(tmp_path / "a", *quick) as primary, Server(tmp_path / "b", *quick) as replica:
        replica.ask("REPLICAOF", "127.0.0.1", primary.port)
        wait_until(lambda: b"state=online" in primary.ask("INFO", "replication"))
        with sentinel(tmp_path / "sentinel", primary) as watcher:
            url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{watcher.port}/books/0"
            ledger = open_ledger(url, "s")
            ledger.settle([entry(nanousd=1)])
            wait_until(lambda: replica.ask("DBSIZE") == primary.ask("DBSIZE"))
            wait_until(lambda: any(b"ok" in facts for facts in watcher.ask("SENTINEL", "REPLICAS", "books")))
            primary.kill()
            assert wait_until(lambda: answers(ledger), 60) == (1, 0)
            assert ledger.settle([entry(nanousd=1)])[0][0].spent.nanousd == 2


def test_a_server_with_no_append_only_file_is_a_risk(server):
    assert open_ledger(server.url, "s").risks() == []
    server.ask("CONFIG", "SET", "appendonly", "no")
    assert "appendonly is off" in open_ledger(server.url, "s").risks()[0]


def test_so_is_one_that_will_not_say(server):
    server.ask("ACL", "SETUSER", "default", "-info")
    assert "does not let this user run INFO" in open_ledger(server.url, "s").risks()[0]


INTERRUPTED = """
import signal, sys
from spendbrake._ledger.redis.link import RedisLink

def interrupt(_, frame):
    if frame.f_code.co_name == "pack":
        raise KeyboardInterrupt

link = RedisLink(sys.argv[1], "s")
signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
interrupts = 0
while interrupts < 20:
    try:
        link.command("EXISTS", *range(2000))
    except KeyboardInterrupt:
        interrupts += 1
signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_an_interrupt_while_a_command_is_packed_does_not_crash_the_process(server):
    assert subprocess.run([sys.executable, "-c", INTERRUPTED, server.url], timeout=60, check=False).returncode == 0
