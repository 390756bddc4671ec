"""One rank of a split: its stack of layers, its part of each cache, and the commands it runs."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.architectures.parts import resident_experts
from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.cluster.link import Link
from mlx_qnext.cluster.shares import Share
from mlx_qnext.engine.prefill import release_scratch
from mlx_qnext.engine.sequence import UPKEEP_EVERY
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.config import ModelConfig
from mlx_qnext.model.linear import Projection
from mlx_qnext.model.mlp import Experts, ResidentExperts
from mlx_qnext.model.stack import Stack, Stage

Command = list[Any]  # A verb and its arguments, as JSON data.

# MLX's ring spins while it waits, so idle ranks sleep instead, and meet this often.
IDLE_SECONDS = 0.1
_FEW_CHOICES = 64  # Up to here, running an expert in vain is faster than waiting for the router.


@dataclass(frozen=True)
class Rank:
    link: Link
    stack: Stack
    is_pipeline: bool
    config: ModelConfig
    dtype: mx.Dtype
    caches: dict[int, ModelCache] = field(default_factory=dict)

    def follow(self, timeout: float) -> None:
        """Execute rank 0's commands until it stops. Every other rank runs this loop."""
        with self.link.watched(timeout):
            while (commands := self.link.exchange(None)[0]) is not None:
                if self.execute(commands) is None:
                    time.sleep(IDLE_SECONDS)

    def execute(self, commands: list[Command], *inputs: mx.array) -> mx.array | None:
        """Returns a pass's result if the commands end in one. Only rank 0 has the `inputs`."""
        caches = self.caches
        for command in commands:
            match command:
                case ["drop", number]:
                    caches.pop(number, None)
                case ["new", number, capacity]:
                    caches[number] = ModelCache.empty(self.stack.layout, capacity)
                case ["reserve", number, source, total, copy]:
                    caches[number] = caches[source].reserve(total, copy)
                case ["move", number, source, old, new]:
                    caches[number] = caches[source].moved(caches[old], caches[new])
                case ["pass", number, source, tokens, start]:
                    result, caches[number] = self._run(caches[source], tokens, start, inputs)
                    release_scratch(len(tokens))
                    if caches[number].lengths[0] % UPKEEP_EVERY == 0:
                        mx.clear_cache()
                    return result
        return None

    def _run(
        self, cache: ModelCache, tokens: list[int], start: int | None, inputs: tuple[mx.array, ...]
    ) -> tuple[mx.array, ModelCache]:
        """`inputs` are x [1, count, hidden] and, with no `start`, positions [1, count, pairs]."""
        link, config, count = self.link, self.config, len(tokens)
        hidden = mx.zeros((1, count, config.hidden_size), self.dtype)
        x = inputs[0] if inputs else hidden
        starts: list[int] | mx.array
        if start is None:
            starts = link.all_sum(inputs[1] if inputs else mx.zeros((1, count, config.rope.pairs)))
        else:
            starts = [start]
        if not self.is_pipeline:
            x = link.all_sum(x)
        elif link.rank:
            x = link.receive_like(mx.zeros((1, count, *config.residual_shape), self.dtype))
        x, context = self.stack([x], starts, cache, stepwise=count == 1, tokens=mx.array([tokens]))
        lengths = (cache.lengths[0] + count,)
        after = replace(cache, lengths=lengths, fixed=context.fixed, appended=context.appended)
        mx.eval(x, after.arrays())
        if self.is_pipeline:
            link.send_to_next(x)
            x = x if link.rank else link.receive_like(hidden)
        return x, after


def build_stack(share: Share, builder: Builder, link: Link, is_pipeline: bool) -> Stack:
    """A pipeline rank gets some of the layers, and a tensor-parallel rank a part of each."""

    def own_experts(builder: Builder, name: str, router: Projection) -> Experts:
        experts = resident_experts(builder, name)
        return partial(_run_own_experts, experts, link.rank * len(experts.down.arrays[0]))

    if not is_pipeline:
        all_sum = Stage(lambda context, part: [link.all_sum(part)], traceable=False)
        builder = replace(builder, make_experts=own_experts, after_block=[all_sum])
    sends_residual = is_pipeline and link.rank < link.size - 1
    architecture = share.checkpoint.architecture
    final = architecture.build_handoff(builder) if sends_residual else None
    return architecture.build_stack(builder, share.layers, final)


def _run_own_experts(
    experts: ResidentExperts, first: int, x: mx.array, chosen: mx.array
) -> tuple[mx.array, mx.array]:
    """This rank has the experts from `first` on. A choice of any other gets a row of zeros."""
    mine = (chosen >= first) & (chosen < first + len(experts.down.arrays[0]))
    local = mx.where(mine, chosen - first, 0)
    if chosen.size <= _FEW_CHOICES:
        outputs, rows = experts(x, local)
    else:
        picks = mx.array(np.flatnonzero(np.array(mine)).tolist() or [0])
        outputs, picked = experts(x[picks // chosen.shape[1]], local.reshape(-1, 1)[picks])
        rows = mx.zeros(chosen.size, picked.dtype).at[picks].add(picked.flatten())
    rows = mx.where(mine, rows.reshape(chosen.shape), len(outputs))
    return mx.pad(outputs, [(0, 1), (0, 0)]), rows
