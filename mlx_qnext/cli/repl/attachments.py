"""Finds the paths of files in what is typed."""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from mlx_qnext.cli.files import IMAGES, VIDEOS, kind_by_suffix
from mlx_qnext.errors import QNextError
from mlx_qnext.media.folders import is_glob
from mlx_qnext.media.sources import local_path
from mlx_qnext.util.files import user_path

_LONGEST_PATH = 2048
_MOST_WORDS = 40  # In a path within a message.
# ASCII, since the narrow space in a macOS screenshot's name is part of it.
_START = re.compile(r"""(?<!\S)['"]?(?:/|~/|file:/)""", re.ASCII | re.IGNORECASE)
_END = re.compile(
    rf"""\.(?:{IMAGES}|{VIDEOS})['"]?(?=[,.;:?!)]*(?:\s|\Z))""",
    re.ASCII | re.IGNORECASE,
)
_WORD = re.compile(r"\S+", re.ASCII)

_QUOTED = re.compile(r"""(['"]).*?\1(?!\S)""")
_EXTENSION = re.compile(r"""\w\.\w+['"]?(?!\S)""")

Named = tuple[str, Path]  # A kind, as `FileReader.read` takes it, and the file.


@dataclass(frozen=True)
class Mention:
    """A path in a message, at `text[start:end]`."""

    path: Path
    start: int
    end: int


def typed_path(text: str) -> Path:
    """A path as typed with its spaces, or as a terminal quotes or escapes a dragged file."""
    if not text or "\0" in text:
        raise QNextError("Give a file's path after the command.")
    if re.search(r"""['"\\]""", text) and not os.path.lexists(user_path(text)):
        with suppress(ValueError):
            (text,) = shlex.split(text)
    return local_path(text)


class AttachError(QNextError):
    """Nothing was attached or sent, so the line can be offered again."""


def path_and_question(text: str) -> tuple[Path, str]:
    """A path may have unquoted spaces, so it is the longest prefix that exists.

    If none does, it ends with its closing quote, or with a word that is a glob or has an extension.
    """
    words = list(_WORD.finditer(text, 0, _LONGEST_PATH))
    end = next((word.end() for word in reversed(words) if _existing(text[: word.end()])), None)
    if end is None:
        last = next((w for w in words if is_glob(w[0]) or _EXTENSION.search(w[0])), None)
        end = found.end() if (found := _QUOTED.match(text) or last) else len(text)
    return typed_path(text[:end]), text[end:].lstrip()


def dragged(text: str) -> tuple[list[Named], str]:
    """The images and videos whose full paths are in `text`, and `text` with only their names."""
    found = []
    for start, line in _possible_paths(text):
        for end in _END.finditer(line):
            if path := _existing(line[: end.end()]):
                if path.is_file():
                    found.append(Mention(path, start, start + end.end()))
                break
    return [(kind_by_suffix(each.path), each.path) for each in found], with_names(text, found)


def mentions(text: str) -> list[Mention]:
    """The full paths of files and folders in `text`. At each, the longest that exists wins."""
    found = []
    for start, line in _possible_paths(text):
        words = list(_WORD.finditer(line))[:_MOST_WORDS]
        prefixes = (line[: word.end()] for word in reversed(words))
        for typed in (x for prefix in prefixes for x in (prefix.rstrip(",.;:?!)"), prefix)):
            if typed.strip("/~'\"") and (path := _existing(typed)):
                found.append(Mention(path, start, start + len(typed)))
                break
    return found


def with_names(text: str, found: list[Mention]) -> str:
    """Paths at the start of the message are not part of a sentence, so they leave no name."""
    rest, done = "", 0
    for mention in found:
        rest += text[done : mention.start]
        rest += mention.path.name if rest.strip() else ""
        done = mention.end
    return (rest + text[done:]).strip() if found else text


def _possible_paths(text: str) -> list[tuple[int, str]]:
    """Each place where a full path could start, and the text that it could cover."""
    starts = [*(match.start() for match in _START.finditer(text)), len(text)]
    return [
        (start, text[start : min(following, start + _LONGEST_PATH)].partition("\n")[0])
        for start, following in pairwise(starts)
    ]


def _existing(text: str) -> Path | None:
    with suppress(QNextError):
        if os.path.exists(path := typed_path(text)):  # noqa: PTH110 (Path's can raise)
            return path
    return None
