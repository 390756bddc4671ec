"""What Flash-Next adds to a hybrid, beyond the conformance suite, against transformers."""

from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.bench.launches import count_launches
from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.interface import ForwardBatch
from mlx_qnext.model.ngram import NgramHash
from mlx_qnext.offload.ngram_table import NgramTable
from tests.support import (
    answer,
    as_numpy,
    assert_close,
    build,
    chat_like_cold,
    drafters,
    every_kind_of_pass,
    forward,
    run,
    spied,
    steps,
    submit,
    tiny,
    user,
)
from tests.support.kernel_cases import RUNNER, needs_runner
from tests.support.tiny import TOKENS

NAME = "flash_next"
SETTINGS, REFERENCE = tiny.ALL_CONFIGS[NAME], tiny.reference(NAME)
EXPECTED = REFERENCE["prefill"]


@pytest.fixture(scope="module")
def folder(tiny_folder):
    return tiny_folder(NAME)


@pytest.fixture(scope="module")
def engine(folder):
    return qn.load(folder)


def changed(**text):
    return SETTINGS | {"text_config": SETTINGS["text_config"] | text}


def assert_goes_on(model, cache, expected=EXPECTED):
    (length,) = cache.lengths
    assert_close(model.logits(forward(model, TOKENS[length:], cache)[0])[0], expected[length:])


def test_the_reference_is_dense_up_to_the_budget_and_depends_on_the_choice_after_it(tmp_path):
    dense = tiny.write(tmp_path, changed(indexer_budget=4096), tiny.tensors_of(NAME))
    errors = np.abs(as_numpy(run(build(dense))[0]) - EXPECTED).max(axis=-1)
    assert errors[:11].max() < 1e-4 and errors[11:].min() > 0.01


@pytest.mark.parametrize("speculate", [False, 2])
def test_a_dense_reply_leaves_no_growing_work_for_later(tmp_path, monkeypatch, speculate):
    """No logit depends on the block keys yet, and their lazy graph would hold every step."""
    dense = tiny.write(tmp_path, changed(indexer_budget=4096), tiny.tensors_of(NAME))
    engine, pending = qn.load(dense, speculate=speculate), []
    original = engine.model.forward

    def counting(batch, cache):
        pending.append(count_launches(cache.arrays()).total())
        return original(batch, cache)

    monkeypatch.setattr(engine.model, "forward", counting)
    engine.generate(TOKENS[:5], max_tokens=28, temperature=0)
    assert len(pending) > 20 and max(pending[-8:]) <= max(pending[:12]), pending


def test_the_published_constants_give_the_rows_that_transformers_gives():
    sizes = [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171]
    sizes = 20_000_000 + np.array(sizes)
    multipliers = np.array([23703573157769, 20109073645365, 8052911324071])
    hashed = NgramHash(multipliers, sizes, np.cumsum(sizes) - sizes, 248044)
    ((rows,),) = hashed(np.array([[9707, 11, 1879]], np.int32))
    assert (rows[0], rows[15]) == (6380558, 312121804)


@pytest.mark.thinned(8)
@pytest.mark.parametrize("chunk", [17, *range(3, 17), *range(18, 24)])
def test_any_chunk_size_agrees_with_transformers(engine, chunk):
    pieces = [TOKENS[start : start + chunk] for start in range(0, len(TOKENS), chunk)]
    assert_close(run(engine.model, pieces)[0], EXPECTED)


@pytest.mark.parametrize("name", [NAME, pytest.param("qwen4_moe", marks=pytest.mark.lengthy)])
def test_rejected_drafts_leave_no_trace_in_the_blocks_that_they_had_closed(tiny_folder, name):
    model, expected = build(tiny_folder(name)), tiny.reference(name)["prefill"]
    cache = ModelCache.join([run(model, [TOKENS[:length]])[1] for length in (5, 8, 10)])
    for counts in ([1, 2, 3], [4, 1, 1], [3, 4, 1]):
        spans = [slice(n, n + count) for n, count in zip(cache.lengths, counts, strict=True)]
        blocks = [(TOKENS[span] + [7, 300, 41, 99, 8, 12])[:7] for span in spans]
        output = model.forward(ForwardBatch(mx.array(blocks), verify=True), cache)
        for logits, span in zip(model.logits(output.hidden_states), spans, strict=True):
            assert_close(logits[: span.stop - span.start], expected[span])
        cache = output.commit(counts)
    for row in cache.rows():
        assert_goes_on(model, row, expected)


@pytest.mark.parametrize("length", [13, 22], ids=["short", "long"])
def test_snapshots_inside_a_pass_go_on_as_transformers_does(engine, length):
    model, cuts = engine.model, [1, 8, 9]
    batch = ForwardBatch(mx.array([TOKENS[2:length]]), cuts=cuts)
    output = model.forward(batch, run(model, [TOKENS[:2]])[1])
    assert [cache.lengths for cache in output.snapshots] == [(3,), (10,), (11,)]
    for cache in (*output.snapshots, output.cache):
        assert_goes_on(model, cache)


def test_the_block_keys_survive_a_buffers_growth(engine):
    tokens = np.random.RandomState(0).randint(0, tiny.VOCAB, 262).tolist()
    logits, cache = run(engine.model, [tokens[:254], tokens[254:255], tokens[255:]])
    assert cache.appended["layers.2.self_attn.block_keys"][0].buffer.array.shape[2] == 512 // 4
    roomy = forward(engine.model, tokens, engine.model.new_cache(512))[0]
    assert_close(logits[-8:], engine.model.logits(roomy[0, -8:]))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_sixteen_bit_activations_stay_so(folder, dtype):
    model = build(folder, dtype=dtype)
    logits, cache = run(model, every_kind_of_pass())
    declared = {name: entry.dtype for name, entry in model.stack.layout.items()}
    assert logits.dtype == dtype and all(x.dtype == declared[n] for n, x in cache.fixed.items())
    # The median, because rounding may choose another expert or block.
    assert mx.median(mx.abs(logits - mx.array(EXPECTED))) < 8 * mx.finfo(dtype).eps


def test_a_sparse_prefills_temporaries_are_within_the_estimate(engine):
    needs, before = engine.memory.footprint, mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(engine.forward(range(128)).logits)
    assert mx.get_peak_memory() - before < needs.peak(128, 128) - needs.weights


def test_a_prefill_reads_the_next_chunks_rows_ahead(folder, monkeypatch):
    engine, asked, ahead = qn.load(folder, prefill_chunk=7, speculate=False), [], []
    read, prefetch = NgramTable.__call__, NgramTable.prefetch
    monkeypatch.setattr(NgramTable, "__call__", lambda x, n: asked.append(n) or read(x, n))
    monkeypatch.setattr(NgramTable, "prefetch", lambda x, n: ahead.append(n) or prefetch(x, n))
    engine.generate(TOKENS, max_tokens=1)
    assert len(ahead) == 3 and [x.tolist() for x in ahead] == [x.tolist() for x in asked[1:4]]


def test_a_decode_step_submits_the_first_layer_before_it_reads_its_rows(folder, monkeypatch):
    engine, events = qn.load(folder, speculate=False), []
    submit(engine, engine.text_request(TOKENS[:3], max_tokens=9))
    steps(engine, 3)
    read, async_eval = NgramTable.__call__, mx.async_eval
    monkeypatch.setattr(NgramTable, "__call__", lambda x, n: events.append("read") or read(x, n))
    monkeypatch.setattr(mx, "async_eval", lambda *x: events.append(x) or async_eval(*x))
    steps(engine, 1)
    assert events[2] == "read" and events[1][0].shape == (1, 1, 4, 64)


def streams_of(engine, count=24):
    batch, cache = ForwardBatch(mx.array([TOKENS[:count]])), engine.scheduler.runner.new_cache(0)
    output = engine.model.forward(batch, cache)
    return output.tapped, output.cache


def head_logits(engine, hidden_states):
    return engine.model.logits(engine.speculator.mtp.readout(hidden_states))


def test_the_head_agrees_with_transformers(engine):
    streams, cache, found = streams_of(engine)[0], engine.scheduler.runner.new_cache(0), []
    for start, stop in pairwise((0, 3, 4, 21, 22, 23)):
        following = mx.array([TOKENS[start + 1 : stop + 1]])
        output, cache = engine.speculator.mtp(streams[:, start:stop], following, cache)
        found.append(head_logits(engine, output)[0])
    assert_close(mx.concatenate(found), REFERENCE["mtp"])


def test_the_head_takes_in_backlogs_of_different_lengths_at_once(engine):
    mtp, lengths, caches = engine.speculator.mtp, np.array([3, 14, 19]), []
    for count in lengths.tolist():
        streams, cache = streams_of(engine, count)
        caches.append(mtp.observe(cache, mx.array([TOKENS[:count]]), streams))
    cache, streams = ModelCache.join(caches), streams_of(engine)[0][0]
    for _ in range(3):
        tokens = mx.array([[TOKENS[n]] for n in lengths])
        hidden, cache = mtp.predict(cache, tokens)
        assert_close(head_logits(engine, hidden)[:, 0], REFERENCE["mtp"][lengths - 1])
        cache = mtp.observe(cache, tokens, streams[mx.array(lengths[:, None])])
        lengths += 1


def test_later_drafts_in_a_tail_are_the_same_until_they_would_close_a_block(engine, monkeypatch):
    streams, cache = streams_of(engine, 16)
    mtp, outputs = engine.speculator.mtp, []
    cache = mtp.observe(cache, mx.array([TOKENS[:16]]), streams)
    mtp = replace(mtp, lm_head=lambda x: outputs.append(x) or engine.model.logits(x))
    mtp.draft(mx.array([5]), cache, 4, None)
    monkeypatch.setattr("mlx_qnext.model.mtp._LONG_CONTEXT", 9)
    mtp.draft(mx.array([5]), cache, 4, None)
    assert_close(mx.concatenate(outputs[4:]), mx.concatenate(outputs[:4]))


@pytest.mark.lengthy
@pytest.mark.parametrize("way", [pytest.param("kernels", marks=needs_runner), "compiled"])
def test_an_engine_drafts_the_same_in_the_ways_of_a_gpu(folder, monkeypatch, way):
    """Only there does loading check the kernels, and are the model and its head compiled."""
    options = {"temperature": 0.3, "seed": 1, "max_tokens": 14, "logit_bias": {5: 100, 6: 100}}

    def reply():
        engine = qn.load(folder, speculate=1)
        engine.speculator.uses_lookup = False
        return engine.generate(TOKENS[:9], logprobs=True, **options), engine.speculator.mtp

    expected, _ = reply()
    kernels = Kernels(RUNNER) if way == "kernels" else Kernels(None, compiles=True)
    monkeypatch.setattr("mlx_qnext.engine.loading.make_kernels", lambda _: kernels)
    ours, head = reply()
    assert head.stack.compiled_shapes or (kernels.verified and not kernels.fallbacks)
    assert_close(*([entry.logprob for entry in x.logprobs] for x in (ours, expected)))
    assert ours.usage.accepted_tokens == expected.usage.accepted_tokens > 0


def test_a_block_drafter_reads_the_mean_of_the_streams(folder, tmp_path):
    engine = qn.load(folder, draft=drafters.write_for_tiny(tmp_path, "dflash2"))
    assert_close(streams_of(engine)[0][0], REFERENCE["tapped"])


@pytest.mark.parametrize("drafter", ["mtp", "dflash2"])
@pytest.mark.thinned(2)
def test_a_batch_with_a_drafter_gets_the_plain_replies(folder, tmp_path, drafter):
    draft = drafters.write_for_tiny(tmp_path, drafter) if drafter != "mtp" else None
    drafting, plain = qn.load(folder, draft=draft, speculate=4), qn.load(folder, speculate=False)
    drafting.speculator.uses_lookup = False
    # With only two tokens to sample from, some of the head's drafts are right.
    options = {"temperature": 0.3, "seed": 1, "max_tokens": 12, "logit_bias": {5: 100, 6: 100}}
    options["logprobs"], prompts = True, [TOKENS[:6], TOKENS[3:16]]
    streams = [submit(drafting, drafting.text_request(x, **options)) for x in prompts]
    steps(drafting)
    assert not drafting.scheduler.batch_failures
    for prompt, ours in zip(prompts, map(qn.Reply.join, streams), strict=True):
        theirs = plain.generate(prompt, **options)
        assert ours.tokens == theirs.tokens
        assert_close(*([entry.logprob for entry in x.logprobs] for x in (ours, theirs)))
        assert (drafter == "mtp") <= ours.usage.accepted_tokens < ours.usage.draft_tokens


@pytest.mark.lengthy
def test_a_new_engine_goes_on_from_the_prefix_cache_on_disk(folder, tmp_path):
    messages, cold = [user("What is it?")], spied(folder, speculate=False)
    with spied(folder, prompt_cache=tmp_path) as first:
        messages += [answer(first.chat(messages, max_tokens=3, temperature=0)), user("So?")]
    with spied(folder, prompt_cache=tmp_path) as second:
        assert chat_like_cold(second, cold, messages).usage.cached_tokens > 12


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"indexer_kv_heads": 2}, "indexer_kv_heads = 2"),
        ({"output_gate_type": "tanh"}, "output_gate_type = 'tanh'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"indexer_budget": 10}, "must divide indexer_budget"),
        ({"indexer_n_heads": None}, "has no indexer_n_heads"),
        ({"indexer_head_dim": 8}, "indexer_head_dim must be a whole number from 16"),
        ({"hc_count": 1}, "hc_count must be"),
        ({"ple_layer_ids": [0]}, "from 1 to 4"),
        ({"ple_layer_ids": 2}, "from 1 to 4"),
        ({"ple_embed_dim": 130}, "do not divide ple_embed_dim"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"ngram_vocab_size_base": 10**30}, "at most"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types must list"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(change, cause):
    with pytest.raises(qn.QNextError, match=cause):
        architecture_of(SETTINGS).parse_config(changed(**change))


def test_other_spellings_of_a_config_mean_the_same():
    kinds = ["linear_attention"] * 2 + ["indexed_attention", "qwen_sparse_attention"]
    other = changed(layer_types=kinds, eos_token_id=[TOKENS[9], 3], ple_layer_ids=[2, 2])
    parse = architecture_of(SETTINGS).parse_config
    assert parse(other) == parse(SETTINGS)


def test_hash_constants_that_point_outside_the_table_are_refused(tmp_path):
    tensors = tiny.tensors_of(NAME)
    tensors["model.language_model.layers.1.ple.ple_embedding.ngram_heads_offsets"] += 100
    with pytest.raises(qn.QNextError, match="outside their table"):
        qn.load(tiny.write(tmp_path, SETTINGS, tensors))
