"""Checks messages and tools in OpenAI's spelling, and copies them into what templates expect."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_origin

from mlx_qnext.errors import QNextError

Json = dict[str, Any]
Medium = tuple[str, object]  # "image" or "video", and its source.

_ROLES = ("system", "developer", "user", "assistant", "tool")
_KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
_SIZING = ("max_pixels", "min_pixels", "resized_height", "resized_width", "fps", "nframes")


def as_messages(messages: Any) -> Any:
    """A string is one message from the user."""
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def is_type(value: object) -> bool:
    """A class, or something like `list[Item]`."""
    return isinstance(value, type) or get_origin(value) is not None


def plain_tools(tools: Any) -> Any:
    """The same tools, with a definition in place of each Python function."""
    if not (isinstance(tools, list | tuple) and any(map(callable, tools))):
        return tools
    from mlx_qnext.text.typed import tool_of

    return [tool_of(tool) if callable(tool) else tool for tool in tools]


def plain_format(response_format: Any) -> Any:
    """The same format, with a JSON Schema in place of a Python type."""
    if not is_type(response_format):
        return response_format
    from mlx_qnext.text.typed import format_of

    return format_of(response_format)


def normalize_messages(messages: object) -> list[Json]:
    """A copy in which content is a string, unless it has media, and calls' arguments are dicts."""
    items = plain_copy(messages, "messages")
    if not isinstance(items, list) or not items:
        raise QNextError(
            'There is no list of messages. Pass one like [{"role": "user", "content": "Hi"}].'
        )
    result = [_message(item, f"messages[{i}]") for i, item in enumerate(items)]
    asked = [message["content"] for message in result if message["role"] == "user"]
    is_blank = not any(isinstance(text, list) or text.strip() for text in asked)
    if is_blank and result[-1]["role"] == "user":
        raise QNextError("The user's message is empty. Write something for the model to answer.")
    return result


def normalize_tools(tools: object) -> list[Json] | None:
    items = tools if callable(tools) else plain_copy(tools, "tools")
    if items is not None and not isinstance(items, list):
        raise QNextError("tools is not a list. Pass a list of function definitions.")
    for i, tool in enumerate(items or ()):
        if not isinstance(function_of(tool, f"tools[{i}]").get("parameters") or {}, dict):
            raise QNextError(f"The parameters of tools[{i}] are no object. Pass a JSON Schema.")
    return items or None


def function_of(item: object, where: str = "A tool") -> Json:
    """The function in a tool or a call, with or without OpenAI's wrapper around it."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]:
        return function
    raise QNextError(
        f'{where} names no function. Write {{"type": "function", "function": {{"name": ...}}}}.'
    )


def plain_copy(value: object, name: str) -> Any:
    """Templates come with the model, so they get JSON data and no object with methods."""
    try:
        return json.loads(json.dumps(value, ensure_ascii=False, default=_fields))
    except (TypeError, ValueError, RecursionError) as error:
        raise QNextError(
            f"Cannot read {name}: {error}. Use only dicts, lists, strings and numbers."
        ) from None


def kind_of(part: Mapping[str, Any]) -> str | None:
    """Qwen's templates also take a part that has the key and no type."""
    names = [part["type"]] if "type" in part else part
    return next((_KINDS[name] for name in map(str, names) if name in _KINDS), None)


def with_sources(messages: Any, change: Callable[[Medium], object]) -> Any:
    """A copy in which `change` has replaced each medium's source. Malformed parts are kept."""

    def changed(part: Any) -> Any:
        if not isinstance(part, Mapping) or not (kind := kind_of(part)):
            return part
        key = next((k for k in (f"{kind}_url", kind, "url", "path") if part.get(k) is not None), "")
        source = part[key].get("url") if isinstance(part.get(key), Mapping) else part.get(key)
        if source is None:
            raise QNextError(
                f'A message has an empty {kind} part. Write {{"type": "{kind}_url", '
                f'"{kind}_url": {{"url": ...}}}} with a path or a data URL.'
            )
        if ignored := next((name for name in _SIZING if part.get(name) is not None), None):
            raise QNextError(f"A part cannot set {ignored}. Give the request's max_pixels option.")
        new = change((kind, source))
        return {**part, key: {**part[key], "url": new} if isinstance(part[key], Mapping) else new}

    def message(item: Any) -> Any:
        has_parts = isinstance(item, Mapping) and isinstance(item.get("content"), list | tuple)
        return {**item, "content": [*map(changed, item["content"])]} if has_parts else item

    is_list = isinstance(messages, Sequence) and not isinstance(messages, str | bytes)
    return [*map(message, messages)] if is_list else messages


def take_media(messages: Any) -> tuple[Any, list[Medium]]:
    """The messages without the sources of their images and videos, and those sources in order."""
    media: list[Medium] = []
    return with_sources(messages, media.append), media


def _fields(value: Any) -> Json:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):  # What OpenAI's client returns.
        return value.model_dump()
    raise TypeError(f"a value of type {type(value).__name__} is not supported")


def _message(item: object, where: str) -> Json:
    if not isinstance(item, dict) or item.get("role") not in _ROLES:
        raise QNextError(
            f'{where} has no known role. Pass an object whose "role" is one of {", ".join(_ROLES)}.'
        )
    message = {key: value for key, value in item.items() if value is not None}
    if "content" not in item and item["role"] != "assistant":
        raise QNextError(f'{where} has no content. Put its text under "content".')
    if message["role"] == "developer":
        message["role"] = "system"
    message["content"] = _content(message.get("content", ""), where)
    if isinstance(message["content"], list) and message["role"] not in ("user", "tool"):
        raise QNextError(f"{where} has a picture. Put it in a user's or a tool's message.")
    reasoning = message.get("reasoning_content", message.get("reasoning", message.get("thinking")))
    if reasoning is not None:
        if not isinstance(reasoning, str):
            raise QNextError(f"The reasoning of {where} is not text. Pass a string.")
        message["reasoning_content"] = message["thinking"] = reasoning
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise QNextError(f"{where}.tool_calls is not a list. Pass a list of calls.")
    if calls:
        message["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return message


def _content(content: object, where: str) -> str | list[Json]:
    """Neighbouring texts are joined, so that no control token is spelled across two."""
    if isinstance(content, str):
        return content
    parts: list[Json] = [{"type": "text", "text": ""}]
    for part in content if isinstance(content, list) else [None]:
        fields = part if isinstance(part, dict) else {}
        if kind := kind_of(fields):
            parts += [{"type": kind}, {"type": "text", "text": ""}]
        elif isinstance(fields.get("text"), str):
            parts[-1]["text"] += fields["text"]
        else:
            raise QNextError(
                f"The content of {where} is not text, an image or a video. "
                'Pass a string, or a list of parts like {"type": "text", "text": "Hi"}.'
            )
    return parts if len(parts) > 1 else parts[0]["text"]


def _call(call: Any, where: str) -> Json:
    name = function_of(call, where)["name"]
    arguments = function_of(call).get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise QNextError(
            f"The arguments of {where} are not a JSON object. Pass a dict, or one written as JSON."
        )
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}
