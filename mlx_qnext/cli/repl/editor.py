"""The line editor: history, completion, and messages of several lines."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from mlx_qnext.cli.repl.commands import COMMANDS
from mlx_qnext.cli.terminal import harmless
from mlx_qnext.util.files import state_folder

_UNSHOWN = 128  # A prefill of this many tokens is too quick to be worth a status.


def line_editor(keep_history: bool) -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession(
        "> ",
        history=_history() if keep_history else InMemoryHistory(),
        completer=CommandCompleter(),
        complete_while_typing=False,
        reserve_space_for_menu=4,
        key_bindings=keys,
        output=create_output(sys.stderr),
    )


def confirm(question: str, default: bool) -> bool:
    choices = "[Y/n]" if default else "[y/N]"
    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr))
    while True:
        answer = session.prompt(f"{harmless(question)} {choices} ").strip().lower()
        if answer in ("", "y", "yes", "n", "no"):
            return answer.startswith("y") if answer else default


class PrefillStatus:
    """The background prefill's progress, at the right of the line. Any thread may update it."""

    def __init__(self, editor: PromptSession[str]) -> None:
        self._app, self._text = editor.app, ""

    def __call__(self) -> StyleAndTextTuples:
        return [] if self._app.is_done else [("ansibrightblack", self._text)]

    def update(self, done: int, total: int) -> None:
        self._text = f"reading {done:,} of {total:,} tokens" if total - done > _UNSHOWN else ""
        self._app.invalidate()


class CommandCompleter(Completer):
    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            for known, command in COMMANDS.items():
                if known.startswith(name):
                    yield Completion(known, -len(name), display_meta=command.summary)
        elif name in ("/file", "/image", "/video", "/export"):
            paths = PathCompleter(expanduser=True)
            yield from paths.get_completions(Document(argument), complete_event)
        elif name in COMMANDS:
            choices = (word for word in COMMANDS[name].choices() if word.startswith(argument))
            yield from (Completion(word, -len(argument)) for word in choices)


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk is no reason to lose the message.
            super().store_string(string)


def _history() -> History:
    file = state_folder() / "history"
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(0o600)
        file.open("rb").close()
    except OSError:
        return InMemoryHistory()
    return _History(file)
