"""OpenAI's /v1/responses. No response can be retrieved or continued by its ID."""

import itertools
import json
import time
from typing import Annotated, Any, NamedTuple

from mlx_qnext.engine.outputs import Reply
from mlx_qnext.errors import QNextError
from mlx_qnext.server import content
from mlx_qnext.server.body import Fields, pick, present, text_as, unsupported
from mlx_qnext.server.content import blocks_of, paragraphs, text_part
from mlx_qnext.server.errors import Failure
from mlx_qnext.server.items import RecentItems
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

_HOSTED = ("web_search", "image_generation", "tool_search")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
# The fields that a response repeats from its request, with their values where that has none.
_ECHOED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
_ECHOED |= {"truncation": "disabled", "background": False, "top_logprobs": 0}
_ECHOED |= {"text": {"format": {"type": "text"}}}
_ECHOED |= dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "reasoning"))
_ECHOED |= dict.fromkeys(("prompt_cache_key", "safety_identifier"))


class Tool(Fields):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Any = None
    strict: Any = None
    format: Json = {}
    tools: list[Json] = []


class Text(Fields):
    format: Json | None = None


class ResponsesBody(Body):
    unsupported = {"background": (False,), "top_logprobs": (0,), "prompt": (), "moderation": ()}

    input: Annotated[list[Json], text_as(lambda text: {"role": "user", "content": text})] = []
    instructions: str = ""
    tools: list[Json] = []
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    text: Text = Text()
    include: list[Any] = []
    store: Any = True


class _Function(NamedTuple):
    """The model knows only functions, so every tool is offered as one and changed back."""

    definition: Json
    address: Json  # The name, and any namespace, by which the client knows it.
    custom: bool  # Its input is free text.


class Responses(Translator):
    def __init__(self, fields: Json, served: Served) -> None:
        self.body = body = ResponsesBody.read(fields)
        if "message.output_text.logprobs" in body.include:
            raise QNextError("This route gives no logprobs. Use /v1/chat/completions.")
        if pick(fields, "previous_response_id", "conversation"):
            raise QNextError(
                "This server stores no responses, so previous_response_id and conversation cannot "
                "work. Send the whole conversation as input: its start is not computed again."
            )
        conversation = _Conversation(body, served.items)
        self._recent = served.items if body.store else None
        self._tools = conversation.tools
        options = body.chat_options(served.defaults) | _options(body, self._tools)
        self._messages, self._options = conversation.messages, options
        self._output: list[Json] = []
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "output": self._output,
            "store": False,
            "service_tier": "default",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **dict.fromkeys(("completed_at", "previous_response_id")),
            **dict.fromkeys(_SAMPLING),
            **_ECHOED | pick(fields, *_ECHOED),
        }
        self._numbers = itertools.count()
        self._open: Json | None = None  # The part whose text is being streamed.

    def build(self, builder: RequestBuilder) -> None:
        self.requests = [request := builder.chat_request(self._messages, self._options)]
        self._response |= {name: getattr(request.options, name) for name in _SAMPLING}

    def whole(self, replies: list[Reply]) -> Json:
        *_, last = itertools.chain(self.piece(0, replies[0]), self.closing(replies))
        return last["response"]

    def opening(self) -> Events:
        yield self._event("created", response=self._response)
        yield from self.keep_alive()

    def keep_alive(self) -> Events:
        yield self._event("in_progress", response=self._response)

    def piece(self, index: int, piece: Reply) -> Events:
        for kind, text in (("reasoning_text", piece.reasoning), ("output_text", piece.text)):
            if text:
                if not self._open or self._open["type"] != kind:
                    yield from self._start(kind)
                assert self._open
                self._open["text"] += text
                yield self._text_event("delta", self._open, delta=text)
        for call in piece.tool_calls:
            yield from self._finish()
            yield from self._call(call)

    def closing(self, replies: list[Reply]) -> Events:
        usage, cut = replies[0].usage, replies[0].finish_reason == "length"
        status = "incomplete" if cut else "completed"
        yield from self._finish(status)
        self._response |= {"status": status, "completed_at": None if cut else int(time.time())}
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        yield self._event(status, response=self._response)

    def failed(self, failure: Failure) -> Events:
        code = "server_error" if failure.status >= 500 else failure.code or "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": failure.message}}
        yield self._event("failed", response=self._response)

    def _start(self, kind: str) -> Events:
        yield from self._finish()
        part: Json = {"type": kind, "text": ""}
        if kind == "output_text":
            item: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            part["annotations"] = []
        else:
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
        yield self._add(item | {"content": []})
        self._output[-1]["content"].append(part)
        self._open = part
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _finish(self, status: str = "completed") -> Events:
        if part := self._open:
            self._open = None
            yield self._text_event("done", part, text=part["text"])
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._done(status)

    def _call(self, call: ToolCall) -> Events:
        tool = self._tools.get(call.name)
        text = json.dumps(call.arguments, ensure_ascii=False)
        kind, field = "function_call", "arguments"
        if tool and tool.custom:
            kind, field = "custom_tool_call", "input"
            text = given if isinstance(given := call.arguments.get("input"), str) else text
        address = tool.address if tool else {"name": call.name}
        item = {"id": new_id("fc_"), "type": kind, "call_id": call.id, **address, field: ""}
        yield self._add(item)
        self._output[-1][field] = text
        yield self._item_event(f"{kind}_{field}.delta", delta=text)
        yield self._item_event(f"{kind}_{field}.done", name=address["name"], **{field: text})
        yield self._done("completed")

    def _add(self, item: Json) -> Json:
        self._output.append(item | {"status": "in_progress"})
        return self._whole_item("added")

    def _done(self, status: str) -> Json:
        self._output[-1]["status"] = status
        if self._recent:
            self._recent.add(self._output[-1])
        return self._whole_item("done")

    def _whole_item(self, stage: str) -> Json:
        index = len(self._output) - 1
        return self._event(f"output_item.{stage}", output_index=index, item=self._output[index])

    def _text_event(self, stage: str, part: Json, **fields: Any) -> Json:
        if part["type"] == "output_text":
            fields["logprobs"] = []
        return self._item_event(f"{part['type']}.{stage}", content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        index = len(self._output) - 1
        return self._event(kind, item_id=self._output[index]["id"], output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        """Events share mutable objects, so each must be encoded before the next is made."""
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


class _Conversation:
    """Collects the engine's messages and tools."""

    def __init__(self, body: ResponsesBody, recent: RecentItems) -> None:
        if not body.input:
            raise QNextError("input is empty. Send text, or a list of items.")
        system = {"role": "system", "content": [text_part(body.instructions)]}
        self.messages: list[Json] = [system] if body.instructions else []
        self.tools = _functions(body.tools)
        self._recent = recent
        self._referred: set[str] = set()  # Repeats would let a small body make a huge prompt.
        for item in body.input:
            self._add(item)
        content.require_own_tools(body.tools, [*self.tools])

    def _add(self, item: Json) -> None:
        messages, call_id = self.messages, item.get("call_id")
        match kind := str(item.get("type") or ("message" if "role" in item else "item_reference")):
            case "message" if item.get("role") == "assistant":
                self._turn()["content"] += _parts(item.get("content"))
            case "message" if item.get("role") in ("user", "system", "developer"):
                role = "user" if item["role"] == "user" else "system"
                parts = _parts(item.get("content"))
                if role == "system" and len(messages) == 1 and messages[0]["role"] == "system":
                    parts = messages.pop()["content"] + parts
                messages.append({"role": role, "content": paragraphs(parts)})
            case "message":
                raise unsupported("an input item", item)
            case "item_reference":
                self._refer(str(item.get("id")))
            case "reasoning":
                blocks = blocks_of(item.get("content") or item.get("summary"))
                thought = "\n\n".join(content.as_text(block.get("text", "")) for block in blocks)
                if thought or item.get("encrypted_content"):
                    self._turn(fresh=True)["reasoning_content"] = thought or content.ENCRYPTED
            case "additional_tools" | "tool_search_output":
                self._load(item)
            case "function_call" | "custom_tool_call":
                given = {"input": item.get("input")} if "custom" in kind else item.get("arguments")
                self._turn()["tool_calls"].append(
                    content.past_call(call_id, _flat_name(item), given)
                )
            case _ if kind.endswith("_output"):
                parts = _parts(item.get("output"))
                messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})
            case _:  # Such as a hosted tool's call, from a conversation with another model.
                self._turn()["content"].append(content.other_part("an input item", item))

    def _refer(self, item_id: str) -> None:
        if item_id not in self._referred and (item := self._recent.get(item_id)):
            self._referred.add(item_id)
            self._add(item)
        else:
            error = QNextError("The server does not have this earlier item. Set store: false.")
            self._turn()["content"].append(content.error_part(error))

    def _turn(self, fresh: bool = False) -> Json:
        """The thinking, text and calls of one turn arrive as separate items."""
        if fresh or not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return self.messages[-1]

    def _load(self, item: Json) -> None:
        """Tools that join after the model has replied are defined there, to keep the prefix."""
        has_replied = any(message["role"] == "assistant" for message in self.messages)
        loaded: dict[str, _Function] = {}
        parts = []
        for fields in Tool.read(item).tools:
            try:
                loaded |= _functions([fields])
            except QNextError as error:
                if not has_replied:
                    raise
                parts.append(content.error_part(error))
        if self.tools and has_replied:
            parts += [content.loaded_tool(tool.definition) for tool in loaded.values()]
            for name in loaded.keys() - self.tools.keys():
                loaded[name].definition["defer_loading"] = True
        if parts:
            self.messages.append({"role": "system", "content": paragraphs(parts)})
        self.tools |= {name: tool for name, tool in loaded.items() if name not in self.tools}


def _parts(given: Any) -> list[Json]:
    parts = []
    for part in blocks_of(given):
        match part["type"]:
            case "input_image":
                parts.append(content.attachment("image", part.get("image_url")))
            case "input_file":
                parts += content.file_parts(part)
            case _:
                parts.append(content.other_part("content", part))
    return paragraphs(parts)


def _options(body: ResponsesBody, tools: dict[str, _Function]) -> Json:
    match choice := body.tool_choice:
        case {"type": "function" | "custom"}:
            choice = forced_tool(_flat_name(choice))
        case {"type": "allowed_tools", "mode": mode, "tools": list(allowed)}:
            named = [forced_tool(name) for name in map(_flat_name, blocks_of(allowed)) if name]
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
        case dict():
            raise unsupported("a tool_choice", choice)
    if (shape := body.text.format) and shape.get("type") == "json_schema":
        shape = json_format(shape.get("schema"))
    return {
        "tools": [tool.definition for tool in tools.values()] or None,
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": shape,
    }


def _flat_name(address: Json) -> str:
    name, namespace = address.get("name") or "", address.get("namespace")
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else str(name)


def _functions(offered: list[Json], namespace: str | None = None) -> dict[str, _Function]:
    functions: dict[str, _Function] = {}
    for fields in offered:
        if (tool := Tool.read(fields)).type == "namespace" and namespace is None:
            functions |= _functions(tool.tools, tool.name)
        elif tool.type in ("function", "custom") and tool.name:
            address = present({"name": tool.name, "namespace": namespace})
            name, description, custom = _flat_name(address), tool.description, tool.type == "custom"
            if grammar := tool.format.get("definition"):
                description = f"{description or ''}\n\nThe input follows this grammar:\n{grammar}"
            schema = _ONE_STRING if custom else tool.parameters
            definition = content.function_tool(name, description, schema, tool.strict)
            functions[name] = _Function(definition, address, custom)
        elif not tool.type.startswith(_HOSTED):
            raise unsupported("a tool", fields)
    return functions
