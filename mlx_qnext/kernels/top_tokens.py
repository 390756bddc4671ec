"""Finding the likeliest tokens without sorting the vocabulary."""

from dataclasses import replace

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.launch import MAX_THREADS, Launch, Operation, group_per_row, launch_of

_BLOCK = MAX_THREADS
_MOST = 64  # The kernel picks one token at a time, so sorting is quicker for more.


def top_tokens(kernels: Kernels, logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """[N, vocab] -> each row's `count` best tokens, best first, and their float32 logits."""
    count = min(count, logits.shape[1])
    if count > _MOST:
        tokens, values = _reference(logits, count)
    else:
        tokens, values = kernels.run(TOP_TOKENS, logits, count)
    return tokens, values


def _in_blocks(logits: mx.array) -> mx.array:
    if ragged := -logits.shape[1] % _BLOCK:
        logits = mx.pad(logits, [(0, 0), (0, ragged)], constant_values=-mx.inf)
    return logits.reshape(len(logits), -1, _BLOCK)


def _reference(logits: mx.array, count: int) -> list[mx.array]:
    """The best tokens lie in the `count` blocks with the highest maxima. Ties go to the lowest."""
    if count * _BLOCK >= logits.shape[1]:
        tokens = _best(logits, count)
    else:
        blocks = _in_blocks(logits)
        best_blocks = mx.sort(_best(blocks.max(axis=-1), count), axis=-1)
        tokens = (best_blocks[..., None] * _BLOCK + mx.arange(_BLOCK, dtype=mx.uint32)).flatten(1)
        tokens = _take(tokens, _best(_take(blocks.flatten(1), tokens), count))
    return [tokens, _take(logits, tokens).astype(mx.float32)]


def _launch(logits: mx.array, count: int) -> Launch:
    shape = (len(logits), count)
    launch = launch_of(
        "top_tokens",
        group_per_row(len(logits)),
        {"logits": logits, "maxima": _in_blocks(logits).max(axis=-1)},
        {"tokens": (shape, mx.uint32), "values": (shape, mx.float32)},
        {"T": logits.dtype, "MOST": _MOST},
    )
    return replace(launch, numbers=[count])


def _best(values: mx.array, count: int) -> mx.array:
    return mx.argsort(-values, axis=-1)[:, :count]


def _take(values: mx.array, columns: mx.array) -> mx.array:
    return mx.take_along_axis(values, columns, axis=-1)


TOP_TOKENS = Operation("top_tokens", _reference, _launch)
