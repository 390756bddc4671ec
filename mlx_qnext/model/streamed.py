"""A layer whose routed experts may have to be fetched, so that it stops after its router."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import mlx.core as mx

from mlx_qnext.model.attention import Attention
from mlx_qnext.model.layers import Layer
from mlx_qnext.model.mlp import MixtureOfExperts
from mlx_qnext.model.state import DeltaState
from mlx_qnext.model.tracing import Traced

Fetch = Callable[[mx.array, Callable[[mx.array], mx.array], list[mx.array]], mx.array]


class _TracedAttention(Attention):
    """The ends that a span would have compiled."""

    def begin(self, x: mx.array, angles: mx.array) -> list[mx.array]:
        return self._begin(x, angles)

    def finish(self, projected: mx.array, *attended: mx.array) -> mx.array:
        return self._finish(projected, *attended)

    @cached_property
    def _begin(self) -> Traced[list[mx.array]]:
        return Traced(self._plain().begin, self.kernels)

    @cached_property
    def _finish(self) -> Traced[mx.array]:
        return Traced(self._plain().finish, self.kernels)

    def _plain(self) -> Attention:
        return Attention(self.kernels, self.project, self.weights, self.output, self.short)


@dataclass(frozen=True)
class StreamedLayer(Layer):
    """Its MLP's matrices hold slots. `fetch(chosen, use, unrelated)` calls `use` with theirs.

    It may start on the `unrelated` arrays meanwhile. The work on either side is compiled apart.
    """

    mlp: MixtureOfExperts
    fetch: Fetch
    traceable: ClassVar[bool] = False

    @classmethod
    def of(cls, layer: Layer, fetch: Fetch) -> "StreamedLayer":
        parts = vars(layer)
        if isinstance(layer.mixer, Attention):
            parts = parts | {"mixer": _TracedAttention(**vars(layer.mixer))}
        return cls(**parts, fetch=fetch)

    def recur(
        self, residual: mx.array, update: mx.array, state: DeltaState, stepwise: bool
    ) -> tuple[mx.array, mx.array, DeltaState]:
        if not stepwise:
            return super().recur(residual, update, state, stepwise)
        residual, mixed, *after = self._step(residual, update, *state)
        return residual, mixed, DeltaState(*after)

    def feed_forward(self, residual: mx.array, mixed: mx.array) -> tuple[mx.array, mx.array]:
        residual, x, chosen, *rest = self._route(residual, mixed)
        return residual, self.fetch(chosen, lambda slots: self._combine(x, slots, *rest), rest)

    @cached_property
    def _step(self) -> Traced[list[mx.array]]:
        plain = Layer(self.mixer_norm, self.mixer, self.mlp_norm, self.mlp)

        def step(residual: mx.array, update: mx.array, *state: mx.array) -> list[mx.array]:
            residual, mixed, after = plain.recur(residual, update, DeltaState(*state), True)
            return [residual, mixed, *after]

        return Traced(step, self.mlp.kernels)

    @cached_property
    def _route(self) -> Traced[list[mx.array]]:
        norm, mlp = self.mlp_norm, self.mlp

        def route(residual: mx.array, mixed: mx.array) -> list[mx.array]:
            residual, x = norm(residual, mixed)
            return [residual, x, *mlp.route(x)]

        return Traced(route, mlp.kernels)

    @cached_property
    def _combine(self) -> Traced[mx.array]:
        return Traced(self.mlp.combine, self.mlp.kernels)
