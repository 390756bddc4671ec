"""Several sequences as the rows of one state. Each keeps its own KV buffers and position."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.model.state import DeltaState, HeadState, HybridState


@dataclass(frozen=True)
class Rows:
    state: HybridState
    heads: tuple[HeadState | None, ...]

    @classmethod
    def of(cls, state: HybridState) -> "Rows":
        return cls(state, (state.head,))

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        states = [part.state for part in parts]
        recurrent = (
            DeltaState(*(mx.concatenate(list(arrays)) for arrays in zip(*layer, strict=True)))
            for layer in zip(*(state.recurrent for state in states), strict=True)
        )
        caches = (sum(layer, ()) for layer in zip(*(s.caches for s in states), strict=True))
        lengths = sum((state.lengths for state in states), ())
        lags = sum((state.lags for state in states), ())
        joined = HybridState(lengths, lags, tuple(recurrent), tuple(caches))
        return cls(joined, sum((part.heads for part in parts), ()))

    def between(self, start: int, stop: int) -> "Rows":
        """It is views, which keep every row's state alive until `compact`."""
        state, some = self.state, slice(start, stop)
        recurrent = (DeltaState(window[some], memory[some]) for window, memory in state.recurrent)
        caches = tuple(layer[some] for layer in state.caches)
        head = self.heads[start] if stop == start + 1 else None
        part = HybridState(state.lengths[some], state.lags[some], (*recurrent,), caches, head)
        return Rows(part, self.heads[some])

    def row(self, index: int) -> HybridState:
        return self.between(index, index + 1).state
