"""The mixer between several residual streams and a block, also called a hyper-connection.

    streams  [..., C * H]         C residual streams, side by side
    update   [..., H]             a block's output
    gates    [..., C], float32    how much of the update each stream takes

A mixer writes the previous block's update, norms each stream, and averages the streams under a
low-rank gate to give the next block's input. It also gives the gates for that block's update.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import mlx.core as mx

from mlx_qnext.kernels.autotune import Contender
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.launch import (
    SIMD_WIDTH,
    Launch,
    Operation,
    Threads,
    group_per_row,
    launch_of,
    thread_per_element,
)
from mlx_qnext.kernels.matmul import QuantConfig, exact_matrix, sample
from mlx_qnext.kernels.pointwise import silu

_BUCKETS = (1, 4, 16)  # Each stands for the row counts above the one before it.
_TOGETHER = 4  # Rows that share each read of a weight, if there are several.
_MOST_STREAMS, _MOST_RANK = 8, 1024  # These bound the fused kernels' registers and memory.
_UP_THREADS = 128
_CALLS_TO_TIME = 16


class Weight(Protocol):
    """What a mixer needs of the model's `Linear`."""

    @property
    def arrays(self) -> tuple[mx.array, ...]: ...
    @property
    def quant(self) -> QuantConfig | None: ...
    @property
    def bias(self) -> mx.array | None: ...
    @property
    def lora(self) -> object: ...
    def __call__(self, x: mx.array) -> mx.array: ...


@dataclass(frozen=True)
class MixerWeights:
    """gain float32 [C * H], down [rank, C * H], up [C * H, rank], and inject [C, C * H].

    The last mixer of a model has no `inject`, and gives no gates.
    """

    count: int
    gain: mx.array
    eps: float
    down: Weight
    up: Weight
    inject: mx.array | None

    @property
    def hidden(self) -> int:
        return len(self.gain) // self.count

    @property
    def rank(self) -> int:
        return len(self.down.arrays[0])


class StreamMixer:
    """Takes two launches for the row counts at which that is faster here, and otherwise five.

    Without a warm-up, the first call in each bucket of rows is timed, so it must not be traced.
    """

    def __init__(self, kernels: Kernels, weights: MixerWeights) -> None:
        self._kernels, self.weights, self._padded = kernels, weights, weights
        self._is_faster: dict[int, bool] = {}

    def __call__(self, streams: mx.array, *pending: mx.array) -> list[mx.array]:
        """`pending` is an update and its gates, or nothing. -> streams, input [..., H], gates."""
        layer, rows = self.weights, streams.shape[:-1]
        # Zeros stand in for what is absent, so that the first and last mixers need no variants.
        update, gates = pending or (
            mx.zeros((*rows, layer.hidden), streams.dtype),
            mx.zeros((*rows, layer.count)),
        )
        run = self._fused if self._fuses(math.prod(rows)) else self._unfused
        return run(streams, update, gates)[: 2 if layer.inject is None else 3]

    def warm_up(self) -> None:
        """Check every variant and settle every choice, which the first calls would otherwise do."""
        for rows in _BUCKETS:
            self._fuses(rows)
        if self._kernels.runner and self.weights.inject is not None:
            self._check(self._unfused, self.weights.inject.dtype)

    def _fused(self, streams: mx.array, update: mx.array, gates: mx.array) -> list[mx.array]:
        run, layer = self._kernels.run, self._with_inject(streams.dtype)
        streams, normed, shares = run(MIXER_DOWN, streams, update, gates, layer)
        return [streams, *run(MIXER_UP, normed, shares, layer)]

    def _unfused(self, streams: mx.array, update: mx.array, gates: mx.array) -> list[mx.array]:
        run, layer = self._kernels.run, self._with_inject(streams.dtype)
        streams, normed, gates = run(STREAM_NORM, streams, update, gates, layer)
        logits = layer.up(silu(layer.down(normed) / layer.count))
        return [streams, *run(STREAM_MEAN, normed, logits, layer.count), gates]

    def _with_inject(self, dtype: mx.Dtype) -> MixerWeights:
        if self._padded.inject is None:
            zeros = mx.zeros((self.weights.count, len(self.weights.gain)), dtype)
            mx.eval(zeros)  # Or a compiled step would fill them again each time.
            self._padded = replace(self.weights, inject=zeros)
        return self._padded

    def _fuses(self, rows: int) -> bool:
        bucket = next((most for most in _BUCKETS if rows <= most), None)
        if bucket is None or not self._works:
            return False
        if bucket not in self._is_faster:
            self._is_faster[bucket] = can_fuse(self.weights) and self._wins(bucket)
        return self._is_faster[bucket] and self._works

    @property
    def _works(self) -> bool:
        failed = self._kernels.fallbacks.keys() & {MIXER_DOWN.name, MIXER_UP.name}
        return bool(self._kernels.runner) and not failed

    def _wins(self, rows: int) -> bool:
        layer, dtype = self.weights, self.weights.down.arrays[-1].dtype
        streams, *pending = self._samples(rows, dtype)

        def mixed(run: Callable[..., list[mx.array]], x: mx.array) -> mx.array:
            return run(x, *pending)[1]

        def contenders() -> dict[str, Contender]:
            self._check(self._fused, dtype)
            runs = {"mlx": self._unfused} | ({"fused": self._fused} if self._works else {})
            # Both find the weights in the GPU's cache, so this compares launches and arithmetic.
            return {name: [partial(mixed, run)] * _CALLS_TO_TIME for name, run in runs.items()}

        sizes = f"{rows} x {layer.count} x {layer.hidden}, rank {layer.rank}, {dtype}"
        job = f"stream mixer: {sizes}, {layer.down.quant}, {layer.up.quant}"
        # On a CPU the kernels are emulated, and there is nothing to time.
        is_emulated, tuner = self._kernels.chip.backend == "cpu", self._kernels.tuner
        if wins := is_emulated or tuner.fastest(job, streams, contenders) == "fused":
            self._check(self._fused, dtype)
        return wins

    def _check(self, run: Callable[..., list[mx.array]], dtype: mx.Dtype) -> None:
        """Metal builds another variant for under 8 gates. A checked one is not evaluated again."""
        for rows in sorted({1, 2, math.ceil(8 / self.weights.count)}):
            run(*self._samples(rows, dtype))

    def _samples(self, rows: int, dtype: mx.Dtype) -> list[mx.array]:
        count, hidden = self.weights.count, self.weights.hidden
        streams, update = sample((rows, count * hidden), dtype), sample((rows, hidden), dtype, 1)
        return [streams, update, sample((rows, count), mx.float32, 2)]


def write_streams(streams: mx.array, update: mx.array, gates: mx.array) -> mx.array:
    return (streams + (gates[..., None] * update[..., None, :]).flatten(-2)).astype(streams.dtype)


def can_fuse(layer: MixerWeights) -> bool:
    """Whether `mixer_down` and `mixer_up` serve these sizes and matrices."""
    fits = layer.count <= _MOST_STREAMS and layer.rank <= _MOST_RANK
    is_plain = all(
        x.bias is None and not x.lora and (x.quant is None or x.quant["mode"] == "affine")
        for x in (layer.down, layer.up)
    )
    return fits and is_plain and layer.hidden % (_UP_THREADS // 8) == layer.rank % 8 == 0


def _normed(
    streams: mx.array, update: mx.array, gates: mx.array, layer: MixerWeights
) -> tuple[mx.array, mx.array]:
    """Float32: the streams after the write, and their norms."""
    written = write_streams(streams.astype(mx.float32), update, gates)
    each = mx.fast.rms_norm(mx.unflatten(written, -1, (layer.count, -1)), None, layer.eps)
    return written, each.flatten(-2) * layer.gain


def _dense(weight: Weight) -> mx.array:
    if weight.quant is None:
        return weight.arrays[0]
    return exact_matrix(weight.arrays, weight.quant)


def _gates(injected: mx.array) -> mx.array:
    return 2 * mx.sigmoid(injected / injected.shape[-1])


def _template(layer: MixerWeights, dtype: mx.Dtype) -> dict[str, int | bool | mx.Dtype]:
    return {"T": dtype, "COUNT": layer.count, "HIDDEN": layer.hidden}


def _norm_inputs(
    streams: mx.array, update: mx.array, gates: mx.array, layer: MixerWeights
) -> dict[str, mx.array]:
    assert layer.inject is not None
    weights = {"gain": layer.gain, "inject": layer.inject}
    return {"streams": streams, "update": update, "gates": gates, **weights}


def _norm_reference(
    streams: mx.array, update: mx.array, gates: mx.array, layer: MixerWeights
) -> list[mx.array]:
    """-> the streams after the write, their norms, and the next gates."""
    assert layer.inject is not None
    written, normed = _normed(streams, update, gates, layer)
    injected = (normed[..., None, :] * layer.inject).sum(axis=-1)
    return [written.astype(streams.dtype), normed.astype(streams.dtype), _gates(injected)]


def _norm_launch(
    streams: mx.array, update: mx.array, gates: mx.array, layer: MixerWeights
) -> Launch:
    like_streams = (streams.shape, streams.dtype)
    return launch_of(
        "stream_norm",
        group_per_row(gates.size // layer.count),
        _norm_inputs(streams, update, gates, layer),
        {"written": like_streams, "normed": like_streams, "next_gates": (gates.shape, mx.float32)},
        _template(layer, streams.dtype),
        EPS=layer.eps,
    )


def _mean_reference(normed: mx.array, logits: mx.array, count: int) -> list[mx.array]:
    """Both [..., C * H] -> [..., H]."""
    gated = mx.sigmoid(logits.astype(mx.float32)) * normed
    return [mx.unflatten(gated, -1, (count, -1)).mean(axis=-2).astype(normed.dtype)]


def _mean_launch(normed: mx.array, logits: mx.array, count: int) -> Launch:
    rows, hidden = normed.shape[:-1], normed.shape[-1] // count
    return launch_of(
        "stream_mean",
        thread_per_element(math.prod(rows), hidden),
        {"normed": normed, "logits": logits},
        {"mixed": ((*rows, hidden), normed.dtype)},
        {"T": normed.dtype, "COUNT": count, "HIDDEN": hidden},
    )


def _down_reference(
    streams: mx.array, update: mx.array, gates: mx.array, layer: MixerWeights
) -> list[mx.array]:
    """-> the streams after the write, their norms, and float32 shares [..., C, rank + C].

    The shares are each stream's part of the products with Down and then with Inject.
    """
    assert layer.inject is not None
    written, normed = _normed(streams, update, gates, layer)
    terms = normed[..., None, :] * mx.concatenate([_dense(layer.down), layer.inject])
    shares = mx.unflatten(terms, -1, (layer.count, -1)).sum(axis=-1).swapaxes(-1, -2)
    return [written.astype(streams.dtype), normed.astype(streams.dtype), shares]


def _down_launch(
    streams: mx.array, update: mx.array, gates: mx.array, layer: MixerWeights
) -> Launch:
    rows, width = gates.size // layer.count, layer.rank + layer.count
    # Apple's GPUs slow down past 24 sums a thread.
    together, outputs = (1, 8) if rows == 1 else (_TOGETHER, 4)
    groups = min(math.ceil(layer.hidden / (16 * SIMD_WIDTH)), 8)  # Two runs of eight a lane.
    size, like_streams = groups * SIMD_WIDTH, (streams.shape, streams.dtype)
    grid = (size * math.ceil(width / outputs), layer.count, math.ceil(rows / together))
    launch = launch_of(
        "mixer_down",
        Threads(grid, (size, 1, 1)),
        _norm_inputs(streams, update, gates, layer),
        {
            "written": like_streams,
            "normed": like_streams,
            "shares": ((*gates.shape, width), mx.float32),
        },
        _template(layer, streams.dtype) | {"ROWS": together, "OUTPUTS": outputs, "GROUPS": groups},
        ("streams",),
        EPS=layer.eps,
    )
    return _with_matrix(launch, layer, layer.down, rows)


def _up_reference(normed: mx.array, shares: mx.array, layer: MixerWeights) -> list[mx.array]:
    """The last two outputs of `_down_reference` -> the block's input, and the next gates."""
    low, injected = mx.split(shares.sum(axis=-2), [layer.rank], axis=-1)
    logits = (silu(low / layer.count)[..., None, :] * _dense(layer.up)).sum(axis=-1)
    return [*_mean_reference(normed, logits, layer.count), _gates(injected)]


def _up_launch(normed: mx.array, shares: mx.array, layer: MixerWeights) -> Launch:
    rows = normed.size // len(layer.gain)
    together = 1 if rows == 1 else _TOGETHER
    launch = launch_of(
        "mixer_up",
        Threads((8 * layer.hidden, math.ceil(rows / together), 1), (_UP_THREADS, 1, 1)),
        {"normed": normed, "shares": shares},
        {
            "mixed": ((*normed.shape[:-1], layer.hidden), normed.dtype),
            "next_gates": (shares.shape[:-1], mx.float32),
        },
        _template(layer, normed.dtype) | {"ROWS": together},
        ("streams",),
    )
    return _with_matrix(launch, layer, layer.up, rows)


def _with_matrix(launch: Launch, layer: MixerWeights, weight: Weight, rows: int) -> Launch:
    """A plain matrix also stands in for the scales and offsets, which are then not read."""
    if not can_fuse(layer):
        raise ValueError("it does not serve these sizes or this kind of matrix")
    arrays, quant = weight.arrays, weight.quant
    matrix = zip(("packed", "scales", "offsets"), arrays if quant else arrays * 3, strict=True)
    sizes = {"BITS": quant["bits"] if quant else 0, "GROUP": quant["group_size"] if quant else 8}
    template = launch.template | {"RANK": layer.rank, **sizes}
    return replace(launch, inputs=launch.inputs | dict(matrix), template=template, numbers=(rows,))


STREAM_NORM = Operation("stream_norm", _norm_reference, _norm_launch)
STREAM_MEAN = Operation("stream_mean", _mean_reference, _mean_launch)
MIXER_DOWN = Operation("mixer_down", _down_reference, _down_launch)
MIXER_UP = Operation("mixer_up", _up_reference, _up_launch)
