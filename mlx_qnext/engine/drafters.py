"""Drafters make cheap guesses at the next few tokens of one sequence."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Protocol

import numpy as np

from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.draft_model import DraftModel
from mlx_qnext.model.interface import MAX_STEP_TOKENS
from mlx_qnext.model.mtp import SHORTLIST, MtpHead

_MATCHES = (4, 9, 25)  # The lengths of context to look for. The longest that is found wins.
_RECENT, _MOST_UNLISTED = 256, 0.08  # A shortlist may miss this share of the recent tokens.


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
        self._heads = (head, head.without_shortlist)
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
        self._found: str | None = None  # What follows this step's match, once that is searched for.

    def offer(self, cache: ModelCache, most: int) -> int:
        """The next token is not known yet, so this looks for the shortest match less that token."""
        self._found = None
        return most if _after_last_match(self._text, _MATCHES[0] - 1) else 0

    def follows(self, peek: Callable[[], int]) -> bool:
        if self._found is None:
            text = self._text + chr(max(peek(), 0))  # A sample from NaN logits is negative.
            self._found = ""
            for length in _MATCHES:
                if not (found := _after_last_match(text, length)):
                    break
                self._found = found
        return bool(self._found)

    def draft(self, length: int) -> list[int]:
        """If too little follows the match, it reached the text's end, so the text is repeating."""
        return [*map(ord, islice(cycle(self._found or ""), length))]

    def note(self, token: int) -> None:
        self._text += chr(token)


def _after_last_match(text: str, length: int) -> str:
    """What followed when the text's last `length` tokens last occurred, or "" if they are new."""
    start = text.rfind(text[-length:], 0, len(text) - 1)
    return "" if start < 0 else text[start + length : start + length + MAX_STEP_TOKENS]
