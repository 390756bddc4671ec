"""What the engine needs of a drafter that has weights: the MTP head, or a block drafter."""

from collections.abc import Callable, Sequence
from typing import Protocol

import mlx.core as mx

from mlx_qnext.model.cache import CacheLayout, ModelCache

CANDIDATES = 16  # A block drafter picks each draft from this many of its best tokens.


class Perturb(Protocol):
    """Makes drafts come out as the model's own samples would from the same logits."""

    @property
    def offsets(self) -> mx.array:
        """Float32 [B, drafts, vocab], to add to the drafts' logits.

        It is each sequence's bias, penalties and noise, and the best sum is the draft.
        """

    def sample(self, logits: mx.array, drafts: Sequence[mx.array]) -> mx.array:
        """logits [B, 1, the first tokens] after these `drafts`, each [B, 1] -> the next [B, 1]."""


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
