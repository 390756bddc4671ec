"""Sparse attention's indexer: a key for each block of tokens, and each query's best blocks.

    projected  [B, T, ... + H * query + raw key]  its last H + 1 parts are read, each D wide
    window     [B, block - 1, D + pairs], float32  the last raw keys, each with its RoPE angles

A block's key is the mean of its raw keys, normed, and rotated to its first token's position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from mlx_qnext.kernels.attention import rotated
from mlx_qnext.kernels.launch import (
    MAX_THREADS,
    Launch,
    Operation,
    buffer_slots,
    group_per_row,
    launch_of,
    metal_source,
    simd_group_per_head,
    slots_header,
)

_CHUNK = 128  # Blocks. A threadgroup scores this many, and a SIMD group ranks this many at once.
_TOKENS = 32  # That a threadgroup scores for each key that it reads.


@dataclass(frozen=True)
class IndexerHeads:
    heads: int
    dim: int
    block: int  # The tokens in a block.
    kept: int  # The most complete blocks that a query attends to.

    @property
    def most_tokens(self) -> int:
        """That a query attends to. Up to this length, attention is dense."""
        return (self.kept + 1) * self.block - 1


@dataclass(frozen=True)
class IndexerWeights:
    """`gains` is float32 [2, D], for queries and then keys. `magnitude` is as for attention."""

    heads: IndexerHeads
    gains: mx.array
    eps: float
    magnitude: float


def _template(heads: IndexerHeads, dtype: mx.Dtype) -> dict[str, int | bool | mx.Dtype]:
    return {"T": dtype, "HEADS": heads.heads, "DIM": heads.dim, "BLOCK": heads.block}


def _inputs_reference(
    projected: mx.array, angles: mx.array, window: mx.array, layer: IndexerWeights
) -> list[mx.array]:
    """-> queries [B, T, H, D]; block keys [B, T, D]; the window and all after it; the next window.

    Each token gets the key of the block that would end with it, so nothing here depends on the
    context's length, and it can be compiled. The cache keeps only the real blocks' keys.
    """
    heads, tokens, dim = layer.heads, projected.shape[1], layer.heads.dim
    own = projected[..., -(heads.heads + 1) * dim :].astype(mx.float32)
    seen = mx.concatenate([window, mx.concatenate([own[..., -dim:], angles], axis=-1)], axis=1)
    means = mx.stack([seen[:, n : n + tokens, :dim] for n in range(heads.block)]).mean(axis=0)

    def prepared(x: mx.array, gain: mx.array, angles: mx.array) -> mx.array:
        normed = mx.fast.rms_norm(x, gain, layer.eps)
        return rotated(normed, angles, layer.magnitude).astype(projected.dtype)

    queries = mx.unflatten(own[..., :-dim], -1, (-1, dim))
    return [
        prepared(queries, layer.gains[0], angles[:, :, None]),
        prepared(means, layer.gains[1], seen[:, :tokens, dim:]),
        seen,
        mx.contiguous(seen[:, tokens:]),  # A slice would keep the whole chunk in memory.
    ]


def _inputs_launch(
    projected: mx.array, angles: mx.array, window: mx.array, layer: IndexerWeights
) -> Launch:
    heads, dtype, (batch, tokens, width) = layer.heads, projected.dtype, projected.shape
    if heads.block < 2:
        raise ValueError("it needs blocks of at least two tokens")
    return launch_of(
        "indexer_inputs",
        simd_group_per_head(batch * tokens, heads.heads + 1),
        {"projected": projected, "angles": angles, "window": window, "gains": layer.gains},
        {
            "queries": ((batch, tokens, heads.heads, heads.dim), dtype),
            "block_keys": ((batch, tokens, heads.dim), dtype),
            "seen": ((batch, heads.block - 1 + tokens, window.shape[2]), mx.float32),
            "next_window": (window.shape, mx.float32),
        },
        _template(heads, dtype) | {"PAIRS": angles.shape[-1], "WIDTH": width},
        EPS=layer.eps,
        MAGNITUDE=layer.magnitude,
    )


def block_scores(
    queries: mx.array,
    block_keys: Sequence[mx.array],
    lengths: Sequence[int],
    heads: IndexerHeads,
    exactly: bool = False,
) -> list[mx.array]:
    """queries [B, T, H, D] and B buffers [1, 1, capacity, D] -> float32 [B, T, blocks or more].

    `lengths` counts tokens, the last T being the queries' own. No score is negative, and a block
    that is not complete at a query scores zero, so it loses to every block that is. `exactly`
    avoids `@`, which some GPUs compute with ten bits of precision, and takes D times the memory.
    """
    rows, width = [], scores_width(lengths, heads)
    for query, buffer, length in zip(queries.astype(mx.float32), block_keys, lengths, strict=True):
        keys = buffer[0, 0, : max(length // heads.block, 1)].astype(mx.float32)
        flat = query.flatten(0, 1)  # A batched product may copy the keys for each token.
        dots = (flat[:, None] * keys).sum(axis=-1) if exactly else flat @ keys.T
        dots = mx.unflatten(dots, 0, query.shape[:2])
        complete = mx.arange(length - len(query) + 1, length + 1)[:, None] // heads.block
        scores = mx.where(mx.arange(len(keys)) < complete, mx.maximum(dots, 0).sum(axis=1), 0)
        rows.append(mx.pad(scores, [(0, 0), (0, width - len(keys))]))
    return [mx.stack(rows)]


def scores_width(lengths: Sequence[int], heads: IndexerHeads) -> int:
    return math.ceil(max(max(lengths) // heads.block, heads.kept) / _CHUNK) * _CHUNK


def can_score(heads: IndexerHeads) -> bool:
    """Whether the `block_scores` kernel serves these heads."""
    return heads.dim in (8, 16, 32, 64, 128, 256)


def _scores_launch(
    queries: mx.array, block_keys: Sequence[mx.array], lengths: Sequence[int], heads: IndexerHeads
) -> Launch:
    if not can_score(heads):
        raise ValueError("it needs a head size that is a power of two, from 8 to 256")
    rows, tokens = queries.shape[:2]
    slots, width = buffer_slots(block_keys), scores_width(lengths, heads)
    grid = (width // _CHUNK * MAX_THREADS, math.ceil(tokens / _TOKENS), rows)
    return Launch(
        "block_scores",
        metal_source("block_scores"),
        slots_header(len(slots)),
        {"queries": queries, **slots},
        {"scores": ((rows, tokens, width), mx.float32)},
        _template(heads, queries.dtype) | {"TOKENS": _TOKENS},
        grid,
        (MAX_THREADS, 1, 1),
        [tokens, width, *lengths, *[0] * (len(slots) - rows)],
    )


def _select_reference(scores: mx.array, kept: int) -> list[mx.array]:
    """[B, T, blocks] -> the best blocks in ascending order, [B, T, kept]. The lower wins a tie."""
    return [mx.sort(mx.argsort(-scores, axis=-1)[..., :kept], axis=-1)]


def _select_launch(scores: mx.array, kept: int) -> Launch:
    rows, tokens, width = scores.shape
    if width % _CHUNK or width < kept:
        raise ValueError(f"it needs a multiple of {_CHUNK} scores, and at least {kept}")
    launch = launch_of(
        "select_blocks",
        group_per_row(rows * tokens),
        {"scores": scores},
        {"chosen": ((rows, tokens, kept), mx.uint32)},
        {},
    )
    return replace(launch, numbers=(kept, width // _CHUNK))


INDEXER_INPUTS = Operation("indexer_inputs", _inputs_reference, _inputs_launch)
BLOCK_SCORES: Operation[...] = Operation(
    "block_scores", partial(block_scores, exactly=True), _scores_launch
)
SELECT_BLOCKS = Operation("select_blocks", _select_reference, _select_launch)
