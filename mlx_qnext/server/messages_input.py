"""From a request of Anthropic's Messages API to the engine's messages and options."""

import re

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

# Claude Code starts with this line, and changes it in every request: no prefix would be reused.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_HOSTED = ("web_search", "web_fetch", "tool_search", "advisor")
_REFUSED: Json = {"mcp_servers": ([],)}
_REFUSED |= dict.fromkeys(("container", "compaction", "thread", "resumption"), ())


def translate(body: Json, defaults: Json) -> tuple[list[Json], Json]:
    refuse(body, _REFUSED)
    system = [
        text_part(_BILLING.sub("", required(block, "text", str)))
        for block in _blocks(body, "system")
    ]
    messages: list[Json] = []
    if any(part["text"] for part in system):
        messages.append({"role": "system", "content": paragraphs(system)})
    for role, blocks in _turns(body):
        messages += [_assistant(blocks)] if role == "assistant" else _others(role, blocks)
    options = pick(body, *SAMPLING, "max_tokens", "thinking_budget", "preserve_thinking")
    options["stop"] = optional(body, "stop_sequences", list)
    if messages and messages[-1]["role"] == "assistant":
        options["continue_final_message"] = True
    return messages, options | _thinking(body, defaults) | _output(body) | _tools(body)


def _turns(body: Json) -> list[tuple[str, list[Json]]]:
    """In this API, neighbours with the same role are one turn."""
    turns: list[tuple[str, list[Json]]] = []
    for message in objects(body, "messages"):
        if (role := message.get("role")) not in ("user", "assistant", "system"):
            raise QNextError("The role of a message must be user, assistant or system.")
        if not turns or turns[-1][0] != role:
            turns.append((role, []))
        turns[-1][1].extend(_blocks(message, "content"))
    if not turns:
        raise QNextError("messages is empty. Send at least one.")
    return turns


def _blocks(fields: Json, name: str) -> list[Json]:
    return [text_part(fields[name])] if isinstance(fields.get(name), str) else objects(fields, name)


def _assistant(blocks: list[Json]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use", "id": str(id_), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": id_, "function": {"name": name, "arguments": arguments}})
            case {"type": "redacted_thinking"}:
                pass  # Only the model that wrote it can read it.
            case _:
                raise unsupported("an assistant's block", block)
    return {
        "role": "assistant",
        "content": "".join(texts),
        "reasoning_content": "\n\n".join(thoughts) or None,
        "tool_calls": calls,
    }


def _others(role: str, blocks: list[Json]) -> list[Json]:
    """Each result is a message of its own, and whatever came with them follows."""
    messages, rest = [], []
    for block in blocks:
        if block.get("type") == "tool_result":
            error = [text_part("The tool failed.")] if optional(block, "is_error", bool) else []
            content = _content([*error, *_blocks(block, "content")])
            call = required(block, "tool_use_id", str)
            messages.append({"role": "tool", "tool_call_id": call, "content": content})
        else:
            rest.append(block)
    if rest or not messages:
        messages.append({"role": role, "content": _content(rest)})
    return messages


def _content(blocks: list[Json]) -> list[Json]:
    parts = []
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append(text_part(text))
            case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
                parts.append(media_part(f"data:{kind};base64,{data}"))
            case {"type": "image"}:
                parts.append(media_part(None))
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                parts += [*_labels(block, "title", "context"), text_part(text)]
            case {"type": "document", "source": {"type": "content"} as source}:
                parts += _labels(block, "title", "context") + _content(_blocks(source, "content"))
            case {"type": "document"}:
                raise QNextError("This server opens no PDFs, URLs or files. Send the text.")
            case {"type": "search_result"}:
                parts += _labels(block, "title", "source") + _content(_blocks(block, "content"))
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts.append(text_part(f"The tool {name} is available."))
            case _:
                raise unsupported("a block", block)
    return paragraphs(parts)


def _labels(block: Json, *names: str) -> list[Json]:
    return [text_part(optional(block, name, str, "")) for name in names]


def _thinking(body: Json, defaults: Json) -> Json:
    options: Json = {}
    match thinking := optional(body, "thinking", dict):
        case None:  # This API's clients switch thinking off by saying nothing.
            options["thinking"] = bool(defaults.get("thinking"))
        case {"type": "disabled"}:
            options["thinking"] = False
        case {"type": "adaptive"}:
            options["thinking"] = defaults.get("thinking") is not False
        case {"type": "enabled", "budget_tokens": budget}:
            options |= {"thinking": True, "thinking_budget": budget}
        case _:
            raise unsupported("thinking", thinking)
    for edit in objects(optional(body, "context_management", dict, {}), "edits"):
        if not str(edit.get("type")).startswith("clear_thinking"):
            raise unsupported("a context edit", edit)
        if edit.get("keep") in ("all", {"type": "all"}):
            options["preserve_thinking"] = defaults.get("preserve_thinking") is not False
        elif edit.get("keep") in (None, {"type": "thinking_turns", "value": 1}):
            options["preserve_thinking"] = False
        else:
            raise QNextError('Thinking is kept for one turn or for all. Set keep to "all".')
    return options


def _output(body: Json) -> Json:
    config = optional(body, "output_config", dict, {})
    refuse(config, {"task_budget": ()})
    options = {"reasoning_effort": config.get("effort")}
    match shape := optional(config, "format", dict, optional(body, "output_format", dict)):
        case {"type": "json_schema", "schema": schema}:
            options["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        case dict():
            raise unsupported("an output format", shape)
    return options


def _tools(body: Json) -> Json:
    tools = []
    for tool in objects(body, "tools"):
        if tool.get("type") in (None, "custom"):
            name, description = required(tool, "name", str), optional(tool, "description", str)
            schema = required(tool, "input_schema", dict)
            tools.append(function_tool(name, description, schema, tool.get("strict")))
        elif not str(tool["type"]).startswith(_HOSTED):
            raise unsupported("a tool", tool)
    require_own_tools(objects(body, "tools"), tools)
    options: Json = {"tools": tools or None}
    match choice := optional(body, "tool_choice", dict, {"type": "auto"}):
        case {"type": "auto" | "none" | "any" as kind}:
            options["tool_choice"] = "required" if kind == "any" else kind
        case {"type": "tool", "name": str(name)}:
            options["tool_choice"] = {"type": "function", "function": {"name": name}}
        case _:
            raise unsupported("a tool_choice", choice)
    if optional(choice, "disable_parallel_tool_use", bool):
        options["parallel_tool_calls"] = False
    return options
