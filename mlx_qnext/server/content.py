"""The parts, calls and tools into which every protocol's conversation is translated.

Clients replay their whole history in every request, so a refusal of it would be permanent. Nothing
here refuses a message: what cannot be translated becomes a part that holds the error.
"""

import json
from itertools import groupby
from typing import Any

from mlx_qnext.errors import QNextError
from mlx_qnext.server.body import parse, present, unsupported
from mlx_qnext.server.errors import Failure
from mlx_qnext.text.messages import Json

ENCRYPTED = "[Encrypted reasoning, which cannot be shown.]"


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def error_part(error: QNextError) -> Json:
    """The model is shown the error's first sentence."""
    return {"type": "error", "error": error}


def attachment(kind: str, url: Any) -> Json:
    """`kind` is image, video or file."""
    if isinstance(url, str) and url.startswith("data:"):
        return {"type": kind, "url": url}
    form = "application/pdf" if kind == "file" else f"{kind}/TYPE"
    error = f"This server opens no URLs, paths or file IDs. Send data:{form};base64,DATA."
    return error_part(QNextError(error))


def file_parts(file: Json) -> list[Json]:
    """OpenAI's clients send a file's data either as a data URL or as bare base64."""
    if isinstance(data := file.get("file_data"), str) and ":" not in data[:8]:
        data = f"data:;base64,{data}"
    return [*labels(file, "filename"), attachment("file", data)]


def labels(block: Json, *names: str) -> list[Json]:
    return [text_part(block[name]) for name in names if isinstance(block.get(name), str)]


def other_part(what: str, part: Json) -> Json:
    """Text, or a part of a type that the translator does not know."""
    match part:
        case {"type": "bare_json", "value": value}:
            error = QNextError("content must be a string, or a list of objects with a type.")
            return error_part(error) | {"instead": as_text(value)}
        case {"text": str(text)} | {"refusal": str(text)} | {"content": str(text)}:
            return text_part(text)
    return error_part(unsupported(what, part))


def blocks_of(content: Any) -> list[Json]:
    """Content as a list of objects. Some clients send a tool's result as bare JSON."""
    if isinstance(content, str | None):
        return [text_part(content or "")]
    if isinstance(content, list) and all(isinstance(x, dict) and "type" in x for x in content):
        return content
    return [{"type": "bare_json", "value": content}]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def paragraphs(parts: list[Json]) -> list[Json]:
    """Agents send separate texts as separate parts, which the template would run together."""
    joined = []
    for kind, run in groupby(parts, lambda part: part["type"]):
        if kind == "text":
            joined.append(text_part("\n\n".join(part["text"] for part in run if part["text"])))
        else:
            joined += run
    return joined


def past_call(call_id: Any, name: Any, arguments: Any) -> Json:
    """Arguments that are no JSON object, such as those of a call that was cut off, stay text."""
    if not isinstance(arguments := arguments or {}, dict):
        try:
            arguments = parse(as_text(arguments).encode())
        except (QNextError, Failure):
            arguments = {"unparsed_arguments": as_text(arguments)}
    function = {"name": as_text(name or "unnamed"), "arguments": arguments}
    return present({"id": call_id, "function": function})


def function_tool(name: str, description: str | None, parameters: Any, strict: Any) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": present(function | {"strict": strict or None})}


def loaded_tool(tool: Json) -> Json:
    """A deferred tool is defined where it is loaded. In the list, it would change the prefix."""
    name = tool["function"]["name"]
    return text_part(f"The tool {name} is available.\n{as_text(tool)}")


def require_own_tools(offered: list[Json], kept: list[Any]) -> None:
    """Agents attach hosted tools unasked. A request with no others depends on them, though."""
    if offered and not kept:
        raise QNextError("This server runs no tools itself. Offer tools that the client runs.")


def in_call_order(messages: list[Json]) -> list[Json]:
    """Qwen's templates show no call IDs, so only its position ties a result to its call."""
    ordered: list[Json] = []
    for results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        calls = ordered[-1].get("tool_calls", []) if results and ordered else []
        places = {str(call.get("id")): i for i, call in enumerate(calls)}
        ordered += sorted(run, key=lambda m: places.get(str(m.get("tool_call_id")), len(calls)))
    return ordered
