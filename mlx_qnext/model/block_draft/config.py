"""A block drafter's sizes, and the cache entries that follow from them."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.model.cache import AppendEntry, CacheLayout, FixedEntry
from mlx_qnext.model.config import AttentionConfig, ModelConfig

# The entry that counts the positions taken in. RoPE is relative, so it is also the next position.
POSITION = "draft.position"


@dataclass(frozen=True)
class ConvConfig:
    taps: int
    group_size: int  # Adjacent channels that share a dynamic weight.


@dataclass(frozen=True)
class SelectorConfig:
    rank: int
    candidates: int


@dataclass(frozen=True)
class DraftConfig:
    """A block is the anchor, which is the next token, and then mask tokens.

    DFlash 2 adds `conv` and `selector` to DFlash, and DSpark adds `markov_rank`.
    """

    body: ModelConfig  # A Qwen3 stack.
    taps: tuple[int, ...]  # The target's layers whose outputs are the context.
    target_layers: int | None  # If the checkpoint says how many the target has.
    block_size: int
    mask_token: int
    anchor_drafts: bool  # Row i predicts the token after position i, and not the one at it.
    sliding: tuple[bool, ...]  # For each layer. The others see the whole context.
    window: int
    sliding_is_causal: bool
    full_is_causal: bool
    draft_vocab_size: int  # If it is below the body's, the drafter has an LM head of its own.
    conv: ConvConfig | None = None
    selector: SelectorConfig | None = None
    markov_rank: int = 0

    @property
    def name(self) -> str:
        return "dflash2" if self.selector else "dspark" if self.markov_rank else "dflash"

    @property
    def drafts(self) -> int:
        return self.block_size if self.anchor_drafts else self.block_size - 1

    @property
    def tapped_size(self) -> int:
        return len(self.taps) * self.body.hidden_size

    @property
    def heads(self) -> AttentionHeads:
        attention = self.body.layers[0].mixer
        assert isinstance(attention, AttentionConfig)
        return attention.heads

    def entry_names(self, layer: int) -> list[str]:
        parts = ("keys", "values") if self.sliding[layer] else ("kv",)
        return [f"draft.layers.{layer}.{part}" for part in parts]

    def cache_entries(self, dtype: mx.Dtype) -> CacheLayout:
        """A sliding layer keeps its window, oldest first, and after it has room for a block."""
        heads = self.heads
        window = FixedEntry((heads.kv_heads, self.window + self.block_size, heads.dim), dtype)
        whole = AppendEntry(2 * heads.kv_heads, heads.dim, dtype)
        entries: dict[str, FixedEntry | AppendEntry] = {POSITION: FixedEntry((), mx.int32)}
        for layer, is_sliding in enumerate(self.sliding):
            entries |= dict.fromkeys(self.entry_names(layer), window if is_sliding else whole)
        return entries
