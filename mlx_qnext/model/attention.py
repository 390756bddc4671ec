"""The attention mixer. Only its two middle stages depend on the context's length."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.attention import ATTENTION_INPUTS, AttentionWeights
from mlx_qnext.kernels.decode_attention import DecodeAttention
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.cache import CacheLayout
from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.stack import Context, Stage

# If the cache also has an entry with this suffix, single tokens are appended there instead. The
# first buffer is then only read, so passes that follow one another on the GPU do not copy it.
TAIL = ".tail"


@dataclass(frozen=True)
class Attention:
    kernels: Kernels
    project: Projection
    weights: AttentionWeights
    output: Linear
    decode: DecodeAttention
    entries: CacheLayout  # Only the keys and values.

    def stages(self) -> list[Stage]:
        return [
            Stage(self._project),
            Stage(self._append, traceable=False, entries=self.entries),
            Stage(self._attend, traceable=False, warm_up=self.decode.warm_up),
            Stage(self._output),
        ]

    def _project(self, context: Context, x: mx.array) -> list[mx.array]:
        """x [B, T, hidden] -> the projection, which has the gates; queries; keys and values."""
        projected = self.project(x)
        rotated = self.kernels.run(ATTENTION_INPUTS, projected, context.angles, self.weights)
        return [projected, *rotated]

    def _append(
        self, context: Context, projected: mx.array, queries: mx.array, keys_values: mx.array
    ) -> list[mx.array]:
        (name,) = self.entries
        append_rows(context, name + TAIL if name + TAIL in context.appended else name, keys_values)
        return [projected, queries]

    def _attend(self, context: Context, projected: mx.array, queries: mx.array) -> list[mx.array]:
        (name,) = self.entries
        caches = stored(context.appended[name])
        if tails := context.appended.get(name + TAIL):
            return [projected, *self.decode.with_tails(queries, *caches, *stored(tails))]
        attend = self.decode if context.stepwise else self.decode.mlx
        return [projected, *attend(queries, *caches)]

    def _output(self, context: Context, projected: mx.array, *attended: mx.array) -> list[mx.array]:
        return [self.output(self.decode.finish(projected, attended))]


def append_rows(context: Context, name: str, values: mx.array) -> None:
    """values [B, heads, T, D], to each row's own buffer of the entry `name`."""
    rows = mx.split(values, len(values))
    context.appended[name] = tuple(map(KVCache.append, context.appended[name], rows))


def stored(caches: Sequence[KVCache]) -> tuple[list[mx.array], list[int]]:
    return [cache.buffer.array for cache in caches], [cache.length for cache in caches]
