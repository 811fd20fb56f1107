"""From agents through the Collector, the sidecar, Prometheus and Alertmanager to a webhook and the dashboards."""

import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from spendbrake import Brake
from spendbrake._money import format_usd
from tests.stack import boards
from tests.stack.figures import CHOSEN, figures
from tests.stack.stack import Stack
from tests.stack.story import ODD_THREAD, STORM, tell
from tests.support.programs import wait_until

QUERIES = {name: (panel, target) for name, panel, target in boards.queries()}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield tell(stack)


def notifications(story, alertname, service):
    def matching():
        labels = {"alertname": f"Spendbrake{alertname}", "service": service}.items()
        return [sent for sent in story.stack.notifications() if labels <= sent["alerts"][0]["labels"].items()]

    return wait_until(matching)


def test_the_very_first_halt_pages_and_names_its_thread(story):
    [alert] = story.first_page["alerts"]
    assert (alert["status"], alert["labels"]["alertname"]) == ("firing", "SpendbrakeRunHalted")
    assert alert["labels"]["thread_id"] == ODD_THREAD


def test_the_page_gives_the_amounts_and_the_tenant(story):
    summary = story.first_page["alerts"][0]["annotations"]["summary"]
    assert f"It had spent {format_usd(story.shop.usd)} of $0.10" in summary
    assert summary.endswith('The call was for tenant "acme".')


def test_a_label_that_overflows_raises_an_alert(story):
    assert wait_until(lambda: story.stack.query('ALERTS{alertname="SpendbrakeLabelOverflow", label="tenant"}'))


def test_the_pages_commands_can_be_pasted_into_a_shell_whatever_the_threads_id(story):
    [alert] = story.first_page["alerts"]
    report, limit = (line.split(": ", 1)[1] for line in alert["annotations"]["description"].splitlines())
    environment = {**os.environ, "PATH": str(Path(sys.executable).parent)}

    def paste(command):
        return subprocess.run(command, shell=True, env=environment, check=True, stdout=subprocess.PIPE, text=True)

    assert "halted" in paste(report).stdout.lower()
    paste(limit)
    with Brake(ledger=story.ledger, service="shop") as brake:
        assert [status.limit for status in brake.status(thread=ODD_THREAD)] == [Decimal("0.2"), 100]


def test_a_quotas_command_raises_the_tenants_limit(story):
    [ticket] = notifications(story, "RunHalted", "desk")
    command = ticket["alerts"][0]["annotations"]["description"].split("Let it go on: ")[1]
    program, *words = command.split()
    subprocess.run([Path(sys.executable).with_name(program), *words], check=True)
    with Brake(ledger=story.ledger, service="desk") as brake:
        assert [status.limit for status in brake.status(tenant="globex")] == [12]


def test_the_pages_link_leads_to_the_halted_runs_trace(story):
    trace_id = story.first_page["alerts"][0]["annotations"]["trace_url"].rpartition("/")[2]
    [trace] = story.stack.get("jaeger", f"/api/traces/{trace_id}")["data"]
    names = [span["operationName"] for span in trace["spans"]]
    assert {"invoke_agent clerk", "spendbrake.warning", "spendbrake.halt"} <= set(names)
    assert names.count("chat gpt-4o") == story.shop.calls


def test_a_halt_silences_the_warning_of_its_own_account_only(story):
    def silenced():
        alerts = story.stack.get("alertmanager", "/api/v2/alerts", filter='alertname="SpendbrakeThresholdCrossed"')
        states = {(alert["labels"]["account"], alert["status"]["state"]) for alert in alerts}
        return len(alerts) == STORM + 4 and {state for state in states if not state[0].startswith("thread=s")}

    expected = {(f"thread={ODD_THREAD}", "suppressed"), ("tenant=globex", "suppressed"), ("thread=warned", "active")}
    assert wait_until(silenced) == expected


@pytest.mark.parametrize(
    ("alertname", "service", "receiver"),
    [
        ("RunHalted", "desk", "ticket"),
        ("ThresholdCrossed", "desk", "ticket"),
        ("UnpricedCalls", "lab", "ticket"),
        ("LedgerOutage", "fleet", "page"),
    ],
)
def test_only_what_is_urgent_pages(story, alertname, service, receiver):
    assert {sent["receiver"] for sent in notifications(story, alertname, service)} == {receiver}


def test_a_storm_of_halts_is_one_notification(story):
    [page] = notifications(story, "RunHalted", "storm")
    assert len({alert["labels"]["thread_id"] for alert in page["alerts"]}) == STORM


def test_every_dashboard_query_has_a_known_figure(story):
    assert set(figures(story)) == set(QUERIES)


@pytest.mark.parametrize("name", QUERIES)
def test_a_dashboard_query_returns_the_known_figure(story, name):
    known = figures(story)[name]
    found = boards.run(story, *QUERIES[name], CHOSEN)
    assert found == (known if isinstance(known, dict) else {"": known})


@pytest.mark.parametrize(
    ("name", "chosen", "keys"),
    [
        ("spend/By tenant/A", {"tenant": "globex"}, {"globex"}),
        ("spend/Spend of the chosen tenants/A", {"tenant": "globex"}, {"desk"}),
        ("threads/Threads/A", {"tenant": "globex"}, {"clerk globex desk warned", "clerk globex desk late"}),
        ("threads/Threads/A", {"thread": "late"}, {"clerk globex desk late"}),
        ("threads/Latest halts/A", {"tenant": "initech"}, set()),
        ("threads/Threads against their other limits/A", {"thread": "late"}, {"thread desk late model_calls"}),
        ("threads/Tenants and services against their other limits/A", {"tenant": "acme"}, set()),
    ],
)
def test_choosing_a_tenant_or_a_thread_narrows_a_panel(story, name, chosen, keys):
    assert set(boards.run(story, *QUERIES[name], CHOSEN, **chosen)) == keys


@pytest.mark.parametrize(("name", "address"), [("console_url", ":4380"), ("trace_url", ":16686/trace")])
def test_a_dashboard_finds_the_addresses_of_its_links(story, name, address):
    [variable] = [each for each in boards.BOARDS["threads"]["templating"]["list"] if each["name"] == name]
    [found] = story.stack.query(variable["query"].removeprefix("query_result"))
    labels = ", ".join(f'{label}="{value}"' for label, value in found["metric"].items())  # as Grafana writes a result
    assert re.search(variable["regex"].strip("/"), labels)[1] == f"http://localhost{address}"


@pytest.mark.parametrize("name", boards.BOARDS)
def test_a_dashboard_offers_every_service(story, name):
    [variable] = [each for each in boards.BOARDS[name]["templating"]["list"] if each["name"] == "service"]
    metric, label = variable["query"].removeprefix("label_values(").removesuffix(")").split(", ")
    offered = story.stack.get("prometheus", f"/api/v1/label/{label}/values", **{"match[]": metric})["data"]
    assert offered == ["crowd", "desk", "fleet", "lab", "shop", "storm"]
