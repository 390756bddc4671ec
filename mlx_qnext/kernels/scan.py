"""Runs GatedDeltaNet's recurrence over a prefill, with our kernel or with MLX's own."""

import logging
from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.gated_delta import GATED_DELTA_SCAN, DeltaHeads

_CHECKED_TOKENS, _TIMED_TOKENS = 40, 1024
_MLX_TOLERANCE = 0.03  # Of the largest value. MLX's kernel uses fast exponentials.

_log = logging.getLogger(__name__)


class Scan:
    """MLX's kernel competes with ours, and replaces ours after a fallback."""

    def __init__(self, kernels: Kernels, heads: DeltaHeads, dtype: mx.Dtype) -> None:
        self._kernels, self._heads, self._dtype = kernels, heads, dtype
        self._job = f"scan of {heads} in {dtype}"

    def __call__(self, *inputs: mx.array) -> Sequence[mx.array]:
        """Takes and returns what `GATED_DELTA_SCAN` does."""
        return _mlx_scan(*inputs) if self._uses_mlx() else self._ours(*inputs)

    def warm_up(self) -> None:
        self._uses_mlx()

    def _uses_mlx(self) -> bool:
        kernels, heads = self._kernels, self._heads
        if not kernels.runner:
            return False
        if GATED_DELTA_SCAN.name not in {*kernels.verified.values(), *kernels.fallbacks}:
            self._ours(*self._inputs(_CHECKED_TOKENS))
        if GATED_DELTA_SCAN.name in kernels.fallbacks:
            return self._mlx_agrees()
        sizes = heads.key_heads, heads.value_heads, heads.key_dim, heads.value_dim
        if not (kernels.chip.fuses_gated_delta(*sizes) and self._mlx_agrees()):
            return False
        if not isinstance(winner := kernels.tuner.recall(self._job), str):
            q, *rest = self._inputs(_TIMED_TOKENS)
            mx.eval(q, rest)
            # The readout has more heads than the queries, to which the race adds it.
            calls = {
                name: [partial(lambda scan, q: scan(q, *rest)[0][:, :, :1], scan)] * 2
                for name, scan in (("mlx", _mlx_scan), ("ours", self._ours))
            }
            winner = kernels.tuner.fastest(self._job, q, lambda: calls)
        return winner == "mlx"

    def _mlx_agrees(self) -> bool:
        tuner, job = self._kernels.tuner, f"MLX's {self._job} is right"
        if not isinstance(tuner.recall(job), bool):
            inputs = self._inputs(_CHECKED_TOKENS)
            mx.eval(expected := GATED_DELTA_SCAN.reference(*inputs))
            try:
                pairs = zip(_mlx_scan(*inputs), expected, strict=True)
                is_right = all(
                    mx.abs(x - y).max() <= _MLX_TOLERANCE * mx.abs(y).max() for x, y in pairs
                )
            except (ValueError, RuntimeError) as refusal:
                _log.info("MLX's gated_delta_update cannot run: %s", refusal)
                is_right = False
            tuner.remember(job, is_right)
        return tuner.recall(job)

    def _ours(self, *inputs: mx.array) -> Sequence[mx.array]:
        return self._kernels.run(GATED_DELTA_SCAN, *inputs)

    def _inputs(self, tokens: int) -> list[mx.array]:
        heads, keys = self._heads, iter(mx.random.split(mx.random.key(0), 6))

        def normal(*shape: int) -> mx.array:
            return mx.random.normal((1, *shape), key=next(keys))

        q, k = (normal(tokens, heads.key_heads, heads.key_dim) / heads.key_dim**0.5 for _ in "qk")
        v = normal(tokens, heads.value_heads, heads.value_dim)
        decay, beta = (mx.sigmoid(normal(tokens, heads.value_heads) + mean) for mean in (4, 0))
        state = normal(heads.value_heads, heads.value_dim, heads.key_dim)
        return [*(x.astype(self._dtype) for x in (q, k, v)), decay, beta, state]


def _mlx_scan(*inputs: mx.array) -> list[mx.array]:
    readout, state = mx.fast.gated_delta_update(*inputs)  # type: ignore[arg-type]
    return [readout.astype(inputs[0].dtype), state]
