"""What really goes on the wire when a budget has room for fewer than 5,000 tokens of reply."""

from contextlib import suppress
from decimal import Decimal

import pytest
import requests
from langchain_ollama import OllamaLLM
from langchain_openai import OpenAI
from langchain_openai.chat_models.base import BaseChatOpenAI

import spendbrake
from spendbrake import Budget, BudgetExceeded, Price
from tests.pricing import replies
from tests.pricing.calls import PROMPT, cached_prompt, invoke, stream
from tests.pricing.loopback import events
from tests.pricing.replies import claude, completion, completion_chunks, converse, gemini, tokens

pytestmark = pytest.mark.promise(number=1)

HUGE = 15_000
LIMIT_NAMES = {
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("maxTokens", "maxOutputTokens", "num_predict", "max_gen_len"),
}
CHAT = completion(tokens())
RESPONSE = replies.response({"input_tokens": 9, "output_tokens": 9})
CLAUDE = claude({"input_tokens": 9, "output_tokens": 9})
LLAMA = "meta.llama3-3-70b-instruct-v1:0"

# The model, the provider's answer, and the one name under which the limit must arrive.
CASES = {
    "openai": (lambda s: s.openai(), CHAT, "max_tokens"),
    "openai field": (lambda s: s.openai(max_tokens=HUGE), CHAT, "max_tokens"),
    "openai bound": (lambda s: s.openai(max_tokens=HUGE).bind(max_tokens=HUGE), CHAT, "max_tokens"),
    "openai extra body": (lambda s: s.openai(extra_body={"max_tokens": HUGE}), CHAT, "max_tokens"),
    "openai subclass": (lambda s: s.openai(model_class=BaseChatOpenAI), CHAT, "max_tokens"),
    "openai completions": (
        lambda s: s.openai("gpt-3.5-turbo-instruct", OpenAI, max_tokens=HUGE),
        {"choices": [{"text": "Noon.", "finish_reason": "stop"}], "usage": tokens()},
        "max_tokens",
    ),
    "responses": (lambda s: s.openai(use_responses_api=True), RESPONSE, "max_output_tokens"),
    "responses bound": (
        lambda s: s.openai(use_responses_api=True).bind(max_output_tokens=HUGE),
        RESPONSE,
        "max_output_tokens",
    ),
    "azure": (lambda s: s.azure(), CHAT, "max_completion_tokens"),
    "azure old name": (lambda s: s.azure().bind(max_tokens=HUGE), CHAT, "max_tokens"),
    "openrouter": (
        lambda s: s.openrouter(max_completion_tokens=HUGE),
        completion(tokens(total_tokens=1100), system_fingerprint="f"),
        "max_completion_tokens",
    ),
    "anthropic": (lambda s: s.anthropic(), CLAUDE, "max_tokens"),
    "gemini": (lambda s: s.gemini(), gemini(), "maxOutputTokens"),
    "gemini config": (
        lambda s: s.gemini().bind(generation_config={"max_output_tokens": HUGE}),
        gemini(),
        "maxOutputTokens",
    ),
    "converse": (lambda s: s.bedrock(), converse(), "maxTokens"),
    "converse bound": (lambda s: s.bedrock().bind(maxTokens=HUGE), converse(), "maxTokens"),
    "converse config": (lambda s: s.bedrock().bind(inference_config={"max_tokens": HUGE}), converse(), "maxTokens"),
    "bedrock claude": (lambda s: s.bedrock(converse=False, max_tokens=HUGE), CLAUDE, "max_tokens"),
    "bedrock llama": (lambda s: s.bedrock(LLAMA, False, max_tokens=HUGE), {"generation": "Noon."}, "max_gen_len"),
    "bedrock by converse": (lambda s: s.bedrock(converse=False, beta_use_converse_api=True), converse(), "maxTokens"),
    "mistral": (lambda s: s.mistral(), completion(tokens(total_tokens=1100)), "max_tokens"),
    "groq": (lambda s: s.groq(), CHAT, "max_completion_tokens"),
    "cohere": (lambda s: s.cohere(), replies.cohere(), "max_tokens"),
    "ollama": (lambda s: s.ollama(num_predict=-1), replies.ollama(), "num_predict"),
    "ollama options": (lambda s: s.ollama().bind(options={"num_predict": HUGE}), replies.ollama(), "num_predict"),
    "ollama completions": (lambda s: OllamaLLM(model="llama3.2", base_url=s.url), replies.ollama(), "num_predict"),
}


def limits_in(body):
    found = {name: value for name, value in body.items() if name in LIMIT_NAMES}
    for inner in body.values():
        found |= limits_in(inner) if isinstance(inner, dict) else {}
    return found


def without_limits(body):
    kept = {k: without_limits(v) if isinstance(v, dict) else v for k, v in body.items() if k not in LIMIT_NAMES}
    return {name: value for name, value in kept.items() if value != {}}


@pytest.mark.parametrize("case", CASES)
def test_each_client_sends_one_reply_limit_and_nothing_else_changes(server, case):
    build, server.answer, name = CASES[case]
    model = build(server)
    invoke(model)
    with spendbrake.install(Budget(tokens=5000), ledger="memory://"):
        invoke(model)
    invoke(model)
    before, bounded, after = server.requests
    assert list(limits_in(bounded)) == [name]
    assert 16 <= limits_in(bounded)[name] < 5000
    assert without_limits(bounded) == without_limits(before)
    assert after == before


# An unknown host may ignore `max_completion_tokens`, so in these two it is sent as `max_tokens` however far the cap is.
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("openai field", "openai bound")])
def test_far_from_the_cap_each_request_is_sent_as_it_was(server, case):
    build, server.answer, _ = CASES[case]
    model = build(server)
    invoke(model)
    with spendbrake.install(Budget(tokens=10**8), ledger="memory://"):
        invoke(model)
    assert server.requests[1] == server.requests[0]


def test_the_clients_own_lower_default_is_not_raised(server):
    server.answer = CLAUDE
    with spendbrake.install(Budget(tokens=50_000), ledger="memory://"):
        invoke(server.bedrock(converse=False))
    assert server.requests[0]["max_tokens"] == 1024


def test_the_limit_stays_above_a_thinking_budget(server):
    server.answer = CLAUDE
    model = server.anthropic(thinking={"type": "enabled", "budget_tokens": 4000})
    with spendbrake.install(Budget(tokens=5000), ledger="memory://"):
        invoke(model)
    with spendbrake.install(Budget(tokens=3000), ledger="memory://"), pytest.raises(BudgetExceeded):
        invoke(model)
    (request,) = server.requests
    assert 4000 < request["max_tokens"] < 5000


def written(tokens):
    return {"input_tokens": 9, "output_tokens": tokens}


CUT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
CUT_REPLIES = {
    "openai": (lambda s: s.openai(n=2), lambda n: completion(tokens(9, 2 * n - 5), finishes=["length", "stop"])),
    "responses": (lambda s: s.openai(use_responses_api=True), lambda n: replies.response(written(n), **CUT)),
    "anthropic": (lambda s: s.anthropic(), lambda n: claude(written(n), stop="max_tokens")),
    "gemini": (lambda s: s.gemini(), lambda n: gemini(9, n, finish="MAX_TOKENS")),
    "converse": (lambda s: s.bedrock(), lambda n: converse("max_tokens", {"inputTokens": 9, "outputTokens": n})),
    "bedrock claude": (
        lambda s: s.bedrock(converse=False, max_tokens=HUGE),
        lambda n: claude(written(n), stop="max_tokens"),
    ),
    "cohere": (lambda s: s.cohere(), lambda n: replies.cohere("MAX_TOKENS") | {"usage": {"billed_units": written(n)}}),
    "ollama": (lambda s: s.ollama(), lambda n: replies.ollama("length") | {"prompt_eval_count": 9, "eval_count": n}),
}


@pytest.mark.promise(number=3)
@pytest.mark.parametrize("case", CUT_REPLIES)
def test_each_clients_cut_reply_is_seen_as_cut(server, case):
    build, answer = CUT_REPLIES[case]
    # One short of the limit, so that only the reason for ending shows the cut.
    server.answer = lambda request: answer(min(limits_in(request).values()) - 1)
    with spendbrake.install(Budget(tokens=5000), ledger="memory://"), pytest.raises(BudgetExceeded):
        invoke(build(server))
    assert len(server.requests) == 1


def run_away(call, model, prompt, cap, **options):
    """Call until halted. Returns what was spent, which the tests of pricing show to be the bill."""
    with spendbrake.install(Budget(usd=Decimal(cap)), ledger="memory://", **options) as brake:
        with suppress(BudgetExceeded):
            for _ in range(50):
                call(model, prompt)
            pytest.fail("never halted")
        return brake.spend().usd / Decimal(cap)


@pytest.mark.parametrize("call", [invoke, stream])
def test_a_dearer_tier_does_not_pass_the_cap(server, call):
    def fill_the_limit(request):
        usage = tokens(10, request["max_tokens"])
        if request["stream"]:
            return events(completion_chunks(usage, finish="length", service_tier="priority"))
        return completion(usage, finishes=["length"], service_tier="priority")

    server.answer = fill_the_limit
    assert 0.8 < run_away(call, server.openai(service_tier="priority"), PROMPT, "0.1") <= 1


def test_a_long_context_step_does_not_pass_the_cap(server):
    def fill_the_limit(request):
        opening, closing = {"input_tokens": 110_000}, {"output_tokens": request["max_tokens"]}
        return events(replies.claude_events(opening, closing, "claude-haiku-5-5", "max_tokens"))

    server.answer = fill_the_limit
    assert 0.6 < run_away(stream, server.anthropic("claude-haiku-5-5"), "word " * 110_000, "0.25") <= 1


def test_a_cache_write_does_not_pass_the_cap(server):
    server.answer = claude({"input_tokens": 5, "cache_creation_input_tokens": 2000, "output_tokens": 10})
    prices = {"claude-sonnet-4-6": Price(1, 1, cache_write=2, cache_write_1h=20)}  # A call costs $0.04.
    prompt = cached_prompt("1h", text="word " * 2000)
    assert 0.5 < run_away(invoke, server.anthropic(max_tokens=20), prompt, "0.225", prices=prices) <= 1


def test_a_host_dearer_than_the_catalogue_does_not_pass_the_cap_once_it_has_reported(server):
    def five_times_the_list_price(request):
        first = len(server.requests) == 1
        written = 100 if first else request["max_tokens"]
        usage = tokens(10, written, cost=5 * (20 + 8 * written) / 1e6)
        return completion(usage, finishes=["stop" if first else "length"])

    server.answer = five_times_the_list_price
    assert 0.8 < run_away(invoke, server.openai(), PROMPT, "0.5") <= 1


@pytest.mark.parametrize(
    ("path", "body", "answer"),
    [
        pytest.param(
            "/v1/messages",
            {"model": "claude-sonnet-4-6", "messages": cached_prompt("5m")},
            claude({"input_tokens": 9, "output_tokens": 0}, stop="max_tokens", content=[]),
            id="warming the cache",
        ),
        pytest.param(
            "/v1/completions",
            {"model": "davinci-002", "prompt": PROMPT, "echo": True, "logprobs": 0},
            {"choices": [{"text": PROMPT, "finish_reason": "length"}], "usage": tokens(9, 0)},
            id="scoring a text",
        ),
    ],
)
def test_a_request_for_no_reply_is_not_given_one(server, install, path, body, answer):
    brake, server.answer = install(Budget(tokens=5000)), answer
    requests.post(server.url + path, json={**body, "max_tokens": 0})
    assert [sent["max_tokens"] for sent in server.requests] == [0]
    assert (brake.spend().tokens, brake.spend().estimated_calls) == (9, 0)


def test_an_upload_holds_room_for_each_image_that_it_asks_for(server, install):
    brake, held = install(Budget(tokens=10**6, per="service")), []

    def note_what_is_held(_request):
        held.append(brake.status()[0].held)
        return {"created": 0, "data": [], "usage": written(9)}

    server.answer = note_what_is_held
    server.sdk().images.edit(model="gpt-image-1.5", prompt=PROMPT, image=("tide.png", b"\x89PNG"), n=3)
    assert 3 * 8000 < held[0] < 4 * 8000


@pytest.mark.parametrize("client", ["openai", "requests", "json"])
@pytest.mark.parametrize(("images", "fidelity", "billed"), [(16, "low", 16 * 1500), (2, "high", 2 * 7000)])
def test_an_edit_holds_room_for_each_image_that_it_sends(server, install, client, images, fidelity, billed):
    brake, held = install(Budget(tokens=10**6, per="service")), []

    def note_what_is_held(_request):
        held.append(brake.status()[0].held)
        return {"created": 0, "data": [], "usage": written(9)}

    server.answer = note_what_is_held
    url, files = f"{server.url}/v1/images/edits", [("tide.png", b"\x89PNG")] * images
    fields = {"model": "gpt-image-1.5", "prompt": PROMPT, "quality": "low", "input_fidelity": fidelity}
    if client == "openai":
        server.sdk().images.edit(image=files, **fields)
    elif client == "requests":
        requests.post(url, data=fields, files=[("image[]", file) for file in files])
    else:
        requests.post(url, json={**fields, "images": [{"file_id": "file-1"}] * images})
    assert billed + 1000 < held[0] < 4 * billed


@pytest.mark.parametrize("field", ["image", "mask"])
def test_small_images_in_one_edit_do_not_shrink_the_hold_of_the_next(server, install, field):
    brake, held = install(Budget(tokens=10**6, per="service")), []

    def note_what_is_held(_request):
        held.append(brake.status()[0].held)
        return {"created": 0, "data": [], "usage": {"input_tokens": 300, "output_tokens": 9}}

    server.answer = note_what_is_held
    for name in ("small", "large"):
        body = {"model": "gpt-image-1.5", "prompt": PROMPT, "quality": "low", field: {"file_id": name}}
        requests.post(f"{server.url}/v1/images/edits", json=body)
    assert min(held) > 1500 + 1000
