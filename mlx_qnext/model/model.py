"""Our own graph: an embedding, the stack of layers that an architecture builds, and the LM head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.cache import FixedEntry, ModelCache, export_caches, import_caches
from mlx_qnext.model.config import ModelConfig
from mlx_qnext.model.interface import MAX_STEP_TOKENS, ForwardBatch, ForwardOutput
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.stack import Stack


@dataclass(frozen=True)
class Embedding:
    table: Linear
    dtype: mx.Dtype

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.table.take_rows(tokens).dense().astype(self.dtype)

    def of_batch(
        self, batch: ForwardBatch, lengths: tuple[int, ...], rope_deltas: tuple[int, ...]
    ) -> tuple[mx.array, list[int] | mx.array, tuple[int, ...]]:
        """-> the embeddings, their positions as `Stack` takes them, and the next RoPE deltas."""
        x = self(batch.tokens)
        if (images := batch.images) is None:
            return x, list(map(int.__add__, lengths, rope_deltas)), rope_deltas
        x[0, images.indices] = images.embeddings.astype(self.dtype)
        return x, images.positions, (images.next_position - lengths[0] - x.shape[1],)


class Model:
    separate_lm_head = immutable_cache = batches = True
    export_caches, import_caches = staticmethod(export_caches), staticmethod(import_caches)

    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels,
        embedding: Embedding,
        stack: Stack,
        lm_head: Linear,
    ) -> None:
        self.config, self.kernels = config, kernels
        self.embedding, self.stack, self.lm_head = embedding, stack, lm_head
        self.dtype, self.vocab_size = embedding.dtype, config.vocab_size
        self.context_length: int | None = config.context_length
        self.recurrent = any(isinstance(entry, FixedEntry) for entry in stack.layout.values())
        self.reads_tokens = any(layer.ngram for layer in config.layers)

    def new_cache(self, capacity: int = 0) -> ModelCache:
        return ModelCache.empty(self.stack.layout, capacity)

    def forward(self, batch: ForwardBatch, cache: ModelCache) -> ForwardOutput:
        """Entries of the cache that are not the model's, such as a drafter's, pass through."""
        count, stack = batch.tokens.shape[1], self.stack
        x, starts, deltas = self.embedding.of_batch(batch, cache.lengths, cache.rope_deltas)
        stepwise = count <= MAX_STEP_TOKENS
        # A short pass gets its snapshots as a verified block would.
        verify = batch.verify or (stepwise and bool(batch.cuts))
        hidden_states, context = stack(
            [x],
            starts,
            cache,
            stepwise,
            batch.eager,
            verify,
            batch.cuts,
            batch.tokens,
            batch.upcoming,
        )
        lengths = tuple(length + count for length in cache.lengths)
        after = ModelCache(lengths, deltas, context.fixed, context.appended, cache.backlogs)
        tapped = mx.concatenate(context.tapped, axis=-1) if context.tapped else None
        if tapped is None and self.config.streams:
            tapped = context.residual[0].flatten(2)
        fold = partial(stack.fold, context)

        def commit(counts: Sequence[int], fixed: dict[str, mx.array] | None = None) -> ModelCache:
            if fixed is None:
                fixed = fold(mx.array(list(counts))) if verify else context.cuts[counts[0]]
            return after.shortened(stack.layout, [count - kept for kept in counts], fixed)

        if batch.verify:
            return ForwardOutput(hidden_states, None, context.midpoint, commit, tapped, fold=fold)
        snapshots = [commit([cut]) for cut in batch.cuts]
        whole = commit([count]) if verify else after
        return ForwardOutput(hidden_states, whole, context.midpoint, None, tapped, snapshots)

    def logits(self, hidden_states: mx.array) -> mx.array:
        return self.lm_head(hidden_states)

    def check_kernels(self) -> None:
        """Check every kernel variant and settle every choice, ahead of any request.

        The passes are never evaluated, so only the layers up to each new variant really run.
        """
        self.stack.warm_up()
        # Metal builds a separate variant for inputs of under 8 elements, hence the short ones.
        for count, verify in ((MAX_STEP_TOKENS + 1, False), (9, False), (2, True), (1, False)):
            tokens = mx.array([[(7 * n + count) % self.vocab_size for n in range(count)]])
            cuts = [1] * (count > MAX_STEP_TOKENS)
            output = self.forward(ForwardBatch(tokens, verify=verify, cuts=cuts), self.new_cache())
            if output.commit:
                output.commit([1])
