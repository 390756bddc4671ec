"""Attention's values against NumPy's, and the route that it takes on each chip."""

from dataclasses import replace
from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest

from mlx_qnext.bench.shapes import SHAPES, random_tensors
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.engine.footprint import Footprint, estimate
from mlx_qnext.kernels import decode_attention, mlx_attention, packed_kv
from mlx_qnext.kernels.attention import ATTENTION_INPUTS, AttentionHeads
from mlx_qnext.kernels.autotune import Autotuner
from mlx_qnext.kernels.decode_attention import DecodeAttention
from mlx_qnext.kernels.dispatch import KernelFallbackWarning, Kernels
from mlx_qnext.kernels.mlx_attention import MlxAttention
from mlx_qnext.model.config import AttentionConfig
from mlx_qnext.model.kv_cache import KVBuffer, KVCache, kv_quant
from tests.support import as_numpy, assert_close, kernel_cases, published
from tests.support.chips import A18_PRO, M1, M4_MAX, M5, Prefers
from tests.support.kernel_cases import RUNNER, Draw

pytestmark = kernel_cases.needs_runner

SMALL = AttentionHeads(4, 2, 32, gated=False)
LARGE, MOE = "Qwen--Qwen3.5-27B", "Qwen--Qwen3.5-35B-A3B"


def problem(heads, lengths, tokens, bits=None):
    """-> attention's arguments, and NumPy's result [B, Hq, T, D] on the values as rounded."""
    draw, quant, count = Draw(mx.float32), kv_quant(bits, heads.dim), heads.kv_heads
    queries, buffers, expected = draw(len(lengths), heads.query_heads, tokens, heads.dim), [], []
    for query, length in zip(as_numpy(queries), lengths, strict=True):
        both = draw(1, 2 * count, length, heads.dim)
        cache = KVCache.empty(2 * count, heads.dim, mx.float32, 0, quant).append(both)
        buffers.append(cache.buffer.array)
        both = mx.dequantize(*mx.quantize(both, **quant), **quant) if quant else both
        keys, values = np.split(np.repeat(as_numpy(both)[0], len(query) // count, axis=0), 2)
        weights = np.tril(np.exp(query @ keys.swapaxes(1, 2) / heads.dim**0.5), length - tokens)
        expected.append(weights / weights.sum(axis=-1, keepdims=True) @ values)
    return (queries, buffers, lengths), np.stack(expected)


def recording(launches):
    return lambda launch: launches.append(launch) or RUNNER(launch)


@pytest.fixture
def calls(monkeypatch):
    """The heads, tokens and `force_fused` of each call to MLX, which a CPU cannot force."""
    found, attend = [], mx.fast.scaled_dot_product_attention

    def spy(queries, *others, force_fused, **options):
        found.append((*queries.shape[1:3], force_fused))
        return attend(queries, *others, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", spy)
    return found


@pytest.mark.thinned(2)
@pytest.mark.parametrize(
    ("lengths", "tokens", "bits"),
    [
        ((600,), 1, None),
        ((16, 90), 16, None),
        (range(2, 19), 2, None),
        ((70, 9), 7, 8),
        ((40,), 1, 4),
    ],
)
def test_our_kernels_attend_over_each_buffer_in_variants_checked_at_load(lengths, tokens, bits):
    kernels = Kernels(recording(launches := []), tuner=Prefers("ours"))
    attend = DecodeAttention(kernels, SMALL, mx.float32, kv_quant(bits, 32))
    attend.warm_up()
    checked = set(kernels.verified)
    launches.clear()
    arguments, expected = problem(SMALL, list(lengths), tokens, bits)
    found = attend.finish(mx.zeros((len(lengths), tokens, 256)), attend(*arguments))
    assert_close(found, expected.swapaxes(1, 2).reshape(found.shape))
    each = 1 + (len(lengths) > 16)
    assert [x.name for x in launches] == ["attention_parts"] * each + ["attention_merge"] * each
    assert set(kernels.verified) == checked and len(checked) == 5


@pytest.mark.parametrize("mistake", ["mass[t][e] *= fade;", "+ index % tokens"])
def test_a_kernel_that_is_wrong_only_for_some_sizes_is_never_used(mistake):
    def faulty(launch):
        wrong = replace(launch, source=launch.source.replace(mistake, ""))
        return RUNNER(wrong if launch.template.get("TILES") == 2 else launch)

    attend = DecodeAttention(Kernels(faulty, tuner=Prefers("ours")), SMALL, mx.float32)
    (queries, *context), expected = problem(SMALL, [3], 1)
    with pytest.warns(KernelFallbackWarning, match="attention_parts"):
        attend(queries * mx.nan, *context)
    (found,) = attend(queries, *context)
    assert_close(found, expected)


@pytest.mark.lengthy
def test_choices_are_settled_at_load_and_a_second_load_times_nothing(tmp_path, monkeypatch):
    def race(contenders, x, time_building):
        assert all(calls[0](x).shape == x.shape for calls in contenders.values())
        return "ours" if x.shape[2] > 1 else "mlx"

    monkeypatch.setattr("mlx_qnext.kernels.autotune._race", race)
    monkeypatch.setattr(decode_attention, "_RACE_BYTES", 1 << 14)
    heads = AttentionHeads(1, 1, 32)
    for dtype, races in ((mx.float32, 12), (mx.float32, 0), (mx.float16, 12)):
        tuner = Autotuner(tmp_path / "tuning.json")
        kernels = Kernels(RUNNER, chip=M1, tuner=tuner)
        monkeypatch.setattr(type(M1), "threadgroups", 1)
        attend, draw = DecodeAttention(kernels, heads, dtype), Draw(dtype)
        attend.warm_up()
        assert tuner.races == races
        context = [draw(1, 2, 20, 32)] * 3, [20] * 3
        assert [len(attend(draw(3, 1, n, 32), *context)) for n in (1, 2, 16)] == [1, 2, 2]
        assert tuner.races == races


@pytest.mark.parametrize("bits", [8, 4])
def test_our_kernel_quantizes_as_mlx_does(bits):
    arguments = kernel_cases.attention_inputs(Draw(mx.float32), 1, 9, (2, 2, 128), 16, bits)
    quant, plain = arguments[2].quant, replace(arguments[2], quant=None)
    _, packed = RUNNER(ATTENTION_INPUTS.launch(*arguments))
    _, dense = RUNNER(ATTENTION_INPUTS.launch(*arguments[:2], plain))
    levels, scales, offsets = packed_kv.unpack(packed, mx.float32, quant)
    expected = mx.quantize(dense, **quant)
    assert (levels == expected[0]).mean() > 0.99  # A tie may round the other way.
    assert mx.allclose(scales, expected[1]) and mx.array_equal(offsets, expected[2])
    assert not packed_kv.nearly_equal(mx.float32, quant, packed ^ 1 << bits - 1, packed)


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES.values(), ids=kernel_cases.DTYPES)
@pytest.mark.parametrize(("bits", "dim"), [(8, 256), (4, 64), (4, 96)])
def test_a_packed_buffer_is_saved_as_mlxs_three_arrays(dtype, bits, dim):
    both, quant = Draw(dtype)(1, 4, 5, dim), kv_quant(bits, dim)
    saved = KVCache.empty(4, dim, dtype, 0, quant).append(both).filled()
    for arrays in (saved, KVCache(KVBuffer.of(saved, quant), 5).filled()):
        pairs = zip(arrays, mx.quantize(both, **quant), strict=True)
        assert all(a.dtype == b.dtype and mx.array_equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("chip", [M1, M5], ids=["M1", "M5"])
def test_a_prefill_in_blocks_has_the_same_values(chip, bits, calls, monkeypatch):
    for name in ("MAX_SCORES", "FEWER_SCORES", "MAX_DEQUANTIZED"):
        monkeypatch.setattr(mlx_attention, name, 300)
    heads = AttentionHeads(6, 2, 32)
    arguments, expected = problem(heads, [30], 19, bits)
    (found,) = MlxAttention(Kernels(None, chip=chip), heads, mx.float32, kv_quant(bits, 32))(
        *arguments
    )
    assert_close(found, expected)
    assert calls == [(1, 9, False), (1, 10, False)] * 6


def test_a_fused_prefill_in_blocks_has_the_same_values(calls, monkeypatch):
    monkeypatch.setattr(type(M5), "fused_scores", 3000)
    heads = AttentionHeads(24, 4, 64)
    arguments, expected = problem(heads, [25], 20)
    assert_close(
        MlxAttention(Kernels(None, chip=M5), heads, mx.float32, None)(*arguments)[0], expected
    )
    assert calls == [(12, 10, False)] * 4


@pytest.mark.parametrize("chip", [M1, M4_MAX, M5], ids=["M1", "M4 Max", "M5"])
@pytest.mark.parametrize(
    ("tokens", "context", "sizes"),
    [(8, 140, [8]), (16, 150, [8, 8]), (8, 100, [4, 4]), (1, 9, [1])],
)
def test_a_verified_block_is_cut_only_where_mlxs_kernels_end(chip, tokens, context, sizes, calls):
    heads = AttentionHeads(8, 1, 32)
    arguments, expected = problem(heads, [context], tokens)
    (found,) = DecodeAttention(Kernels(None, chip=chip), heads, mx.float32)(*arguments)
    assert_close(found, expected)
    assert [size for _, size, _ in calls] == sizes


def published_attention(name, chip, runner=None, tuner=None):
    layers = published.parse_config(published.settings_of(name)).layers
    heads = next(x.mixer.heads for x in layers if isinstance(x.mixer, AttentionConfig))
    return MlxAttention(Kernels(runner, chip=chip, tuner=tuner), heads, mx.bfloat16, None), heads


@pytest.mark.parametrize(
    ("name", "chip", "tokens", "context", "width", "runs"),
    [
        (LARGE, M1, 2048, 2048, 24, 1),
        (LARGE, M1, 2048, 32768, 2, 1),
        (LARGE, M4_MAX, 2048, 131072, 1, 2),
        (LARGE, A18_PRO, 2048, 32768, 2, 1),  # Numbered like an M5, but with no tensor units.
        (LARGE, M5, 2048, 32768, 24, 1),
        (LARGE, M5, 2048, 262144, 12, 3),
        (LARGE, M5, 512, 262144, 12, 1),
        (LARGE, M5, 100, 32768, 6, 1),
        (MOE, M4_MAX, 512, 32768, 8, 1),
        (MOE, M5, 2048, 131072, 8, 1),
        (MOE, M5, 512, 65536, 16, 1),
        (MOE, M1, 6, 32768, 16, 1),
        ("Qwen--Qwen3.5-397B-A17B", M5, 16, 32768, 32, 2),
    ],
)
def test_the_routes_of_published_models(name, chip, tokens, context, width, runs):
    attend, heads = published_attention(name, chip)
    found, bounds = attend.blocks(heads.query_heads, tokens, context)
    assert (found, len(bounds) - 1) == (width, runs)


@pytest.mark.parametrize("chip", [M1, M4_MAX, M5], ids=["M1", "M4 Max", "M5"])
@pytest.mark.parametrize("name", published.folders("config*.json"))
def test_no_call_builds_too_many_scores_or_runs_too_long(name, chip):
    attend, heads = published_attention(name, chip)
    for tokens in (17, 511, 512, 1000, 2048, 8192):
        for context in (8192, 11000, 32768, 140000, 262144):
            width, bounds = attend.blocks(heads.query_heads, tokens, context)
            assert heads.query_heads % width == 0 and (bounds[0], bounds[-1]) == (0, tokens)
            for start, stop in pairwise(bounds):
                earlier = context - tokens + start
                fused = chip.fuses_attention(256, mx.bfloat16, width, stop - start, earlier)
                limit = 2 * chip.fused_scores if fused else mlx_attention.score_limit(chip, False)
                assert 0 < width * (stop - start) * context <= limit
                assert fused or chip is not M5 or tokens < 512


@pytest.mark.parametrize("forced", ["right", "wrong", "refused"])
def test_the_fused_kernel_is_forced_only_if_it_is_right_and_wins(forced, monkeypatch):
    attend_on_cpu, flags = mx.fast.scaled_dot_product_attention, []

    def attention(*arrays, force_fused, scale, mask):
        flags.append(force_fused)
        if force_fused and forced == "refused":
            raise ValueError("no fused kernel is available")
        mask = None if force_fused and forced == "wrong" else mask
        return attend_on_cpu(*arrays, scale=scale, mask=mask)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    attend, _ = published_attention(LARGE, M4_MAX, RUNNER, Prefers("fused"))
    attend.warm_up()
    assert attend.blocks(24, 2048, 32768)[0] == (12 if forced == "right" else 2)
    attend(
        mx.zeros((1, 24, 512, 256), mx.bfloat16), [mx.zeros((1, 8, 600, 256), mx.bfloat16)], [600]
    )
    assert flags[-1] == (forced == "right")


def test_the_estimate_covers_a_calls_scores_and_its_mask():
    tokens, context, dim = 512, 4096, 8
    queries, buffer = mx.ones((1, 1, tokens, dim)), mx.ones((1, 2, context, dim))
    attend = MlxAttention(Kernels(None), AttentionHeads(1, 1, dim), mx.float32, None)
    with mx.stream(mx.cpu):
        mx.eval(queries, buffer)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(attend(queries, [buffer], [context]))
    needs = Footprint(query_heads=1, score_size=4, max_scores=2**27)
    one_call = needs.scratch(context, tokens) / 2
    assert mx.get_peak_memory() - before == pytest.approx(one_call, rel=0.05)


def test_the_estimate_follows_the_route():
    checkpoint = open_checkpoint(SHAPES["27B"], random_tensors(SHAPES["27B"]))
    on_m1, on_m5 = (estimate(checkpoint, chip=chip).scratch(32768, 2048) for chip in (M1, M5))
    assert on_m1 - on_m5 == 2 * (2 * (2**27 - 2**25) + (2048 * 32768 - 2**25))
    one_head = 262144 * 2 * 256  # Its keys and values in 16 bits, and a copy as they are stored.
    packed = estimate(checkpoint, kv_bits=8, chip=M5).scratch(262144, 2048)
    assert packed - on_m5 == one_head * (2 + 8.5 / 8)
    narrow = SHAPES["27B"] | {"head_dim": 128}
    assert not estimate(open_checkpoint(narrow, random_tensors(narrow)), chip=M1).max_scores
