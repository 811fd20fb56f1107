"""A real console, and a real Chromium to look at it with."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import urllib3
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program

expect.set_options(timeout=30_000)


class Visitor:
    """A client of the console that printed this link."""

    def __init__(self, link):
        self.link = link
        self.url = "{}://{}".format(*urlsplit(link))
        self.cookie = None

    def sign_in(self):
        self.cookie = self.request("GET", self.link.removeprefix(self.url)).headers["set-cookie"].partition(";")[0]
        return self

    def request(self, method, path, form=None, **headers):
        """As the console's own page would send it, unless `headers` say otherwise. None leaves a header out."""
        headers = {"cookie": self.cookie, "origin": self.url, **headers}
        options = {"fields": form, "encode_multipart": False} if form else {}
        with urllib3.PoolManager(retries=False, timeout=60) as pool:
            sent = {name: value for name, value in headers.items() if value is not None}
            return pool.request(method, self.url + path, headers=sent, **options)


class ConsoleProcess(Visitor):
    """A `spendbrake` command that serves the console and prints its link."""

    def __init__(self, *words, **variables):
        ours = ("SPENDBRAKE_", "OTEL_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | variables
        command = [sys.executable, "-m", "spendbrake", *words]
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        super().__init__(self.process.stdout.readline().strip())
        assert self.link.startswith("http"), "the console did not start"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate()


def console_on(ledger, *words, **variables):
    return ConsoleProcess("ui", "--port", "0", "--ledger", ledger, *words, **variables)


@contextmanager
def chromium():
    """Playwright keeps an event loop running in this thread meanwhile, so this must not outlast a test module."""
    with sync_playwright() as playwright:
        # The shell is Chromium without its tabs and toolbars, which take half of its time even where nobody sees them.
        path = shutil.which("chromium-headless-shell") or program("chromium")
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@contextmanager
def tab(browser, **options):
    """A page with its own cookies. It fails the test if a script fails, is blocked, or reaches beyond loopback."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda sent: urlsplit(sent.url).hostname != "127.0.0.1" and faults.append(sent.url))
        yield page
        assert faults == [], faults
