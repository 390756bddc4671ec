"""How much memory a model will need, worked out before any is allocated."""

from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_qnext.checkpoint.block_draft.folder import DraftCheckpoint, draft_dtype
from mlx_qnext.checkpoint.folder import Checkpoint
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.chip import Chip, this_chip
from mlx_qnext.kernels.mlx_attention import MAX_DEQUANTIZED, score_limit
from mlx_qnext.kernels.sparse_attention import prefill_scratch
from mlx_qnext.model.block_draft.drafter import LONG_BACKLOG
from mlx_qnext.model.cache import AppendEntry, FixedEntry
from mlx_qnext.model.config import AttentionConfig
from mlx_qnext.model.kv_cache import round_up
from mlx_qnext.offload.ngram_table import CACHE_BYTES

SMALLEST_CHUNK = 64
_IN_FLIGHT = 2  # Layers, and blocks of scores: see `Pacer`.
_BYTES_PER_LOGIT = 16  # With its penalties and its noise.


@dataclass(frozen=True)
class Footprint:
    """In bytes, except for the counts of heads, scores and elements."""

    weights: int = 0
    fixed_state: int = 0  # One sequence's fixed cache entries.
    kv_per_token: int = 0
    scratch_per_token: int = 0  # The temporaries of the largest layer.
    query_heads: int = 0
    score_size: int = 0
    kv_can_shrink: bool = False  # `kv_bits` would make the keys and values smaller.
    tower: int = 0  # The vision tower, and its scratch while it runs.
    per_draft: int = 0  # What a verify pass records of one token, and that token's logits.
    max_scores: int = 0  # In one call of attention. It is 0 if the chip never builds them.
    kv_heads: int = 0
    kv_head_elements: int = 0  # One KV head's for a token, if a prefill must dequantize them.
    kv_element_size: float = 0  # MLX copies the quantized elements before it dequantizes them.
    dense_keys: int = 0  # Sparse attention is dense up to this many tokens of context.
    tile_per_token: int = 0  # Sparse attention's scratch, which its tiles bound by `tiles`.
    tiles: int = 0

    def scratch(self, context: int, chunk: int) -> int:
        tokens, sparse = min(chunk, context), 0
        if 0 < self.dense_keys < context:
            context, sparse = self.dense_keys, min(tokens * self.tile_per_token, self.tiles)
        scores = min(self.query_heads * tokens * context, self.max_scores)
        # A byte for each score of one head. The smallest chunk's is slight, and is left out so
        # that it does not lower the context limit.
        mask = min(tokens * context, scores) if tokens > SMALLEST_CHUNK else 0
        passing = _IN_FLIGHT * (tokens * self.scratch_per_token + scores * self.score_size + mask)
        head = context * self.kv_head_elements
        dequantized = max(head, _IN_FLIGHT * min(head * self.kv_heads, MAX_DEQUANTIZED))
        return passing + sparse + int(dequantized * (self.score_size + self.kv_element_size))

    def peak(self, context: int, chunk: int) -> int:
        """Without the prefix cache. A pass holds the fixed state that it reads, and the next."""
        cache = 2 * self.fixed_state + round_up(context) * self.kv_per_token
        return self.weights + self.tower + cache + self.scratch(context, chunk)


def estimate(
    checkpoint: Checkpoint,
    dtype: mx.Dtype | None = None,
    kv_bits: int | None = None,
    mtp: Weights | None = None,
    fused: bool = True,
    chip: Chip | None = None,
) -> Footprint:
    """By default in the checkpoint's own type, `fused` into our kernels, and on this chip."""
    config, dtype = checkpoint.config, dtype or checkpoint.weights.dtype
    layers = [*config.layers, *([config.mtp_layer] if mtp and config.mtp_layer else [])]
    stateful = [part for layer in layers for part in layer.stateful]
    entries = [x for part in stateful for x in part.cache_entries("", dtype, kv_bits).values()]
    attention = [x.mixer.heads for x in layers if isinstance(x.mixer, AttentionConfig)]
    if kv_bits and any(heads.dim % 32 for heads in attention):
        raise QNextError("kv_bits needs a head size that is a multiple of 32. Leave it out.")
    hidden = config.hidden_size
    recorded = sum(part.recorded for part in stateful)
    elements = max(sum(part.activations(hidden) for part in (*x.stateful, x.mlp)) for x in layers)
    elements += config.streams.activations(hidden) if config.streams else 0
    # The references work in float32, and so does an adapter, beside the matrix's own output.
    is_adapted = any(checkpoint.weights[name].lora for name in checkpoint.weights)
    chip = chip or this_chip()
    builds_scores = not all(chip.fuses_attention(x.dim, dtype, 1, 1, 1) for x in attention)
    packed = [x for x in entries if isinstance(x, AppendEntry) and x.quant]
    # An n-gram table stays on disk. Its cache holds rows as they are stored, with their numbers.
    rows = sum(min(x.ngram.rows * (4 * x.ngram.dim + 8), CACHE_BYTES) for x in layers if x.ngram)
    weights = checkpoint.weights.loaded_size(dtype) + (mtp.loaded_size(dtype) if mtp else 0)
    needs = Footprint(
        weights=weights + rows,
        fixed_state=sum(x.nbytes for x in entries if isinstance(x, FixedEntry)),
        kv_per_token=sum(x.bytes_per_token for x in entries if isinstance(x, AppendEntry)),
        scratch_per_token=elements * ((dtype.size if fused else 4) + 4 * is_adapted),
        query_heads=max((heads.query_heads for heads in attention), default=0),
        score_size=dtype.size,
        per_draft=recorded * dtype.size + config.vocab_size * _BYTES_PER_LOGIT,
        kv_can_shrink=kv_bits != 4,
        max_scores=score_limit(chip, bool(kv_bits)) if builds_scores else 0,
        kv_heads=max((heads.kv_heads for heads in attention), default=0),
        kv_head_elements=max((2 * x.dim for x in packed), default=0),
        kv_element_size=max((x.bytes_per_token / (x.heads * x.dim) for x in packed), default=0),
    )
    for mixer in (x.mixer for x in layers if isinstance(x.mixer, AttentionConfig)):
        if indexer := mixer.indexer:
            most = config.context_length
            one, every = (prefill_scratch(mixer.heads, indexer, dtype, n, most) for n in (1, most))
            return replace(needs, dense_keys=indexer.most_tokens, tile_per_token=one, tiles=every)
    return needs


def with_drafter(needs: Footprint, drafter: DraftCheckpoint, model_dtype: mx.Dtype) -> Footprint:
    """A pass keeps the tapped layers, and then joins them. A cache may hold a backlog of them."""
    dtype = draft_dtype(model_dtype)
    entries = drafter.config.cache_entries(dtype).values()
    fixed = sum(x.nbytes for x in entries if isinstance(x, FixedEntry))
    growth = sum(x.bytes_per_token for x in entries if isinstance(x, AppendEntry))
    tapped = drafter.config.tapped_size * dtype.size
    return replace(
        needs,
        weights=needs.weights + drafter.loaded_size(dtype),
        fixed_state=needs.fixed_state + fixed + 2 * LONG_BACKLOG * tapped,
        kv_per_token=needs.kv_per_token + growth,
        scratch_per_token=needs.scratch_per_token + 2 * tapped // _IN_FLIGHT,
    )
