"""Calibrates on our own graph: each layer is built, run and dropped in turn.

The whole text goes through a layer as one batch, and a matrix is rounded when its input arrives.
So one pass is enough, and every input comes from matrices that are already rounded.

Without experts, the batch holds the text twice. The first half takes the unrounded matrices, so
that each rounding can aim at the original model's output. Experts would route the halves apart.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.folder import Checkpoint
from mlx_qnext.checkpoint.tensors import Tensors
from mlx_qnext.checkpoint.weights import EMBEDDING, LM_HEAD
from mlx_qnext.conversion.calibration.moments import require_finite
from mlx_qnext.conversion.calibration.rounding import Inputs, Original, round_matrix
from mlx_qnext.conversion.plan import Entry
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.dispatch import Kernels, make_kernels
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.config import LayerConfig, ModelConfig, MoeConfig
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.residual import add_residual
from mlx_qnext.model.stack import Stack, Stage

_REHEARSAL_TOKENS = 16
_ADDED_TO_RESIDUAL = ("o_proj.weight", "out_proj.weight", "down_proj.weight")


class LayerRounder:
    """Rounds `targets`, by their converted names: a step for each layer, then one for the head."""

    def __init__(self, checkpoint: Checkpoint, targets: Mapping[str, Entry]) -> None:
        self._checkpoint, self._kernels = checkpoint, make_kernels()
        names = {name: checkpoint.architecture.stored_name(name) for name in checkpoint.weights}
        self._targets = {name: targets[new] for name, new in names.items() if new in targets}
        self._rehearsed: list[LayerConfig] = []
        self.steps = len(checkpoint.config.layers) + 1

    def embed(self, tokens: mx.array) -> mx.array:
        """tokens [B, T] -> [B or 2 * B, T, hidden], reading only their rows of the table."""
        table = self._checkpoint.weights[EMBEDDING]
        ids, places = np.unique(np.array(tokens), return_inverse=True)
        rows = mx.concatenate([table.rows(token, token + 1).dense() for token in ids.tolist()])
        embedded = rows.astype(_running_type(self._checkpoint))[mx.array(places)]
        if _runs_twice(self._checkpoint.config):
            embedded = mx.concatenate([embedded, embedded])
        mx.eval(embedded)
        return embedded

    def step(self, index: int, hidden: mx.array) -> tuple[Tensors, mx.array]:
        """hidden [B, T, hidden] -> the step's rounded tensors, and the next step's input."""
        checkpoint, config = self._checkpoint, self._checkpoint.config
        builder = _RoundingBuilder(checkpoint, self._kernels, self._targets)
        if index == len(config.layers):
            hidden = builder.run([], checkpoint.architecture.build_final(builder), hidden)
            if head := self._targets.get(EMBEDDING if config.tied_embeddings else LM_HEAD):
                ours, original = hidden.flatten(0, 1), None
                if _runs_twice(config):
                    theirs, ours = mx.split(ours, 2)
                    original = Original(theirs, None)
                builder.rounded(head, hidden, lambda: Inputs([ours]), original)
            return builder.results, hidden
        if self._kernels.runner and config.layers[index] not in self._rehearsed:
            self._rehearse(index, hidden[:1, :_REHEARSAL_TOKENS])
        return builder.results, builder.run_layer(index, hidden)

    def _rehearse(self, index: int, hidden: mx.array) -> None:
        """A kernel's first call is checked against its reference, which is costly on all tokens."""
        spare = replace(self._checkpoint, weights=copy.copy(self._checkpoint.weights))
        _RoundingBuilder(spare, self._kernels, {}).run_layer(index, hidden)
        self._rehearsed.append(spare.config.layers[index])


def _runs_twice(config: ModelConfig) -> bool:
    return not any(isinstance(layer.mlp, MoeConfig) for layer in config.layers)


def _running_type(checkpoint: Checkpoint) -> mx.Dtype:
    return checkpoint.weights.dtype if gpu_backend() else mx.float32  # A CPU is slow in the others.


@dataclass(frozen=True)
class _RoundingLinear(Linear):
    """Multiplies by `entry` as it is rounded for the input. `arrays` has the unrounded matrix."""

    builder: "_RoundingBuilder" = field(kw_only=True)
    entry: Entry = field(kw_only=True)
    kept_rows: mx.array | None = field(kw_only=True, default=None)

    def __call__(self, x: mx.array) -> mx.array:
        if (lead := self.builder.lead) is None:
            return self._rounded(x, lambda: Inputs([x.flatten(0, -2)]))(x)
        theirs, ours = mx.split(x.flatten(0, -2), 2)
        is_added = self.entry.name.endswith(_ADDED_TO_RESIDUAL)
        original = Original(theirs, lead if is_added else None)
        rounded = self._rounded(x, lambda: Inputs([ours]), original)
        outputs = [Linear(self.arrays, bias=self.bias)(theirs), rounded(ours)]
        if is_added:
            self.builder.lead = lead + outputs[0] - outputs[1]
        return mx.concatenate(outputs).reshape(*x.shape[:-1], -1)

    def for_experts(self, x: mx.array, experts: mx.array, rows: mx.array | None) -> mx.array:
        def inputs() -> Inputs:
            chosen, each = np.array(experts), x.flatten(0, -2)
            if rows is not None:
                each = each[rows[mx.argsort(experts)]]
            counts = np.bincount(chosen, minlength=self.entry.shape[0])
            runs = pairwise([0, *np.cumsum(counts).tolist()])
            is_own = self.entry.name.endswith("down_proj.weight")
            return Inputs([each[a:b] for a, b in runs], None if is_own else self.builder.top)

        return self._rounded(x, inputs).for_experts(x, experts, rows)

    def take_rows(self, rows: mx.array | slice) -> Linear:
        taken = super().take_rows(rows)
        assert isinstance(taken, _RoundingLinear)
        kept = mx.arange(self.entry.shape[-2]) if self.kept_rows is None else self.kept_rows
        return replace(taken, kept_rows=kept[rows])

    def _rounded(
        self, x: mx.array, inputs: Callable[[], Inputs], original: Original | None = None
    ) -> Linear:
        packed, *grid = self.builder.rounded(self.entry, x, inputs, original)
        matrix = Linear((packed, *(a.astype(x.dtype) for a in grid)), self.entry.quant).dense()
        matrix = matrix if self.kept_rows is None else matrix[self.kept_rows]
        return Linear((matrix,), bias=self.bias)


class _RoundingBuilder(Builder):
    """Builds and runs one step. `results` gets the tensors of the targets that it rounds."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, targets: dict[str, Entry]) -> None:
        config, dtype = checkpoint.config, _running_type(checkpoint)
        super().__init__(config, checkpoint.weights, checkpoint.identity, kernels, dtype)
        self._architecture, self._targets = checkpoint.architecture, targets
        self._last: tuple[mx.array, Inputs] | None = None  # Neighbours often read the same input.
        self.top: int | None = None  # The experts that each token goes to.
        self.lead: mx.array | None = None  # As in `Original`, if the text runs twice.
        self.results: Tensors = {}

    def run_layer(self, index: int, hidden: mx.array) -> mx.array:
        layer = self.config.layers[index]
        self.top = layer.mlp.routing.top if isinstance(layer.mlp, MoeConfig) else None
        if self._targets and _runs_twice(self.config):
            theirs, ours = mx.split(hidden.flatten(0, 1), 2)
            self.lead = theirs.astype(mx.float32) - ours
        stages = self._architecture.build_layer(self, f"layers.{index}", layer)
        return self.run([stages], Stage(add_residual), hidden)

    def run(self, layers: list[list[Stage]], final: Stage, hidden: mx.array) -> mx.array:
        self.finish()
        stack = Stack(layers, final, self.config.rope, self.kernels)
        count, length, _ = hidden.shape
        cache = ModelCache.join([ModelCache.empty(stack.layout, length) for _ in range(count)])
        output = stack([hidden], [0] * count, cache, False)[0]
        self._last = None
        mx.eval(output)
        return output

    def rounded(
        self,
        entry: Entry,
        x: mx.array,
        inputs: Callable[[], Inputs],
        original: Original | None = None,
    ) -> list[mx.array]:
        """`entry`'s tensors, rounded on its first use. `inputs` describes `x`."""
        if entry.name not in self.results:
            if self._last is None or self._last[0] is not x:
                self._last = None  # Frees the earlier moments first.
                mx.eval(x)
                mx.clear_cache()
                self._last = x, inputs()
                require_finite(entry.name, self._last[1].importance)
            outputs = round_matrix(entry, self._last[1], original)
            self.results.update(zip(entry.outputs, outputs, strict=True))
        return [self.results[name] for name in entry.outputs]

    def take(self, name: str) -> Linear:
        stored = self.weights.pop(name).whole()
        if name not in self._targets:
            # Read first, as macOS aborts GPU work that waits long for a disk.
            mx.eval(stored.arrays, stored.lora.arrays if stored.lora else ())
            if gpu_backend():
                return stored
        return Linear((stored.dense(),))  # A CPU's quantized matmuls are many times slower.

    def matrix(self, name: str) -> Linear:
        plain, entry = super().matrix(name), self._targets.get(f"{name}.weight")
        if entry is None:
            return plain
        return _RoundingLinear(plain.arrays, bias=plain.bias, builder=self, entry=entry)

    def merge(self, linears: list[Linear]) -> Projection:
        """The matrices are not merged, so that each is rounded under its own name."""
        return Projection(tuple(linears))
