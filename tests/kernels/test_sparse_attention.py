"""Sparse attention's values against NumPy's, with our kernels and without."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_qnext.kernels import sparse_attention
from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.dispatch import KernelFallbackWarning, Kernels
from mlx_qnext.kernels.indexer import SELECT_BLOCKS, IndexerHeads
from mlx_qnext.kernels.packed_kv import dequantized, quantized
from mlx_qnext.kernels.sparse_attention import SparseAttention, prefill_scratch
from mlx_qnext.model.kv_cache import kv_quant
from tests.support import as_numpy, assert_close, kernel_cases
from tests.support.chips import M1, Prefers
from tests.support.kernel_cases import RUNNER, Draw

pytestmark = kernel_cases.needs_runner

# With two heads, a quarter of the blocks score zero, so ties decide many choices.
HEADS, INDEXER = AttentionHeads(4, 2, 32, gated=False), IndexerHeads(2, 16, 4, 8)
STEP = ["block_scores", "select_blocks", "attention_parts"]


def problem(lengths, tokens, bits=None, tail=0):
    """-> a call's arguments, and NumPy's result [B, T, Hq * D]. A `tail` follows each context."""
    draw, quant, rows = Draw(mx.float32), kv_quant(bits, 32), len(lengths)
    queries, index = draw(rows, 4, tokens, 32), draw(rows, tokens, 2, 16)
    buffers = [quantized(draw(1, 4, length + tail + 3, 32), quant) for length in lengths]
    block_keys = [draw(1, 1, length // 4 + 2, 16) for length in lengths]
    expected = np.zeros((rows, tokens, 4, 32))
    for row, length in enumerate(lengths):
        stored = as_numpy(dequantized(buffers[row], mx.float32, quant))[0]
        keys, values = np.split(np.repeat(stored, 2, axis=0), 2)
        dots = as_numpy(index)[row] @ as_numpy(block_keys[row])[0, 0].T
        for t, visible in enumerate(range(length - tokens + 1, length + 1)):
            scores = np.maximum(dots[t], 0).sum(axis=0)[: visible // 4]
            best = np.argsort(-scores, kind="stable")[:8]
            own = [4 * block + n for block in best for n in range(4)]
            own += range(visible // 4 * 4, visible + tail)
            weights = np.exp(keys[:, own] @ as_numpy(queries)[row, :, t, :, None] / 32**0.5)
            expected[row, t] = (weights * values[:, own]).sum(axis=1) / weights.sum(axis=1)
    return (queries, index, buffers, list(lengths), block_keys), expected.reshape(rows, tokens, -1)


def checked(runner, bits=None):
    """-> the attention, its kernels, and the list of its launches after the checks at load."""
    launches = []
    recording = runner and (lambda launch: launches.append(launch) or runner(launch))
    kernels = Kernels(recording, tuner=Prefers("ours"))
    attend = SparseAttention(kernels, HEADS, INDEXER, mx.float32, kv_quant(bits, 32))
    attend.warm_up()
    launches.clear()
    return attend, kernels, launches


def finished(attend, attended, expected):
    return attend.finish(mx.zeros((*expected.shape[:2], 256)), attended)


@pytest.mark.thinned(2)
@pytest.mark.parametrize(
    ("lengths", "tokens", "bits"),
    [
        ((42, 16, 600), 16, None),
        ((36,), 1, None),
        (range(22, 39), 2, None),
        ((90, 7), 3, 8),
        ((70,), 1, 4),
    ],
)
def test_a_step_runs_in_variants_that_were_checked_at_load(lengths, tokens, bits):
    attend, kernels, launches = checked(RUNNER, bits)
    verified, (arguments, expected) = set(kernels.verified), problem(lengths, tokens, bits)
    assert_close(finished(attend, attend(*arguments, True), expected), expected)
    each = 1 + (len(lengths) > 16)
    assert [x.name for x in launches] == STEP * each + ["attention_merge"] * each
    assert set(kernels.verified) == verified


@pytest.mark.parametrize("bits", [None, 8])
def test_a_step_without_kernels(bits):
    attend, (arguments, expected) = checked(None, bits)[0], problem((42, 16, 300), 16, bits)
    assert_close(finished(attend, attend(*arguments, True), expected), expected)


def test_attention_is_dense_until_a_block_must_be_left_out():
    attend, _, launches = checked(RUNNER)
    arguments, expected = problem([INDEXER.most_tokens], 2)
    assert_close(finished(attend, attend(*arguments, True), expected), expected)
    assert [x.name for x in launches] == ["attention_parts", "attention_merge"]


@pytest.mark.parametrize("runner", [None, RUNNER], ids=["references", "kernels"])
def test_a_prefill_goes_in_bounded_tiles(runner, monkeypatch):
    monkeypatch.setattr(sparse_attention, "TILE_BYTES", 2**16)
    (attend, _, launches), (arguments, expected) = checked(runner), problem([120], 110)
    assert_close(finished(attend, attend(*arguments, False), expected), expected)
    if runner:
        assert [x.name for x in launches] == STEP * 3
        assert sum(x.outputs["scores"][0][1] for x in launches[::3]) == 120 - INDEXER.most_tokens


@pytest.mark.parametrize("runner", [None, RUNNER], ids=["references", "kernels"])
def test_a_draft_sees_its_whole_tail(runner):
    attend, (arguments, expected) = checked(runner)[0], problem((75, 10), 1, tail=2)
    tails = [mx.contiguous(x[:, :, n:]) for x, n in zip(*arguments[2:4], strict=True)]
    assert_close(finished(attend, attend.with_tails(*arguments, tails, [2, 2]), expected), expected)


@pytest.mark.thinned(3)
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("sparse_attention_parts", "position + skipped", "position"),
        ("block_scores", "tokens + own + 1", "tokens + own"),
        ("select_blocks", "before += lane & mask", "before += ~lane & mask"),
    ],
)
def test_a_wrong_kernel_is_replaced_at_load(name, right, wrong):
    def faulty(launch):
        is_target = launch.name == name or launch.template.get("SPARSE")
        return RUNNER(
            replace(launch, source=launch.source.replace(right, wrong)) if is_target else launch
        )

    with pytest.warns(KernelFallbackWarning, match=name):
        attend, kernels, _ = checked(faulty)
    arguments, expected = problem((61, 9), 4)
    assert_close(finished(attend, attend(*arguments, True), expected), expected)
    assert list(kernels.fallbacks) == [name]


def test_the_lower_block_wins_a_tie_and_nan_chooses_nothing_out_of_range():
    scores = np.zeros((1, 4, 1280), np.float32)
    scores[0, 1, [1279, 700, 3]] = 1, 2, 1e-30
    scores[0, 2, [1000, 130, 131, 900, 5, 1200]] = 7, 7, 7, 7, 7, 8
    scores[0, 3] = -np.nan
    (chosen,) = RUNNER(SELECT_BLOCKS.launch(mx.array(scores), 4))
    expected = [[0, 1, 2, 3], [0, 3, 700, 1279], [5, 130, 131, 1200]]
    assert chosen[0, :3].tolist() == expected
    assert SELECT_BLOCKS.reference(mx.array(scores[:, :3]), 4)[0][0].tolist() == expected
    assert chosen.max() < 1280


def test_at_flash_nexts_sizes_only_the_scores_grow_with_the_context():
    heads, indexer = AttentionHeads(24, 2, 256), IndexerHeads(4, 128, 4, 512)

    class Unchecked(Kernels):
        def run(self, operation, *arguments):
            launches.append(launch := operation.launch(*arguments))
            return [mx.zeros(*output) for output in launch.outputs.values()]

    attend = SparseAttention(
        Unchecked(RUNNER, chip=M1, tuner=Prefers()), heads, indexer, mx.float16
    )
    launches, grids = [], []
    attend.warm_up()
    for length in (4096, 262_144):
        launches.clear()
        shapes = (1, 24, 1, 256), (1, 1, 4, 128), (1, 4, length, 256), (1, 1, length // 4, 128)
        queries, index, buffer, keys = (mx.zeros(shape, mx.float16) for shape in shapes)
        attend(queries, index, [buffer], [length], [keys], True)
        assert [x.name for x in launches] == STEP
        grids.append([x.grid for x in launches[1:]])
    assert grids[0] == grids[1]


@pytest.mark.parametrize("bits", [None, 8])
def test_a_prefill_without_kernels_stays_within_its_estimate(bits, monkeypatch):
    monkeypatch.setattr(sparse_attention, "TILE_BYTES", 2**22)
    heads, indexer, quant = (
        AttentionHeads(12, 1, 64),
        IndexerHeads(4, 32, 4, 64),
        kv_quant(bits, 64),
    )
    attend, draw = (
        SparseAttention(Kernels(None), heads, indexer, mx.float32, quant),
        Draw(mx.float32),
    )
    buffers, keys = [quantized(draw(1, 2, 2**15, 64), quant)], [draw(1, 1, 1024, 32)]
    mx.eval(arguments := (draw(1, 12, 128, 64), draw(1, 128, 4, 32), buffers, [4096], keys, False))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(attended := attend(*arguments))
    scratch = mx.get_peak_memory() - before - 2 * attended[0].nbytes
    assert scratch <= prefill_scratch(heads, indexer, mx.float32, 128, 4096) < 3 * 2**22
