"""The turn boundaries in a prompt at which the prefix cache should keep a state."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from mlx_qnext.text.tokenizer import Tokenizer

_ROLES = ("assistant", "user", "system")


class TurnFinder:
    def __init__(self, tokenizer: Tokenizer, ends: Collection[int]) -> None:
        """The tokens in `ends` close a turn."""
        self._ends = list(ends)
        self._tool_result = tokenizer.encode("<tool_response>")
        self._headers = {role: tokenizer.encode(f"\n<|im_start|>{role}\n") for role in _ROLES}

    def points(self, tokens: list[int]) -> list[int]:
        """The positions where a later prompt is likely to diverge.

        A new chat shares the prefix before the first question, and an edit the prefix before the
        last message. With a template that drops past thinking, the next turn shares the prefix
        before the reply or, after tool calls, before the first reply to the last question.
        """
        ends = np.flatnonzero(np.isin(np.fromiter(tokens, np.int64, len(tokens)), self._ends))
        starts = [self._start(tokens, end + 1) for end in ends.tolist()]
        after_system = [position for position, role in starts[:1] if role != "assistant"]
        # The start that follows each user's turn, unless that turn holds a tool's result.
        first_replies = [
            position
            for (before, role), (position, _) in pairwise([(0, "user"), *starts])
            if role == "user" and not _has_at(tokens, before, self._tool_result)
        ]
        last_two = [position for position, _ in starts[-2:]]
        return sorted({*after_system, *first_replies[-1:], *last_two})

    def _start(self, tokens: list[int], position: int) -> tuple[int, str]:
        """The end and the role of the next turn's header, which ChatML puts in a shared prefix."""
        for role, header in self._headers.items():
            if _has_at(tokens, position, header):
                return position + len(header), role
        return position, ""


def _has_at(tokens: list[int], position: int, part: list[int]) -> bool:
    return tokens[position : position + len(part)] == part
