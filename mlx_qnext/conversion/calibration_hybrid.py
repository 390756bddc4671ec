"""Calibrates a Qwen hybrid on our own graph: each layer is built, run and dropped in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_qnext.checkpoint.folder import HybridCheckpoint, open_hybrid
from mlx_qnext.checkpoint.layouts import stored_name
from mlx_qnext.checkpoint.loader import Builder
from mlx_qnext.checkpoint.lora import Adapter, adapted
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.checkpoint.weights import Weight
from mlx_qnext.conversion.calibration_moments import Moments
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.runners import gpu_backend, gpu_runner
from mlx_qnext.model.layers import AddNorm
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.stack import Stack


def hybrid_moments(
    folder: Path,
    settings: dict[str, Any],
    adapter: Adapter | None,
    tokens: mx.array,
    progress: Callable[[int, int], None],
) -> dict[str, mx.array]:
    """tokens [B, T] -> each matrix's mean squared input."""
    checkpoint = adapted(open_hybrid(settings, open_stored(folder)), adapter)
    config, builder = checkpoint.config, _RecordingBuilder(checkpoint)
    table = checkpoint.weights.pop("embed_tokens.weight")
    hidden = [_embed(table, row).astype(builder.dtype) for row in tokens]
    means: dict[str, mx.array] = {}
    for index in range(len(config.layers)):
        progress(index, len(config.layers))
        _run_layer(builder, index, hidden)
        means |= builder.take_means()
        mx.clear_cache()

    norm = builder.norm("norm")
    head = "embed_tokens.weight" if config.tied_head else "lm_head.weight"
    for x in hidden:
        builder.record(head, Moments.of(norm(x, mx.zeros_like(x))[1]))
    means |= builder.take_means()
    progress(len(config.layers), len(config.layers))
    return {stored_name(name, checkpoint.family): mean for name, mean in means.items()}


def _embed(table: Weight, tokens: mx.array) -> mx.array:
    """tokens [T] -> [1, T, hidden], reading only their rows of the table."""
    ids: list[int] = tokens.tolist()  # type: ignore[assignment]
    rows = {token: table.rows(token, token + 1).dense() for token in set(ids)}
    embedded = mx.concatenate([rows[token] for token in ids])[None]
    mx.eval(embedded)
    return embedded


def _run_layer(builder: "_RecordingBuilder", index: int, hidden: list[mx.array]) -> None:
    """Replaces each window's residual [1, T, hidden] with the one after this layer."""
    layer = builder.layer(f"layers.{index}", builder.config.layers[index])
    builder.finish()
    add = _AddOnly(builder.kernels, layer.mlp_norm.gain, 0)
    stack = Stack([layer], add, builder.config.rope)
    for window, x in enumerate(hidden):
        recurrent = [mixer.new_state(1, x.dtype) for mixer in stack.recurrent]
        caches = tuple((mixer.new_cache(x.dtype, x.shape[1], None),) for mixer in stack.attention)
        hidden[window] = stack(x, [0], recurrent, caches, stepwise=False)[0]
        mx.eval(hidden[window], builder.moments)


class _AddOnly(AddNorm):
    """In place of a stack's final norm, so that it returns the residual."""

    def __call__(self, residual: mx.array, update: mx.array) -> Sequence[mx.array]:
        return [residual + update] * 2


@dataclass(frozen=True)
class _RecordingLinear(Linear):
    record: Callable[[Moments], None] = field(kw_only=True)

    def __call__(self, x: mx.array) -> mx.array:
        self.record(Moments.of(x))
        return super().__call__(x)

    def for_experts(self, x: mx.array, experts: mx.array, rows: mx.array | None) -> mx.array:
        inputs = x if rows is None else x[rows]
        self.record(Moments.of_experts(inputs, experts, len(self.arrays[0])))
        return super().for_experts(x, experts, rows)


class _RecordingBuilder(Builder):
    def __init__(self, checkpoint: HybridCheckpoint) -> None:
        weights, kernels = checkpoint.weights, Kernels(gpu_runner())
        dtype = weights.dtype if gpu_backend() else mx.float32  # A CPU is fast only in float32.
        super().__init__(checkpoint.config, weights, checkpoint.identity, kernels, dtype)
        self.moments: dict[str, Moments] = {}

    def record(self, name: str, moments: Moments) -> None:
        self.moments[name] = moments.plus(self.moments.get(name))

    def take_means(self) -> dict[str, mx.array]:
        means = {name: moments.mean() for name, moments in self.moments.items()}
        self.moments.clear()
        mx.eval(means)
        return means

    def take(self, name: str) -> Linear:
        stored = self.weights.pop(name).whole()
        # A CPU's quantized products are many times slower than its float32 ones.
        return stored if gpu_backend() else Linear((stored.dense(),))

    def matrix(self, name: str) -> Linear:
        plain = super().matrix(name)
        record = partial(self.record, f"{name}.weight")
        return _RecordingLinear(
            plain.arrays, plain.packing, plain.bias, low_rank=plain.low_rank, record=record
        )

    def merge(self, linears: list[Linear]) -> Projection:
        """They stay apart, so that each records under its own name and none is copied."""
        self.pending += [array for linear in linears for array in linear.arrays]
        return Projection(tuple(linears))
