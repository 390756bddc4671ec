"""Reads a block drafter's config.json, in the format of z-lab and SpecForge or of speculators.

A drafter that is wired wrongly still runs, and only drafts badly. So an unknown key in
`dflash_config` is refused, as is a value that is not implemented. The top level also holds
transformers' bookkeeping, so unknown keys there are ignored.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlx_qnext.checkpoint.architectures import ARCHITECTURES
from mlx_qnext.checkpoint.config import REMEDY, Settings, count, require_supported, section
from mlx_qnext.errors import QNextError
from mlx_qnext.model.block_draft.config import ConvConfig, DraftConfig, SelectorConfig
from mlx_qnext.model.config import ModelConfig

QWEN3 = ARCHITECTURES["qwen3"]

_KINDS = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
}
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "model_type": ("qwen3",),
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "dspark_bonus_anchor": (False,),
    "final_logit_softcapping": (0,),
    "input_embedding_scale": (1,),
    "is_causal": (False, True),
    "markov_head_type": ("vanilla",),
    "output_multiplier": (1,),
    "projector_type": ("dspark",),
    "pure_draft_prefix_len": (0,),
    "rope_is_neox_style": (True,),
    "sample_from_anchor": (False, True),
    "shift_label": (False,),
    "sliding_window_non_causal": (False, True),
}
_SIZES = ("block_size", "conv_group_size", "conv_kernel_size", "selector_rank", "selector_top_k")
_READ = (*_SIZES, "markov_rank", "mask_token_id", "num_target_layers", "target_layer_ids")
# The draft policy chooses each block's length by measured gain, in place of a confidence head.
_UNUSED = ("confidence_head_alpha", "confidence_head_with_markov", "enable_confidence_head")
_LARGEST_BLOCK, _MOST_CANDIDATES, _LONGEST_WINDOW = 64, 64, 2**20


def is_drafter(settings: Settings) -> bool:
    marks = settings.keys() & {"dflash_config", "speculators_model_type"}
    return bool(marks) or _architecture(settings) in _KINDS


@contextmanager
def naming_drafter(name: object) -> Iterator[None]:
    """Says which drafter an error is about, since the model has settings of the same names."""
    try:
        yield
    except QNextError as error:
        raise QNextError(f"Cannot draft with {name}. {error}") from None


def parse_draft_config(settings: Settings) -> DraftConfig:
    if not is_drafter(settings):
        raise QNextError("It is not a DFlash, DFlash 2 or DSpark drafter. Name one that is.")
    own = section(settings, "dflash_config")
    if unknown := own.keys() - {*_SUPPORTED, *_READ, *_UNUSED}:
        raise QNextError(
            f"Its dflash_config has {', '.join(sorted(unknown))}, which mlx-qnext does not "
            "implement. Use another drafter."
        )
    flat = settings | section(settings, "transformer_layer_config") | own
    require_supported(flat, _SUPPORTED)
    kind, body = _kind(flat), _body(flat)
    sliding = _sliding_layers(flat, len(body.layers))
    is_causal, anchor_drafts = flat.get("is_causal"), flat.get("sample_from_anchor")
    # Two settings have other defaults in speculators.
    is_speculators = "speculators_model_type" in flat
    block_size = flat.get("block_size", 8 if is_speculators else 16)
    non_causal = flat.get("sliding_window_non_causal", is_speculators and kind == "dflash2")
    target_layers = count(flat, "num_target_layers") if flat.get("num_target_layers") else None
    config = DraftConfig(
        body,
        taps=_taps(flat),
        target_layers=target_layers,
        block_size=_within("block_size", block_size, 2, _LARGEST_BLOCK),
        mask_token=_within("mask_token_id", flat.get("mask_token_id"), 0, body.vocab_size - 1),
        anchor_drafts=kind == "dspark" if anchor_drafts is None else anchor_drafts,
        sliding=sliding,
        window=_window(flat) if any(sliding) else 0,
        sliding_is_causal=not non_causal if is_causal is None else is_causal,
        full_is_causal=bool(is_causal),
        draft_vocab_size=count(flat, "draft_vocab_size", body.vocab_size),
        conv=_conv(flat, body) if kind == "dflash2" else None,
        selector=_selector(flat) if kind == "dflash2" else None,
        markov_rank=count(flat, "markov_rank") if flat.get("markov_rank") else 0,
    )
    if config.selector and (config.markov_rank or config.draft_vocab_size != body.vocab_size):
        raise QNextError(
            "DFlash 2 is not implemented with markov_rank or draft_vocab_size. Use another drafter."
        )
    return config


def _architecture(settings: Settings) -> str:
    names = settings.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _kind(flat: Settings) -> str:
    stated = flat.get("speculators_model_type") or flat.get("projector_type")
    kind = stated or _KINDS.get(_architecture(flat), _architecture(flat) or "unnamed")
    if kind not in _KINDS.values():
        raise QNextError(
            f"It is a drafter of the kind {kind!r}, and only DFlash, DFlash 2 and DSpark are "
            "implemented. Use another drafter."
        )
    return kind


def _body(flat: Settings) -> ModelConfig:
    """The layers' sizes. Which positions each layer sees is read apart from them."""
    masking = dict.fromkeys(("layer_types", "use_sliding_window", "is_causal"))
    return QWEN3.parse_config({"max_position_embeddings": 32768} | flat | masking)


def _sliding_layers(flat: Settings, layers: int) -> tuple[bool, ...]:
    kinds = flat.get("layer_types")
    if kinds is None and not flat.get("use_sliding_window"):
        return (False,) * layers
    known = ("sliding_attention", "full_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(x not in known for x in kinds):
        raise QNextError(f"layer_types must give each layer {' or '.join(known)}. {REMEDY}")
    return tuple(kind == known[0] for kind in kinds)


def _window(flat: Settings) -> int:
    require_supported(flat, {"use_sliding_window": (True,)})
    return _within("sliding_window", flat.get("sliding_window"), 1, _LONGEST_WINDOW)


def _taps(flat: Settings) -> tuple[int, ...]:
    # speculators counts the embeddings as state 0, so its IDs are one higher than the layers'.
    first = int("speculators_model_type" in flat)
    ids = flat.get(key := "aux_hidden_state_layer_ids" if first else "target_layer_ids")
    are_whole = isinstance(ids, list) and all(type(x) is int and x >= first for x in ids)
    if not ids or not are_whole or ids != sorted(set(ids)):
        raise QNextError(f"{key} must list layers in rising order, not {ids!r}. {REMEDY}")
    return tuple(x - first for x in ids)


def _conv(flat: Settings, body: ModelConfig) -> ConvConfig:
    conv = ConvConfig(count(flat, "conv_kernel_size"), count(flat, "conv_group_size"))
    if body.hidden_size % conv.group_size:
        raise QNextError(f"conv_group_size must divide hidden_size. {REMEDY}")
    return conv


def _selector(flat: Settings) -> SelectorConfig:
    candidates = _within("selector_top_k", flat.get("selector_top_k"), 1, _MOST_CANDIDATES)
    return SelectorConfig(count(flat, "selector_rank"), candidates)


def _within(key: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise QNextError(
            f"{key} must be a whole number from {least} to {most}, not {value!r}. {REMEDY}"
        )
    return value
