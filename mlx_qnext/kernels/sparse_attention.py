"""Attention over the blocks that the indexer chooses for each query, and its unfinished block.

Queries, buffers and lengths are as in `decode_attention`, and the indexer's queries and block keys
as in `indexer`. A prefill goes in tiles of tokens, so nothing of size tokens x context is built.
"""

from collections.abc import Sequence

import mlx.core as mx

from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.decode_attention import DecodeAttention
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.indexer import IndexerHeads, block_scores, select_blocks
from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.kernels.packed_kv import dequantized

TILE_BYTES = 2**27  # The most scratch for one tile of a prefill. Two are in memory at once.


class SparseAttention:
    """One layer's."""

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
        self.finish, self.warm_up = self._dense.finish, self._dense.warm_up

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
        each = mx.split(queries, len(buffers)), mx.split(index_queries, len(buffers))
        return [mx.concatenate(list(map(self._gathered, *each, buffers, lengths, block_keys)))]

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
        if max(lengths) > indexer.most_tokens:
            (scores,) = block_scores(index_queries, block_keys, lengths, indexer)
            rows = zip(buffers, select_blocks(scores, indexer.kept)[0], lengths, strict=True)
            buffers = [x[:, :, _positions(chosen, n, indexer)[0][0]] for x, chosen, n in rows]
            lengths = [min(n, indexer.kept * indexer.block + n % indexer.block) for n in lengths]
        return self._dense.with_tails(queries, buffers, lengths, tails, tail_lengths)

    def _gathered(
        self, queries: mx.array, index: mx.array, buffer: mx.array, length: int, keys: mx.array
    ) -> mx.array:
        (scores,) = block_scores(index, [keys], [length], self._indexer)
        (chosen,) = select_blocks(scores, self._indexer.kept)
        positions, is_real = _positions(chosen[0], length, self._indexer)
        stored = mx.take(buffer[0], positions, axis=1).swapaxes(0, 1)
        keys, values = mx.split(dequantized(stored, self._dtype, self._quant), 2, axis=1)
        scale, mask = self._heads.dim**-0.5, is_real[:, None, None]
        return mx.fast.scaled_dot_product_attention(
            queries.swapaxes(0, 2), keys, values, scale=scale, mask=mask
        ).swapaxes(0, 2)


def prefill_scratch(
    heads: AttentionHeads, indexer: IndexerHeads, dtype: mx.Dtype, tokens: int, context: int
) -> int:
    """The most bytes that the tiles of a prefill's chunk hold at once."""
    return 2 * TILE_BYTES if context > indexer.most_tokens else 0


def _positions(chosen: mx.array, length: int, indexer: IndexerHeads) -> tuple[mx.array, mx.array]:
    """chosen [T, kept] -> each query's positions [T, most tokens], and which of them are real."""
    block, order = indexer.block, mx.arange(indexer.most_tokens)
    visible = mx.arange(length - len(chosen) + 1, length + 1)[:, None]
    skipped = mx.maximum(visible // block - indexer.kept, 0) * block
    within = chosen[:, mx.minimum(order // block, indexer.kept - 1)].astype(mx.int32)
    is_chosen = order < indexer.kept * block
    positions = mx.where(is_chosen, within * block + order % block, order + skipped)
    return mx.minimum(positions, visible - 1), positions < visible
