"""The sizes of a hybrid model, in the same terms whichever family it came from."""

from dataclasses import dataclass

from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.experts import Routing
from mlx_qnext.kernels.gated_delta import DeltaHeads
from mlx_qnext.model.rope import Rope


@dataclass(frozen=True)
class ExpertsConfig:
    routing: Routing
    width: int
    shared_width: int


@dataclass(frozen=True)
class LayerConfig:
    attends: bool  # Otherwise the mixer is a GatedDeltaNet.
    mlp: int | ExpertsConfig  # A dense MLP's width, or the experts.


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    context_length: int
    layers: tuple[LayerConfig, ...]
    attention: AttentionHeads
    attention_bias: bool
    rope: Rope
    delta: DeltaHeads
    conv_taps: int
    norm_eps: float
    tied_head: bool


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    mlp_size: int
    heads: int
    theta: float
    places: int  # Learned positions, in a square.
    patch: int  # A patch's side in pixels.
    frames: int  # In a patch.
    merge: int  # A token's side in patches.
    output_size: int
    axes: tuple[int, ...]  # For each RoPE pair of the language model: time, row or column.
