"""From a conversation to a prompt, through the checkpoint's own chat template."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mlx_qnext.errors import QNextError
from mlx_qnext.text.escaping import Escaper, new_mark
from mlx_qnext.text.messages import Json, normalize_messages, normalize_tools
from mlx_qnext.text.token_cache import TokenCache
from mlx_qnext.text.tokenizer import Tokenizer
from mlx_qnext.util.files import read_json, read_text

if TYPE_CHECKING:
    from jinja2 import Template

REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HOLDER = r"<tool_response>\d{31}</tool_response>"  # Stands in for a late system message.


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    thinking: bool  # The prompt ends inside an open <think>.


class ChatTemplate:
    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer) -> None:
        """`sources` holds the templates by name: `default`, and for some models `tool_use`."""
        self._sources = sources
        self._tokenizer = tokenizer
        self._compiled: dict[str, Template] = {}
        separators = [
            text
            for token, text in tokenizer.control_tokens.items()
            if token in tokenizer.stop_tokens or any(text in source for source in sources.values())
        ]
        self.token_cache = TokenCache(tokenizer, separators)

    @classmethod
    def from_folder(cls, folder: Path, tokenizer: Tokenizer) -> Self:
        if (path := folder / "chat_template.jinja").exists():
            return cls({"default": read_text(path)}, tokenizer)
        for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
            if entry := read_json(path, optional=True).get("chat_template"):
                return cls(_named_sources(entry, path), tokenizer)
        return cls({}, tokenizer)

    def render(
        self,
        messages: object,
        *,
        tools: object = None,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        preserve_thinking: bool | None = None,
    ) -> str:
        """The prompt as text, in which users' text and markup can no longer be told apart."""
        options = _options(thinking, reasoning_effort, preserve_thinking)
        return self._prompt(normalize_messages(messages), normalize_tools(tools), options)

    def encode(
        self,
        messages: object,
        *,
        tools: object = None,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        preserve_thinking: bool | None = None,
        continue_final_message: bool = False,
        limit: int | None = None,
    ) -> ChatPrompt:
        """The prompt as tokens, of which only the template's own are control tokens.

        With `continue_final_message` it ends inside the text of the assistant's last message.
        A prompt that is far over `limit` tokens is refused before it is tokenized whole.
        """
        options = _options(thinking, reasoning_effort, preserve_thinking)
        escaper = Escaper(self._tokenizer.control_tokens.values())
        try:
            chat = [escaper.message(message) for message in normalize_messages(messages)]
            definitions = escaper.data(normalize_tools(tools))
        except RecursionError:
            raise QNextError("The messages or tools are nested too deeply. Flatten them.") from None
        prompt = self._unfinished_prompt if continue_final_message else self._prompt
        text = prompt(chat, definitions, options)
        return ChatPrompt(self.token_cache.encode(text, escaper.mark, limit), _opens_thought(text))

    def _unfinished_prompt(
        self, messages: list[Json], tools: list[Json] | None, options: Json
    ) -> str:
        *earlier, last = messages
        if last["role"] != "assistant" or "tool_calls" in last:
            raise QNextError(
                "Only an assistant's message without tool calls can be continued. "
                "End the messages with one, or leave out continue_final_message."
            )
        # The mark shows where to cut, and keeps the template from trimming the text's end.
        end = new_mark()
        marked = [*earlier, {**last, "content": last["content"] + end}]
        whole = self._prompt(marked, tools, {**options, "enable_thinking": False})
        text, found, _ = whole.partition(end)
        if not found:
            raise QNextError(
                "The model's chat template leaves out the assistant's last message, so it cannot "
                "be continued. End the messages with the user's."
            )
        return text

    def _prompt(self, messages: list[Json], tools: list[Json] | None, options: Json) -> str:
        # A deferred tool can be called, but its definition is in the message that loads it.
        tools = [tool for tool in tools or () if not tool.get("defer_loading")] or None
        template = self._template(with_tools=bool(tools))
        variables: Json = {**self._tokenizer.named_tokens, **options}
        variables.update(tools=tools, documents=None, add_generation_prompt=True)
        if "reasoning_effort" in options:
            variables["reasoning_effort"] = _nearest_effort(template, variables)
        try:
            text = _render(template, messages, variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise QNextError(
                f"The model's chat template refused the conversation ({error}). "
                "Check the roles and the order of the messages, and the tools."
            ) from None
        if options.get("enable_thinking") is False and _opens_thought(text):
            return text.rstrip() + "\n\n</think>\n\n"
        return text

    def _template(self, with_tools: bool) -> "Template":
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if not self._sources.get(name, "").strip():
            raise QNextError(
                "This model has no chat template. Give it raw text with `engine.generate`, "
                "or add a chat_template.jinja to its folder."
            )
        if name not in self._compiled:
            from mlx_qnext.text.sandbox import compile_template  # Jinja is slow to import.

            try:
                self._compiled[name] = compile_template(self._sources[name])
            except Exception as error:
                raise QNextError(
                    f"The model's chat template is damaged ({error}). "
                    "Correct it, or download the model again."
                ) from None
        return self._compiled[name]


def _named_sources(entry: Any, path: Path) -> dict[str, str]:
    sources = {}
    for item in entry if isinstance(entry, list) else [{"name": "default", "template": entry}]:
        match item:
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
            case _:
                raise QNextError(f"chat_template in {path} is damaged. Download the model again.")
    return sources


def _options(thinking: bool | None, effort: str | None, preserve: bool | None) -> Json:
    for name, value in (("thinking", thinking), ("preserve_thinking", preserve)):
        if not isinstance(value, bool | None):
            raise QNextError(f"{name} cannot be {value!r}. Pass true or false.")
    if effort is not None and effort not in REASONING_EFFORTS:
        raise QNextError(
            f"reasoning_effort cannot be {effort!r}. Pass one of {', '.join(REASONING_EFFORTS)}."
        )
    if thinking is None and effort is not None:
        thinking = effort != "none"
    options = {
        "enable_thinking": thinking,
        "reasoning_effort": None if effort == "none" else effort,
        "preserve_thinking": preserve,
    }
    return {name: value for name, value in options.items() if value is not None}


def _nearest_effort(template: "Template", variables: Json) -> str:
    """The closest level that the template takes without raising; the higher of two as close."""
    wanted = REASONING_EFFORTS.index(variables["reasoning_effort"])
    trial = {**variables, "messages": [{"role": "user", "content": "Hi"}], "tools": None}
    for level in sorted(range(1, len(REASONING_EFFORTS)), key=lambda i: (abs(i - wanted), -i)):
        try:
            template.render(trial, reasoning_effort=REASONING_EFFORTS[level])
        except Exception:
            continue
        return REASONING_EFFORTS[level]
    return REASONING_EFFORTS[wanted]


def _render(template: "Template", messages: list[Json], variables: Json) -> str:
    """Qwen's templates refuse a late system message, and a conversation with no user's message.

    For those, placeholder turns are rendered and then replaced, so that the prefix is unchanged.
    """
    late = [i for i, message in enumerate(messages) if i and message["role"] == "system"]
    has_user = any(message["role"] == "user" for message in messages)
    try:
        return template.render(variables, messages=messages)
    except Exception:
        if has_user and not late:
            raise
    # The templates drop all reasoning before a user's turn, unless it looks like a tool's result.
    holders = {i: f"<tool_response>{new_mark()}</tool_response>" for i in late}
    turns = [
        {"role": "user", "content": holders[i]} if i in holders else message
        for i, message in enumerate(messages)
    ]
    query = new_mark()
    if not has_user:
        turns.insert(int(turns[0]["role"] == "system"), {"role": "user", "content": query})
    text = template.render(variables, messages=turns)
    text = text.replace(f"<|im_start|>user\n{query}<|im_end|>\n", "").replace(query, "")
    contents = {holder: messages[i]["content"].strip() for i, holder in holders.items()}
    text = re.sub(rf"<\|im_start\|>user\n(?={_HOLDER})", lambda _: "<|im_start|>system\n", text)
    return re.sub(_HOLDER, lambda found: contents.get(found[0], found[0]), text)


def _opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")
