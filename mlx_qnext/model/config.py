"""A model's sizes, in the same terms for every architecture.

Each mixer declares its cache entries here, so that memory can be planned before anything is built.
`activations` counts the elements of one token's temporaries.
"""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.gated_delta import DeltaHeads
from mlx_qnext.kernels.indexer import IndexerHeads
from mlx_qnext.kernels.moe import Routing
from mlx_qnext.model.cache import AppendEntry, CacheLayout, FixedEntry
from mlx_qnext.model.kv_cache import kv_quant
from mlx_qnext.model.rope import Rope


@dataclass(frozen=True)
class AttentionConfig:
    heads: AttentionHeads
    bias: bool
    indexer: IndexerHeads | None = None  # It makes the attention sparse.
    rope_pairs: int = 0  # The indexer keeps their angles.

    def cache_entries(self, name: str, dtype: mx.Dtype, kv_bits: int | None) -> CacheLayout:
        heads, quant = self.heads, kv_quant(kv_bits, self.heads.dim)
        kv = {f"{name}.kv": AppendEntry(2 * heads.kv_heads, heads.dim, dtype, quant)}
        if (indexer := self.indexer) is None:
            return kv
        return {
            **kv,
            f"{name}.block_keys": AppendEntry(1, indexer.dim, dtype, stride=indexer.block),
            f"{name}.last_keys": FixedEntry(
                (indexer.block - 1, indexer.dim + self.rope_pairs), mx.float32
            ),
        }

    @property
    def recorded(self) -> int:
        return 2 * (self.indexer.dim + self.rope_pairs) if self.indexer else 0  # It is float32.

    def activations(self, hidden: int) -> int:
        heads, indexer = self.heads, self.indexer
        own = ((4 + heads.gated) * heads.query_heads + 4 * heads.kv_heads) * heads.dim + 6 * hidden
        return own + (2 * (indexer.heads + 2) * indexer.dim if indexer else 0)


@dataclass(frozen=True)
class DeltaNetConfig:
    heads: DeltaHeads
    conv_taps: int
    sigmoid_gate: bool = False  # The output gate is otherwise SiLU.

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
class StreamsConfig:
    """Several residual streams, which each block reads through a gate of low `rank`."""

    count: int
    rank: int

    def activations(self, hidden: int) -> int:
        return 2 * (3 * self.count * hidden + self.rank)


@dataclass(frozen=True)
class NgramConfig:
    """Each n-gram of 2 to `size` tokens has `heads_each` heads, and each head has a row."""

    size: int
    heads_each: int
    rows: int
    dim: int  # Of a row.
    conv_taps: int
    boundary: int  # The token that ends a document.
    streams: tuple[int, ...]  # Their count and width.

    @property
    def heads(self) -> int:
        return (self.size - 1) * self.heads_each

    def cache_entries(self, name: str, dtype: mx.Dtype, kv_bits: int | None) -> CacheLayout:
        conv = ((self.conv_taps - 1) * self.size, *self.streams)  # Its dilation is `size`.
        return {
            f"{name}.tokens": FixedEntry((self.size - 1,), mx.int32),
            f"{name}.conv_state": FixedEntry(conv, dtype),
        }

    @property
    def recorded(self) -> int:
        return math.prod(self.streams)

    def activations(self, hidden: int) -> int:
        """Half of them, because only one of the two layers in flight has an n-gram embedding."""
        return self.heads * self.dim + 6 * math.prod(self.streams)


@dataclass(frozen=True)
class LayerConfig:
    mixer: AttentionConfig | DeltaNetConfig
    mlp: MlpConfig | MoeConfig
    ngram: NgramConfig | None = None  # It runs first.

    @property
    def stateful(self) -> list[AttentionConfig | DeltaNetConfig | NgramConfig]:
        """The parts that have cache entries."""
        return [self.mixer, self.ngram] if self.ngram else [self.mixer]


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
    streams: StreamsConfig | None = None

    @property
    def residual_shape(self) -> tuple[int, ...]:
        """Of one token, between two layers."""
        return (self.streams.count, self.hidden_size) if self.streams else (self.hidden_size,)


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
