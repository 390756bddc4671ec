"""Cuts an n-gram table into the shards that mlx-vlm expects, whatever its source's shards were."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import mlx.core as mx

from mlx_qnext.checkpoint.stored import Read, Stored, derived
from mlx_qnext.checkpoint.weights import ShardedTable, Weight

# A shard, and the first and the end of some rows within it.
_Run = tuple[Weight, int, int]


def resharded(table: ShardedTable, count: int) -> Iterator[Weight]:
    """`count` shards, of which the first ones are a row longer if the rows do not divide."""
    each, longer = divmod(table.shape[0], count)
    for start, stop in pairwise(n * each + min(n, longer) for n in range(count + 1)):
        runs = [
            (shard, max(start, first) - first, min(stop, last) - first)
            for shard, (first, last) in zip(table.shards, pairwise(table.starts), strict=True)
            if first < stop and start < last
        ]
        yield _kept_levels(table, runs) or _decoded(table, runs)


def _decoded(table: ShardedTable, runs: Sequence[_Run]) -> Weight:
    values = partial(table.decode, dtype=mx.float32)
    return Weight((_joined(table, runs, slice(None), table.shape[1], mx.float32, values),))


def _kept_levels(table: ShardedTable, runs: Sequence[_Run]) -> Weight | None:
    """Rows that are quantized alike stay so. The table's scale joins their scales and offsets."""
    first = runs[0][0]
    if not first.quant or any(shard.quant != first.quant for shard, _, _ in runs):
        return None
    if table.scale and first.quant["mode"] != "affine":
        return None

    def values(shard: Weight, arrays: list[mx.array]) -> mx.array:
        if not mx.issubdtype(arrays[0].dtype, mx.floating):
            return arrays[0]
        return arrays[0].astype(mx.float32) * (1 if table.factor is None else table.factor)

    parts = []
    for n, part in enumerate(first.parts):
        dtype = mx.float32 if mx.issubdtype(part.dtype, mx.floating) else part.dtype
        parts.append(_joined(table, runs, slice(n, n + 1), part.shape[1], dtype, values))
    return Weight(tuple(parts), first.quant)


def _joined(
    table: ShardedTable,
    runs: Sequence[_Run],
    parts: slice,
    width: int,
    dtype: mx.Dtype,
    values: Callable[[Weight, list[mx.array]], mx.array],
) -> Stored:
    """The rows of `runs` in one tensor. `values` makes them from rows of these `parts`."""

    def make(read: Read, start: int, stop: int) -> mx.array:
        pieces = []
        for shard, first, last in runs:
            if (a := first + max(start, 0)) < (b := min(first + stop, last)):
                pieces.append(values(shard, [read(x, a, b) for x in shard.parts[parts]]))
            start, stop = start - (last - first), stop - (last - first)
        return mx.concatenate(pieces)

    sources = [x for shard, _, _ in runs for x in shard.parts[parts]]
    height = sum(last - first for _, first, last in runs)
    return derived((height, width), dtype, sources + ([table.scale] if table.scale else []), make)
