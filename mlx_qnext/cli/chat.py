"""`mlx-qnext chat`: opens the model and the conversation, and reads lines until there are none."""

import codecs
import itertools
import signal
import sys
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Annotated

import typer

from mlx_qnext.checkpoint.hub import locate
from mlx_qnext.cli.choose import choose_model, remember
from mlx_qnext.cli.files import LARGEST_TEXT, PHOTO_PIXELS, limited_text
from mlx_qnext.cli.options import LoadFlags, ReplyFlags, System, model_argument, with_flags
from mlx_qnext.cli.precision import load_for_chat
from mlx_qnext.cli.repl import saved_chats
from mlx_qnext.cli.repl.chat import Chat, Load
from mlx_qnext.cli.repl.commands import obey
from mlx_qnext.cli.terminal import note
from mlx_qnext.engine.loading import open_model
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.engine.prefill_ahead import PrefillAhead
from mlx_qnext.engine.sessions import read_session
from mlx_qnext.errors import QNextError


@with_flags
def chat(
    *,
    model: Annotated[str | None, model_argument("By default, the Qwen that you used last.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the latest chat.")] = False,
    session: Annotated[str | None, typer.Option(help="Go on with this saved chat.")] = None,
    save: Annotated[
        bool | None,
        typer.Option(help="Keep the chat and what you type.", show_default="unless piped"),
    ] = None,
    prefill_ahead: Annotated[
        bool, typer.Option(help="Prefill the conversation and its files while you type.")
    ] = True,
    system: System = None,
    flags: ReplyFlags,
    loading: LoadFlags,
) -> None:
    """Chat with a model."""
    loading.follow(model)
    file = None
    if session is not None:
        file = saved_chats.file_of(session)
    elif resume:
        file = saved_chats.latest()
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
    talk = Chat(engine, keeps, reload, _finder(engine.session([], {}).model, loading))
    given = {name: value for name, value in flags.items() if value is not None}
    talk.check(given, system or "")
    remember(model)
    if file:
        talk.load(file)
    else:  # A saved chat keeps the size that its state was computed with.
        talk.conversation.options["max_pixels"] = PHOTO_PIXELS
    talk.conversation.options |= given
    if system is not None:
        talk.conversation.system = system
    _converse(talk, keeps, prefill_ahead and not loading.split)


def _finder(first: str, loading: LoadFlags) -> Callable[[str], Load]:
    """For `/model`. It downloads and checks a model while the current one is still loaded."""

    def find(name: str) -> Load:
        if loading.split:
            raise QNextError("A split model cannot be changed in mid-chat. Launch the chat again.")
        flags = LoadFlags(loading)
        if locate(name).resolve() != locate(first).resolve():  # These belong to the first model.
            flags.update(adapter=None, mtp=None, draft="off" if flags["draft"] == "off" else None)
        open_model(name, LoadOptions())
        return partial(load_for_chat, name, flags, None, sys.stdin.isatty())

    return find


def _converse(chat: Chat, keep_history: bool, prefills_ahead: bool) -> None:
    for ending in (signal.SIGHUP, signal.SIGTERM):  # Exit cleanly, so that the chat is saved.
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        if sys.stdin.isatty():
            with closing(PrefillAhead()) as ahead:
                _typed(chat, keep_history, ahead if prefills_ahead else None)
        else:
            _piped(chat)
    except EOFError:
        pass
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The terminal and its shell each send one.
        chat.close()


def _typed(chat: Chat, keep_history: bool, ahead: PrefillAhead | None) -> None:
    # prompt_toolkit is slow to import.
    from mlx_qnext.cli.repl.editor import PrefillStatus, confirm, line_editor

    editor, chat.confirm = line_editor(keep_history), confirm
    note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.", dim=True)
    while True:
        line = None
        try:
            note("")
            draft, chat.draft, status = chat.draft, "", PrefillStatus(editor)
            with chat.prefilling(ahead, status.update) if ahead else nullcontext():
                line = editor.prompt(default=draft, rprompt=status)
            obey(chat, line)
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
    next_line = partial(source.readline, LARGEST_TEXT + 1)
    first = next_line()
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        first += source.read(LARGEST_TEXT)  # UTF-16 cannot be split into lines at a single byte.
    for data in itertools.chain([first], iter(next_line, b"")):
        for line in filter(str.strip, limited_text(data, "The piped input").split("\n")):
            obey(chat, line)
