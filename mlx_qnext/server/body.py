"""Reads a request's JSON within limits, and its fields by type."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request

from mlx_qnext.errors import QNextError
from mlx_qnext.server.failures import Failure
from mlx_qnext.text.messages import Json

MAX_BYTES = 32 << 20
MAX_DEPTH = 100

_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "a list"}


async def read(http: Request) -> bytearray:
    """A chunked body declares no length, so the bytes are counted too."""
    body = bytearray()
    if int(http.headers.get("content-length", 0)) <= MAX_BYTES:
        async for chunk in http.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                break
        else:
            return body
    raise Failure(413, f"The body is larger than {MAX_BYTES >> 20} MiB. Send less.")


def parse(raw: bytearray) -> Json:
    too_deep = QNextError(f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    try:
        body = json.loads(raw)
        # Python reads NaN, 1e999 and lone surrogates, none of which can be written back.
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise QNextError(f"The body is not valid JSON in UTF-8 ({error}). Correct it.") from None
    if not isinstance(body, dict):
        raise QNextError("The body is not a JSON object. Send the request's fields in one.")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return body


def optional(fields: Json, name: str, kind: type, default: Any = None) -> Any:
    """Null counts as absent, as in both vendors' APIs."""
    return default if fields.get(name) is None else required(fields, name, kind)


def required(fields: Json, name: str, kind: type) -> Any:
    if type(fields.get(name)) is not kind:
        raise QNextError(f"{name} must be {_KINDS.get(kind, 'an object')}.")
    return fields[name]


def objects(fields: Json, name: str) -> list[Json]:
    items = optional(fields, name, list, [])
    if not all(isinstance(item, dict) for item in items):
        raise QNextError(f"{name} must be a list of objects.")
    return items


def pick(fields: Json, *names: str) -> Json:
    return {name: fields[name] for name in names if fields.get(name) is not None}


def refuse(fields: Json, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse each field of `harmless`, unless it has one of the values that ask for nothing."""
    for name, values in harmless.items():
        if fields.get(name) not in (None, *values):
            remedy = f", or set it to {json.dumps(values[0])}" if values else ""
            raise QNextError(f"This server does not support {name}. Leave it out{remedy}.")


def unsupported(what: str, item: Json) -> QNextError:
    return QNextError(
        f"This server cannot take {what} of type {item.get('type')!r} with the fields "
        f"{', '.join(item)}. Check its fields, or leave it out."
    )
