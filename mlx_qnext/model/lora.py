"""What a LoRA adapter adds to a matrix, kept as two thin factors."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Lora:
    """`up @ down`: down [r, in] and up [out, r], or a pair per expert [E, r, in] and [E, out, r].

    Both are float32, in which mlx-lm and PEFT train and run them. `up` includes the scale.
    """

    down: mx.array
    up: mx.array

    def __call__(self, x: mx.array) -> mx.array:
        return (x @ self.down.T @ self.up.T).astype(x.dtype)

    def for_experts(self, x: mx.array, experts: mx.array, rows: mx.array | None) -> mx.array:
        """Takes the arguments of `Linear.for_experts`."""
        in_order = rows is None
        down, up = self.down.swapaxes(-1, -2), self.up.swapaxes(-1, -2)
        thin = mx.gather_mm(x.astype(down.dtype), down, rows, experts, sorted_indices=in_order)
        return mx.gather_mm(thin, up, None, experts, sorted_indices=in_order).astype(x.dtype)

    def take_rows(self, rows: mx.array | slice) -> "Lora":
        """Indexes the first axis, which is a matrix's rows, or else the experts."""
        return Lora(self.down if self.down.ndim == 2 else self.down[rows], self.up[rows])

    def dense(self) -> mx.array:
        return self.up @ self.down

    @property
    def arrays(self) -> tuple[mx.array, mx.array]:
        return self.down, self.up

    @property
    def rank(self) -> int:
        return self.down.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.up.shape[:-1], self.down.shape[-1])


def stack_pairs(pairs: Sequence[Lora | None], heights: Sequence[int]) -> Lora | None:
    """One pair for matrices of these heights, stacked. Its `up` is zero between their blocks."""
    downs = {id(pair.down): pair.down for pair in pairs if pair}  # Pairs may share a `down`.
    if not downs:
        return None

    def column(down: mx.array) -> mx.array:
        *experts, rank, _ = down.shape
        blocks = [
            pair.up if pair and pair.down is down else mx.zeros((*experts, height, rank))
            for pair, height in zip(pairs, heights, strict=True)
        ]
        return mx.concatenate(blocks, axis=-2)

    up = mx.concatenate([column(down) for down in downs.values()], axis=-1)
    return Lora(mx.concatenate(list(downs.values()), axis=-2), up)
