"""One rank's part of a pass: a stack that hands on to the next rank, or one that sums with all."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.loader import Builder
from mlx_qnext.cluster.link import Link
from mlx_qnext.model.layers import AddNorm, Layer
from mlx_qnext.model.mlp import RoutedExperts
from mlx_qnext.model.stack import Stack

_FEW_CHOICES = 64


@dataclass(frozen=True)
class _Handover(AddNorm):
    """In place of the final norm, since the next rank's layers go on from the residual."""

    def __call__(self, residual: mx.array, update: mx.array) -> list[mx.array]:
        return [residual + update] * 2


@dataclass(frozen=True)
class _SummingNorm(AddNorm):
    """Each rank has a part of the block's output."""

    link: Link

    def __call__(self, residual: mx.array, update: mx.array) -> list[mx.array]:
        return [*super().__call__(residual, self.link.total(update))]


class _SummingLayer(Layer):
    traceable = False


@dataclass(frozen=True)
class _OwnExperts(RoutedExperts):
    """Those from `first` on. A choice of another rank's expert gets a row of zeros."""

    first: int

    def __call__(self, x: mx.array, chosen: mx.array) -> tuple[mx.array, mx.array]:
        mine = (chosen >= self.first) & (chosen < self.first + len(self.down.arrays[0]))
        local = mx.where(mine, chosen - self.first, 0)
        if chosen.size <= _FEW_CHOICES:  # To repeat one expert saves waiting for the router.
            outputs, places = super().__call__(x, local)
        else:
            picks = mx.array(np.flatnonzero(np.array(mine)).tolist() or [0])
            outputs, rows = super().__call__(
                x[picks // chosen.shape[1]], local.reshape(-1, 1)[picks]
            )
            places = mx.zeros(chosen.size, rows.dtype).at[picks].add(rows.flatten())
        places = mx.where(mine, places.reshape(chosen.shape), len(outputs))
        return mx.pad(outputs, [(0, 1), (0, 0)]), places


class PipelineBuilder(Builder):
    def stack(self, link: Link, numbers: range) -> Stack:
        pairs = zip(numbers, self.config.layers, strict=True)
        layers = [self.layer(f"layers.{n}", layer) for n, layer in pairs]
        self.read("norm.")
        final = self.norm("norm")
        if link.rank < link.size - 1:
            final = _Handover(**vars(final))
        return Stack(layers, final, self.config.rope)


class TensorBuilder(Builder):
    def stack(self, link: Link, numbers: range) -> Stack:
        def summing(norm: AddNorm) -> AddNorm:
            return _SummingNorm(**vars(norm), link=link)

        self._rank, layers = link.rank, []
        for n, config in zip(numbers, self.config.layers, strict=True):
            layer = self.layer(f"layers.{n}", config)
            opening = summing(layer.mixer_norm) if n else layer.mixer_norm
            layers.append(_SummingLayer(opening, layer.mixer, summing(layer.mlp_norm), layer.mlp))
        self.read("norm.")
        return Stack(layers, summing(self.norm("norm")), self.config.rope)

    def routed(self, name: str) -> RoutedExperts:
        gate_up, down = self.gate_up_and_down(name)
        return _OwnExperts(self.kernels, gate_up, down, self._rank * len(down.arrays[0]))
