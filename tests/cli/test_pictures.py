"""Images and video in the chat and in `generate`."""

import json
import shlex

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

import mlx_qnext as qn
from mlx_qnext.cli.repl import saved_chats
from mlx_qnext.cli.repl.attachments import dragged, path_and_question
from mlx_qnext.cli.repl.chat import Chat
from mlx_qnext.cli.repl.commands import obey
from mlx_qnext.cli.repl.editor import CommandCompleter
from tests.support import vision
from tests.support.media import film, noise, saved
from tests.support.terminal import cli, say

OPTIONS = {"temperature": 0, "max_tokens": 2, "thinking": False, "max_pixels": 512}
SCREENSHOT = "Ada's Screenshot (2) at 9.41.00\u202fAM.PNG"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.write(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def engine(folder):
    return qn.load(folder, dtype="float32", speculate=False)


@pytest.fixture
def chat(engine):
    chat = Chat(engine, keeps_journal=True)
    chat.conversation.options = dict(OPTIONS)
    return chat


@pytest.fixture
def photo(tmp_path):
    return saved(noise(64, 32), tmp_path / "a cat.png")


def escaped(path):
    return "".join(f"\\{c}" if c in " '()" else c for c in str(path))


@pytest.mark.parametrize(
    "spell",
    [
        *(str, escaped, '"{}"'.format, lambda path: shlex.quote(str(path))),
        *(lambda path: path.as_uri(), lambda path: f"~/{path.name}"),
    ],
)
def test_paths_as_terminals_and_people_write_them(tmp_path, monkeypatch, spell):
    monkeypatch.setenv("HOME", str(tmp_path))
    (image := tmp_path / SCREENSHOT).touch()
    (video := tmp_path / "é 1.mov").touch()
    (tmp_path / "é").touch()
    both = [("image", image), ("video", video)]
    assert dragged(f"{spell(image)} {spell(video)} \nWhat's this?") == (both, "What's this?")
    sentence = "Isn't {}, say, in {}?"
    assert dragged(sentence.format(spell(image), spell(video))) == (
        both,
        sentence.format(image.name, video.name),
    )
    assert path_and_question(f"{spell(image)}  What's this?") == (image, "What's this?")
    assert path_and_question(spell(video)) == (video, "")


def test_other_paths_stay_text(photo, monkeypatch):
    monkeypatch.chdir(photo.parent)
    (photo.parent / "folder.png").mkdir()
    (photo.parent / "notes.txt").touch()
    others = [
        f"{photo.parent}/{name}" for name in ("gone.png", "folder.png", "notes.txt", "\0.png")
    ]
    for text in [*others, f"`{photo}`", photo.name, f"{photo}.bak", "/x" * 999 + ".png", " a "]:
        assert dragged(text) == ([], text)


def test_every_way_in_asks_the_same(chat, engine, photo, capsys):
    parts = [{"type": "image", "image": photo}, {"type": "text", "text": "What?"}]
    expected = engine.chat([{"role": "user", "content": parts}], **OPTIONS)
    for lines in [
        [f"/image {photo} What?"],
        [f"/image {photo}", "What?"],
        [f"{escaped(photo)} What?"],
        [f"'{photo}' ", "What?"],
    ]:
        assert say(chat, "/clear", *lines) == ["[image: a cat.png]\nWhat?", expected.text]
        assert f"context {expected.usage.prompt_tokens + 2}/" in capsys.readouterr().err


def test_commands_keep_an_image_that_has_vanished(chat, photo, tmp_path, capsys):
    say(chat, f"/image {photo}")
    photo.unlink()
    say(chat, "What?", "/retry", "/edit")
    assert chat.draft == "What?"
    said = say(chat, "Who?", "Why?", "/save one", "/system Hi", "/trim 1", "/undo", "/load one")
    assert said[::2] == ["[image: a cat.png]\nWho?", "Why?"]
    say(chat, "/retry", "/sessions", f"/export {tmp_path}/a.md")
    shown, exported = capsys.readouterr(), (tmp_path / "a.md").read_text()
    assert "Who? [image: a cat.png]" in shown.out and "Warning" not in shown.err
    assert "[image: a cat.png]" in exported and "base64" not in exported
    chat.close()
    (resumed := Chat(chat.engine, keeps_journal=False)).load(saved_chats.latest())
    assert say(resumed, "/retry") == said


def test_a_chat_goes_on_without_a_video_that_is_gone(chat, tmp_path, capsys):
    video = film(tmp_path / "a.mp4", range(4))
    say(chat, f"/video {video} What?")
    video.rename(tmp_path / "moved")
    say(chat, "Why?", "/save one", "/load one")
    assert "a.mp4 is gone" in capsys.readouterr().err
    (tmp_path / "moved").rename(video)
    assert say(chat, "/retry")[::2] == ["[video: a.mp4]\nWhat?", "Why?"]
    assert "is gone" not in capsys.readouterr().err


def test_a_session_from_python(chat, engine, photo):
    parts = [
        {"type": "text", "text": "What?"},
        {"type": "image_url", "image_url": {"url": str(photo)}},
    ]
    engine.save_session(photo.parent / "s", [{"role": "user", "content": parts}], **OPTIONS)
    said = say(chat, f"/load {photo.parent}/s", "/retry", "/edit Who?")
    assert said[0] == "[image: a cat.png]\nWho?"


def test_an_error_attaches_nothing_and_gives_the_line_back(chat, demo, photo):
    (bad := photo.with_name("bad.png")).write_bytes(photo.read_bytes()[:200])
    for talk, line, cause in [
        (chat, f"'{photo}' {bad} Compare", "bad.png is damaged"),
        (chat, f"/image {photo.parent}/typo.png What's this?", r"typo\.png: No such file"),
        (chat, f"/video {photo} What?", "as an image"),
        (chat, "/image https://example.invalid/a.png What?", "Nothing is fetched"),
        (chat, "/image", "path"),
        (Chat(demo, keeps_journal=False), f"Look at {photo}", "backticks"),
    ]:
        with pytest.raises(qn.QNextError, match=cause):
            obey(talk, line)
        assert (talk.draft, talk.conversation.attachments, say(talk)) == (line, [], [])
    say(chat, "Hi", "/edit")
    with pytest.raises(qn.QNextError):
        obey(chat, f"{bad} What?")
    assert say(chat, f"{photo} What?")[::2] == ["[image: a cat.png]\nWhat?"]


def test_completion(photo):
    typed = Document(f"/image {photo.parent}/a")
    assert [c.text for c in CommandCompleter().get_completions(typed, CompleteEvent())] == [
        " cat.png"
    ]


@pytest.mark.lengthy
def test_generate(engine, folder, photo, tmp_path):
    other, video = saved(noise(20, 50), tmp_path / "b.jpg"), film(tmp_path / "a.mp4", range(4))
    message = vision.asking(vision.image(photo), vision.image(other), vision.video(video), "Hi")
    expected = engine.chat([message], **OPTIONS)
    flags = "--json --no-think --temperature 0 --max-tokens 2 --max-pixels 512 --dtype float32"
    pictures = ["--image", photo, "--video", video, "--image", other]
    reply = json.loads(cli("generate", folder, "Hi", *pictures, *flags.split())[1])
    assert reply["tokens"] == expected.tokens
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens
    code, _, error = cli("generate", tmp_path / "no model", "--image", "typo.png")
    assert code == 1 and "typo.png" in error
