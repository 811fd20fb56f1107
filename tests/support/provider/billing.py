"""What the provider does with a request, and what it charges."""

import json
import threading
import time
from decimal import Decimal

from tests.support.provider.formats import Reply
from tests.support.provider.server import Refusal, Server

GPT_4O = (Decimal("2.5"), Decimal(10))  # dollars per million tokens
SEARCH_USD = Decimal("0.008")


class Provider:
    """Each behaviour is a value, or a function of the call's number from 1. Tests may change them at any time."""

    def __init__(
        self, *, reply_tokens=500, seconds=0, status=200, fan_out=1, turns=10_000, rates=GPT_4O, **other_behaviours
    ):
        self.reply_tokens = reply_tokens
        self.seconds = seconds
        self.fan_out = fan_out  # tool calls in one reply
        self.turns = turns  # tool-calling replies in one conversation
        self.rates = rates  # for input and output, or a dict of those by model
        self.tool_arguments = {}
        self.prefers = {}  # tools to call before the first one offered, with their arguments
        self.hidden_tokens = 0  # of the reply: reasoning, which is billed and not shown
        self.fee_usd = 0  # on each call; with one, an OpenAI reply reports its whole cost
        self.counts = False  # whether the free counting routes exist
        self.limit_fields = ("max_completion_tokens", "max_tokens")  # those that its OpenAI chat obeys
        self.aws_secret = None  # with one, each Bedrock request's SigV4 signature is checked

        # Faults that are not billed
        self.status = status
        self.error_text = "refused"
        self.longest_reply = None  # a higher reply limit is refused
        self.refuses = lambda request: None  # a status, for a request that this host dislikes
        self.refuses_in_stream = False  # a 200 whose first event is an error

        # Faults that are
        self.fails_once_billed = None  # a status, or RESET to hang up with no answer
        self.drops_stream = False  # after its first chunk
        self.garbled = None  # bytes to send in place of the reply

        # How it speaks HTTP
        self.keep_alive = False  # HTTP/1.1 with lengths and chunks. Otherwise a body ends when the connection does.
        self.gzip = False
        self.headers = {"Retry-After-Ms": "1"}
        self.chunk_seconds = 0
        self.after_chunk = lambda: None

        for name, value in other_behaviours.items():
            getattr(self, name)  # A misspelt name raises.
            setattr(self, name, value)

        self.usd = Decimal(0)
        self.input_tokens = self.output_tokens = self.calls = self.cut = self.invalid = self.peak = 0
        self.searches = self.counted = 0
        self.requests = []  # the JSON of each request to a model
        self.received = []  # every request as it came: its method, path, headers and body
        self.stored = {}  # responses made in the background
        self._in_flight = 0
        self._lock = threading.Lock()
        self._server = Server(self)
        self.port = self._server.server_port
        self.origin = f"http://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def model(self, model="gpt-4o", **options):
        from langchain_openai import ChatOpenAI

        options = {"max_retries": 0, "stream_usage": True, **options}
        chat = ChatOpenAI(model=model, base_url=self.url, api_key=options.pop("api_key", "none"), **options)
        # LangChain caches this on the first call, and can raise if two threads make that call together.
        getattr(chat, "_serialized", None)
        return chat

    def answer(self, request, ask):
        """Bill a request and return its reply, or raise the refusal."""
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
            self._check(request, ask, number)
            wanted = _value(self.reply_tokens, number) if ask.writes else 0
            written = min(wanted, ask.limit or wanted, self.longest_reply or wanted)
            rates = self.rates[ask.model] if isinstance(self.rates, dict) else self.rates
            usd = (ask.tokens * rates[0] + written * rates[1]) / 10**6 + self.fee_usd
            self.calls += 1
            self.cut += written < wanted
            self.input_tokens += ask.tokens
            self.output_tokens += written
            self.usd += usd
            self._in_flight += 1
            self.peak = max(self.peak, self._in_flight)
        time.sleep(_value(self.seconds, number))
        with self._lock:
            self._in_flight -= 1
        if (status := _value(self.fails_once_billed, number)) is not None:
            raise Refusal(status, "the gateway gave up")
        return Reply(
            id=f"reply-{number}",
            model=ask.model,
            read=ask.tokens,
            written=written,
            hidden=min(written, self.hidden_tokens),
            cut=written < wanted,
            calls=self._tool_calls(ask, number),
            cost=float(usd) if self.fee_usd else None,
            drops=_value(self.drops_stream, number),
        )

    def count(self, ask):
        if not self.counts:
            raise Refusal(404, "no such route")
        with self._lock:
            self.counted += 1
        return ask.tokens

    def search(self):
        with self._lock:
            if (status := _value(self.status, self.searches + 1)) != 200:
                raise Refusal(status, self.error_text)
            self.searches += 1
            self.usd += SEARCH_USD
        return {"results": []}

    def _check(self, request, ask, number):
        if ask.invalid:
            self.invalid += 1
            raise Refusal(400, "a tool call has no answer")
        if ask.limit and self.longest_reply and ask.limit > self.longest_reply:
            raise Refusal(400, f"max_tokens is too large: {ask.limit}")
        if (status := self.refuses(request) or _value(self.status, number)) != 200:
            raise Refusal(status, self.error_text)
        if ask.streams and _value(self.refuses_in_stream, number):
            raise Refusal(200, "overloaded")

    def _tool_calls(self, ask, number):
        if not ask.tools or ask.turn >= self.turns:
            return []
        name = next(name for name in [*self.prefers, *ask.tools] if name in ask.tools)
        arguments = json.dumps(self.prefers.get(name, self.tool_arguments))
        return [(f"tc_{ask.turn}_{index}", name, arguments) for index in range(_value(self.fan_out, number))]


def _value(behaviour, number):
    return behaviour(number) if callable(behaviour) else behaviour
