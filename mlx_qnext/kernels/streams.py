"""The mixer between several residual streams and a block, also called a hyper-connection.

    streams  [..., C * H]         C residual streams, side by side
    update   [..., H]             a block's output
    gates    [..., C], float32    how much of the update each stream takes

A mixer writes the previous block's update, norms each stream, and averages the streams under a
low-rank gate to give the next block's input. It also gives the gates for that block's update.
"""

from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.kernels.pointwise import silu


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


class StreamMixer:
    def __init__(self, kernels: Kernels, weights: MixerWeights) -> None:
        self._kernels, self.weights = kernels, weights

    def __call__(self, streams: mx.array, *pending: mx.array) -> list[mx.array]:
        """`pending` is an update and its gates, or nothing. -> streams, input [..., H], gates."""
        layer = self.weights
        streams = write_streams(streams, *pending) if pending else streams
        each = mx.unflatten(streams.astype(mx.float32), -1, (layer.count, -1))
        normed = (mx.fast.rms_norm(each, None, layer.eps).flatten(-2) * layer.gain).astype(
            streams.dtype
        )
        shares = mx.sigmoid(layer.up(silu(layer.down(normed) / layer.count)).astype(mx.float32))
        mixed = (shares * normed).reshape(each.shape).mean(axis=-2).astype(streams.dtype)
        if layer.inject is None:
            return [streams, mixed]
        injected = (normed @ layer.inject.T).astype(mx.float32)
        return [streams, mixed, 2 * mx.sigmoid(injected / layer.count)]

    def warm_up(self) -> None:
        """Check every variant and settle every choice, which the first calls would otherwise do."""


def write_streams(streams: mx.array, update: mx.array, gates: mx.array) -> mx.array:
    return (streams + (gates[..., None] * update[..., None, :]).flatten(-2)).astype(streams.dtype)
