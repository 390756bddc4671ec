"""`mlx-qnext generate`."""

import json
import os
import select
import stat
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from mlx_qnext.cli.files import (
    LARGEST_TEXT,
    FileReader,
    Part,
    content_parts,
    limited_text,
    require_files,
)
from mlx_qnext.cli.options import LoadFlags, ReplyFlags, System, model_argument, with_flags
from mlx_qnext.cli.terminal import note, show_reply, status_line
from mlx_qnext.engine.outputs import Reply
from mlx_qnext.errors import QNextError
from mlx_qnext.media.sources import find, local_path
from mlx_qnext.text.messages import Json

_PATIENCE = 1  # Seconds of silence after which a split stops waiting for piped input.


@with_flags
def generate(
    *,
    model: Annotated[str, model_argument()],
    prompt: Annotated[
        str | None, typer.Argument(help="The message. Piped input is added after it.")
    ] = None,
    file: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A text, a PDF, a folder or a quoted glob; repeatable."),
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="An image to show; repeatable.")
    ] = None,
    video: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="A video to show; repeatable.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the reply as JSON.")] = False,
    system: System = None,
    flags: ReplyFlags,
    loading: LoadFlags,
) -> None:
    """Answer one message. The answer goes to standard output, the thinking to standard error."""
    if loading.split and prompt in (None, "-"):
        raise QNextError("mlx.launch never ends piped input. Give the prompt as an argument.")
    loading.follow(model)
    opening = [{"role": "system", "content": system}] if system else []
    pictures: list[Json] = []
    for kind, paths in (("image", image), ("video", video)):
        for path in paths or ():
            find(kind, path)  # Report a mistyped path before the model loads.
            pictures.append({"type": kind, kind: path})
    for place in (files := [*map(local_path, file or ())]):
        require_files(place)
    if not (text := _message(prompt, is_split=bool(loading.split))) and not (pictures or files):
        raise QNextError("The prompt is empty. Give it as an argument, or pipe it in.")
    engine = loading.load(model)
    parts: list[Part] = [*pictures]
    reader = FileReader(engine, flags)
    for place in files:
        attachment = reader.read("file", place)
        note(" ".join([f"Attached {attachment}.", *attachment.remarks]), dim=True)
        parts += attachment.parts
    content = content_parts([*parts, text]) if parts else text
    messages: list[Json] = [*opening, {"role": "user", "content": content}]
    pieces = engine.stream(messages, **flags)
    if as_json:
        print(json.dumps(asdict(Reply.join(pieces))))
        return
    seen: list[Reply] = []
    show_reply(pieces, seen)
    note(status_line(seen[-1], engine.context_limit), dim=True)


def _message(prompt: str | None, is_split: bool) -> str:
    data = b""
    if prompt == "-" or _input_is_redirected():
        data = _input_if_it_ends() if is_split else sys.stdin.buffer.read(LARGEST_TEXT + 1)
    elif is_split and sys.stdin and sys.stdin.isatty() and _has_input(within=0):
        note("The waiting input is not part of the prompt.")  # mlx.launch's ssh makes a terminal.
    piped = limited_text(data, "The piped input").strip("\n")
    parts = [part for part in (prompt if prompt != "-" else "", piped) if part and part.strip()]
    return "\n\n".join(parts)


def _input_if_it_ends() -> bytes:
    """Read standard input with a timeout, since mlx.launch never closes a rank's pipe."""
    pieces: list[bytes] = []
    while _has_input(within=_PATIENCE):
        pieces.append(piece := os.read(sys.stdin.fileno(), 2**20))
        if not piece or sum(map(len, pieces)) > LARGEST_TEXT:
            return b"".join(pieces)
    if pieces:
        raise QNextError(
            "The piped input did not end, as it never does under mlx.launch. "
            "Put it in the prompt's argument, or start the ranks yourself and redirect a file."
        )
    note(f"No piped input came within {_PATIENCE} s, so the prompt is the argument.", dim=True)
    return b""


def _has_input(within: float) -> bool:
    return bool(select.select([sys.stdin], [], [], within)[0])


def _input_is_redirected() -> bool:
    """Whether input is a pipe or a file. Job runners leave a socket there that never closes."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
