"""What adapter_config.json says: how each pair is scaled, and whether it is plain LoRA."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from mlx_qnext.errors import QNextError

# Any other key that is set is refused, so that a variant which PEFT adds later is not run as LoRA.
_PEFT_KEYS = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|layers_to_transform"
    r"|(target|exclude)_modules|target_parameters|target_modules_to_tie|ensure_weight_tying"
    r"|fan_in_fan_out|megatron_core|qalora_group_size|(runtime|eva|loftq|corda|astra|lora_ga)_config"
)
# The other ways to start subtract from the base model.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_PLAIN_VALUES = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}


class Unusable(QNextError):
    """The message completes "The adapter NAME ..."."""


@dataclass(frozen=True)
class MlxLmSettings:
    scale: float


@dataclass(frozen=True)
class PeftSettings:
    """`ranks` and `alphas` go from patterns to values. The first match counts, and one is sure."""

    ranks: dict[re.Pattern[str], float]
    alphas: dict[re.Pattern[str], float]
    stabilized: bool
    parameters: tuple[str, ...]
    version: tuple[int, ...]

    def rank_and_scale(self, target: str) -> tuple[float, float]:
        """`target` is the path of a module, or of the experts' fused parameter."""
        if f".{target}.weight".endswith(self.parameters):
            target += ".weight"
        rank, alpha = (
            next(value for pattern, value in table.items() if pattern.fullmatch(target))
            for table in (self.ranks, self.alphas)
        )
        return rank, alpha / (math.sqrt(rank) if self.stabilized else rank)


def parse_settings(config: dict[str, Any]) -> MlxLmSettings | PeftSettings:
    if "peft_type" in config:
        return _peft(config)
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise _not_lora("fine_tune_type", kind, "mlx_lm.fuse")
    if config.get("use_dora"):
        raise _not_lora("use_dora", True, "mlx_lm.fuse")
    if not isinstance(parameters := config.get("lora_parameters"), dict):
        raise Unusable(
            "has neither lora_parameters nor peft_type in its config. "
            "Use one that mlx_lm.lora or PEFT saved."
        )
    return MlxLmSettings(_number("lora_parameters.scale", parameters.get("scale")))


def _peft(config: dict[str, Any]) -> PeftSettings:
    for key in ("peft_type", *config):
        value, plain = config[key], _PLAIN_VALUES.get(key)
        if plain and value not in plain:
            raise _not_lora(key, value, "PEFT's merge_and_unload")
        if not plain and value and not _PEFT_KEYS.fullmatch(key):
            refusal = _not_lora(key, value, "PEFT's merge_and_unload")
            raise Unusable(f"{refusal} A key that PEFT itself ignores can be deleted instead.")
    stabilized, targets = config.get("use_rslora") or False, config.get("target_parameters") or []
    if not isinstance(stabilized, bool):
        raise _malformed("use_rslora", stabilized, "true or false")
    if not isinstance(targets, list):
        raise _malformed("target_parameters", targets, "a list")
    ranks = _by_pattern(config, "rank_pattern", "r")
    if (least := min(ranks.values())) < 1:
        raise _malformed("a rank", least, "1 or more")
    alphas = _by_pattern(config, "alpha_pattern", "lora_alpha")
    version = tuple(map(int, re.findall(r"\d{1,9}", str(config.get("peft_version")))))
    return PeftSettings(ranks, alphas, stabilized, tuple(f".{x}" for x in targets), version)


def _by_pattern(config: dict[str, Any], key: str, usual: str) -> dict[re.Pattern[str], float]:
    table = config.get(key) or {}
    try:
        special = {re.compile(rf"(.*\.)?({x})"): _number(key, n) for x, n in table.items()}
    except (re.error, AttributeError):
        raise _malformed(key, table, "an object from regular expressions to numbers") from None
    return special | {re.compile("(?s).*"): _number(usual, config.get(usual))}


def _number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise _malformed(key, value, "a number")
    return value


def _malformed(key: str, value: Any, wanted: str) -> Unusable:
    return Unusable(f"has {json.dumps(value)[:80]} as {key}. Make that {wanted} in its config.")


def _not_lora(key: str, value: Any, tool: str) -> Unusable:
    return Unusable(
        f"has {key}: {json.dumps(value)[:80]}, and only plain LoRA is supported. "
        f"Merge it into its model with {tool}, and use the result."
    )
