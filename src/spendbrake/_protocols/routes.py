"""Which requests are paid for, and which format each is in."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import lru_cache
from urllib.parse import unquote

from msgspec.structs import replace

from spendbrake._protocols import anthropic, bedrock, cohere, gemini, ollama, openai_chat, openai_responses
from spendbrake._protocols.base import PaidRequest
from spendbrake._protocols.json_request import Body, Target, encode, target_of
from spendbrake._protocols.operations import Describer, at_google, in_openai_style, ollama_embeddings
from spendbrake._protocols.searches import Search, is_search
from spendbrake._protocols.values import Form, Json

_OPENAI = r"(/deployments/(?P<deployment>[^/]+))?/"
# A gateway's name for a model may have slashes, so it starts at the last of these words.
_GOOGLE = r"/(?P<model>(models|tunedModels|endpoints)/(?!.*/(models|endpoints)/).+):"
_VERTEX = r"/locations/(?P<location>[^/]+)/publishers/"
_BEDROCK = r"/model/(?P<model>.+)/"
# What comes before the last word of the path, the last words, and what describes the request. The first match wins.
_ROUTES: tuple[tuple[str, str, Describer], ...] = (
    (_OPENAI + "(chat/)?", "completions", openai_chat.chat),
    (_OPENAI, "responses", openai_responses.responses),
    ("/responses/", "compact", openai_responses.responses),
    ("/v1/", "messages", anthropic.messages),
    (_VERTEX + "anthropic/models/(?P<model>[^/:]+):", "rawPredict streamRawPredict", anthropic.messages_on_vertex),
    (_VERTEX + "mistralai/models/[^/:]+:", "rawPredict streamRawPredict", openai_chat.Chat),
    (_GOOGLE, "generateContent streamGenerateContent", gemini.generate_content),
    (r"/v1\w*/(projects/.+/)?", "interactions", gemini.interaction),
    (_BEDROCK, "converse converse-stream", bedrock.Converse),
    (_BEDROCK, "invoke invoke-with-response-stream", bedrock.invoke),
    ("/v[12]/", "chat generate", cohere.chat),
    ("/api/", "chat generate", ollama.chat),
    ("/api/", "embed embeddings", ollama_embeddings),
    ("/v[12]/", "embed", in_openai_style("embeddings", "texts", "inputs", "images", provider="cohere")),
    (
        _OPENAI,
        "embeddings multimodalembeddings contextualizedembeddings",
        in_openai_style("embeddings", "input", "inputs"),
    ),
    (_GOOGLE, "embedContent batchEmbedContents", at_google("embeddings")),
    ("/v2/", "rerank", in_openai_style("rerank", "documents", provider="cohere")),
    ("/", "rerank", in_openai_style("rerank", "documents")),
    (_OPENAI, "decisions", in_openai_style("decision", "questions", provider="openai-decisions")),
    (_OPENAI + "images/", "generations", in_openai_style("image_generation", "prompt")),
    ("(/v1beta|/publishers/google)" + _GOOGLE, "predict", at_google("")),
    (_OPENAI + "audio/", "speech", in_openai_style("speech", "input")),
    ("/v1/", "ocr", in_openai_style("ocr", "document")),
    (_GOOGLE, "predictLongRunning", at_google("video_generation")),
    ("^/", "async-invoke", in_openai_style("video_generation", "modelInput", provider="aws")),
    ("/v1/messages/", "batches", in_openai_style("batch", "requests", provider="anthropic")),
    ("/", "batches", in_openai_style("batch", "input_file_id")),
    ("/v1/batch/", "jobs", in_openai_style("batch", "input_files", "requests")),
    (_GOOGLE, "batchGenerateContent asyncBatchEmbedContent", at_google("batch")),
    ("/locations/[^/]+/", "batchPredictionJobs", at_google("batch")),
    ("^/", "model-invocation-job", in_openai_style("batch", "modelId", provider="aws")),
)
# These take a form as well as JSON.
_UPLOAD_ROUTES: tuple[tuple[str, str, Describer], ...] = (
    (_OPENAI + "images/", "edits variations", in_openai_style("image_generation")),
    (_OPENAI + "audio/", "transcriptions translations", in_openai_style("transcription")),
    (
        "/v1/(videos/([^/]+/)?)?",
        "videos generations edits extensions remix",
        in_openai_style("video_generation", "prompt"),
    ),
)


def _by_last_word() -> dict[str, list[tuple[str, Describer, bool]]]:
    index = defaultdict(list)
    for route in _ROUTES + _UPLOAD_ROUTES:
        before, words, describer = route
        for word in words.split():
            index[word].append((f"{before}{word}/?$", describer, route in _UPLOAD_ROUTES))
    return dict(index)


_BY_LAST_WORD = _by_last_word()
# A body that cannot be read is an error only on a route that nothing but a model has.
_UNMISTAKABLE = re.compile(r"(/chat/completions|[gG]enerateContent|/converse(-stream)?)$")
_JOB = re.compile(r"/(?:responses|interactions)/(?!input_tokens$|compact$)([^/]+)(/cancel)?$")


def may_be_paid(method: str, host: str, path: str) -> bool:
    """By the route alone, so that other requests cost next to nothing."""
    return (method == "POST" and _route(path) is not None) or is_search(method, host, path)


def describe(method: str, url: str, headers: Json, body: bytes | None, form: Form = ()) -> PaidRequest | None:
    """None where the body shows that it is no paid call, or is so malformed that the host will refuse it.

    `body` is None for an upload, and `form` then has its fields, where those can be seen.
    """
    target = target_of(url)
    if is_search(method, target.host, target.path):
        return Search(target, _parsed(body) or Body(b"{}"))
    if method != "POST" or (route := _route_to(target)) is None:
        return None
    describer, named_target, takes_forms = route
    parsed = _parsed(body) or (_form_as_body(form) if takes_forms else None)
    if parsed:
        return describer(named_target, headers, parsed)
    if body is None and (_UNMISTAKABLE.search(target.path) or headers.get("anthropic-version")):
        raise ValueError("its body is compressed or streamed, so its prompt cannot be read")
    return None


def job_in(method: str, path: str) -> str:
    """The id of the background response that this request reads or cancels, or ""."""
    found = _JOB.search(path)
    return found[1] if found and method == ("POST" if found[2] else "GET") else ""


@lru_cache(maxsize=512)
def _route_to(target: Target) -> tuple[Describer, Target, bool] | None:
    route = _route(unquote(target.path))
    return route and (route[0], replace(target, names=route[1]), route[2])


@lru_cache(maxsize=512)
def _route(path: str) -> tuple[Describer, dict[str, str], bool] | None:
    last_word = path.rstrip("/").rpartition("/")[2].rpartition(":")[2]
    for pattern, describer, takes_forms in _BY_LAST_WORD.get(last_word, ()):
        if found := re.search(pattern, path):
            return describer, found.groupdict(""), takes_forms
    return None


def _form_as_body(form: Form) -> Body:
    texts = {name: value for name, value in form if isinstance(value, str)}
    return Body(encode(texts | {"files": [name for name, value in form if not isinstance(value, str)]}))


def _parsed(body: bytes | None) -> Body | None:
    try:
        return Body(body) if body else None
    except ValueError:
        return None
