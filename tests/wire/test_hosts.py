"""Hosts that fail, refuse, ignore what they are told, or bill later."""

from contextlib import suppress
from decimal import Decimal

import groq
import openai
import pytest
import requests

from spendbrake import BudgetExceeded
from tests.support.programs import free_port
from tests.support.provider import RESET, SEARCH_USD
from tests.wire.checks import assert_capped, assert_exact, nothing_is_held, until_halted
from tests.wire.clients import BEDROCK_CLAUDE, CLAUDE, CLIENTS, GEMINI, GPT, SAY, bedrock_runtime, repeat


@pytest.fixture
def sdk(provider):
    return openai.OpenAI(base_url=provider.url, api_key="none")


def limit_of(request):
    return request.get("max_completion_tokens") or request.get("max_tokens") or 0


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("name", ["openai_chat sync", "anthropic_messages astream", "langchain_anthropic sync"])
@pytest.mark.parametrize("fault", [504, RESET], ids=["504", "reset"])
def test_an_sdks_retries_of_calls_that_were_billed_stay_under_the_cap(cap, provider, name, fault):
    provider.fails_once_billed = lambda number: fault if number % 2 == 0 else None
    brake = cap(0.08)
    until_halted(CLIENTS[name](provider))
    assert_capped(provider, 0.08, used="0.3")
    assert brake.spend().estimated_calls > 0
    assert nothing_is_held(brake)


def test_an_sdks_retry_after_a_429_is_one_call(cap, provider):
    provider.status = lambda number: 429 if number < 3 else 200
    brake = cap(1)
    CLIENTS["openai_chat sync"](provider)()
    assert (len(provider.requests), brake.spend().model_calls) == (3, 1)
    assert_exact(brake, provider)


@pytest.mark.parametrize("name", ["openai_chat sync", "anthropic_messages async", "groq_chat sync"])
def test_an_sdk_neither_retries_nor_wraps_a_halt(cap, provider, name, caplog):
    caplog.set_level("DEBUG")
    cap(0)
    until_halted(CLIENTS[name](provider))
    assert "Retrying" not in caplog.text


def test_an_sdk_with_no_retries_does_not_wrap_a_halt_and_keeps_its_own_errors(cap, provider):
    sdk = groq.Groq(base_url=f"http://127.0.0.1:{free_port()}", api_key="none", max_retries=0)
    with cap(0):
        halt = until_halted(lambda: sdk.chat.completions.create(model=GPT, messages=SAY))
    try:
        raise halt
    except BudgetExceeded:
        with pytest.raises(groq.APIConnectionError):
            sdk.chat.completions.create(model=GPT, messages=SAY)


@pytest.mark.parametrize("name", ["openai_chat stream", "openai_responses astream", "anthropic_messages stream"])
def test_a_refusal_inside_a_200_is_free(cap, provider, name):
    import anthropic

    provider.refuses_in_stream = lambda number: number <= 3
    brake = cap(0.1)
    for _ in range(4):
        with suppress(openai.APIError, anthropic.APIError):
            repeat(CLIENTS[name](provider), 1)
    assert brake.spend().model_calls == 1
    assert_exact(brake, provider)


def test_reasoning_that_a_stream_hides_is_counted_though_the_caller_asked_for_no_usage(cap, provider, sdk):
    provider.hidden_tokens = 900
    brake = cap(1)
    chunks = list(sdk.chat.completions.create(model=GPT, messages=SAY, stream=True))
    assert all(chunk.choices for chunk in chunks)
    assert_exact(brake, provider)


def test_a_host_that_refuses_to_be_asked_for_usage_is_not_asked_again(cap, provider):
    provider.refuses = lambda request: 422 if "stream_options" in request else None
    brake = cap(0.1)
    call = CLIENTS["openai_chat stream"](provider)
    call()
    provider.requests.clear()
    until_halted(call)
    assert not any("stream_options" in request for request in provider.requests)
    assert brake.spend().model_calls == brake.spend().estimated_calls == provider.calls
    assert brake.spend().usd <= Decimal("0.1")
    assert float(brake.spend().usd) == pytest.approx(float(provider.usd), rel=0.1)  # With no usage, it is an estimate.


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_reply_limit_that_the_host_refuses_is_lowered_and_remembered(cap, provider, sdk, status):
    provider.refuses = lambda request: status if limit_of(request) > 6000 else None
    brake = cap(0.5)
    sdk.chat.completions.create(model="house-model", messages=SAY)
    refused = len(provider.requests) - 1
    sdk.chat.completions.create(model="house-model", messages=SAY)
    assert refused > 0
    assert (len(provider.requests), brake.spend().model_calls) == (refused + 2, 2)
    assert_exact(brake, provider)


def test_the_callers_own_mistake_comes_back_after_a_few_tries(cap, provider, sdk):
    provider.status, provider.error_text = 400, "your messages have a mistake"
    brake = cap(0.05)
    with pytest.raises(openai.BadRequestError, match="have a mistake"):
        sdk.chat.completions.create(model=GPT, messages=SAY)
    assert len(provider.requests) < 12
    assert (brake.spend().usd, nothing_is_held(brake)) == (0, True)


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_host_that_refuses_one_name_for_the_limit_gets_the_other(cap, provider, field):
    provider.refuses = lambda request: 400 if field in request else None
    brake = cap(0.05)
    until_halted(CLIENTS["openai_chat sync"](provider))
    assert_capped(provider, 0.05)
    assert_exact(brake, provider)


@pytest.mark.promise(number=1)
def test_a_host_that_refuses_every_limit_gets_none_only_where_the_worst_case_fits(cap, provider):
    provider.refuses = lambda request: 400 if limit_of(request) else None
    call = CLIENTS["openai_chat sync"](provider)
    with cap(0.05), pytest.raises(BudgetExceeded):
        call()
    assert provider.calls == 0
    with cap(0.17) as brake:
        call()
        assert_exact(brake, provider)


@pytest.mark.promise(number=1)
@pytest.mark.parametrize("name", ["openai_chat sync", "langchain_openai sync"])
def test_a_host_that_obeys_only_max_tokens_stays_under_the_cap(cap, provider, name):
    provider.limit_fields, provider.reply_tokens = ("max_tokens",), 16_000
    brake = cap(0.05)
    until_halted(CLIENTS[name](provider))
    assert_capped(provider, 0.05)
    assert_exact(brake, provider)


def test_a_stream_from_a_host_that_ignores_every_limit_is_cut_off(cap, provider, sdk):
    provider.limit_fields, provider.reply_tokens = (), 16_000
    provider.keep_alive = True  # A chunk for each event. Otherwise a late reader gets thousands of words in one read.
    brake, chunks = cap(0.02), []
    with pytest.raises(BudgetExceeded):
        chunks.extend(sdk.chat.completions.create(model=GPT, messages=SAY, stream=True))
    assert 0 < sum(chunk.choices[0].delta.content.count("the") for chunk in chunks) < 4000
    assert nothing_is_held(brake)


@pytest.mark.promise(number=1)
def test_background_jobs_that_are_read_are_charged_once_and_exactly(cap, provider, sdk):
    def job():
        queued = sdk.responses.create(model=GPT, input="Write.", background=True)
        assert [sdk.responses.retrieve(queued.id).id for _ in range(2)] == [queued.id] * 2

    brake = cap(0.1)
    until_halted(job)
    assert_capped(provider, 0.1)
    assert_exact(brake, provider)


@pytest.mark.promise(number=1)
def test_background_jobs_that_are_never_read_stay_under_the_cap(cap, provider, sdk):
    brake = cap(0.5)
    until_halted(lambda: sdk.responses.create(model=GPT, input="Write.", background=True))
    assert 0 < provider.usd <= brake.spend().usd <= Decimal("0.5")


@pytest.mark.parametrize("name", ["openai_chat stream", "openai_responses sync", "langchain_responses astream"])
def test_a_cost_that_the_reply_reports_is_recorded_and_held_for(cap, provider, name):
    provider.fee_usd = Decimal("0.04")
    brake = cap(0.33)
    until_halted(CLIENTS[name](provider))
    assert_capped(provider, 0.33)
    assert brake.spend().usd == provider.usd


@pytest.mark.promise(number=1)
def test_a_priced_request_is_capped_and_a_failed_one_is_free(cap, provider):
    brake = cap(0.05, request_prices={f"127.0.0.1:{provider.port}/search": SEARCH_USD})
    provider.status = 429
    requests.post(f"{provider.origin}/search", json={})
    provider.status = 200
    until_halted(lambda: requests.get(f"{provider.origin}/search?q=brakes").raise_for_status())
    assert (provider.searches, brake.spend().usd, brake.spend().model_calls) == (6, provider.usd, 0)


DENSE = "7;" * 40_000  # The provider counts 20,000 tokens, and any estimate is far higher.


def ask_anthropic(provider):
    import anthropic

    sdk = anthropic.Anthropic(base_url=provider.origin, api_key="none")
    sdk.messages.create(model=CLAUDE, max_tokens=1000, messages=[{"role": "user", "content": DENSE}])


def ask_openai(provider):
    openai.OpenAI(base_url=provider.url, api_key="none").responses.create(model=GPT, input=DENSE)


def ask_gemini(provider):
    from google import genai

    with genai.Client(api_key="none", vertexai=False, http_options={"base_url": provider.origin}) as sdk:
        sdk.models.generate_content(model=GEMINI, contents=DENSE)


def ask_bedrock(provider):
    bedrock_runtime(provider).converse(
        modelId=BEDROCK_CLAUDE, messages=[{"role": "user", "content": [{"text": DENSE}]}]
    )


@pytest.mark.parametrize(
    ("ask", "usd"), [(ask_anthropic, 0.09), (ask_openai, 0.08), (ask_gemini, 0.012), (ask_bedrock, 0.09)]
)
def test_a_prompt_that_seems_too_dear_is_counted_and_sent(cap, provider, ask, usd):
    with cap(usd), pytest.raises(BudgetExceeded):
        ask(provider)  # This host has no counting route.
    with type(provider)(rates=provider.rates, counts=True) as counting, cap(usd) as brake:
        ask(counting)
        assert (counting.counted, brake.spend().model_calls) == (1, 1)
        assert_exact(brake, counting)


def test_a_request_that_takes_no_limit_at_a_host_that_does_is_a_halt_and_not_the_hosts_error(cap, provider, sdk):
    provider.refuses = lambda request: 400 if "prediction" in request and limit_of(request) else None
    provider.error_text = "max_completion_tokens is not supported with predicted outputs"
    cap(0.05)
    sdk.chat.completions.create(model=GPT, messages=SAY)
    with pytest.raises(BudgetExceeded):
        sdk.chat.completions.create(model=GPT, messages=SAY, prediction={"type": "content", "content": "Hello."})
