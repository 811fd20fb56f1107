"""`report` over long periods and several services, `quotas`, `stop` and `changes`."""

import json
import shlex
import time
from datetime import UTC, datetime

import pytest

from spendbrake import Brake, Budget, BudgetExceeded
from spendbrake._ledger import Retention, open_ledger
from tests.cli.test_operating import call, run_away, states
from tests.ledger.records import prune_all
from tests.support.redis_servers import Server

URL = "sqlite:///ledger.db"


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.setenv("SPENDBRAKE_LEDGER", URL)
    monkeypatch.setenv("SPENDBRAKE_SERVICE", "support")
    tiers = Budget(usd={"free": 1, "pro": 10}, tier="plan", per="tenant", name="plan")
    with Brake(tiers, Budget(repeats=50)) as brake:
        yield brake


def costs(cli, *flags):
    report = json.loads(cli("report", "--json", *flags).out)
    return {tuple(row[name] for name in report["by"]): row["usd"] for row in report["rows"]}


def test_chargeback_outlasts_the_journal_and_a_report_by_thread_says_that_it_does_not(cli, plans):
    call(plans, "a", cents=30, tenant="acme", plan="pro")
    month = f"{datetime.now(UTC):%Y-%m}"
    prune_all(open_ledger(URL, "support", retention=Retention(journal_days=0)))
    assert costs(cli, "--by", "tenant", "--by", "month") == {("acme", month): "0.3"}
    assert cli("report", "--by", "tenant", "--csv").err == ""
    by_thread = cli("report").out
    assert "no longer kept" in by_thread
    assert "Nothing was spent" not in by_thread
    assert "no longer kept" in cli("report", "--csv").err


def test_a_report_covers_every_service_or_each_node(cli, plans):
    run_away(plans, "a", tenant="acme", plan="free")
    with Brake(service="other") as other:
        call(other, "a", cents=5)
    assert costs(cli, "--by", "service").keys() == {("support",), ("other",)}
    assert costs(cli, "--by", "service", "--service", "other") == {("other",): "0.05"}
    assert costs(cli, "--all-services", "--by", "thread").keys() == {("support", "a"), ("other", "a")}
    assert costs(cli, "--by", "node")["model",] == f"{plans.spend(node='model').usd}" == f"{plans.spend().usd}"


def test_quotas_rank_accounts_by_their_own_tier_and_forecast_their_end(cli, plans):
    call(plans, "a", cents=50, tenant="small", plan="free")
    call(plans, "b", cents=10, tenant="large", plan="pro")
    call(plans, "c", cents=10, tenant="large", plan="pro")
    plans.stop(tenant="large")
    report = json.loads(cli("quotas", "--json").out)
    assert [[row[name] for name in ("account", "tier", "spent", "limit", "stopped")] for row in report["accounts"]] == [
        ["tenant=small", "free", "0.5", "1", False],
        ["tenant=large", "pro", "0.2", "10", True],
    ]
    hours_left = (datetime.fromisoformat(report["accounts"][0]["runs_out_at"]).timestamp() - time.time()) / 3600
    assert 23.9 < hours_left < 25.1  # Half went in the last day.
    assert report["thread_costs"] == {
        "threads": 3,
        "percentiles": {"50": "0.1", **dict.fromkeys(("90", "95", "99", "100"), "0.5")},
    }
    assert "$0.50 of $1.00" in cli("quotas").out
    assert cli("quotas", "--budget", "typo").status == 2


def test_the_command_in_a_stops_message_clears_it_and_both_are_on_record(cli, plans):
    call(plans, "a", tenant="acme", plan="pro")
    assert "Stopped  thread=a: Looping\\x1b" in cli("stop", "--thread", "a", "--reason", "Looping\x1b").out
    assert states(cli) == {"a": "stopped"}
    with pytest.raises(BudgetExceeded) as halt:
        call(plans, "a")
    assert states(cli) == {"a": "stopped"}
    cleared = cli(*shlex.split(halt.value.event.message.partition(": spendbrake ")[2]))
    assert cleared.status == 0
    assert "Cleared  the stop on thread=a" in cleared.out
    assert states(cli) == {"a": "fine"}
    call(plans, "a")
    history = cli("report", "--thread", "a").out
    assert history.index("stopped thread=a: Looping") < history.index("cleared the stop on thread=a")


def test_a_stop_on_a_label_shows_on_each_thread_and_account_that_it_covers(cli, plans):
    call(plans, "a", tenant="acme", plan="free")
    call(plans, "b", tenant="globex", plan="pro")
    plans.stop("Abuse", plan="free")
    assert states(cli) == {"a": "stopped", "b": "fine"}
    assert "The thread is stopped.\nThere is a stop on plan=free: Abuse" in cli("report", "--thread", "a").out
    assert [row["stopped"] for row in json.loads(cli("quotas", "--json").out)["accounts"]] == [True, False]
    plans.stop("Unpaid", tenant="globex")
    assert "Stopped  tenant=globex: Unpaid" in cli("limit", "--label", "tenant=globex").out


@pytest.mark.parametrize("raised", [{"tenant": "acme"}, {"for_tier": "free"}], ids=str)
def test_an_account_whose_call_did_not_fit_is_used_up_until_its_limit_is_raised(cli, plans, raised):
    def used_up():
        return {row["account"]: row["used_up"] for row in json.loads(cli("quotas", "--json").out)["accounts"]}

    call(plans, "a", cents=60, tenant="globex", plan="free")
    run_away(plans, "b", tenant="acme", plan="free")
    assert plans.spend(tenant="acme").usd < 1
    assert used_up() == {"tenant=acme": True, "tenant=globex": False}
    assert cli("quotas").out.count("used up") == 1
    plans.set_limit(usd=1.5, **raised)
    assert not any(used_up().values())


@pytest.mark.parametrize("words", ["report", "report --thread a", "quotas"])
def test_a_mistyped_service_is_answered_with_those_that_the_ledger_has(cli, plans, words):
    call(plans, "a", tenant="acme", plan="pro")
    assert "has no service 'suport'. It has 'support'." in cli(*words.split(), "--service", "suport").out


@pytest.mark.parametrize("flags", ["--label tenant=acmee", "--label tennant=acme", "--clear", "--list --clear"])
def test_a_stop_that_would_do_nothing_is_refused(cli, plans, flags):
    call(plans, "a", tenant="acme", plan="pro")
    assert cli("stop", *flags.split()).status == 2
    assert "Stopped  nothing" in cli("stop", "--list").out


def test_raising_a_tier_ends_a_halt_and_says_who_did_it(cli, plans, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "oncall")
    run_away(plans, "a", tenant="acme", plan="free")
    assert (
        "$2.00 (budget 'plan', $1.00 in the code)"
        in cli("limit", "--for-tier", "free", "--usd", "2", "--reason", "Promotion").out
    )
    assert states(cli) == {"a": "fine"}
    [line] = cli("changes").out.splitlines()
    assert " oncall@" in line
    assert line.endswith("changed the limit of tier 'free' on budget 'plan' from $1.00 to $2.00: Promotion")
    assert json.loads(cli("changes", "--json", "--label", "tenant=acme").out)["changes"] == []


def test_doctor_shows_tiers_and_repeats_and_marks_a_redis_that_can_forget(cli, plans, tmp_path):
    well = cli("doctor", "--no-clients")
    assert well.status == 0
    assert "by plan (free $1.00, pro $10.00)" in well.out
    assert "50 repeats" in well.out
    with Server(tmp_path / "redis") as server:
        forgetful = cli("doctor", "--no-clients", "--ledger", server.url)
    assert (forgetful.status, "appendonly is off" in forgetful.out) == (1, True)


def test_without_a_home_a_meter_starts_and_a_budget_needs_a_named_ledger(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file" / "state"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with Brake() as meter:
        call(meter, "a")
        assert meter.spend().model_calls == 1
    assert "may not last" in caplog.text
    with pytest.raises(ValueError, match="Name a ledger"):
        Brake(Budget(usd=1))
    caplog.clear()
    monkeypatch.setenv("SPENDBRAKE_SPOOL_DIR", str(tmp_path / "spool"))
    with Brake(Budget(usd=1), ledger=URL):
        assert not caplog.text
