"""What every rank does: keep its part of each state under a number, and obey rank 0's orders."""

import time
from typing import Any

import mlx.core as mx

from mlx_qnext.cluster.link import Link
from mlx_qnext.engine.prefill import release_scratch
from mlx_qnext.model.config import ModelConfig
from mlx_qnext.model.stack import Stack
from mlx_qnext.model.state import HybridState

Order = list[Any]  # A verb and its arguments, as JSON data.

# Seconds. MLX's ring spins while it waits, so idle ranks sleep, and meet this often.
NAP = 0.1
_TRIM_EVERY = 256  # Tokens between releases of buffers that a growing context has outgrown.


class Rank:
    def __init__(
        self,
        link: Link,
        stack: Stack,
        is_pipeline: bool,
        config: ModelConfig,
        dtype: mx.Dtype,
        kv_bits: int | None,
    ) -> None:
        self.link, self.config, self.dtype = link, config, dtype
        self._stack, self._is_pipeline, self._kv_bits = stack, is_pipeline, kv_bits
        self._states: dict[int, HybridState] = {}

    def follow(self, timeout: float) -> None:
        """On every rank but 0, until that one stops."""
        with self.link.watched(timeout):
            while (orders := self.link.exchange(None)[0]) is not None:
                if self.obey(orders) is None:
                    time.sleep(NAP)

    def obey(self, orders: list[Order], *inputs: mx.array) -> mx.array | None:
        """-> the result of a pass, if the orders end in one. Only rank 0 has its `inputs`."""
        states = self._states
        for order in orders:
            match order:
                case ["drop", number]:
                    states.pop(number, None)
                case ["new", number, capacity]:
                    states[number] = self._stack.new_state(self.dtype, capacity, self._kv_bits)
                case ["reserve", number, source, total, anew]:
                    states[number] = states[source].reserve(total, anew)
                case ["move", number, source, old, new]:
                    states[number] = states[source].moved(states[old], states[new])
                case ["pass", number, source, count, start]:
                    result, states[number] = self._run(states[source], count, start, inputs)
                    release_scratch(range(count))
                    if states[number].lengths[0] % _TRIM_EVERY == 0:
                        mx.clear_cache()
                    return result
        return None

    def _run(
        self, state: HybridState, count: int, start: int | None, inputs: tuple[mx.array, ...]
    ) -> tuple[mx.array, HybridState]:
        """`inputs` are x [1, count, hidden] and, with no `start`, positions [1, count, pairs]."""
        link, config = self.link, self.config
        x = inputs[0] if inputs else mx.zeros((1, count, config.hidden_size), self.dtype)
        starts: list[int] | mx.array
        if start is None:
            pairs = len(config.rope.frequencies())
            starts = link.total(inputs[1] if inputs else mx.zeros((1, count, pairs)))
        else:
            starts = [start]
        if not self._is_pipeline:
            x = link.total(x)
        elif link.rank:
            x = link.receive_like(x)
        x, recurrent, caches = self._stack(x, starts, state.recurrent, state.caches, count == 1)
        after = HybridState((state.lengths[0] + count,), (0,), recurrent, caches)
        mx.eval(x, after.arrays())
        if self._is_pipeline:
            link.pass_on(x)
            x = x if link.rank else link.receive_like(x)
        return x, after
