"""What every architecture on our graph must do, against transformers' stored logits.

A new architecture needs a config in `tiny.ALL_CONFIGS`, and `scripts/make_references.py NAME`.
"""

from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

import mlx_qnext as qn
from mlx_qnext.checkpoint.architectures import ARCHITECTURES, architecture_of
from mlx_qnext.checkpoint.layouts import sort_tensors
from mlx_qnext.checkpoint.shards import take_tables
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.interface import MAX_STEP_TOKENS, ForwardBatch
from mlx_qnext.model.model import Model
from tests.support import (
    answer,
    as_numpy,
    assert_close,
    build,
    chat_like_cold,
    every_kind_of_pass,
    forward,
    prefill_then_steps,
    relative_error,
    run,
    spied,
    steps,
    submit,
    tiny,
    user,
)
from tests.support.tiny import TOKENS

# These only vary the settings of another config's architecture.
VARIANTS = ("next_unusual", "dense_text", "llama_biased", "llama_unusual", "qwen3_yarn")
LENGTHY = (*VARIANTS, "qwen4_moe", "qwen4")
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": True}


def marking_lengthy(*names):
    cases = [pytest.param(n, marks=[pytest.mark.lengthy] * (n in names)) for n in tiny.ALL_CONFIGS]
    return pytest.mark.parametrize("name", cases)


every_config, every_architecture = marking_lengthy(), marking_lengthy(*LENGTHY)


@pytest.fixture
def folder(tiny_folder, name):
    return tiny_folder(name)


@pytest.fixture
def expected(name):
    """transformers' logits after each of TOKENS."""
    return tiny.reference(name)["prefill"]


def assert_same_reply(reply, other):
    assert reply.tokens == other.tokens
    assert_close(*([entry.logprob for entry in each.logprobs] for each in (reply, other)))


def assert_same_ssm_state(cache, name):
    if name in tiny.HYBRID_CONFIGS:
        state = cache.fixed["layers.0.linear_attn.ssm_state"]
        assert_close(state[0, :2], tiny.reference(name)["memory"])


def joined(model, lengths):
    """A cache with one row for each of these prefixes of TOKENS."""
    return ModelCache.join([run(model, [TOKENS[:length]])[1] for length in lengths])


def pass_over_rows(model, cache, count, expected, verify=False):
    """Give each row its next `count` tokens, and check the logits."""
    spans = [slice(length, length + count) for length in cache.lengths]
    batch = ForwardBatch(mx.array([TOKENS[span] for span in spans]), verify=verify)
    output = model.forward(batch, cache)
    assert_close(model.logits(output.hidden_states), np.stack([expected[x] for x in spans]))
    return output


def test_every_architecture_has_a_tiny_config():
    configs = [config for name, config in tiny.ALL_CONFIGS.items() if name not in VARIANTS]
    assert {architecture_of(config).model_type for config in configs} == ARCHITECTURES.keys()


@every_config
def test_the_tensor_table_is_transformers_inventory(name):
    settings = tiny.ALL_CONFIGS[name]
    architecture = architecture_of(settings)
    config = architecture.parse_config(settings)
    tensors = {key: held(mx.zeros(x)) for key, x in tiny.inventory(name).items()}
    on_disk = take_tables(tensors, architecture.tensors(config))  # It checks their shapes.
    architecture.normalize(parts := sort_tensors(tensors), settings)
    if name == "llama_unusual":  # Its config is silent, so the stored LM head decides.
        config = replace(config, tied_embeddings=False)
    tables = architecture.tensors(config), config.mtp_layer and architecture.mtp_tensors(config)
    for table, stored in zip(tables, (parts.text, parts.mtp), strict=True):
        shapes = {key: spec.shape for key, spec in (table or {}).items() if key not in on_disk}
        assert shapes == {key: tensor.shape for key, tensor in stored.items()}


@every_config
def test_prefill_and_decode_agree_with_transformers(folder, name):
    with qn.load(folder) as engine:
        assert isinstance(engine.model, Model)
        for key, pieces in (("prefill", [TOKENS]), ("decode", prefill_then_steps())):
            logits, cache = run(engine.model, pieces)
            assert_close(logits, tiny.reference(name)[key])
            assert_same_ssm_state(cache, name)


@every_architecture
@pytest.mark.parametrize("chunk", [1, 2, 7])
@pytest.mark.thinned(3)
def test_a_prefill_in_chunks_agrees_with_transformers(folder, expected, chunk):
    engine = spied(folder, prefill_chunk=chunk, speculate=False)
    for start, stop in pairwise([0, 9, 16]):
        assert_close(engine.forward(TOKENS[start:stop], "a").logits, expected[stop - 1])
    assert max(engine.model.passes) == chunk
    logprobs = expected - np.log(np.exp(expected).sum(axis=-1, keepdims=True))
    assert_close(engine.score(TOKENS[:10]), logprobs[range(9), TOKENS[1:10]])


@every_architecture
def test_a_long_chunk_goes_on_from_a_short_one_and_steps_from_it(folder, expected, name):
    long = slice(2, MAX_STEP_TOKENS + 3)
    pieces = [TOKENS[: long.start], TOKENS[long], *prefill_then_steps(TOKENS[long.stop :], 3)]
    logits, cache = run(build(folder), pieces)
    assert_close(logits, expected)
    assert_same_ssm_state(cache, name)


@marking_lengthy(*LENGTHY, "flash_next")  # A CPU takes long to compile its elementwise code.
@pytest.mark.parametrize(("lengths", "count"), [((5,), 1), ((3, 8), 2)], ids=["decode", "verify"])
def test_compiled_steps_agree_with_transformers_and_reuse_their_traces(
    folder, expected, lengths, count
):
    model, operations = build(folder, compiles=True), []
    run_kernel, cache, calls = model.kernels.run, joined(model, lengths), []
    model.kernels.run = lambda *call: operations.append(call[0].name) or run_kernel(*call)
    prefilled = set(model.stack.compiled_shapes)
    for _ in range(5):
        operations.clear()
        output = pass_over_rows(model, cache, count, expected, verify=count > 1)
        cache = output.cache or output.commit([count] * len(lengths))
        # Choosing blocks depends on the context's length, so it is never traced.
        calls.append(sum(name not in ("block_scores", "select_blocks") for name in operations))
    assert model.stack.compiled_shapes - prefilled == {(len(lengths), count, count > 1)}
    # The first step runs as written, the second is traced, and the others only replay the traces.
    assert calls[0] == calls[1] > 0 and calls[2:] == [0, 0, 0]


@every_architecture
def test_rows_of_a_batch_keep_their_own_positions(folder, expected):
    model = build(folder)
    cache = joined(model, (1, 2, 17))
    for count in (3, 1):
        cache = pass_over_rows(model, cache, count, expected).cache
    pass_over_rows(model, cache.select(1, 3), 1, expected)


@every_architecture
@pytest.mark.thinned(2)
def test_requests_in_a_batch_get_their_solo_replies(folder, expected):
    engine, lengths = spied(folder, speculate=False, snapshot_memory=0), (3, 12, 7)
    options = GREEDY | {"max_tokens": 8}
    alone = [engine.generate(TOKENS[:length], **options) for length in lengths]
    before = engine.scheduler.steps
    together = [submit(engine, engine.text_request(TOKENS[:n], **options)) for n in lengths]
    steps(engine)
    assert engine.scheduler.steps - before < before / 2 and not engine.scheduler.batch_failures
    for pieces, solo, length in zip(together, alone, lengths, strict=True):
        assert_same_reply(qn.Reply.join(pieces), solo)
        assert solo.tokens[0] == expected[length - 1].argmax()


@every_architecture
@pytest.mark.parametrize("lengths", [(4,), (6, 2, 5)], ids=["alone", "batch"])
@pytest.mark.thinned(2)
def test_every_prefix_of_a_verified_block_can_be_committed(folder, expected, lengths):
    model = build(folder)
    output = pass_over_rows(model, joined(model, lengths), MAX_STEP_TOKENS, expected, verify=True)
    for first in range(0, MAX_STEP_TOKENS, 3):
        # Each row keeps another number of tokens.
        counts = [1 + (first + 2 * row) % MAX_STEP_TOKENS for row in range(len(lengths))]
        cache = output.commit(counts)
        assert cache.lengths == tuple(np.add(lengths, counts))
        pass_over_rows(model, cache, 2, expected)


@every_architecture
@pytest.mark.thinned(3)
def test_lookup_speculation_gives_the_plain_reply(name, tmp_path):
    tensors = {key: x for key, x in tiny.tensors_of(name).items() if not key.startswith("mtp.")}
    folder = tiny.write(tmp_path, tiny.ALL_CONFIGS[name], tensors)
    # With only two tokens to sample from, the lookup always has a draft and is often wrong.
    prompt = [5, 5, 5, 6, 5, 6, 6, 6, 5, 5, 5]
    options = GREEDY | {"temperature": 5, "seed": 2, "max_tokens": 16}
    options["logit_bias"] = {5: 100, 6: 100}
    plain, drafted = (qn.load(folder, speculate=x).generate(prompt, **options) for x in (False, 3))
    assert_same_reply(drafted, plain)
    assert 0 < drafted.usage.accepted_tokens < drafted.usage.draft_tokens


@every_architecture
@pytest.mark.thinned(2)
def test_a_warm_prefix_cache_gives_the_cold_reply(folder):
    engine, cold, messages = spied(folder), spied(folder, speculate=False), [user("Hi")]
    first = chat_like_cold(engine, cold, messages)
    assert not first.usage.cached_tokens
    for again in ([*messages, answer(first), user("So?")], messages):
        assert chat_like_cold(engine, cold, again).usage.cached_tokens


@every_architecture
def test_a_quantized_kv_cache_loses_less_with_more_bits(folder, expected):
    errors = []
    for bits in (8, 4):
        logits, _ = run(qn.load(folder, kv_bits=bits).model, every_kind_of_pass())
        # The median, because rounding may send a token to another expert.
        errors.append(np.median(np.abs(as_numpy(logits) - expected)) / expected.std())
    assert 0 < errors[0] < 0.01 and 4 * errors[0] < errors[1] < 0.16


@every_architecture
@pytest.mark.parametrize("kv_bits", [None, 8])
@pytest.mark.thinned(3)
def test_sessions_and_sequences_go_on_in_a_new_engine(folder, expected, tmp_path, kv_bits):
    old, new = (qn.load(folder, kv_bits=kv_bits) for _ in range(2))
    old.forward(TOKENS[:9], "a")
    old.save_sequence(tmp_path / "sequence", "a")
    assert new.load_sequence(tmp_path / "sequence", "b") == 9
    logits = new.forward(TOKENS[9:12], "b").logits
    assert mx.array_equal(logits, old.forward(TOKENS[9:12], "a").logits)
    assert kv_bits or relative_error(logits, expected[11]) < 1e-4

    messages = [user("Hi")]
    messages.append(answer(old.chat(messages, **GREEDY)))
    old.save_session(tmp_path / "session", messages)
    restored = new.load_session(tmp_path / "session").messages
    reply, original = (x.chat([*restored, user("So?")], **GREEDY) for x in (new, old))
    assert_same_reply(reply, original)
    assert reply.usage.cached_tokens == original.usage.cached_tokens > 0


@pytest.mark.parametrize("name", tiny.CONFIGS | tiny.PLAIN_CONFIGS)  # mlx-lm has no Qwen4.
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.thinned(2)
def test_a_conversion_has_the_same_logits_here_and_in_mlx_lm(folder, expected, tmp_path, bits):
    converted = qn.convert(folder, tmp_path / "out", bits)
    module, _ = load_model(converted)
    module.set_dtype(mx.float32)
    theirs, model = module(mx.array([TOKENS]))[0], qn.load(converted, dtype="float32").model
    assert isinstance(model, Model)
    ours, _ = run(model, every_kind_of_pass())
    assert_close(ours, theirs)
    for logits in (ours, theirs):
        assert (relative_error(logits, expected) < 1e-4) == (bits is None)


@every_architecture
@pytest.mark.parametrize(("dtype", "kv_bits"), [("float32", None), ("bfloat16", 4), ("float16", 8)])
def test_the_memory_estimate_has_the_real_caches_sizes(folder, name, dtype, kv_bits):
    engine = qn.load(folder, dtype=dtype, kv_bits=kv_bits)
    _, cache = forward(engine.model, TOKENS[:3], engine.scheduler.runner.new_cache(512))
    footprint = engine.memory.footprint
    assert footprint.fixed_state == sum(array.nbytes for array in cache.fixed.values())
    total = footprint.fixed_state + 512 * footprint.kv_per_token
    spare = total - sum(array.nbytes for array in cache.arrays())
    # A third of a block's key is rounded up to whole bytes.
    assert 0 <= spare < 1024 if name == "qwen4_moe" else spare == 0


@pytest.mark.oracle
@every_config
def test_the_installed_transformers_agrees_with_us_and_with_the_stored_values(
    folder, tmp_path, name
):
    from tests.support import oracle

    config = tiny.ALL_CONFIGS[name]
    assert oracle.inventory(config, tmp_path) == tiny.inventory(name)
    live, model = oracle.outputs(folder, config), qn.load(folder).model
    assert_close(run(model)[0], live["prefill"])
    assert_close(run(model, prefill_then_steps())[0], live["decode"])
    for key, stored in tiny.reference(name).items():
        assert_close(stored, live[key])
