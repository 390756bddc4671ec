"""Builds a block drafter from its checked weights, and quantizes its matrices on the way."""

from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from mlx_qnext.checkpoint.block_draft.folder import CODEBOOKS, DraftCheckpoint, draft_dtype
from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.identity import Identity
from mlx_qnext.checkpoint.weights import LM_HEAD
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.attention import AttentionWeights
from mlx_qnext.model.block_draft.drafter import BlockDrafter
from mlx_qnext.model.block_draft.heads import Head, MarkovHead, SelectorHead, TokenHead
from mlx_qnext.model.block_draft.network import (
    ContextEncoder,
    DraftLayer,
    DraftNetwork,
    DynamicConv,
)
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.mlp import MLP
from mlx_qnext.model.model import Model


@dataclass(kw_only=True)
class _DraftBuilder(Builder):
    checkpoint: DraftCheckpoint

    def matrix(self, name: str) -> Linear:
        quant, linear = self.checkpoint.quant_at_load(f"{name}.weight"), super().matrix(name)
        if quant is None:
            return linear
        return replace(linear, arrays=tuple(mx.quantize(linear.arrays[0], **quant)), quant=quant)


def build_drafter(checkpoint: DraftCheckpoint, model: Model) -> BlockDrafter:
    """It borrows the model's embeddings and, unless it has its own, the LM head."""
    config, dtype, identity = checkpoint.config, draft_dtype(model.dtype), Identity()
    builder = _DraftBuilder(
        config.body, checkpoint.weights, identity, model.kernels, dtype, checkpoint=checkpoint
    )
    layers, keys_values = [], []
    for index in range(len(config.body.layers)):
        builder.read(f"layers.{index}.")
        inputs = [builder.matrix(f"layers.{index}.self_attn.{x}_proj") for x in "qkv"]
        layers.append(_layer(builder, f"layers.{index}", inputs))
        keys_values += inputs[1:]
    builder.read("")
    key_gains = mx.stack([layer.attention.gains[1] for layer in layers])
    context_gain = builder.vector("hidden_norm.weight", dtype)
    encoder = ContextEncoder(
        config, builder.linear("fc"), context_gain, builder.merge(keys_values), key_gains
    )
    frequencies, gain = mx.array(config.body.rope.frequencies()), builder.vector("norm.weight")
    network = DraftNetwork(
        config, model.kernels, model.embedding, encoder, layers, gain, frequencies
    )
    head = _head(builder, model)
    builder.pending.append(key_gains)
    builder.finish()
    drafter = BlockDrafter(
        network, head, dtype, partial(identity.digest, checkpoint.source.settings)
    )
    if model.kernels.runner:
        builder.matmul.warm_up()
        drafter.check_kernels()
    return drafter


def _layer(builder: _DraftBuilder, name: str, inputs: list[Linear]) -> DraftLayer:
    config, kernels = builder.checkpoint.config, builder.kernels
    gains = mx.stack([builder.vector(f"{name}.self_attn.{x}_norm.weight") for x in "qk"])
    builder.pending.append(gains)
    gate_up = builder.merge([builder.matrix(f"{name}.mlp.{x}_proj") for x in ("gate", "up")])

    def conv(sublayer: str) -> DynamicConv:
        project = builder.linear(f"{name}.{sublayer}_conv.kernel_projection")
        return DynamicConv(kernels, project, builder.vector(f"{name}.{sublayer}_conv.base_kernel"))

    return DraftLayer(
        builder.merge(inputs),
        AttentionWeights(config.heads, gains, config.body.norm_eps, config.body.rope.magnitude),
        builder.linear(f"{name}.self_attn.o_proj"),
        MLP(kernels, gate_up, builder.linear(f"{name}.mlp.down_proj")),
        [builder.vector(f"{name}.{x}_layernorm.weight") for x in ("input", "post_attention")],
        [conv(x) if config.conv else None for x in ("attention", "mlp")],
    )


def _head(builder: _DraftBuilder, model: Model) -> Head:
    config = builder.checkpoint.config
    logits = builder.linear("lm_head") if LM_HEAD in builder.weights else partial(_logits, model)
    head = TokenHead(model.kernels, logits, _tokens(builder.checkpoint))
    codebooks = [builder.vector(x, builder.dtype) for x in CODEBOOKS if x in builder.weights]
    if config.selector:
        project = builder.linear("candidate_selector.hidden_projection")
        return SelectorHead(head, config.selector.candidates, project, *codebooks)
    if config.markov_rank:
        return MarkovHead(head, codebooks[0], builder.linear("markov_head.markov_w2"))
    return head


def _logits(model: Model, hidden_states: mx.array) -> mx.array:
    return model.logits(hidden_states.astype(model.dtype))


def _tokens(checkpoint: DraftCheckpoint) -> mx.array | None:
    if checkpoint.token_offsets is None:
        return None
    mx.eval(offsets := checkpoint.token_offsets.array)
    tokens = mx.arange(len(offsets)) + offsets.astype(mx.int32)
    if tokens.min() < 0 or tokens.max() >= checkpoint.config.body.vocab_size:
        raise QNextError(
            f"The tensor d2t of {checkpoint.source.name} leads outside the vocabulary. "
            "Download the drafter again."
        )
    return tokens
