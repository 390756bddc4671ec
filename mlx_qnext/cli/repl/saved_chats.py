"""Chats on disk: the automatic journal of each, the copies that `/save` names, and exports."""

import json
import os
import re
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from mlx_qnext.cli.files import fenced
from mlx_qnext.cli.repl import photos
from mlx_qnext.cli.repl.conversation import text_of
from mlx_qnext.cli.terminal import harmless
from mlx_qnext.engine.sessions import Session, session_files, write_session
from mlx_qnext.errors import QNextError
from mlx_qnext.text.messages import Json, function_of
from mlx_qnext.util.files import PARTIAL_PREFIX, state_folder, write_private

# Saved caches are large, so only this many of the newest unnamed chats keep theirs.
_STATES_KEPT = 3
_LONGEST_SAVE = 3600  # Seconds.
_AUTOMATIC = re.compile(r"chat-\d{8}-\d{6}(-\d+)?")


def folder() -> Path:
    return state_folder() / "sessions"


def file_of(name: str) -> Path:
    """The file of the session with this name. A name that looks like a path is taken as one."""
    if not name.strip("./ "):
        raise QNextError("Give a session's name. /sessions lists them.")
    is_path = "/" in name or name.lower().endswith(".json")
    return session_files(name if is_path else folder() / name)[0]


def newest_first() -> list[Path]:
    return sorted(filter(_changed, folder().glob("[!.]*.json")), key=_changed, reverse=True)


def latest() -> Path:
    if not (files := newest_first()):
        raise QNextError("There is no chat to resume. Start one without --resume.")
    return files[0]


class Journal:
    """The file to which the current chat is written after every turn."""

    def __init__(self, resumed: Path | None = None) -> None:
        """A named session is never overwritten, so a chat resumed from one gets a new file."""
        self.file = resumed if resumed and _is_automatic(resumed) else None
        self._written = _changed(self.file) if self.file else 0
        self._photos = photos.PhotoFiles()

    def write(self, session: Session) -> Path:
        if self.file is None or _changed(self.file) != self._written:  # Another chat wrote it.
            self.file, self._written = _new_file(), 0
        messages = self._photos.stored(session.messages, self.file)
        write_session(self.file, replace(session, messages=messages))
        self._written = _changed(self.file)
        return self.file

    def written(self) -> None:
        """Note that the file was saved without `write`, and remove older chats' saved caches."""
        self._written = _changed(self.file) if self.file else 0
        for file in list(filter(_is_automatic, newest_first()))[_STATES_KEPT:]:
            with suppress(OSError):
                session_files(file)[1].unlink()
        for file in folder().glob(f"{PARTIAL_PREFIX}*"):  # From a save that was killed.
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _LONGEST_SAVE:
                    file.unlink()


def _new_file() -> Path:
    stem = time.strftime("chat-%Y%m%d-%H%M%S")
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        for n in count(1):
            file = folder() / (f"{stem}.json" if n == 1 else f"{stem}-{n}.json")
            with suppress(FileExistsError):
                file.touch(0o600, exist_ok=False)
                break
    except OSError as error:
        raise QNextError(f"Cannot write in {folder()}: {error.strerror}.") from None
    return file


def _is_automatic(file: Path) -> bool:
    return file.parent == folder() and bool(_AUTOMATIC.fullmatch(file.stem))


def _changed(file: Path) -> int:
    """The modification time, or 0 for a file that is gone or is an empty placeholder."""
    try:
        status = file.stat()
    except OSError:
        return 0
    return status.st_mtime_ns if status.st_size else 0


def export(session: Session, path: Path) -> None:
    """Write JSON if the name ends in .json, and otherwise Markdown."""
    if os.path.lexists(path):
        raise QNextError(f"{path} exists. Choose another name.")
    text = session.to_json() if path.suffix.lower() == ".json" else _markdown(session)
    write_private(path, [text.encode()])


def _markdown(session: Session) -> str:
    """Only answers are Markdown. Other messages are fenced, so that they stay as written."""
    blocks = []
    for message in session.messages:
        blocks.append(f"## {message['role'].capitalize()}")
        if thinking := message.get("reasoning_content"):
            blocks += ["Thinking:", fenced(thinking)]
        text = text_of(message)
        is_markdown = message["role"] == "assistant" and _is_self_contained(text)
        blocks.append(text if is_markdown else fenced(text))
        for call in message.get("tool_calls") or ():
            blocks += ["Tool call:", fenced(_call_text(call))]
    return harmless("\n\n".join(blocks)) + "\n"


def _call_text(call: Json) -> str:
    function = function_of(call)
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f"{function['name']}({text})"


def _is_self_contained(markdown: str) -> bool:
    """Whether the text has no HTML, and leaves no code block open to swallow what follows."""
    from markdown_it import MarkdownIt  # It is slow to import.

    blocks = MarkdownIt().parse(f"{markdown}\n\n# end")
    tokens = [token for block in blocks for token in (block, *(block.children or ()))]
    return blocks[-1].type == "heading_close" and not any("html" in t.type for t in tokens)
