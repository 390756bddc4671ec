"""How much memory a model will need, worked out before any is allocated."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.checkpoint.folder import HybridCheckpoint
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.runners import gpu_backend
from mlx_qnext.model.attention import MAX_SCORES
from mlx_qnext.model.config import ExpertsConfig, ModelConfig
from mlx_qnext.model.kv_cache import kv_packing, round_up

_IN_FLIGHT = 2  # Layers, and blocks of scores: see `Pacer`.


@dataclass(frozen=True)
class Footprint:
    """In bytes. As on Metal before the M5, attention is taken to build its scores."""

    weights: int = 0
    recurrent_state: int = 0
    kv_per_token: int = 0
    scratch_per_token: int = 0  # The temporaries of the largest layer.
    query_heads: int = 0
    score_size: int = 0
    packable: bool = False  # `kv_bits` would make the keys and values smaller.
    tower: int = 0  # Once there has been a picture.

    @property
    def per_draft(self) -> int:
        """A recurrent state in the block that is being verified, and one in the block before."""
        return 2 * self.recurrent_state

    def scratch(self, context: int, chunk: int) -> int:
        tokens = min(chunk, context)
        scores = min(self.query_heads * tokens * context, MAX_SCORES)
        return _IN_FLIGHT * (tokens * self.scratch_per_token + scores * self.score_size)

    def peak(self, context: int, chunk: int) -> int:
        """Less snapshots. A pass holds the recurrent state that it reads and the one it writes."""
        state = 2 * self.recurrent_state + round_up(context) * self.kv_per_token
        return self.weights + self.tower + state + self.scratch(context, chunk)


def estimate(
    checkpoint: HybridCheckpoint,
    dtype: mx.Dtype | None = None,
    kv_bits: int | None = None,
    head: Weights | None = None,
    fused: bool = True,
) -> Footprint:
    """For a checkpoint that is not yet loaded; by default in its own type, and with our kernels."""
    config, dtype = checkpoint.config, dtype or checkpoint.weights.dtype
    delta, attention = config.delta, config.attention
    attending = sum(layer.attends for layer in config.layers)
    one_state = (
        delta.values * delta.key_dim * 4 + (config.conv_taps - 1) * delta.channels * dtype.size
    )
    if kv_bits and attention.dim % 32:
        raise QNextError("kv_bits needs a head size that is a multiple of 32. Leave it out.")
    packing = kv_packing(kv_bits, attention.dim)
    element = (
        packing["bits"] / 8 + 2 * dtype.size / packing["group_size"] if packing else dtype.size
    )
    # An adapter's product is made in float32, beside the matrix's own.
    adapted = any(checkpoint.weights[name].low_rank for name in checkpoint.weights)
    feature = (dtype.size if fused else 4) + 4 * adapted  # The references work in float32.
    return Footprint(
        checkpoint.weights.loaded_size(dtype) + (head.loaded_size(dtype) if head else 0),
        (len(config.layers) - attending) * one_state,
        int((attending + bool(head)) * 2 * attention.kv_heads * attention.dim * element),
        max(_layer_features(config, layer.mlp) for layer in config.layers) * feature,
        attention.query_heads,
        dtype.size,
        packable=kv_bits != 4,
    )


def estimate_here(
    checkpoint: HybridCheckpoint,
    dtype: mx.Dtype | None = None,
    kv_bits: int | None = None,
    head: Weights | None = None,
    kernels: str = "auto",
) -> Footprint:
    """For this machine, which may have no GPU to run the kernels."""
    return estimate(checkpoint, dtype, kv_bits, head, kernels == "auto" and bool(gpu_backend()))


def _layer_features(config: ModelConfig, mlp: int | ExpertsConfig) -> int:
    """The elements that one token's temporaries take in one layer."""
    hidden = config.hidden_size
    mixer = 2 * config.delta.channels + 3 * config.delta.values + 6 * hidden
    if isinstance(mlp, ExpertsConfig):
        return mixer + mlp.routing.top * (3 * mlp.width + 2 * hidden) + 3 * mlp.shared_width
    return mixer + 3 * mlp
