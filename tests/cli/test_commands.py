"""The commands as processes: their output, their input and their errors."""

import io
import json
import sys

import pytest

from mlx_qnext.cli import terminal
from tests.support.paths import ROOT
from tests.support.terminal import Terminal, cli


def test_generate_prints_the_answer_alone_and_the_rest_on_standard_error(demo):
    expected = demo.chat([{"role": "user", "content": "What is 23 + 45?"}], temperature=0)
    code, out, err = cli("generate", "demo", "What is 23 + 45?", "--temperature", 0)
    assert (code, out) == (0, expected.text + "\n")
    assert expected.reasoning in err and "tok/s" in err and "toy" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.thinned(3)
def test_generate_reads_standard_input_and_prints_json(demo, encoding):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé"}]
    expected = demo.chat(messages, thinking=False, max_tokens=3, seed=4)
    flags = [
        "--json",
        "--no-think",
        "--max-tokens",
        "3",
        "--seed",
        "4",
        "--dtype",
        "float32",
        "--system",
    ]
    _, out, _ = cli("generate", "demo", *flags, "Be brief.", piped="Hé\r\n".encode(encoding))
    reply = json.loads(out)
    assert (reply["text"], reply["tokens"]) == (expected.text, expected.tokens)
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


@pytest.mark.parametrize(
    ("arguments", "piped", "words"),
    [
        (["generate", "demo", ""], b"", "empty"),
        (["generate", "demo"], b"\x89PNG\0", "UTF-8"),
        (["generate", "nowhere", "Hi"], b"", "no folder nowhere"),
        (["chat", "nowhere"], b"Hi\n", "no folder nowhere"),
        (["chat", "--resume"], b"", "no chat to resume"),
        (["chat", "demo", "--kv-bits", "3"], b"", "8 or 4"),
        (["chat", "demo", "--top-p", "2"], b"", "top_p"),
        (["convert", "demo", "out", "--bits", "7"], b"", "bits must be"),
        (["convert", "demo", "out", "--bits", "4", "--no-quantize"], b"", "contradict"),
    ],
)
@pytest.mark.thinned(6)
def test_an_error_has_no_traceback(arguments, piped, words):
    code, out, err = cli(*arguments, piped=piped)
    assert (code, out) == (1, "")
    assert words in err and "Traceback" not in err


@pytest.mark.lengthy
def test_the_convert_script_and_a_piped_chat(tmp_path):
    script = [sys.executable, ROOT / "scripts" / "convert.py"]
    assert cli("demo", tmp_path / "out", "--bits", 6, command=script)[:2] == (0, "")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["quantization"]["bits"] == 6
    lines = b"My name is Ada.\n\nWhat is my name?\n/clear\nWhat is my name?\n"
    _, out, err = cli("chat", tmp_path / "out", "--temperature", 0, piped=lines)
    assert "\x1b" not in out + err and not list(tmp_path.rglob("sessions"))
    assert ["Ada" in line for line in out.splitlines()] == [True, True, False]


def test_control_characters_never_reach_a_terminal():
    screen, pipe = Terminal(), io.StringIO()
    for stream in (screen, pipe):
        terminal.write(stream, "a\x1b[2J\x9b\tb\n")
    assert (screen.getvalue(), pipe.getvalue()) == ("a\ufffd[2J\ufffd\tb\n",) * 2
