"""Reads checked values from a checkpoint's config.json, whose contents are called `settings`."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlx_qnext.errors import QNextError
from mlx_qnext.model.rope import Rope, RopeScaling
from mlx_qnext.util.files import read_json

Settings = dict[str, Any]

FORMAT_KEY, FORMAT_VERSION = "mlx_qnext", 1
REMEDY = "Correct config.json, or download the model again."


def read_config(folder: Path) -> Settings:
    if not (folder / "config.json").exists():
        raise QNextError(
            f"{folder} has no config.json, so it is not a checkpoint. "
            "Name the folder that holds config.json and the .safetensors files."
        )
    settings = read_json(folder / "config.json")
    if layers := section(settings, "transformer_layer_config"):  # A drafter from speculators.
        settings.setdefault("model_type", layers.get("model_type", "qwen3"))
    if not isinstance(settings.get("model_type"), str):
        raise QNextError(
            f"{folder / 'config.json'} has no model_type. Use a Hugging Face or MLX language model."
        )
    record = settings.get(FORMAT_KEY, {"format": FORMAT_VERSION})
    if not isinstance(record, dict) or record.get("format") not in range(1, FORMAT_VERSION + 1):
        raise QNextError(
            f"{folder} is in a format newer than this mlx-qnext reads. Upgrade mlx-qnext."
        )
    # Some ModelOpt releases keep their scheme only in a file of its own.
    keys = {"quantization", "quantization_config"}
    if not keys & {*settings, *text_settings(settings)} and (
        scheme := read_json(folder / "hf_quant_config.json", optional=True)
    ):
        settings["quantization_config"] = {"quant_method": "modelopt"} | scheme
    return settings


def text_settings(settings: Settings) -> Settings:
    """The language model's part of a config, which multimodal checkpoints nest."""
    return section(settings, "text_config") or settings


def stated_context(settings: Settings) -> int | None:
    """The context length that any architecture's config states, if it states one."""
    text = text_settings(settings)
    length = text.get("max_position_embeddings") or text.get("n_positions")
    return length if isinstance(length, int) else None


def require_supported(settings: Settings, supported: Mapping[str, tuple[object, ...]]) -> None:
    """Refuse a setting that would change the maths. `supported` has the implemented values."""
    for key, values in supported.items():
        if settings.get(key) is not None and settings[key] not in values:
            raise QNextError(
                f"This model has {key} = {settings[key]!r}, and only {values[0]!r} is implemented. "
                "Use another checkpoint."
            )


def rope_settings(text: Settings, **defaults: float) -> Settings:
    """RoPE's settings in transformers 5's spelling, from that spelling or the older one."""
    older = {key: text[key] for key in ("rope_theta", "partial_rotary_factor") if text.get(key)}
    rope: Settings = {"rope_theta": 10000.0, **defaults, **older}
    for name in ("rope_parameters", "rope_scaling"):
        given = dict(section(text, name))
        if "type" in given:
            given.setdefault("rope_type", given.pop("type"))
        rope |= {key: value for key, value in given.items() if value is not None}
    return {"rope_type": "default"} | rope


def parse_rope(
    rope: Settings, head_dim: int, max_positions: int, scalings: Collection[str]
) -> tuple[Rope, int]:
    """Returns RoPE and the context length, which YaRN may extend."""
    pairs = int(head_dim * number(rope, "partial_rotary_factor", 1)) // 2
    if not 0 < 2 * pairs <= head_dim:
        raise QNextError(f"partial_rotary_factor must select part of a head. {REMEDY}")
    theta, kind = number(rope, "rope_theta"), rope["rope_type"]
    if kind in ("default", "mrope"):
        return Rope(pairs, theta), max_positions
    if kind not in scalings:
        raise QNextError(
            f"RoPE type {kind!r} is not implemented. "
            "Set rope_type to 'default' or 'yarn' in config.json."
        )
    trained = count(rope, "original_max_position_embeddings", max_positions)
    if kind != "yarn":
        fast, slow = number(rope, "high_freq_factor", 4), number(rope, "low_freq_factor", 1)
        scaling = RopeScaling(kind, number(rope, "factor"), trained, fast, slow)
        return Rope(pairs, theta, scaling), max_positions
    factor = number(rope, "factor", max_positions / trained)
    growth = 0.1 * math.log(max(factor, 1.0))
    magnitude = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        rotated, whole = number(rope, "mscale"), number(rope, "mscale_all_dim")
        magnitude = (1 + growth * rotated) / (1 + growth * whole)
    turns = number(rope, "beta_fast", 32), number(rope, "beta_slow", 1)
    magnitude, truncate = number(rope, "attention_factor", magnitude), rope.get("truncate", True)
    scaling = RopeScaling(kind, factor, trained, *turns, magnitude, bool(truncate))
    return Rope(pairs, theta, scaling), max(max_positions, int(trained * factor))


def rope_for_mlx_lm(settings: Settings, rope: Rope) -> Settings:
    """`rope_settings`, with YaRN's values spelled out where mlx-lm's defaults differ."""
    if not ((yarn := rope.scaling) and yarn.kind == "yarn"):
        return settings
    spelled: Settings = {"factor": yarn.factor}
    spelled["original_max_position_embeddings"] = yarn.trained_length
    if yarn.factor > 1 and settings.keys() & {"attention_factor", "mscale", "mscale_all_dim"}:
        mscale = (yarn.magnitude - 1) / (0.1 * math.log(yarn.factor))
        spelled |= {"attention_factor": yarn.magnitude, "mscale": mscale, "mscale_all_dim": 0}
    return settings | spelled


def section(settings: Settings, key: str) -> Settings:
    found = settings.get(key) or {}
    if not isinstance(found, dict):
        raise QNextError(f"{key} must be a JSON object. {REMEDY}")
    return found


def number(settings: Settings, key: str, default: float | None = None) -> float:
    value = default if settings.get(key) is None else settings[key]
    if value is None:
        raise QNextError(f"The model's config has no {key}. {REMEDY}")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise QNextError(f"{key} must be a positive number, not {value!r}. {REMEDY}")
    return value


def count(settings: Settings, key: str, default: int | None = None, least: int = 1) -> int:
    value = number(settings, key, default)
    if value != int(value) or value < least:
        raise QNextError(f"{key} must be a whole number from {least} up, not {value}. {REMEDY}")
    return int(value)
