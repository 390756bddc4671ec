"""The dense MLP and the mixture of experts."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.experts import COMBINE_EXPERTS, ROUTE_EXPERTS, Routing
from mlx_qnext.kernels.pointwise import SWIGLU
from mlx_qnext.model.linear import Linear, Projection

# From this many products on, sorting them by expert pays for its launches. A batch has fewer.
_SORT_FROM = 192


@dataclass(frozen=True)
class MLP:
    kernels: Kernels
    gate_up: Projection
    down: Linear

    def __call__(self, x: mx.array) -> mx.array:
        return self.down(*self.kernels.run(SWIGLU, self.gate_up(x)))


@dataclass(frozen=True)
class RoutedExperts:
    kernels: Kernels
    gate_up: Projection
    down: Linear

    def __call__(self, x: mx.array, chosen: mx.array) -> tuple[mx.array, mx.array]:
        """x [N, D], chosen [N, top] -> outputs [N * top, D], and each choice's row in them."""
        experts, top, x = chosen.flatten(), chosen.shape[1], x[:, None]
        if experts.size < _SORT_FROM:
            # Made on the host: MLX would spend a launch on each.
            tokens = mx.array([n // top for n in range(experts.size)], mx.uint32)
            places = mx.array(list(range(experts.size)), mx.uint32)
            outputs = self._run(x, experts, tokens, places)
        else:
            order = mx.argsort(experts)
            places = mx.argsort(order)
            outputs = self._run(x[order // top], experts[order], None, None)
        return outputs.squeeze(1), places.reshape(chosen.shape)

    def _run(
        self, x: mx.array, experts: mx.array, tokens: mx.array | None, places: mx.array | None
    ) -> mx.array:
        (activated,) = self.kernels.run(SWIGLU, self.gate_up.for_experts(x, experts, tokens))
        return self.down.for_experts(activated, experts, places)


@dataclass(frozen=True)
class MixtureOfExperts:
    kernels: Kernels
    routing: Routing
    router: Projection  # The experts' logits, then the shared expert's gate.
    routed: RoutedExperts
    shared: MLP

    def __call__(self, x: mx.array) -> mx.array:
        return self.combine(x, *self.route(x))

    def route(self, x: mx.array) -> list[mx.array]:
        """x [..., D] -> the chosen [N, top], their weights, and the shared expert's output."""
        flat = x.flatten(0, -2)
        return [
            *self.kernels.run(ROUTE_EXPERTS, self.router(flat), self.routing),
            self.shared(flat),
        ]

    def combine(
        self, x: mx.array, chosen: mx.array, weights: mx.array, shared: mx.array
    ) -> mx.array:
        outputs, places = self.routed(x.flatten(0, -2), chosen)
        (combined,) = self.kernels.run(COMBINE_EXPERTS, outputs, places, weights, shared)
        return combined.reshape(x.shape)
