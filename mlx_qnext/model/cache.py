"""The cache of our own graph: the entries that layers declare, and every operation on them.

A cache is a value. A pass replaces the fixed entries and only appends to the others, so it never
alters the cache that it started from, and keeping a cache is all it takes to make a snapshot.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.model.kv_cache import KVBuffer, KVCache


@dataclass(frozen=True)
class FixedEntry:
    """An array [B, *shape] that every pass replaces, such as a conv state."""

    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True)
class AppendEntry:
    """A buffer for each row that gains [heads, dim] every `stride` tokens, such as the keys."""

    heads: int
    dim: int
    dtype: mx.Dtype
    quant: QuantConfig | None = None
    stride: int = 1

    @property
    def bytes_per_token(self) -> int:
        size, quant = self.dtype.size, self.quant
        element = quant["bits"] / 8 + 2 * size / quant["group_size"] if quant else size
        return math.ceil(self.heads * self.dim * element / self.stride)

    def empty(self, capacity: int) -> KVCache:
        return KVCache.empty(self.heads, self.dim, self.dtype, capacity, self.quant, self.stride)


CacheLayout = Mapping[str, FixedEntry | AppendEntry]


@dataclass(frozen=True)
class Backlog:
    """One row's hidden states that a drafter has not read yet, and the token after each.

    The token after the last hidden state is not known yet, so `tokens` is one shorter.
    """

    hidden_states: tuple[mx.array, ...] = ()  # Each [1, T, hidden].
    tokens: tuple[mx.array, ...] = ()  # Each [1, T].

    def __len__(self) -> int:
        return sum(array.shape[1] for array in self.hidden_states)

    def extended(self, tokens: mx.array, hidden_states: mx.array) -> "Backlog":
        following = tokens if self.hidden_states else tokens[:, 1:]
        return Backlog((*self.hidden_states, hidden_states), (*self.tokens, following))


@dataclass(frozen=True)
class ModelCache:
    """A row's next position is its length plus its RoPE delta, which images make negative."""

    lengths: tuple[int, ...]
    rope_deltas: tuple[int, ...]
    fixed: dict[str, mx.array]
    appended: dict[str, tuple[KVCache, ...]]  # Each row has its own, so none is padded.
    backlogs: tuple[Backlog, ...]

    @classmethod
    def empty(cls, layout: CacheLayout, capacity: int = 0) -> "ModelCache":
        entries = layout.items()
        fixed = {n: mx.zeros((1, *x.shape), x.dtype) for n, x in entries if type(x) is FixedEntry}
        appended = {n: (x.empty(capacity),) for n, x in entries if type(x) is AppendEntry}
        return cls((0,), (0,), fixed, dict(appended), (Backlog(),))

    @classmethod
    def join(cls, parts: Sequence["ModelCache"]) -> "ModelCache":
        """The rows of all the parts. Only the fixed entries are copied."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            sum((part.lengths for part in parts), ()),
            sum((part.rope_deltas for part in parts), ()),
            {name: mx.concatenate([x.fixed[name] for x in parts]) for name in parts[0].fixed},
            {name: sum((x.appended[name] for x in parts), ()) for name in parts[0].appended},
            sum((part.backlogs for part in parts), ()),
        )

    def select(self, start: int, stop: int) -> "ModelCache":
        """Some of the rows, as views that keep all the others in memory until `compact`."""
        rows = slice(start, stop)
        return ModelCache(
            self.lengths[rows],
            self.rope_deltas[rows],
            {name: array[rows] for name, array in self.fixed.items()},
            {name: caches[rows] for name, caches in self.appended.items()},
            self.backlogs[rows],
        )

    def shortened(
        self, layout: CacheLayout, dropped: Sequence[int], fixed: Mapping[str, mx.array]
    ) -> "ModelCache":
        """Without each row's last `dropped` tokens in the entries of `layout`.

        Fixed entries cannot be trimmed, so `fixed` gives their values at the new lengths.
        """
        trimmed = {
            name: tuple(KVCache(x.buffer, x.length - n) for x, n in zip(rows, dropped, strict=True))
            for name, rows in self.appended.items()
            if name in layout
        }
        lengths = tuple(map(int.__sub__, self.lengths, dropped))
        appended = self.appended | trimmed
        return ModelCache(
            lengths, self.rope_deltas, {**self.fixed, **fixed}, appended, self.backlogs
        )

    def part(self, layout: CacheLayout) -> "ModelCache":
        """Only the entries of `layout`, such as a drafter's, which are cheap to select and join."""
        fixed = {name: self.fixed[name] for name in layout if name in self.fixed}
        appended = {name: self.appended[name] for name in layout if name in self.appended}
        return ModelCache(self.lengths, self.rope_deltas, fixed, appended, self.backlogs)

    def with_part(self, part: "ModelCache") -> "ModelCache":
        """With the entries and the backlogs of `part` in place of its own."""
        fixed, appended = self.fixed | part.fixed, self.appended | part.appended
        return ModelCache(self.lengths, self.rope_deltas, fixed, appended, part.backlogs)

    def rows(self) -> list["ModelCache"]:
        count = len(self.lengths)
        return [self] if count == 1 else [self.select(row, row + 1) for row in range(count)]

    def arrays(self) -> list[mx.array]:
        stored = [buffer.array for buffer in self._buffers()]
        unread = [x for each in self.backlogs for x in (*each.hidden_states, *each.tokens)]
        return [*self.fixed.values(), *stored, *unread]

    def fork(self) -> "ModelCache":
        return self

    def compact(self) -> "ModelCache":
        return replace(self, fixed={name: mx.contiguous(x) for name, x in self.fixed.items()})

    def reserve(self, total: int, copy: bool = False) -> "ModelCache":
        entries = self.appended.items()
        appended = {name: tuple(x.reserve(total, copy) for x in rows) for name, rows in entries}
        return replace(self, appended=appended)

    def moved(self, old: "ModelCache", new: "ModelCache") -> "ModelCache":
        appended = {
            name: tuple(map(KVCache.moved, rows, old.appended[name], new.appended[name]))
            for name, rows in self.appended.items()
        }
        return replace(self, appended=appended)

    def holdings(self) -> dict[int, int]:
        unread = [array for backlog in self.backlogs for array in backlog.hidden_states]
        held = {id(owner): owner.nbytes for owner in (*self._buffers(), *unread)}  # type: ignore[attr-defined]
        return held | {id(self.fixed): sum(array.nbytes for array in self.fixed.values())}

    def _buffers(self) -> list[KVBuffer]:
        return [cache.buffer for rows in self.appended.values() for cache in rows]


def export_caches(caches: Sequence[ModelCache]) -> dict[str, Any]:
    """One-row caches along one sequence. They share each buffer, which is stored once."""
    buffers: dict[str, dict[str, Any]] = {}
    for name in caches[0].appended:
        longest = max((cache.appended[name][0] for cache in caches), key=lambda kv: kv.length)
        buffers[name] = {"arrays": longest.filled(), "quant": longest.buffer.quant}
        buffers[name] |= {"stride": longest.buffer.stride} if longest.buffer.stride > 1 else {}
    each = [
        {
            "length": cache.lengths[0],
            "rope_delta": cache.rope_deltas[0],
            "fixed": cache.fixed,
            "filled": {name: kv.length for name, (kv,) in cache.appended.items()},
            "backlog": [cache.backlogs[0].hidden_states, cache.backlogs[0].tokens],
        }
        for cache in caches
    ]
    return {"buffers": buffers, "caches": each}


def import_caches(tree: dict[str, Any]) -> list[ModelCache]:
    buffers = {name: KVBuffer.of(**saved) for name, saved in tree["buffers"].items()}
    return [
        ModelCache(
            (saved["length"],),
            (saved["rope_delta"],),
            saved["fixed"],
            {name: (KVCache(buffers[name], length),) for name, length in saved["filled"].items()},
            (Backlog(*map(tuple, saved["backlog"])),),
        )
        for saved in tree["caches"]
    ]
