"""The commands, the chat's slash commands and the scripts. A later release may add to them."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest
from PIL import Image

import mlx_qnext as qn

from . import probes
from .probes import MODELS, ROOT, recorded, run

HYBRID = MODELS / "hybrid-4bit"
SLASH_COMMANDS = """/help /system /think /set /retry /edit /undo /trim /clear /file /image /video
    /save /load /sessions /export /exit"""
SETTINGS = """max_tokens stop thinking thinking_budget reasoning_effort preserve_thinking
    max_pixels temperature top_k top_p min_p presence_penalty frequency_penalty repetition_penalty
    seed"""
# In a piped chat any error ends the run with status 1, as the last line would if it were read.
CHAT = """/help
/set
/set max_tokens 1
/set temperature 0.7
/set temperature default
/system Be brief.
/system
/system off
/think
/think on
/think hide
/think show
/think off
One
/retry
/edit Two
/edit
Three
Four
/undo
/export three.json
/file notes.txt
Five
/trim 1
/export five.md
/save kept
/save kept --force
/trim
/clear
/image still.png
/video moving.gif When?
/export pictures.json
/sessions
/load kept
/export loaded.json
/exit
/unknown
"""


def asked(file):
    messages = json.loads(file.read_text())["messages"]
    return [message["content"] for message in messages if message["role"] == "user"]


def missing_keys(report, name):
    return set(recorded("reports")[name]) - probes.keys(report)


@pytest.mark.lengthy
def test_flags(tmp_path):
    before = recorded("flags")
    with ThreadPoolExecutor(2) as pool:
        now = dict(zip(before, pool.map(partial(probes.flags, tmp_path), before), strict=True))
    assert not [(name, flag) for name in before for flag in before[name] if flag not in now[name]]


def test_version(tmp_path):
    assert run(tmp_path, "--version").stdout.split() == ["mlx-qnext", qn.__version__]


@pytest.mark.lengthy
def test_an_error_has_status_1_and_a_wrong_flag_2(tmp_path):
    assert not run(tmp_path, "generate", "./missing", "Hi", status=1).stdout
    assert not run(tmp_path, "generate", "--unknown", status=2).stdout


def test_generate(tmp_path):
    report = probes.generate_report(tmp_path)
    assert not missing_keys(report, "generate") and "68" in report["text"]


def test_eval(tmp_path):
    assert not missing_keys(probes.eval_report(tmp_path), "eval")


def test_doctor(tmp_path):
    assert run(tmp_path, "doctor", HYBRID).stdout


@pytest.mark.lengthy
@pytest.mark.parametrize("workload", probes.BENCH_FLAGS)
def test_bench(tmp_path, workload):
    if workload == "most" and not find_spec("mlx_vlm"):
        pytest.skip("--picture compares with mlx-vlm")
    report = probes.bench_report(tmp_path, workload)
    assert report["version"] == 1 and not missing_keys(report, f"bench, {workload}")


def test_slash_commands(tmp_path):
    (tmp_path / "notes.txt").write_text("A note.")
    red, *others = (Image.new("RGB", (16, 16), x) for x in ("red", "green", "blue", "white"))
    red.save(tmp_path / "still.png")
    red.save(tmp_path / "moving.gif", save_all=True, append_images=others, duration=500)
    words = set(re.findall(r"/?\w+", run(tmp_path, "chat", HYBRID, "--save", typed=CHAT).stdout))
    assert {*SLASH_COMMANDS.split(), *SETTINGS.split(), "kept"} <= words
    assert asked(tmp_path / "three.json") == ["Three"]
    assert "Five" in (tmp_path / "five.md").read_text()
    (parts,) = asked(tmp_path / "pictures.json")
    assert {"image", "video"} <= {part["type"].removesuffix("_url") for part in parts}
    (question,) = asked(tmp_path / "loaded.json")
    assert "A note." in str(question) and "Five" in str(question)
    assert (tmp_path / "state" / "mlx-qnext" / "sessions" / "kept.json").exists()


def test_a_released_chat_resumes_with_its_model_and_settings(tmp_path):
    probes.cache_model("hybrid-4bit", tmp_path / "hub")
    saved = probes.unpack("hybrid-kv8-finished", tmp_path / "state" / "mlx-qnext" / "sessions")
    before = asked(saved.with_suffix(".json"))
    result = run(tmp_path, "chat", "--resume", typed="So?\n/export now.json\n/quit\n/unknown\n")
    assert "Warning" not in result.stderr
    assert asked(tmp_path / "now.json") == [*before, "So?"]


@pytest.mark.parametrize(
    "name",
    ["convert", "bench_convert", "check_server", "make_adapters", "make_references", "train_demo"],
)
def test_documented_scripts_exist(name):
    assert (ROOT / "scripts" / f"{name}.py").is_file()


def test_the_convert_script_writes_format_1(tmp_path):
    script = [sys.executable, ROOT / "scripts" / "convert.py"]
    run(tmp_path, "demo", "small", "--bits", "8", "--group-size", "32", program=script)
    config = json.loads((tmp_path / "small" / "config.json").read_text())
    assert config["mlx_qnext"]["format"] == 1
    assert (config["quantization"]["bits"], config["quantization"]["group_size"]) == (8, 32)
    assert (tmp_path / "small" / "mtp.safetensors").exists()
