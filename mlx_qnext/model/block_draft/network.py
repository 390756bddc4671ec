"""A block drafter's layers, whose queries are the block's and whose keys also cover the context.

The context is the target's tapped layers at each committed position. Only its keys and values are
kept, and never the block's, so a drafter has nothing to roll back. A sliding layer's shapes do not
depend on the context's length, so a network that has only those can be compiled whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_qnext.kernels.attention import ATTENTION_INPUTS, AttentionWeights
from mlx_qnext.kernels.block_draft import DYNAMIC_CONV, SLIDE_WINDOW
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.pointwise import ADD_NORM
from mlx_qnext.model.block_draft.config import POSITION, DraftConfig
from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.mlp import MLP

Fixed = dict[str, mx.array]
Sublayer = Callable[[mx.array], mx.array]


@dataclass(frozen=True)
class DynamicConv:
    """Convolves a sublayer's input and its output, with weights that its input chooses."""

    kernels: Kernels
    project: Linear
    base: mx.array  # float32 [2, taps, hidden]

    def around(self, sublayer: Sublayer, x: mx.array) -> mx.array:
        dynamic = self.project(x)
        (x,) = self.kernels.run(DYNAMIC_CONV, x, dynamic, self.base, 0)
        return self.kernels.run(DYNAMIC_CONV, sublayer(x), dynamic, self.base, 1)[0]


@dataclass(frozen=True)
class DraftLayer:
    project: Projection  # Queries, keys and values.
    attention: AttentionWeights
    output: Linear
    mlp: MLP
    gains: Sequence[mx.array]  # Of the norms before attention and before the MLP.
    convs: Sequence[DynamicConv | None]  # Around the same two.


@dataclass(frozen=True)
class ContextEncoder:
    """Turns the target's tapped layers into every layer's keys and values at once."""

    config: DraftConfig
    fc: Linear
    gain: mx.array
    project: Projection  # Each layer's keys and then its values.
    key_gains: mx.array  # float32 [layers, D]

    def __call__(self, tapped: mx.array, angles: mx.array) -> mx.array:
        """tapped [B, P, taps * hidden] and angles [B, P, pairs] -> [layers, B, 2 Hkv, P, D]."""
        body, heads = self.config.body, self.config.heads
        projected = self.project(mx.fast.rms_norm(self.fc(tapped), self.gain, body.norm_eps))
        by_head = projected.reshape(*tapped.shape[:2], -1, 2 * heads.kv_heads, heads.dim)
        keys, values = mx.split(by_head.transpose(2, 0, 3, 1, 4), 2, axis=2)
        low, high = mx.split(mx.fast.rms_norm(keys, None, body.norm_eps), 2, axis=-1)
        low_gain, high_gain = mx.split(self.key_gains[:, None, None, None], 2, axis=-1)
        low, high = low * low_gain, high * high_gain
        cos, sin = (body.rope.magnitude * f(angles[:, None]) for f in (mx.cos, mx.sin))
        halves = [x.astype(values.dtype) for x in (low * cos - high * sin, high * cos + low * sin)]
        return mx.concatenate([mx.concatenate(halves, axis=-1), values], axis=2)


@dataclass
class WholeContext:
    """The caches of the layers that see every position. Each row gains its one of `counts`."""

    appended: dict[str, tuple[KVCache, ...]]
    counts: Sequence[int]

    def extend(self, name: str, fresh: mx.array) -> None:
        rows = enumerate(zip(self.appended[name], self.counts, strict=True))
        self.appended[name] = tuple(
            cache.append(fresh[row : row + 1, :, :count]) if count else cache
            for row, (cache, count) in rows
        )

    def attend(self, name: str, queries: mx.array, block: mx.array, is_causal: bool) -> mx.array:
        """The block's keys and values go after each cache's end, where the next will overwrite."""
        attended, heads = [], range(block.shape[1] // 2)
        for row, cache in enumerate(self.appended[name]):
            longer = cache.append(block[row : row + 1])
            (keys,), (values,) = longer.read(heads, longer.length)
            mask = "causal" if is_causal else None
            attended.append(_attention(queries[row : row + 1], keys, values, mask))
        return mx.concatenate(attended)


@dataclass(frozen=True)
class DraftNetwork:
    """Both passes first take in `tapped` [B, P, taps * hidden], of which `counts` [B] are real.

    They return the new `fixed` entries, and update `whole` in place.
    """

    config: DraftConfig
    kernels: Kernels
    embed: Callable[[mx.array], mx.array]
    encoder: ContextEncoder
    layers: Sequence[DraftLayer]
    final_gain: mx.array
    frequencies: mx.array

    def take_in(
        self, tapped: mx.array, counts: mx.array, fixed: Fixed, whole: WholeContext | None
    ) -> Fixed:
        config, fresh = self.config, self._encode(tapped, fixed)
        fixed = fixed | {POSITION: fixed[POSITION] + counts}
        no_block = mx.zeros((*fresh.shape[1:3], config.block_size, config.heads.dim), fresh.dtype)
        for index in range(len(self.layers)):
            self._extend(index, fresh[index], counts, no_block, fixed, whole)
        return fixed

    def __call__(
        self,
        anchors: mx.array,
        tapped: mx.array,
        counts: mx.array,
        fixed: Fixed,
        whole: WholeContext | None = None,
    ) -> tuple[mx.array, Fixed]:
        """anchors [B] -> the hidden states of their blocks, [B, block, hidden]."""
        config, fresh = self.config, self._encode(tapped, fixed)
        fixed = fixed | {POSITION: fixed[POSITION] + counts}
        angles, visible = self._angles(fixed, config.block_size), self._visible(fixed)

        def attention(index: int, x: mx.array) -> mx.array:
            layer, names = self.layers[index], config.entry_names(index)
            inputs = layer.project(x), angles, layer.attention
            queries, block = self.kernels.run(ATTENTION_INPUTS, *inputs)
            self._extend(index, fresh[index], counts, block, fixed, whole)
            if whole and not config.sliding[index]:
                attended = whole.attend(names[0], queries, block, config.full_is_causal)
            else:
                attended = _attention(queries, fixed[names[0]], fixed[names[1]], visible)
            return layer.output(attended.swapaxes(1, 2).flatten(2))

        is_anchor = mx.array([True] + [False] * (config.block_size - 1))
        update = self.embed(mx.where(is_anchor, anchors[:, None], config.mask_token))
        update = update.astype(tapped.dtype)
        residual, eps = mx.zeros_like(update), config.body.norm_eps
        for index, layer in enumerate(self.layers):
            sublayers: list[Sublayer] = [partial(attention, index), layer.mlp]
            for sublayer, gain, conv in zip(sublayers, layer.gains, layer.convs, strict=True):
                residual, x = self.kernels.run(ADD_NORM, residual, update, gain, eps)
                update = conv.around(sublayer, x) if conv else sublayer(x)
        return self.kernels.run(ADD_NORM, residual, update, self.final_gain, eps)[1], fixed

    def _encode(self, tapped: mx.array, fixed: Fixed) -> mx.array:
        return self.encoder(tapped, self._angles(fixed, tapped.shape[1]))

    def _extend(
        self,
        index: int,
        fresh: mx.array,
        counts: mx.array,
        block: mx.array,
        fixed: Fixed,
        whole: WholeContext | None,
    ) -> None:
        names = self.config.entry_names(index)
        if whole and not self.config.sliding[index]:
            whole.extend(names[0], fresh)
        else:
            keys, values = (fixed[name] for name in names)
            slid = self.kernels.run(SLIDE_WINDOW, keys, values, fresh, counts, block)
            fixed.update(zip(names, slid, strict=True))

    def _angles(self, fixed: Fixed, count: int) -> mx.array:
        """RoPE's, for the next `count` positions: [B, count, pairs]."""
        offsets = mx.array(np.arange(count, dtype=np.int32)[:, None])
        return (fixed[POSITION][:, None, None] + offsets) * self.frequencies

    def _visible(self, fixed: Fixed) -> mx.array:
        """The slots of a sliding layer that each row of the block sees: [B, 1, block, slots]."""
        window, size = self.config.window, self.config.block_size
        # Positions relative to the anchor's. NumPy makes them, as MLX would spend launches on it.
        keys = np.arange(-window, size, dtype=np.int32)
        back = np.arange(size)[:, None] - keys
        is_near = (back < window) & (back >= 0 if self.config.sliding_is_causal else back > -window)
        # The position that the anchor must have reached for each slot to be visible.
        needed = np.where(is_near, -keys, np.iinfo(np.int32).max).astype(np.int32)
        return fixed[POSITION][:, None, None, None] >= mx.array(needed)


def _attention(
    queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array | str | None
) -> mx.array:
    scale = queries.shape[-1] ** -0.5
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)
