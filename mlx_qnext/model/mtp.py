"""The multi-token prediction head: from a hidden state and the next token, the token after that."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.gated_delta import MAX_BLOCK
from mlx_qnext.model.kv_cache import KVCache
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.stack import Stack
from mlx_qnext.model.state import HeadState

_CATCH_UP_FROM = 32  # Tokens. Read together, they cost plain decoding next to nothing.


@dataclass(frozen=True)
class HeadInput:
    """`gains` are the norms' before `fc`: the embedding's, then the hidden state's."""

    embedding: Linear
    gains: list[mx.array]
    eps: float
    fc: Linear

    def __call__(self, tokens: mx.array, hidden: mx.array) -> mx.array:
        parts = zip((self.embedding.take_rows(tokens).dense(), hidden), self.gains, strict=True)
        normed = [mx.fast.rms_norm(x, gain, self.eps).astype(hidden.dtype) for x, gain in parts]
        return self.fc(mx.concatenate(normed, axis=-1))


@dataclass(frozen=True)
class MtpHead:
    input: Callable[[mx.array, mx.array], mx.array]
    stack: Stack
    identity: Callable[[], str]

    def __call__(
        self, tokens: mx.array, hidden: mx.array, cache: KVCache
    ) -> tuple[mx.array, KVCache]:
        """hidden [1, T, H] and the token that follows each [1, T] -> features for the output head.

        RoPE is relative, so the cache's own length serves as the position.
        """
        x = self.input(tokens, hidden)
        features, _, ((cache,),) = self.stack(
            x, [cache.length], (), ((cache,),), stepwise=x.shape[1] <= MAX_BLOCK
        )
        return features, cache

    def read(self, state: HeadState, token: mx.array) -> tuple[mx.array, HeadState]:
        """Features [1, 1, H] that predict what follows `token` [1, 1], the model's next input."""
        state = self.catch_up(state, MAX_BLOCK + 1)
        features, cache = self(_joined(*state.tokens, token), _joined(*state.hidden), state.cache)
        return features[:, -1:], HeadState(cache)

    def catch_up(self, state: HeadState, least: int = _CATCH_UP_FROM) -> HeadState:
        """Put what is waiting into the cache, if there is `least` of it."""
        if state.waiting < least:
            return state
        hidden = _joined(*state.hidden)
        x = self.input(_joined(*state.tokens), hidden[:, :-1])
        cache = self.stack.remember(x, state.cache)
        return HeadState(cache, (mx.contiguous(hidden[:, -1:]),))


def _joined(*arrays: mx.array) -> mx.array:
    return mx.concatenate(list(arrays), axis=1)
