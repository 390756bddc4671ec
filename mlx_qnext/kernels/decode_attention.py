"""Attention for a few tokens, of one sequence or of several with a KV buffer each.

    queries  [B, Hq, T, D]
    buffers  B arrays [1, key heads then value heads, capacity, D], or packed if quantized
    lengths  the positions filled in each buffer, the last T being the queries' own

As in flash decoding, the context is split into parts that run in parallel and are then merged. The
parts take a few positions each in rotation. Their number does not depend on the context, so the
merge can be compiled.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import product

import mlx.core as mx

from mlx_qnext.kernels.attention import ATTENTION_GATE, AttentionHeads
from mlx_qnext.kernels.autotune import Contender
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.launch import (
    MAX_SEQUENCES,
    MAX_THREADS,
    SIMD_WIDTH,
    Launch,
    Operation,
    buffer_slots,
    group_per_row,
    launch_of,
    metal_source,
    slots_header,
)
from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.kernels.mlx_attention import MlxAttention
from mlx_qnext.kernels.packed_kv import dequantized, quantized

# A threadgroup takes one tile of eight queries, or two, over 32 positions at a time, or 16. More of
# either would not fit in an Apple GPU's registers.
_TILES, _STEP = 2, 32
_FEWEST_PARTS = 16  # For one token, so that one long sequence does not hold up a batch.
_MOST_PARTS = 128

# The sizes at which our kernels race MLX's attention. Each stands for the sizes around it.
_ROWS, _TOKENS, _CONTEXTS = (1, 8), (1, 4, 8), (2048, 16384)
_LONG_CONTEXT = 8192
_RACE_BYTES = 2**26  # The most in each of a race's two buffers.


class DecodeAttention:
    """One layer's. Runs our kernels at the sizes where they beat MLX's attention on this GPU."""

    def __init__(
        self,
        kernels: Kernels,
        heads: AttentionHeads,
        dtype: mx.Dtype,
        quant: QuantConfig | None = None,
    ) -> None:
        self._kernels, self._heads, self._dtype, self._quant = kernels, heads, dtype, quant
        self.mlx = MlxAttention(kernels, heads, dtype, quant)

    def __call__(
        self, queries: mx.array, buffers: Sequence[mx.array], lengths: Sequence[int]
    ) -> Sequence[mx.array]:
        """-> pairs of arrays for `finish` to merge, or else MLX's whole result [B, Hq, T, D]."""
        rows, _, tokens, _ = queries.shape
        size = (
            _ROWS[rows > 1],
            _TOKENS[(tokens > 1) + (tokens > _TOKENS[1])],
            _CONTEXTS[max(lengths) >= _LONG_CONTEXT],
        )
        if size in self._won and self.usable:
            return self.parts(queries, buffers, lengths)
        return self.mlx(queries, buffers, lengths)

    def with_tails(
        self,
        queries: mx.array,
        buffers: Sequence[mx.array],
        lengths: Sequence[int],
        tails: Sequence[mx.array],
        tail_lengths: Sequence[int],
    ) -> Sequence[mx.array]:
        """As a call, for one token whose context goes on from each buffer into a second one."""
        if self._won and self.usable:
            own = self.parts(queries, buffers, lengths), self.parts(queries, tails, tail_lengths)
            return [mx.concatenate(list(pair), axis=3) for pair in zip(*own, strict=True)]
        rows = zip(buffers, lengths, tails, tail_lengths, strict=True)
        joined = [mx.concatenate([x[:, :, :n], y[:, :, :m]], axis=2) for x, n, y, m in rows]
        return self.mlx(queries, joined, [array.shape[2] for array in joined])

    def finish(self, projected: mx.array, attended: Sequence[mx.array]) -> mx.array:
        """What a call returned -> gated, [B, T, Hq * D]. Unlike the call, this can be compiled."""
        run, heads = self._kernels.run, self._heads
        if len(attended) == 1:
            whole = attended[0].swapaxes(1, 2)
            return (
                run(ATTENTION_GATE, whole, projected, heads)[0] if heads.gated else whole.flatten(2)
            )
        pairs = zip(attended[::2], attended[1::2], _launches(projected), strict=True)
        return mx.concatenate([run(ATTENTION_MERGE, *each, heads)[0] for each in pairs])

    def warm_up(self) -> None:
        """Check every variant and settle every choice, which the first calls would otherwise do."""
        self.mlx.warm_up()
        _ = self._won

    @cached_property
    def _won(self) -> set[tuple[int, int, int]]:
        """The rows, tokens and contexts at which our kernels run."""
        sizes = set(product(_ROWS, _TOKENS, _CONTEXTS))
        if self.usable:
            self._check()
        if not self.usable:
            return set()
        # MLX would dequantize the whole context, and on a CPU it has no kernel to race.
        if self._quant or self._kernels.chip.backend == "cpu":
            return sizes
        return {size for size in sorted(sizes) if self._race(*size) == "ours"}

    @property
    def usable(self) -> bool:
        """After a fallback MLX's attention runs, since the references are too slow for that."""
        kernels, dim = self._kernels, self._heads.dim
        failed = kernels.fallbacks.keys() & {ATTENTION_PARTS.name, ATTENTION_MERGE.name}
        return bool(kernels.runner) and not (failed or dim % SIMD_WIDTH or dim > MAX_THREADS)

    def parts(
        self, queries: mx.array, buffers: Sequence[mx.array], lengths: Sequence[int]
    ) -> Sequence[mx.array]:
        """As a call, but always with our kernel."""
        (rows, heads, tokens, _), kv_heads = queries.shape, self._heads.kv_heads
        groups = min(rows, MAX_SEQUENCES) * kv_heads * _tiling(heads // kv_heads * tokens)[1]
        parts = min(self._kernels.chip.threadgroups // groups, _MOST_PARTS)
        parts = max(parts, math.ceil(_FEWEST_PARTS / tokens))
        found: list[mx.array] = []
        for n, some in enumerate(_launches(queries)):
            own = slice(n * MAX_SEQUENCES, (n + 1) * MAX_SEQUENCES)
            found += self._kernels.run(
                ATTENTION_PARTS, some, buffers[own], lengths[own], parts, self._quant
            )
        return found

    def _check(self) -> None:
        """Run each variant on random values, with parts of several steps and with empty ones."""
        heads, run = self._heads, self._kernels.run
        many = 8 * _TILES * heads.kv_heads // heads.query_heads + 1
        buffer = self._random(1, 2 * heads.kv_heads, 3 * _STEP, heads.dim)
        buffers = [quantized(x, self._quant) for x in (buffer, -buffer[:, :, _STEP:])]
        for rows, tokens in product((1, 2), (1, many)):
            queries = 2 * self._random(rows, heads.query_heads, tokens, heads.dim)
            lengths = [3 * _STEP - 3, tokens + 1][:rows]
            arguments = queries, buffers[:rows], lengths, 2 if rows == 1 else 4, self._quant
            is_new = ATTENTION_PARTS.launch(*arguments).variant not in self._kernels.verified
            if is_new and self.usable:
                found = run(ATTENTION_PARTS, *arguments)
                if rows > 1:
                    for attended in (found, [queries]):
                        self.finish(self._projected(rows, tokens), attended)

    def _race(self, rows: int, tokens: int, context: int) -> str:
        heads, dtype = self._heads, self._dtype

        def contenders() -> dict[str, Contender]:
            most = _RACE_BYTES // (2 * heads.kv_heads * heads.dim * dtype.size)
            block = self._random(1, 2 * heads.kv_heads, 64, heads.dim)
            pair = [mx.tile(x, (1, 1, min(context, most) // 64, 1)) for x in (block, -block)]
            projected, lengths = self._projected(rows, tokens), [pair[0].shape[2] - 1] * rows

            def layer(attend: Callable[..., Sequence[mx.array]], n: int, x: mx.array) -> mx.array:
                buffers = [pair[(n + row) % 2] for row in range(rows)]
                return self.finish(projected, attend(x, buffers, lengths)).reshape(x.shape)

            ways = {"mlx": self.mlx.__call__, "ours": self.parts}
            return {name: [partial(layer, way, n) for n in range(4)] for name, way in ways.items()}

        job = f"decode attention: {heads}, {dtype}, {rows} x {tokens} tokens of {context}"
        queries = self._random(rows, heads.query_heads, tokens, heads.dim)
        return self._kernels.tuner.fastest(job, queries, contenders, time_building=True)

    def _projected(self, rows: int, tokens: int) -> mx.array:
        heads = self._heads
        slots = (1 + heads.gated) * heads.query_heads + 2 * heads.kv_heads
        return self._random(rows, tokens, slots * heads.dim)

    def _random(self, *shape: int) -> mx.array:
        return mx.random.normal(shape, key=mx.random.key(len(shape))).astype(self._dtype)


def _launches(rows: mx.array) -> Iterable[mx.array]:
    """The rows, divided among launches."""
    if len(rows) <= MAX_SEQUENCES:
        return [rows]
    return mx.split(rows, list(range(MAX_SEQUENCES, len(rows), MAX_SEQUENCES)))


def _tiling(queries: int) -> tuple[int, int]:
    """For the queries of one KV head: the tiles in a threadgroup, and the threadgroups."""
    tiles = 1 if queries <= 8 else _TILES
    return tiles, math.ceil(queries / (8 * tiles))


def _parts_reference(
    queries: mx.array,
    buffers: Sequence[mx.array],
    lengths: Sequence[int],
    parts: int,
    quant: QuantConfig | None,
) -> list[mx.array]:
    """-> float32 attention over each part [B, Hq, T, parts, D], and the logsumexp of its scores."""
    _, heads, tokens, dim = queries.shape
    rows, step = [], _STEP // _tiling(2 * heads // buffers[0].shape[1] * tokens)[0]
    for query, buffer, length in zip(queries.astype(mx.float32), buffers, lengths, strict=True):
        room = -length % (parts * step)
        positions = mx.arange(length + room).reshape(-1, parts, step).swapaxes(0, 1).flatten(1)
        dense = dequantized(buffer[0, :, :length], queries.dtype, quant, exactly=True)
        dealt = dense[:, mx.minimum(positions, length - 1)].astype(mx.float32)
        keys, values = mx.split(mx.repeat(dealt, 2 * heads // len(dealt), axis=0)[:, None], 2)
        scores = (query[:, :, None, None] * dim**-0.5 * keys).sum(axis=-1)
        visible = positions <= mx.arange(length - tokens, length)[:, None, None]
        peaks = mx.where(visible, scores, -1e30).max(axis=-1, keepdims=True)
        weights = mx.where(visible, mx.exp(scores - peaks), 0)
        masses = weights.sum(axis=-1, keepdims=True)
        means = (weights[..., None] * values).sum(axis=-2) / mx.maximum(masses, 0.5)
        rows.append([means, (peaks + mx.log(masses))[..., 0]])
    return [mx.stack(list(arrays)) for arrays in zip(*rows, strict=True)]


def _parts_launch(
    queries: mx.array,
    buffers: Sequence[mx.array],
    lengths: Sequence[int],
    parts: int,
    quant: QuantConfig | None,
    chosen: mx.array | None = None,
    block: int = 1,
) -> Launch:
    """There are at most four variants: for one sequence or several, and one tile or several.

    With `chosen` [B, T, kept], each token attends only to those blocks, and to its unfinished one.
    """
    (rows, heads, tokens, dim), dtype = queries.shape, queries.dtype
    kv_heads, width = buffers[0].shape[1] // 2, math.gcd(dim, 64)
    slots, sparse = buffer_slots(buffers), {} if chosen is None else {"chosen": chosen}
    apart, kept = (1, 0) if chosen is None else (tokens, chosen.shape[2])
    tiles, groups = _tiling(heads // kv_heads * tokens // apart)
    sizes = [n for x, length in zip(buffers, lengths, strict=True) for n in (length, x.shape[2])]
    each_part, threads = (rows, heads, tokens, parts), dim // width * SIMD_WIDTH
    lookup = "#define CHOSEN(at) chosen[at]\n" if sparse else "#define CHOSEN(at) 0\n"
    return Launch(
        "attention_parts",
        metal_source("attention_parts"),
        slots_header(len(slots), lookup, SCALE=dim**-0.5),
        {"queries": queries, **sparse, **slots},
        {"means": ((*each_part, dim), mx.float32), "log_masses": (each_part, mx.float32)},
        {
            "T": dtype,
            "HQ": heads,
            "HKV": kv_heads,
            "DIM": dim,
            "BITS": quant["bits"] if quant else 0,
            "SLICE": width,
            "TILES": tiles,
            "STEP": _STEP // tiles,
            "SPARSE": bool(sparse),
            "SPAN": block,
        },
        (threads * groups * apart, parts, rows * kv_heads),
        (threads, 1, 1),
        [parts, tokens, kept, *sizes, *[0, 0] * (len(slots) - rows)],
        {"means": partial(_means_agree, dtype)},
    )


def _means_agree(dtype: mx.Dtype, ours: mx.array, theirs: mx.array) -> bool:
    """As in flash attention, each weight is rounded to `dtype` before it multiplies a value."""
    allowed = (mx.finfo(dtype).eps / 2 + 1e-4) * mx.abs(theirs).max()
    return bool((mx.abs(ours - theirs) <= allowed).all())


def _merge_reference(
    means: mx.array, log_masses: mx.array, projected: mx.array, heads: AttentionHeads
) -> list[mx.array]:
    """-> [B, T, Hq * D]."""
    merged = (mx.softmax(log_masses, axis=-1)[..., None] * means).sum(axis=-2).swapaxes(1, 2)
    if heads.gated:
        (merged,) = ATTENTION_GATE.reference(merged, projected, heads)
    return [merged.flatten(2).astype(projected.dtype)]


def _merge_launch(
    means: mx.array, log_masses: mx.array, projected: mx.array, heads: AttentionHeads
) -> Launch:
    (rows, count, tokens, _, dim), dtype = means.shape, projected.dtype
    return launch_of(
        "attention_merge",
        group_per_row(rows * count * tokens),
        {"means": means, "log_masses": log_masses, "projected": projected},
        {"attended": ((rows, tokens, count * dim), dtype)},
        {"T": dtype, "HQ": count, "DIM": dim, "GATED": heads.gated},
    )


ATTENTION_PARTS: Operation[...] = Operation("attention_parts", _parts_reference, _parts_launch)
ATTENTION_MERGE = Operation("attention_merge", _merge_reference, _merge_launch)
