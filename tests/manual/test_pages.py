"""The manual's code runs and prints what the page says, and its links lead somewhere."""

import dataclasses
import inspect
import multiprocessing
import os
import re
import socket
from concurrent.futures import ProcessPoolExecutor
from urllib.parse import unquote, urlsplit

import pytest

import spendbrake
import spendbrake.testing
from tests.manual.pages import failure_of, fences, tokens
from tests.support.programs import ROOT
from tests.support.provider import Provider

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"])


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run_page(page, folder):
    """In a process of its own, with the page's settings, where OpenAI's API is a server on loopback."""
    for fence in fences(page, "toml"):
        (folder / "spendbrake.toml").write_text(fence.content)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["langchain.agents", "langchain_openai.chat_models"])  # most of a page's time
    with Provider(turns=2) as provider, ProcessPoolExecutor(1, context) as process:
        environment = os.environ | {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "none"}
        return process.submit(failure_of, page, provider.port, folder, environment).result()


def broken_links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    links = [urlsplit(link) for child in inline if (link := child.attrs.get("href") or child.attrs.get("src"))]
    return [link.geturl() for link in links if not link.scheme and not _resolves(page, link)]


def _resolves(page, link):
    target = page.parent / unquote(link.path) if link.path else page
    if not (link.fragment and target.suffix == ".md" and target.exists()):
        return target.exists()
    parts = tokens(target)
    headings = [parts[index + 1].content for index, token in enumerate(parts) if token.type == "heading_open"]
    return unquote(link.fragment) in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@each([page for page in PAGES if fences(page, "python")])
def test_code_runs_and_prints_what_the_page_says(page, tmp_path):
    failure = run_page(page, tmp_path)
    assert not failure, failure


@each(PAGES)
def test_relative_links_resolve(page):
    assert broken_links(page) == []


def test_reference_names_all_that_is_public():
    public = {name: getattr(module, name) for module in (spendbrake, spendbrake.testing) for name in module.__all__}
    members = [name for name in vars(spendbrake.Brake) if not name.startswith("_")]
    options = inspect.signature(spendbrake.Brake).parameters
    records = [record for record in public.values() if dataclasses.is_dataclass(record)]
    fields = [field.name for record in records for field in dataclasses.fields(record)]
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    assert {*public, *members, *options, *fields} - words == set()


def test_a_page_with_a_wrong_output_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nprint(1)\n```\n\n```text output\n2\n```\n")
    assert "page.md:5 should read:\n1" in run_page(page, tmp_path)


def test_a_page_that_opens_a_connection_fails_even_if_it_catches_the_error(tmp_path):
    page = tmp_path / "page.md"
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\ntry:\n    socket.create_connection({server.getsockname()})\nexcept OSError:\n    pass"
        page.write_text(f"```python\n{code}\n```\n")
        assert "tried to reach" in run_page(page, tmp_path)


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `top`\n\n[a](#the-top) [b](page.md#bottom) [c](gone.md) [d](https://example.com/x)\n")
    assert broken_links(page) == ["page.md#bottom", "gone.md"]
