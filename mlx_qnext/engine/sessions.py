"""A conversation on disk: its messages in JSON, and beside them a file of saved state.

The state file records its own model and tokens, so editing the JSON cannot make it wrong.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_qnext.engine.state_file import read_tree
from mlx_qnext.errors import QNextError
from mlx_qnext.media.sources import data_url, is_url
from mlx_qnext.text.messages import Json, Medium, normalize_messages, plain_copy, with_sources
from mlx_qnext.util.files import read_text, user_path, write_private

FORMAT_KEY, FORMAT_VERSION = "mlx_qnext_session", 1
# JSON leaves these as they are; a terminal would obey them, or UTF-8 cannot hold them.
_UNSAFE = re.compile("[\x7f-\x9f\ud800-\udfff]")


class SessionWarning(UserWarning):
    """Part of a session could not be used. What was lost is computed again."""


@dataclass(frozen=True)
class Session:
    """`options` are those of `DirectEngine.stream`, and `model` and `loading` those of `load`."""

    messages: list[Json]
    options: Json = field(default_factory=dict)
    model: str = ""
    loading: Json = field(default_factory=dict)

    def to_json(self) -> str:
        document = {FORMAT_KEY: FORMAT_VERSION, **plain_copy(vars(self), "the session")}
        text = json.dumps(document, indent=2, ensure_ascii=False)
        return "\n".join([*map(_escaped, text.split("\n")), ""])


def storable(messages: Any) -> Any:
    """The messages with each image as text: an absolute path, or a data URL."""

    def as_text(medium: Medium) -> object:
        if not isinstance(source := medium[1], str | os.PathLike):
            return data_url(source) if hasattr(source, "getexif") else source  # type: ignore[arg-type]
        return source if is_url(str(source)) else str(user_path(source).absolute())

    return with_sources(messages, as_text)


def session_files(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The JSON file and the state file, from the first's path with or without its suffix."""
    if not isinstance(path, str | os.PathLike) or not Path(path).name or "\0" in str(path):
        raise QNextError(f"Name a session's file, not {path!r}.")
    name = os.path.expanduser(path)  # noqa: PTH111 (Path's can raise)
    name = name if name.lower().endswith(".json") else f"{name}.json"
    return Path(name), Path(f"{name[:-5]}.state.safetensors")


def write_session(file: Path, session: Session) -> None:
    write_private(file, [session.to_json().encode()])


def require_replaceable(file: Path) -> None:
    with suppress(OSError), file.open("rb") as existing:
        if (text := existing.read().replace(b"\0", b"")) and FORMAT_KEY.encode() not in text:
            raise QNextError(f"{file} exists and is not a session. Choose another name.")


def read_session(path: str | os.PathLike[str]) -> tuple[Session, str]:
    """The session, and a notice if its messages had to come from the state file's copy."""
    file, state_file = session_files(path)
    if not os.path.lexists(file):
        raise QNextError(f"There is no session {file}. Check its name.")
    try:
        document = json.loads(read_text(file))
    except (QNextError, ValueError, RecursionError) as damage:
        with suppress(OSError, ValueError, KeyError, RuntimeError):
            copy = read_tree(state_file)["session"]  # An array of bytes; in older files, text.
            session = _parse(json.loads(copy if isinstance(copy, str) else bytes(copy)), state_file)
            notice = f"{file} is damaged ({damage}), so the messages are those of its state file."
            return session, notice
        raise QNextError(f"{file} is not a session, or is damaged ({damage}).") from None
    return _parse(document, file), ""


def _escaped(line: str) -> str:
    if line.isascii() and "\x7f" not in line:  # The regex is slow over a photo's megabytes.
        return line
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line)


def _parse(document: Any, file: Path) -> Session:
    match document:
        case {"mlx_qnext_session": int(version)} if version > FORMAT_VERSION:
            raise QNextError(f"{file} is from a newer mlx-qnext. Upgrade mlx-qnext.")
        case {"mlx_qnext_session": 1, "messages": list(messages)}:
            options, model = document.get("options", {}), document.get("model", "")
            loading = document.get("loading", {})
            if isinstance(options, dict) and isinstance(loading, dict) and isinstance(model, str):
                try:
                    if messages:
                        normalize_messages(messages)
                except QNextError as error:
                    raise QNextError(f"{file} is damaged: {error}") from None
                return Session(messages, options, model, loading)
    raise QNextError(f"{file} is not a session of mlx-qnext. Name one that it saved.")
