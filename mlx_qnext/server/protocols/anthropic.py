"""Anthropic's /v1/messages, and its count of tokens."""

import base64
import json
import re
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any

from mlx_qnext.engine.outputs import Reply, Usage
from mlx_qnext.errors import QNextError
from mlx_qnext.server import content
from mlx_qnext.server.body import Fields, present, text_as, unsupported
from mlx_qnext.server.content import (
    attachment,
    blocks_of,
    function_tool,
    labels,
    paragraphs,
    text_part,
)
from mlx_qnext.server.errors import Failure
from mlx_qnext.server.prompts import RequestBuilder, Served
from mlx_qnext.server.protocols.base import (
    Body,
    Events,
    Translator,
    forced_tool,
    json_format,
    new_id,
)
from mlx_qnext.text.messages import Json
from mlx_qnext.text.parsing.reply import ToolCall

# Claude Code starts with this line, and changes it in every request: no prefix would be reused.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_HOSTED = ("web_search", "web_fetch", "tool_search", "advisor")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_UNSIGNED = "unsigned"  # Clients expect a signature. What they send back is taken on trust.
_CARRIER = "thinking:"  # Starts a signature that holds thinking which the client is not shown.
_EDITS = "view (path, view_range), create (path, file_text), str_replace (path, old_str, new_str), "
_EDITS += "insert (path, insert_line, insert_text)"
_EDITOR: Json = dict.fromkeys(("command", "path", "file_text", "old_str", "new_str"), "string")
_EDITOR |= {"insert_text": "string", "insert_line": "integer", "view_range": "array"}
# Tools that the client runs but does not define: a description, and the arguments' types.
_PREDEFINED: dict[str, tuple[str, Json]] = {
    "bash": ("Run a command in a persistent shell.", {"command": "string", "restart": "boolean"}),
    "text_editor": (f"Read and edit files. The commands are {_EDITS}.", _EDITOR),
    "memory": (
        f"Keep notes under /memories. The commands are {_EDITS}, delete (path), "
        "rename (old_path, new_path).",
        _EDITOR | {"old_path": "string", "new_path": "string"},
    ),
}


class Tool(Fields):
    name: str
    description: str | None = None
    input_schema: Json
    strict: Any = None


class OutputConfig(Fields):
    unsupported = {"task_budget": ()}

    effort: Any = None
    format: Json | None = None


class ContextManagement(Fields):
    edits: list[Json] = []


class MessagesBody(Body):
    unsupported = {"mcp_servers": ([],)}
    unsupported |= dict.fromkeys(("container", "compaction", "thread", "resumption"), ())

    system: Annotated[list[Json], text_as(text_part)] = []
    messages: list[Json] = []
    tools: list[Json] = []
    tool_choice: Json = {"type": "auto"}
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    context_management: ContextManagement = ContextManagement()


class Messages(Translator):
    def __init__(self, fields: Json, served: Served) -> None:
        self.body, self.requests = (body := MessagesBody.read(fields)), []
        self._messages, options, self._is_new = _translate(body, served.defaults)
        self._options = options
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        # On resuming, Claude Code drops the thinking of replies that name another model.
        self._head["model"] = body.model if isinstance(body.model, str) else served.name
        self._thinks = options["thinking"] and not options["continue_final_message"]
        self._hides = isinstance(body.thinking, dict) and body.thinking.get("display") == "omitted"
        self._index, self._thought = -1, ""
        self._open: str | None = None  # The type of the block that is being streamed.

    def build(self, builder: RequestBuilder) -> None:
        self.requests = [builder.chat_request(self._messages, self._options, self._is_new)]

    def whole(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        thinking = {"type": "thinking", "thinking": "" if self._hides else reply.reasoning}
        blocks = [thinking | {"signature": self._sign(reply.reasoning)}] if reply.reasoning else []
        blocks += [text_part(reply.text)] if reply.text else []
        blocks += map(_tool_use, reply.tool_calls)
        return {**self._head, "content": blocks, **self._stop(reply), "usage": _usage(reply.usage)}

    def opening(self) -> Events:
        """Before `build`, the prompt's length is not known. The closing usage has it."""
        usage = _usage(Usage(len(self.requests[0].prompt) if self.requests else 0))
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": {**self._head, **empty}}

    def keep_alive(self) -> Events:
        """Anthropic's clients drop pings, so an empty delta follows."""
        yield {"type": "ping"}
        yield from self._add(self._open or ("thinking" if self._thinks else "text"), "")

    def piece(self, index: int, piece: Reply) -> Events:
        self._thought += piece.reasoning
        if piece.reasoning and not (self._hides and self._open == "thinking"):
            yield from self._add("thinking", "" if self._hides else piece.reasoning)
        if piece.text:
            yield from self._add("text", piece.text)
        for call in piece.tool_calls:
            yield from self._start(_tool_use(call) | {"input": {}})
            yield from self._add("tool_use", json.dumps(call.arguments))

    def closing(self, replies: list[Reply]) -> Events:
        (reply,) = replies
        yield from self._finish()
        yield {"type": "message_delta", "delta": self._stop(reply), "usage": _usage(reply.usage)}
        yield {"type": "message_stop"}

    def failed(self, failure: Failure) -> Events:
        yield failure.for_anthropic()

    def _add(self, kind: str, text: str) -> Events:
        if self._open != kind:
            signature = {"signature": ""} if kind == "thinking" else {}
            yield from self._start({"type": kind, kind: "", **signature})
        name, field = ("input_json", "partial_json") if kind == "tool_use" else (kind, kind)
        yield self._delta(type=f"{name}_delta", **{field: text})

    def _start(self, block: Json) -> Events:
        yield from self._finish()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _finish(self) -> Events:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=self._sign(self._thought))
            self._thought = ""
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _sign(self, thought: str) -> str:
        return _CARRIER + base64.b64encode(thought.encode()).decode() if self._hides else _UNSIGNED

    def _stop(self, reply: Reply) -> Json:
        reason = _STOP_REASONS[reply.finish_reason or "stop"]
        if reason == "end_turn" and reply.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        limit = self.requests[0].options.max_tokens
        if reason == "max_tokens" and reply.usage.completion_tokens != limit:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


class CountTokens(Messages):
    """It submits nothing to the engine, and so never streams."""

    @property
    def streams(self) -> bool:
        return False

    def build(self, builder: RequestBuilder) -> None:
        # No reply could continue a message with calls, but it has a length.
        self._options["continue_final_message"] &= not self._messages[-1].get("tool_calls")
        self._count = builder.count_tokens(self._messages, self._options, self._is_new)

    def whole(self, replies: list[Reply]) -> Json:
        return {"input_tokens": self._count}


def _translate(body: MessagesBody, defaults: Json) -> tuple[list[Json], Json, bool]:
    """The engine's messages and options, and whether the last turn is a single new message."""
    if not (roles := [message.get("role") for message in body.messages]):
        raise QNextError("messages is empty. Send at least one.")
    if not all(role in ("user", "assistant", "system") for role in roles):
        raise QNextError("The role of a message must be user, assistant or system.")
    conversation = _Conversation(body.tools)
    system = [
        text_part(_BILLING.sub("", part["text"])) if part["type"] == "text" else part
        for block in blocks_of(body.system)
        for part in conversation.parts(block)
    ]
    if any(part != text_part("") for part in system):
        conversation.messages.append({"role": "system", "content": paragraphs(system)})
    # In this API, neighbours with the same role are one turn.
    for role, turn in groupby(body.messages, lambda message: message["role"]):
        conversation.add(role, [b for message in turn for b in blocks_of(message.get("content"))])
    options = _options(body, defaults) | {"tools": conversation.tools or None}
    options["continue_final_message"] = roles[-1] == "assistant"
    return conversation.messages, options, roles[-2:] != ["user", "user"]


class _Conversation:
    """Collects the engine's messages and tools."""

    def __init__(self, offered: list[Json]) -> None:
        self.messages: list[Json] = []
        self.tools: list[Json] = []
        self._deferred: dict[str, Json] = {}
        # Deferring needs a search tool that the client runs. If the search is hosted, or every tool
        # is deferred, nothing could load a tool later, so all are listed.
        can_load = not any(str(tool.get("type")).startswith("tool_search") for tool in offered)
        can_load &= not all(tool.get("defer_loading") for tool in offered)
        for tool in offered:
            if not str(tool.get("type")).startswith(_HOSTED):
                self._offer(tool, deferred=can_load and bool(tool.get("defer_loading")))
        content.require_own_tools(offered, self.tools)

    def add(self, role: str, blocks: list[Json]) -> None:
        """Each tool's result is a message of its own, and whatever came with it follows."""
        parts, thoughts, calls, before = [], [], [], len(self.messages)
        for block in blocks:
            match role, block:
                case "assistant", {"type": "thinking"}:
                    thoughts.append(_thought_of(block))
                case "assistant", {"type": "redacted_thinking"}:
                    thoughts.append(content.ENCRYPTED)
                case "assistant", {"type": "tool_use"}:
                    calls.append(content.past_call(*map(block.get, ("id", "name", "input"))))
                case "user" | "system", {"type": "tool_result"}:
                    failed = [text_part("The tool failed.")] if block.get("is_error") else []
                    result: Json = {"role": "tool", "tool_call_id": block.get("tool_use_id")}
                    result["content"] = paragraphs(failed + self._inside(block))
                    self.messages.append(result)
                case _:
                    parts += self.parts(block)
        if role == "assistant":
            turn = {"reasoning_content": "\n\n".join(thoughts) or None, "tool_calls": calls}
            self.messages.append({"role": role, "content": parts, **turn})
        elif parts or len(self.messages) == before:
            self.messages.append({"role": role, "content": paragraphs(parts)})

    def parts(self, block: Json) -> list[Json]:
        titles = labels(block, "title", "context", "source")
        match block:
            case {"type": "image" | "document" as kind, "source": {"type": "base64", "data": data}}:
                url = f"data:;base64,{data}"
                return [*titles, attachment("image" if kind == "image" else "file", url)]
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return [*titles, text_part(text)]
            case {"type": "document", "source": {"type": "content"} as source}:
                return titles + self._inside(source)
            case {"type": "image" | "document" as kind}:
                return [*titles, attachment("image" if kind == "image" else "file", None)]
            case {"type": "search_result"}:
                return titles + self._inside(block)
            case {"type": "tool_addition", "tool": {"definition": {"input_schema": {}} as tool}}:
                try:
                    return [content.loaded_tool(self._offer(tool, deferred=bool(self.tools)))]
                except QNextError as error:
                    return [content.error_part(error)]
            case {"type": "tool_addition", "tool": {"name": name}}:
                return self.parts({"type": "tool_reference", "tool_name": name})
            case {"type": "tool_reference", "tool_name": str(name)}:
                if name in self._deferred:
                    return [content.loaded_tool(self._deferred[name])]
                return [text_part(f"The tool {name} is available.")]
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return [text_part(f"The tool {name} is no longer available.")]
        return [content.other_part("a block", block)]

    def _inside(self, block: Json) -> list[Json]:
        return [part for inner in blocks_of(block.get("content")) for part in self.parts(inner)]

    def _offer(self, fields: Json, deferred: bool) -> Json:
        if (kind := str(fields.get("type") or "custom").rpartition("_20")[0]) in _PREDEFINED:
            description, types = _PREDEFINED[kind]
            schema = {"type": "object", "properties": {n: {"type": t} for n, t in types.items()}}
            fields = fields | {"description": description, "input_schema": schema}
        elif fields.get("type") not in (None, "custom"):
            raise unsupported("a tool", fields)
        tool = Tool.read(fields)
        function = function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
        if deferred:
            self._deferred[tool.name] = function
        self.tools.append(function | {"defer_loading": True} if deferred else function)
        return function


def _thought_of(block: Json) -> str:
    if (signature := str(block.get("signature"))).startswith(_CARRIER):
        with suppress(ValueError):  # It is then treated as any other signature.
            return base64.b64decode(signature.removeprefix(_CARRIER)).decode()
    is_hidden = signature not in (_UNSIGNED, "", "None")
    return content.as_text(block.get("thinking") or (content.ENCRYPTED if is_hidden else ""))


def _options(body: MessagesBody, defaults: Json) -> Json:
    options = body.chat_options(defaults) | present({"reasoning_effort": body.output_config.effort})
    if options["thinking"] is None:  # This API's clients switch thinking off by saying nothing.
        options["thinking"] = bool(defaults.get("thinking"))
    # The other edits only shorten a long prompt. Without them, a full context is still an error.
    for edit in body.context_management.edits:
        if str(edit.get("type")).startswith("clear_thinking"):
            keeps = edit.get("keep") not in (None, {"type": "thinking_turns", "value": 1})
            options["preserve_thinking"] = keeps and defaults.get("preserve_thinking") is not False
    match shape := body.output_config.format or body.output_format:
        case {"type": "json_schema", "schema": schema}:
            options["response_format"] = json_format(schema)
        case dict():
            raise unsupported("an output format", shape)
    match body.tool_choice:
        case {"type": "auto" | "none" | "any" as kind}:
            options["tool_choice"] = "required" if kind == "any" else kind
        case {"type": "tool", "name": str(name)}:
            options["tool_choice"] = forced_tool(name)
        case _:
            raise unsupported("a tool_choice", body.tool_choice)
    if body.tool_choice.get("disable_parallel_tool_use"):
        options["parallel_tool_calls"] = False
    return options


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's, this API's input leaves out what was cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
