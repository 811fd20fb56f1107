"""The size of a whole prompt: the provider's count for what it has seen, and an estimate for the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import compress, count
from math import ceil
from operator import attrgetter, not_
from typing import Any, TypeVar

from spendbrake._estimate.calibration import Calibration
from spendbrake._estimate.parts import PartSize, message_part, options_in_prompt, setup_part, total
from spendbrake._estimate.prompt import Prompt

Value = TypeVar("Value")

# A count this far under the estimate leaves part of the prompt out, so nothing can be built on it.
_LEAST_CREDIBLE_SHARE = 0.1
# A provider's count of one prompt can move a little, as when its template holds the date.
_DRIFT_TOKENS = 8
# A counting route may differ a little from the bill: Anthropic says so, and OpenAI's counts a chat in another format.
_COUNT_MARGIN, _COUNT_MARGIN_TOKENS = 1.02, 32
_key = attrgetter("key")


class _Recent(dict[Hashable, Value | None]):
    """A map that forgets its older half when it is full. A race can only make it forget early, so it has no lock.

    A key that it lacks reads as None.
    """

    def __init__(self, capacity: int) -> None:
        self._room = self._half = capacity // 2
        self._old: dict[Hashable, Value | None] = {}

    def __missing__(self, key: Hashable) -> Value | None:
        value = self._old.get(key)
        return value and self.put(key, value)

    def put(self, key: Hashable, value: Value, weight: int = 1) -> Value:
        if self._room <= 0:
            self._old, self._room = self.copy(), self._half
            self.clear()
        self._room -= weight
        self[key] = value
        return value


@dataclass(slots=True)
class PromptSize:
    """A prompt's tokens: `likely` to charge when none are reported, and `most` to hold."""

    likely: int
    most: int
    tight: int  # As `most`, with the margin of the model's own tokenizer where that is known.
    _calibration: Calibration = field(repr=False)
    _keys: list[int] = field(repr=False)
    _counted: int = field(repr=False)  # The provider's count for the start of the prompt, or zero.
    _rest: PartSize = field(repr=False)

    @property
    def bounded(self) -> bool:
        """False if `most` is a guess, because the prompt refers to a file, a tool or a history at the provider."""
        return not self._rest.opaque


class PromptEstimator:
    """Measures prompts, and learns from the counts that providers report.

    A prompt is known by its keys: a hash of the model and setup, then one of each message. No text is kept.
    """

    def __init__(self) -> None:
        self._calibrations = _Recent[Calibration](1024)
        self._parts = _Recent[PartSize](32_768)
        # Input and output tokens, by the sum of a prompt's keys, from which a prefix's sum is one subtraction away.
        self._counts = _Recent[tuple[int, int]](16_384)
        # Keys and input tokens, by model and last key, for a history whose start has changed.
        self._endings = _Recent[tuple[list[int], int]](65_536)

    def measure(self, model: str, prompt: Prompt) -> PromptSize:
        calibration = self._calibrations[model] or self._calibrations.put(model, Calibration(model))
        parts = self._parts_of(model, prompt)
        keys = list(map(_key, parts))

        start, counted, reply_tokens = self._counted_prefix(keys) if calibration.has_reports else (0, 0, 0)
        rest = total(parts[start + 1 :] if counted else parts)
        rest.opaque |= prompt.stored or parts[0].opaque
        if counted and start + 1 < len(parts):
            # The reply comes next, and may be billed with reasoning that its message does not show.
            rest.most += max(reply_tokens - parts[start + 1].most, 0)
            rest.most_o200k += max(reply_tokens - parts[start + 1].most_o200k, 0)
        most = counted + _DRIFT_TOKENS * bool(counted) + calibration.most(rest)
        tight = most - calibration.spare(rest)
        if not counted and calibration.has_reports:
            most = min(most, self._counted_overlap(calibration, parts) or most)
        # A fit with a negative overhead can undercut a tiny prompt.
        likely = ceil(
            min(counted + max(calibration.likely(rest, not counted), _LEAST_CREDIBLE_SHARE * rest.likely), most)
        )
        return PromptSize(likely, ceil(most), ceil(min(max(tight, likely), most)), calibration, keys, counted, rest)

    def counted(self, size: PromptSize, tokens: int) -> PromptSize:
        """The size once the provider's counting route has answered."""
        if not _is_credible(size, tokens):
            return size
        most = ceil(tokens * _COUNT_MARGIN) + _COUNT_MARGIN_TOKENS
        return replace(size, likely=tokens, most=most, tight=most)

    def learn(self, size: PromptSize, input_tokens: int, output_tokens: int) -> None:
        """Take in the provider's counts for a measured prompt. `input_tokens` includes cached tokens."""
        counted, rest, keys = size._counted, size._rest, size._keys
        if not _is_credible(size, input_tokens):
            return
        size._calibration.learn(rest, not counted, input_tokens - counted)
        self._counts.put(sum(keys), (input_tokens, output_tokens))
        self._endings.put((size._calibration, keys[-1]), (keys, input_tokens), weight=len(keys) + 8)

    def _parts_of(self, model: str, prompt: Prompt) -> list[PartSize]:
        """The setup, then each message. Only JSON that has not been seen lately is parsed."""
        known = self._parts
        if prompt.setup is None:
            setup = PartSize(key=hash(model))
        else:
            options = options_in_prompt(prompt.setup)
            setup = known[digest := hash((model, options))] or known.put(digest, setup_part(model, options))
        # A history is long and nearly all known, so only its new messages get a turn of the loop.
        digests = list(map(hash, map(bytes, prompt.messages)))
        parts: list[Any] = list(map(known.__getitem__, digests))
        for index in compress(count(), map(not_, parts)):
            digest = digests[index]
            parts[index] = known[digest] or known.put(digest, message_part(prompt.messages[index]))
        return [setup, *parts]

    def _counted_prefix(self, keys: list[int]) -> tuple[int, int, int]:
        """The longest start of the prompt that was a call of its own: its messages, input and output tokens."""
        prefix = sum(keys)
        for length in range(len(keys) - 1, 0, -1):
            if counts := self._counts[prefix]:
                return length, *counts
            prefix -= keys[length]
        return 0, 0, 0

    def _counted_overlap(self, calibration: Calibration, parts: list[PartSize]) -> float | None:
        """A bound for a trimmed or edited history: an earlier call's count, and the most for all that it lacked."""
        for part in reversed(parts):
            if earlier := self._endings[calibration, part.key]:
                break
        else:
            return None
        earlier_keys, counted = earlier
        unmatched, added = Counter(earlier_keys), []
        for part in parts:
            if unmatched.get(part.key):
                unmatched[part.key] -= 1
            else:
                added.append(part)
        return counted + _DRIFT_TOKENS + calibration.most(total(added))


def _is_credible(size: PromptSize, tokens: int) -> bool:
    return tokens > _LEAST_CREDIBLE_SHARE * (size._counted + size._rest.likely)
