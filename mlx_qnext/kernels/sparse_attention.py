"""Attention over the blocks that the indexer chooses for each query, and its unfinished block.

Queries, buffers and lengths are as in `decode_attention`, and the indexer's queries and block keys
as in `indexer`. A prefill goes in tiles of tokens, so nothing of size tokens x context is built.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx

from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.decode_attention import ATTENTION_PARTS, DecodeAttention
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.indexer import (
    BLOCK_SCORES,
    SELECT_BLOCKS,
    IndexerHeads,
    block_scores,
    can_score,
    scores_width,
)
from mlx_qnext.kernels.launch import MAX_SEQUENCES, Operation
from mlx_qnext.kernels.matmul import QuantConfig, sample
from mlx_qnext.kernels.packed_kv import dequantized, quantized

TILE_BYTES = 2**26  # The most scratch for one tile of a prefill. Two are in memory at once.
# A step's part has at least this many positions, or merging would move more bytes than attending.
_SHORTEST_PART = 32
_MOST_PARTS = 128  # The merge takes 256, and a tail has up to 128.


class SparseAttention:
    """One layer's. A step takes four launches: scores, selection, parts, and the merge in `finish`.

    Only the first two take longer as the context grows. Without our kernels, each token's keys and
    values are gathered for MLX's attention.
    """

    def __init__(
        self,
        kernels: Kernels,
        heads: AttentionHeads,
        indexer: IndexerHeads,
        dtype: mx.Dtype,
        quant: QuantConfig | None = None,
    ) -> None:
        self._kernels, self._heads, self._indexer = kernels, heads, indexer
        self._dtype, self._quant = dtype, quant
        self._dense = DecodeAttention(kernels, heads, dtype, quant)
        self.finish = self._dense.finish

    def __call__(
        self,
        queries: mx.array,
        index_queries: mx.array,
        buffers: Sequence[mx.array],
        lengths: Sequence[int],
        block_keys: Sequence[mx.array],
        stepwise: bool,
    ) -> Sequence[mx.array]:
        """-> what `finish` takes."""
        if max(lengths) <= self._indexer.most_tokens:
            return (self._dense if stepwise else self._dense.mlx)(queries, buffers, lengths)
        if stepwise and self._usable:
            return self._step(queries, index_queries, buffers, lengths, block_keys)
        each = mx.split(queries, len(buffers)), mx.split(index_queries, len(buffers))
        return [mx.concatenate(list(map(self._in_tiles, *each, buffers, lengths, block_keys)))]

    def with_tails(
        self,
        queries: mx.array,
        index_queries: mx.array,
        buffers: Sequence[mx.array],
        lengths: Sequence[int],
        block_keys: Sequence[mx.array],
        tails: Sequence[mx.array],
        tail_lengths: Sequence[int],
    ) -> Sequence[mx.array]:
        """For one token whose context goes on into a second buffer, all of which it attends to."""
        indexer = self._indexer
        if self._usable:
            first = self._step(queries, index_queries, buffers, lengths, block_keys)
            pairs = zip(first, self._dense.parts(queries, tails, tail_lengths), strict=True)
            return [mx.concatenate(list(pair), axis=3) for pair in pairs]
        joined = []
        for n, (buffer, length) in enumerate(zip(buffers, lengths, strict=True)):
            chosen = self._choose(index_queries[n : n + 1], [block_keys[n]], [length])
            joined.append(buffer[:, :, _positions(chosen[0], length, indexer.block)[0][0]])
        lengths = [_attended(length, indexer.kept, indexer.block) for length in lengths]
        return self._dense.with_tails(queries, joined, lengths, tails, tail_lengths)

    def warm_up(self) -> None:
        """Check every variant and settle every choice, which the first calls would otherwise do."""
        _ = self._checked

    @property
    def _usable(self) -> bool:
        return self._checked and self._works

    @property
    def _works(self) -> bool:
        return self._dense.usable and SPARSE_PARTS.name not in self._kernels.fallbacks

    @cached_property
    def _checked(self) -> bool:
        """Runs each variant on random values, with a dense row beside a sparse one."""
        self._dense.warm_up()
        if not self._kernels.runner:
            return False
        heads, indexer, dtype = self._heads, self._indexer, self._dtype
        # The count of kept blocks is a run-time number, so a few serve to check the kernels.
        few = IndexerHeads(indexer.heads, indexer.dim, indexer.block, min(indexer.kept, 9))
        longest = 150 * indexer.block + 1
        buffer = quantized(sample((1, 2 * heads.kv_heads, longest, heads.dim), dtype), self._quant)
        keys = sample((1, 1, 150, indexer.dim), dtype, 1)
        # Metal builds another variant for under 8 chosen blocks.
        for rows, tokens in ((1, 3), (2, 3), *([(1, 1), (2, 1), (1, 8)] * (few.kept < 8))):
            lengths = [longest, tokens + 2][:rows]
            index = sample((rows, tokens, indexer.heads, indexer.dim), dtype, 2)
            chosen = self._choose(index, [keys] * rows, lengths, few)
            if self._works:
                queries = 2 * sample((rows, heads.query_heads, tokens, heads.dim), dtype, 3)
                context = [buffer] * rows, lengths, rows, self._quant, chosen, indexer.block
                self._kernels.run(SPARSE_PARTS, queries, *context)
        return True

    def _choose(
        self,
        index: mx.array,
        block_keys: Sequence[mx.array],
        lengths: Sequence[int],
        indexer: IndexerHeads | None = None,
    ) -> mx.array:
        """-> each query's blocks, [B, T, kept]. One with fewer also gets incomplete ones."""
        kernels, indexer = self._kernels, indexer or self._indexer
        if kernels.runner and can_score(indexer) and BLOCK_SCORES.name not in kernels.fallbacks:
            (scores,) = kernels.run(BLOCK_SCORES, index, block_keys, lengths, indexer)
        else:
            (scores,) = block_scores(index, block_keys, lengths, indexer)
        return kernels.run(SELECT_BLOCKS, scores, indexer.kept)[0]

    def _step(
        self,
        queries: mx.array,
        index: mx.array,
        buffers: Sequence[mx.array],
        lengths: Sequence[int],
        block_keys: Sequence[mx.array],
    ) -> list[mx.array]:
        (rows, heads, tokens, _), indexer = queries.shape, self._indexer
        groups = min(rows, MAX_SEQUENCES) * self._heads.kv_heads * tokens
        most = min(math.ceil(indexer.most_tokens / _SHORTEST_PART), _MOST_PARTS)
        parts = min(math.ceil(self._kernels.chip.threadgroups / groups), most)
        # With under 8 parts in all, the compiled merge would need a variant that is not checked.
        parts = max(parts, math.ceil(8 / heads))
        found: list[mx.array] = []
        for first in range(0, rows, MAX_SEQUENCES):
            own = slice(first, first + MAX_SEQUENCES)
            chosen = self._choose(index[own], block_keys[own], lengths[own])
            context = buffers[own], lengths[own], parts, self._quant, chosen, indexer.block
            found += self._kernels.run(SPARSE_PARTS, queries[own], *context)
        return found

    def _in_tiles(
        self, queries: mx.array, index: mx.array, buffer: mx.array, length: int, keys: mx.array
    ) -> mx.array:
        """One row's -> [1, Hq, T, D]. Its first tokens may still see their whole context."""
        indexer, tokens, fused = self._indexer, queries.shape[2], self._usable
        earlier = length - tokens
        dense = min(max(indexer.most_tokens - earlier, 0), tokens)
        tiles = self._dense.mlx(queries[:, :, :dense], [buffer], [earlier + dense]) if dense else []
        size = max(TILE_BYTES // _token_bytes(self._heads, indexer, self._dtype, length, fused), 1)
        for start in range(dense, tokens, size):
            stop = min(start + size, tokens)
            chosen = self._choose(index[:, start:stop], [keys], [earlier + stop])
            attend = self._in_one_part if fused else self._gathered
            tiles.append(attend(queries[:, :, start:stop], buffer, earlier + stop, chosen))
            if tokens - dense > size:  # Only two tiles' scratch is in memory at once.
                mx.async_eval(tiles[-1])
                mx.eval(tiles[-2:-1])
        return mx.concatenate(tiles, axis=2)

    def _in_one_part(
        self, queries: mx.array, buffer: mx.array, length: int, chosen: mx.array
    ) -> mx.array:
        context = [buffer], [length], 1, self._quant, chosen, self._indexer.block
        return self._kernels.run(SPARSE_PARTS, queries, *context)[0].squeeze(3).astype(self._dtype)

    def _gathered(
        self, queries: mx.array, buffer: mx.array, length: int, chosen: mx.array
    ) -> mx.array:
        """To MLX's attention, a token is a head, and the heads that share keys are its queries."""
        heads = self._heads
        positions, is_real = _positions(chosen[0], length, self._indexer.block)
        stored = mx.take(buffer, positions, axis=2).squeeze(0)  # `buffer[0]` would copy it whole.
        keys, values = mx.split(dequantized(stored, self._dtype, self._quant), 2)
        grouped = mx.unflatten(queries[0], 0, (heads.kv_heads, -1)).swapaxes(1, 2)
        attended = mx.fast.scaled_dot_product_attention(
            grouped, keys, values, scale=heads.dim**-0.5, mask=is_real[:, None]
        )
        return attended.swapaxes(1, 2).reshape(queries.shape)


def prefill_scratch(
    heads: AttentionHeads, indexer: IndexerHeads, dtype: mx.Dtype, tokens: int, context: int
) -> int:
    """The most bytes that the tiles of a prefill's chunk hold at once, with or without kernels."""
    if context <= indexer.most_tokens:
        return 0
    each = _token_bytes(heads, indexer, dtype, context, fused=False)
    keys = 4 * indexer.dim * (context // indexer.block)  # MLX scores them in float32.
    return min(tokens * each, 2 * max(TILE_BYTES, each)) + 2 * keys


def _token_bytes(
    heads: AttentionHeads, indexer: IndexerHeads, dtype: mx.Dtype, context: int, fused: bool
) -> int:
    """The scratch for each token of a tile."""
    scores = 4 * scores_width([context], indexer)
    own = 4 * indexer.kept + heads.query_heads * heads.dim * (4 + 2 * dtype.size)
    if fused and can_score(indexer):
        return own + scores
    # MLX holds each head's scores before and after the ReLU, and about four more arrays to sort.
    own += (2 * indexer.heads + 4) * scores
    # The gathered keys and values count three times, since they may be dequantized.
    gathered = 6 * heads.kv_heads * heads.dim * dtype.size + 8 * heads.query_heads
    return own if fused else own + indexer.most_tokens * gathered


def _attended(visible: int, kept: int, block: int) -> int:
    """How many of the tokens that a query sees it attends to."""
    return min(visible, kept * block + visible % block)


def _positions(chosen: mx.array, length: int, block: int) -> tuple[mx.array, mx.array]:
    """chosen [T, kept] -> each query's positions [T, most tokens], and which of them are real."""
    tokens, kept = chosen.shape
    order = mx.arange((kept + 1) * block - 1)
    visible = mx.arange(length - tokens + 1, length + 1)[:, None]
    skipped = mx.maximum(visible // block - kept, 0) * block
    within = chosen[:, mx.minimum(order // block, kept - 1)].astype(mx.int32)
    positions = mx.where(order < kept * block, within * block + order % block, order + skipped)
    return mx.minimum(positions, visible - 1), positions < visible


def _parts_reference(
    queries: mx.array,
    buffers: Sequence[mx.array],
    lengths: Sequence[int],
    parts: int,
    quant: QuantConfig | None,
    chosen: mx.array,
    block: int,
) -> list[mx.array]:
    """As `attention_parts`, but each token's context is its `chosen` [B, T, kept] blocks."""
    (rows, _, tokens, _), kept = queries.shape, chosen.shape[2]
    contexts, counts = [], []
    for buffer, length, blocks in zip(buffers, lengths, chosen, strict=True):
        positions, _ = _positions(blocks, length, block)
        contexts += [buffer[:, :, each] for each in positions]
        counts += [_attended(length - n, kept, block) for n in reversed(range(tokens))]
    alone = queries.swapaxes(1, 2).flatten(0, 1)[:, :, None]
    found = ATTENTION_PARTS.reference(alone, contexts, counts, parts, quant)
    return [mx.unflatten(x.squeeze(2), 0, (rows, tokens)).swapaxes(1, 2) for x in found]


# It shares its source with `attention_parts`, and has its own name, so that it falls back alone.
SPARSE_PARTS: Operation[...] = Operation(
    "sparse_attention_parts", _parts_reference, ATTENTION_PARTS.launch
)
