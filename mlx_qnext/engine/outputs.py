"""What the engine returns."""

import json
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any, Literal

import mlx.core as mx

from mlx_qnext.errors import QNextError
from mlx_qnext.text.messages import Json, is_type
from mlx_qnext.text.parsing.reply import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Usage:
    """`prompt_seconds` runs to the first token, and `completion_seconds` from there."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    draft_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)
    prompt_seconds: float = field(default=0.0, compare=False)
    completion_seconds: float = field(default=0.0, compare=False)
    reasoning_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability, and the likeliest tokens at its position with theirs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(frozen=True)
class Reply:
    """A reply, or one piece of a streamed reply.

    A piece holds only what is new, with the usage so far; only the last has a `finish_reason`.
    """

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]
    finish_reason: FinishReason | None
    usage: Usage
    stop_string: str | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    response_format: InitVar[Any] = None  # The request's. It is no field, as it may be a class.

    def __post_init__(self, response_format: Any) -> None:
        object.__setattr__(self, "response_format", response_format)

    @property
    def message(self) -> Json:
        """The assistant's message in OpenAI's form, to append to the conversation."""
        calls = [*map(openai_call, self.tool_calls)]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        given = {name: value for name, value in optional.items() if value}
        return {"role": "assistant", "content": self.text, **given}

    @cached_property
    def parsed(self) -> Any:
        """The answer as an instance of the `response_format`, or as JSON data if that was a dict.

        It is None without a JSON format, if the model called a tool, or before a stream's end.
        """
        wanted = self.response_format  # type: ignore[attr-defined]
        is_free = wanted is None or (not is_type(wanted) and wanted["type"] == "text")
        if is_free or self.tool_calls or not self.finish_reason:
            return None
        if self.finish_reason == "length" or self.stop_string:
            raise QNextError(
                "The answer was cut short, so it cannot be parsed. "
                "Raise max_tokens, limit the thinking, or leave out stop."
            )
        try:
            if not is_type(wanted):
                return json.loads(self.text)
            from mlx_qnext.text.typed import parse_answer

            return parse_answer(wanted, self.text)
        except ValueError as error:
            raise QNextError(
                f"The answer does not fit its response_format ({error}). Ask again or, if this is "
                "a piece of a stream, parse Reply.join(pieces)."
            ) from error

    @classmethod
    def join(cls, pieces: Iterable["Reply"]) -> "Reply":
        parts: list[Any] = list(pieces) if isinstance(pieces, Iterable) else [None]
        if not all(isinstance(part, Reply) for part in parts):
            raise QNextError("Only a stream's pieces can be joined. Pass the stream, or a list.")
        if not parts:
            raise QNextError("There are no pieces to join. Pass a stream that has not been read.")
        return cls(
            "".join(part.text for part in parts),
            "".join(part.reasoning for part in parts),
            [call for part in parts for call in part.tool_calls],
            [token for part in parts for token in part.tokens],
            parts[-1].finish_reason,
            parts[-1].usage,
            parts[-1].stop_string,
            [entry for part in parts for entry in part.logprobs],
            [entry for part in parts for entry in part.prompt_logprobs],
            parts[-1].response_format,
        )


@dataclass(frozen=True)
class ForwardResult:
    logits: mx.array  # [vocab], float32, for the last position.
    offset: int  # The tokens now in the state.


def openai_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
