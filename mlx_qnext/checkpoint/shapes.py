"""Every tensor that a config calls for, under our names, with its unquantized shape."""

from mlx_qnext.model.config import ExpertsConfig, LayerConfig, ModelConfig, VisionConfig

Shapes = dict[str, tuple[int, ...]]

EMBEDDING, HEAD = TABLES = "embed_tokens.weight", "lm_head.weight"


def text_shapes(config: ModelConfig, interleaved: bool) -> Shapes:
    """`interleaved` is Qwen3-Next's way of storing the GatedDeltaNet projections."""
    table = (config.vocab_size, config.hidden_size)
    shapes: Shapes = {EMBEDDING: table}
    for index, layer in enumerate(config.layers):
        shapes |= _under(f"layers.{index}", _layer(config, layer, interleaved))
    shapes["norm.weight"] = (config.hidden_size,)
    return shapes if config.tied_head else shapes | {HEAD: table}


def mtp_shapes(config: ModelConfig, layers: int) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {"fc.weight": (hidden, 2 * hidden)}
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        shapes[f"{name}.weight"] = (hidden,)
    layer = _layer(config, LayerConfig(attends=True, mlp=config.layers[-1].mlp), False)
    for index in range(layers):
        shapes |= _under(f"layers.{index}", layer)
    return shapes


def vision_shapes(config: VisionConfig) -> Shapes:
    hidden, merged = config.hidden_size, config.hidden_size * config.merge**2
    block: Shapes = {
        "norm1": (hidden,),
        "attn.qkv": (3 * hidden, hidden),
        "attn.proj": (hidden, hidden),
        "norm2": (hidden,),
        "mlp.linear_fc1": (config.mlp_size, hidden),
        "mlp.linear_fc2": (hidden, config.mlp_size),
    }
    modules: Shapes = {
        "patch_embed.proj": (hidden, config.frames, config.patch, config.patch, 3),
        "merger.norm": (hidden,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (config.output_size, merged),
    }
    for index in range(config.depth):
        modules |= _under(f"blocks.{index}", block)
    shapes: Shapes = {"pos_embed.weight": (config.places, hidden)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether the tensor is one that can be quantized."""
    return len(shape) >= 2 and not name.endswith("conv1d.weight")


def is_router(name: str) -> bool:
    return name.endswith(("mlp.gate.weight", "shared_expert_gate.weight"))


def _layer(config: ModelConfig, layer: LayerConfig, interleaved: bool) -> Shapes:
    hidden = config.hidden_size
    mixer = (
        _under("self_attn", _attention(config))
        if layer.attends
        else _under("linear_attn", _delta_net(config, interleaved))
    )
    mlp = (
        _experts(hidden, layer.mlp)
        if isinstance(layer.mlp, ExpertsConfig)
        else _mlp(hidden, layer.mlp)
    )
    norms: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    return norms | mixer | _under("mlp", mlp)


def _attention(config: ModelConfig) -> Shapes:
    heads, hidden = config.attention, config.hidden_size
    queries, keys = heads.query_heads * heads.dim, heads.kv_heads * heads.dim
    matrices = {
        "q_proj": (2 * queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }
    shapes: Shapes = {"q_norm.weight": (heads.dim,), "k_norm.weight": (heads.dim,)}
    for name, shape in matrices.items():
        shapes[f"{name}.weight"] = shape
        if config.attention_bias:
            shapes[f"{name}.bias"] = shape[:1]
    return shapes


def _delta_net(config: ModelConfig, interleaved: bool) -> Shapes:
    heads, hidden = config.delta, config.hidden_size
    rows = (
        {"qkvz": heads.channels + heads.values, "ba": 2 * heads.value_heads}
        if interleaved
        else {
            "qkv": heads.channels,
            "z": heads.values,
            "b": heads.value_heads,
            "a": heads.value_heads,
        }
    )
    return {
        **{f"in_proj_{name}.weight": (count, hidden) for name, count in rows.items()},
        "conv1d.weight": (heads.channels, config.conv_taps, 1),
        "A_log": (heads.value_heads,),
        "dt_bias": (heads.value_heads,),
        "norm.weight": (heads.value_dim,),
        "out_proj.weight": (hidden, heads.values),
    }


def _mlp(hidden: int, width: int, *experts: int) -> Shapes:
    return {
        "gate_proj.weight": (*experts, width, hidden),
        "up_proj.weight": (*experts, width, hidden),
        "down_proj.weight": (*experts, hidden, width),
    }


def _experts(hidden: int, experts: ExpertsConfig) -> Shapes:
    count = experts.routing.experts
    return {
        "gate.weight": (count, hidden),
        "shared_expert_gate.weight": (1, hidden),
        **_under("switch_mlp", _mlp(hidden, experts.width, count)),
        **_under("shared_expert", _mlp(hidden, experts.shared_width)),
    }


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
