"""From a request of OpenAI's Responses API to the engine's messages and options."""

from typing import NamedTuple

from mlx_qnext.errors import QNextError
from mlx_qnext.server.body import objects, optional, pick, refuse, required, unsupported
from mlx_qnext.server.prompts import (
    SAMPLING,
    function_tool,
    media_part,
    paragraphs,
    require_own_tools,
    text_part,
)
from mlx_qnext.text.messages import Json

_HOSTED = ("web_search", "image_generation", "tool_search")
_REFUSED = {
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "context_management": ([],),
    "prompt": (),
    "moderation": (),
}
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(NamedTuple):
    """The model knows only functions, so every tool is offered as one and changed back."""

    function: Json
    address: Json  # The name, and any namespace, by which the client knows it.
    custom: bool  # Its input is free text.


def translate(body: Json) -> tuple[list[Json], Json, dict[str, Tool]]:
    if pick(body, "previous_response_id", "conversation"):
        raise QNextError(
            "This server stores no responses, so previous_response_id and conversation cannot "
            "work. Send the whole conversation as input: what it has seen is not computed again."
        )
    refuse(body, _REFUSED)
    if "message.output_text.logprobs" in optional(body, "include", list, []):
        raise QNextError("This route gives no logprobs. Use /v1/chat/completions.")
    if isinstance(body.get("input"), str):
        items = [{"role": "user", "content": body["input"]}]
    elif not (items := objects(body, "input")):
        raise QNextError("input is empty. Send text, or a list of items.")
    messages: list[Json] = []
    if instructions := optional(body, "instructions", str):
        messages.append({"role": "system", "content": [text_part(instructions)]})
    offered = [*objects(body, "tools")]
    for item in items:
        if item.get("type") == "additional_tools":
            offered += objects(item, "tools")
        else:
            _add(messages, item)
    tools = _tools(offered, None)
    functions = [tool.function for tool in tools.values()]
    require_own_tools(offered, functions)
    return messages, _options(body) | {"tools": functions or None}, tools


def _options(body: Json) -> Json:
    options = pick(body, *SAMPLING, "parallel_tool_calls", "tool_choice", "stop")
    options |= pick(body, "thinking", "thinking_budget", "preserve_thinking")
    reasoning = optional(body, "reasoning", dict, {})
    refuse(reasoning, {"mode": ("standard",)})
    options |= {"max_tokens": body.get("max_output_tokens")}
    options |= {"reasoning_effort": reasoning.get("effort")}
    if reasoning.get("context") in ("all_turns", "current_turn"):
        options["preserve_thinking"] = reasoning["context"] == "all_turns"
    match choice := options.get("tool_choice"):
        case dict({"type": "function" | "custom"}):
            options["tool_choice"] = {"type": "function", "function": {"name": _flat_name(choice)}}
        case dict():
            raise unsupported("a tool_choice", choice)
    shape = optional(optional(body, "text", dict, {}), "format", dict)
    if shape and shape.get("type") == "json_schema":
        shape = {"type": "json_schema", "json_schema": pick(shape, "schema")}
    return options | {"response_format": shape}


def _add(messages: list[Json], item: Json) -> None:
    match optional(item, "type", str, "message"), item.get("role"):
        case "message", "assistant":
            text = "".join(part.get("text", "") for part in _content(item, "content"))
            _turn(messages)["content"] += text
        case "message", "system" | "developer" if [m["role"] for m in messages[:2]] == ["system"]:
            messages[0]["content"] = paragraphs(messages[0]["content"] + _content(item, "content"))
        case "message", "user" | "system" | "developer" as role:
            role = "user" if role == "user" else "system"
            messages.append({"role": role, "content": _content(item, "content")})
        case "reasoning", _:
            parts = objects(item, "content") or objects(item, "summary")
            if thought := "\n\n".join(required(part, "text", str) for part in parts):
                _turn(messages, fresh=True)["reasoning_content"] = thought
        case "function_call" | "custom_tool_call" as kind, _:
            custom = kind == "custom_tool_call"
            given = required(item, "input" if custom else "arguments", str)
            function = {
                "name": _flat_name(item),
                "arguments": {"input": given} if custom else given,
            }
            call = {"id": required(item, "call_id", str), "function": function}
            _turn(messages)["tool_calls"].append(call)
        case "function_call_output" | "custom_tool_call_output", _:
            call_id, content = required(item, "call_id", str), _content(item, "output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        case _:
            raise unsupported("an input item", item)


def _turn(messages: list[Json], fresh: bool = False) -> Json:
    """The thinking, text and calls of one turn arrive as separate items."""
    if fresh or not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "", "tool_calls": []})
    return messages[-1]


def _content(item: Json, name: str) -> list[Json]:
    if isinstance(item.get(name), str):
        return [text_part(item[name])]
    parts = []
    for part in objects(item, name):
        match part:
            case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
                parts.append(text_part(text))
            case {"type": "refusal", "refusal": str(text)}:
                parts.append(text_part(text))
            case {"type": "input_image"} if item.get("role") != "assistant":
                parts.append(media_part(part.get("image_url")))
            case _:
                raise unsupported("content", part)
    return paragraphs(parts)


def _flat_name(address: Json) -> str:
    name, namespace = required(address, "name", str), optional(address, "namespace", str)
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _tools(offered: list[Json], namespace: str | None) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in offered:
        kind = required(tool, "type", str)
        if kind == "namespace" and namespace is None:
            tools |= _tools(objects(tool, "tools"), required(tool, "name", str))
        elif kind in ("function", "custom"):
            address = pick(tool, "name") | ({"namespace": namespace} if namespace else {})
            name, description = _flat_name(address), optional(tool, "description", str)
            if grammar := optional(optional(tool, "format", dict, {}), "definition", str):
                description = f"{description or ''}\n\nThe input follows this grammar:\n{grammar}"
            schema = _ONE_STRING if kind == "custom" else tool.get("parameters")
            function = function_tool(name, description, schema, tool.get("strict"))
            tools[name] = Tool(function, address, kind == "custom")
        elif not kind.startswith(_HOSTED):
            raise unsupported("a tool", tool)
    return tools
