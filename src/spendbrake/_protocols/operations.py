"""Paid requests that take no reply limit: embeddings, reranking, decisions, images, speech, video and batch jobs."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping

from msgspec import Raw

from spendbrake._estimate import Prompt
from spendbrake._pricing import Request, Usage
from spendbrake._protocols.base import PaidRequest, WireReply
from spendbrake._protocols.counts import add_media, add_openai, count
from spendbrake._protocols.gemini import short_name
from spendbrake._protocols.json_reply import JsonReply, strings_named
from spendbrake._protocols.json_request import Body, JsonRequest, Target, encode
from spendbrake._protocols.ollama import is_ollama
from spendbrake._protocols.openai_hosts import host_of, new_request
from spendbrake._protocols.priced_urls import UnreadReply
from spendbrake._protocols.values import Json, mapping, mappings, positive, text

Describer = Callable[[Target, Json, Body], PaidRequest | None]

_INPUTS = frozenset(
    {"input", "inputs", "inputText", "texts", "content", "requests", "instances", "prompt", "documents", "questions"}
)
_SIZED_BY_PROMPT = ("embeddings", "rerank", "decision")
# Allowances for one image, by its quality. At its largest size, gpt-image-1 writes 408, 1,584 and 6,240 tokens.
_IMAGE_TOKENS, _BEST_IMAGE_TOKENS = {"low": 1000, "medium": 3000}, 8000
_IMAGE_FIELDS = ("image", "images", "mask", "files")
_DECISION_TOKENS = 1000  # an allowance
# OpenAI puts gpt-4o-mini-tts at $0.015 a minute, or 1,250 tokens, and a minute of speech is about 850 characters.
_SPEECH_TOKENS_PER_CHARACTER = 1.5


class OperationReply(JsonReply):
    fields = ("model", "usage", "usage_info", "usageMetadata", "meta", "predictions", "duration", "prompt_eval_count")
    matters = re.compile(rb'"(?:usage":\s*\{|error")')
    written = strings_named("text")

    def take(self, event: Json) -> None:
        self.model = text(event.get("model")) or self.model
        self.reported = {**self.reported, **{name: value for name, value in event.items() if value and name != "error"}}
        self.finished = True

    def count(self, usage: Usage) -> None:
        get = self.reported.get
        reported, billed = mapping(get("usage")), mapping(mapping(get("meta")).get("billed_units"))
        add_openai(usage, reported)
        usage.input_tokens = usage.input_tokens or count(self._input_tokens(reported, billed), usage)
        if self.request.operation == "image_generation":
            add_media(usage, "input_image", mapping(reported.get("input_tokens_details")).get("image_tokens"))
            if "output_tokens_details" not in reported:
                add_media(usage, "output_image", usage.output_tokens)
        seconds = reported.get("seconds") or reported.get("prompt_audio_seconds") or get("duration")
        if isinstance(seconds, int | float):
            usage.units["audio_second"] = count(math.ceil(seconds), usage)
        if pages := mapping(get("usage_info")).get("pages_processed"):
            usage.units["page"] = count(pages, usage)

    def _input_tokens(self, reported: Json, billed: Json) -> object:
        """As Voyage, Cohere, Ollama, Gemini, Vertex AI or Bedrock gives them."""
        statistics = (
            mapping(mapping(each.get("embeddings")).get("statistics"))
            for each in mappings(self.reported.get("predictions"))
        )
        in_header = text(self.headers.get("x-amzn-bedrock-input-token-count"))
        return (
            reported.get("total_tokens")
            or billed.get("input_tokens")
            or self.reported.get("prompt_eval_count")
            or mapping(self.reported.get("usageMetadata")).get("promptTokenCount")
            or sum(each.get("token_count") or 0 for each in statistics)
            or (int(in_header) if in_header.isdecimal() else None)
        )

    def estimate_missing(self, usage: Usage, prompt_tokens: int) -> None:
        if not usage.input_tokens and self.request.operation in _SIZED_BY_PROMPT:
            usage.input_tokens, usage.estimated = prompt_tokens, usage.reported_femtousd is None


class Speech(UnreadReply):
    """Audio, which reports no usage. Some models are sold by the character, and others by the token."""

    def usage(self, prompt_tokens: int) -> Usage:
        usage = super().usage(prompt_tokens)
        if self.request.longest_reply:
            usage.input_tokens, usage.output_tokens, usage.estimated = prompt_tokens, self.request.longest_reply, True
        return usage


class Operation(JsonRequest):
    reply_type = OperationReply

    def __init__(self, target: Target, body: Body, request: Request) -> None:
        request.longest_reply = 0
        inputs = [raw for name, raw in body.fields.items() if name in _INPUTS]
        if request.operation == "rerank":  # The query is read again with each document.
            inputs += [*body.items("query")] * len(body.items("documents"))
        elif request.operation == "decision":
            request.longest_reply = _DECISION_TOKENS
        elif request.operation == "image_generation":
            request.longest_reply = _IMAGE_TOKENS.get(text(body.get("quality")), _BEST_IMAGE_TOKENS)
            images = body.get("n")  # A form gives it as text.
            request.choices = positive(int(images) if text(images).isdecimal() else images) or 1
            request.media = frozenset({"input_image", "output_image"})
            inputs += _images_to_edit(body)
        elif request.operation == "speech":
            request.units = {"character": len(text(body.get("input")))}
            if request.model.startswith("gpt-"):
                request.longest_reply = math.ceil(request.units["character"] * _SPEECH_TOKENS_PER_CHARACTER)
        elif request.operation in ("batch", "video_generation"):
            inputs = []
        # Nothing in the body says how long a recording or a document is.
        request.open_ended = request.operation in ("transcription", "ocr")
        super().__init__(target, body, request, Prompt(inputs))

    def reader(self, headers: Mapping[str, str], asked_for_usage: bool) -> WireReply:
        if self.request.operation == "speech" and not re.search("json|event-stream", headers.get("content-type") or ""):
            return Speech(self.request)
        return super().reader(headers, asked_for_usage)


def _images_to_edit(body: Body) -> list[Raw]:
    """Each is of unknown size. At high fidelity one takes up to 6,240 tokens more, so it counts as two."""
    number = sum(len(body.items(name)) for name in _IMAGE_FIELDS) * (2 if body.get("input_fidelity") == "high" else 1)
    # With a name of its own, or the provider's count of an earlier image would be taken for its size.
    return [Raw(encode({"type": "image", "id": os.urandom(16).hex()})) for _ in range(number)]


def in_openai_style(operation: str, *needs: str, provider: str = "") -> Describer:
    """For a route whose body names its model, and has one of the fields in `needs`."""

    def describe(target: Target, headers: Json, body: Body) -> Operation | None:
        if needs and not body.has(*needs):
            return None
        request = new_request(operation, target, host_of(target, headers), body)
        if operation in _SIZED_BY_PROMPT and not request.model:
            return None
        if provider and request.provider == "openai":
            request.provider = provider
        return Operation(target, body, request)

    return describe


def at_google(operation: str) -> Describer:
    def describe(target: Target, _headers: Json, body: Body) -> Operation | None:
        model = short_name(target.names.get("model") or text(body.get("model")))
        kind = operation or ("embeddings" if "embed" in model else "image_generation" if "image" in model else "")
        return Operation(target, body, Request(operation=kind, provider="google", model=model)) if kind else None

    return describe


def ollama_embeddings(target: Target, headers: Json, body: Body) -> Operation | None:
    if not (is_ollama(target, headers, body) and body.has("input", "prompt")):
        return None
    return Operation(target, body, Request(operation="embeddings", provider="ollama", model=text(body.get("model"))))
