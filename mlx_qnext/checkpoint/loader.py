"""Builds the model graph from checked weights, merging and reordering them a layer at a time."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_qnext.checkpoint.folder import HybridCheckpoint
from mlx_qnext.checkpoint.identity import Identity
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.kernels.attention import AttentionWeights
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.gated_delta import DeltaWeights
from mlx_qnext.kernels.product import Products
from mlx_qnext.kernels.short_attention import ShortAttention
from mlx_qnext.model.attention import Attention
from mlx_qnext.model.config import ExpertsConfig, LayerConfig, ModelConfig
from mlx_qnext.model.delta_net import GatedDeltaNet
from mlx_qnext.model.hybrid import HybridModel
from mlx_qnext.model.layers import AddNorm, Layer
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.mlp import MLP, MixtureOfExperts, RoutedExperts
from mlx_qnext.model.mtp import HeadInput, MtpHead
from mlx_qnext.model.stack import Stack
from mlx_qnext.model.tracing import Traced

# MLX's fastest products need a multiple of this many outputs: for one row, and for many.
_FEW_ROWS_MULTIPLE, _MANY_ROWS_MULTIPLE = 8, 128


def build_model(
    checkpoint: HybridCheckpoint,
    kernels: Kernels,
    dtype: mx.Dtype,
    kv_bits: int | None = None,
    make_builder: Callable[..., "Builder"] | None = None,
) -> HybridModel:
    """Uses up the checkpoint's weights."""
    config, make_builder = checkpoint.config, make_builder or Builder
    builder = make_builder(config, checkpoint.weights, checkpoint.identity, kernels, dtype)
    builder.read("embed_tokens.")
    embedding = builder.linear("embed_tokens")
    layers = [builder.layer(f"layers.{n}", layer) for n, layer in enumerate(config.layers)]
    builder.read("")
    head = embedding if config.tied_head else builder.linear("lm_head")
    stack = Stack(layers, builder.norm("norm"), config.rope)
    builder.read("")
    return HybridModel(config, kernels, dtype, embedding, stack, head, kv_bits)


def build_head(model: HybridModel, weights: Weights) -> MtpHead:
    config, identity = model.config, Identity()
    builder = Builder(config, weights, identity, model.kernels, model.dtype)
    layer = builder.layer("layers.0", LayerConfig(attends=True, mlp=config.layers[-1].mlp))
    builder.read("")
    gains = [builder.vector(f"pre_fc_norm_{x}.weight") for x in ("embedding", "hidden")]
    builder.pending += (gains := [gain.astype(model.dtype) for gain in gains])
    fc, stack = builder.linear("fc"), Stack([layer], builder.norm("norm"), config.rope)
    builder.read("")
    joining = Traced(HeadInput(model.embedding, gains, config.norm_eps, fc), model.kernels)
    return MtpHead(joining, stack, partial(identity.digest, None))


class Builder:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        identity: Identity,
        kernels: Kernels,
        dtype: mx.Dtype,
    ) -> None:
        self.config = config
        self.weights = weights
        self.identity = identity
        self.kernels = kernels
        self.products = Products(kernels)
        self.short_attention = ShortAttention(kernels)
        self.dtype = dtype
        self.pending: list[mx.array] = []

    def read(self, prefix: str) -> None:
        """Finish what is built so far, and read the tensors under `prefix` from disk.

        Reading is a step of its own, because macOS ends GPU work that waits long for a disk.
        """
        self.finish()
        mx.eval(self.weights.arrays(prefix))

    def finish(self) -> None:
        mx.eval(self.pending)
        self.pending.clear()

    def layer(self, name: str, config: LayerConfig) -> Layer:
        self.read(f"{name}.")
        mixer = (
            self.attention(f"{name}.self_attn")
            if config.attends
            else self.delta_net(f"{name}.linear_attn")
        )
        mlp = (
            self.experts(f"{name}.mlp", config.mlp)
            if isinstance(config.mlp, ExpertsConfig)
            else self.mlp(f"{name}.mlp")
        )
        norms = self.norm(f"{name}.input_layernorm"), self.norm(f"{name}.post_attention_layernorm")
        return Layer(norms[0], mixer, norms[1], mlp)

    def attention(self, name: str) -> Attention:
        gains = mx.stack([self.vector(f"{name}.{x}_norm.weight") for x in "qk"])
        self.pending.append(gains)
        config = self.config
        return Attention(
            self.kernels,
            self.merge([self.matrix(f"{name}.{x}_proj") for x in "qkv"]),
            AttentionWeights(config.attention, gains, config.norm_eps, config.rope.magnitude),
            self.linear(f"{name}.o_proj"),
            self.short_attention,
        )

    def delta_net(self, name: str) -> GatedDeltaNet:
        heads = self.config.delta
        if f"{name}.in_proj_qkvz.weight" in self.weights:
            values, gates = heads.values // heads.key_heads, heads.value_heads // heads.key_heads
            widths = {"qkvz": [heads.key_dim, heads.key_dim, values, values], "ba": [gates, gates]}
            inputs = [
                self.matrix(f"{name}.in_proj_{x}").take_rows(_uninterleave(heads.key_heads, sizes))
                for x, sizes in widths.items()
            ]
        else:
            inputs = [self.matrix(f"{name}.in_proj_{x}") for x in ("qkv", "z", "b", "a")]
        if spare := -(heads.channels + heads.values + 2 * heads.value_heads) % _MANY_ROWS_MULTIPLE:
            inputs.append(inputs[-1].take_rows(mx.zeros(spare, mx.uint32)))
        taps = mx.contiguous(self.vector(f"{name}.conv1d.weight").squeeze(-1).T)
        rate = mx.exp(self.vector(f"{name}.A_log"))
        self.pending += [taps, rate]
        dt_bias, gain = self.vector(f"{name}.dt_bias"), self.vector(f"{name}.norm.weight")
        return GatedDeltaNet(
            self.kernels,
            self.merge(inputs),
            DeltaWeights(heads, taps, rate, dt_bias, gain, self.config.norm_eps),
            self.linear(f"{name}.out_proj"),
        )

    def mlp(self, name: str) -> MLP:
        return MLP(self.kernels, *self.gate_up_and_down(name))

    def experts(self, name: str, config: ExpertsConfig) -> MixtureOfExperts:
        copies = mx.zeros(_FEW_ROWS_MULTIPLE, mx.uint32)
        shared_gate = self.matrix(f"{name}.shared_expert_gate").take_rows(copies)
        return MixtureOfExperts(
            self.kernels,
            config.routing,
            self.merge([self.matrix(f"{name}.gate"), shared_gate]),
            self.routed(f"{name}.switch_mlp"),
            self.mlp(f"{name}.shared_expert"),
        )

    def routed(self, name: str) -> RoutedExperts:
        return RoutedExperts(self.kernels, *self.gate_up_and_down(name))

    def gate_up_and_down(self, name: str) -> tuple[Projection, Linear]:
        gate_up = [self.matrix(f"{name}.{x}_proj") for x in ("gate", "up")]
        return self.merge(gate_up), self.linear(f"{name}.down_proj")

    def norm(self, name: str) -> AddNorm:
        return AddNorm(self.kernels, self.vector(f"{name}.weight"), self.config.norm_eps)

    def take(self, name: str) -> Linear:
        stored = self.weights.pop(name).whole()
        self.pending += self.identity.add(name, stored.arrays)
        if stored.low_rank:
            self.pending += self.identity.add(f"{name} adapter", stored.low_rank.arrays)
        return stored

    def vector(self, name: str) -> mx.array:
        vector = self.take(name).dense().astype(mx.float32)
        self.pending.append(vector)
        return vector

    def linear(self, name: str) -> Linear:
        return self.merge([self.matrix(name)]).parts[0]

    def merge(self, linears: list[Linear]) -> Projection:
        projection = Projection.merge(linears)
        for part in projection.parts:
            self.pending += part.arrays if part.bias is None else (*part.arrays, part.bias)
            self.pending += part.low_rank.arrays if part.low_rank else ()
        return projection

    def matrix(self, name: str) -> Linear:
        """A matrix in the model's type, not yet read."""
        dtype = self.weights[f"{name}.weight"].running_type(self.dtype)
        stored = self.take(f"{name}.weight")
        arrays = tuple(
            x.astype(dtype) if mx.issubdtype(x.dtype, mx.floating) else x for x in stored.arrays
        )
        has_bias = f"{name}.bias" in self.weights
        bias = self.take(f"{name}.bias").dense().astype(dtype) if has_bias else None
        return Linear(arrays, stored.packing, bias, self.products, stored.low_rank)


def _uninterleave(heads: int, widths: list[int]) -> mx.array:
    """The row order that turns `heads` repeats of parts of these widths into one run per part."""
    rows = mx.arange(heads * sum(widths)).reshape(heads, -1)
    edges = [sum(widths[:n]) for n in range(1, len(widths))]
    return mx.concatenate([part.flatten() for part in mx.split(rows, edges, axis=1)])
