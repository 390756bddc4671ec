"""Keeps users' text from turning into control tokens.

Before the template runs, a mark goes inside each control token that the caller's data spells.
Neither the template nor the tokenizer then sees a tag there, and `Tokenizer.encode_marked` takes
the marks out again.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

from mlx_qnext.text.messages import Json

_OPENED_THOUGHT = re.compile(r"(\s*<think>)(.*?)</think>(.*)", re.S)
_CODE_BLOCK_OR_END = re.compile(
    r"^[ \t]*+(?P<fence>`{3,}+|~{3,}+).*?(?:^[ \t]*+(?P=fence)|\Z)|^</think>$", re.S | re.M
)
# Templates look these up and compare them, so they must stay as they are.
_STRUCTURE = re.compile(
    "role|system|user|assistant|tool|content|thinking|reasoning(_content)?|tool_calls|"
    "type|function|name|description|parameters|properties|arguments"
)


def new_mark() -> str:
    """Digits, because they pass through JSON, `repr` and changes of case unaltered."""
    return str(10**30 + secrets.randbelow(10**30))


class Escaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        self.mark = new_mark()
        # With a literal at the start of each branch, `re` skips quickly over ordinary text.
        starts = (f"{re.escape(t[0])}(?={re.escape(t[1:])})" for t in control_tokens if t[1:])
        self._start = re.compile("|".join(starts) or "(?!)")

    def message(self, message: Json) -> Json:
        escaped = self.data(message)
        may_think = message["role"] == "assistant" and "reasoning_content" not in message
        if may_think and (parts := _inline_thought(message["content"])):
            opening, thought, answer = parts
            escaped["content"] = f"{opening}{self.data(thought)}</think>{self.data(answer)}"
        return escaped

    def data(self, value: Any) -> Any:
        if isinstance(value, str):
            # Templates put names and keys between angle brackets, which could complete a token.
            if _STRUCTURE.fullmatch(value) or not self._start.search(framed := f"<{value}>"):
                return value
            return self._start.sub(lambda match: match[0] + self.mark, framed)[1:-1]
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        return [self.data(item) for item in value] if isinstance(value, list) else value


def _inline_thought(content: str) -> tuple[str, ...] | None:
    """The opening tag, thought and answer, if reasoning was left in an assistant's content.

    The opening tag may have been part of the prompt. The closing tag then counts only on a line
    of its own, outside any code block.
    """
    if "</think>" not in content:
        return None
    if match := _OPENED_THOUGHT.match(content):
        return match.groups()
    end = next((m for m in _CODE_BLOCK_OR_END.finditer(content) if not m["fence"]), None)
    return ("", content[: end.start()], content[end.end() :]) if end else None
