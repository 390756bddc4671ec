"""What the engine needs of a drafter that has weights: the MTP head, or a block drafter."""

from collections.abc import Callable
from typing import Protocol

import mlx.core as mx

from mlx_qnext.model.cache import CacheLayout, ModelCache

CANDIDATES = 16  # A sampled draft is one of the drafter's best this many tokens.

# (tokens [B, L, K], the index of the first of these L drafts) -> float32 [B, L, K], to add to those
# tokens' logits. It is each sequence's bias, penalties and noise, so that the best sum is the token
# that the model would sample from the same logits.
Perturb = Callable[[mx.array, int], mx.array]


class DraftModel(Protocol):
    """Its cache entries ride in the model's cache, and so in snapshots and sessions."""

    @property
    def name(self) -> str: ...

    @property
    def layout(self) -> CacheLayout: ...

    @property
    def identity(self) -> Callable[[], str]:
        """A hash of its weights, which marks the entries that it has saved."""

    def observe(self, cache: ModelCache, tokens: mx.array, hidden_states: mx.array) -> ModelCache:
        """Take in the tokens [B, T] that the model has just consumed, and that `cache` includes.

        `hidden_states` are the model's tapped layers, if it has any, and otherwise its last.
        """

    def offer(self, cache: ModelCache) -> int:
        """The most tokens that it can draft for every row of `cache`."""

    def draft(
        self, tokens: mx.array, cache: ModelCache, length: int, perturb: Perturb | None
    ) -> tuple[mx.array, ModelCache]:
        """-> int32 [B, length] to follow `tokens` [B], which the model has not consumed yet.

        It must not wait for the GPU. The cache comes back with its own entries updated. Without
        `perturb`, every sequence is greedy.
        """
