"""The attention mixer, in three parts: only the middle one depends on the context's length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.attention import (
    ATTENTION_GATE,
    ATTENTION_INPUTS,
    AttentionHeads,
    AttentionWeights,
)
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.gated_delta import MAX_BLOCK
from mlx_qnext.kernels.product import usual_product
from mlx_qnext.kernels.short_attention import ShortAttention
from mlx_qnext.model.kv_cache import KVCache, kv_packing
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.pacing import Pacer

# At head size 256 MLX may build every score, so one call is given at most this many.
MAX_SCORES = 2**27
# MLX's kernel for short queries takes this many tokens times query heads per KV head.
_SHORT_QUERIES = 32


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    project: Projection
    weights: AttentionWeights
    output: Linear
    short: ShortAttention

    def new_cache(self, dtype: mx.Dtype, capacity: int, bits: int | None) -> KVCache:
        heads = self.weights.heads
        return KVCache.empty(
            heads.kv_heads, heads.dim, dtype, capacity, kv_packing(bits, heads.dim)
        )

    def begin(self, x: mx.array, angles: mx.array) -> list[mx.array]:
        """x [B, T, hidden] -> the projection, for `finish`; queries and keys_values, to attend."""
        projected = self.project(x)
        return [projected, *self.kernels.run(ATTENTION_INPUTS, projected, angles, self.weights)]

    def attend(
        self, queries: mx.array, keys_values: mx.array, caches: Sequence[KVCache], stepwise: bool
    ) -> tuple[Sequence[mx.array], tuple[KVCache, ...]]:
        """-> the result, for `finish`. Each row reads its own cache, so rows need no padding."""
        appended = tuple(map(KVCache.append, caches, mx.split(keys_values, len(caches))))

        def usual(queries: mx.array) -> mx.array:
            rows = zip(mx.split(queries, len(caches)), appended, strict=True)
            return mx.concatenate([_attend(row, cache, self.weights.heads) for row, cache in rows])

        if caches[0].buffer.packing or not stepwise:
            return [usual(queries)], appended
        buffers = [cache.buffer.arrays[0] for cache in appended]
        return self.short(queries, buffers, [cache.length for cache in appended], usual), appended

    def finish(self, projected: mx.array, *attended: mx.array) -> mx.array:
        by_token = self.short.merged(attended, projected.dtype)
        (gated,) = self.kernels.run(ATTENTION_GATE, by_token, projected, self.weights.heads)
        return self.output(gated)


def score_blocks(
    heads: AttentionHeads, tokens: int, context: int, limit: int = MAX_SCORES
) -> Iterator[tuple[slice, list[slice]]]:
    """Runs of query heads, each with its runs of tokens, that have at most `limit` scores apiece.

    Heads are divided before tokens, because MLX's fused kernel on the M5 wants 1,024 queries.
    """
    group = heads.query_heads // heads.kv_heads
    sizes = [heads.query_heads, *(size for size in range(group, 0, -1) if group % size == 0)]
    width = next((size for size in sizes if size * tokens * context <= limit), 1)
    length = max(limit // (width * context), 1)
    runs = [slice(start, min(start + length, tokens)) for start in range(0, tokens, length)]
    for first in range(0, heads.query_heads, width):
        yield slice(first, first + width), runs


def _attend(queries: mx.array, cache: KVCache, heads: AttentionHeads) -> mx.array:
    tokens, context = queries.shape[2], cache.length
    group, every = heads.query_heads // heads.kv_heads, range(heads.kv_heads)
    if (most := max(_SHORT_QUERIES // group, 1)) < tokens <= MAX_BLOCK:
        parts = (queries[:, :, start : start + most] for start in range(0, tokens, most))
        ends = (min(end, context) for end in range(context - tokens + most, context + most, most))
        blocks = [
            _causal_attention(q, cache, every, end) for q, end in zip(parts, ends, strict=True)
        ]
        return mx.concatenate(blocks, axis=2)
    if heads.query_heads * tokens * context <= MAX_SCORES:
        return _causal_attention(queries, cache, every, context)
    pacer, results = Pacer(), []
    for some, runs in score_blocks(heads, tokens, context, MAX_SCORES):
        shared = range(some.start // group, (some.stop - 1) // group + 1)
        blocks = []
        for run in runs:
            seen = context - tokens + run.stop
            blocks.append(_causal_attention(queries[:, some, run], cache, shared, seen))
            pacer.submit(blocks[-1])
        results.append(mx.concatenate(blocks, axis=2))
    return mx.concatenate(results, axis=1)


def _causal_attention(queries: mx.array, cache: KVCache, heads: range, seen: int) -> mx.array:
    """The queries are those of the last positions before `seen`, and read these KV `heads`."""
    (keys, values), (_, _, tokens, dim) = cache.read(heads, seen), queries.shape
    if (packing := cache.buffer.packing) is None:
        mask = "causal" if tokens > 1 else None
        return mx.fast.scaled_dot_product_attention(
            queries, keys[0], values[0], scale=dim**-0.5, mask=mask
        )
    # Products on the packed arrays, so that the context is never unpacked.
    grouped = (queries * dim**-0.5).reshape(1, len(heads), -1, tokens, dim)
    keys, values = ([array[:, :, None] for array in arrays] for arrays in (keys, values))
    scores = usual_product(grouped, keys, packing)
    if tokens > 1:
        visible = mx.arange(seen) <= mx.arange(seen - tokens, seen)[:, None]
        scores = mx.where(visible, scores, -mx.inf)
    weights = mx.softmax(scores, axis=-1, precise=True)
    return usual_product(weights, values, packing, transpose=False).reshape(queries.shape)
