"""The parts that architectures pick from. Each has a table of tensors and a build function."""

import math
from dataclasses import replace
from functools import partial

import mlx.core as mx

from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.weights import Table, TensorSpec, matrix, under
from mlx_qnext.kernels.attention import AttentionWeights
from mlx_qnext.kernels.decode_attention import DecodeAttention
from mlx_qnext.kernels.gated_delta import DeltaWeights
from mlx_qnext.kernels.indexer import IndexerWeights
from mlx_qnext.kernels.scan import Scan
from mlx_qnext.kernels.sparse_attention import SparseAttention
from mlx_qnext.model.attention import Attention
from mlx_qnext.model.config import AttentionConfig, DeltaNetConfig, MlpConfig, MoeConfig
from mlx_qnext.model.delta_net import GatedDeltaNet
from mlx_qnext.model.fused_experts import FusedExperts
from mlx_qnext.model.kv_cache import kv_quant
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.mlp import MLP, MixtureOfExperts, ResidentExperts
from mlx_qnext.model.model import Model
from mlx_qnext.model.mtp import SHORTLIST, MtpHead
from mlx_qnext.model.residual import AddNorm
from mlx_qnext.model.sparse_attention import IndexedAttention
from mlx_qnext.model.stack import Stack, Stage

# MLX's fastest matmuls need a multiple of this many outputs: for one row, and for many rows.
_FEW_ROWS_MULTIPLE, _MANY_ROWS_MULTIPLE = 8, 128


def pre_norm_tensors(hidden: int, zero_centred: bool) -> Table:
    norm = TensorSpec((hidden,), zero_centred=zero_centred)
    return {"input_layernorm.weight": norm, "post_attention_layernorm.weight": norm}


def pre_norm_layer(
    builder: Builder, name: str, mixer: list[Stage], mlp: list[Stage]
) -> list[Stage]:
    first, second = (
        add_norm(builder, f"{name}.{x}_layernorm") for x in ("input", "post_attention")
    )
    return [first, *mixer, *builder.after_block, second, *mlp, *builder.after_block]


def add_norm(builder: Builder, name: str) -> Stage:
    gain = builder.vector(f"{name}.weight")
    return Stage(AddNorm(builder.kernels, gain, builder.config.norm_eps))


def attention_tensors(hidden: int, config: AttentionConfig, zero_centred: bool) -> Table:
    heads = config.heads
    queries, keys = heads.query_heads * heads.dim, heads.kv_heads * heads.dim
    norms = {f"{x}_norm.weight": TensorSpec((heads.dim,), zero_centred=zero_centred) for x in "qk"}
    table = norms if heads.normed else {}
    if indexer := config.indexer:
        norm = TensorSpec((indexer.dim,), zero_centred=zero_centred)
        table |= {f"indexer.{x}_layernorm.weight": norm for x in "qk"}
        table["indexer.index_qk_proj.weight"] = matrix((indexer.heads + 1) * indexer.dim, hidden)
    return table | _linears(
        config.bias,
        q_proj=(2 * queries if heads.gated else queries, hidden),
        k_proj=(keys, hidden),
        v_proj=(keys, hidden),
        o_proj=(hidden, queries),
    )


def attention(builder: Builder, name: str, config: AttentionConfig) -> list[Stage]:
    heads, model = config.heads, builder.config
    if heads.normed:
        gains = mx.stack([builder.vector(f"{name}.{x}_norm.weight") for x in "qk"])
    else:
        gains = mx.ones((2, heads.dim))
    builder.pending.append(gains)
    quant = kv_quant(builder.kv_bits, heads.dim)
    inputs = [builder.matrix(f"{name}.{x}_proj") for x in "qkv"]
    weights = AttentionWeights(heads, gains, model.norm_eps, model.rope.magnitude, quant)
    kernels, output = builder.kernels, builder.linear(f"{name}.o_proj")
    entries = config.cache_entries(builder.cache_prefix + name, builder.dtype, builder.kv_bits)
    if config.indexer is None:
        decode = DecodeAttention(kernels, heads, builder.dtype, quant)
        return Attention(kernels, builder.merge(inputs), weights, output, decode, entries).stages()
    gains = mx.stack([builder.vector(f"{name}.indexer.{x}_layernorm.weight") for x in "qk"])
    builder.pending.append(gains)
    return IndexedAttention(
        kernels,
        builder.merge([*inputs, builder.matrix(f"{name}.indexer.index_qk_proj")]),
        weights,
        IndexerWeights(config.indexer, gains, model.norm_eps, model.rope.magnitude),
        output,
        SparseAttention(kernels, heads, config.indexer, builder.dtype, quant),
        entries,
    ).stages()


def delta_net_tensors(hidden: int, config: DeltaNetConfig, interleaved: bool) -> Table:
    """`interleaved` is Qwen3-Next's layout, which keeps each key head's projections together."""
    heads, gates = config.heads, config.heads.value_heads
    rows = {"qkv": heads.channels, "z": heads.values, "b": gates, "a": gates}
    if interleaved:
        rows = {"qkvz": heads.channels + heads.values, "ba": 2 * gates}
    return {
        **{f"in_proj_{name}.weight": matrix(count, hidden) for name, count in rows.items()},
        "conv1d.weight": TensorSpec((heads.channels, config.conv_taps, 1)),
        "A_log": TensorSpec((gates,), keeps_float32=True),
        "dt_bias": TensorSpec((gates,)),
        "norm.weight": TensorSpec((heads.value_dim,), keeps_float32=True),
        "out_proj.weight": matrix(hidden, heads.values),
    }


def delta_net(builder: Builder, name: str, config: DeltaNetConfig) -> list[Stage]:
    heads = config.heads
    if f"{name}.in_proj_qkvz.weight" in builder.weights:
        values, gates = heads.values // heads.key_heads, heads.value_heads // heads.key_heads
        widths = {"qkvz": [heads.key_dim, heads.key_dim, values, values], "ba": [gates, gates]}
        inputs = [
            builder.matrix(f"{name}.in_proj_{x}").take_rows(_uninterleave(heads.key_heads, sizes))
            for x, sizes in widths.items()
        ]
    else:
        inputs = [builder.matrix(f"{name}.in_proj_{x}") for x in ("qkv", "z", "b", "a")]
    if padding := -(heads.channels + heads.values + 2 * heads.value_heads) % _MANY_ROWS_MULTIPLE:
        inputs.append(inputs[-1].take_rows(mx.zeros(padding, mx.uint32)))
    taps = mx.contiguous(builder.vector(f"{name}.conv1d.weight").squeeze(-1).T)
    rate = mx.exp(builder.vector(f"{name}.A_log"))
    builder.pending += [taps, rate]
    dt_bias, gain = builder.vector(f"{name}.dt_bias"), builder.vector(f"{name}.norm.weight")
    return GatedDeltaNet(
        builder.kernels,
        builder.merge(inputs),
        DeltaWeights(
            heads, taps, rate, dt_bias, gain, builder.config.norm_eps, config.sigmoid_gate
        ),
        builder.linear(f"{name}.out_proj"),
        config.cache_entries(builder.cache_prefix + name, builder.dtype, builder.kv_bits),
        Scan(builder.kernels, heads, builder.dtype),
    ).stages()


def mlp_tensors(hidden: int, config: MlpConfig | MoeConfig) -> Table:
    if isinstance(config, MlpConfig):
        into, out_of = (config.width, hidden), (hidden, config.width)
        return _linears(config.bias, gate_proj=into, up_proj=into, down_proj=out_of)
    experts = config.routing.experts
    routed = {
        name: replace(spec, shape=(experts, *spec.shape), offloadable=True)
        for name, spec in mlp_tensors(hidden, config.expert).items()
    }
    return {
        "gate.weight": matrix(experts, hidden),
        "shared_expert_gate.weight": matrix(1, hidden),
        **under("switch_mlp", routed),
        **under("shared_expert", mlp_tensors(hidden, config.shared)),
    }


def mlp(builder: Builder, name: str, config: MlpConfig | MoeConfig) -> list[Stage]:
    if isinstance(config, MlpConfig):
        return MLP(builder.kernels, *_gate_up_and_down(builder, name)).stages()
    copies = mx.zeros(_FEW_ROWS_MULTIPLE, mx.uint32)
    shared_gate = builder.matrix(f"{name}.shared_expert_gate").take_rows(copies)
    router = builder.merge([builder.matrix(f"{name}.gate"), shared_gate])
    make, routed = builder.make_experts, f"{name}.switch_mlp"
    block = MixtureOfExperts(
        builder.kernels,
        config.routing,
        router,
        make(builder, routed, router) if make else resident_experts(builder, routed),
        MLP(builder.kernels, *_gate_up_and_down(builder, f"{name}.shared_expert")),
    )
    return (FusedExperts.of(block) or block).stages()


def resident_experts(builder: Builder, name: str) -> ResidentExperts:
    return ResidentExperts(builder.kernels, *_gate_up_and_down(builder, name))


def mtp_head(builder: Builder, model: Model, layer: list[Stage], final: Stage) -> MtpHead:
    config = builder.config
    stack = Stack([layer], final, config.rope, builder.kernels)
    builder.finish()
    has_more = config.vocab_size > SHORTLIST
    shortlist = model.lm_head.take_rows(slice(SHORTLIST)) if has_more else None
    mx.eval(shortlist and shortlist.arrays)  # These are views, and take no memory.
    identity, width = partial(builder.identity.digest, None), math.prod(config.residual_shape)
    return MtpHead(builder.kernels, stack, identity, model.lm_head, shortlist, width)


def _gate_up_and_down(builder: Builder, name: str) -> tuple[Projection, Linear]:
    gate_up = [builder.matrix(f"{name}.{x}_proj") for x in ("gate", "up")]
    return builder.merge(gate_up), builder.linear(f"{name}.down_proj")


def _linears(bias: bool, **shapes: tuple[int, int]) -> Table:
    table = {f"{name}.weight": matrix(*shape) for name, shape in shapes.items()}
    return table | {f"{name}.bias": TensorSpec(x[:1]) for name, x in shapes.items() if bias}


def _uninterleave(heads: int, widths: list[int]) -> mx.array:
    """The row order that turns `heads` repeats of parts of these widths into one run per part."""
    rows = mx.arange(heads * sum(widths)).reshape(heads, -1)
    edges = [sum(widths[:n]) for n in range(1, len(widths))]
    return mx.concatenate([part.flatten() for part in mx.split(rows, edges, axis=1)])
