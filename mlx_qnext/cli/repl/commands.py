"""The slash commands."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial

from mlx_qnext.checkpoint.library import model_names
from mlx_qnext.checkpoint.names import short_name
from mlx_qnext.cli.choose import remember
from mlx_qnext.cli.files import Attachment, FileReader
from mlx_qnext.cli.options import ReplyFlags
from mlx_qnext.cli.repl import attachments, saved_chats
from mlx_qnext.cli.repl.chat import Chat
from mlx_qnext.cli.repl.conversation import Conversation, summary
from mlx_qnext.cli.terminal import note, write
from mlx_qnext.engine.sessions import read_session
from mlx_qnext.errors import QNextError

# A path such as /usr/bin, or a comment such as //, is a message.
_COMMAND = re.compile(r"(/[a-z]+)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_SETTINGS = [flag.name for flag in ReplyFlags.parameters]
_MOST_OFFERED = 30  # Paths in one message. More than that are a listing.
_KEYS = """
Enter sends. Alt-Enter adds a line, and a paste is one message. Tab completes a command.
Drag a file, a folder, an image or a video into a message to attach it.
Ctrl-C stops a reply, and Ctrl-D leaves. To send a message that starts with /, put a space first."""


@dataclass(frozen=True)
class Command:
    run: Callable[[Chat, str], None]
    argument: str
    summary: str
    choices: Callable[[], Iterable[str]] = tuple


def obey(chat: Chat, line: str) -> None:
    """Run a command, or send a message."""
    editing, chat.editing = chat.editing, False
    try:
        if match := _COMMAND.fullmatch(line.rstrip()):
            _run(chat, match[1].lower().replace("/quit", "/exit"), match[2] or "")
        elif line.strip():
            _send(chat, line[1:] if line.startswith(" /") else line, editing)
    except attachments.AttachError:
        chat.draft, chat.editing = line, editing
        raise


def _run(chat: Chat, name: str, argument: str) -> None:
    if name not in COMMANDS:
        close = "".join(f" Did you mean {c}?" for c in get_close_matches(name, COMMANDS, n=1))
        raise QNextError(
            f"There is no command {name}.{close} To send it as a message, put a space first."
        )
    if argument and not COMMANDS[name].argument:
        raise QNextError(f"{name} takes nothing after it.")
    COMMANDS[name].run(chat, argument)


def _send(chat: Chat, text: str, editing: bool, *named: attachments.Named) -> None:
    """Send `text` with its files. Without text, they wait for the next message."""
    found, text = attachments.dragged(text)
    reader = FileReader(chat.engine, chat.conversation.options)
    try:
        files = [reader.read(*each) for each in (*named, *found)]
    except QNextError as error:
        as_text = " To send a path as text, put it in `backticks`." if found else ""
        raise attachments.AttachError(f"{error}{as_text}") from None
    agreed, text = _offer_paths(chat, reader, text)
    for file in (*files, *agreed):
        chat.conversation.attach(file.parts)
    for file in files:
        which = "this" if text else "your next"
        _tell(" ".join([f"{file} goes with {which} message.", *file.remarks]))
    if agreed and not text:
        _tell(f"{'They go' if agreed[1:] else 'It goes'} with your next message.")
    if text:
        chat.ask((chat.conversation.asking_again if editing else chat.conversation.asking)(text))
    else:
        chat.editing = editing


def _offer_paths(chat: Chat, reader: FileReader, text: str) -> tuple[list[Attachment], str]:
    """The files that `text` mentions, if the user wants them, and the text that is then left."""
    if chat.confirm is None:
        return [], text
    found, files = attachments.mentions(text), {}
    if len(paths := dict.fromkeys(each.path for each in found)) > _MOST_OFFERED:
        _tell(f"The message has {len(paths):,} paths, which stay text. /file attaches a folder.")
        return [], text
    for path in paths:
        try:
            files[path] = reader.read("file", path)
        except QNextError as error:
            if not attachments.with_names(text, found):  # There would be nothing else to send.
                raise attachments.AttachError(str(error)) from None
            _tell(f"Not attached: {error}")
    for remark in (remark for file in files.values() for remark in file.remarks):
        _tell(remark)
    found = [each for each in found if each.path in files]
    is_dragged = bool(found) and not text[: found[0].start].strip()
    question = f"Attach {', '.join(map(str, files.values()))}?"
    if found and chat.confirm(question, is_dragged):
        return [*files.values()], attachments.with_names(text, found)
    return [], text


def _help(chat: Chat, _: str) -> None:
    rows = [f"{f'{name} {c.argument}':<26}{c.summary}" for name, c in COMMANDS.items()]
    _report("\n".join([*rows, _KEYS]))


def _system(chat: Chat, text: str) -> None:
    if not text:
        _report(chat.conversation.system or "There is no system prompt.")
        return
    chat.check({}, text)
    chat.conversation.system = "" if text.lower() == "off" else text
    chat.changed()
    _tell(f"The system prompt is {'set' if chat.conversation.system else 'removed'}.")


def _think(chat: Chat, choice: str) -> None:
    options = chat.conversation.options
    choice = choice.lower() or ("on" if options.get("thinking") is False else "off")
    if choice in ("on", "off"):
        options["thinking"] = choice == "on"
        chat.changed()
    elif choice in ("show", "hide"):
        chat.show_thinking = choice == "show"
    else:
        raise QNextError("/think takes on, off, show or hide.")
    _tell(f"Thinking is {({'show': 'shown', 'hide': 'hidden'}).get(choice, choice)}.")


def _set(chat: Chat, text: str) -> None:
    options = chat.conversation.options
    name, *value = re.split(r"\s*=\s*|\s+", text, maxsplit=1)
    name = name.lower().lstrip("-").replace("-", "_")
    if name and name not in _SETTINGS:
        raise QNextError(f"There is no setting {name}. There are: {', '.join(_SETTINGS)}.")
    if value:
        options = {key: held for key, held in options.items() if key != name}
        if value[0] != "default":
            options[name] = _value(name, value[0])
        chat.check(options)
        chat.conversation.options = options
        chat.changed()
    for shown in [name] if name else _SETTINGS:
        setting = json.dumps(options[shown]) if shown in options else "default"
        (_tell if value else _report)(f"{shown} = {setting}")


def _value(name: str, text: str) -> object:
    if name == "stop" and not text.startswith(('"', "[")):
        return text
    try:
        spelled = {"on": "true", "off": "false", "true": "true", "false": "false"}
        return json.loads(spelled.get(text.lower(), re.sub(r"^\.", "0.", text)))
    except (ValueError, RecursionError):
        return text


def _retry(chat: Chat, _: str) -> None:
    chat.ask(chat.conversation.asking_again())


def _edit(chat: Chat, text: str) -> None:
    if text:
        chat.conversation.last_typed()  # With nothing to edit, nothing is attached either.
        _send(chat, text, True)
    else:
        chat.draft, chat.editing = chat.conversation.last_typed(), True
        _tell("The next message replaces your last. Ctrl-C keeps it.")


def _undo(chat: Chat, _: str) -> None:
    if chat.conversation.attachments and not chat.conversation.unanswered:
        chat.conversation.attachments = []
        _tell("The files that were not yet sent are dropped.")
        return
    chat.conversation.undo()
    chat.changed()
    _tell("The last turn is removed.")


def _trim(chat: Chat, text: str) -> None:
    turns = chat.conversation.turns
    if text and not re.fullmatch(r"[1-9]\d{0,8}", text):
        raise QNextError("/trim takes a number of turns, from 1 up.")
    if not turns:
        raise QNextError("There is no turn to forget.")
    dropped = min(int(text or max(turns // 2, 1)), turns)
    # The whole conversation stays in /sessions, and the shorter one goes on in a new file.
    chat.switch(chat.conversation)
    chat.conversation.drop_oldest(dropped)
    chat.changed()
    _tell(f"The oldest {dropped} of {turns} turns are forgotten.")


def _clear(chat: Chat, _: str) -> None:
    fresh = Conversation(options=dict(chat.conversation.options))
    fresh.system = chat.conversation.system
    chat.switch(fresh)
    _tell("The conversation is cleared.")


def _attach(kind: str, chat: Chat, text: str) -> None:
    try:
        path, question = attachments.path_and_question(text)
    except QNextError as error:
        raise attachments.AttachError(str(error)) from None
    _send(chat, question, False, (kind, path))


def _model(chat: Chat, name: str) -> None:
    if not name:
        _report(f"This chat is with {short_name(chat.session.model)}.")
        if names := model_names():
            _tell(f"/model NAME changes that. Downloaded: {', '.join(names)}.")
        return
    chat.change_model(str(attachments.typed_path(name)) if name[0] in "'\"/~" else name)
    remember(chat.session.model)
    _tell(f"The conversation goes on with {short_name(chat.session.model)}.")


def _save(chat: Chat, text: str) -> None:
    file = saved_chats.file_of(text.removesuffix("--force").strip())
    if os.path.lexists(file) and file not in chat.own_copies and not text.endswith("--force"):
        raise QNextError(f"A session {text} exists. `/save {text} --force` replaces it.")
    chat.save(file)
    chat.own_copies.add(file)
    _tell(f"Saved as {file}.")


def _load(chat: Chat, name: str) -> None:
    chat.load(saved_chats.file_of(name))


def _sessions(chat: Chat, _: str) -> None:
    for file in (files := saved_chats.newest_first())[::-1]:
        try:
            asked = [m for m in read_session(file)[0].messages if m["role"] == "user"]
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.stat().st_mtime))
        except (OSError, QNextError):
            _report(f"{file.stem:<22} cannot be read")
            continue
        opening = " ".join(summary(asked[0]).split())[:28] if asked else ""
        turns = f"{len(asked):>3} turn{'s' * (len(asked) != 1):1}"
        _report(f"{file.stem:<22} {when} {turns}  {opening}")
    _tell(f"They are in {saved_chats.folder()}." if files else "There are no sessions yet.")


def _export(chat: Chat, text: str) -> None:
    if text.endswith("/"):
        raise QNextError("Give a file's name, not a folder's.")
    saved_chats.export(chat.session, path := attachments.typed_path(text))
    _tell(f"Written to {path}.")


def _exit(chat: Chat, _: str) -> None:
    raise EOFError


def _report(text: str) -> None:
    """For what the user asked to see."""
    write(sys.stdout, f"{text}\n")


def _tell(text: str) -> None:
    """For a remark on what a command did."""
    note(text, dim=True)


def _session_names() -> list[str]:
    return [file.stem for file in saved_chats.newest_first()]


COMMANDS = {
    "/help": Command(_help, "", "List the commands and keys"),
    "/system": Command(_system, "[TEXT|off]", "Show, set or remove the system prompt"),
    "/think": Command(
        _think, "[on|off|show|hide]", "Switch thinking, or its display", "on off show hide".split
    ),
    "/set": Command(_set, "[NAME VALUE|default]", "Show or change a setting", _SETTINGS.copy),
    "/retry": Command(_retry, "", "Answer the last message again"),
    "/edit": Command(_edit, "[TEXT]", "Change the last message, and answer that"),
    "/undo": Command(_undo, "", "Remove the last turn"),
    "/trim": Command(_trim, "[N]", "Forget the oldest N turns; by default, half"),
    "/clear": Command(_clear, "", "Start again, with the same system prompt and settings"),
    "/model": Command(_model, "[NAME]", "Show the model, or go on with another", model_names),
    "/file": Command(
        partial(_attach, "file"), "PATH [QUESTION]", "Attach a text, a PDF, a folder or a glob"
    ),
    "/image": Command(partial(_attach, "image"), "PATH [QUESTION]", "Show the model an image"),
    "/video": Command(partial(_attach, "video"), "PATH [QUESTION]", "Show the model a video"),
    "/save": Command(_save, "NAME", "Keep a copy of this conversation", _session_names),
    "/load": Command(_load, "NAME", "Open a saved conversation", _session_names),
    "/sessions": Command(_sessions, "", "List the saved conversations"),
    "/export": Command(_export, "PATH", "Write the conversation as Markdown, or as .json"),
    "/exit": Command(_exit, "", "Leave"),
}
