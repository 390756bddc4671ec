"""Choosing each token's experts, running them for a few tokens, and adding up what they return."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.launch import (
    SIMD_WIDTH,
    Launch,
    Operation,
    Threads,
    group_per_row,
    launch_of,
    thread_per_element,
)
from mlx_qnext.kernels.matmul import Matrix, QuantConfig, exact_matmul
from mlx_qnext.kernels.pointwise import SWIGLU


@dataclass(frozen=True)
class Routing:
    experts: int
    top: int
    normalize: bool


@dataclass(frozen=True)
class ExpertMatrices:
    """One projection of the routed experts [experts, out, in], and of the shared one [out, in]."""

    routed: Matrix
    quant: QuantConfig
    shared: Matrix
    shared_quant: QuantConfig

    @property
    def outputs(self) -> int:
        return len(self.shared[0])

    @property
    def width(self) -> int:
        return self.routed[1].shape[-1] * self.quant["group_size"]

    def exact(self, x: mx.array, chosen: mx.array) -> mx.array:
        """x [N, top + 1, in] and chosen [N, top] -> float32 [N, top + 1, out]."""
        routed = exact_matmul(x[:, :-1], [array[chosen] for array in self.routed], self.quant)
        shared = exact_matmul(x[:, -1:], self.shared, self.shared_quant)
        return mx.concatenate([routed, shared], axis=1)

    @property
    def inputs(self) -> dict[str, mx.array]:
        names = ("packed", "scales", "offsets")
        names_of_both = (*names, *(f"shared_{name}" for name in names))
        return dict(zip(names_of_both, (*self.routed, *self.shared), strict=True))

    @property
    def template(self) -> dict[str, int]:
        return {
            "BITS": self.quant["bits"],
            "GROUP": self.quant["group_size"],
            "SHARED_BITS": self.shared_quant["bits"],
            "SHARED_GROUP": self.shared_quant["group_size"],
        }


def can_fuse(routing: Routing, down: ExpertMatrices) -> bool:
    """Whether `experts_gate_up` and `experts_down` serve experts with this down projection."""
    shared_scales, shared_group = down.shared[1], down.shared_quant["group_size"]
    return routing.top <= SIMD_WIDTH and shared_scales.shape[-1] * shared_group == down.width


def _route_reference(logits: mx.array, routing: Routing) -> list[mx.array]:
    """logits [N, experts + shared gate + padding] -> chosen [N, top], float32 weights [N, top + 1].

    The last weight is the shared expert's.
    """
    logits = logits.astype(mx.float32)
    scores = logits[:, : routing.experts]
    chosen = mx.argsort(-scores, axis=-1)[:, : routing.top]
    weights = mx.take_along_axis(mx.softmax(scores, axis=-1), chosen, axis=-1)
    if routing.normalize:
        weights = weights / weights.sum(axis=-1, keepdims=True)
    shared = mx.sigmoid(logits[:, routing.experts, None])
    return [chosen, mx.concatenate([weights, shared], axis=-1)]


def _route_launch(logits: mx.array, routing: Routing) -> Launch:
    if routing.top > SIMD_WIDTH:
        raise ValueError(f"it picks at most {SIMD_WIDTH} experts per token")
    rows, width = logits.shape
    return launch_of(
        "route_experts",
        group_per_row(rows, SIMD_WIDTH),
        {"logits": logits},
        {
            "chosen": ((rows, routing.top), mx.uint32),
            "weights": ((rows, routing.top + 1), mx.float32),
        },
        {
            "T": logits.dtype,
            "LOGITS": width,
            "EXPERTS": routing.experts,
            "TOP": routing.top,
            "NORMALIZE": routing.normalize,
        },
        ("routing",),
    )


def _combine_reference(
    routed: mx.array, places: mx.array, weights: mx.array, shared: mx.array
) -> list[mx.array]:
    """routed [rows, D], places [N, top] into it, weights [N, top + 1], shared [N, D] -> [N, D]."""
    outputs = mx.concatenate([routed[places], shared[:, None]], axis=1)
    return [(outputs * weights[..., None]).sum(axis=1).astype(shared.dtype)]


def _combine_launch(
    routed: mx.array, places: mx.array, weights: mx.array, shared: mx.array
) -> Launch:
    rows, width = shared.shape
    return launch_of(
        "combine_experts",
        thread_per_element(rows, width),
        {"routed": routed, "places": places, "weights": weights, "common": shared},
        {"combined": (shared.shape, shared.dtype)},
        {"T": shared.dtype, "WIDTH": width, "TOP": places.shape[1]},
    )


def _gate_up_reference(
    x: mx.array, logits: mx.array, routing: Routing, matrices: ExpertMatrices
) -> list[mx.array]:
    """x [N, D] and the router's logits -> activations [N, top + 1, F], then what routing gives."""
    chosen, weights = _route_reference(logits, routing)
    gate_up = matrices.exact(mx.repeat(x[:, None], routing.top + 1, axis=1), chosen)
    return [SWIGLU.reference(gate_up)[0].astype(x.dtype), chosen, weights]


def _gate_up_launch(
    x: mx.array, logits: mx.array, routing: Routing, matrices: ExpertMatrices
) -> Launch:
    route, (rows, hidden), width = _route_launch(logits, routing), x.shape, matrices.outputs // 2
    groups, columns, take = 4, 4, 4
    tiling = {"GROUPS": groups, "COLUMNS": columns, "TAKE": take}
    return launch_of(
        "experts_gate_up",
        _threads(groups, width // (groups * columns), rows * (routing.top + 1)),
        {"x": x, "logits": logits, **matrices.inputs},
        {"activated": ((rows, routing.top + 1, width), x.dtype), **route.outputs},
        {**route.template, "HIDDEN": hidden, "WIDTH": width, **matrices.template, **tiling},
        ("quantized", "routing"),
    )


def _down_reference(
    activated: mx.array, chosen: mx.array, weights: mx.array, matrices: ExpertMatrices
) -> list[mx.array]:
    """The outputs of `_gate_up_reference` -> [N, D]."""
    outputs = matrices.exact(activated, chosen)
    return [(outputs * weights[..., None]).sum(axis=1).astype(activated.dtype)]


def _down_launch(
    activated: mx.array, chosen: mx.array, weights: mx.array, matrices: ExpertMatrices
) -> Launch:
    (rows, top), width, hidden = chosen.shape, matrices.width, matrices.outputs
    groups, columns, take = 3, 8, 2
    sizes = {"TOP": top, "HIDDEN": hidden, "WIDTH": width}
    tiling = {"GROUPS": groups, "COLUMNS": columns, "TAKE": take}
    return launch_of(
        "experts_down",
        _threads(groups, hidden // columns, rows),
        {"activated": activated, "chosen": chosen, "weights": weights, **matrices.inputs},
        {"combined": ((rows, hidden), activated.dtype)},
        {"T": activated.dtype, **sizes, **matrices.template, **tiling},
        ("quantized",),
    )


def _threads(simd_groups: int, across: int, down: int) -> Threads:
    return Threads((simd_groups * SIMD_WIDTH * across, down, 1), (simd_groups * SIMD_WIDTH, 1, 1))


EXPERTS_GATE_UP = Operation("experts_gate_up", _gate_up_reference, _gate_up_launch)
EXPERTS_DOWN = Operation("experts_down", _down_reference, _down_launch)
ROUTE_EXPERTS = Operation("route_experts", _route_reference, _route_launch)
COMBINE_EXPERTS = Operation("combine_experts", _combine_reference, _combine_launch)
