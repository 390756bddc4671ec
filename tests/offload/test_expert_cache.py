"""Offloaded experts give the resident model's results, from a bounded cache."""

import errno
import json
import os
import random
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.bench import shapes
from mlx_qnext.bench.measure import Workload
from mlx_qnext.bench.memory import under_budget
from mlx_qnext.bench.shapes import shape_folder
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.stored import FLOATS
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.cli.main import main
from mlx_qnext.engine import process
from mlx_qnext.engine.options import DTYPES
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.offload import expert_cache, expert_files, guessing
from tests.support import (
    assert_close,
    following_lines,
    prefill_then_steps,
    run,
    steps,
    submit,
    tiny,
    user,
)
from tests.support.published import SMALL

GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def converted(tiny_folder, tmp_path_factory):
    made = {}

    def folder(name="next", bits=4):
        if (key := (name, bits)) not in made:
            made[key] = tmp_path_factory.mktemp("offloaded") / "model"
            qn.convert(tiny_folder(name), made[key], bits=bits)
        return made[key]

    return folder


def experts_of(folder, dtype=mx.float32):
    weights = open_checkpoint(read_config(folder), open_stored(folder)).weights
    return expert_files.ExpertFiles(weights, dtype)


@pytest.fixture(params=["unified", "staged"])
def memory_kind(request, monkeypatch):
    """Slots are filled in place on a Mac or a CPU, and through a staging buffer on CUDA."""
    backend = "cuda" if request.param == "staged" else None
    if request.param == "staged" or gpu_backend() != "cuda":
        monkeypatch.setattr(expert_cache, "gpu_backend", lambda: backend)


def read_from_slots(cache, layer, chosen, matrix, guess=None):
    """The chosen experts' packed weights, as the matmul of the bank's `matrix` would see them.

    `guess` is the layer that follows, and the logits that its router gives.
    """
    linear = cache.banks[layer].linears[matrix]
    cache._next = {layer: (guess[0], lambda x: guess[1])} if guess else {}
    return cache._run(layer, lambda x, slots: (linear.arrays[0][slots], None), None, chosen)[0]


def favouring(experts):
    """Logits for one token that rank these experts first."""
    return mx.array([[99 - experts.index(n) if n in experts else -n for n in range(12)]])


def offloaded(folder, share=0.5, dtype="float32", **options):
    """An engine whose budget is short of the resident model's by `1 - share` of the experts."""
    plan = qn.load(folder, dtype=dtype, speculate=False, prefill_chunk=64).memory
    lacking = (1 - share) * experts_of(folder, DTYPES[dtype]).nbytes
    budget = plan.budget - plan.free(512, 64) - lacking
    engine = qn.load(folder, dtype=dtype, memory=budget, prefill_chunk=64, **options)
    assert engine.experts.share < 1
    return engine


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("next", {}, "float32"),
        ("next", {}, "bfloat16"),
        ("next_unusual", {"bits": None}, "float32"),
        ("moe", {"bits": 3}, "float32"),
    ],
)
@pytest.mark.thinned(3)
def test_logits_equal_the_resident_models(
    converted, name, options, dtype, memory_kind, monkeypatch
):
    monkeypatch.setattr(expert_cache, "_LARGEST_ARRAY", 100_000)
    folder = converted(name, **options)
    resident, engine = qn.load(folder, dtype=dtype), offloaded(folder, dtype=dtype)
    for pieces in (prefill_then_steps(), [tiny.TOKENS * 3]):
        assert mx.array_equal(run(engine.model, pieces)[0], run(resident.model, pieces)[0])
    traffic = engine.experts.traffic
    assert traffic.hits and traffic.misses > 48 and traffic.prefetched_used


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_types_convert_as_in_mlx(stored, dtype):
    values = mx.concatenate([mx.random.normal((999,), key=mx.random.key(0)), mx.array([1 + 2**-8])])
    raw = memoryview(bytes(values.astype(stored).view(mx.uint8)))
    expected = values.astype(stored).astype(dtype).view(mx.uint8)
    assert expert_files.Part(None, 0, (), stored, dtype).converted(raw) == bytes(expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.thinned(2)
def test_a_chosen_experts_slot_always_holds_it(converted, seed, memory_kind, monkeypatch):
    """Through evictions, sweeps, guesses and failed reads."""
    chance, files = random.Random(seed), experts_of(folder := converted())
    cache = expert_cache.ExpertCache(files, int(files.least_bytes * (1 + seed * 0.7)))
    stored, read = open_stored(folder), os.preadv
    monkeypatch.setattr(expert_cache, "_WAVE", 5)
    damaged, failures = set(), 0
    monkeypatch.setattr(os, "preadv", lambda *x: 0 if x[2] % 31 in damaged else read(*x))
    layers = chance.choices(list(cache.banks), k=151)
    for layer, following in pairwise(layers):
        tokens = chance.choice([1, 1, 2, 70])
        logits = mx.array([chance.sample(range(12), 12) for _ in range(tokens)])
        guess = chance.choice([following] * 3 + layers[:1]), logits
        chosen = mx.array([chance.sample(range(12), 3) for _ in range(tokens)], mx.uint32)
        damaged = {chance.randrange(200)}
        try:
            found = read_from_slots(cache, layer, chosen, -1, guess)
        except qn.QNextError:
            failures += 1
            continue
        name = f"model.{layer}.down_proj.weight"
        assert mx.array_equal(found, stored[name].array[chosen])
    assert failures and cache.traffic.prefetched_used


def interrupted(work, line):
    """Raise as Ctrl-C would, the first time that `work` comes to `line`. -> the lines passed."""
    passed = {}

    def trace(frame, event, _):
        if not Path(frame.f_code.co_filename).match("mlx_qnext/offload/*"):
            return None
        if event == "line":
            passed[here := (frame.f_code.co_filename, frame.f_lineno)] = None
            if here == line:
                raise KeyboardInterrupt
        return trace

    with following_lines(trace), suppress(KeyboardInterrupt):
        work()
    return list(passed)


@pytest.mark.lengthy
def test_an_interrupt_at_any_line_leaves_every_slot_right(converted, memory_kind, monkeypatch):
    files, read = experts_of(folder := converted()), os.preadv
    cache = expert_cache.ExpertCache(files, files.least_bytes)
    chance, stored, layers = random.Random(0), open_stored(folder), list(cache.banks)
    is_slow = False

    def late(*arguments):
        time.sleep(0.002 * (is_slow and threading.current_thread() is not threading.main_thread()))
        return read(*arguments)

    def ask(layer, experts=None, guess=None):
        chosen = mx.array([experts or chance.sample(range(12), 12)], mx.uint32)
        found = read_from_slots(cache, layer, chosen, 0, guess)
        name = f"model.{layer}.{{}}_proj.weight"
        halves = [stored[name.format(half)].array[chosen] for half in ("gate", "up")]
        assert mx.array_equal(found, mx.concatenate(halves, axis=2))

    monkeypatch.setattr(os, "preadv", late)

    def two_layers():
        ask(layers[1], [4, 5, 6], (layers[2], favouring([1, 2, 3])))
        ask(layers[2], [1, 3, 9])

    monkeypatch.setattr(guessing, "_REST", 0)
    ask(layers[0])
    lines = interrupted(two_layers, None)
    assert len(lines) > 60
    for line in lines:
        ask(layers[0])
        is_slow = True
        interrupted(two_layers, line)
        time.sleep(0.001)  # For a reader that was left running to begin.
        is_slow = False
        ask(layers[0])
        time.sleep(0.012)
        ask(layers[0])


def test_a_guess_is_read_while_the_layer_computes(converted, memory_kind, monkeypatch):
    files, read, threads = experts_of(converted()), os.preadv, []
    cache = expert_cache.ExpertCache(files, files.least_bytes)
    first, second, *_ = cache.banks
    done = threading.Semaphore(0)

    def counted(*arguments):
        threads.append(threading.current_thread())
        return (read(*arguments), done.release())[0]

    monkeypatch.setattr(os, "preadv", counted)
    read_from_slots(cache, first, mx.array([[0, 1, 2]]), 0, (second, favouring([7, 8, 9])))
    assert all(done.acquire(timeout=60) for _ in range(9 * 5))
    assert threading.current_thread() not in threads[9 * 3 :]
    read_from_slots(cache, second, mx.array([[7, 9, 3]]), 0)
    assert len(threads) == 9 * 7
    assert cache.traffic == expert_cache.ExpertTraffic(
        *(0, 6, 7 * files.least_bytes // 12),
        guessed=3,
        guessed_right=2,
        right_by_chance=3 * 3 / 12,
        prefetched=2,
        prefetched_used=1,
    )


def test_guessing_stops_while_it_is_wrong_and_returns(converted, monkeypatch):
    monkeypatch.setattr(guessing, "_TRIAL", 4)
    monkeypatch.setattr(guessing, "_REST", 21)
    files = experts_of(converted())
    cache, guessed = expert_cache.ExpertCache(files, files.least_bytes), []
    for layer, following in pairwise(list(cache.banks)[:2] * 15):
        read_from_slots(cache, layer, mx.array([[0, 1, 2]]), 0, (following, favouring([7, 8, 9])))
        guessed.append(cache.traffic.guessed // 3)
    assert guessed[:7] == [0, 1, 2, 3, 4, 5, 5] and guessed[-5:] == [5, 5, 6, 7, 8]


def test_guessing_that_has_stopped_can_be_restarted(converted, monkeypatch):
    monkeypatch.setattr(guessing, "_TRIAL", 2)
    files = experts_of(converted())
    cache, guessed = expert_cache.ExpertCache(files, files.least_bytes), []
    for turn, (layer, following) in enumerate(pairwise(list(cache.banks)[:2] * 5)):
        if turn == 7:
            cache.restart_guessing()
        read_from_slots(cache, layer, mx.array([[0, 1, 2]]), 0, (following, favouring([7, 8, 9])))
        guessed.append(cache.traffic.guessed // 3)
    assert guessed == [0, 1, 2, 3, 3, 3, 3, 3, 4]


@pytest.mark.parametrize(("waited", "pays"), [(0.0009, True), (0.0011, False)])
def test_guessing_pays_if_it_costs_less_than_the_reads_that_it_saves(waited, pays):
    payoff = guessing.Payoff()
    for turn in range(guessing._TRIAL):
        payoff.note_load(3, 0.006)
        payoff.note_guess(turn % 2, waited)
    assert payoff.should_guess() == pays


def test_on_metal_a_short_prefill_has_the_rows_for_a_batched_product(converted, monkeypatch):
    monkeypatch.setattr(expert_cache, "gpu_backend", lambda: "metal")
    if gpu_backend() == "cuda":
        pytest.skip("CUDA's memory is not unified.")
    files = experts_of(converted())
    assert expert_cache.ExpertCache(files, size := files.nbytes * 3 // 4).nbytes <= size
    resident, engine = qn.load(converted(), dtype="float32"), offloaded(converted(), 0.95)
    (slots,), rows, product = {x.slots for x in engine.experts.banks.values()}, set(), mx.gather_qmm

    def noted(x, *arrays, **options):
        rows.add((len(options["rhs_indices"]), options["sorted_indices"]))
        return product(x, *arrays, **options)

    monkeypatch.setattr("mlx_qnext.model.mlp._SORT_FROM", 48)
    pieces = [(tiny.TOKENS * 2)[:17], [5]]
    expected = run(resident.model, pieces)[0]
    monkeypatch.setattr(mx, "gather_qmm", noted)
    assert_close(run(engine.model, pieces)[0], expected)
    assert 4 * slots > 17 * 3 and rows == {(-(-4 * slots // 3) * 3, True), (3, False)}


def test_compiled_steps_give_the_resident_logits(converted, memory_kind):
    resident, engine = qn.load(converted(), dtype="float32"), offloaded(converted())
    engine.model.kernels.compiles = True
    pieces = [[1, 2, 3], [4, 5, 6], [7], [8], [9]]
    assert_close(run(engine.model, pieces)[0], run(resident.model, pieces)[0])
    assert (1, 1, False) in engine.model.stack.compiled_shapes


def test_experts_and_an_ngram_table_are_read_from_disk_together(converted):
    engine, resident = offloaded(folder := converted("flash_next")), qn.load(folder)
    assert_close(run(engine.model)[0], run(resident.model)[0])
    assert engine.experts.traffic.prefetched_used


def test_layers_and_matrices_of_different_widths(converted, tmp_path):
    folder = shutil.copytree(converted(), tmp_path / "model")
    (file,), (wider,) = (x.glob("model*.safetensors") for x in (folder, converted(bits=8)))
    other = {n: x for n, x in mx.load(str(wider)).items() if "1.mlp.switch_mlp.up" in n}
    mx.eval(tensors := mx.load(str(file)) | other)
    mx.save_safetensors(str(file), tensors)
    engine = offloaded(folder, 0.7)
    assert len(set(engine.experts.banks.values())) == 2
    assert mx.array_equal(run(engine.model)[0], run(qn.load(folder).model)[0])


def test_a_chunk_reads_each_expert_at_most_once(converted, monkeypatch):
    engine, reads, read = offloaded(converted(), 0.3), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *x: reads.append((x[2], len(x[1][0]))) or read(*x))
    engine.forward(tiny.TOKENS * 2, sequence_id=1)
    traffic = engine.experts.traffic
    wasted = 9 * (traffic.guessed - traffic.guessed_right)
    assert (
        9 * 36 < 9 * traffic.misses <= len(reads) == len(set(reads)) <= 9 * traffic.misses + wasted
    )
    assert sum(size for _, size in reads) == traffic.bytes_read


def test_batches_and_drafts_give_the_resident_replies(converted):
    resident, engine = qn.load(converted(), dtype="float32"), offloaded(converted(), speculate=2)
    prompts = [tiny.TOKENS[:5] * 3, tiny.TOKENS[3:9], [9]]
    expected = [resident.generate(prompt, **GREEDY).tokens for prompt in prompts]
    pieces = [submit(engine, engine.text_request(prompt, **GREEDY)) for prompt in prompts]
    steps(engine)
    assert [qn.Reply.join(each).tokens for each in pieces] == expected
    options = GREEDY | {"logit_bias": {5: 100, 6: 100}, "logprobs": True}
    ours, theirs = (each.generate([5, 6] * 4, **options) for each in (engine, resident))
    assert ours.usage.draft_tokens
    assert_close(*([entry.logprob for entry in reply.logprobs] for reply in (ours, theirs)))


def test_a_read_error_fails_the_request_and_no_later_one(converted, tmp_path, monkeypatch):
    folder = shutil.copytree(converted(), tmp_path / "model")
    engine, expected = offloaded(folder, 0.3), qn.load(folder).generate(tiny.TOKENS, **GREEDY)

    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as broken, pytest.raises(qn.QNextError, match="Check the disk"):
        broken.setattr(os, "preadv", failing)
        engine.generate(tiny.TOKENS, **GREEDY)
    assert engine.generate(tiny.TOKENS, **GREEDY).tokens == expected.tokens
    os.truncate(next(folder.glob("model*.safetensors")), 1000)
    with pytest.raises(qn.QNextError, match="cut short"):
        engine.generate(tiny.TOKENS[::-1], **GREEDY)


def test_saved_state_moves_between_resident_and_offloaded(converted, tmp_path):
    resident, engine = qn.load(converted(), dtype="float32"), offloaded(converted())
    messages = [user("Hi"), {"role": "assistant", "content": "Hello"}]
    resident.chat(messages[:1], **GREEDY)
    resident.save_session(tmp_path / "chat", messages)
    engine.load_session(tmp_path / "chat")
    assert engine.chat([*messages, user("So?")], **GREEDY).usage.cached_tokens


def test_it_offloads_by_itself_with_a_notice(converted, tiny_folder, monkeypatch, capsys):
    plan = offloaded(converted()).memory
    monkeypatch.setattr(process, "machine_memory", lambda: plan.budget)
    monkeypatch.setattr(process, "held_by_engines", lambda *_: 0)
    with pytest.warns(qn.StreamingWarning, match="% of its experts in memory"):
        assert qn.load(converted(), prefill_chunk=64).context_limit == 512
    with pytest.raises(SystemExit, match="0"):
        main(["doctor", str(converted())])
    assert "read from disk" in capsys.readouterr().out
    with pytest.raises(qn.QNextError, match="read from disk the model needs"):
        qn.load(converted(), memory="200kB")
    with pytest.raises(qn.QNextError, match="once `convert` has laid them out"):
        qn.load(tiny_folder("next"), memory="200kB")


@pytest.mark.lengthy
def test_a_checkpoint_of_four_times_the_budget_stays_within_it():
    wide = {"num_hidden_layers": 16, "num_experts": 128, "num_experts_per_tok": 2}
    settings = shapes.SHAPES["Next-80B-A3B"] | SMALL | wide | {"moe_intermediate_size": 128}
    with shape_folder(settings | {"shared_expert_intermediate_size": 64}) as folder:
        budget = sum(file.stat().st_size for file in folder.glob("*.safetensors")) // 4
        workload = Workload(70, 4, 0, 0, 0, 0, 1, False)
        figures = under_budget(folder, f"{budget}B", workload)
    assert figures["peak"] < figures["budget"] == budget / 1e9 and figures["share"] < 25
    # Each of 16 layers uses 2 experts of 3 matrices, at 4.5 bits.
    missed = 32 * (1 - figures["hit_rate"] / 100) * 3 * 128 * 64 * 4.5 / 8
    assert (
        0 < missed <= round(figures["read_per_token"] * 1e6) <= missed + 30 * 3 * 128 * 64 * 4.5 / 8
    )


def test_the_bench_measures_a_model_that_fits_only_from_disk(converted, monkeypatch, capsys):
    budget = offloaded(converted()).memory.budget
    monkeypatch.setattr("mlx_qnext.cli.bench.memory_bandwidth", lambda: 10.0)
    monkeypatch.setattr("mlx_qnext.bench.compare.machine_memory", lambda: 200_000)
    with pytest.raises(SystemExit, match="0"):
        main(["bench", str(converted()), "--budget", f"{budget}B", "--json"])
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert not result["mlx-lm"] and 0 < result["budgets"][0]["hit_rate"] < 100


def test_the_bench_refuses_a_budget_that_would_cut_its_reply_short(converted):
    engine = offloaded(converted())
    workload = Workload(engine.context_limit - 9, 4, 0, 0, 0, 0, 1, False)
    with pytest.raises(qn.QNextError, match="larger --budget"):
        under_budget(converted(), f"{engine.memory.budget}B", workload)


def test_a_resident_model_that_is_short_of_context_points_to_the_disk(converted):
    plan = replace(qn.load(converted()).memory, budget=1)
    with pytest.raises(qn.ContextError, match="experts stay on disk"):
        plan.chunk_for(99)
