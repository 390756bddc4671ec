"""Cheap guesses at the next few tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import mlx.core as mx

from mlx_qnext.engine.sampling import Sampler
from mlx_qnext.model.hybrid import HybridModel
from mlx_qnext.model.state import HybridState

_MATCHES = (3, 8, 24)  # The lengths of context to look for; the longest found wins.


class Drafter(Protocol):
    name: str

    def offer(self, most: int) -> int:
        """How many tokens it could draft after the next, if `follows` that one."""

    def follows(self, peek: Callable[[], int]) -> bool:
        """Whether its offer holds for the next token, for which `peek` may have to wait."""

    def draft(
        self, token: mx.array, state: HybridState, sampler: Sampler, depth: int
    ) -> tuple[list[mx.array], HybridState]:
        """Scalars to follow `token`, which `sampler` has recorded and `state` has not consumed."""

    def note(self, token: int) -> None:
        """The reply has gained a token."""


class HeadDrafter:
    """The MTP head, fed its own output for each further token."""

    name = "head"

    def __init__(self, model: HybridModel) -> None:
        assert model.mtp
        self._model, self._head = model, model.mtp

    def offer(self, most: int) -> int:
        return most

    def follows(self, peek: Callable[[], int]) -> bool:
        return True

    def draft(
        self, token: mx.array, state: HybridState, sampler: Sampler, depth: int
    ) -> tuple[list[mx.array], HybridState]:
        assert state.head
        features, head = self._head.read(state.head, token.reshape(1, 1))
        drafts: list[mx.array] = []
        cache = head.cache
        for _ in range(depth):
            if drafts:
                before = features
                features, cache = self._head(drafts[-1].reshape(1, 1), before, cache)
                # While the pass before still read the head's keys, this one would copy them.
                mx.eval(before)
            mx.async_eval(features)
            drafts.append(sampler.draw(self._model.logits(features).reshape(-1), drafts))
            mx.async_eval(drafts[-1])
        return drafts, replace(state, head=head)

    def note(self, token: int) -> None:
        pass


class LookupDrafter:
    """What followed the same few tokens last time, in the prompt or the reply."""

    name = "lookup"

    def __init__(self, prompt: Sequence[int]) -> None:
        # A token is a character, for `rfind`'s speed. A picture's are negative.
        self._text = "".join([chr(token) if token > 0 else "\0" for token in prompt])
        self._found = ""

    def offer(self, most: int) -> int:
        text, self._found = self._text, ""
        for length in _MATCHES:
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            self._found = text[start + length : start + length + most + 1]
        if 0 < len(self._found) <= most:  # It ran into the present, so the text is repeating.
            self._found = (self._found * (most + 1))[: most + 1]
        return most if self._found else 0

    def follows(self, peek: Callable[[], int]) -> bool:
        return ord(self._found[0]) == peek()

    def draft(
        self, token: mx.array, state: HybridState, sampler: Sampler, depth: int
    ) -> tuple[list[mx.array], HybridState]:
        return [mx.array(ord(each), mx.int32) for each in self._found[1 : depth + 1]], state

    def note(self, token: int) -> None:
        self._text += chr(token)
