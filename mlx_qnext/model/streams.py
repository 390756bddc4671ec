"""The residual path of several streams [B, T, streams, hidden], also called hyper-connections.

Each block reads a gated mean of the streams, and its output is added to each by a gate of its own.
Between two blocks, `context.residual` has the streams and those gates. While it has no gates, a
stage's input is the streams themselves, or the embeddings that they all start from.
"""

from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.streams import StreamMixer, write_streams
from mlx_qnext.model.stack import Context, Stage


@dataclass(frozen=True)
class MixStreams:
    """Adds the last block's `update` to the streams, and returns the next block's input."""

    mixer: StreamMixer

    def stage(self) -> Stage:
        return Stage(self, warm_up=self.mixer.warm_up)

    def __call__(self, context: Context, update: mx.array) -> list[mx.array]:
        count = self.mixer.weights.count
        if len(context.residual) == 2:
            before, gates = context.residual
            streams, x, *next_gates = self.mixer(before.flatten(2), update, gates)
        else:
            streams, x, *next_gates = self.mixer(_as_streams(update, count).flatten(2))
        context.residual = [mx.unflatten(streams, 2, (count, -1)), *next_gates]
        return [x]

    def read(self, streams: mx.array) -> mx.array:
        """Outside a stack: [B, T, streams * hidden] -> [B, T, hidden]."""
        return self.mixer(streams)[1]


@dataclass(frozen=True)
class JoinStreams:
    """Adds the last block's `update` to the streams, and returns the streams."""

    count: int

    def __call__(self, context: Context, update: mx.array) -> list[mx.array]:
        if len(context.residual) == 2:
            before, gates = context.residual
            update = write_streams(before.flatten(2), update, gates).reshape(before.shape)
        context.residual = [_as_streams(update, self.count)]
        return context.residual


def _as_streams(x: mx.array, count: int) -> mx.array:
    return x if x.ndim == 4 else mx.repeat(x[:, :, None], count, axis=2)
