"""Turns what a caller gives into checked prompt tokens. It does no MLX work."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mlx_qnext.engine.multimodal import MultimodalInputs, MultimodalProcessor
from mlx_qnext.errors import ContextError, QNextError
from mlx_qnext.media.clip import Check, Clip
from mlx_qnext.text.messages import take_media
from mlx_qnext.text.template import ChatTemplate
from mlx_qnext.text.tokenizer import Tokenizer
from mlx_qnext.text.turns import TurnFinder
from mlx_qnext.util.numbers import checked_number, plain_numbers


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    thinking: bool = False  # It ends inside an open <think>.
    multimodal: MultimodalInputs | None = None
    turns: Sequence[int] = ()  # The positions from which the next request is likely to differ.
    is_scored: bool = False  # Its own tokens' log-probabilities are wanted.


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    template: ChatTemplate
    stop_tokens: Collection[int]
    vocab_size: int
    context_length: int | None
    multimodal: MultimodalProcessor | None

    def chat(
        self,
        messages: object,
        options: Mapping[str, Any],
        max_pixels: int | None,
        limit: int | None = None,
    ) -> Prompt:
        """`options` are the template's. Only a prompt that is far over `limit` is refused here."""
        messages, media = take_media(messages)
        if media and self.multimodal is None:
            raise _no_tower(media[0][0])
        prompt = self.template.encode(messages, **options, limit=limit)
        is_valid = prompt.tokens and self.tokenizer.size <= self.vocab_size
        tokens = prompt.tokens if is_valid else self._valid(prompt.tokens)
        if not (media and self.multimodal):
            return Prompt(tokens, prompt.thinking)
        limit = self.context_length or 0
        inputs = self.multimodal.expand(tokens, media, self.tokenizer, max_pixels, limit)
        return Prompt(inputs.tokens, prompt.thinking, inputs)

    def read_media(self, kind: str, source: object, max_pixels: int | None, check: Check) -> Clip:
        """Decode an image or a video ahead of `chat`, which takes the result as a part's source."""
        if self.multimodal is None:
            raise _no_tower(kind)
        return self.multimodal.reader.read(kind, source, max_pixels, check)

    def with_turns(self, prompt: Prompt) -> Prompt:
        turns = self._turns.points(prompt.tokens)
        after_images = [prompt.multimodal.end] if prompt.multimodal else []
        return replace(prompt, turns=sorted({*turns, *after_images}))

    def probe(
        self, options: Mapping[str, Any], max_pixels: int | None, messages: object
    ) -> list[int]:
        """The tokens, or none if an image has gone, since the messages are still worth saving."""
        try:
            return self.chat(messages, options, max_pixels).tokens
        except QNextError:
            self.template.encode(messages, **options)
            return []

    def raw(self, prompt: str | Iterable[int], room: int = 0) -> list[int]:
        """Valid token IDs that leave `room` positions of the context for other tokens."""
        if isinstance(prompt, str):
            self.tokenizer.check_length(prompt, self.context_length)
            prompt = self.tokenizer.encode_prompt(prompt) if prompt else []
        prompt = plain_numbers(prompt)
        if isinstance(prompt, bytes | Mapping) or not isinstance(prompt, Iterable):
            raise QNextError(
                f"A prompt is text or a list of token IDs, not {type(prompt).__name__}."
            )
        self.require_context(len(ids := self._valid(prompt)) + room)
        return ids

    def require_context(self, tokens: int) -> None:
        if (limit := self.context_length) and tokens > limit:
            raise ContextError(
                f"This needs {tokens:,} tokens of context, and the model has {limit:,}. "
                "Shorten the prompt, or start a new conversation."
            )

    @cached_property
    def _turns(self) -> TurnFinder:
        return TurnFinder(self.tokenizer, self.stop_tokens)

    def _valid(self, tokens: Iterable[Any]) -> list[int]:
        last = self.vocab_size - 1
        ids = [
            token
            if type(token) is int and 0 <= token <= last
            else checked_number("A token ID", plain_numbers(token), True, 0, last)
            for token in tokens
        ]
        if not ids:
            raise QNextError("The prompt is empty. Give some text, or at least one token.")
        return ids


def _no_tower(kind: str) -> QNextError:
    return QNextError(
        f"This model has no vision tower, so it cannot see the {kind}. Qwen3.5, 3.6 and 3.8 have "
        "one, which mlx-lm's conversions drop and ours and mlx-vlm's keep."
    )
