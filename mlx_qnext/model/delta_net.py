"""The GatedDeltaNet mixer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.gated_delta import (
    CAUSAL_CONV,
    GATED_DELTA_BLOCK,
    GATED_DELTA_FOLD,
    GATED_DELTA_STEP,
    GATED_DELTA_VERIFY,
    GATED_NORM,
    DeltaWeights,
)
from mlx_qnext.kernels.scan import Scan
from mlx_qnext.model.cache import CacheLayout
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.stack import Context, Stage

# The most tokens in one launch of the scan: it is sequential, and macOS ends a long launch.
SCAN_TOKENS = 4096


@dataclass(frozen=True)
class GatedDeltaNet:
    kernels: Kernels
    project: Projection
    weights: DeltaWeights
    output: Linear
    entries: CacheLayout  # The conv state, then the SSM state.
    scan: Scan

    def stages(self) -> list[Stage]:
        return [Stage(self._mix, entries=self.entries, warm_up=self.scan.warm_up, fold=self._fold)]

    def _mix(self, context: Context, x: mx.array) -> list[mx.array]:
        """x [B, T, hidden] -> the same shape."""
        run, projected = self.kernels.run, self.project(x)
        state: Sequence[mx.array] = [context.fixed[name] for name in self.entries]
        if context.verify:
            context.records.append(projected)
            return [self.output(*run(GATED_DELTA_VERIFY, projected, *state, self.weights))]
        if context.stepwise:
            step = GATED_DELTA_STEP if x.shape[1] == 1 else GATED_DELTA_BLOCK
            gated, *state = run(step, projected, *state, self.weights)
        else:
            gated, *state = self._prefill(context, projected, *state)
        context.fixed.update(zip(self.entries, state, strict=True))
        return [self.output(gated)]

    def _prefill(
        self, context: Context, projected: mx.array, conv: mx.array, ssm: mx.array
    ) -> list[mx.array]:
        run, tokens, past = self.kernels.run, projected.shape[1], conv.shape[1]
        *inputs, last_conv = run(CAUSAL_CONV, projected, conv, self.weights)
        readouts = []
        for start, stop in pairwise(
            sorted({*range(0, tokens, SCAN_TOKENS), *context.cuts, tokens})
        ):
            readout, ssm = self.scan(*(array[:, start:stop] for array in inputs), ssm)
            readouts.append(readout)
            if stop in context.cuts:
                latest = projected[:, max(stop - past, 0) : stop, : conv.shape[2]]
                # A copy, because a slice would keep the whole chunk in memory.
                window = mx.contiguous(mx.concatenate([conv[:, min(stop, past) :], latest], axis=1))
                context.cuts[stop].update(zip(self.entries, (window, ssm), strict=True))
                readouts[-1] = mx.depends(readout, window)
        (gated,) = run(GATED_NORM, mx.concatenate(readouts, axis=1), projected, self.weights)
        return [gated, last_conv, ssm]

    def _fold(self, projected: mx.array, counts: mx.array, *state: mx.array) -> Sequence[mx.array]:
        return self.kernels.run(GATED_DELTA_FOLD, projected, *state, self.weights, counts)
