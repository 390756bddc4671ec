"""What the engine needs of a model: our own graph, mlx-lm's, or one split over several machines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.gated_delta import BLOCK_TOKENS

# The most tokens of one sequence in a step: the next token and its drafts, or a short prefill.
MAX_STEP_TOKENS = BLOCK_TOKENS


class Cache(Protocol):
    """Everything that a model remembers of a batch of sequences, one to a row."""

    @property
    def lengths(self) -> tuple[int, ...]:
        """The number of tokens that each row has consumed."""

    def arrays(self) -> list[Any]:
        """The arrays to evaluate so that the cache keeps no graph alive."""

    def fork(self) -> Self:
        """An equal cache, which a pass from this one will not alter."""

    def compact(self) -> Self:
        """An equal cache that holds no views of larger arrays."""

    def reserve(self, total: int, copy: bool = False) -> Self:
        """An equal cache with room for `total` tokens; with `copy`, in buffers of its own."""

    def moved(self, old: Self, new: Self) -> Self:
        """An equal cache that shares with `new`, a copy of `old`, whatever it shared with `old`."""

    def holdings(self) -> dict[int, int]:
        """Its bytes, by the `id` of each object that owns some. Caches may share an owner."""


@dataclass(frozen=True)
class ImageEmbeddings:
    """The images in one sequence's chunk of T tokens."""

    indices: mx.array  # [N]: the tokens whose embeddings are replaced.
    embeddings: mx.array  # [N, hidden]
    positions: mx.array  # [1, T, RoPE pairs]
    next_position: int  # Of the token after the chunk.


@dataclass(frozen=True)
class ForwardBatch:
    """The input of one forward pass.

    With `verify`, any prefix of a row can be committed. `cuts` are counts of tokens, under T, after
    which a snapshot is wanted. An `eager` pass is submitted while it is built, for a caller that
    will wait for it at once. `upcoming` are the tokens of a prefill's next chunk.
    """

    tokens: mx.array  # [B, T]
    images: ImageEmbeddings | None = None
    verify: bool = False
    cuts: Sequence[int] = ()
    eager: bool = False
    upcoming: Sequence[int] = ()


@dataclass(frozen=True)
class ForwardOutput:
    """`cache` includes all T tokens, except after a `verify` pass, which must use `commit`.

    `commit(counts)` is the cache after the first `counts` tokens of each row. Its fixed entries can
    be had earlier from `fold`, with counts [B] that are still on the GPU, and then handed to it.
    Drop the output before the next pass, which would otherwise copy the KV buffers.
    `midpoint` is an array that is ready about halfway through the pass.
    """

    hidden_states: mx.array  # [B, T, ...], for `logits`.
    cache: Any
    midpoint: Any = None
    commit: Callable[..., Any] | None = None
    # What a drafter reads, if not `hidden_states`: the tapped layers in order, or else the last
    # layer's residual streams. Either way they lie side by side, [B, T, count * hidden].
    tapped: mx.array | None = None
    snapshots: Sequence[Any] = ()  # The cache at each of the batch's cuts.
    fold: Callable[[mx.array], dict[str, mx.array]] | None = None


class LanguageModel(Protocol):
    kernels: Kernels
    vocab_size: int
    context_length: int | None
    recurrent: bool  # Part of the cache cannot be trimmed, so padding would stay in it.
    separate_lm_head: bool  # `logits` does the work, and only for the positions that it is given.
    immutable_cache: bool  # A cache is still valid after a pass has continued from it.
    batches: bool  # A pass may have several rows, or cuts.
    reads_tokens: bool  # Building a pass waits for its tokens, so no step can be submitted ahead.

    def new_cache(self, capacity: int = 0) -> Any:
        """An empty `Cache` for one sequence of about `capacity` tokens."""

    def forward(self, batch: ForwardBatch, cache: Any) -> ForwardOutput: ...

    def logits(self, hidden_states: mx.array) -> mx.array:
        """-> [..., vocab]."""

    def export_caches(self, caches: Sequence[Any]) -> Any:
        """Caches along one sequence, shortest first, as a tree of arrays and JSON values."""

    def import_caches(self, tree: Any) -> Sequence[Cache]: ...
