"""The part of `spendbrake doctor` that makes a call through each installed client."""

import os
from pathlib import Path

from spendbrake._cli.doctor_clients import check_clients

# Stands in for a release of an SDK that has moved to a client that we do not hook.
GROQ_OVER_URLLIB = """
import json, urllib.request

class Groq:
    def __init__(self, base_url, api_key):
        self.url, self.chat, self.completions = base_url + "/v1/chat/completions", self, self

    def create(self, **ask):
        urllib.request.urlopen(self.url, json.dumps(ask).encode())
"""


def test_doctor_tells_the_clients_that_are_metered_from_those_that_are_not(monkeypatch, tmp_path):
    Path("groq.py").write_text(GROQ_OVER_URLLIB)
    Path("ollama.py").write_text("raise ImportError('it is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SPENDBRAKE_BUDGET_MODEL_CALLS", "0")  # The user's settings do not apply to it.
    (_, well, metered), *problems = check_clients()
    assert well
    assert {"httpx", "httpx2", "requests", "aiohttp", "boto3", "langchain-core"} <= set(metered.split())
    assert {"openai", "anthropic", "google-genai", "cohere", "langchain-openai"} <= set(metered.split())
    assert [(well, found.split()[0]) for _, well, found in problems] == [(False, "groq"), (False, "ollama")]
    assert "is not metered" in problems[0][2]
    assert "it is broken" in problems[1][2]
