"""One step serves plain decoding, batches, verified blocks and batches of them."""

import itertools
from collections import Counter, namedtuple
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.bench.launches import count_launches
from mlx_qnext.engine import runner, scheduler
from mlx_qnext.kernels.chip import Chip
from mlx_qnext.model.interface import ForwardBatch
from mlx_qnext.model.kv_cache import KVCache
from tests.support import (
    answer,
    assert_close,
    chat_like_cold,
    forward,
    run,
    spied,
    steps,
    submit,
    tiny,
    user,
)
from tests.support.chips import M1, M4_MAX, M5
from tests.support.engines import (
    NO_STOP,
    PROMPT,
    SAMPLED,
    Knowing,
    active_bytes,
    solo,
    values,
)


@pytest.mark.parametrize("name", ["next_unusual", "dense", "llama", "moe"])
@pytest.mark.thinned(4)
def test_each_row_has_its_solo_logits(tiny_folder, llama_folder, name):
    engine = qn.load(llama_folder if name == "llama" else tiny_folder(name), prefill_chunk=16)
    prompts = [(tiny.TOKENS * 2)[n : n + length] for n, length in enumerate((1, 2, 3, 40, 3))]
    options = [
        {"max_tokens": 12 - n, "seed": n, "logprobs": True, "presence_penalty": n / 2}
        for n in range(5)
    ]
    asked = list(zip(prompts, options, strict=True))
    pieces = [submit(engine, engine.text_request(prompt, **each)) for prompt, each in asked]
    steps(engine)
    assert engine.scheduler.steps < 25  # Of the 50 that they would take one by one.
    for (prompt, each), reply in zip(asked, map(qn.Reply.join, pieces), strict=True):
        assert reply.tokens == solo(engine, prompt, **each).tokens
        scores = engine.score([*prompt, *reply.tokens])[len(prompt) - 1 :]
        assert_close(values(reply.logprobs), scores)


@pytest.mark.lengthy
def test_a_batch_neither_copies_keys_nor_grows_its_graph(shallow_folder, monkeypatch):
    engine, sizes = qn.load(shallow_folder), []
    for n in range(3):
        submit(engine, engine.text_request([n + 1] * 3, max_tokens=999, **NO_STOP))
    monkeypatch.setattr(KVCache, "_copy", lambda *_: pytest.fail("It was copied."))
    steps(engine, 20)
    engine.scheduler.running[1].cancel()
    monkeypatch.setattr(scheduler, "UPKEEP_EVERY", 64)
    for _ in range(3):
        steps(engine, 64)
        with engine.scheduler.lock():
            sizes.append(count_launches(engine.scheduler.running[0].cache.arrays()).total())
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("speculate", [False, 3])
def test_logprobs_are_the_models_own(tiny_folder, speculate):
    engine = qn.load(tiny_folder("dense"), speculate=speculate, prefill_chunk=5)
    logits = mx.array(tiny.reference("dense")["prefill"])
    expected = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    for _ in range(2):  # The second time there are snapshots.
        reply = engine.generate(tiny.TOKENS, prompt_logprobs=True, top_logprobs=3, max_tokens=0)
        assert_close(values(reply.prompt_logprobs), expected[range(23), tiny.TOKENS[1:]])
    tops = np.array([entry.top for entry in reply.prompt_logprobs])
    assert (tops[..., 0] == np.argsort(-expected[:23])[:, :3]).all()
    assert_close(tops[..., 1], -np.sort(-expected[:23])[:, :3])

    options = {"logit_bias": {5: 100, 6: 100}, "max_tokens": 12, "seed": 0}
    reply = engine.generate([1, 2], logprobs=True, **options)
    assert reply.tokens == solo(engine, [1, 2], **options).tokens
    assert_close(values(reply.logprobs), engine.score([1, 2, *reply.tokens])[1:])
    assert bool(reply.usage.accepted_tokens) == bool(speculate)


def test_the_head_drafts_as_well_in_a_batch():
    engine, options = qn.load("demo", dtype="float32", speculate=1), {"temperature": 0}
    asked = [user("Repeat: the big red cat sat on a blue mat with my dog")]
    expected = engine.chat(asked, **options)
    engine.clear_snapshots()
    pieces = submit(engine, engine.chat_request(asked, **options))
    submit(engine, engine.chat_request([user("What are you?")], max_tokens=6, **options))
    steps(engine)
    reply = qn.Reply.join(pieces)
    assert reply.tokens == expected.tokens
    assert reply.usage.draft_tokens == expected.usage.draft_tokens
    assert reply.usage.accepted_tokens == expected.usage.accepted_tokens > 10


@pytest.mark.parametrize("name", ["next_unusual", "moe"])
@pytest.mark.parametrize("kept", [1, 2, 3, 4, 9, 15, 16])
@pytest.mark.thinned(2)
def test_any_prefix_of_a_block_can_be_kept(tiny_folder, name, kept):
    model, expected = qn.load(tiny_folder(name)).model, tiny.reference(name)
    block = [*tiny.TOKENS[5 : 5 + kept], *[1] * (16 - kept)]
    cache = run(model, [tiny.TOKENS[:5]])[1]
    output = model.forward(ForwardBatch(mx.array([block]), verify=True), cache)
    assert_close(model.logits(output.hidden_states)[0, :kept], expected["prefill"][5 : 5 + kept])
    hidden_states, cache = forward(model, tiny.TOKENS[5 + kept :], output.commit([kept]))
    assert_close(model.logits(hidden_states)[0], expected["prefill"][5 + kept :])
    assert_close(cache.fixed["layers.0.linear_attn.ssm_state"][0, :2], expected["memory"])


def watch_blocks(engine):
    """-> a list that gains, for each verify pass, its rows' draft lengths and committed counts."""
    passes, run_step = [], engine.scheduler.runner.run

    def watched(step):
        before = [len(sequence.reply) for sequence in step.sequences]
        run_step(step)
        if step.batch.verify:
            assert len(step.output.hidden_states) == len(before)
            rows = zip(step.plan.choices, step.sequences, before, strict=True)
            passes.append([Row(x, len(each.reply) - n, each.is_complete) for x, each, n in rows])

    engine.scheduler.runner.run = watched
    return passes


Row = namedtuple("Row", "choice committed ended")


def assert_next_turn_is_right(engine, plain, request):
    """From the snapshot that the reply left, which may be from inside a block."""
    prompt = [*request.tokens, 7]
    engine.model.reset()
    assert engine.generate(prompt, max_tokens=1).usage.cached_tokens >= len(prompt) - 2
    assert_close(engine.model.first_logits, plain.forward(prompt).logits)


@pytest.mark.parametrize("name", ["dense", "moe", "next_unusual", "llama"])
@pytest.mark.parametrize("sampling", [SAMPLED, {"temperature": 0, "repetition_penalty": 1.5}])
@pytest.mark.thinned(14)
def test_a_batch_of_blocks_gives_the_plain_replies(
    tiny_folder, llama_folder, name, sampling, monkeypatch
):
    folder = llama_folder if name == "llama" else tiny_folder(name)
    engine, plain = spied(folder, speculate=5), qn.load(folder, speculate=False)
    prompts = [tiny.TOKENS[n : n + length] for n, length in enumerate((1, 9, 3, 14, 2, 5))]
    options = {"max_tokens": 14, "top_logprobs": 2, **sampling, **NO_STOP}
    expected = [solo(plain, prompt, **options) for prompt in prompts]
    # How many drafts are right, and how many are offered. The last row has the real drafters.
    scripts, own = [(0, 5), (1, 2), (3, 4), (9, 5), (9, 0)], engine.speculator.drafters

    def drafters(prompt):
        row = prompts.index(prompt) if prompt in prompts[:-1] else None
        return own(prompt) if row is None else [Knowing(expected[row].tokens, *scripts[row])]

    engine.speculator.drafters = drafters
    passes, requests = watch_blocks(engine), [engine.text_request(p, **options) for p in prompts]
    pieces = [submit(engine, request) for request in requests]
    with monkeypatch.context() as patch:
        patch.setattr(KVCache, "_copy", lambda *_: pytest.fail("It was copied."))
        while len(engine.scheduler.running) < 6 or not all(each.is_decoding for each in requests):
            engine.scheduler._steps_owed = 0  # So that all six start to decode together.
            steps(engine, 1)
        steps(engine)
    assert not engine.scheduler.batch_failures
    assert [row.choice and row.choice[1] for row in passes[0][:5]] == [5, 2, 4, 5, None]
    assert [row.committed for row in passes[0][:5]] == [1, 2, 4, 6, 1]
    assert name == "llama" or passes[0][5].choice == ("mtp", 5)
    for request, reply, alone in zip(requests, map(qn.Reply.join, pieces), expected, strict=True):
        assert reply.tokens == alone.tokens
        assert_close(values(reply.logprobs), values(alone.logprobs))
        assert_close(*([entry.top for entry in each.logprobs] for each in (reply, alone)))
        assert_next_turn_is_right(engine, plain, request)


@pytest.mark.parametrize("drafter", ["own", "knowing"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 1, "top_k": 3}])
@pytest.mark.lengthy
def test_grammars_stops_and_budgets_hold_inside_a_batch_of_blocks(drafter, sampling):
    engine, plain = spied("demo", speculate=4), qn.load("demo", dtype="float32", speculate=False)
    fields = {"sum": {"type": "integer", "minimum": 0, "maximum": 999}}
    schema = {"properties": fields, "required": ["sum"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "object", **schema}}}
    repeat = "Repeat: the big red cat sat on a blue mat with my dog"
    asked = [
        ([user(text)], {"max_tokens": 60, **sampling, **options})
        for text, options in [
            ("What is 23 + 45?", {"response_format": wanted, "logprobs": True}),
            ("What is 58 + 67?", {"thinking_budget": 7}),
            (repeat, {"thinking": False, "stop": "blue"}),
            (f"{repeat} too", {"thinking": False}),
            ("What are you?", {"max_tokens": 9}),
        ]
    ]
    expected = [plain.chat(messages, **options) for messages, options in asked]
    requests = [engine.chat_request(messages, **options) for messages, options in asked]
    if drafter == "knowing":  # It also drafts the stop token, and goes on past every ending.
        stop = engine.tokenizer.token_id("<|im_end|>")
        replies = {(*x.prompt,): [*y.tokens, stop] for x, y in zip(requests, expected, strict=True)}
        engine.speculator.drafters = lambda prompt: [Knowing(replies.get((*prompt,), []))]
    passes = watch_blocks(engine)
    pieces = [submit(engine, request) for request in requests]
    steps(engine)
    assert not engine.scheduler.batch_failures and max(map(len, passes)) >= 3
    assert [each.stop_string for each in expected] == [None, None, "blue", None, None]
    batched = [row for rows in passes if len(rows) > 1 for row in rows if row.choice]
    assert any(row.ended and row.committed <= row.choice[1] for row in batched)
    for request, reply, alone in zip(requests, map(qn.Reply.join, pieces), expected, strict=True):
        assert (reply.tokens, reply.text) == (alone.tokens, alone.text)
        assert reply.finish_reason == alone.finish_reason and reply.usage.accepted_tokens
        assert_next_turn_is_right(engine, plain, request)
    assert_close(values(qn.Reply.join(pieces[0]).logprobs), values(expected[0].logprobs))


def test_a_batch_drafts_no_more_than_a_step_takes(shallow_folder, monkeypatch):
    monkeypatch.setattr("mlx_qnext.engine.speculation.MAX_STEP_ROWS", 5)
    passes = watch_blocks(engine := qn.load(shallow_folder, speculate=3))
    for n in range(3):
        submit(engine, engine.text_request([n], max_tokens=12 + 6 * n, seed=0, **NO_STOP))
    steps(engine)
    assert {*map(len, passes)} == {1, 2}
    assert all(
        row.choice[1] == 1 for rows in passes if len(rows) == 2 for row in rows if row.choice
    )


def test_blocks_that_fail_as_a_batch_go_on_one_by_one(demo):
    """By then the MTP head has read its backlog for drafts that are never verified."""
    engine, asked = qn.load("demo", dtype="float32", speculate=3), ["Hi", "What is 12 + 34?"]
    forward, passes = engine.model.forward, itertools.count()

    def fragile(batch, cache):
        if len(batch.tokens) > 1 and next(passes) == 1:
            raise RuntimeError("planted")
        return forward(batch, cache)

    engine.model.forward = fragile
    pieces = [submit(engine, engine.chat_request([user(x)], temperature=0)) for x in asked]
    steps(engine)
    assert engine.scheduler.batch_failures == 1
    for text, reply in zip(asked, map(qn.Reply.join, pieces), strict=True):
        assert reply.tokens == demo.chat([user(text)], temperature=0).tokens
        assert reply.usage.accepted_tokens > 0.5 * reply.usage.draft_tokens


def test_a_block_is_not_charged_for_waiting_on_the_step_before(shallow_folder, monkeypatch):
    engine, clock, charged = qn.load(shallow_folder, speculate=2), Counter(), []
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=clock.total))

    class Slow(Knowing):
        def follows(self, peek):
            clock["waiting"] += 100
            return True

        def draft(self, *arguments):
            clock["drafting"] += 1
            return super().draft(*arguments)

    engine.speculator.drafters = lambda prompt: [Slow([0] * 9)]
    engine.speculator.policy.verified = lambda plan, accepted, seconds: charged.append(seconds)
    engine.generate(PROMPT, max_tokens=8, seed=0, **NO_STOP)
    assert {*charged} == {1}


@pytest.mark.parametrize("speculate", [False, 2])
@pytest.mark.parametrize("chip", [M1, M4_MAX, M5, Chip("cuda")], ids=lambda chip: chip.name)
@pytest.mark.thinned(3)
def test_only_a_macs_decode_steps_get_large_command_buffers(
    shallow_folder, monkeypatch, chip, speculate
):
    engine, limits, submit_now = qn.load(shallow_folder, speculate=speculate), set(), mx.async_eval
    engine.model.kernels.chip, request = chip, engine.text_request(PROMPT * 4, max_tokens=6)

    def watched(*arrays):
        limits.add((request.is_decoding, mx.config.get("MLX_MAX_MB_PER_BUFFER", 0)))
        submit_now(*arrays)

    monkeypatch.setattr(mx, "async_eval", watched)
    submit(engine, request)
    while not request.is_decoding:
        steps(engine, 1)
    assert {limit for _, limit in limits} == {0}
    limits.clear()
    steps(engine)
    assert limits == {(True, 2**20 if chip.backend == "metal" else 0)}
    monkeypatch.setenv("MLX_MAX_MB_PER_BUFFER", "64")
    assert chip.step_settings == {}


@pytest.mark.parametrize("length", [12, 24], ids=["a step", "a prefill"])
def test_snapshots_inside_a_pass_are_those_of_separate_passes(tiny_folder, length):
    model, expected = qn.load(tiny_folder("next_unusual")).model, tiny.reference("next_unusual")
    batch = ForwardBatch(mx.array([tiny.TOKENS[2:length]]), cuts=[1, 2, 7])
    output = model.forward(batch, run(model, [tiny.TOKENS[:2]])[1])
    assert_close(model.logits(output.hidden_states)[0], expected["prefill"][2:length])
    for cache, end in zip([*output.snapshots, output.cache], (3, 4, 9, length), strict=True):
        assert cache.lengths == (end,)
        for name, array in run(model, [tiny.TOKENS[:end]])[1].fixed.items():
            assert_close(cache.fixed[name], array)
    hidden_states, _ = forward(model, tiny.TOKENS[4:], output.snapshots[1])
    assert_close(model.logits(hidden_states)[0], expected["prefill"][4:])


@pytest.mark.lengthy
def test_snapshots_inside_a_pass_do_not_keep_all_of_its_hidden_states():
    engine, asked = qn.load("demo", dtype="float32"), [user("the red cat " * 150)]
    before = active_bytes()
    reply = engine.chat(asked, max_tokens=1)
    hidden_states = reply.usage.prompt_tokens * engine.model.config.hidden_size * 4
    assert active_bytes() - before < engine.snapshot_bytes + hidden_states / 2


def test_a_new_turn_is_one_pass():
    engine, cold = spied("demo"), spied("demo", speculate=False)
    messages = []
    for text in ("Hi", "What is 12 + 34?", "Repeat: the red cat"):
        messages.append(user(text))
        reply = chat_like_cold(engine, cold, messages, max_tokens=20)
        assert engine.model.passes[0] == engine.model.prefilled
        messages.append(answer(reply))
    assert reply.usage.cached_tokens > 20
    edited = chat_like_cold(engine, cold, [*messages[:-2], user("What are you?")])
    assert edited.usage.cached_tokens > reply.usage.cached_tokens


def test_the_state_is_folded_once_a_block_and_again_only_after_a_stop(demo, monkeypatch):
    engine, asked = (
        qn.load("demo", dtype="float32", speculate=3),
        [user("Repeat: big red cat on a mat")],
    )
    options, folds, fold = {"temperature": 0, "thinking": False}, [], engine.model.stack.fold
    tokens = demo.chat(asked, **options).tokens
    monkeypatch.setattr(
        engine.model.stack, "fold", lambda *x: folds.append(x[1].item()) or fold(*x)
    )
    engine.speculator.drafters = lambda prompt: [Knowing(tokens)]
    stop = engine.tokenizer.decode(tokens[4:6])
    engine.chat(asked, max_tokens=1, **options)
    folds.clear()
    assert engine.chat(asked, stop=stop, **options).tokens == tokens[:6]
    assert folds == [4, 4, 2]
