"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's blocks on several residual streams.

Attention is sparse, GatedDeltaNet's output gate may be a sigmoid, and a layer may begin with an
n-gram embedding.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count as count_from
from itertools import islice

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.architectures import parts
from mlx_qnext.checkpoint.architectures.qwen3_5 import QwenHybrid
from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.config import (
    REMEDY,
    Settings,
    count,
    require_supported,
    rope_for_mlx_lm,
    rope_settings,
    text_settings,
)
from mlx_qnext.checkpoint.weights import Mismatch, Table, TensorSpec, matrix, under
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.indexer import IndexerHeads
from mlx_qnext.kernels.streams import MixerWeights, StreamMixer
from mlx_qnext.model.config import (
    AttentionConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    NgramConfig,
    StreamsConfig,
)
from mlx_qnext.model.model import Model
from mlx_qnext.model.mtp import MtpHead, StreamsMtpInput
from mlx_qnext.model.ngram import NgramEmbedding, NgramHash
from mlx_qnext.model.stack import Stage
from mlx_qnext.model.streams import JoinStreams, MixStreams

_SUPPORTED: dict[str, tuple[object, ...]] = {
    "output_gate_type": ("sigmoid", "silu"),
    "indexer_kv_heads": (1,),
}
# The indexer's heads and their width, where a config leaves them out.
_INDEXER_DEFAULTS = {"qwen4_exp": (None, None), "qwen4_moe": (4, 256), "qwen4": (16, 256)}
_SPARSE = ("indexed_attention", "qwen_sparse_attention")  # As transformers and mlx-vlm save it.
_HALVES = ("attn_hyper_connection", "mlp_hyper_connection")
_FINAL = "hyper_connection_mixer"
_HASH = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
_NGRAM_NORMS = ("norm_key", "norm_query", "norm_conv")
_MOST_ROWS = 2**40  # Of one n-gram head. The search for its prime is then quick.


class Qwen4(QwenHybrid):
    model_types = ("qwen4_exp", "qwen4_moe", "qwen4")
    norms_vary = True

    def parse_config(self, settings: Settings) -> ModelConfig:
        text = text_settings(settings)
        require_supported(text, _SUPPORTED)
        shared = {"partial_rotary_factor": 1.0} | text | {"output_gate_type": None}
        if isinstance(kinds := text.get("layer_types"), list):
            shared["layer_types"] = ["full_attention" if x in _SPARSE else x for x in kinds]
        base = super().parse_config(settings | {"text_config": shared})
        streams = StreamsConfig(count(text, "hc_count", 4, least=2), count(text, "hc_lowrank", 320))
        base, indexer = replace(base, streams=streams), self._indexer(text, base)

        def changed(layer: LayerConfig, ngram: NgramConfig | None = None) -> LayerConfig:
            if isinstance(layer.mixer, AttentionConfig):
                sparse = replace(layer.mixer, indexer=indexer, rope_pairs=base.rope.pairs)
                return LayerConfig(sparse, layer.mlp, ngram)
            is_sigmoid = text.get("output_gate_type") == "sigmoid"
            return LayerConfig(replace(layer.mixer, sigmoid_gate=is_sigmoid), layer.mlp, ngram)

        ngrams = {} if self.model_type == "qwen4" else _ngrams(text, base)
        layers = tuple(changed(layer, ngrams.get(n)) for n, layer in enumerate(base.layers))
        return replace(base, layers=layers, mtp_layer=base.mtp_layer and changed(base.mtp_layer))

    def layer_tensors(self, config: ModelConfig, layer: LayerConfig) -> Table:
        table = self._block_tensors(config, layer)
        for half in _HALVES:
            table |= under(half, _mixer_tensors(config, writes=True))
        return table | (under("ple", _ngram_tensors(layer.ngram)) if layer.ngram else {})

    def final_tensors(self, config: ModelConfig) -> Table:
        return under(_FINAL, _mixer_tensors(config, writes=False))

    def mtp_tensors(self, config: ModelConfig, layers: int = 1) -> Table:
        assert config.mtp_layer
        hidden, table = config.hidden_size, self.final_tensors(config)
        for name, width in (("embedding", hidden), ("hidden", math.prod(config.residual_shape))):
            table[f"pre_fc_norm_{name}.weight"] = TensorSpec((width,), zero_centred=True)
            table[f"fc_{name}.weight"] = matrix(hidden, hidden)
        for index in range(layers):
            table |= under(f"layers.{index}", self.layer_tensors(config, config.mtp_layer))
        return table

    def build_layer(self, builder: Builder, name: str, layer: LayerConfig) -> list[Stage]:
        stages = []
        if layer.ngram:
            ngram = _ngram_embedding(builder, f"{name}.ple", layer.ngram)
            stages += [self.build_handoff(builder), *ngram.stages()]
        for half, block in zip(_HALVES, self._build_blocks(builder, name, layer), strict=True):
            stages += [_mixer(builder, f"{name}.{half}").stage(), *block, *builder.after_block]
        return stages

    def build_final(self, builder: Builder) -> Stage:
        return _mixer(builder, _FINAL).stage()

    def build_handoff(self, builder: Builder) -> Stage:
        return Stage(JoinStreams(builder.config.residual_shape[0]))

    def build_mtp(self, builder: Builder, model: Model) -> MtpHead:
        config, inputs = builder.config, ("embedding", "hidden")
        assert config.mtp_layer
        builder.read("")
        first, second = (builder.vector(f"pre_fc_norm_{x}.weight") for x in inputs)
        gains = [first, second.reshape(config.residual_shape)]
        builder.pending += gains
        fcs = (builder.linear(f"fc_{x}") for x in inputs)
        layer = [Stage(StreamsMtpInput(model.embedding.table, gains, config.norm_eps, *fcs))]
        layer += self.build_layer(builder, "layers.0", config.mtp_layer)
        readout = _mixer(builder, _FINAL).read
        head = parts.mtp_head(builder, model, layer, self.build_handoff(builder))
        return replace(head, readout=readout)

    def config_for_mlx_lm(self, settings: Settings, config: ModelConfig) -> Settings:
        """For mlx-vlm, because mlx-lm does not run these models."""
        text = text_settings(settings := copy.deepcopy(settings))
        if text is settings:  # mlx-vlm has no `qwen4_exp_text`, and this is the same graph.
            text["model_type"] = self.model_type.replace("_exp", "_moe") + "_text"
        text.setdefault("model_type", f"{self.model_type}_text")
        settings["tie_word_embeddings"] = text["tie_word_embeddings"] = config.tied_embeddings
        rope = rope_for_mlx_lm(rope_settings(text, partial_rotary_factor=1.0), config.rope)
        text["rope_parameters"] = {"mrope_section": [11, 11, 10]} | rope
        text.pop("rope_scaling", None)
        text["output_gate_type"] = text.get("output_gate_type") or "silu"
        if rows := [layer.ngram.rows for layer in config.layers if layer.ngram]:
            text["split_ngram_parts"] = min(count(text, "split_ngram_parts", 128), *rows)
        return settings

    def _mlp(self, text: Settings, index: int) -> MlpConfig | MoeConfig:
        if self.model_type == "qwen4":
            return MlpConfig(count(text, "intermediate_size"))
        return self._moe(text, bool(text.get("norm_topk_prob", True)))

    def _indexer(self, text: Settings, config: ModelConfig) -> IndexerHeads:
        heads, dim = _INDEXER_DEFAULTS[self.model_type]
        block = count(text, "indexer_compress_ratio", 4, least=2)
        kept, rest = divmod(count(text, "indexer_budget", 2048), block)
        if rest:
            raise QNextError(f"indexer_compress_ratio must divide indexer_budget. {REMEDY}")
        dim = count(text, "indexer_head_dim", dim, least=2 * config.rope.pairs)
        return IndexerHeads(count(text, "indexer_n_heads", heads), dim, block, kept)


def _ngrams(text: Settings, config: ModelConfig) -> dict[int, NgramConfig]:
    """By the index of their layers, which the config counts from one."""
    numbers, layers = text.get("ple_layer_ids") or [], len(config.layers)
    if not isinstance(numbers, list) or any(n not in range(1, layers + 1) for n in numbers):
        raise QNextError(f"ple_layer_ids must list layer numbers from 1 to {layers}. {REMEDY}")
    if not numbers:
        return {}
    size, each = count(text, "ngram_size", 3, least=2), count(text, "heads_per_ngram", 8)
    dim, rest = divmod(count(text, "ple_embed_dim", config.hidden_size), (size - 1) * each)
    if rest:
        raise QNextError(f"The n-gram heads do not divide ple_embed_dim. {REMEDY}")
    boundary = text.get("eos_token_id")
    boundary = boundary[0] if isinstance(boundary, list) and boundary else boundary
    if not isinstance(boundary, int) or boundary not in range(config.vocab_size):
        raise QNextError(f"The n-gram embedding needs a token as eos_token_id. {REMEDY}")
    if (least := count(text, "ngram_vocab_size_base", 20_000_000, least=2)) > _MOST_ROWS:
        raise QNextError(f"ngram_vocab_size_base must be at most {_MOST_ROWS:,}. {REMEDY}")
    multiple = count(text, "make_ngram_vocab_size_divisible_by", 128)
    taps, primes, found = count(text, "ple_conv_kernel_size", 4, least=2), _primes(least), {}
    for number in sorted(set(numbers)):  # Every head of every layer has another prime of rows.
        rows = math.ceil(sum(islice(primes, (size - 1) * each)) / multiple) * multiple
        sizes = size, each, rows, dim, taps
        found[number - 1] = NgramConfig(*sizes, boundary, config.residual_shape)
    return found


def _primes(least: int) -> Iterator[int]:
    return (n for n in count_from(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _mixer_tensors(config: ModelConfig, writes: bool) -> Table:
    assert config.streams
    width, rank = math.prod(config.residual_shape), config.streams.rank
    return {
        "hc_norm.weight": TensorSpec((width,), zero_centred=True),
        "input_mix_weight_down.weight": matrix(rank, width),
        "input_mix_weight_up.weight": matrix(width, rank),
    } | ({"block_inject_weight.weight": matrix(config.streams.count, width)} if writes else {})


def _mixer(builder: Builder, name: str) -> MixStreams:
    streams, inject = builder.config.residual_shape[0], None
    if f"{name}.block_inject_weight.weight" in builder.weights:
        inject = builder.matrix(f"{name}.block_inject_weight").dense().astype(builder.dtype)
        builder.pending.append(inject)
    down, up = (builder.linear(f"{name}.input_mix_weight_{x}") for x in ("down", "up"))
    gain = builder.vector(f"{name}.hc_norm.weight")
    weights = MixerWeights(streams, gain, builder.config.norm_eps, down, up, inject)
    return MixStreams(StreamMixer(builder.kernels, weights))


def _ngram_tensors(config: NgramConfig) -> Table:
    width, embedded = math.prod(config.streams), config.heads * config.dim
    sizes = zip(_HASH, (config.size, config.heads, config.heads), strict=True)
    table = TensorSpec((config.rows, config.dim), quantizable=True, on_disk=True)
    return {
        **{f"ple_embedding.{name}": TensorSpec((size,), integer=True) for name, size in sizes},
        "ple_embedding.ngram_embedding.weight": table,
        "key_proj.weight": matrix(width, embedded),
        "value_proj.weight": matrix(config.streams[1], embedded),
        **{f"{name}.weight": TensorSpec((width,), zero_centred=True) for name in _NGRAM_NORMS},
        "conv1d.weight": TensorSpec((width, config.conv_taps, 1)),
    }


def _ngram_embedding(builder: Builder, name: str, config: NgramConfig) -> NgramEmbedding:
    """The hash's constants are read, because configs leave out the seed that they come from."""
    assert builder.open_table
    multipliers, sizes, offsets = (
        np.array(builder.take(f"{name}.ple_embedding.{x}").arrays[0], np.int64) for x in _HASH
    )
    if not ((sizes > 0) & (offsets >= 0) & (sizes <= config.rows - offsets)).all():
        raise Mismatch(f"The n-gram heads of {name} lie outside their table")
    gains = mx.stack([builder.vector(f"{name}.{x}.weight") for x in _NGRAM_NORMS])
    taps = builder.vector(f"{name}.conv1d.weight").squeeze(-1).T
    gains, taps = (mx.contiguous(mx.unflatten(x, 1, config.streams)) for x in (gains, taps))
    builder.pending += [gains, taps]
    return NgramEmbedding(
        NgramHash(multipliers, sizes, offsets, config.boundary),
        builder.open_table(builder, f"{name}.ple_embedding.ngram_embedding.weight"),
        builder.merge([builder.matrix(f"{name}.{x}_proj") for x in ("key", "value")]),
        gains,
        taps,
        builder.config.norm_eps,
        config.cache_entries(builder.cache_prefix + name, builder.dtype, builder.kv_bits),
    )
