"""Layers up to a final norm: the model's own, or the MTP head's."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import mlx.core as mx

from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.layers import AddNorm, Layer, cut_into_spans
from mlx_qnext.model.pacing import Pacer
from mlx_qnext.model.rope import Rope
from mlx_qnext.model.state import DeltaState, HybridState
from mlx_qnext.model.tracing import compiles

Caches = tuple[tuple[KVCache, ...], ...]

_PACE_FROM = 128  # Tokens; a shorter pass has too little scratch memory to matter.


class Stack:
    def __init__(self, layers: Sequence[Layer], final_norm: AddNorm, rope: Rope) -> None:
        self._spans = cut_into_spans(layers, final_norm)
        self.recurrent = [layer.mixer for span in self._spans for layer in span.recurrent]
        self.attention = [span.opening.mixer for span in self._spans if span.opening]
        self._frequencies = mx.array(rope.frequencies(), mx.float32)
        self._compiles = compiles(final_norm.kernels) and all(x.traceable for x in layers)
        self._compiled: dict[tuple[int, int], list[Callable]] = {}  # By rows and tokens.

    def new_state(
        self, dtype: mx.Dtype, capacity: int, kv_bits: int | None, rows: int = 1
    ) -> HybridState:
        recurrent = tuple(mixer.new_state(rows, dtype) for mixer in self.recurrent)
        caches = tuple(
            tuple(mixer.new_cache(dtype, capacity, kv_bits) for _ in range(rows))
            for mixer in self.attention
        )
        return HybridState((0,) * rows, (0,) * rows, recurrent, caches)

    def __call__(
        self,
        x: mx.array,
        starts: Sequence[int] | mx.array,
        recurrent: Sequence[DeltaState],
        caches: Caches,
        stepwise: bool,
        awaited: bool = False,
    ) -> tuple[mx.array, tuple[DeltaState, ...], Caches]:
        """x [B, T, hidden], at positions from `starts` -> the same shape, and the next states.

        `starts` may also be every position, for each pair of RoPE: [B, T, pairs].

        A `stepwise` pass is short, and keeps the recurrent state after every token. The first of
        each shape runs as written, which checks its kernels; later ones are compiled. An `awaited`
        pass has no other to hide behind, so the GPU starts on it while it is being built.
        """
        rows, count, _ = x.shape
        angles = self._angles(starts, count)
        compiled = self._compiled.get((rows, count)) if stepwise else None
        pacer = Pacer() if rows * count >= _PACE_FROM else None
        spans = compiled or [partial(span, stepwise=stepwise, pacer=pacer) for span in self._spans]

        flow, waiting, next_recurrent, next_caches = [x], iter(recurrent), [], []
        for index, (span, run) in enumerate(zip(self._spans, spans, strict=True)):
            states = [list(arrays) for arrays in islice(waiting, len(span.recurrent))]
            flow, states = run(flow, angles, states)
            next_recurrent += [DeltaState(*arrays) for arrays in states]
            if index < len(self.attention):
                residual, projected, queries, keys_values = flow
                attended, appended = self.attention[index].attend(
                    queries, keys_values, caches[index], stepwise
                )
                flow = [residual, projected, *attended]
                next_caches.append(appended)
                if awaited:
                    mx.async_eval(attended)
        if stepwise and self._compiles and not compiled:
            steps = (partial(span, stepwise=True, pacer=None) for span in self._spans)
            self._compiled[rows, count] = [mx.compile(step) for step in steps]
        return flow[0], tuple(next_recurrent), tuple(next_caches)

    def remember(self, x: mx.array, cache: KVCache) -> KVCache:
        """For a stack of one attention layer: its cache after x, with nothing else worked out."""
        angles = self._angles([cache.length], x.shape[1])
        (*_, keys_values), _ = self._spans[0]([x], angles, [], False, None)
        return cache.append(keys_values)

    def _angles(self, starts: Sequence[int] | mx.array, count: int) -> mx.array:
        if isinstance(starts, mx.array):
            positions = starts
        elif len(starts) == 1:
            positions = mx.arange(starts[0], starts[0] + count, dtype=mx.float32)[None, :, None]
        else:
            positions = mx.array([[[float(start + t)] for t in range(count)] for start in starts])
        return positions * self._frequencies
