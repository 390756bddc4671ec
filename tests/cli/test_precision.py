"""float16 on the chips that emulate bfloat16."""

import io
import json
import shutil
import signal
import sys

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.cli import precision, serve
from mlx_qnext.cli.options import LoadFlags, ReplyFlags
from mlx_qnext.cli.repl import saved_chats
from mlx_qnext.cli.repl.chat import Chat
from tests.support.chips import M1, M4_MAX, M5
from tests.support.terminal import in_process, say

SHORT = ["--no-think", "--temperature", 0, "--max-tokens", 8, "--no-speculate"]


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return qn.convert("demo", tmp_path_factory.mktemp("precision") / "demo", bits=8)


@pytest.fixture(scope="module")
def overflowing(quantized, tmp_path_factory):
    """The same model, but its first MLP's activations are too large for float16."""
    folder = shutil.copytree(quantized, tmp_path_factory.mktemp("precision") / "overflowing")
    (file,) = [x for x in folder.glob("model*.safetensors") if "mtp" not in x.name]
    tensors = mx.load(quantized / file.name)
    for matrix, factor in (("up_proj", 2.0**22), ("down_proj", 2.0**-22)):
        for part in ("scales", "biases"):
            tensors[f"language_model.model.layers.0.mlp.shared_expert.{matrix}.{part}"] *= factor
    mx.save_safetensors(file, tensors, {"format": "mlx"})
    return folder


@pytest.fixture
def on(monkeypatch):
    return lambda chip: monkeypatch.setattr(precision, "this_chip", lambda: chip)


@pytest.fixture
def chat(capsys, monkeypatch):
    """Runs the command on piped lines. -> its exit status, output and notices."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(lines, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
        return in_process(capsys, "chat", *arguments, "--save", *SHORT)

    return run


def saved():
    session = json.loads(saved_chats.latest().read_text())
    return session["loading"].get("dtype"), [x["content"] for x in session["messages"]]


def test_only_a_quantized_qwen3_5_in_bfloat16_on_an_old_chip_prefers_it(
    quantized, tiny_folder, tmp_path, on
):
    for chip in (M4_MAX, M5, M1):
        on(chip)
        assert precision.prefers_float16(quantized) == (chip is M1)
    others = [
        "demo",
        qn.convert("demo", tmp_path / "float16", dtype="float16"),
        qn.convert(tiny_folder("llama"), tmp_path / "llama", group_size=32, dtype="bfloat16"),
    ]
    assert not any(map(precision.prefers_float16, others))
    assert qn.load(quantized).model.dtype == mx.bfloat16


@pytest.mark.parametrize(("first", "then", "dtype"), [(M1, M5, "float16"), (M5, M1, None)])
@pytest.mark.thinned(2)
def test_a_saved_chat_keeps_its_type_and_its_state(quantized, on, chat, first, then, dtype):
    on(first)
    assert ("runs in float16" in chat("My name is Ada.", quantized)[2]) == (first is M1)
    on(then)
    for model in ([], [quantized]):
        code, _, notices = chat("What is my name?", *model, "--resume")
        assert code == 0 and "Warning" not in notices and "reused 0/" not in notices
        assert saved()[0] == dtype and "Ada" in saved()[1][-1]


@pytest.mark.lengthy
def test_loading_a_session_changes_to_its_type(quantized, on, chat):
    on(M5)
    chat("My name is Ada.\n/save old", quantized)
    on(M1)
    _, output, notices = chat("/load old\nWhat is my name?", quantized)
    assert "Ada" in output and "Warning" not in notices and "reused 0/" not in notices
    assert saved()[0] is None


def test_after_an_overflow_the_chat_goes_on_in_bfloat16(overflowing, on, chat):
    on(M1)
    code, _, notices = chat("/system Be brief.\nMy name is Ada.\nWhat is my name?", overflowing)
    assert code == 0 and notices.count("float16 overflowed, so") == 1
    dtype, said = saved()
    assert dtype == "bfloat16" and len(said) == 5 and "Ada" in said[-1]


def test_a_type_that_was_asked_for_is_not_changed(overflowing, on, chat):
    on(M1)
    code, _, notices = chat("Hi", overflowing, "--dtype", "float16")
    assert code == 1 and "not a number" in notices and "loaded again" not in notices


@pytest.mark.lengthy
def test_an_interrupted_reload_loses_nothing(overflowing):
    attempts = []

    def reload(dtype):
        attempts.append(dtype)
        if len(attempts) == 1:
            raise KeyboardInterrupt
        return qn.load(overflowing, dtype=dtype)

    talk = Chat(qn.load(overflowing, dtype="float16"), True, reload)
    talk.conversation.options = {"temperature": 0, "thinking": False, "max_tokens": 8}
    earlier = ["My name is Ada.", "Noted, your name is Ada."]
    roles = zip(("user", "assistant"), earlier, strict=True)
    talk.conversation.messages = [{"role": role, "content": text} for role, text in roles]
    with pytest.raises(KeyboardInterrupt):
        say(talk, "What is my name?")
    assert saved() == ("bfloat16", earlier)
    assert "Ada" in say(talk, "/retry")[3] and attempts == ["bfloat16"] * 2


@pytest.mark.parametrize(
    ("chip", "dtype", "advises"), [(M1, None, True), (M1, "float16", False), (M4_MAX, None, False)]
)
def test_serve_and_doctor_advise_the_flag(quantized, on, capsys, monkeypatch, chip, dtype, advises):
    on(chip)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    flags = ReplyFlags({each.name: None for each in ReplyFlags.parameters})
    with serve.running([str(quantized)], flags, LoadFlags(dtype=dtype)):
        assert ("--dtype float16" in capsys.readouterr().err) == advises
    report = in_process(capsys, "doctor", quantized, *(["--dtype", dtype] if dtype else []))[1]
    assert ("--dtype float16" in report) == advises
