"""Runs layers as a list of stages, and compiles the runs of stages that can be traced.

No shape in a traceable stage depends on the context's length, so one trace serves every decode
step. Appending to a cache, attention itself, and anything that evaluates run between the traces.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import mlx.core as mx

from mlx_qnext.kernels.compiled import Compiled
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.cache import CacheLayout, ModelCache
from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.rope import Rope

_PACE_FROM = 128  # Tokens. A shorter pass has too little scratch memory to matter.


class Pacer:
    """Bounds a prefill's scratch memory, by submitting work as it is built, one step ahead.

    MLX frees a temporary only when the GPU has finished with it, so a graph that is submitted
    whole holds the temporaries of many layers at once.
    """

    def __init__(self) -> None:
        self._running: mx.array | None = None

    def submit(self, result: mx.array) -> None:
        mx.async_eval(result)
        mx.eval(self._running)
        self._running = result


@dataclass
class Context:
    """What the stages of one pass share. A stage stores its new cache entries here.

    A `stepwise` pass is short. If it is to `verify`, a stage leaves its fixed entries as they are,
    and adds one array to `records`. In a longer pass, it also stores them at each of the `cuts`.
    An `eager` pass is submitted while it is built.
    """

    angles: mx.array  # RoPE's, [B, T, pairs].
    stepwise: bool
    fixed: dict[str, mx.array]
    residual: list[mx.array] = field(default_factory=list)  # The residual path's own arrays.
    tapped: list[mx.array] = field(default_factory=list)  # The residual after chosen layers.
    appended: dict[str, tuple[KVCache, ...]] = field(default_factory=dict)  # Not in a trace.
    pacer: Pacer | None = None
    midpoint: mx.array | None = None
    verify: bool = False
    records: list[mx.array] = field(default_factory=list)
    cuts: dict[int, dict[str, mx.array]] = field(default_factory=dict)  # By the count of tokens.
    eager: bool = False
    tokens: mx.array | None = None  # [B, T]. Not in a trace.
    upcoming: Sequence[int] = ()  # In a prefill, the tokens of the next chunk.


@dataclass(frozen=True)
class Stage:
    """`run(context, *arrays)` returns the next stage's arrays, and updates the cache `entries`.

    `warm_up` checks and times, at load, any kernel that short passes over a new cache do not reach.
    A stage with fixed entries has `fold(record, counts, *entries)`, which gives their values after
    each row's first `counts` tokens of a verify pass.
    """

    run: Callable[..., Sequence[mx.array]]
    traceable: bool = True
    entries: CacheLayout = field(default_factory=dict)
    warm_up: Callable[[], None] = lambda: None
    fold: Callable[..., Sequence[mx.array]] | None = None


class Stack:
    """`layers` and then `final`: the model's own, a drafter's, or one machine's share.

    A pass keeps the residual after each layer whose index is in `taps`, for a drafter to read.
    """

    def __init__(
        self,
        layers: Sequence[Sequence[Stage]],
        final: Stage,
        rope: Rope,
        kernels: Kernels,
        taps: Collection[int] = (),
    ) -> None:
        self._stages: list[Stage] = []
        # A layer's output joins the residual in the first stage after it.
        for before, (first, *rest) in enumerate([*layers, [final]], start=-1):
            self._stages += [Stage(_pace), first, *[Stage(_tap)] * (before in taps), *rest]
        self.layout = {name: x for stage in self._stages for name, x in stage.entries.items()}
        runs = groupby(self._stages, key=lambda stage: stage.traceable)
        self._segments = [_Segment(list(stages), traceable, kernels) for traceable, stages in runs]
        self._fold = Compiled(kernels, partial(_folded, [x for x in self._stages if x.fold]))
        self._frequencies = mx.array(rope.frequencies(), mx.float32)
        self._kernels = kernels
        self.compiled_shapes: set[tuple[int, ...]] = set()  # Rows, tokens, and whether to verify.

    def __call__(
        self,
        inputs: Sequence[mx.array],
        starts: Sequence[int] | mx.array,
        cache: ModelCache,
        stepwise: bool,
        eager: bool = False,
        verify: bool = False,
        cuts: Sequence[int] = (),
        tokens: mx.array | None = None,
        upcoming: Sequence[int] = (),
    ) -> tuple[mx.array, Context]:
        """inputs [B, T, ...] -> [B, T, hidden], and the context with the new cache entries.

        `starts` has each row's first position, or is every position: [B, T, pairs]. The first
        stepwise pass of a shape checks its kernels, and later ones are compiled. Only a stepwise
        pass can `verify`, and only others cut. `Context` describes the other arguments.
        """
        shape = (*inputs[0].shape[:2], verify)
        context = self._context(inputs, starts, cache, stepwise)
        context.verify, context.cuts = verify, {cut: {} for cut in cuts}
        context.eager, context.tokens, context.upcoming = eager, tokens, upcoming
        is_compiled = stepwise and shape in self.compiled_shapes
        skipped_checks, arrays = self._kernels.skipped_checks, inputs
        for index, segment in enumerate(self._segments):
            arrays = segment(context, arrays, is_compiled)
            if context.eager and not (segment.traceable or context.pacer):
                mx.async_eval(arrays)
            if stepwise and index == len(self._segments) // 2:
                context.midpoint = context.residual[0]
        if stepwise and self._kernels.compiles and self._kernels.skipped_checks == skipped_checks:
            self.compiled_shapes.add(shape)
        return arrays[0], context

    def fold(self, context: Context, counts: mx.array) -> dict[str, mx.array]:
        """After a verify pass: the fixed entries after each row's first `counts` [B] tokens."""
        if not context.records:
            return {}
        before = {name: context.fixed[name] for name in self.layout if name in context.fixed}
        return self._fold(context.angles.shape[1] == 1, context.records, counts, before)

    def warm_up(self) -> None:
        for stage in self._stages:
            stage.warm_up()

    def fill_cache(self, inputs: Sequence[mx.array], start: int, cache: ModelCache) -> Context:
        """Run only as far as the last stage that has cache entries."""
        last = max(index for index, stage in enumerate(self._stages) if stage.entries)
        context = self._context(inputs, [start], cache, stepwise=False)
        _run(self._stages[: last + 1], context, inputs)
        return context

    def _context(
        self,
        inputs: Sequence[mx.array],
        starts: Sequence[int] | mx.array,
        cache: ModelCache,
        stepwise: bool,
    ) -> Context:
        rows, count = inputs[0].shape[:2]
        if isinstance(starts, mx.array):
            positions = starts
        elif rows == 1:
            positions = mx.arange(starts[0], starts[0] + count, dtype=mx.float32)[None, :, None]
        else:
            positions = mx.array([[[float(start + t)] for t in range(count)] for start in starts])
        pacer = Pacer() if rows * count >= _PACE_FROM and not stepwise else None
        angles = positions * self._frequencies
        return Context(angles, stepwise, dict(cache.fixed), [], [], dict(cache.appended), pacer)


class _Segment:
    """Consecutive stages, which are either all traceable or all not."""

    def __init__(self, stages: list[Stage], traceable: bool, kernels: Kernels) -> None:
        self._stages, self.traceable = stages, traceable
        self._entries = [name for stage in stages for name in stage.entries]
        self._compiled = Compiled(kernels, partial(_traced, stages, self._entries))

    def __call__(
        self, context: Context, arrays: Sequence[mx.array], is_compiled: bool
    ) -> Sequence[mx.array]:
        if not (is_compiled and self.traceable):
            return _run(self._stages, context, arrays)
        fixed = [context.fixed[name] for name in self._entries]
        arrays, context.residual, tapped, records, fixed = self._compiled.traced(
            list(arrays), context.residual, fixed, context.angles, context.verify
        )
        context.tapped += tapped
        context.records += records
        context.fixed.update(zip(self._entries, fixed, strict=not context.verify))
        return arrays


def _traced(
    stages: list[Stage],
    entries: list[str],
    arrays: list[mx.array],
    residual: list[mx.array],
    fixed: list[mx.array],
    angles: mx.array,
    verify: bool,
) -> list[list[mx.array]]:
    """A segment as the pure function that `mx.compile` needs."""
    context = Context(angles, True, dict(zip(entries, fixed, strict=True)), residual, verify=verify)
    outputs = list(_run(stages, context, arrays))
    changed = [] if verify else [context.fixed[name] for name in entries]
    return [outputs, context.residual, context.tapped, context.records, changed]


def _folded(
    stages: list[Stage], records: list[mx.array], counts: mx.array, fixed: dict[str, mx.array]
) -> dict[str, mx.array]:
    # Padded, because Metal builds another variant for an input of under 8 elements.
    counts = mx.pad(counts.view(mx.uint32), (0, max(8 - len(counts), 0)))
    after: dict[str, mx.array] = {}
    for stage, record in zip(stages, records, strict=True):
        assert stage.fold
        values = stage.fold(record, counts, *(fixed[name] for name in stage.entries))
        after.update(zip(stage.entries, values, strict=True))
    return after


def _run(stages: list[Stage], context: Context, arrays: Sequence[mx.array]) -> Sequence[mx.array]:
    for stage in stages:
        arrays = stage.run(context, *arrays)
    return arrays


def _tap(context: Context, *arrays: mx.array) -> Sequence[mx.array]:
    """A drafter reads the mean of several residual streams."""
    residual = context.residual[0]
    context.tapped.append(residual.mean(axis=2) if residual.ndim == 4 else residual)
    return arrays


def _pace(context: Context, *arrays: mx.array) -> Sequence[mx.array]:
    if context.pacer:
        context.pacer.submit(arrays[0])
    return arrays
