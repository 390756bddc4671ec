"""From a checkpoint's config.json to the model's sizes. What we cannot honour is refused."""

import math
from typing import Any

from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.experts import Routing
from mlx_qnext.kernels.gated_delta import DeltaHeads
from mlx_qnext.model.config import ExpertsConfig, LayerConfig, ModelConfig, VisionConfig
from mlx_qnext.model.rope import Rope, Yarn

FAMILIES = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
_REMEDY = "Correct config.json, or download the model again."

# Settings that would change the maths, with the values that the graph implements.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attn_output_gate": (True,),
    "use_sliding_window": (False,),
}


def family_of(config: dict[str, Any]) -> str | None:
    """One of FAMILIES, or None for any other architecture."""
    name = str(config.get("model_type")).removesuffix("_text")
    return name if name in FAMILIES else None


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's part of a config, which multimodal checkpoints nest."""
    return _section(config, "text_config") or config


def rope_settings(text: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings in transformers 5's spelling, from that or the older one."""
    older = {key: text[key] for key in ("rope_theta", "partial_rotary_factor") if text.get(key)}
    settings = {"rope_theta": 10000.0, "partial_rotary_factor": 0.25, **older}
    for name in ("rope_parameters", "rope_scaling"):
        section = dict(_section(text, name))
        if "type" in section:
            section.setdefault("rope_type", section.pop("type"))
        settings |= {key: value for key, value in section.items() if value is not None}
    return {"rope_type": "default"} | settings


def parse_config(config: dict[str, Any]) -> ModelConfig:
    text = text_settings(config)
    for key, values in _SUPPORTED.items():
        if text.get(key) is not None and text[key] not in values:
            raise QNextError(
                f"This model has {key} = {text[key]!r}, and only {values[0]!r} is implemented. "
                "Use another checkpoint."
            )
    outer = rope_settings(config)["rope_type"]
    if outer not in ("default", rope_settings(text)["rope_type"]):
        raise QNextError(
            f"config.json asks for {outer!r} RoPE outside text_config, where it has no effect. "
            "Move those settings into text_config's rope_parameters."
        )
    attention = AttentionHeads(
        *(_count(text, key) for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    )
    delta = DeltaHeads(
        *(_count(text, f"linear_num_{kind}_heads") for kind in ("key", "value")),
        *(_count(text, f"linear_{kind}_head_dim") for kind in ("key", "value")),
    )
    if attention.query_heads % attention.kv_heads or delta.value_heads % delta.key_heads:
        raise QNextError(f"The model's heads do not divide into equal groups. {_REMEDY}")
    context_length = _count(text, "max_position_embeddings", 32768)
    rope = _rope(rope_settings(text), attention.dim, context_length)
    if rope.yarn:
        context_length = max(context_length, int(rope.yarn.trained_length * rope.yarn.factor))
    return ModelConfig(
        vocab_size=_count(text, "vocab_size"),
        hidden_size=_count(text, "hidden_size"),
        context_length=context_length,
        layers=_layers(text, family_of(config)),
        attention=attention,
        attention_bias=bool(text.get("attention_bias")),
        rope=rope,
        delta=delta,
        conv_taps=_count(text, "linear_conv_kernel_dim", 4, least=2),
        norm_eps=_number(text, "rms_norm_eps", 1e-6),
        tied_head=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
    )


def parse_vision_config(config: dict[str, Any]) -> VisionConfig:
    vision, text = _section(config, "vision_config"), parse_config(config)
    if (activation := vision.get("hidden_act")) not in (None, "gelu_pytorch_tanh"):
        raise QNextError(f"A vision tower with {activation!r} is not implemented. Send only text.")
    match rope_settings(text_settings(config)).get("mrope_section", [11, 11, 10]):
        case [int(), int(rows), int(columns)]:
            ends = (0, 3 * rows, 3 * columns)  # Pairs take the axes in turn, up to these.
        case _:
            raise QNextError(f"mrope_section must be three whole numbers. {_REMEDY}")
    hidden, heads = _count(vision, "hidden_size", 1152), _count(vision, "num_heads", 16)
    if hidden % (4 * heads):
        raise QNextError(f"The vision tower's heads do not divide its width. {_REMEDY}")
    return VisionConfig(
        depth=_count(vision, "depth", 27),
        hidden_size=hidden,
        mlp_size=_count(vision, "intermediate_size", 4304),
        heads=heads,
        theta=_number(rope_settings(vision), "rope_theta"),
        places=_count(vision, "num_position_embeddings", 2304),
        patch=_count(vision, "patch_size", 16),
        frames=_count(vision, "temporal_patch_size", 2),
        merge=_count(vision, "spatial_merge_size", 2),
        output_size=text.hidden_size,
        axes=tuple(n % 3 if n < ends[n % 3] else 0 for n in range(text.rope.pairs)),
    )


def _layers(text: dict[str, Any], family: str | None) -> tuple[LayerConfig, ...]:
    count = _count(text, "num_hidden_layers")
    interval = _count(text, "full_attention_interval", 4)
    kinds = text.get("layer_types") or [
        "linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)
    ]
    known = ("linear_attention", "full_attention")
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in known for k in kinds):
        raise QNextError(f"layer_types must list {count} of {' or '.join(known)}. {_REMEDY}")
    return tuple(
        LayerConfig(kind == "full_attention", _mlp(text, family, index))
        for index, kind in enumerate(kinds)
    )


def _mlp(text: dict[str, Any], family: str | None, index: int) -> int | ExpertsConfig:
    sparse, normalize = family == "qwen3_5_moe", True
    if family == "qwen3_next":
        dense_layers = text.get("mlp_only_layers") or []
        if not isinstance(dense_layers, list):
            raise QNextError(f"mlp_only_layers must be a list of layer numbers. {_REMEDY}")
        on_step = (index + 1) % _count(text, "decoder_sparse_step", 1) == 0
        sparse = on_step and index not in dense_layers and text.get("num_experts") != 0
        normalize = bool(text.get("norm_topk_prob", True))
    if not sparse:
        return _count(text, "intermediate_size")
    top = _count(text, "num_experts_per_tok")
    return ExpertsConfig(
        Routing(_count(text, "num_experts", least=top), top, normalize),
        _count(text, "moe_intermediate_size"),
        _count(text, "shared_expert_intermediate_size"),
    )


def _rope(settings: dict[str, Any], head_dim: int, context_length: int) -> Rope:
    pairs = int(head_dim * _number(settings, "partial_rotary_factor")) // 2
    if not 0 < 2 * pairs <= head_dim:
        raise QNextError(f"partial_rotary_factor must select part of a head. {_REMEDY}")
    theta = _number(settings, "rope_theta")
    if settings["rope_type"] in ("default", "mrope"):
        return Rope(pairs, theta)
    if settings["rope_type"] != "yarn":
        raise QNextError(
            f"RoPE type {settings['rope_type']!r} is not implemented. "
            "Set rope_type to 'default' or 'yarn' in config.json."
        )
    trained = _count(settings, "original_max_position_embeddings", context_length)
    factor = _number(settings, "factor", context_length / trained)
    growth = 0.1 * math.log(max(factor, 1.0))
    magnitude = 1 + growth
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        rotated, whole = _number(settings, "mscale"), _number(settings, "mscale_all_dim")
        magnitude = (1 + growth * rotated) / (1 + growth * whole)
    yarn = Yarn(
        factor,
        trained,
        _number(settings, "attention_factor", magnitude),
        _number(settings, "beta_fast", 32),
        _number(settings, "beta_slow", 1),
        bool(settings.get("truncate", True)),
    )
    return Rope(pairs, theta, yarn)


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise QNextError(f"{key} must be a JSON object. {_REMEDY}")
    return section


def _number(settings: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if settings.get(key) is None else settings[key]
    if value is None:
        raise QNextError(f"The model's config has no {key}. {_REMEDY}")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise QNextError(f"{key} must be a positive number, not {value!r}. {_REMEDY}")
    return value


def _count(settings: dict[str, Any], key: str, default: int | None = None, least: int = 1) -> int:
    value = _number(settings, key, default)
    if value != int(value) or value < least:
        raise QNextError(f"{key} must be a whole number from {least} up, not {value}. {_REMEDY}")
    return int(value)
