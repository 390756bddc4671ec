"""What every protocol shares: the options in a body, and the `Translator` interface."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from fastapi.sse import format_sse_event
from pydantic import AliasChoices, Field, model_validator

from mlx_qnext.engine.outputs import Reply
from mlx_qnext.engine.sequence import Sequence
from mlx_qnext.server.body import Fields, present, unsupported
from mlx_qnext.server.errors import Failure
from mlx_qnext.server.prompts import RequestBuilder
from mlx_qnext.text.messages import Json
from mlx_qnext.text.template import REASONING_EFFORTS

Events = Iterator[Json]

# Other servers take options inside these objects.
_NESTS = ("options", "chat_template_kwargs", "mm_processor_kwargs", "structured_outputs")


def spelled(*names: str) -> Any:
    """A field with several names. The first that is present counts."""
    return Field(None, validation_alias=AliasChoices(*names))


class Sampling(Fields):
    """The engine's options that every route takes. The engine checks their values."""

    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    seed: Any = None
    logit_bias: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = spelled("repetition_penalty", "repeat_penalty")
    max_pixels: Any = None
    stop: Any = spelled("stop_sequences", "stop")
    max_tokens: Any = spelled(
        *("max_completion_tokens", "max_output_tokens", "max_tokens"),
        *("max_new_tokens", "n_predict", "num_predict"),
    )


class Reasoning(Fields):
    unsupported = {"mode": ("standard",)}

    effort: Any = None
    enabled: bool | None = None
    max_tokens: Any = None
    context: Any = None


class Body(Sampling):
    model: Any = None
    stream: bool = False
    thinking: Any = spelled("thinking", "enable_thinking", "think")
    thinking_budget: Any = spelled(
        "thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget"
    )
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Any = None
    preserve_thinking: Any = None
    add_vision_id: bool = False

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Json) -> Json:
        nests = [name for name in _NESTS if isinstance(given.get(name), dict)]
        inner = {name: value for nest in nests for name, value in given[nest].items()}
        fields = inner | present(given | dict.fromkeys(nests))
        if isinstance(fields.get("reasoning"), bool | str):
            fields.setdefault("think", fields.pop("reasoning"))
        return fields

    def sampling(self) -> Json:
        """Other servers take -1 for no limit and for a random seed, and "" for no stop string."""
        options = {name: getattr(self, name) for name in Sampling.model_fields}
        options |= {name: None for name in ("max_tokens", "seed") if options[name] == -1}
        if isinstance(self.stop, str | list):
            strings = [self.stop] if isinstance(self.stop, str) else self.stop
            options["stop"] = [string for string in strings if string != ""]
        if isinstance(pairs := self.logit_bias, list) and all(map(_is_pair, pairs)):
            options["logit_bias"] = {str(token): bias for token, bias in pairs}
        return options

    def chat_options(self, defaults: Json) -> Json:
        thinking, budget = self.thinking, self.thinking_budget
        effort = self.reasoning.effort if self.reasoning_effort is None else self.reasoning_effort
        match thinking:
            case None:
                thinking = self.reasoning.enabled
            case {"type": "enabled" | "disabled" as kind}:
                thinking, budget = kind == "enabled", thinking.get("budget_tokens", budget)
            case {"type": "adaptive" | "between_tools"}:
                thinking = defaults.get("thinking") is not False
            case dict():
                raise unsupported("thinking", thinking)
            case str() if thinking in REASONING_EFFORTS:
                thinking, effort = thinking != "none", thinking
        budget = self.reasoning.max_tokens if budget is None else budget
        preserve = self.preserve_thinking
        if self.reasoning.context in ("all_turns", "current_turn"):
            preserve = self.reasoning.context == "all_turns"
        return self.sampling() | {
            "thinking": thinking,
            "thinking_budget": None if budget == -1 else budget,
            "reasoning_effort": effort,
            "preserve_thinking": preserve,
            "add_vision_id": self.add_vision_id,
        }


class Translator(ABC):
    """One HTTP request: the engine's requests that it stands for, and how to write their replies.

    A subclass's constructor takes the body's fields and a `Served`, and needs no loaded model.
    `opening`, `keep_alive` and `failed` may come before `build`, while the model is awaited.
    """

    body: Body
    requests: list[Sequence]
    ending = ""  # What follows a stream's last event.

    @property
    def streams(self) -> bool:
        return self.body.stream

    @abstractmethod
    def build(self, builder: RequestBuilder) -> None:
        """Make `requests`. It is called again if the model is given more memory."""

    @abstractmethod
    def whole(self, replies: list[Reply]) -> Json: ...

    def opening(self) -> Events:
        yield from ()

    @abstractmethod
    def piece(self, index: int, piece: Reply) -> Events: ...

    @abstractmethod
    def closing(self, replies: list[Reply]) -> Events: ...

    @abstractmethod
    def keep_alive(self) -> Events:
        """An event that adds nothing, and that the API's official client passes on."""

    @abstractmethod
    def failed(self, failure: Failure) -> Events: ...


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2


def encode(events: Events) -> str:
    framed = (format_sse_event(data_str=json.dumps(x), event=x.get("type")) for x in events)
    return b"".join(framed).decode()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_format(schema: Any) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def forced_tool(name: Any) -> Json:
    return {"type": "function", "function": {"name": name}}
