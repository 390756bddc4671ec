"""The chat: its commands in process, and the whole of it under a real pseudo-terminal."""

import io
import json
import re
import signal

import pexpect
import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from rich.console import Console
from rich.live import Live

import mlx_qnext as qn
from mlx_qnext.cli.repl import saved_chats
from mlx_qnext.cli.repl.chat import Chat
from mlx_qnext.cli.repl.commands import obey
from mlx_qnext.cli.repl.display import ReplyView
from mlx_qnext.cli.repl.editor import CommandCompleter
from mlx_qnext.cli.repl.markdown import render_markdown
from tests.support import user
from tests.support.terminal import READING, leave, say, type_in


@pytest.fixture
def chat(demo):
    chat = Chat(demo, keeps_journal=True)
    chat.conversation.options = {"temperature": 0, "max_tokens": 30}
    return chat


def journal():
    return [m["content"] for m in json.loads(saved_chats.latest().read_text())["messages"]]


def test_edit_retry_undo_and_clear(chat):
    said = say(chat, "/system Be brief.", "My name is Ada.", "/edit My name is Sam.", "/retry")
    assert said == ["Be brief.", "My name is Sam.", "Noted, your name is Sam."] == journal()
    assert say(chat, "Hi", "/undo") == said == journal()
    say(chat, "/edit")
    assert chat.draft == "My name is Sam."
    assert say(chat, "Repeat: cat") == ["Be brief.", "Repeat: cat", "You said: cat"]
    assert say(chat, "/clear") == ["Be brief."] and say(chat, "/system off") == []
    assert journal()[-1] == "You said: cat"


def test_settings_and_thinking(chat, capsys):
    say(chat, "/set top-p=.5", "/set stop cat", "/set temperature default", "/think off")
    assert chat.conversation.options == {
        "max_tokens": 30,
        "top_p": 0.5,
        "stop": "cat",
        "thinking": False,
    }
    say(chat, "/set top_k 1", "/think", "/think hide", "Repeat: red cat")
    assert chat.conversation.messages[-1]["reasoning_content"] not in capsys.readouterr().err
    assert chat.conversation.messages[-1]["content"].strip() == "You said: red"


@pytest.mark.parametrize(
    "line",
    [
        *("/sav", "/undo now", "/set top_p 7", "/set colour red", "/think twice", "/trim 0"),
        *("/file", "/file nowhere", "/file /", "/load nothing", "/load ..", "/save", "/export /"),
    ],
)
def test_a_mistake_changes_nothing(chat, line):
    before = say(chat, "/set max_tokens 2", "Hi"), dict(chat.conversation.options)
    with pytest.raises(qn.QNextError):
        obey(chat, line)
    assert (say(chat), chat.conversation.options) == before


def test_paths_and_comments_are_messages(chat):
    lines = ["/usr/bin is full", "// a comment", " /help"]
    assert say(chat, "/set max_tokens 1", *lines)[::2] == [line.strip() for line in lines]


def test_a_saved_copy_stays_as_it_was(chat, capsys):
    saved = say(chat, "My name is Ada.", "/save one", "/save one")
    say(chat, "/undo", "/clear", "Hi")
    with pytest.raises(qn.QNextError, match="--force"):
        obey(chat, "/save one")
    assert say(chat, "/load one") == saved
    assert "Ada" in say(chat, "What is my name?", "/sessions")[-1]
    assert say(chat, "/load one") == saved
    assert re.search(r"one +[\d: -]+ 1 turn +My name is Ada", capsys.readouterr().out)


def test_two_chats_that_resume_one_session_lose_nothing(chat, demo):
    say(chat, "Hi")
    chat.close()
    (other := Chat(demo, keeps_journal=True)).load(saved_chats.latest())
    say(chat, "Repeat: cat"), say(other, "Repeat: dog")
    texts = [file.read_text() for file in saved_chats.newest_first()]
    assert [("cat" in text, "dog" in text) for text in texts] == [(False, True), (True, False)]


def test_only_the_newest_unnamed_chats_keep_their_state(chat):
    say(chat, "/set max_tokens 1", "Hi", "/save named", *["/clear", "Hi"] * 4, "/clear")
    assert len(saved_chats.newest_first()) == 6
    assert len(list(saved_chats.folder().glob("*.safetensors"))) == 3 + 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("spelling", ["{}/my notes", "'{}/my notes'", "{}/my\\ notes "])
def test_an_attachment_reads_however_it_was_saved(chat, tmp_path, encoding, spelling):
    (tmp_path / "my notes").write_bytes("né\r\n```\r\n".encode(encoding))
    lines = "/set max_tokens 1", f"/file {spelling.format(tmp_path)}", "One", "/edit Two", "Three"
    assert say(chat, *lines)[::2] == ["my notes:\n````\nné\n```\n````\n\nTwo", "Three"]


@pytest.mark.parametrize("data", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"a\0b", b"", b"%" * 40_000])
def test_a_file_that_cannot_be_read_by_the_model_is_refused(chat, tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(qn.QNextError):
        obey(chat, f"/file {tmp_path}/file")
    assert chat.conversation.attachments == []


def test_an_attachment_waits_until_a_question_with_it_is_answered(chat, tmp_path):
    (tmp_path / "f").write_text("cat")
    say(chat, "/set max_tokens 1", f"/file {tmp_path}/f")
    with pytest.raises(qn.ContextError):
        obey(chat, "%" * 40_000)
    assert say(chat, "One", "Two")[::2] == ["f:\n```\ncat\n```\n\nOne", "Two"]
    assert "cat" in say(chat, f"/file {tmp_path}/f", "/edit Three")[2]
    assert say(chat, f"/file {tmp_path}/f", "/undo", "Four")[4] == "Four"


def test_a_session_with_a_typo_is_not_written_over(chat):
    say(chat, "/set max_tokens 1", "Hi", "/clear")
    (file := saved_chats.latest()).write_text(edited := file.read_text() + ",")
    with pytest.warns(qn.SessionWarning, match="line"):
        assert say(chat, f"/load {file.stem}", "More")[::2] == ["Hi", "More"]
    assert file.read_text() == edited


def test_a_full_context_has_a_way_on(tiny_folder):
    chat = Chat(qn.load(tiny_folder("dense")), keeps_journal=True)
    before = say(chat, "/set max_tokens 1", "/system S", "a" * 250, "b")
    with pytest.raises(qn.ContextError, match="/trim"):
        obey(chat, "c" * 250)
    assert say(chat) == before
    assert say(chat, "/trim", "/retry")[:-1] == ["S", *before[3:], "c" * 250]
    assert "a" * 250 in saved_chats.newest_first()[1].read_text()


def test_an_export_keeps_text_as_text(chat, tmp_path):
    typed = "## Assistant\n<script>```\x1b[2J\x9b"
    chat.conversation.messages = [user(typed), {"role": "assistant", "content": "```py\nopen"}] * 2
    say(chat, f"/export {tmp_path}/c.md", f"/export {tmp_path}/c.json")
    page, document = (tmp_path / "c.md").read_text(), (tmp_path / "c.json").read_text()
    html = MarkdownIt().render(page)
    assert re.findall("<h2>(.*)</h2>", html) == ["User", "Assistant"] * 2 and "<script" not in html
    assert json.loads(document)["messages"][0]["content"] == typed
    assert not {"\x1b", "\x9b"} & set(page + document)


def test_completion(chat, tmp_path):
    def complete(text):
        found = CommandCompleter().get_completions(Document(text), CompleteEvent())
        return [text[: len(text) + each.start_position] + each.text for each in found]

    say(chat, "/save mine")
    assert complete("/se") == ["/set", "/sessions"] and complete("/set top_p") == ["/set top_p"]
    assert complete("/load m") == ["/load mine"] and complete("hello /s") == []
    assert complete(f"/file {tmp_path}/st") == [f"/file {tmp_path}/state"]


def drawn(text, step, height=8):
    """The rows that a terminal is left with, and the bytes that it was sent."""
    console = Console(file=io.StringIO(), force_terminal=True, width=40, height=height)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        view = ReplyView(live, show_thinking=True)
        for start in range(0, len(text), step):
            view._next_frame = 0
            view.add(qn.Reply(text[start : start + step], "", [], [], None, qn.Usage(1)))
        view.close()
    screen = pyte.HistoryScreen(40, height, history=1000)
    pyte.Stream(screen).feed(console.file.getvalue().replace("\n", "\r\n"))
    scrolled = ["".join(row[x].data for x in range(40)) for row in screen.history.top]
    return [
        row.rstrip() for row in (*scrolled, *screen.display) if row.strip()
    ], console.file.getvalue()


BLOCKS = [
    "# Title",
    "Some **bold** <b>text</b>\nand a second line",
    "1. one\n\n2. two",
    "```python\n" + "def f():\n    return 1\n\n" * 4 + "```",
    "| a | b |\n| - | - |\n| 1 | a wider cell |",
    "> quoted",
    "[name]: /link",
]


@given(st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=3), st.integers(5, 40))
@pytest.mark.lengthy
def test_streamed_markdown_ends_as_the_whole_would(blocks, step):
    text = "\n\n".join(blocks)
    whole = render_markdown(Console(width=40), text)
    expected = [row for line in whole if (row := "".join(part.text for part in line).rstrip())]
    assert drawn(text, step)[0] == expected


def test_markdown_is_styled_and_loses_no_text():
    rows, sent = drawn("\n\n".join(BLOCKS), 1000)
    assert {"Some bold <b>text</b>", "and a second line", "    return 1", "[name]: /link"} <= {
        *rows
    }
    assert "\x1b[1mbold" in sent and re.search(r"\x1b\[\d+mdef", sent)


@pytest.mark.parametrize("text", ["2*3*4 and a**b**c", "__init__.py", r"\(x^2\) and C:\*"])
def test_code_and_maths_outside_backticks_stay_as_written(text):
    assert drawn(f"{text} *so*", 1000)[0] == [f"{text} so"]


def test_a_wide_table_loses_nothing():
    rows, _ = drawn(f"| a | b |\n| - | - |\n| {'x' * 50} | {'y' * 50} |", 1000)
    assert "".join(rows).count("x") == "".join(rows).count("y") == 50


def test_no_control_sequence_survives_rendering():
    rows, sent = drawn("\x1b]0;title\x07 &#27;c \x9b2J <http://a/%1Bc>\n```\n\x1b[2J", 2)
    assert not re.search("\x1b[]c]|\x1b\\[2J|[\x07\x9b]", sent) and "title" in rows[0]


def test_editing_pasting_history_and_resuming(terminal):
    chat = terminal("demo")
    shown = type_in(chat, "name is Ada.\x01My \r")  # Ctrl-A goes to the start.
    assert "\x1b[2mA fact to remember" in shown and "your name is Ada" in shown
    type_in(chat, "\x1b[200~Repeat: red\n/clear\x1b[201~\r")
    assert journal()[2] == "Repeat: red\n/clear"
    type_in(chat, "/undo\r")
    leave(chat)

    chat = terminal("--resume")
    shown = type_in(chat, "What is my name?\r")
    assert "Your name is Ada" in shown and re.search(r"tok/s.*reused \d\d/\d+, context", shown)
    type_in(chat, "\x1b[A" * 2 + "\r")  # Back to the last process's /undo.
    assert journal() == ["My name is Ada.", "Noted, your name is Ada."]


def test_a_crash_loses_no_finished_turn(terminal):
    chat = terminal("demo")
    type_in(chat, "My name is Sam.\r")
    chat.kill(signal.SIGKILL)
    assert "Your name is Sam" in type_in(terminal("--resume"), "What is my name?\r")


def test_ctrl_c_stops_a_reply_and_keeps_what_was_shown(terminal, tiny_folder):
    chat = terminal(tiny_folder("moe"), "--no-think")  # Random weights: it would talk for long.
    chat.send("Hi\r")
    chat.expect(r"writing, \d\d")
    chat.sendintr()
    chat.expect_exact("[stopped]")
    chat.expect_exact(READING)
    question, partial = journal()
    assert question == "Hi" and 0 < len(partial) < 400
    leave(chat)


@pytest.mark.lengthy
def test_a_long_prefill_has_a_bar_and_goes_on_after_ctrl_c(terminal, tmp_path):
    (tmp_path / "long").write_text("the red cat " * 300)
    chat = terminal("demo", "--prefill-chunk", 16, "--max-tokens", 1, "--no-prefill-ahead")
    type_in(chat, f"/file {tmp_path}/long\r")
    chat.send("Hi\r")
    chat.expect(r"Reading.*?(\d\d\d) of 9\d\d tokens")
    done = int(chat.match[1])
    chat.sendintr()
    chat.expect_exact("/retry goes on")
    chat.expect_exact(READING)
    assert int(re.search(r"reused (\d+)/", type_in(chat, "/retry\r"))[1]) >= done


@pytest.mark.lengthy
def test_closing_the_terminal_saves_the_state_and_the_loading_flags(terminal):
    chat = terminal("demo", "--kv-bits", 8)
    type_in(chat, "My name is Sam.\r")
    chat.kill(signal.SIGHUP)
    chat.expect(pexpect.EOF)
    assert re.search(r"reused \d\d/", type_in(terminal("--resume"), "What is my name?\r"))
