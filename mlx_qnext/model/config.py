"""A model's sizes, in the same terms for every architecture.

Each mixer declares its cache entries here, so that memory can be planned before anything is built.
`activations` counts the elements of one token's temporaries.
"""

from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.gated_delta import DeltaHeads
from mlx_qnext.kernels.moe import Routing
from mlx_qnext.model.cache import AppendEntry, CacheLayout, FixedEntry
from mlx_qnext.model.kv_cache import kv_quant
from mlx_qnext.model.rope import Rope


@dataclass(frozen=True)
class AttentionConfig:
    heads: AttentionHeads
    bias: bool

    def cache_entries(self, name: str, dtype: mx.Dtype, kv_bits: int | None) -> CacheLayout:
        heads, quant = self.heads, kv_quant(kv_bits, self.heads.dim)
        return {f"{name}.kv": AppendEntry(2 * heads.kv_heads, heads.dim, dtype, quant)}

    def activations(self, hidden: int) -> int:
        heads = self.heads
        return ((4 + heads.gated) * heads.query_heads + 4 * heads.kv_heads) * heads.dim + 6 * hidden


@dataclass(frozen=True)
class DeltaNetConfig:
    heads: DeltaHeads
    conv_taps: int

    def cache_entries(self, name: str, dtype: mx.Dtype, kv_bits: int | None) -> CacheLayout:
        heads = self.heads
        conv = (self.conv_taps - 1, heads.channels)
        # The SSM state is float32, because a decay of 0.999 rounds to 1 in bfloat16.
        ssm = (heads.value_heads, heads.value_dim, heads.key_dim)
        return {
            f"{name}.conv_state": FixedEntry(conv, dtype),
            f"{name}.ssm_state": FixedEntry(ssm, mx.float32),
        }

    @property
    def recorded(self) -> int:
        """The elements that a verify pass keeps of each token: the input projection."""
        return self.heads.channels + self.heads.values + 2 * self.heads.value_heads

    def activations(self, hidden: int) -> int:
        return 2 * self.heads.channels + 3 * self.heads.values + 6 * hidden


@dataclass(frozen=True)
class MlpConfig:
    width: int
    bias: bool = False

    def activations(self, hidden: int) -> int:
        return 3 * self.width


@dataclass(frozen=True)
class MoeConfig:
    routing: Routing
    expert: MlpConfig
    shared: MlpConfig

    def activations(self, hidden: int) -> int:
        routed = self.routing.top * (self.expert.activations(hidden) + 2 * hidden)
        return routed + self.shared.activations(hidden)


@dataclass(frozen=True)
class LayerConfig:
    mixer: AttentionConfig | DeltaNetConfig
    mlp: MlpConfig | MoeConfig


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    context_length: int
    layers: tuple[LayerConfig, ...]
    rope: Rope
    norm_eps: float
    tied_embeddings: bool
    mtp_layer: LayerConfig | None = None  # If the architecture can have an MTP head.


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    mlp_size: int
    heads: int
    theta: float
    learned_positions: int  # They form a square grid.
    patch: int  # A patch's side, in pixels.
    frames: int  # In one patch.
    merge: int  # A token's side, in patches.
    output_size: int
    axes: tuple[int, ...]  # For each RoPE pair of the language model: time, row or column.
