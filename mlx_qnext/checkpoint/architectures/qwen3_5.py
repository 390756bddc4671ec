"""Qwen3-Next and Qwen3.5 to 3.8: GatedDeltaNet and gated attention, dense or MoE, with MTP."""

import copy
from functools import partial
from typing import ClassVar

import mlx.core as mx

from mlx_qnext.checkpoint.architectures import parts
from mlx_qnext.checkpoint.architectures.base import Architecture
from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.config import (
    REMEDY,
    Settings,
    count,
    number,
    parse_rope,
    require_supported,
    rope_for_mlx_lm,
    rope_settings,
    text_settings,
)
from mlx_qnext.checkpoint.layouts import Parts
from mlx_qnext.checkpoint.weights import Table, TensorSpec, matrix, under
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.gated_delta import DeltaHeads
from mlx_qnext.kernels.moe import Routing
from mlx_qnext.model.config import (
    AttentionConfig,
    DeltaNetConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
)
from mlx_qnext.model.model import Model
from mlx_qnext.model.mtp import MtpHead, MtpInput
from mlx_qnext.model.stack import Stage

_SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
    "use_sliding_window": (False,),
}
_MTP_NORMS = ("pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight")

_rope_settings = partial(rope_settings, partial_rotary_factor=0.25)


class QwenHybrid(Architecture):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
    is_hybrid = True

    def parse_config(self, settings: Settings) -> ModelConfig:
        text = text_settings(settings)
        require_supported(text, _SUPPORTED)
        outer = rope_settings(settings)["rope_type"]
        if outer not in ("default", rope_settings(text)["rope_type"]):
            raise QNextError(
                f"config.json asks for {outer!r} RoPE outside text_config, where it has no effect. "
                "Move those settings into text_config's rope_parameters."
            )
        queries, kv_heads = count(text, "num_attention_heads"), count(text, "num_key_value_heads")
        heads = AttentionHeads(queries, kv_heads, count(text, "head_dim"))
        delta = DeltaHeads(
            *(count(text, f"linear_num_{kind}_heads") for kind in ("key", "value")),
            *(count(text, f"linear_{kind}_head_dim") for kind in ("key", "value")),
        )
        if queries % kv_heads or delta.value_heads % delta.key_heads:
            raise QNextError(f"The model's heads do not divide into equal groups. {REMEDY}")
        positions = count(text, "max_position_embeddings", 32768)
        rope, context_length = parse_rope(_rope_settings(text), heads.dim, positions, ("yarn",))
        attention = AttentionConfig(heads, bool(text.get("attention_bias")))
        delta_net = DeltaNetConfig(delta, count(text, "linear_conv_kernel_dim", 4, least=2))
        layers = tuple(
            LayerConfig(attention if kind == "full_attention" else delta_net, self._mlp(text, n))
            for n, kind in enumerate(_layer_types(text))
        )
        return ModelConfig(
            vocab_size=count(text, "vocab_size"),
            hidden_size=count(text, "hidden_size"),
            context_length=context_length,
            layers=layers,
            rope=rope,
            norm_eps=number(text, "rms_norm_eps", 1e-6),
            tied_embeddings=any(x.get("tie_word_embeddings") for x in (settings, text)),
            mtp_layer=LayerConfig(attention, layers[-1].mlp),
        )

    def layer_tensors(self, config: ModelConfig, layer: LayerConfig) -> Table:
        norms = parts.pre_norm_tensors(config.hidden_size, zero_centred=True)
        return norms | self._block_tensors(config, layer)

    def final_tensors(self, config: ModelConfig) -> Table:
        return {"norm.weight": TensorSpec((config.hidden_size,), zero_centred=True)}

    def mtp_tensors(self, config: ModelConfig, layers: int = 1) -> Table:
        assert config.mtp_layer
        hidden, final = config.hidden_size, self.final_tensors(config)
        norms = dict.fromkeys(_MTP_NORMS, final["norm.weight"])
        table = {"fc.weight": matrix(hidden, 2 * hidden)} | norms | final
        for index in range(layers):
            table |= under(f"layers.{index}", self.layer_tensors(config, config.mtp_layer))
        return table

    def build_layer(self, builder: Builder, name: str, layer: LayerConfig) -> list[Stage]:
        return parts.pre_norm_layer(builder, name, *self._build_blocks(builder, name, layer))

    def build_final(self, builder: Builder) -> Stage:
        return parts.add_norm(builder, "norm")

    def build_mtp(self, builder: Builder, model: Model) -> MtpHead:
        config = builder.config
        assert config.mtp_layer
        builder.read("")
        gains = [builder.vector(name, builder.dtype) for name in _MTP_NORMS]
        first = Stage(MtpInput(model.embedding.table, gains, config.norm_eps, builder.linear("fc")))
        layer = [first, *self.build_layer(builder, "layers.0", config.mtp_layer)]
        return parts.mtp_head(builder, model, layer, self.build_final(builder))

    def normalize(self, parts: Parts, settings: Settings) -> None:
        # MLX's converters add one to the norms and move the conv's axis. Only the axis shows it.
        convs = {n: x for n, x in parts.text.items() if n.endswith("conv1d.weight")}
        convs = {name: conv for name, conv in convs.items() if len(conv.shape) == 3}
        parts.original = any(conv.shape[-1] != 1 for conv in convs.values())
        if parts.original:
            parts.text |= {n: conv.mapped(lambda x: x.swapaxes(1, 2)) for n, conv in convs.items()}
        # A tower in a file of its own may keep torch's order, with the three colours first.
        patches = parts.vision.get(name := "patch_embed.proj.weight")
        if patches and len(patches.shape) == 5 and (parts.original or patches.shape[-1] != 3):
            parts.vision[name] = patches.mapped(lambda x: mx.moveaxis(x, 1, -1))

    def stored_name(self, name: str) -> str:
        prefix = "" if self.model_type == "qwen3_next" else "language_model."
        return prefix + super().stored_name(name)

    def config_for_mlx_lm(self, settings: Settings, config: ModelConfig) -> Settings:
        settings, is_next = copy.deepcopy(settings), self.model_type == "qwen3_next"
        if not is_next and "text_config" not in settings:
            settings = {"text_config": settings | {"model_type": f"{self.model_type}_text"}}
        text = text_settings(settings)
        settings["model_type"] = self.model_type
        settings["tie_word_embeddings"] = text["tie_word_embeddings"] = config.tied_embeddings
        text["rope_parameters"] = rope = rope_for_mlx_lm(_rope_settings(text), config.rope)
        text.pop("rope_scaling", None)
        if "full_attention" in (kinds := _layer_types(text)):
            text.setdefault("full_attention_interval", kinds.index("full_attention") + 1)
        if is_next:
            text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
            text |= {"rope_scaling": rope} if config.rope.scaling else {}
            for key, value in (("norm_topk_prob", True), ("decoder_sparse_step", 1)):
                text.setdefault(key, value)
            text["mlp_only_layers"] = text.get("mlp_only_layers") or []
        else:
            text.pop("norm_topk_prob", None)  # transformers ignores it here, and mlx-lm would not.
        return settings

    def _block_tensors(self, config: ModelConfig, layer: LayerConfig) -> Table:
        hidden, interleaved = config.hidden_size, self.model_type == "qwen3_next"
        mixer = (
            under("self_attn", parts.attention_tensors(hidden, layer.mixer, zero_centred=True))
            if isinstance(layer.mixer, AttentionConfig)
            else under("linear_attn", parts.delta_net_tensors(hidden, layer.mixer, interleaved))
        )
        return mixer | under("mlp", parts.mlp_tensors(hidden, layer.mlp))

    def _build_blocks(
        self, builder: Builder, name: str, layer: LayerConfig
    ) -> tuple[list[Stage], list[Stage]]:
        """-> the mixer and the MLP."""
        mixer = (
            parts.attention(builder, f"{name}.self_attn", layer.mixer)
            if isinstance(layer.mixer, AttentionConfig)
            else parts.delta_net(builder, f"{name}.linear_attn", layer.mixer)
        )
        return mixer, parts.mlp(builder, f"{name}.mlp", layer.mlp)

    def _mlp(self, text: Settings, index: int) -> MlpConfig | MoeConfig:
        is_sparse, normalize = self.model_type == "qwen3_5_moe", True
        if self.model_type == "qwen3_next":
            dense_layers = text.get("mlp_only_layers") or []
            if not isinstance(dense_layers, list):
                raise QNextError(f"mlp_only_layers must be a list of layer numbers. {REMEDY}")
            on_step = (index + 1) % count(text, "decoder_sparse_step", 1) == 0
            is_sparse = on_step and index not in dense_layers and text.get("num_experts") != 0
            normalize = bool(text.get("norm_topk_prob", True))
        if not is_sparse:
            return MlpConfig(count(text, "intermediate_size"))
        return self._moe(text, normalize)

    def _moe(self, text: Settings, normalize: bool) -> MoeConfig:
        top = count(text, "num_experts_per_tok")
        return MoeConfig(
            Routing(count(text, "num_experts", least=top), top, normalize),
            MlpConfig(count(text, "moe_intermediate_size")),
            MlpConfig(count(text, "shared_expert_intermediate_size")),
        )


def _layer_types(text: Settings) -> list[str]:
    layers, interval = count(text, "num_hidden_layers"), count(text, "full_attention_interval", 4)
    known = ("linear_attention", "full_attention")
    kinds = text.get("layer_types") or [known[(n + 1) % interval == 0] for n in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise QNextError(f"layer_types must list {layers} of {' or '.join(known)}. {REMEDY}")
    return kinds
