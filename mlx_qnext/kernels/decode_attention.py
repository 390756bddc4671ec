"""Attention for a few tokens, of one sequence or of several with a KV buffer each.

    queries  [B, Hq, T, D]
    buffers  B arrays [1, key heads then value heads, capacity, D]
    lengths  the positions filled in each buffer, the last T being the queries' own

As in flash decoding, the context is split into parts that run in parallel and are then merged. The
parts take four positions each in rotation.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.launch import (
    MAX_THREADS,
    SIMD_WIDTH,
    Launch,
    Operation,
    Threads,
    group_per_row,
    launch_of,
)

_SEQUENCES = 8  # In one launch.
_TOGETHER = 4  # Consecutive positions that go to one part.
_LONG_CONTEXT = 8192  # From this length there are more parts.


class DecodeAttention:
    """Runs our kernels only for the sizes at which they beat MLX's attention on this GPU."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._faster: dict[Hashable, bool] = {}

    def __call__(
        self,
        queries: mx.array,
        buffers: Sequence[mx.array],
        lengths: Sequence[int],
        mlx_attention: Callable[[mx.array], mx.array],
    ) -> Sequence[mx.array]:
        """-> the parts to merge, or else the whole result [B, Hq, T, D] of `mlx_attention`."""
        (rows, _, tokens, dim), longest = queries.shape, max(lengths)
        if not self._kernels.runner or dim not in (32, 64, 128, 256):
            return [mlx_attention(queries)]
        parts = 64 if longest < _LONG_CONTEXT else 256

        def whole(queries: mx.array) -> mx.array:
            found = self._parts(queries, buffers, lengths, parts)
            return self.merged(found, queries.dtype).swapaxes(1, 2)

        # One timing serves all contexts within a factor of four.
        kind = (rows, tokens, parts, max(longest, 256).bit_length() // 2)
        if kind not in self._faster and self._usable:
            self._check(queries.shape, queries.dtype, buffers[0].shape[1], parts)
        if kind not in self._faster and self._usable:
            calls = {"mlx": [mlx_attention] * 4, "ours": [whole] * 4}
            winner = self._kernels.tuner.fastest(str(kind), queries, lambda: calls, True)
            self._faster[kind] = winner == "ours"
        if self._usable and self._faster[kind]:
            return self._parts(queries, buffers, lengths, parts)
        return [mlx_attention(queries)]

    def merged(self, attended: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
        """What a call returned -> [B, T, Hq, D]. Unlike the call, this can be compiled."""
        if len(attended) == 1:
            return attended[0].swapaxes(1, 2)
        sums, peaks, masses = attended
        return self._kernels.run(ATTENTION_MERGE, sums, peaks, masses, dtype)[0]

    @property
    def _usable(self) -> bool:
        """After a fallback MLX's attention runs, since the references are too slow for that."""
        return not self._kernels.fallbacks.keys() & {ATTENTION_PARTS.name, ATTENTION_MERGE.name}

    def _parts(
        self, queries: mx.array, buffers: Sequence[mx.array], lengths: Sequence[int], parts: int
    ) -> Sequence[mx.array]:
        if len(buffers) <= _SEQUENCES:
            return self._kernels.run(ATTENTION_PARTS, queries, buffers, lengths, parts)
        runs = (slice(first, first + _SEQUENCES) for first in range(0, len(buffers), _SEQUENCES))
        found = (self._parts(queries[r], buffers[r], lengths[r], parts) for r in runs)
        return [mx.concatenate(list(arrays)) for arrays in zip(*found, strict=True)]

    def _check(self, shape: tuple[int, ...], dtype: mx.Dtype, kv_heads: int, parts: int) -> None:
        """Check the kernels on random values: with two long parts, then with many short ones."""
        rows, key = shape[0], mx.random.key(0)
        queries = mx.random.normal(shape, key=key).astype(dtype)
        size = (1, kv_heads, (parts + rows) * _TOGETHER, shape[-1])
        buffer = mx.random.normal(size, key=key).astype(dtype)
        buffers = [buffer * (-1) ** row for row in range(rows)]
        self._parts(queries, buffers, [25 + row for row in range(rows)], 2)
        if self._usable:
            lengths = [size[2] - row for row in range(rows)]
            self.merged(self._parts(queries, buffers, lengths, parts), dtype)


def _parts_reference(
    queries: mx.array, buffers: Sequence[mx.array], lengths: Sequence[int], parts: int
) -> list[mx.array]:
    """-> float32 sums of values [B, Hq, T, parts, D], and each sum's top score and total weight."""
    _, heads, tokens, dim = queries.shape
    rows = []
    for query, buffer, length in zip(queries.astype(mx.float32), buffers, lengths, strict=True):
        room = -length % (parts * _TOGETHER)
        positions = mx.arange(length + room).reshape(-1, parts, _TOGETHER).swapaxes(0, 1).flatten(1)
        dealt = buffer[0][:, mx.minimum(positions, length - 1)].astype(mx.float32)
        keys, values = mx.split(mx.repeat(dealt, 2 * heads // len(dealt), axis=0)[:, None], 2)
        scores = (query[:, :, None, None] * dim**-0.5 * keys).sum(axis=-1)
        visible = positions <= mx.arange(length - tokens, length)[:, None, None]
        peaks = mx.where(visible, scores, -mx.inf).max(axis=-1)
        weights = mx.where(visible, mx.exp(scores - peaks[..., None]), 0)
        rows.append([(weights[..., None] * values).sum(axis=-2), peaks, weights.sum(axis=-1)])
    return [mx.stack(list(arrays)) for arrays in zip(*rows, strict=True)]


def _parts_launch(
    queries: mx.array, buffers: Sequence[mx.array], lengths: Sequence[int], parts: int
) -> Launch:
    rows, heads, tokens, dim = queries.shape
    kv_heads = buffers[0].shape[1] // 2
    group = heads // kv_heads
    together = next(n for n in range(MAX_THREADS // SIMD_WIDTH, 0, -1) if group % n == 0)
    sizes = [n for x, length in zip(buffers, lengths, strict=True) for n in (length, x.shape[2])]
    choices = "".join(f"row == {n} ? kv{n} : " for n in range(1, rows))
    each_part = ((rows, heads, tokens, parts), mx.float32)
    launch = launch_of(
        "attention_parts",
        Threads((SIMD_WIDTH * parts, heads, rows), (SIMD_WIDTH, together, 1)),
        {"queries": queries, **{f"kv{n}": x for n, x in enumerate(buffers)}},
        {"sums": ((*each_part[0], dim), mx.float32), "peaks": each_part, "masses": each_part},
        {"T": queries.dtype, "HQ": heads, "HKV": kv_heads, "DIM": dim, "TOKENS": tokens},
        SCALE=dim**-0.5,
    )
    header = f"#define BUFFER_OF(row) ({choices}kv0)\n{launch.header}"
    return replace(launch, header=header, numbers=[parts, *sizes])


def _merge_reference(
    sums: mx.array, peaks: mx.array, masses: mx.array, dtype: mx.Dtype
) -> list[mx.array]:
    """-> [B, T, Hq, D]."""
    shares = mx.exp(peaks - peaks.max(axis=-1, keepdims=True))
    shares = shares / (shares * masses).sum(axis=-1, keepdims=True)
    return [(shares[..., None] * sums).sum(axis=-2).swapaxes(1, 2).astype(dtype)]


def _merge_launch(sums: mx.array, peaks: mx.array, masses: mx.array, dtype: mx.Dtype) -> Launch:
    rows, heads, tokens, parts, dim = sums.shape
    return launch_of(
        "attention_merge",
        group_per_row(rows * heads * tokens, dim),
        {"sums": sums, "peaks": peaks, "masses": masses},
        {"attended": ((rows, tokens, heads, dim), dtype)},
        {"T": dtype, "HQ": heads, "DIM": dim, "TOKENS": tokens, "PARTS": parts},
    )


ATTENTION_PARTS = Operation("attention_parts", _parts_reference, _parts_launch)
ATTENTION_MERGE = Operation("attention_merge", _merge_reference, _merge_launch)
