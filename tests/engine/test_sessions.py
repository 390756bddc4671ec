"""Sessions on disk: resumed without a prefill, and never with the wrong state."""

import hashlib
import json
import os
import shutil
import stat

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mlx_qnext as qn
from tests.support import (
    answer,
    assert_close,
    chat_like_cold,
    spied,
    tiny,
    user,
)

NEXT = user("What is my name?")


def talk(engine, path, **options):
    messages = []
    for text in ("My name is Ada.", "Hi"):
        messages.append(user(text))
        messages.append(answer(engine.chat(messages, temperature=0, max_tokens=30, **options)))
    engine.save_session(path, messages, **options)
    return messages


@pytest.fixture
def saved(tmp_path, demo):
    return tmp_path / "s.json", tmp_path / "s.state.safetensors", talk(demo, tmp_path / "s")


@pytest.mark.parametrize("options", [{}, {"thinking": False}, {"preserve_thinking": True}])
@pytest.mark.parametrize("kv_bits", [None, 4])
@pytest.mark.thinned(10)
def test_a_new_engine_goes_on_as_the_old_one_would(tmp_path, options, kv_bits):
    old, new = (spied("demo", kv_bits=kv_bits, speculate=False) for _ in range(2))
    messages = talk(old, tmp_path / "deep" / "s", **options)
    loading = {"dtype": "float32"} | ({"kv_bits": 4} if kv_bits else {})
    expected = qn.Session(messages, options, "demo", loading)
    assert new.load_session(tmp_path / "deep" / "s.json") == expected
    for asked in ([*messages, NEXT], [*messages[:-2], NEXT]):
        old.model.reset(), new.model.reset()
        stayed, resumed = (
            e.chat(asked, temperature=0, max_tokens=30, **options) for e in (old, new)
        )
        assert_close(new.model.first_logits, old.model.first_logits)
        assert resumed == stayed and "Ada" in resumed.text and resumed.usage.cached_tokens > 20


def test_the_files_are_private_versioned_and_standard(saved):
    file, state, messages = saved
    assert {stat.S_IMODE(each.stat().st_mode) for each in (file, state)} == {0o600}
    document = {"mlx_qnext_session": 1, "messages": messages, "options": {}, "model": "demo"}
    assert json.loads(file.read_text()) == document | {"loading": {"dtype": "float32"}}
    with safe_open(state, "numpy") as tensors:
        assert json.loads(tensors.metadata()["tree"])["mlx_qnext_session"] == 2
        keys_values = tensors.get_tensor("caches.buffers.layers.3.self_attn.kv.arrays.0")
        assert keys_values.shape[2] == len(tensors.get_tensor("tokens"))


def test_a_session_of_format_1_still_opens_whole():
    engine = qn.load("demo", dtype="float32")
    session = engine.load_session(tiny.REFERENCES.parent / "sessions" / "format-1.json")
    reply = engine.chat([*session.messages, NEXT], temperature=0, max_tokens=30)
    assert "Ada" in reply.text and reply.usage.cached_tokens > 30


@pytest.mark.lengthy
def test_format_1_opens_with_its_state_when_photos_overflowed_its_header(tmp_path):
    file = shutil.copytree(tiny.REFERENCES.parent / "sessions", tmp_path / "s") / "format-1.json"
    data = (state := file.with_suffix(".state.safetensors")).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    data = (10**8).to_bytes(8, "little") + data[8:end].ljust(10**8) + data[end:-32]
    state.write_bytes(data + hashlib.sha256(data).digest())
    engine = qn.load("demo", dtype="float32")
    messages = engine.load_session(file).messages
    reply = engine.chat([*messages, NEXT], temperature=0, max_tokens=30)
    assert "Ada" in reply.text and reply.usage.cached_tokens > 30
    file.write_text("{")
    with pytest.warns(qn.SessionWarning, match="those of its state file"):
        assert engine.load_session(file).messages == messages


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.unlink(),
        lambda state: state.write_bytes(b""),
        lambda state: state.write_bytes(state.read_bytes()[:-1]),
        lambda state: flip(state, 40),
        lambda state: flip(state, -5000),
        lambda state: (state.unlink(), state.mkdir()),
    ],
)
@pytest.mark.thinned(6)
def test_damaged_state_is_never_used(saved, damage):
    (file, state, messages), engine = saved, qn.load("demo", dtype="float32")
    damage(state)
    with pytest.warns(qn.SessionWarning, match="read again"):
        assert engine.load_session(file).messages == messages
    reply = engine.chat([*messages, NEXT], temperature=0, max_tokens=30)
    assert "Ada" in reply.text and reply.usage.cached_tokens == 0


@pytest.mark.parametrize(
    "change", ["one weight", "signs", "config", "bits", "dtype", "kv_bits", None]
)
@pytest.mark.thinned(9)
def test_state_from_another_model_is_never_used(tiny_folder, tmp_path, change, recwarn):
    messages = talk(qn.load(tiny_folder("dense")), tmp_path / "s")
    folder = shutil.copytree(tiny_folder("dense"), tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    matrix = tensors["model.language_model.layers.1.mlp.up_proj.weight"]
    matrix[7, 3] += 1e-3 * (change == "one weight")
    matrix *= -1 if change == "signs" else 1
    save_file(tensors, folder / "model.safetensors")
    if change == "config":
        config = folder / "config.json"
        config.write_text(config.read_text().replace("100.0", "101.0"))
    folder = qn.convert(folder, tmp_path / "8bit", bits=8) if change == "bits" else folder
    options = {"dtype": {"dtype": "float16"}, "kv_bits": {"kv_bits": 8}}.get(change, {})
    engine = qn.load(folder, **options)
    assert engine.load_session(tmp_path / "s").messages == messages
    assert ["another model" in str(w.message) for w in recwarn] == [True] * bool(change)
    assert (engine.snapshot_bytes == 0) == bool(change)


def test_damaged_messages_come_from_the_copy_beside_the_state(saved, demo):
    file, state, messages = saved
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.warns(qn.SessionWarning, match="damaged"):
        assert demo.load_session(file).messages == messages
    state.unlink()
    with pytest.raises(qn.QNextError, match="damaged"):
        demo.load_session(file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.thinned(2)
def test_an_edited_session_uses_only_the_state_that_still_holds(saved, encoding):
    file, engine = saved[0], spied("demo")
    file.write_text(file.read_text().replace("Ada", "Sam"), encoding=encoding, newline="\r\n")
    asked = [*engine.load_session(file).messages, NEXT]
    assert "Sam" in chat_like_cold(engine, spied("demo"), asked, 30).text


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"mlx_qnext_session": 2}, "newer"),
        ({"messages": []}, "not a session"),
        ([], "not a session"),
        ({"mlx_qnext_session": 1, "messages": [3]}, "no known role"),
        ({"mlx_qnext_session": 1, "messages": [], "options": 3}, "not a session"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, demo, document, words):
    (tmp_path / "s.json").write_text(json.dumps(document))
    with pytest.raises(qn.QNextError, match=words):
        demo.load_session(tmp_path / "s.json")


def test_a_failed_save_loses_nothing(saved, demo, monkeypatch):
    file, _, messages = saved
    (file.parent / "config.json").write_text("{}")
    before = {each: each.read_bytes() for each in file.parent.iterdir()}
    for arguments in ((file.parent / "config", messages), (file, {"a": 1}), (file, [{}])):
        with pytest.raises(qn.QNextError):
            demo.save_session(*arguments)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(qn.QNextError, match="No space"):
        demo.save_session(file, messages[:2])
    assert {each: each.read_bytes() for each in file.parent.iterdir()} == before
