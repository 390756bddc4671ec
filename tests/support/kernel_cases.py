"""Arguments for every kernel: at a published model's sizes, and at awkward small ones.

Lengths of 1, 7 and 8 matter, because Metal moves inputs of under 8 elements to another space.
"""

import mlx.core as mx
import numpy as np

from mlx_qnext.engine.options import Options
from mlx_qnext.engine.sampler import Sampling
from mlx_qnext.kernels import (
    attention,
    block_draft,
    decode_attention,
    gated_delta,
    indexer,
    matmul,
    moe,
    pointwise,
    sparse_attention,
    streams,
    top_tokens,
)
from mlx_qnext.kernels import sampling as sampling_kernels
from mlx_qnext.kernels.attention import AttentionHeads, AttentionWeights
from mlx_qnext.kernels.backend import gpu_runner
from mlx_qnext.kernels.gated_delta import DeltaHeads, DeltaWeights
from mlx_qnext.kernels.indexer import IndexerHeads, IndexerWeights
from mlx_qnext.kernels.moe import Routing
from mlx_qnext.kernels.packed_kv import quantized
from mlx_qnext.model.kv_cache import kv_quant
from mlx_qnext.model.linear import Linear
from tests.support.metal import emulator

DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}


class Draw:
    def __init__(self, dtype):
        self.dtype, self.random = dtype, np.random.RandomState(0)

    def wide(self, *shape):
        return mx.array(self.random.normal(size=shape), mx.float32)

    def __call__(self, *shape, scale=1):
        return (scale * self.wide(*shape)).astype(self.dtype)


def delta_inputs(draw, rows, tokens, heads, taps=4, scale=1):
    """A fifth item of `heads` asks for the sigmoid gate."""
    heads, gate = DeltaHeads(*heads[:4]), heads[4:]
    rate = mx.exp(mx.linspace(-7, 2, heads.value_heads))
    vectors = draw.wide(taps, heads.channels), rate, draw.wide(heads.value_heads)
    layer = DeltaWeights(heads, *vectors, draw.wide(heads.value_dim), 1e-6, *gate)
    width = heads.channels + heads.values + 2 * heads.value_heads + 6
    conv_state = draw(rows, taps - 1, heads.channels)
    state = draw.wide(rows, heads.value_heads, heads.value_dim, heads.key_dim)
    return draw(rows, tokens, width, scale=scale), conv_state, state, layer


def conv(draw, *sizes):
    projected, conv_state, _, layer = delta_inputs(draw, *sizes)
    return projected, conv_state, layer


def fold(draw, rows, tokens, heads):
    """What follows each count is NaN, as a rejected draft may be."""
    projected, *rest = delta_inputs(draw, rows, tokens, heads)
    counts = [tokens, 1, 2, 7, 0, 0, 0, 0]
    for row in range(rows):
        projected[row, counts[row] :] = mx.nan
    return projected, *rest, mx.array(counts, mx.uint32)


def table_of(rows, size):
    """Its second row's key is about to carry into its high word."""
    each = [
        {"top_k": 20, "top_p": 0.9, "presence_penalty": 1.5, "temperature": 2.0},
        {"top_k": 50, "min_p": 0.05, "frequency_penalty": 0.3, "logit_bias": {0: 2.0, 7: -1.0}},
        {"temperature": 0, "repetition_penalty": 1.3},
    ]
    samplings = [Sampling(Options(seed=n, **each[n % 3]), size) for n in range(rows)]
    for token in np.random.RandomState(0).randint(0, size, 200):
        for sampling in samplings:
            sampling.record(token)
    table = np.stack([sampling.row(0) for sampling in samplings])
    table[1:2, sampling_kernels.KEY + 1] = 2**32 - 2
    return mx.array(table)


def penalize(draw, rows, length, size):
    unrecorded = mx.array(draw.random.choice([-1, 0, 7, size - 1], (rows, length + 2)), mx.int32)
    return draw(rows, length, size), table_of(rows, 2 * size), unrecorded


def candidates(draw, rows, length, size, count):
    found = top_tokens.TOP_TOKENS.reference(draw(rows * length, size), count)
    return *(x.reshape(rows, length, -1) for x in found), table_of(rows, size), size


def top(draw, rows, size, count):
    # Coarse values, so that many tokens tie.
    return mx.round(draw(rows, size, scale=2)), count


def scan(draw, *sizes):
    projected, conv_state, state, layer = delta_inputs(draw, *sizes)
    return *gated_delta.CAUSAL_CONV.reference(projected, conv_state, layer)[:5], state


def gated_norm(draw, rows, tokens, heads):
    projected, _, _, layer = delta_inputs(draw, rows, tokens, heads)
    return draw(rows, tokens, heads[1], heads[3]), projected, layer


def attention_inputs(draw, rows, tokens, heads, pairs, bits=None):
    heads = AttentionHeads(*heads)
    gains = draw.wide(2, heads.dim) if heads.normed else mx.ones((2, heads.dim))
    layer = AttentionWeights(heads, gains, 1e-6, 1.14, kv_quant(bits, heads.dim))
    width = ((1 + heads.gated) * heads.query_heads + 2 * heads.kv_heads) * heads.dim
    projected = draw(rows, tokens, width + 10, scale=1 if heads.normed else 5)
    return projected, mx.abs(draw.wide(rows, tokens, pairs)) * 1e5, layer


def attention_gate(draw, rows, tokens, heads):
    projected, _, layer = attention_inputs(draw, rows, tokens, heads, 1)
    return draw(rows, tokens, heads[0], heads[2]), projected, layer.heads


def indexer_inputs(draw, rows, tokens, heads, pairs):
    heads = IndexerHeads(*heads)
    layer = IndexerWeights(heads, draw.wide(2, heads.dim), 1e-6, 1.14)
    projected = draw(rows, tokens, 10 + (heads.heads + 1) * heads.dim)
    window = draw.wide(rows, heads.block - 1, heads.dim + pairs)
    return projected, mx.abs(draw.wide(rows, tokens, pairs)) * 1e5, window, layer


def route(draw, rows, count, top, normalize):
    # Coarse values, so that many experts tie.
    return mx.round(draw(rows, count + 8, scale=4)) / 4, Routing(count, top, normalize)


def combine(draw, rows, top, width):
    places = mx.array(draw.random.permutation(rows * top).reshape(rows, top), mx.uint32)
    return draw(rows * top, width), places, draw.wide(rows, top + 1), draw(rows, width)


def expert_matrices(draw, count, outputs, width, widths):
    """`widths` has the bits and the group size of the routed experts, then of the shared one."""
    parts = []
    for shape, bits, group_size in (((count, outputs), *widths[:2]), ((outputs,), *widths[2:])):
        parts.append(mx.quantize(draw(*shape, width, scale=width**-0.5), group_size, bits))
        parts.append({"bits": bits, "group_size": group_size, "mode": "affine"})
    return moe.ExpertMatrices(*parts)


def experts_gate_up(draw, rows, count, top, hidden, width, widths):
    matrices = expert_matrices(draw, count, 2 * width, hidden, widths)
    return draw(rows, hidden), *route(draw, rows, count, top, top > 3), matrices


def experts_down(draw, rows, count, top, hidden, width, widths):
    routed = moe.ROUTE_EXPERTS.reference(*route(draw, rows, count, top, True))
    return draw(rows, top + 1, width), *routed, expert_matrices(draw, count, hidden, width, widths)


def add_norm(draw, rows, width):
    return draw(rows, 1, width), draw(rows, 1, width), draw.wide(width), 1e-6


def swiglu(draw, rows, width):
    return (draw(rows, 2 * width, scale=30),)


def few_rows(draw, rows, width, outputs, bits, group_size):
    matrix = mx.quantize(draw(outputs, width), group_size, bits)
    return draw(1, rows, width), matrix, {"bits": bits, "group_size": group_size, "mode": "affine"}


def tiled(draw, tiling, *sizes):
    return *few_rows(draw, *sizes), matmul.Tiling(*tiling)


def attention_parts(draw, lengths, tokens, heads, parts, bits=None):
    """What follows each length is NaN, as a recycled buffer may be."""
    quant = kv_quant(bits, heads[2])
    dense = [draw(1, 2 * heads[1], length + row, heads[2]) for row, length in enumerate(lengths)]
    buffers = [quantized(x, quant) for x in dense]
    for buffer, length in zip(buffers, lengths, strict=True):
        buffer[:, :, length:] = mx.array(2**32 - 1, mx.uint32) if bits else mx.nan
    queries = draw(len(lengths), heads[0], tokens, heads[2], scale=3)
    return queries, buffers, lengths, parts, quant


def attention_merge(draw, lengths, tokens, heads, parts):
    values = attention_parts(draw, lengths, tokens, heads, parts)
    projected, _, layer = attention_inputs(draw, len(lengths), tokens, heads, 1)
    return *decode_attention.ATTENTION_PARTS.reference(*values), projected, layer.heads


def block_scores(draw, lengths, tokens, heads):
    """What follows each row's complete blocks is NaN."""
    heads = IndexerHeads(*heads)
    buffers = [draw(1, 1, length // heads.block + 2, heads.dim) for length in lengths]
    for buffer in buffers:
        buffer[:, :, -2:] = mx.nan
    return draw(len(lengths), tokens, heads.heads, heads.dim), buffers, lengths, heads


def select_blocks(draw, tokens, width, kept):
    """The first token's scores are distinct. Each later one's are coarser, and more of them tie."""
    steps = mx.array([1e6, 30, 2, 0.2])[:tokens, None]
    return mx.round(mx.maximum(draw.wide(1, tokens, width) * steps, 0)) / steps + 0, kept


def sparse_parts(draw, lengths, tokens, heads, indexer_heads, parts, bits=None):
    *scored, index = block_scores(draw, lengths, tokens, indexer_heads)
    (chosen,) = indexer.SELECT_BLOCKS.reference(*indexer.block_scores(*scored, index), index.kept)
    return *attention_parts(draw, lengths, tokens, heads, parts, bits), chosen, index.block


def mixer_weights(draw, count, hidden, rank, *quants):
    """`quants` has the bits and the group size of Down and of Up, or None for a plain matrix."""
    width, linears = count * hidden, []
    for shape, sizes in zip([(rank, width), (width, rank)], quants, strict=True):
        matrix = draw(*shape, scale=4 * shape[1] ** -0.5)
        quant = sizes and {"bits": sizes[0], "group_size": sizes[1], "mode": "affine"}
        linears.append(Linear(tuple(mx.quantize(matrix, **quant)) if quant else (matrix,), quant))
    inject = draw(count, width, scale=4 * width**-0.5)
    return streams.MixerWeights(count, draw.wide(width), 1e-6, *linears, inject)


def mixer_inputs(draw, rows, count, hidden, *rest):
    arrays = draw(1, rows, count * hidden, scale=9), draw(1, rows, hidden, scale=5)
    return *arrays, draw.wide(1, rows, count), mixer_weights(draw, count, hidden, *rest)


def mixer_up(draw, *sizes):
    values = mixer_inputs(draw, *sizes)
    return *streams.MIXER_DOWN.reference(*values)[1:], values[-1]


def stream_mean(draw, rows, count, hidden):
    return draw(rows, count * hidden), draw(rows, count * hidden, scale=3), count


def slide_window(draw, counts, fresh, heads, window, block, dim):
    rows = len(counts)
    keys, values = (draw(rows, heads, window + block, dim) for _ in range(2))
    new = [draw(rows, 2 * heads, length, dim) for length in (fresh, block)]
    return keys, values, new[0], mx.array(counts), new[1]


def dynamic_conv(draw, rows, tokens, width, taps, group, side):
    dynamic = draw(rows, tokens, 2 * taps * width // group)
    return draw(rows, tokens, width), dynamic, draw.wide(2, taps, width), side


def select_path(draw, rows, length, count, rank, vocab=50):
    anchors = mx.array(draw.random.randint(vocab, size=rows), mx.int32)
    candidates = mx.array(draw.random.randint(vocab, size=(rows, length, count)), mx.uint32)
    links = draw(rows, length, rank), draw(vocab, rank), draw(vocab, rank)
    return anchors, candidates, rank**0.5 * draw.wide(rows, length, count), *links


CONTEXTS = [((150,), 5, (6, 1, 256), 3), ((3, 9, 4, 130, 5), 3, (4, 2, 32, False), 35)]
PACKED_CONTEXTS = [((70,), 1, (8, 1, 256), 2, 8), ((40, 17), 16, (2, 2, 96), 2, 4)]
REAL, WIDE_KEYS, WIDE_VALUES = (16, 48, 128, 128), (2, 6, 64, 32, True), (1, 1, 32, 96)
QWEN3, SMOL_LM = (16, 8, 128, False, True), (9, 3, 64, False, False)  # No gate; no norms either.
INDEXER, ODD_INDEXER = (4, 128, 4, 512), (5, 16, 3, 2)
SMALL_EXPERTS = (1, 5, 3, 96, 96, (8, 32, 4, 32))
# Flash-Next's Down reads rows of its real length, and so does its Up in the second.
WIDE_MIXER, DEEP_MIXER = (1, 4, 2560, 32, (4, 64), None), (1, 4, 32, 320, None, (8, 64))
ODD_MIXERS = [(6, 6, 48, 96, (6, 32), (4, 32)), (2, 3, 16, 8, None, None)]
SPARSE_CONTEXTS = [
    ((150,), 3, (12, 1, 256), (4, 8, 4, 9), 3),
    ((5, 40, 9), 5, (4, 2, 32), ODD_INDEXER, 1, 4),
]
_SIZES = [
    (pointwise.ADD_NORM, add_norm, [(2, 5120), (1, 7), (3, 300)]),
    (pointwise.SWIGLU, swiglu, [(1, 17408), (3, 100)]),
    (
        gated_delta.CAUSAL_CONV,
        conv,
        [(1, 4, REAL), (2, 2, WIDE_KEYS, 4, 50), (1, 7, WIDE_VALUES, 2)],
    ),
    (gated_delta.GATED_DELTA_SCAN, scan, [(1, 2, REAL), (2, 19, WIDE_KEYS), (1, 7, WIDE_VALUES)]),
    (gated_delta.GATED_DELTA_SCAN, scan, [(1, 8, WIDE_VALUES), (1, 1, (1, 2, 256, 32))]),
    (gated_delta.GATED_NORM, gated_norm, [(1, 2, REAL), (2, 3, WIDE_KEYS)]),
    (gated_delta.GATED_DELTA_STEP, delta_inputs, [(1, 1, REAL), (3, 1, WIDE_KEYS, 4, 50)]),
    (gated_delta.GATED_DELTA_STEP, delta_inputs, [(1, 1, (1, 1, 256, 256), 2)]),
    (gated_delta.GATED_DELTA_BLOCK, delta_inputs, [(1, 16, (1, 2, 128, 128)), (2, 2, WIDE_KEYS)]),
    (gated_delta.GATED_DELTA_VERIFY, delta_inputs, [(2, 9, WIDE_VALUES, 2)]),
    (gated_delta.GATED_DELTA_FOLD, fold, [(4, 16, WIDE_KEYS)]),
    (sampling_kernels.PENALIZE, penalize, [(3, 4, 2100), (1, 1, 300)]),
    (sampling_kernels.DRAW, candidates, [(6, 16, 300, 56), (3, 40, 9, 9)]),
    (top_tokens.TOP_TOKENS, top, [(2, 70_000, 20), (1, 300, 64), (3, 5, 5)]),
    (
        attention.ATTENTION_INPUTS,
        attention_inputs,
        [(2, 3, (24, 4, 256), 32), (1, 1, (3, 1, 48), 6)],
    ),
    (attention.ATTENTION_INPUTS, attention_inputs, [(2, 3, QWEN3, 64), (2, 3, SMOL_LM, 32)]),
    (
        attention.ATTENTION_INPUTS,
        attention_inputs,
        [(1, 1, (1, 1, 6, False, False), 3), (1, 2, (3, 1, 48, True, False), 6)],
    ),
    (
        attention.ATTENTION_INPUTS,
        attention_inputs,
        [(2, 3, (6, 2, 256), 32, 8), (1, 2, (3, 1, 96, False, False), 8, 4)],
    ),
    (attention.ATTENTION_GATE, attention_gate, [(1, 2, (24, 4, 256)), (2, 3, (3, 1, 48))]),
    (indexer.INDEXER_INPUTS, indexer_inputs, [(2, 2, INDEXER, 32), (1, 7, ODD_INDEXER, 1)]),
    (indexer.BLOCK_SCORES, block_scores, [((2061,), 1, INDEXER), ((35, 420), 35, ODD_INDEXER)]),
    (indexer.SELECT_BLOCKS, select_blocks, [(4, 22_400, 512), (4, 128, 3), (1, 384, 384)]),
    (sparse_attention.SPARSE_PARTS, sparse_parts, SPARSE_CONTEXTS),
    (streams.STREAM_NORM, mixer_inputs, [WIDE_MIXER, ODD_MIXERS[1]]),
    (streams.STREAM_MEAN, stream_mean, [(2, 4, 2560), (1, 3, 2)]),
    (streams.MIXER_DOWN, mixer_inputs, [WIDE_MIXER, *ODD_MIXERS]),
    (streams.MIXER_UP, mixer_up, [DEEP_MIXER, *ODD_MIXERS]),
    (moe.ROUTE_EXPERTS, route, [(5, 512, 10, True), (1, 12, 3, False), (2, 4, 4, True)]),
    (moe.COMBINE_EXPERTS, combine, [(2, 10, 2048), (1, 3, 70)]),
    (moe.EXPERTS_GATE_UP, experts_gate_up, [(2, 12, 8, 2048, 32, (4, 64, 8, 64)), SMALL_EXPERTS]),
    (moe.EXPERTS_DOWN, experts_down, [(2, 12, 10, 32, 512, (4, 64, 8, 64)), SMALL_EXPERTS]),
    (matmul.FEW_ROW_MATMUL, few_rows, [(1, 17408, 32, 4, 64), (3, 5120, 32, 4, 128)]),
    (matmul.FEW_ROW_MATMUL, few_rows, [(7, 96, 24, 8, 32), (2, 96, 8, 8, 32)]),
    (
        block_draft.SLIDE_WINDOW,
        slide_window,
        [((0, 8, 3), 8, 2, 30, 8, 128), ((9,), 9, 1, 5, 3, 8)],
    ),
    (block_draft.DYNAMIC_CONV, dynamic_conv, [(1, 8, 5120, 2, 16, 0), (2, 3, 300, 3, 4, 1)]),
    (block_draft.SELECT_PATH, select_path, [(1, 7, 16, 256), (8, 2, 3, 20), (1, 1, 5, 7)]),
    (
        matmul.SIMDGROUP_MATMUL,
        tiled,
        [((1, 4, 4, 2), 4, 1280, 64, 4, 64), ((1, 4, 8, 1), 7, 6144, 32, 4, 128)],
    ),
    (
        matmul.SIMDGROUP_MATMUL,
        tiled,
        [((2, 4, 4, 1), 19, 640, 33, 8, 64), ((4, 6, 8, 1), 35, 576, 56, 4, 32)],
    ),
    (decode_attention.ATTENTION_PARTS, attention_parts, CONTEXTS + PACKED_CONTEXTS),
    (decode_attention.ATTENTION_MERGE, attention_merge, CONTEXTS),
]
CASES = [(operation, make, size) for operation, make, sizes in _SIZES for size in sizes]


TYPED_CASES = [
    (case, dtype)
    for case in CASES
    for dtype in DTYPES
    if case[0] is not matmul.SIMDGROUP_MATMUL or dtype != "float32"
    if case[0] is not indexer.SELECT_BLOCKS or dtype == "float32"
]


RUNNER = gpu_runner() or emulator.emulate
needs_runner = [] if gpu_runner() else [emulator.needs_compiler]


def case_id(case):
    if isinstance(case, str):
        return case
    return f"{case[0].name}-{'x'.join(str(n).replace(' ', '') for n in case[2])}"


def arguments(case, dtype):
    return case[1](Draw(DTYPES[dtype]), *case[2])
