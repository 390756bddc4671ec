"""Finding the likeliest tokens without sorting the vocabulary."""

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels

_BLOCK = 128


def top_tokens(kernels: Kernels, logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """[N, vocab] -> each row's `count` best tokens, best first, and their float32 logits.

    They lie in the `count` blocks with the highest maxima, so two short sorts find them.
    """
    rows, size = logits.shape
    if count * _BLOCK >= size:
        tokens = mx.argsort(-logits, axis=-1)[:, :count]
        return tokens, _take(logits, tokens).astype(mx.float32)
    if ragged := -size % _BLOCK:
        logits = mx.pad(logits, [(0, 0), (0, ragged)], constant_values=-mx.inf)
    best_blocks = mx.argsort(-logits.reshape(rows, -1, _BLOCK).max(axis=-1), axis=-1)[:, :count]
    tokens = (best_blocks[..., None] * _BLOCK + mx.arange(_BLOCK, dtype=mx.uint32)).flatten(1)
    tokens = _take(tokens, mx.argsort(-_take(logits, tokens), axis=-1)[:, :count])
    return tokens, _take(logits, tokens).astype(mx.float32)


def _take(values: mx.array, columns: mx.array) -> mx.array:
    return mx.take_along_axis(values, columns, axis=-1)
