"""What a model remembers of a sequence. Every state is a value, so every state is a snapshot.

Continuing from one never alters another: recurrent arrays are replaced, not changed, and keys and
values are only appended.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.core as mx

from mlx_qnext.model.kv_cache import KVBuffer, KVCache


class DeltaState(NamedTuple):
    window: mx.array  # [B, taps - 1, channels]
    memory: mx.array  # [B, Hv, Dv, Dk], float32


@dataclass(frozen=True)
class HeadState:
    """The MTP head's cache, and the model's hidden states that it has still to read.

    Each is read with the token that follows it, so `tokens` holds one fewer than `hidden`.
    """

    cache: KVCache
    hidden: tuple[mx.array, ...] = ()  # Each [1, T, H].
    tokens: tuple[mx.array, ...] = ()  # Each [1, T].

    @property
    def waiting(self) -> int:
        return sum(array.shape[1] for array in self.hidden)

    def after(self, tokens: mx.array, hidden: mx.array) -> "HeadState":
        following = tokens if self.hidden else tokens[:, 1:]
        return HeadState(self.cache, (*self.hidden, hidden), (*self.tokens, following))


@dataclass(frozen=True)
class HybridState:
    """A batch of sequences: each one's length, then the state of each mixer in layer order.

    A row's next position is its length less its lag: a picture has fewer positions than tokens.
    """

    lengths: tuple[int, ...]
    lags: tuple[int, ...]
    recurrent: tuple[DeltaState, ...]
    caches: tuple[tuple[KVCache, ...], ...]  # One per attention layer and row.
    head: HeadState | None = None

    def arrays(self) -> list[mx.array]:
        keys_values = [array for buffer in self._buffers() for array in buffer.arrays]
        waiting = (*self.head.hidden, *self.head.tokens) if self.head else ()
        return [*(array for state in self.recurrent for array in state), *keys_values, *waiting]

    def halfway(self) -> DeltaState | None:
        return self.recurrent[len(self.recurrent) // 2] if self.recurrent else None

    def fork(self) -> "HybridState":
        return self

    def compact(self) -> "HybridState":
        recurrent = tuple(DeltaState(*map(mx.contiguous, state)) for state in self.recurrent)
        return replace(self, recurrent=recurrent)

    def reserve(self, total: int, anew: bool = False) -> "HybridState":
        caches = tuple(tuple(cache.reserve(total, anew) for cache in rows) for rows in self.caches)
        head = self.head and replace(self.head, cache=self.head.cache.reserve(total, anew))
        return replace(self, caches=caches, head=head)

    def moved(self, old: "HybridState", new: "HybridState") -> "HybridState":
        layers = zip(self.caches, old.caches, new.caches, strict=True)
        caches = tuple(tuple(map(KVCache.moved, *rows)) for rows in layers)
        head = self.head
        if head and old.head and new.head:
            head = replace(head, cache=head.cache.moved(old.head.cache, new.head.cache))
        return replace(self, caches=caches, head=head)

    def holdings(self) -> dict[int, int]:
        # Layers are alike, and branch together, so the first of each kind speaks for the rest.
        held = {
            id(x): len(self.recurrent) * (x[0].nbytes + x[1].nbytes) for x in self.recurrent[:1]
        }
        if self.head:
            held[id(self.head.cache.buffer)] = self.head.cache.buffer.nbytes
            held |= {id(hidden): hidden.nbytes for hidden in self.head.hidden}
        buffers = [cache.buffer for rows in self.caches for cache in rows]
        return held | {id(buffer): len(buffers) * buffer.nbytes for buffer in buffers[:1]}

    def _buffers(self) -> list[KVBuffer]:
        own = [cache.buffer for rows in self.caches for cache in rows]
        return [*own, self.head.cache.buffer] if self.head else own
