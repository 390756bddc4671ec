"""The prefix cache on disk, through `load`. Every reply is checked against a cold engine's."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import namedtuple
from pathlib import Path

import pytest

import mlx_qnext as qn
from mlx_qnext.engine import disk_cache, disk_store, disk_writer
from mlx_qnext.engine.disk_store import DiskStore, empty_folder, folder_size
from mlx_qnext.engine.service import Service
from mlx_qnext.errors import NotANumberError, WatchdogError
from tests.support import answer, assert_close, chat_like_cold, spied, tiny, user, vision
from tests.support.drafters import TRAINED
from tests.support.engines import NO_STOP
from tests.support.paths import ROOT

SYSTEM = {"role": "system", "content": "You are a careful assistant."}
ASKED = [SYSTEM, user("What is it?")]


@pytest.fixture(scope="module")
def cold(shallow_folder):
    return spied(shallow_folder, speculate=False)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prompts"


@pytest.fixture
def start(shallow_folder, folder):
    engines = []

    def start(**options):
        engines.append(spied(shallow_folder, speculate=False, prompt_cache=folder, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.fixture(scope="module")
def filled(shallow_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    with spied(shallow_folder, speculate=False, prompt_cache=folder) as engine:
        engine.chat(ASKED, max_tokens=3, temperature=0)
    return folder


def files(folder, suffix=""):
    return sorted(folder.glob(f"*/[!.]*{suffix}"), key=lambda x: int(x.name.split("-")[1]))


def lengths(folder, suffix=".state"):
    return [int(path.name.split("-")[1]) for path in files(folder, suffix)]


def flush(engine):
    with engine.scheduler.lock():
        engine.scheduler.flush()


def forget(engine):
    """As a restart does, at less cost."""
    flush(engine)
    engine.scheduler.prefix_cache.clear()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_restart_keeps_the_prompt_the_next_turn_and_the_system_prompt(start, cold, folder):
    with start() as first:
        assert first.prompt_cache == folder
        reply = chat_like_cold(first, cold, ASKED)
    engine, turns = start(), cold.chat_request(ASKED).turns
    assert chat_like_cold(engine, cold, ASKED).usage.cached_tokens == reply.usage.prompt_tokens
    forget(engine)
    assert chat_like_cold(engine, cold, [SYSTEM, user("Why?")]).usage.cached_tokens == turns[0]
    forget(engine)
    later = chat_like_cold(engine, cold, [*ASKED, answer(reply), user("And then?")])
    assert later.usage.cached_tokens >= turns[-1]


@pytest.mark.thinned(3)
@pytest.mark.parametrize(
    "options",
    [{"speculate": 2}, {"speculate": 7, "draft": TRAINED}, {"speculate": 2, "kv_bits": 8}],
    ids=["mtp", "block", "kv_bits"],
)
def test_a_drafters_entries_come_back_bit_for_bit(folder, options):
    prompt, sampling = "The quick brown fox jumps over", {"temperature": 0, "logprobs": True}
    with qn.load("demo", prompt_cache=folder, prefill_chunk=8, **options) as engine:
        reply = engine.generate(prompt, max_tokens=6, **sampling)
        longer = [*engine.tokenizer.encode_prompt(prompt), *reply.tokens, 5]
        flush(engine)
        saved = shutil.copytree(folder, folder.with_name("copy"))
        stayed = engine.generate(longer, max_tokens=8, **sampling)
    with qn.load("demo", prompt_cache=saved, **options) as engine:
        moved = engine.generate(longer, max_tokens=8, **sampling)
    assert moved.usage.cached_tokens == stayed.usage.cached_tokens >= len(longer) - 2
    assert moved.logprobs == stayed.logprobs
    assert moved.usage.draft_tokens == stayed.usage.draft_tokens > 0
    assert moved.usage.accepted_tokens == stayed.usage.accepted_tokens


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["flash_next", "llama"])
def test_other_architectures_resume_at_any_length(tiny_folder, folder, name):
    cold = spied(tiny_folder(name), speculate=False)
    with spied(tiny_folder(name), prompt_cache=folder) as engine:
        before = 0
        for length in (1, 3, 4, 9, 30, 43):
            forget(engine)
            for each in (engine, cold):
                each.model.reset()
                each.generate(range(1, length + 1), max_tokens=1)
            cold.clear_snapshots()
            assert engine.model.prefilled == length - before
            assert_close(engine.model.first_logits, cold.model.first_logits)
            before = length


def test_a_turn_writes_only_its_own_keys_and_values_and_old_states_go(start, folder):
    engine, messages, stamps, tails = start(), list(ASKED), {}, set()
    for _ in range(4):
        tokens = engine.chat(messages, max_tokens=1).usage.prompt_tokens
        turns = engine.chat_request(messages).turns
        flush(engine)
        tails.add(tokens)  # The template rewrites these, so no later prompt replaces them.
        assert {*lengths(folder)} == {*turns, *tails}
        assert all(path.stat().st_ino == inode for path, inode in stamps.items())
        stamps = {path: path.stat().st_ino for path in files(folder, ".kv")}
        messages += [{"role": "assistant", "content": "Yes."}, user("More?")]
    store, rows = engine.scheduler.disk.store, 0
    for path in stamps:
        header = store.header(path.name)
        rows += header["stop"] - (store.header(header["parent"])["stop"] if header["parent"] else 0)
    assert rows <= tokens + 4 * (tokens - turns[-1])


def test_segments_go_at_once_and_states_when_idle_all_from_another_thread(
    start, folder, monkeypatch
):
    threads, write = set(), DiskStore.write
    monkeypatch.setattr(
        DiskStore, "write", lambda *a: threads.add(threading.get_ident()) or write(*a)
    )
    monkeypatch.setattr(disk_writer, "IDLE_SECONDS", 1e3)
    engine = start()
    turns = engine.chat_request(ASKED).turns
    engine.chat(ASKED, max_tokens=2)
    engine.scheduler.disk.writer.wait()
    assert lengths(folder, ".kv") == turns and not lengths(folder)
    monkeypatch.setattr(disk_writer, "IDLE_SECONDS", 0.01)
    engine.chat(ASKED, max_tokens=2)
    until(lambda: lengths(folder) == turns)
    assert len(threads) == 1 and threading.get_ident() not in threads


def test_a_stalled_disk_delays_no_reply_and_holds_bounded_memory(start, cold, monkeypatch):
    monkeypatch.setattr(disk_cache, "SEGMENT_BYTES", 2000)
    monkeypatch.setattr(disk_cache, "_QUEUED_BYTES", 4000)
    engine, moving = start(), threading.Event()
    writer = engine.scheduler.disk.writer
    writer.submit(moving.wait)
    try:
        reply = chat_like_cold(engine, cold, ASKED)
        assert 4000 <= writer.queued_bytes <= 6000
    finally:
        moving.set()
    forget(engine)
    assert chat_like_cold(engine, cold, ASKED).usage.cached_tokens == reply.usage.prompt_tokens


def test_a_prompt_that_changes_near_its_end_resumes_from_inside(start, cold, folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "STATE_SPACING", 16)
    engine, prompt = start(prefill_chunk=8), list(range(1, 45))
    engine.generate(prompt, max_tokens=1)
    forget(engine)
    assert lengths(folder) == [16, 32, 44]
    for each in (engine, cold):
        each.model.reset()
        each.generate([*prompt[:40], 7], max_tokens=1)
    assert engine.model.prefilled == 41 - 32
    assert_close(engine.model.first_logits, cold.model.first_logits)


def test_a_cancelled_prefill_goes_on_after_a_restart(start):
    def cancel(done, total):
        if done >= 16:
            raise KeyboardInterrupt

    engine, prompt = start(prefill_chunk=8), list(range(1, 45))
    with pytest.raises(KeyboardInterrupt):
        engine.generate(prompt, progress=cancel)
    forget(engine)
    assert engine.generate(prompt, max_tokens=1).usage.cached_tokens == 16


DAMAGES = {
    "payload": lambda data, other: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
    "cut short": lambda data, other: data[:-20],
    "another file's": lambda data, other: other,
    "empty": lambda data, other: b"",
    "header": lambda data, other: data[:9] + b"9" + data[10:],
    "longer": lambda data, other: data + b"\0",
}


@pytest.mark.thinned(6)
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_and_is_written_again(start, cold, folder, filled, damage):
    engine, whole = start(), len(cold.chat_request(ASKED).prompt)
    for suffix, length in [(".state", whole), (".kv", whole), (".kv", lengths(filled)[0])]:
        empty_folder(folder)
        shutil.copytree(filled, folder, dirs_exist_ok=True)
        paths = files(folder, suffix)
        path = paths.pop(lengths(folder, suffix).index(length))
        path.write_bytes(DAMAGES[damage](path.read_bytes(), paths[0].read_bytes()))
        below = max((n for n in lengths(filled) if n < length), default=0)
        for expected in (below, whole):
            assert chat_like_cold(engine, cold, ASKED).usage.cached_tokens == expected
            forget(engine)


def test_another_model_or_precision_finds_nothing(shallow_folder, tiny_folder, folder, filled):
    shutil.copytree(filled, folder)
    for model, options in [
        (shallow_folder, {"dtype": "bfloat16"}),
        (shallow_folder, {"dtype": "float32", "kv_bits": 8}),
        (tiny_folder("dense_text"), {"dtype": "float32"}),
    ]:
        with qn.load(model, prompt_cache=folder, speculate=False, **options) as engine:
            assert engine.chat(ASKED, max_tokens=1).usage.cached_tokens == 0
            engine.clear_snapshots()
        assert [x.name for x in files(folder, ".state")] == [
            x.name for x in files(filled, ".state")
        ]


@pytest.mark.lengthy
def test_an_image_is_kept_for_its_own_tower_only(tmp_path, folder):
    model = vision.write(tmp_path / "model")
    asked = [SYSTEM, vision.asking(vision.image(vision.picture(40, 24)), "What?")]
    cold = spied(model, speculate=False)
    with spied(model, speculate=False, prompt_cache=folder) as engine:
        whole = engine.chat(asked, max_tokens=1).usage.prompt_tokens
    with spied(model, speculate=False, prompt_cache=folder) as engine:
        assert chat_like_cold(engine, cold, asked).usage.cached_tokens == whole
    with spied(model, speculate=False, prompt_cache=folder) as engine:
        engine.scheduler.disk._tower = lambda: "another"
        before_image = cold.chat_request(asked).turns[0]
        assert chat_like_cold(engine, cold, asked).usage.cached_tokens == before_image


def test_a_full_disk_is_a_warning(start, cold, folder, monkeypatch, caplog):
    usage = namedtuple("usage", "total free")(10**12, 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with start() as engine:
        chat_like_cold(engine, cold, ASKED)
    assert "nearly full" in caplog.text and str(folder) in caplog.text
    assert not [*folder.glob("*/*")]


def test_the_least_recently_used_goes_and_the_limit_holds(start, folder):
    prompts = [[n] * 30 for n in range(1, 5)]
    with start() as engine:
        engine.generate(prompts[0], max_tokens=1)
    limit = int(3.5 * folder_size(folder))
    engine = start(prompt_cache_size=limit)
    for n in (1, 2, 0, 3):
        engine.generate(prompts[n], max_tokens=1)
        forget(engine)
        assert folder_size(folder) <= limit
    cached = [engine.generate(prompts[n], max_tokens=1).usage.cached_tokens for n in (0, 2, 3, 1)]
    assert cached == [30, 30, 30, 0]


def test_a_week_old_file_and_a_killed_writers_go_and_nothing_else(start, folder, filled):
    shutil.copytree(filled, folder)
    subfolder, week_ago = files(folder)[0].parent, time.time() - disk_store.MAX_AGE_SECONDS - 60
    foreign = [folder / "notes.txt", subfolder / "notes.txt"]
    for path in [*files(folder), subfolder / ".partial-old", *foreign]:
        path.touch()
        os.utime(path, (week_ago, week_ago))
    (writing := subfolder / ".partial-new").write_bytes(b"12345")
    start()
    assert {x for x in folder.rglob("*") if x.is_file()} == {writing, *foreign}
    assert folder_size(folder) == empty_folder(folder) == 5
    assert {x for x in folder.rglob("*") if x.is_file()} == {*foreign}
    assert folder_size(folder / "absent") == empty_folder(folder / "absent") == 0


def test_it_is_private_and_outlives_the_folders_deletion(start, cold, folder):
    engine = start()
    chat_like_cold(engine, cold, ASKED)
    flush(engine)
    shutil.rmtree(folder)
    whole = chat_like_cold(engine, cold, ASKED).usage.prompt_tokens
    forget(engine)
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.rglob("*")])
    assert chat_like_cold(engine, cold, ASKED).usage.cached_tokens == whole


def test_two_engines_share_a_folder_while_both_write(start, cold):
    engines, prompt = [start(prefill_chunk=n) for n in (7, 16)], list(range(1, 45))
    threads = [
        threading.Thread(target=lambda x=x: (x.generate(prompt, max_tokens=1), forget(x)))
        for x in engines
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for each in (cold, *engines):
        each.model.reset()
        each.generate([*prompt, 3], max_tokens=1)
        assert_close(each.model.first_logits, cold.model.first_logits)
    assert [engine.model.prefilled for engine in engines] == [1, 1]


def test_a_service_saves_when_it_closes(start, shallow_folder, folder):
    service = Service(lambda: spied(shallow_folder, speculate=False, prompt_cache=folder))
    service.submit(request := service.engine.text_request(tiny.TOKENS, max_tokens=2), id)
    until(lambda: request.ended)
    service.close()
    assert start().generate(tiny.TOKENS, max_tokens=1).usage.cached_tokens == len(tiny.TOKENS)
    service.engine.close()


@pytest.mark.parametrize(("error", "kept"), [(WatchdogError, [9, 12]), (NotANumberError, [9])])
def test_a_failure_costs_only_files_that_may_have_caused_it(
    start, folder, monkeypatch, error, kept
):
    def fail(*_):
        raise error("It failed.")

    engine = start()
    for prompt in ([7] * 9, [8] * 12):
        engine.generate(prompt, max_tokens=1)
    flush(engine)
    monkeypatch.setattr(engine.scheduler.runner, "start_decoding", fail)
    service = Service(lambda: engine)
    service.submit(engine.text_request([8] * 12), (seen := []).append)
    until(lambda: seen)
    service.close()
    assert [*map(type, seen)] == [error] and engine.snapshot_bytes == 0
    assert lengths(folder) == lengths(folder, ".kv") == kept


@pytest.mark.lengthy
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="Counts threads in /proc.")
def test_closed_engines_leave_no_threads(shallow_folder, folder, monkeypatch):
    def threads_after_an_engine(token):
        with qn.load(shallow_folder, speculate=False, prompt_cache=folder) as engine:
            engine.generate([token], max_tokens=1)
            until(lambda: len([*folder.glob("*/*.state")]) == token)
        return len([*Path("/proc/self/task").iterdir()])

    monkeypatch.setattr(disk_writer, "IDLE_SECONDS", 0.01)
    counts = [threads_after_an_engine(token) for token in range(1, 6)]
    assert counts[-1] <= counts[0] + 1  # The last writer may still be ending.


PROGRAM = """
import sys, time, mlx_qnext as qn
engine = qn.load(sys.argv[1], dtype="float32", speculate=False, prompt_cache=sys.argv[2])
engine.generate(range(1, 30), max_tokens=2)
time.sleep(int(sys.argv[3]))
"""


@pytest.mark.thinned(2)
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_process_that_ends_without_closing(start, shallow_folder, folder, is_killed):
    command = [sys.executable, "-c", PROGRAM, shallow_folder, folder, str(90 * is_killed)]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as process:
        if is_killed:
            until(lambda: [*folder.glob("*/*.state")])
            process.kill()
        assert process.communicate()[1] == b""
    assert process.returncode == -signal.SIGKILL * is_killed
    assert start().generate(range(1, 30), max_tokens=1, **NO_STOP).usage.cached_tokens == 29


SHARING = """
import json, random, sys, mlx_qnext as qn
model, folder, limit, seed = sys.argv[1:]
choices = random.Random(seed)
options = {"prompt_cache": folder, "prompt_cache_size": int(limit), "prefill_chunk": 8}
engine = qn.load(model, dtype="float32", speculate=False, **options)
print(flush=True), sys.stdin.readline()
for _ in range(40):
    prompt = [*range(1, choices.choice([9, 14, 21]))] + [choices.choice([30, 31])] * 5
    reply = engine.generate(prompt, max_tokens=1, temperature=0, logprobs=True)
    print(json.dumps([prompt, reply.logprobs[0].logprob, reply.usage.cached_tokens]), flush=True)
    with engine.scheduler.lock():
        engine.scheduler.flush()
    engine.clear_snapshots(on_disk=choices.random() < 0.1)
"""


@pytest.mark.lengthy
def test_processes_write_evict_and_empty_one_folder_and_one_is_killed(
    start, cold, shallow_folder, folder, filled
):
    limit = 2 * folder_size(filled)
    command = [sys.executable, "-c", SHARING, shallow_folder, folder, str(limit)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [subprocess.Popen([*command, seed], cwd=ROOT, **pipes) for seed in "abc"]
    *others, victim = processes
    for each in processes:
        each.stdout.readline()
    for each in processes:  # All have loaded, so their work overlaps.
        each.stdin.write(b"\n"), each.stdin.flush()
    lines = [victim.stdout.readline() for _ in range(10)]
    victim.kill(), victim.communicate()
    for each in others:
        out, error = each.communicate()
        assert (each.returncode, error) == (0, b"")
        lines += out.splitlines()
    replies, expected = [*map(json.loads, lines)], {}
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    engine = start(prompt_cache_size=limit)
    for prompt in {tuple(prompt) for prompt, _, _ in replies}:
        cold.clear_snapshots()
        expected[prompt] = pytest.approx(cold.generate(prompt, **options).logprobs[0].logprob, 1e-4)
        assert engine.generate(prompt, **options).logprobs[0].logprob == expected[prompt]
    assert all(logprob == expected[tuple(prompt)] for prompt, logprob, _ in replies)
    assert len(replies) == 90 and sum(cached > 0 for _, _, cached in replies) > 10


def test_it_is_off_unless_a_folder_is_named(shallow_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in ({}, {"prompt_cache": "off"}):
        with qn.load(shallow_folder, **options) as engine:
            engine.generate(tiny.TOKENS, max_tokens=1)
            assert engine.prompt_cache is None
    assert not disk_store.default_folder().exists() and not Path("off").exists()


@pytest.mark.parametrize("value", [True, 5, "", "a\0b", __file__])
def test_what_is_no_folder_is_refused(value):
    with pytest.raises(qn.QNextError, match=r"prompt_cache .*folder"):
        qn.load("demo", prompt_cache=value)


def test_a_folder_that_cannot_be_made_is_a_warning(shallow_folder, caplog):
    with qn.load(shallow_folder, prompt_cache=Path(__file__, "below")) as engine:
        assert engine.prompt_cache is None and engine.generate([1, 2], max_tokens=1).tokens
    assert "Not a directory" in caplog.text


@pytest.mark.parametrize("word", ["OFF", "false", "none", "on"])
def test_a_switchs_word_is_not_taken_for_a_folder(word, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qn.QNextError, match="a folder or 'off'"):
        qn.load("demo", prompt_cache=word)
