"""The sparse attention mixer, in which an indexer picks the blocks of keys that each query sees."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.attention import ATTENTION_INPUTS, AttentionWeights
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.indexer import INDEXER_INPUTS, IndexerWeights
from mlx_qnext.kernels.sparse_attention import SparseAttention
from mlx_qnext.model.attention import TAIL, append_rows, stored
from mlx_qnext.model.cache import CacheLayout
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.stack import Context, Stage
from mlx_qnext.model.window import fold_window, slide_window


@dataclass(frozen=True)
class IndexedAttention:
    """`project` gives attention's projections, and then the indexer's.

    The indexer's window has the last few raw keys, wherever a block ends. So when drafts are
    rejected, a block that they had completed is simply open again.
    """

    kernels: Kernels
    project: Projection
    weights: AttentionWeights
    indexer: IndexerWeights
    output: Linear
    attend: SparseAttention
    entries: CacheLayout  # The keys and values, the complete blocks' keys, and the window.

    def stages(self) -> list[Stage]:
        *appended, window = self.entries.items()
        return [
            Stage(self._project, entries=dict([window]), fold=fold_window),
            Stage(self._append, traceable=False, entries=dict(appended)),
            Stage(self._attend, traceable=False, warm_up=self.attend.warm_up),
            Stage(self._output),
        ]

    def _project(self, context: Context, x: mx.array) -> list[mx.array]:
        (*_, name), run, projected = self.entries, self.kernels.run, self.project(x)
        queries, keys_values = run(ATTENTION_INPUTS, projected, context.angles, self.weights)
        index_queries, block_keys, seen, window = run(
            INDEXER_INPUTS, projected, context.angles, context.fixed[name], self.indexer
        )
        if context.verify or context.cuts:
            slide_window(context, name, seen)
        else:
            context.fixed[name] = window
        return [keys_values, block_keys[:, None], projected, queries, index_queries]

    def _append(
        self, context: Context, keys_values: mx.array, block_keys: mx.array, *rest: mx.array
    ) -> list[mx.array]:
        """`block_keys` has, for every token, the key of a block that would end there."""
        kv, blocks, _ = self.entries
        if kv + TAIL in context.appended:  # A tail is seen whole.
            append_rows(context, kv + TAIL, keys_values)
        else:
            append_rows(context, kv, keys_values)
            append_rows(context, blocks, block_keys)
        return list(rest)

    def _attend(
        self, context: Context, projected: mx.array, queries: mx.array, index_queries: mx.array
    ) -> list[mx.array]:
        kv, blocks, _ = self.entries
        buffers, lengths = stored(context.appended[kv])
        block_keys, _ = stored(context.appended[blocks])
        # While attention is dense nothing reads them, and their lazy graph would hold every step.
        queries = mx.depends(queries, block_keys)
        arguments = queries, index_queries, buffers, lengths, block_keys
        if tails := context.appended.get(kv + TAIL):
            return [projected, *self.attend.with_tails(*arguments, *stored(tails))]
        return [projected, *self.attend(*arguments, context.stepwise)]

    def _output(self, context: Context, projected: mx.array, *attended: mx.array) -> list[mx.array]:
        return [self.output(self.attend.finish(projected, attended))]
