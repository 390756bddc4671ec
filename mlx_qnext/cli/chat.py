"""`mlx-qnext chat`: opens the model and the conversation, and reads lines until there are none."""

import codecs
import itertools
import signal
import sys
from typing import Annotated

import typer

from mlx_qnext.checkpoint.hub import locate
from mlx_qnext.cli.choose import choose_model, remember
from mlx_qnext.cli.options import MODEL_HELP, LoadFlags, ReplyFlags, System, with_flags
from mlx_qnext.cli.precision import load_for_chat
from mlx_qnext.cli.repl import library
from mlx_qnext.cli.repl.chat import Chat
from mlx_qnext.cli.repl.commands import obey
from mlx_qnext.cli.terminal import note
from mlx_qnext.engine.sessions import read_session
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import decode_text


@with_flags
def chat(
    *,
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} By default, the Qwen that you used last.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the latest chat.")] = False,
    session: Annotated[str | None, typer.Option(help="Go on with this saved chat.")] = None,
    save: Annotated[
        bool | None,
        typer.Option(help="Keep the chat and what you type.", show_default="unless piped"),
    ] = None,
    system: System = None,
    flags: ReplyFlags,
    loading: LoadFlags,
) -> None:
    """Chat with a model."""
    loading.follow(model)
    file = library.file_of(session) if session is not None else library.latest() if resume else None
    saved = read_session(file)[0] if file else None
    drafter = None
    if model is None and saved and saved.model:
        try:
            locate(model := saved.model)
        except QNextError:
            raise QNextError(
                f"That chat was with {model}, which cannot be found. Name a model to go on with."
            ) from None
        names = ("kv_bits", "adapter")
        loading.update({name: loading[name] or saved.loading.get(name) for name in names})
        drafter = str(saved.loading.get("draft") or "")
    elif model is None:
        model = choose_model()
    # mlx.launch puts a pipe between the terminal and the chat.
    keeps = bool(sys.stdin.isatty() or file or loading.split) if save is None else save
    engine, reload = load_for_chat(model, loading, saved, sys.stdin.isatty(), drafter)
    talk = Chat(engine, keeps, reload)
    given = {name: value for name, value in flags.items() if value is not None}
    talk.check(given, system or "")
    remember(model)
    if file:
        talk.load(file)
    talk.conversation.options |= given
    if system is not None:
        talk.conversation.system = system
    _converse(talk, keep_history=keeps)


def _converse(chat: Chat, keep_history: bool) -> None:
    for closing in (signal.SIGHUP, signal.SIGTERM):  # Exit cleanly, so that the chat is saved.
        signal.signal(closing, lambda number, _: sys.exit(128 + number))
    try:
        if sys.stdin.isatty():
            _typed(chat, keep_history)
        else:
            _piped(chat)
    except EOFError:
        pass
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The terminal and its shell each send one.
        chat.close()


def _typed(chat: Chat, keep_history: bool) -> None:
    from mlx_qnext.cli.repl.editor import line_editor  # prompt_toolkit is slow to import.

    editor = line_editor(keep_history)
    note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.", dim=True)
    while True:
        line = None
        try:
            note("")
            draft, chat.draft = chat.draft, ""
            obey(chat, line := editor.prompt(default=draft))
        except KeyboardInterrupt:
            chat.editing = False
            if line is not None:
                waiting = chat.conversation.unanswered
                note("[stopped; /retry goes on]" if waiting else "[stopped]", dim=True)
        except QNextError as error:
            note(f"Error: {error}")


def _piped(chat: Chat) -> None:
    """Each line is a message, answered before the next is read. An error ends the chat."""
    source = sys.stdin.buffer
    first = source.readline()
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        first += source.read()  # UTF-16 cannot be split into lines at a single byte.
    for data in itertools.chain([first], source):
        for line in filter(str.strip, decode_text(data, "The piped input").split("\n")):
            obey(chat, line)
