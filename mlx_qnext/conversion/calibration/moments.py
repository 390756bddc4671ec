"""Sums of squared inputs, for a matrix or for each of a stack of experts."""

from typing import NamedTuple

import mlx.core as mx

from mlx_qnext.conversion.staging import BadWeights

# An expert's mean starts from this many tokens' worth of the whole layer's.
PRIOR_TOKENS = 16


class Moments(NamedTuple):
    squares: mx.array  # float32 [K], or [E, K]
    tokens: mx.array  # float32 [], or [E]

    @classmethod
    def of(cls, x: mx.array) -> "Moments":
        """x [..., K]."""
        squares = mx.square(x.astype(mx.float32)).reshape(-1, x.shape[-1])
        return cls(squares.sum(axis=0), mx.array(len(squares), mx.float32))

    @classmethod
    def of_experts(cls, x: mx.array, chosen: mx.array, experts: int) -> "Moments":
        """x [..., 1, K], whose leading axes broadcast to those of the `chosen` experts."""
        width = x.shape[-1]
        squares = mx.broadcast_to(mx.square(x.astype(mx.float32)), (*chosen.shape, 1, width))
        return cls(
            mx.zeros((experts, width)).at[chosen.flatten()].add(squares.reshape(-1, width)),
            mx.zeros(experts).at[chosen.flatten()].add(1),
        )

    def plus(self, other: "Moments | None") -> "Moments":
        if other is None:
            return self
        return Moments(self.squares + other.squares, self.tokens + other.tokens)

    def mean(self) -> mx.array:
        if self.squares.ndim == 1:
            return self.squares / self.tokens
        layer = self.squares.sum(axis=0) / self.tokens.sum()
        return (self.squares + PRIOR_TOKENS * layer) / (self.tokens[:, None] + PRIOR_TOKENS)


def require_finite(name: str, mean: mx.array) -> None:
    if not mx.isfinite(mean).all():
        raise BadWeights(
            f"In calibration, the inputs of {name} were NaN or infinite. "
            "A tensor before it may be damaged; download the model again."
        )
