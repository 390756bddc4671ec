"""The n-gram embedding: rows of a table on disk, chosen by hashing each token with those before it.

The rows are gated into every residual stream. Qwen's configs call this layer `ple`.
"""

from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx
import numpy as np

from mlx_qnext.kernels.pointwise import silu
from mlx_qnext.model.cache import CacheLayout
from mlx_qnext.model.linear import Projection
from mlx_qnext.model.stack import Context, Stage
from mlx_qnext.model.window import fold_window, slide_window


class Rows(Protocol):
    """A table that is read by the row."""

    def __call__(self, rows: np.ndarray) -> mx.array:
        """int64 [...] -> [..., width]. It waits for the disk."""

    def prefetch(self, rows: np.ndarray) -> None:
        """Start to read rows that will be wanted soon, and return at once."""


@dataclass(frozen=True)
class NgramHash:
    """All int64: a multiplier for each place in the longest n-gram, and each head's rows.

    The heads of the 2-grams come first. No n-gram reaches back past the token `boundary`.
    """

    multipliers: np.ndarray
    sizes: np.ndarray
    offsets: np.ndarray
    boundary: int

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """tokens [B, past + T] -> the table's rows for the last T, [B, T, heads]."""
        past = len(self.multipliers) - 1
        tokens = tokens.astype(np.int64)
        mixed, is_cut, hashes = tokens[:, past:] * self.multipliers[0], np.False_, []
        for back in range(1, past + 1):
            earlier = tokens[:, past - back : -back]
            is_cut = is_cut | (earlier == self.boundary)
            mixed = mixed ^ np.where(is_cut, self.boundary, earlier) * self.multipliers[back]
            hashes.append(mixed)
        each_head = np.stack(hashes, axis=-1).repeat(len(self.sizes) // past, axis=-1)
        return self.offsets + each_head % self.sizes


@dataclass(frozen=True)
class NgramEmbedding:
    """Its stages take the streams [B, T, streams, hidden], and give them back with its own part."""

    hash: NgramHash
    table: Rows
    key_value: Projection
    gains: mx.array  # Float32 [3, streams, hidden]: of the key, the query and the conv's input.
    taps: mx.array  # Float32 [taps, streams, hidden].
    eps: float
    entries: CacheLayout  # The last tokens, then the conv state.

    def stages(self) -> list[Stage]:
        tokens, conv = ({name: entry} for name, entry in self.entries.items())
        return [
            Stage(self._look_up, traceable=False, entries=tokens, fold=fold_window),
            Stage(self._add, entries=conv, fold=fold_window),
        ]

    def _look_up(self, context: Context, streams: mx.array) -> list[mx.array]:
        """The entry has each token less the boundary, so a new cache's zeros are a boundary."""
        assert context.tokens is not None
        (name, _), boundary = self.entries, self.hash.boundary
        before = context.fixed[name]
        if context.eager:  # The layers so far follow the tokens, and run while the rows are read.
            mx.async_eval(before, context.tokens)
            mx.async_eval(streams)
        seen = np.concatenate([np.array(before) + boundary, np.array(context.tokens)], axis=1)
        slide_window(context, name, mx.array(seen - boundary, mx.int32))
        embedded = self.table(self.hash(seen))
        # A picture's tokens are negative, and those after it would be wanted much later.
        if context.upcoming and min(context.upcoming) >= 0:
            ahead = np.concatenate([seen[0, -before.shape[1] :], context.upcoming])
            self.table.prefetch(self.hash(ahead[None]))
        return [streams, embedded.flatten(2)]

    def _add(self, context: Context, streams: mx.array, embedded: mx.array) -> list[mx.array]:
        _, name = self.entries
        batch, tokens, count, hidden = streams.shape
        projected = self.key_value(embedded).reshape(batch, tokens, count + 1, hidden)
        key, value = mx.split(projected, [count], axis=2)
        match = (self._norm(key, 0) * self._norm(streams, 1)).sum(-1, keepdims=True) * hidden**-0.5
        gated = mx.sigmoid(mx.sign(match) * mx.sqrt(mx.maximum(mx.abs(match), 1e-6))) * value
        before = context.fixed[name]
        seen = mx.concatenate([before, self._norm(gated, 2).astype(before.dtype)], axis=1)
        seen = slide_window(context, name, seen)
        dilation = before.shape[1] // (len(self.taps) - 1)
        mixed = seen[:, :tokens] * self.taps[0]
        for tap in range(1, len(self.taps)):
            mixed += seen[:, tap * dilation : tap * dilation + tokens] * self.taps[tap]
        return [(streams + gated + silu(mixed)).astype(streams.dtype)]

    def _norm(self, streams: mx.array, which: int) -> mx.array:
        return mx.fast.rms_norm(streams.astype(mx.float32), None, self.eps) * self.gains[which]
