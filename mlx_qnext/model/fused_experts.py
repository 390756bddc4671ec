"""The mixture of experts in two launches after its router, for a step or a short prefill."""

import math
from functools import partial

import mlx.core as mx

from mlx_qnext.kernels.autotune import Contender
from mlx_qnext.kernels.matmul import has_kernels, sample
from mlx_qnext.kernels.moe import EXPERTS_DOWN, EXPERTS_GATE_UP, ExpertMatrices, can_fuse
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.mlp import MixtureOfExperts, ResidentExperts
from mlx_qnext.model.stack import Context, Stage

_BUCKETS = (1, 4, 16, 64, 512)  # Each stands for the row counts above the one before it.
_ROWS_TO_TIME = 16


class FusedExperts:
    """Runs a block's experts in two launches, for the row counts at which that is faster here.

    Without a warm-up, the first call in each bucket of rows is timed, so it must not be traced.
    """

    def __init__(
        self, block: MixtureOfExperts, gate_up: ExpertMatrices, down: ExpertMatrices
    ) -> None:
        self._block, self._kernels, self._gate_up, self._down = block, block.kernels, gate_up, down
        self._is_faster: dict[int, bool] = {}

    @classmethod
    def of(cls, block: MixtureOfExperts) -> "FusedExperts | None":
        """None unless the experts are in memory, in a form that the kernels read."""
        routed, shared = block.experts, block.shared
        if not (block.kernels.runner and isinstance(routed, ResidentExperts)):
            return None
        if len(routed.gate_up.parts) > 1 or len(shared.gate_up.parts) > 1:
            return None
        gate_up = _matrices(routed.gate_up.parts[0], shared.gate_up.parts[0])
        down = _matrices(routed.down, shared.down)
        if gate_up and down and can_fuse(block.routing, down):
            return cls(block, gate_up, down)
        return None

    def stages(self) -> list[Stage]:
        return [Stage(self._run, warm_up=self._warm_up)]

    def _run(self, context: Context, x: mx.array) -> list[mx.array]:
        flat = x.flatten(0, -2)
        run = self._fused if self._fuses(len(flat)) else self._block.gathered
        return [run(flat, self._block.router(flat)).reshape(x.shape)]

    def _warm_up(self) -> None:
        self._block.shared.down.warm_up()
        # A checked kernel is not evaluated again, so this costs little after the first layer.
        for rows in _BUCKETS:
            self._fuses(rows)
        # A prefill gathers. Metal builds other variants for inputs of under 8 elements.
        for rows in (1, 2, 8):
            self._block.gathered(*self._samples(rows))

    def _fused(self, x: mx.array, logits: mx.array) -> mx.array:
        run, routing = self._kernels.run, self._block.routing
        activated, chosen, weights = run(EXPERTS_GATE_UP, x, logits, routing, self._gate_up)
        return run(EXPERTS_DOWN, activated, chosen, weights, self._down)[0]

    def _fuses(self, rows: int) -> bool:
        bucket = next((most for most in _BUCKETS if rows <= most), None)
        if bucket is None:
            return False
        if bucket not in self._is_faster:
            # A short prefill is slow to time, and favours MLX's kernels more than a batch does.
            may_win = bucket < _BUCKETS[-1] or self._fuses(_BUCKETS[-2])
            self._is_faster[bucket] = may_win and self._wins(bucket)
        return self._is_faster[bucket] and self._works

    @property
    def _works(self) -> bool:
        return not self._kernels.fallbacks.keys() & {EXPERTS_GATE_UP.name, EXPERTS_DOWN.name}

    def _check_fused(self) -> None:
        """The references dequantize each row's experts, so they get only the rows needed to reach
        Metal's variant for 8 or more chosen experts.
        """
        top = self._block.routing.top
        for rows in range(1, math.ceil(8 / top) + 1):
            self._fused(*self._samples(rows))

    def _wins(self, rows: int) -> bool:
        def contenders() -> dict[str, Contender]:
            self._check_fused()
            runs = {"mlx": self._block.gathered} | ({"fused": self._fused} if self._works else {})
            # Each call takes other experts, which are then not in the GPU's cache.
            seeds = range(1, math.ceil(_ROWS_TO_TIME / rows) + 1)
            each_logits = [self._samples(rows, seed)[1] for seed in seeds]
            return {
                name: [partial(run, logits=logits) for logits in each_logits]
                for name, run in runs.items()
            }

        x, routing = self._samples(rows)[0], self._block.routing
        sizes = {"rows": rows, "experts": routing.experts, "top": routing.top, "dtype": x.dtype}
        sizes |= {"hidden": self._down.outputs, "width": self._down.width}
        quants = [*self._gate_up.template.values(), *self._down.template.values()]
        job = " ".join(["experts", *map("{}={}".format, sizes, sizes.values()), f"{quants=}"])
        if wins := self._kernels.tuner.fastest(job, x, contenders) == "fused":
            self._check_fused()
        return wins

    def _samples(self, rows: int, seed: int = 0) -> list[mx.array]:
        """An input, and logits as wide as the router's."""
        logits = sum(len(part.arrays[0]) for part in self._block.router.parts)
        dtype = self._down.shared[1].dtype
        return [sample((rows, width), dtype, seed) for width in (self._down.outputs, logits)]


def _matrices(routed: Linear, shared: Linear) -> ExpertMatrices | None:
    if any(each.lora or each.bias is not None for each in (routed, shared)):
        return None
    if routed.quant and shared.quant and has_kernels(routed.quant) and has_kernels(shared.quant):
        return ExpertMatrices(routed.arrays, routed.quant, shared.arrays, shared.quant)
    return None
