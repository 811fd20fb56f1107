"""LangChain writes a model as "openai:gpt-4o", and sends the provider only "gpt-4o"."""

from __future__ import annotations

import re

# Only known ones, because a colon is also part of names such as "llama3:8b".
_PROVIDER = re.compile(
    r"^(anthropic\w*|azure_\w+|baseten|bedrock\w*|cohere|deepseek|fireworks|google_\w+|groq|huggingface|ibm"
    r"|langsmith|litellm|meta|mistralai|nvidia|ollama|openai|openrouter|perplexity|together|upstage|xai):"
)


def without_provider(model: str) -> str:
    return _PROVIDER.sub("", model)
