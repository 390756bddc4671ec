"""Texts, PDFs, folders and globs in the chat and in `generate`."""

import io
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from PIL import Image

import mlx_qnext as qn
from mlx_qnext.cli import files
from mlx_qnext.cli.repl.chat import Chat
from mlx_qnext.cli.repl.commands import obey
from mlx_qnext.media import folders
from mlx_qnext.media.sources import open_data_url
from mlx_qnext.util.files import read_user_text
from tests.support import vision
from tests.support.documents import pdf
from tests.support.terminal import COMMAND, in_process, say


def chat_with(engine, **options):
    chat = Chat(engine, keeps_journal=False)
    chat.conversation.options = {"temperature": 0, "max_tokens": 1, **options}
    return chat


@pytest.fixture
def chat(demo):
    return chat_with(demo)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return qn.load(vision.write(tmp_path_factory.mktemp("vision")), speculate=False)


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "my app"
    tree = {
        ".git/HEAD": "ref",
        ".gitignore": "\ufeff*.log\r\nbuild/\r\n!keep.log\r\n",
        ".env": "secret",
        "a.py": "A",
        "keep.log": "K",
        "run.log": "ignored",
        "build/out.py": "built",
        "src/.gitignore": "local.py",
        "src/[id]/c.md": "C",
        "src/b.py": "B",
        "src/debug.log": "ignored",
        "src/local.py": "ignored",
        "src/logo.png": "\0\0\0\0",
    }
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    (root / "src/loop").symlink_to(root)
    (root / "link.py").symlink_to(root / ".env")
    monkeypatch.chdir(root)
    return root


def listing(*pairs):
    return "".join(f"{name}:\n```\n{text}\n```\n\n" for name, text in pairs)


def scan(path, *colours):
    pages = [Image.new("RGB", (60, 80), colour) for colour in colours]
    pages[0].save(path, save_all=True, append_images=pages[1:])
    return path


@pytest.mark.parametrize(
    ("typed", "attached"),
    [
        ("a.py", {"a.py": "A"}),
        ("run.log", {"run.log": "ignored"}),
        ("build", {"build/out.py": "built"}),
        ("src", {"src/[id]/c.md": "C", "src/b.py": "B"}),
        ("*.log", {"my app/keep.log": "K"}),
        ("../my app/**/*.py", {"my app/a.py": "A", "my app/src/b.py": "B"}),
        ("src/[id]/*.{md,txt}", {"[id]/c.md": "C"}),
        ("'../my app/src/?.py'", {"src/b.py": "B"}),
    ],
)
def test_a_path_and_a_question(chat, project, typed, attached, capsys):
    text = listing(*attached.items())
    assert say(chat, f"/file {typed} Is *this* a.py?")[0] == f"{text}Is *this* a.py?"
    report = capsys.readouterr().err
    assert f"{len(chat.engine.tokenizer.encode(text))} tokens) goes with this" in report
    assert ("Left out, with no readable text: logo.png." in report) == (typed == "src")


def test_the_longest_path_that_exists_wins(chat, project):
    (project / "a.py explain").write_text("long")
    assert say(chat, "/file a.py explain this")[0] == listing(("a.py explain", "long")) + "this"


def test_gitignore_holds_without_a_repository(chat, project):
    (project / ".git/HEAD").unlink(), (project / ".git").rmdir()
    (project.parent / ".gitignore").write_text("*")
    text = say(chat, "/file . Why?")[0]
    assert "my app/src/b.py" in text and "ignored" not in text and "secret" not in text


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("typo.txt what is this?", r"typo\.txt: No such file"),
        ("*.rs", "No file was found"),
        ("src/*.png", "readable text"),
        ("{1..99999}", "too many alternatives"),
        ("/dev/null", "a device"),
        (".", "too many files"),
    ],
)
def test_a_refusal_gives_the_line_back(chat, project, monkeypatch, typed, cause):
    monkeypatch.setattr(folders, "MOST_FILES", 3)
    with pytest.raises(qn.QNextError, match=cause):
        obey(chat, f"/file {typed}")
    assert (chat.draft, chat.conversation.attachments) == (f"/file {typed}", [])


def test_a_path_in_a_message_is_attached_only_if_the_user_agrees(chat, project):
    line, asked = f"Is {project}/a.py, like {project}/src/b.py, short?", []
    assert say(chat, line)[0] == line  # With piped input there is nobody to ask.
    chat.confirm = lambda *question: asked.append(question) or len(asked) > 1
    assert say(chat, "/clear", line)[0] == line
    both = listing(("a.py", "A"), ("b.py", "B"))
    assert say(chat, "/clear", line)[0] == f"{both}Is a.py, like b.py, short?"
    dragged = f"{project}/src/b.py ".replace("my app", "my\\ app")
    assert say(chat, "/clear", dragged, "Why?")[0] == listing(("b.py", "B")) + "Why?"
    for text in ("a / b", f"`{project}/a.py`", f"{project}/gone.py", "Is /dev/null empty?"):
        assert say(chat, "/clear", text)[0] == text
    assert [default for _, default in asked] == [False, False, True]
    assert asked[2][0].startswith("Attach b.py (") and "tokens" in asked[2][0]


def test_a_pdf_is_read_whatever_its_name(chat, tmp_path):
    (tmp_path / "report").write_bytes(pdf("Sales rose.", "It is well-) Tj 0 -14 Td (known."))
    pages = ("report, page 1 of 2", "Sales rose."), ("report, page 2 of 2", "It is well-\nknown.")
    assert say(chat, f"/file {tmp_path}/report Why?")[0] == listing(*pages) + "Why?"
    (tmp_path / "report").write_bytes(pdf("Sales rose.")[:60])
    with pytest.raises(qn.QNextError, match="report is damaged"):
        obey(chat, f"/file {tmp_path}/report")


def test_scanned_pages_go_to_the_tower(chat, seeing, tmp_path):
    line = f"/file {scan(tmp_path / 'scan.pdf', 'red', 'blue')} What?"
    with pytest.raises(qn.QNextError, match="no vision tower"):
        obey(chat, line)
    say(chat := chat_with(seeing, max_pixels=1200), line)
    parts = chat.conversation.messages[0]["content"]
    assert [part["text"] for part in parts[::2]] == [
        *("scan.pdf, page 1 of 2:\n", "scan.pdf, page 2 of 2:\n", "What?")
    ]
    red, blue = (Image.open(open_data_url(part["image"])) for part in parts[1::2])
    assert red.size == (30, 40)
    assert red.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)
    assert blue.getpixel((9, 9)) == pytest.approx((0, 0, 255), abs=4)


def test_a_long_scan_is_refused_after_one_page_is_drawn(seeing, tmp_path, monkeypatch):
    drawn, render = [], files.render_page
    monkeypatch.setattr(files, "render_page", lambda *page: drawn.append(page) or render(*page))
    with pytest.raises(qn.QNextError, match="fewer scanned pages"):
        obey(chat_with(seeing, max_pixels=4096), f"/file {scan(tmp_path / 's.pdf', *['red'] * 12)}")
    assert len(drawn) == 1


def test_a_photo_that_is_scaled_down_says_so(seeing, tmp_path, capsys):
    vision.picture(64, 32).save(photo := tmp_path / "a.png")
    say(chat_with(seeing, max_pixels=2048), f"/file {photo}")
    assert "scaled" not in capsys.readouterr().err
    say(chat_with(seeing, max_pixels=512), f"/file {photo}")
    assert "a.png (10 tokens) goes with your next message. It is scaled down to 32 x 16" in (
        capsys.readouterr().err
    )


def test_a_text_that_cannot_fit_is_not_tokenized_whole(chat, tmp_path, monkeypatch):
    (tmp_path / "big").write_text("%" * 5_000_000)
    sizes, encode = [], chat.engine.tokenizer.encode
    monkeypatch.setattr(
        chat.engine.tokenizer, "encode", lambda x: sizes.append(len(x)) or encode(x)
    )
    with pytest.raises(qn.QNextError, match="big takes at least"):
        obey(chat, f"/file {tmp_path}/big")
    assert 0 < sum(sizes) < 100_000


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf_16_be", "utf_16_le", "cp932"])
def test_the_start_of_a_huge_text_wherever_it_is_cut(tmp_path, encoding):
    text = "今日は良い天気ですね。 散歩に行きましょう。\n" * 100
    with (file := tmp_path / "text").open("wb") as writing:
        writing.write(text.encode(encoding))
        writing.truncate(500_000_000)
    for most in range(1000, 1003):
        start = read_user_text(file, most)
        assert len(start) > 300 and text.startswith(start)
    tracemalloc.start()
    read_user_text(file, 1000)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 10**7


def test_generate(demo, project, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    (project / "r.pdf").write_bytes(pdf("Up."))
    text = listing(("r.pdf, page 1 of 1", "Up."), ("my app/a.py", "A")) + "Hi"
    expected = demo.chat([{"role": "user", "content": text}], temperature=0, max_tokens=3)
    flags = "--file r.pdf --file *.py --json --temperature 0 --max-tokens 3 --dtype float32"
    _, out, error = in_process(capsys, "generate", "demo", "Hi", *flags.split())
    reply = json.loads(out)
    assert reply["tokens"] == expected.tokens and "Attached r.pdf (" in error
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
    code, _, error = in_process(capsys, "generate", project / "no model", "--file", "typo.txt")
    assert code == 1 and "typo.txt" in error


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_one_line():
    with Path("/dev/full").open("w") as full:
        command = [*COMMAND, "generate", "demo", "Hi", "--json", "--max-tokens", "1"]
        done = subprocess.run(command, input="", stdout=full, stderr=subprocess.PIPE, text=True)
    _, error = done.stderr.splitlines()  # The first says that demo is a toy.
    assert done.returncode == 1 and error.startswith("Error:") and "No space" in error


def test_an_export_has_the_tool_calls(chat, tmp_path):
    reply = qn.Reply(
        "", "", [qn.ToolCall("id", "shell", {"command": "ls é"})], [], None, qn.Usage(1)
    )
    chat.conversation.answer(chat.conversation.asking("List"), reply)
    say(chat, f"/export {tmp_path}/c.md")
    assert 'shell({"command": "ls é"})' in (tmp_path / "c.md").read_text()


@pytest.mark.parametrize("typed", [".", "src", "src/*.log"])
def test_rules_that_would_be_cut_short_are_refused(chat, project, typed):
    (project / ".gitignore").write_bytes("# Journaux générés\n*.log\n".encode("cp1252"))
    with pytest.raises(qn.QNextError, match=r"\.gitignore cannot be read as UTF-8"):
        obey(chat, f"/file {typed}")


def test_a_lone_carriage_return_ends_no_rule_as_in_git(project):
    (project / ".gitignore").write_bytes(b"run.log\ra.py\r\nkeep.log\r\n")
    assert [file.name for file in folders.files_at(Path("*"))[1]] == ["a.py", "run.log"]
