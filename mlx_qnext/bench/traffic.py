"""The least bytes that a pass must move, calculated from the shapes."""

import math

from mlx_qnext.checkpoint.block_draft.folder import CODEBOOKS, draft_dtype
from mlx_qnext.checkpoint.weights import EMBEDDING, LM_HEAD
from mlx_qnext.engine.loading import NativePlan
from mlx_qnext.model.cache import AppendEntry, FixedEntry
from mlx_qnext.model.config import AttentionConfig, MoeConfig


def bytes_per_token(plan: NativePlan, context: int) -> float:
    """A plain step: active weights, fixed state in and out, and KV read."""
    needs = plan.memory.footprint
    return _active_weights(plan, 1) + 2 * needs.fixed_state + _kv_read(plan, context)


def bytes_per_round(plan: NativePlan, drafting: NativePlan, context: int, drafts: float) -> float:
    """A block drafter's pass, and a verify pass of the model that `plan` has without it.

    The verify pass reads the fixed state, and its commit reads and writes it. The drafter reads
    and writes its windows to slide them, and reads them again to attend.
    """
    drafter = drafting.drafter
    assert drafter
    needs, dtype, table = plan.memory.footprint, draft_dtype(plan.dtype), drafter.weights.table
    verifying = _active_weights(plan, 1 + drafts) + 3 * needs.fixed_state
    codebooks = sum(math.prod(table[name].shape) for name in CODEBOOKS if name in table)
    tied, sizes = plan.checkpoint.config.tied_embeddings, plan.checkpoint.weights.sizes()
    lm_head = 0 if LM_HEAD in table else sizes[EMBEDDING if tied else LM_HEAD]
    entries = drafter.config.cache_entries(dtype).values()
    windows = sum(entry.nbytes for entry in entries if isinstance(entry, FixedEntry))
    weights = drafter.loaded_size(dtype) - codebooks * dtype.size + lm_head
    return verifying + weights + 3 * windows + _kv_read(drafting, context)


def _kv_read(plan: NativePlan, context: int) -> float:
    """Sparse attention reads every block's key, but only so many keys and values."""
    unread = 0
    for mixer in (layer.mixer for layer in plan.checkpoint.config.layers):
        if isinstance(mixer, AttentionConfig) and mixer.indexer:
            kv = mixer.cache_entries("", plan.dtype, plan.options.kv_bits)[".kv"]
            assert isinstance(kv, AppendEntry)
            unread += max(context - mixer.indexer.most_tokens, 0) * kv.bytes_per_token
    return context * plan.memory.footprint.kv_per_token - unread


def _active_weights(plan: NativePlan, tokens: float) -> float:
    """Each of the tokens is taken to choose its experts independently."""
    config, weights = plan.checkpoint.config, plan.checkpoint.weights
    sizes = weights.sizes() | ({} if config.tied_embeddings else {EMBEDDING: 0})
    routings = [x.mlp.routing for x in config.layers if isinstance(x.mlp, MoeConfig)]
    share = 1 - (1 - routings[0].top / routings[0].experts) ** tokens if routings else 1
    return sum(size * (share if weights.table[n].offloadable else 1) for n, size in sizes.items())
