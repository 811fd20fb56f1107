"""Mistral, Groq, Cohere and Ollama through their own clients, and the bare SDKs."""

import pytest
from langchain_ollama import OllamaLLM

import spendbrake
from spendbrake import Price
from tests.pricing import replies
from tests.pricing.calls import PROMPT, astream, charged, exact, invoke, stream
from tests.pricing.loopback import KEY, events, lines
from tests.pricing.replies import TEXT, claude, claude_events, completion, completion_chunks, gemini, tokens

PRICE = Price(1, 2, cache_read=0.1)  # 1,000 in and 100 out cost $0.0012.
COHERE_USAGE = replies.cohere()["usage"]


@pytest.fixture
def priced():
    with spendbrake.install(ledger="memory://", prices={"tide": PRICE}) as brake:
        yield brake


@pytest.mark.parametrize("call", [invoke, stream, astream])
@pytest.mark.parametrize("cached", [{"prompt_tokens_details": {"cached_tokens": 500}}, {"num_cached_tokens": 500}])
def test_mistrals_cached_tokens_are_charged_at_their_rate(server, priced, call, cached):
    usage, chunks = tokens(total_tokens=1100, **cached), completion_chunks(model="tide")
    chunks[-1]["usage"] = usage
    server.answer = completion(usage, "tide") if call is invoke else events(chunks)
    call(server.mistral("tide"))
    assert charged(priced) == exact("0.00075")


@pytest.mark.parametrize("call", [invoke, stream])
def test_groq_is_priced_from_its_own_list_and_is_not_asked_for_usage(server, brake, call):
    model, usage = "llama-3.3-70b-versatile", tokens(total_tokens=1100)
    chunks = completion_chunks(model=model)
    chunks[-1]["x_groq"] = {"id": "r1", "usage": usage}
    server.answer = completion(usage, model) if call is invoke else events(chunks)
    call(server.groq(model))
    assert charged(brake) == exact("0.000669")  # at $0.59 and $0.79
    assert "stream_options" not in server.requests[0]


@pytest.mark.parametrize("call", [invoke, stream])
def test_cohere_is_charged_for_its_billed_units(server, brake, call):
    ending = {"finish_reason": "COMPLETE", "usage": COHERE_USAGE}
    streamed = [
        {"type": "message-start", "id": "c1", "delta": {"message": {"role": "assistant"}}},
        {"type": "content-delta", "index": 0, "delta": {"message": {"content": {"text": TEXT}}}},
        {"type": "message-end", "delta": ending},
    ]
    server.answer = replies.cohere() if call is invoke else events(streamed)
    call(server.cohere())
    assert charged(brake) == exact("0.0035")  # at $2.50 and $10


def test_coheres_first_api_is_read_whole_and_streamed(server, priced):
    sdk, reply = server.cohere_sdk(1), {"text": TEXT, "finish_reason": "COMPLETE", "meta": COHERE_USAGE}
    server.answer = reply
    sdk.chat(model="tide", message=PROMPT)
    ending = {"event_type": "stream-end", "finish_reason": "COMPLETE", "response": reply}
    server.answer = lines([{"event_type": "text-generation", "text": TEXT}, ending], "application/stream+json")
    assert len(list(sdk.chat_stream(model="tide", message=PROMPT))) == 2
    assert charged(priced) == exact("0.0024")


@pytest.mark.parametrize("call", [invoke, stream])
@pytest.mark.parametrize("is_chat", [True, False])
def test_ollama_reports_its_counts_on_its_last_line(server, priced, call, is_chat):
    first = {"model": "tide", "message": {"role": "assistant", "content": "At"}, "response": "At", "done": False}
    server.answer = lines([first, replies.ollama() | {"model": "tide"}])
    call(server.ollama("tide") if is_chat else OllamaLLM(model="tide", base_url=server.url))
    assert charged(priced) == exact("0.0012")


def test_a_bare_openai_stream_is_asked_for_usage_that_its_reader_never_sees(server, brake):
    server.answer = lambda request: events(completion_chunks(tokens() if request.get("stream_options") else None))
    messages = [{"role": "user", "content": PROMPT}]
    chunks = list(server.sdk().chat.completions.create(model="gpt-4.1", messages=messages, stream=True))
    assert [len(chunk.choices) for chunk in chunks] == [1, 1, 1]
    assert charged(brake) == exact("0.0028")


@pytest.mark.parametrize(("region", "usd"), [("global", "0.0045"), ("us-east5", "0.00495")])
def test_claude_on_vertex_pays_more_at_a_regional_endpoint(server, brake, region, usd):
    import anthropic

    sdk = anthropic.AnthropicVertex(region=region, project_id="p", access_token=KEY, base_url=f"{server.url}/v1")
    asked = {"model": "claude-sonnet-4-6", "max_tokens": 200, "messages": [{"role": "user", "content": PROMPT}]}
    server.answer = claude({"input_tokens": 1000, "output_tokens": 100})
    sdk.messages.create(**asked)
    assert charged(brake) == exact(usd)
    server.answer = events(claude_events({"input_tokens": 1000}, {"output_tokens": 100}))
    list(sdk.messages.create(**asked, stream=True))
    assert brake.spend().usd == 2 * exact(usd)[0]


def test_googles_sdk_is_metered_on_vertex(server, brake):
    from google import genai

    server.answer = gemini()
    with genai.Client(vertexai=True, api_key=KEY, http_options={"base_url": server.url}) as sdk:
        sdk.models.generate_content(model="gemini-3.1-flash-lite", contents=PROMPT)
    assert charged(brake) == exact("0.0004")


@pytest.mark.parametrize("streams", [False, True])
def test_an_interaction_is_charged_for_its_audio_thinking_and_searches(server, brake, streams):
    usage = {
        "total_input_tokens": 1000,
        "total_output_tokens": 100,
        "total_thought_tokens": 300,
        "input_tokens_by_modality": [{"modality": "audio", "tokens": 600}],
        "grounding_tool_count": [{"type": "google_search", "count": 2}],
    }
    done = {"id": "i1", "model": "gemini-3.1-flash-lite", "status": "completed", "usage": usage}
    streamed = [
        {"event_type": "interaction.created", "interaction": {"id": "i1", "status": "in_progress"}},
        {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": TEXT}},
        {"event_type": "interaction.completed", "interaction": done},
    ]
    server.answer = events(streamed) if streams else done
    with server.google_sdk() as sdk:
        list(sdk.interactions.create(model="gemini-3.1-flash-lite", input=PROMPT, stream=streams))
    assert charged(brake) == exact("0.029")  # $0.0001 of text, $0.0003 of audio, $0.0006 out and $0.028
