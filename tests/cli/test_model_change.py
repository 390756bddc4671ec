"""`/model`, and what a new chat and a saved one do with photos."""

import base64
import io
import json
import re
import shutil
import sys

import pytest

import mlx_qnext as qn
from mlx_qnext.cli import chat as command
from mlx_qnext.cli.options import LoadFlags
from mlx_qnext.cli.repl import saved_chats
from mlx_qnext.cli.repl.chat import Chat
from mlx_qnext.cli.repl.commands import obey
from tests.support import user, vision
from tests.support.terminal import in_process, say


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.write(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def piped(capsys, monkeypatch):
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)

    def run(lines, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
        code, out, error = in_process(capsys, "chat", *arguments, "--save", "--temperature", 0)
        assert code == 0, error
        return out, error, json.loads(saved_chats.latest().read_text())

    return run


def test_the_conversation_goes_on_with_another_model(piped, folder, demo, tmp_path):
    vision.picture(16, 16).save(photo := tmp_path / "a.png")
    lines = f"/set max_tokens 2\n/image {photo} Hi\n/model demo\n/set max_tokens 9\nMore\n/model\n"
    out, error, saved = piped(lines, folder, "--dtype", "float32", "--no-think")
    assert "cannot see this chat's pictures" in error and "This chat is with demo." in out
    assert (saved["model"], saved["loading"]["dtype"]) == ("demo", "float32")
    first, answer, _, last = saved["messages"]
    assert first["content"][0]["image"].startswith("data:")
    asked = [user("[This image is no longer available.]\nHi"), answer, user("More")]
    expected = demo.chat(asked, temperature=0, max_tokens=9, thinking=False)
    assert last["content"] == expected.text
    assert f"/{expected.usage.prompt_tokens}, context" in error


def test_a_model_that_cannot_load_leaves_the_old_one(folder, tmp_path):
    flags = LoadFlags({each.name: each.default for each in LoadFlags.parameters})
    chat = Chat(first := qn.load("demo"), False, None, command._finder("demo", flags))
    say(chat, "/set temperature 0", "My name is Ada.")
    with pytest.raises(qn.QNextError):
        obey(chat, f"/model {tmp_path}/typo")
    assert chat.engine is first
    (shutil.copytree(folder, tmp_path / "broken") / "tokenizer.json").write_text("{")
    with pytest.raises(qn.QNextError, match="tokenizer"):
        obey(chat, f"/model {tmp_path}/broken")
    assert "Your name is Ada" in say(chat, "What is my name?")[-1]


def test_only_a_new_chat_scales_photos(piped, demo, tmp_path):
    lines = "/set max_tokens 1\nHi\n"
    assert piped(lines, "demo")[2]["options"]["max_pixels"] == 2_097_152
    assert piped(lines, "demo", "--max-pixels", 5)[2]["options"]["max_pixels"] == 5
    demo.save_session(tmp_path / "old.json", [])
    assert "max_pixels" not in piped(lines, "--session", tmp_path / "old.json")[2]["options"]


@pytest.mark.parametrize("crashes", [False, True])
def test_a_photo_is_written_once_and_ends_up_in_the_session(folder, tmp_path, crashes):
    vision.picture(8, 8).save(photo := tmp_path / "a.png")
    photo.write_bytes(original := photo.read_bytes().ljust(200_000, b"\0"))
    chat = Chat(engine := qn.load(folder, speculate=False), keeps_journal=True)
    say(chat, "/set max_tokens 1", f"/image {photo} Hi")
    photo.unlink()
    (copy,) = saved_chats.folder().glob("*.photos/*")
    written = copy.stat().st_ino, copy.stat().st_mtime_ns
    say(chat, "More")
    assert (copy.stat().st_ino, copy.stat().st_mtime_ns) == written
    file = saved_chats.latest()
    assert copy.read_bytes() == original and file.stat().st_size < 2000
    if crashes:
        with pytest.warns(qn.SessionWarning, match="is missing"):
            (resumed := Chat(engine, keeps_journal=True)).load(file)
        assert resumed.conversation.messages == chat.conversation.messages
        say(chat := resumed, "And more")
    chat.close()
    assert not copy.parent.exists()
    saved = engine.load_session(file).messages
    assert saved == chat.conversation.messages
    assert base64.b64decode(saved[0]["content"][0]["image"].partition(",")[2]) == original


@pytest.mark.lengthy
def test_twenty_large_photos_open_with_their_state(folder, tmp_path):
    def photo(seed):
        vision.picture(8, 8, seed).save(png := io.BytesIO(), "PNG")
        data = png.getvalue().ljust(4_000_000, b"\0")
        return vision.image(f"data:image/png;base64,{base64.b64encode(data).decode()}")

    engine, options = qn.load(folder, speculate=False), {"max_tokens": 1, "temperature": 0}
    messages = [vision.asking(*map(photo, range(20)), "Which?")]
    first = engine.chat(messages, **options)
    engine.save_session(file := tmp_path / "photos.json", messages, **options)
    for is_damaged in (False, True):
        engine.clear_snapshots()
        if is_damaged:
            file.write_text("{")
            with pytest.warns(qn.SessionWarning, match=re.escape("those of its state file")):
                session = engine.load_session(file)
        else:
            session = engine.load_session(file)
        assert session.messages == messages
        assert engine.chat(messages, **options).usage.cached_tokens == first.usage.prompt_tokens
