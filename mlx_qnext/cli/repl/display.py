"""Draws a reply on a terminal: a progress bar, then dim thinking, then Markdown as it streams."""

import sys
import termios
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from mlx_qnext.cli.repl.markdown import Line, render_markdown, split_finished
from mlx_qnext.cli.terminal import harmless
from mlx_qnext.engine.outputs import Reply

_LONG_PREFILL = 256  # Tokens.
_FRAME_SECONDS = 0.05
_DRAWING_SHARE = 0.1  # Drawing takes at most this share of the time.


class ReplyView:
    """Finished blocks go to the scrollback, and only the end of the open one is redrawn."""

    def __init__(self, live: Live, show_thinking: bool) -> None:
        self._live, self._console, self._show_thinking = live, live.console, show_thinking
        self._thinking = self._answer = self._status = ""
        self._needs_gap = False
        self._next_frame = 0.0
        self._reused: int | None = None

    def progress(self, done: int, total: int) -> None:
        self._reused = done if self._reused is None else self._reused
        if (new := total - self._reused) >= _LONG_PREFILL:
            row = Table.grid(padding=(0, 1))
            bar = ProgressBar(new, done - self._reused, width=min(self._console.width // 3, 30))
            row.add_row("Reading", bar, f"{done - self._reused:,} of {new:,} tokens", style="dim")
            self._live.update(row, refresh=True)

    def add(self, piece: Reply) -> None:
        self._thinking += harmless(piece.reasoning) if self._show_thinking else ""
        self._answer += harmless(piece.text)
        if piece.reasoning or piece.text:
            self._status = "thinking" if piece.reasoning else "writing"
            self._status += f", {piece.usage.completion_tokens:,} tokens"
        if (started := time.perf_counter()) >= self._next_frame:
            self._draw()
            spent = time.perf_counter() - started
            self._next_frame = started + max(_FRAME_SECONDS, spent / _DRAWING_SHARE)

    def close(self) -> None:
        self._live.update(Group())
        self._settle_thinking(all_of_it=True)
        self._print(render_markdown(self._console, self._answer))

    def _draw(self) -> None:
        self._settle_thinking(all_of_it=bool(self._answer))
        finished, rest = split_finished(self._answer)
        self._print(render_markdown(self._console, finished))
        self._answer = rest  # Only now, so that Ctrl-C during the drawing loses nothing.
        lines = render_markdown(self._console, self._answer) or self._dimmed(self._thinking)
        lines = [[]] * self._needs_gap + lines
        visible: RenderableType = SegmentLines(lines[-max(self._console.height - 2, 1) :], True)
        self._live.update(Group(visible, Text(self._status, "dim")), refresh=True)

    def _settle_thinking(self, all_of_it: bool) -> None:
        """Print the finished lines of thinking. Trailing blank lines wait until text follows."""
        cut = len(self._thinking) if all_of_it else self._thinking.rstrip().rfind("\n") + 1
        if finished := self._thinking[:cut]:
            self._thinking = self._thinking[cut:]
            self._print(self._dimmed(finished.removesuffix("\n")) or [[]], gap_after=all_of_it)

    def _dimmed(self, text: str) -> list[Line]:
        return self._console.render_lines(Text(text, "dim"), pad=False) if text else []

    def _print(self, lines: list[Line], gap_after: bool = True) -> None:
        if lines:
            self._live.update(Group(), refresh=True)
            self._console.print(SegmentLines([[]] * self._needs_gap + lines, True), crop=False)
            self._needs_gap = gap_after


@contextmanager
def reply_view(show_thinking: bool) -> Iterator[ReplyView]:
    console = Console(file=sys.stdout, highlight=False)
    live = Live(Group(), console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    view = ReplyView(live, show_thinking)
    # Echo is off, so that keys typed ahead appear at the next prompt and not in the reply.
    before = termios.tcgetattr(sys.stdin)
    quiet = [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        with live, closing(view):
            yield view
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
