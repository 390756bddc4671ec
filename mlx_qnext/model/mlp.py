"""The dense MLP and the mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.moe import (
    COMBINE_EXPERTS,
    ROUTE_EXPERTS,
    Routing,
)
from mlx_qnext.kernels.pointwise import SWIGLU
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.stack import Context, Stage

# From this many pairs of a token and an expert, sorting them by expert is worth its launches.
_SORT_FROM = 192

# x [N, D] and the chosen experts [N, top] -> outputs [rows, D], and each choice's row [N, top].
Experts = Callable[[mx.array, mx.array], tuple[mx.array, mx.array]]


@dataclass(frozen=True)
class MLP:
    kernels: Kernels
    gate_up: Projection
    down: Linear

    def __call__(self, x: mx.array) -> mx.array:
        return self.down(*self.kernels.run(SWIGLU, self.gate_up(x)))

    def stages(self) -> list[Stage]:
        return [Stage(lambda context, x: [self(x)], warm_up=self.down.warm_up)]


@dataclass(frozen=True)
class ResidentExperts:
    """`Experts` whose matrices are all in memory."""

    kernels: Kernels
    gate_up: Projection
    down: Linear

    def __call__(self, x: mx.array, chosen: mx.array) -> tuple[mx.array, mx.array]:
        experts, top, x = chosen.flatten(), chosen.shape[1], x[:, None]
        if experts.size < _SORT_FROM:
            # Made on the host, because MLX would spend a launch on each.
            tokens = mx.array([n // top for n in range(experts.size)], mx.uint32)
            rows = mx.array(list(range(experts.size)), mx.uint32)
            outputs = self._run(x, experts, tokens, rows)
        else:
            order = mx.argsort(experts)
            rows = mx.argsort(order)
            outputs = self._run(x[order // top], experts[order], None, None)
        return outputs.squeeze(1), rows.reshape(chosen.shape)

    def _run(
        self, x: mx.array, experts: mx.array, tokens: mx.array | None, rows: mx.array | None
    ) -> mx.array:
        (activated,) = self.kernels.run(SWIGLU, self.gate_up.for_experts(x, experts, tokens))
        return self.down.for_experts(activated, experts, rows)


@dataclass(frozen=True)
class MixtureOfExperts:
    kernels: Kernels
    routing: Routing
    router: Projection  # Gives the experts' logits, then the shared expert's gate.
    experts: Experts
    shared: MLP

    def stages(self) -> list[Stage]:
        # Offloaded and sharded experts read the router's choice on the host.
        is_traceable = isinstance(self.experts, ResidentExperts)
        return [
            Stage(self._route, warm_up=self.shared.down.warm_up),
            Stage(self._run_experts, is_traceable),
            Stage(self._combine),
        ]

    def gathered(self, x: mx.array, logits: mx.array) -> mx.array:
        """The block after its router, with MLX's matmuls over the experts: x [N, D] -> [N, D]."""
        chosen, weights = self.kernels.run(ROUTE_EXPERTS, logits, self.routing)
        routed, rows = self.experts(x, chosen)
        return self.kernels.run(COMBINE_EXPERTS, routed, rows, weights, self.shared(x))[0]

    def _route(self, context: Context, x: mx.array) -> list[mx.array]:
        flat = x.flatten(0, -2)
        chosen, weights = self.kernels.run(ROUTE_EXPERTS, self.router(flat), self.routing)
        return [flat, chosen, weights, self.shared(flat)]

    def _run_experts(
        self, context: Context, x: mx.array, chosen: mx.array, *rest: mx.array
    ) -> list[mx.array]:
        return [*self.experts(x, chosen), *rest]

    def _combine(
        self,
        context: Context,
        routed: mx.array,
        rows: mx.array,
        weights: mx.array,
        shared: mx.array,
    ) -> list[mx.array]:
        (combined,) = self.kernels.run(COMBINE_EXPERTS, routed, rows, weights, shared)
        return [combined.reshape(*context.angles.shape[:2], -1)]
