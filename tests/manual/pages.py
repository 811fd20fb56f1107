"""The manual's pages, and how to run one.

A page's `python` blocks run in order, as one module. A `text output` block is what the block before it must print.
"""

import io
import os
import re
import sys
import traceback
from contextlib import redirect_stdout

from markdown_it import MarkdownIt


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def fences(page, *kinds):
    return [token for token in tokens(page) if token.type == "fence" and token.info in kinds]


def readers_names():
    """What a page may take its reader to have already."""
    from langchain.agents import create_agent
    from langchain_core.tools import tool
    from langgraph.checkpoint.memory import InMemorySaver

    from spendbrake.testing import ScriptedModel

    @tool
    def search() -> str:
        """Search the web."""
        return "Nothing useful."

    return {
        "create_agent": create_agent,
        "model": ScriptedModel(),
        "tools": [search],
        "saver": InMemorySaver(),
        "prompt": {"messages": [("user", "Hello")]},
    }


def confine(port):
    """Refuse every address but this loopback port. Returns the list of refusals, which a client may swallow."""
    refused = []

    def audit(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect"):
            address = (arguments if event == "socket.getaddrinfo" else arguments[1])[:2]
            if address != ("127.0.0.1", port):
                refused.append(address)
                raise PermissionError(f"A page may not connect to {address}.")

    sys.addaudithook(audit)
    return refused


def run(page, port):
    refused = confine(port)
    is_a_whole_program = page.parent.name == "how-to"
    code = "".join(fence.content for fence in fences(page, "python"))
    borrows = not is_a_whole_program and re.search(r"\b(create_agent|model|tools|saver|prompt)\b", code)
    names, printed = {"__name__": "__main__", **(readers_names() if borrows else {})}, ""
    for fence in fences(page, "python", "text output"):
        line = fence.map[0] + 1
        if fence.info == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * line + fence.content, page, "exec"), names)
            printed = output.getvalue()
        else:
            assert printed == fence.content, f"{page}:{line} should read:\n{printed}"
    assert not refused, f"{page} tried to reach {refused}"


def failure_of(page, port, folder, environment):
    """Call it in a process of its own. Returns the traceback, or "" if the page is right."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    try:
        run(page, port)
    except BaseException:
        return traceback.format_exc()
    return ""
