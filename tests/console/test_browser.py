"""The console in Chromium, over a ledger that real agents write."""

import csv
import json
import threading
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from html import escape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect

from spendbrake import Brake, Budget
from spendbrake._money import format_usd
from spendbrake._reports.text import plain
from tests.console.shop import RUNAWAY, ask, open_shop, report
from tests.support.commands import command
from tests.support.console import chromium, console_on, tab

HOSTILE = "<img src=x onerror=alert(1)>\"'&#/?%{x}{{7*7}}\n\u202e线"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_page(browser, server):
    """A new one would compile the charts' library again."""
    with tab(browser, base_url=server.url) as page:
        yield page


@pytest.fixture
def page(shared_page, console):
    shared_page.request.get(console.link)
    shared_page.set_viewport_size({"width": 1280, "height": 720})
    yield shared_page
    shared_page.goto(f"{console.url}/healthz")  # which does not follow the ledger


@pytest.fixture
def own_console(ledger):
    with console_on(ledger) as console:
        yield console


@pytest.fixture
def own_page(browser, own_console):
    with tab(browser, base_url=own_console.url) as page:
        page.request.get(own_console.link)
        yield page


def press(page, name, within=None):
    with page.expect_navigation():
        (within or page).get_by_role("button", name=name).click()


def usd(figure):
    return format_usd(Decimal(figure))


def test_halted_thread_says_why_and_goes_on_after_its_limit_is_raised(shop, page):
    assert ask(shop, "t1", RUNAWAY)
    page.goto("/")
    page.get_by_role("link", name="t1").click()
    expect(page.locator("#halt")).to_contain_text("of $0.25")
    expect(page.locator("#explanation")).to_contain_text("The prompt to gpt-4o")
    page.locator("#halt").get_by_label("Reason").fill("The work is sound")
    press(page, "Raise limit")
    expect(page.locator("#history")).to_contain_text("The work is sound")
    expect(page.locator("#halt")).to_have_count(0)
    assert shop.status(thread="t1")[0].limit == Decimal("0.5")
    assert not ask(shop, "t1")

    press(page, "Reset")
    assert shop.status(thread="t1")[0].limit == Decimal("0.25")


def test_thread_that_its_tenant_halted_offers_the_tenants_limit(shop, page):
    ask(shop, "t0")
    shop.set_limit(usd=0.01, tenant="acme")
    assert ask(shop, "t1", RUNAWAY)
    page.goto("/quotas")
    expect(page.locator("#quotas")).to_contain_text("Has run out")
    page.goto("/thread?service=shop&id=t1")
    page.locator("#halt").get_by_label("New limit in dollars").fill("7.50")
    press(page, "Raise limit")
    assert [status.limit for status in shop.status(tenant="acme", plan="pro")] == [Decimal("7.5")]
    assert not ask(shop, "t1")


def test_thread_that_no_budget_limits_can_be_given_a_limit(ledger, page):
    with Brake(Budget(usd=100, per="service"), ledger=ledger, service="shop") as shop:
        ask(shop, "t1")
        page.goto("/thread?service=shop&id=t1")
        form = page.locator("li", has_text="a limit of its own")
        form.get_by_label("New limit in dollars").fill("0.1")
        press(page, "Set limit", form)
        assert ask(shop, "t1", RUNAWAY)
        assert shop.spend(thread="t1").usd <= Decimal("0.1")
    page.reload()
    expect(page.locator("#halt").get_by_label("New limit in dollars")).to_have_value("0.2")


def test_stopped_tenant_is_refused_until_it_is_started_again(shop, page):
    ask(shop, "t1")
    page.goto("/quotas")
    page.get_by_role("link", name="tenant=acme").click()
    expect(page.locator("#limits")).to_contain_text("of $20.00")
    press(page, "Stop account")
    assert ask(shop, "t2")
    assert not ask(shop, "t3", tenant="globex")
    page.goto("/thread?service=shop&id=t2")
    expect(page.locator("[data-figure=state]")).to_have_text("Stopped")
    press(page, "Start again")
    assert not ask(shop, "t2")


def test_changed_tier_is_the_limit_of_each_of_its_tenants(shop, page):
    ask(shop, "t1", plan="free")
    page.goto("/quotas")
    tier = page.locator("#tiers li", has_text="free")
    tier.get_by_label("New limit in dollars").fill("3")
    press(page, "Set limit", tier)
    expect(page.locator("#quotas")).to_contain_text("of $3.00")
    assert [status.limit for status in shop.status(tenant="anyone", plan="free")] == [3]


def test_every_figure_equals_the_reports(shop, ledger, page):
    ask(shop, "t1", RUNAWAY)
    ask(shop, "t2", tenant="globex", agent="buyer")
    ask(shop, "t3", tenant="globex")
    since = "--since", str(datetime.now(UTC).date() - timedelta(days=6))

    page.goto("/")
    for field in ("model", "tenant", "plan", "agent", "node"):
        reported = report(ledger, "--by", field, "--json", *since)
        shown = page.locator(f"[data-by={field}] li").all_inner_texts()
        assert [text.split() for text in shown] == [
            [row[field] or "(none)", usd(row["usd"])] for row in reported["rows"]
        ]
        page.locator(f"[data-by={field}]").get_by_role("link", name="All ").click()
        expect(page.locator("tbody td:nth-child(2)")).to_have_text([usd(row["usd"]) for row in reported["rows"]])
        expect(page.locator("tbody td:nth-child(5)")).to_have_text(
            [f"{row['input_tokens']:,}" for row in reported["rows"]]
        )
        page.go_back()
    total = reported["total"]
    expect(page.locator("[data-figure=usd]")).to_have_text(usd(total["usd"]))
    expect(page.locator("[data-figure=calls]")).to_have_text(str(total["model_calls"] + total["tool_calls"]))
    expect(page.locator("[data-figure=halts]")).to_have_text("1")
    expect(page.locator("#figures")).to_contain_text(
        f"{total['input_tokens']:,} tokens in, {total['output_tokens']:,} out"
    )
    drawn = page.evaluate("document.querySelector('#spend .chart').data.flatMap(bars => bars.y)")
    assert round(Decimal(sum(filter(None, drawn))), 9) == Decimal(total["usd"])

    page.goto("/threads")
    rows = [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]
    assert [(row[0].split()[0], row[1].lower(), row[2], row[3].strip()) for row in rows] == [
        (row["thread"], row["state"], usd(row["usd"]), f"{usd(row['budget_spent'])} of {usd(row['budget_limit'])}")
        for row in report(ledger, "--json", *since)["rows"]
    ]

    page.get_by_role("link", name="t1").click()
    thread = report(ledger, "--thread", "t1", "--json")
    expect(page.locator("[data-figure=usd]")).to_have_text(usd(thread["total"]["usd"]))
    assert page.locator("#calls td:nth-child(4)").all_inner_texts() == [usd(call["usd"]) for call in thread["calls"]]
    findings = page.locator("#explanation li span").all_inner_texts()
    printed = " ".join(report(ledger, "--thread", "t1").split())
    assert len(findings) > 1
    assert [finding for finding in findings if finding not in printed] == []

    page.goto("/quotas")
    quotas = json.loads(command("quotas", "--json", "--budget", "quota", "--service", "shop", "--ledger", ledger).out)
    used = [f"{usd(row['spent'])} of {usd(row['limit'])}" for row in quotas["accounts"]]
    expect(page.locator("#quotas td.gauge")).to_have_text(used)
    expect(page.locator("#costs td.number")).to_have_text(
        ["3", *map(usd, quotas["thread_costs"]["percentiles"].values())]
    )


def test_months_csv_is_the_reports_and_sums_to_the_ledger(shop, ledger, page):
    ask(shop, "t1", RUNAWAY)
    ask(shop, "t2", tenant="=1+1")
    page.goto("/quotas?service=shop")
    page.get_by_label("One row for each").select_option("tenant")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    text = download.value.path().read_bytes().decode()
    assert text == report(ledger, "--by", "tenant", "--csv", "--since", f"{datetime.now(UTC):%Y-%m-01}")
    rows = list(csv.DictReader(text.splitlines()))
    assert [row["tenant"] for row in rows] == ["acme", "'=1+1"]
    assert sum(Decimal(row["usd"]) for row in rows) == shop.spend().usd


def test_hostile_names_stay_text_on_every_page_and_still_lead_to_their_own_accounts(ledger, page):
    with open_shop(ledger, "<b>shop</b>") as shop:
        assert ask(shop, HOSTILE, RUNAWAY, tenant=HOSTILE, agent="<a href='/x'>y</a>")
        for path in ("/?by=tenant", "/?by=agent", "/breakdown?by=tenant", "/quotas", "/threads"):
            page.goto(path)
            expect(page.locator("main")).to_contain_text(plain(HOSTILE))
            if path.startswith("/?"):
                page.evaluate("Plotly.Fx.hover(document.querySelector('.chart'), [{curveNumber: 0, pointNumber: 6}])")
                expect(page.locator("#spend .hoverlayer")).to_contain_text(
                    "<img src=x" if "tenant" in path else "<a href"
                )
            expect(page.locator("main img, main b:text('shop'), svg a")).to_have_count(0)
        page.locator("tbody a").click()
        expect(page.locator("h1")).to_have_text(plain(HOSTILE))
        page.locator("#halt").get_by_label("Reason").fill("<script>alert(1)</script>")
        press(page, "Raise limit")
        expect(page.locator("#history")).to_contain_text("<script>alert(1)</script>")
        assert not ask(shop, HOSTILE, tenant=HOSTILE)
        page.locator("a.chip", has_text="tenant").click()
        press(page, "Stop account")
        assert ask(shop, "other", tenant=HOSTILE)


def test_form_on_another_site_is_refused_though_the_browser_sends_the_cookie(shop, console, page):
    ask(shop, "t1")
    page.goto("/thread?service=shop&id=t1")
    subject = page.locator("form", has_text="Stop thread").locator("[name=subject]").input_value()
    fields = f'<input name="subject" value="{escape(subject)}"><button name="action" value="stop">Win</button>'
    Path("index.html").write_text(f'<form method="post" action="{escape(page.url)}">{fields}</form>')
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd())) as site:
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        with page.expect_response(f"{console.url}/**") as answer:
            page.get_by_role("button").click()
        site.shutdown()
    assert (answer.value.status, answer.value.request.all_headers()["cookie"]) == (403, console.cookie)
    assert not ask(shop, "t1")


def test_page_follows_live_traffic_keeps_what_is_being_typed_and_says_when_it_cannot(shop, own_console, own_page):
    console, page = own_console, own_page
    page.clock.install()
    page.goto("/")
    expect(page.locator("main")).to_contain_text("Nothing was spent")
    ask(shop, "t1")
    page.clock.fast_forward(5000)
    expect(page.locator("[data-figure=calls]")).to_have_text("3")

    page.goto("/thread?service=shop&id=t1")
    reason = page.get_by_label("Reason").first
    reason.fill("half a thought")
    ask(shop, "t1")
    page.clock.fast_forward(5000)
    expect(page.locator("[data-figure=calls]")).to_have_text("6")
    expect(reason).to_have_value("half a thought")
    expect(page.locator("#charts .main-svg").first).to_be_visible()

    console.process.terminate()
    console.process.wait()
    page.clock.fast_forward(5000)
    expect(page.locator("#live")).to_have_text("Not updating")


def test_threads_are_searched_sorted_and_opened_from_the_keyboard(shop, page):
    ask(shop, "dear", RUNAWAY)
    ask(shop, "late", tenant="globex")
    threads = page.locator("tbody a")
    page.goto("/threads")
    expect(threads).to_have_text(["dear", "late"])
    page.get_by_role("link", name="Last call").press("Enter")
    expect(threads).to_have_text(["late", "dear"])
    page.wait_for_load_state()
    page.keyboard.type("/GLOB\n")
    expect(threads).to_have_text(["late"])
    assert "order=recent" in page.url
    threads.press("Enter")
    expect(page.locator("h1")).to_have_text("late")


def test_no_page_is_wider_than_a_phone(shop, page):
    long = "x" * 250
    ask(shop, long, RUNAWAY, tenant=long)
    page.set_viewport_size({"width": 360, "height": 740})
    thread, account = f"/thread?service=shop&id={long}", f"/account?service=shop&label=tenant={long}"
    for path in (
        "/?by=tenant",
        f"/?label=tenant={long}",
        "/breakdown?by=tenant",
        "/threads",
        thread,
        "/quotas",
        account,
    ):
        page.goto(path)
        assert (path, page.evaluate("document.documentElement.scrollWidth")) == (path, 360)
