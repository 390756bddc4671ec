"""Drafters make cheap guesses at the next few tokens of one sequence."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.draft_model import DraftModel
from mlx_qnext.model.mtp import SHORTLIST, MtpHead

_MATCHES = (3, 8, 24)  # The lengths of context to look for. The longest that is found wins.
_RECENT, _MOST_UNLISTED = 256, 0.08  # Of this many tokens, the share that a shortlist may miss.


class Drafter(Protocol):
    @property
    def name(self) -> str: ...

    def offer(self, cache: ModelCache, most: int) -> int:
        """How many tokens it could draft after the next one, provided that it `follows` that."""

    def follows(self, peek: Callable[[], int]) -> bool:
        """Whether its offer holds for the next token, which `peek` may have to wait for."""

    def draft(self, length: int) -> list[int] | DraftModel:
        """The drafts, or else the network that makes them for several sequences at once."""

    def note(self, token: int) -> None:
        """The reply has gained a token."""


class ModelDrafter:
    def __init__(self, model: DraftModel) -> None:
        self.model = model

    @property
    def name(self) -> str:
        return self.model.name

    def offer(self, cache: ModelCache, most: int) -> int:
        return min(self.model.offer(cache), most)

    def follows(self, peek: Callable[[], int]) -> bool:
        return True

    def draft(self, length: int) -> DraftModel:
        return self.model

    def note(self, token: int) -> None:
        pass


class MtpDrafter(ModelDrafter):
    """Drafts from the head's shortlist, but only while that covers the text's language."""

    def __init__(self, head: MtpHead, prompt: Sequence[int]) -> None:
        self._heads = (head, head.without_shortlist())
        self._unlisted: deque[bool] = deque([False], maxlen=_RECENT)
        super().__init__(head)
        for token in prompt[-_RECENT:]:
            self.note(token)

    def note(self, token: int) -> None:
        self._unlisted.append(token >= SHORTLIST)
        # A short prompt is largely special tokens, which come last in the vocabulary.
        allowed = _MOST_UNLISTED * max(len(self._unlisted), _RECENT // 2)
        self.model = self._heads[self._unlisted.count(True) > allowed]


class LookupDrafter:
    """Prompt lookup: drafts what followed the last few tokens when they last appeared."""

    name = "lookup"

    def __init__(self, prompt: Sequence[int]) -> None:
        # Each token is one character, so that `rfind` can search. An image's tokens are negative.
        self._text = (
            np.maximum(prompt, 0).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
        )
        self._found = ""

    def offer(self, cache: ModelCache, most: int) -> int:
        text, self._found = self._text, ""
        for length in _MATCHES:
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            self._found = text[start + length : start + length + most + 1]
        if 0 < len(self._found) <= most:  # The match reached the end, so the text is repeating.
            self._found = (self._found * (most + 1))[: most + 1]
        return most if self._found else 0

    def follows(self, peek: Callable[[], int]) -> bool:
        return ord(self._found[0]) == peek()

    def draft(self, length: int) -> list[int]:
        return [*map(ord, self._found[1 : length + 1])]

    def note(self, token: int) -> None:
        self._text += chr(token)
