"""Writing to the terminal: results to standard output, everything else to standard error."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

import typer

from mlx_qnext.engine.outputs import Reply

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_DIM, _NORMAL = "\x1b[2m", "\x1b[0m"


def harmless(text: str) -> str:
    """Replace control characters, which a terminal would obey in a model's or a file's text."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def write(stream: TextIO, text: str, dim: bool = False) -> None:
    """A pipe gets no control characters either, since most pipes end at a terminal."""
    text = f"{_DIM}{harmless(text)}{_NORMAL}" if dim and is_styled(stream) else harmless(text)
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()


def note(text: str, dim: bool = False) -> None:
    write(sys.stderr, f"{text}\n", dim)


def agrees(question: str) -> bool:
    return typer.confirm(question, default=True, err=True)


def show_reply(pieces: Iterable[Reply], seen: list[Reply], thinking: bool = True) -> None:
    """Print a reply as it comes, and keep its pieces in `seen`, which outlives an interrupt."""
    open_line: TextIO | None = None
    try:
        for piece in pieces:
            seen.append(piece)
            reasoning = piece.reasoning if thinking else ""
            for stream, text in ((sys.stderr, reasoning), (sys.stdout, piece.text)):
                if text:
                    if open_line not in (None, stream):
                        write(sys.stderr, "\n\n")
                    write(stream, text, dim=stream is sys.stderr)
                    open_line = stream
    finally:
        if open_line:
            write(open_line, "\n")


def status_line(reply: Reply, context_limit: float) -> str:
    usage = reply.usage
    parts, generated = [], usage.completion_tokens
    if generated > 1:
        parts.append(f"{(generated - 1) / usage.completion_seconds:,.1f} tok/s")
    if usage.draft_tokens:
        parts.append(f"drafts {usage.accepted_tokens:,}/{usage.draft_tokens:,}")
    parts.append(f"first token {usage.prompt_seconds:.2f} s")
    parts.append(f"reused {usage.cached_tokens:,}/{usage.prompt_tokens:,}")
    limit = f"/{context_limit:,}" if context_limit < math.inf else ""
    parts.append(f"context {usage.prompt_tokens + generated:,}{limit}")
    if reply.finish_reason == "length":
        parts.append("stopped at the token limit")
    return f"[{', '.join(parts)}]"


def is_styled(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


@contextmanager
def progress_bars(label: Callable[[int], str]) -> Iterator[Callable[[int, int], None]]:
    """Yields a callback for (done, total). Each new total gets a bar, which `label` names."""
    from rich.console import Console  # Rich is slow to import.
    from rich.progress import Progress

    console = Console(stderr=True)
    bars = Progress(console=console, transient=True, disable=not console.is_terminal)

    def advance(done: int, total: int) -> None:
        if not bars.tasks or bars.tasks[-1].total != total:
            bars.start()  # Only now, because a download before this draws bars of its own.
            bars.add_task(label(total), total=total, completed=done)
        bars.update(bars.tasks[-1].id, completed=done)

    try:
        yield advance
    finally:
        bars.live.stop()
