"""The one graph behind Qwen3-Next and Qwen3.5, dense and MoE."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.config import ModelConfig
from mlx_qnext.model.kv_cache import KVBuffer, KVCache, kv_packing
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.mtp import MtpHead
from mlx_qnext.model.rewind import Rewind
from mlx_qnext.model.rows import Rows
from mlx_qnext.model.stack import Stack
from mlx_qnext.model.state import DeltaState, HeadState, HybridState


@dataclass(frozen=True)
class Glimpse:
    """A piece of one prompt, `tokens` [1, T], whose `rows` [N] take `embeddings` [N, hidden]."""

    tokens: mx.array
    rows: mx.array
    embeddings: mx.array
    positions: mx.array  # [1, T, pairs]
    following: int  # The position of text that comes next.


class HybridModel:
    recurrent = True
    separate_head = True
    keeps_old_states = True

    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels,
        dtype: mx.Dtype,
        embedding: Linear,
        stack: Stack,
        head: Linear,
        kv_bits: int | None = None,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.dtype = dtype
        self.kv_bits = kv_bits
        self.vocab_size = config.vocab_size
        self.context_length: int | None = config.context_length
        self.embedding = embedding
        self._head = head
        self._stack = stack
        self.mtp: MtpHead | None = None  # The loader sets it, before there is any state.

    def new_state(self, capacity: int = 0, rows: int = 1) -> HybridState:
        state = self._stack.new_state(self.dtype, capacity, self.kv_bits, rows)
        if self.mtp and rows == 1:
            ((cache,),) = self.mtp.stack.new_state(self.dtype, capacity, self.kv_bits).caches
            return replace(state, head=HeadState(cache))
        return state

    def __call__(self, tokens: mx.array, state: HybridState) -> tuple[mx.array, HybridState]:
        """tokens [B, T] -> the final norm's output [B, T, hidden], and the next state."""
        features, after = self._run(tokens, state, stepwise=tokens.shape[1] == 1)
        return features, replace(after, head=self._head_after(state.head, tokens, features))

    def see(self, glimpse: Glimpse, state: HybridState) -> tuple[mx.array, HybridState]:
        """A call, for a piece that has pictures in it."""
        tokens, length = glimpse.tokens, state.lengths[0] + glimpse.tokens.shape[1]
        x = self._embed(tokens)
        x[0, glimpse.rows] = glimpse.embeddings.astype(self.dtype)
        features, recurrent, caches = self._stack(
            x, glimpse.positions, state.recurrent, state.caches, stepwise=tokens.shape[1] == 1
        )
        head = self._head_after(state.head, tokens, features)
        lag = length - glimpse.following
        return features, HybridState((length,), (lag,), recurrent, caches, head)

    def step_rows(self, tokens: mx.array, rows: Rows) -> tuple[mx.array, Rows]:
        """One token for each of several sequences, [B, 1]."""
        features, after = self._run(tokens, rows.state, stepwise=True)
        each = (mx.split(array, len(tokens)) for array in (tokens, features))
        return features, Rows(after, tuple(map(self._head_after, rows.heads, *each)))

    def verify(self, tokens: mx.array, state: HybridState) -> tuple[mx.array, Rewind]:
        """A few tokens [1, T] -> their features, and the state after any number of them."""
        features, after = self._run(tokens, state, stepwise=True, awaited=True)
        head = self.mtp.catch_up(state.head) if self.mtp and state.head else None
        return features, Rewind(tokens, features, after, head)

    def logits(self, features: mx.array) -> mx.array:
        return self._head(features)

    def export_states(self, states: Sequence[HybridState]) -> Any:
        """The longest one's keys and values serve them all."""

        def head(state: HeadState | None) -> Any:
            return state and [_filled(state.cache), state.hidden, state.tokens]

        return {
            "kv": [_filled(cache) for (cache,) in states[-1].caches],
            "at": [
                {
                    "length": state.lengths[0],
                    "lag": state.lags[0],
                    "recurrent": state.recurrent,
                    "head": head(state.head),
                }
                for state in states
            ],
            "head": self.mtp and self.mtp.identity(),
        }

    def import_states(self, tree: Any) -> list[HybridState]:
        """A head that was not the one saved starts empty, which costs only some acceptance."""
        packing = kv_packing(self.kv_bits, self.config.attention.dim)
        buffers = [KVBuffer(arrays, packing) for arrays in tree["kv"]]
        same_head = self.mtp and tree.get("head") == self.mtp.identity()

        def head(saved: Any) -> HeadState | None:
            if not same_head:
                return self.new_state().head
            arrays, hidden, tokens = saved["head"]
            cache = KVCache(KVBuffer(arrays, packing), arrays[0].shape[2])
            return HeadState(cache, tuple(hidden), tuple(tokens))

        return [
            HybridState(
                (saved["length"],),
                (saved.get("lag", 0),),
                tuple(DeltaState(*arrays) for arrays in saved["recurrent"]),
                tuple((KVCache(buffer, saved["length"]),) for buffer in buffers),
                head(saved),
            )
            for saved in tree["at"]
        ]

    def prepare(self, rows: int = 1) -> None:
        """Check the kernel variants for this batch size, so that its decode step can be compiled.

        The passes are evaluated only as far as the last variant to check.
        """
        state = self.new_state(rows=rows)
        # Metal builds apart for inputs of under 8 elements, so the passes are long, short and one.
        for count in (9, 2, 1):
            ids = [(7 * n + count) % self.vocab_size for n in range(rows * count)]
            _, state = self(mx.array(ids).reshape(rows, count), state)

    def _head_after(
        self, head: HeadState | None, tokens: mx.array, features: mx.array
    ) -> HeadState | None:
        return self.mtp.catch_up(head.after(tokens, features)) if self.mtp and head else None

    def _run(
        self, tokens: mx.array, state: HybridState, stepwise: bool, awaited: bool = False
    ) -> tuple[mx.array, HybridState]:
        starts = [length - lag for length, lag in zip(state.lengths, state.lags, strict=True)]
        features, recurrent, caches = self._stack(
            self._embed(tokens), starts, state.recurrent, state.caches, stepwise, awaited
        )
        lengths = tuple(length + tokens.shape[1] for length in state.lengths)
        return features, HybridState(lengths, state.lags, recurrent, caches)

    def _embed(self, tokens: mx.array) -> mx.array:
        return self.embedding.take_rows(tokens).dense().astype(self.dtype)


def _filled(cache: KVCache) -> list[mx.array]:
    return [array[:, :, : cache.length] for array in cache.buffer.arrays]
