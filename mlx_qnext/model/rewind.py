"""The state after any prefix of a verified block, with no second pass."""

import mlx.core as mx

from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.state import DeltaState, HeadState, HybridState


class Rewind:
    """`after` is from a stepwise pass over `tokens` [1, T], and `head` is from before it."""

    def __init__(
        self, tokens: mx.array, features: mx.array, after: HybridState, head: HeadState | None
    ) -> None:
        self._tokens, self._features, self._head = tokens, features, head
        self._start = after.lengths[0] - tokens.shape[1]
        self._lags, self._recurrent = after.lags, after.recurrent
        # Not the caches: while one was alive, writing over the rejected part would copy.
        self._buffers = [cache.buffer for (cache,) in after.caches]

    def __call__(self, count: int) -> HybridState:
        """It is views, which keep every token's state alive until `compact`."""
        later, length = self._tokens.shape[1] - count, self._start + count
        recurrent = [
            (windows[:, count - 1 : windows.shape[1] - later], states[count - 1 : count])
            for windows, states in self._recurrent
        ]
        return HybridState(
            (length,),
            self._lags,
            tuple(DeltaState(*pair) for pair in recurrent),
            tuple((KVCache(buffer, length),) for buffer in self._buffers),
            self._head and self._head.after(self._tokens[:, :count], self._features[:, :count]),
        )
