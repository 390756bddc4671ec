"""A model split over several processes, on MLX's ring back end and loopback."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import httpx2
import mlx.core as mx
import pexpect
import pytest

import mlx_qnext as qn
from mlx_qnext.bench.shapes import random_tensors
from tests.support import assert_close, ranks, tiny, tuning, vision

SPLITS = ("pipeline", "tensor")
COMMAND = ["-m", "mlx_qnext"]
GREEDY = ["--no-think", "--temperature", "0", "--dtype", "float32"]
# Its layers outweigh its embedding, and its weights a pass's temporaries.
HEAVY = tiny.CONFIGS["next"] | {
    "hidden_size": 256,
    "num_experts": 32,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 256,
    "quantization": {"bits": 8, "group_size": 32},
}


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("heavy"), HEAVY, {})
    mx.save_safetensors(folder / "model.safetensors", random_tensors(HEAVY))
    return folder


def check(scratch, count, cases, refusals=None, others=None):
    """One job runs them all, since starting it is the slow part."""
    split = {
        f"{name} {split}": case | {"split": split}
        for name, case in cases.items()
        for split in ([case["split"]] if "split" in case else SPLITS)
    }
    found = ranks.outcomes(scratch, count, (refusals or {}) | split | (others or {}))
    for words in refusals or ():
        assert all(words in outcome["error"] for outcome in found[words]), found[words]
    for name, case in cases.items():
        options = {key: case[key] for key in case.keys() - {"split", "script"}}
        alone = qn.load(**options, dtype="float32", speculate=False)
        expected = getattr(ranks, case.get("script", "brief"))(alone)
        for actual, *_ in (found[key] for key in split if key.startswith(f"{name} ")):
            for key in expected.keys() - {"logits"}:
                assert actual[key] == expected[key], (name, key)
            for ours, theirs in zip(actual["logits"], expected["logits"], strict=True):
                assert_close(ours, theirs)
    return found


@pytest.mark.lengthy
def test_two_ranks_give_one_process_s_logits(tmp_path, tiny_folder, shallow_folder, qwen2_folder):
    cases = {
        "turns": {"model": shallow_folder, "script": "turns"},
        "next": {"model": tiny_folder("next_unusual"), "prefill_chunk": 17},
        "moe": {"model": qn.convert(tiny_folder("moe"), tmp_path / "moe", 4, 32)},
        "biases": {"model": tiny_folder("llama_biased")},
        "qwen3": {"model": qn.convert(tiny_folder("qwen3"), tmp_path / "qwen3", 4, 32)},
        "kv": {"model": shallow_folder, "kv_bits": 8},
        "pictures": {"model": vision.write(tmp_path / "seeing"), "script": "sees"},
        "adapted": {"model": "demo", "adapter": tuning.STORED / "peft", "split": "tensor"},
    }
    tensors = tiny.random_tensors(tiny.inventory("next"))
    tensors["model.layers.2.mlp.gate.weight"] += 1e-3
    tuned = tiny.write(tmp_path / "tuned", tiny.CONFIGS["next"], tensors)
    usual = {"model": tiny_folder("next"), "split": "tensor"}
    refusals = {
        "differ in their checkpoint": usual | {"on 1": {"model": tuned}},
        "differ in their kv_bits": usual | {"on 1": {"kv_bits": 8}},
        "differ in their split": usual | {"on 0": {"split": "pipeline"}},
        "There is no folder": usual | {"on 1": {"model": tmp_path / "none"}},
        "the share of rank 1": usual | {"on 1": {"memory": "100KB"}},
        "no 'qwen2' architecture, so this model cannot be split": usual | {"model": qwen2_folder},
        "must be 'pipeline' or 'tensor'": usual | {"split": "both"},
    }
    keeps = usual | {"model": shallow_folder, "script": "keeps", "on 1": {"memory": "500MB"}}
    kept, _ = check(tmp_path, 2, cases, refusals, {"keeps": keeps})["keeps"]
    assert (kept["buffers"], kept["caches"], kept["budget"]) == (1, 0, 500e6)


@pytest.mark.lengthy
def test_residual_streams_and_the_n_gram_table_can_be_split(tmp_path, tiny_folder):
    seeing = vision.write(tmp_path / "seeing", "flash_next")
    cases = {
        "flash": {"model": tiny_folder("flash_next"), "prefill_chunk": 17},
        "tables": {"model": tiny_folder("qwen4_moe"), "split": "pipeline"},  # Each rank has one.
        "pictures": {"model": seeing, "script": "sees", "split": "pipeline"},
    }
    check(tmp_path, 2, cases)


@pytest.mark.lengthy
def test_four_ranks_give_them_from_a_quarter_of_the_weights_each(tmp_path, tiny_folder, heavy):
    coarse = qn.convert(tiny_folder("next"), tmp_path / "coarse", bits=4, group_size=64)
    refusals = {
        "6 GatedDeltaNet value heads": {"model": tiny_folder("dense"), "split": "tensor"},
        "2 quantization groups": {"model": coarse, "split": "tensor"},
    }
    cases = {"heavy": {"model": heavy}, "dense": {"model": tiny_folder("dense_text")}}
    cases["llama"] = {"model": tiny_folder("llama"), "split": "tensor"}  # It has two KV heads.
    found = check(tmp_path, 4, cases, refusals)
    share = (heavy / "model.safetensors").stat().st_size / 4
    for split, layers in (("pipeline", 1), ("tensor", 4)):
        for outcome in found[f"heavy {split}"]:
            # Checking that the ranks have the same files reads a block of every tensor.
            assert outcome["read"] < 1.1 * share + 2.5e6
            # While it loads, a rank also has one layer's matrices from before they are merged.
            assert outcome["peak"] < share * (1.25 + 1 / layers)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("name", "count"),
    [*itertools.product(["next", "dense_text", "moe"], [2, 4]), ("llama", 2), ("qwen3_yarn", 2)],
)
def test_every_architecture_across_turns(tmp_path, tiny_folder, name, count):
    packed = qn.convert(tiny_folder(name), tmp_path / "packed", bits=4, group_size=32)
    models = {"plain": tiny_folder(name), "packed": packed}
    check(tmp_path, count, {key: {"model": x, "script": "turns"} for key, x in models.items()})


def test_a_process_that_is_alone_is_told_of_mlx_launch():
    with pytest.raises(qn.QNextError, match=r"mlx\.launch"):
        qn.load_split("demo", "tensor")


def test_generate_under_mlx_launch(demo):
    launcher = shutil.which("mlx.launch", path=Path(sys.executable).parent)
    port = ranks.two_free_ports()
    launch = [launcher, "--backend", "ring", "-n", "2", "-p", str(port), "--", sys.executable]
    flags = ["generate", "demo", "Hi", "--split", "tensor", "--json", "--max-tokens", "2", *GREEDY]
    result = subprocess.run(
        [*launch, *COMMAND, *flags], input="", capture_output=True, text=True, timeout=120
    )
    expected = demo.chat([ranks.user("Hi")], thinking=False, temperature=0, max_tokens=2)
    assert json.loads(result.stdout)["tokens"] == expected.tokens
    assert result.stderr == "No piped input came within 1 s, so the prompt is the argument.\n"


@pytest.mark.parametrize("ends", [True, pytest.param(False, marks=pytest.mark.lengthy)])
@pytest.mark.lengthy
def test_piped_input_is_used_or_refused(demo, tmp_path, ends):
    flags = ["generate", "demo", "Hi", "--split", "pipeline", "--json", "--max-tokens", "1"]
    with ranks.job(tmp_path, 2, *COMMAND, *flags, *GREEDY) as (leader, _):
        if ends:
            usage = json.loads(leader.communicate("and the rest", timeout=60)[0])["usage"]
            asked = [ranks.user("Hi\n\nand the rest")]
            assert usage["prompt_tokens"] == demo.count_tokens(asked, thinking=False)
        else:
            print("and the rest", file=leader.stdin, flush=True)
            assert leader.wait(30) and "did not end" in leader.stderr.read()


@pytest.mark.lengthy
def test_a_chat_is_saved_and_resumed(tmp_path):
    chat = [*COMMAND, "chat", "demo", "--split", "pipeline", "--max-tokens", "3", *GREEDY]
    for flags in ([], ["--resume"]):
        with ranks.job(tmp_path, 2, *chat, *flags) as (leader, follower):
            reply, notes = leader.communicate("Hi\n", timeout=60)
            assert (leader.returncode, follower.wait(20)) == (0, 0)
        assert reply and "Warning" not in notes
    assert "Turns so far: 1" in notes


def serving(leader):
    return next(filter(None, (re.search(r"http://127\.0\.0\.1:\d+", x) for x in leader.stderr)))[0]


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def assert_failed(process, words="cannot go on with the others"):
    assert process.wait(30) == 1
    errors = process.stderr.read()
    assert words in errors and "Traceback" not in errors


@pytest.mark.lengthy
def test_an_idle_server_rests_and_ends_when_a_rank_dies(tmp_path):
    serve = [*COMMAND, "serve", "demo", "--split", "pipeline", "--port", "0"]
    with ranks.job(tmp_path, 2, *serve) as every:
        request = {"model": "demo", "prompt": "Hi", "max_tokens": 2}
        reply = httpx2.post(f"{serving(every[0])}/v1/completions", json=request, timeout=60)
        assert reply.json()["usage"]["completion_tokens"] == 2
        if sys.platform == "linux":
            before = sum(map(cpu_seconds, every))
            time.sleep(1)
            assert sum(map(cpu_seconds, every)) - before < 0.4
        every[1].kill()
        assert_failed(every[0])


@pytest.mark.parametrize(
    ("split", "count", "victim"),
    [
        ("tensor", 2, 1),
        *(pytest.param("pipeline", 3, n, marks=pytest.mark.lengthy) for n in range(3)),
    ],
)
def test_a_death_in_a_reply_ends_every_rank(tmp_path, split, count, victim):
    program = (
        "import mlx_qnext as qn\n"
        f"if engine := qn.load_split('demo', {split!r}):\n"
        "    for _ in engine.stream([{'role': 'user', 'content': 'Hi'}], logit_bias={50: 100}):\n"
        "        print(flush=True)"
    )
    with ranks.job(tmp_path, count, "-c", program) as every:
        assert every[0].stdout.readline()
        every.pop(victim).kill()
        for process in every:
            assert_failed(process)


@pytest.mark.lengthy
def test_a_chat_that_loses_a_rank_leaves_the_terminal_usable(tmp_path):
    chat = [*COMMAND, "chat", "demo", "--split", "pipeline"]
    first, second = ranks.environments(tmp_path, 2)
    first |= {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with (
        pexpect.spawn(sys.executable, chat, env=first, timeout=60) as leader,
        subprocess.Popen([sys.executable, *chat], env=second) as follower,
    ):
        try:
            leader.expect_exact("\x1b[?2004h")
            assert leader.waitnoecho()
        finally:
            follower.kill()
        leader.expect_exact("\x1b[?2004l")
        leader.expect_exact("cannot go on with the others")
        usual = termios.ECHO | termios.ICANON
        assert termios.tcgetattr(leader.child_fd)[3] & usual == usual


@pytest.mark.lengthy
def test_a_rank_that_falls_silent_ends_the_job(tmp_path):
    program = "import mlx_qnext as qn; qn.load_split('demo', 'tensor', timeout=1); print(); input()"
    with ranks.job(tmp_path, 2, "-uc", program) as (leader, follower):
        assert leader.stdout.readline()
        follower.send_signal(signal.SIGSTOP)
        assert_failed(leader, "has heard nothing for 1 s")
