"""Finds a LoRA adapter from mlx-lm or PEFT, and reads its scales from adapter_config.json."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.hub_cache import HubName
from mlx_qnext.checkpoint.tensors import StoredTensors, open_file
from mlx_qnext.errors import QNextError
from mlx_qnext.util.files import read_json, user_path

CONFIG_FILE = "adapter_config.json"
MLX_LM_FILE, PEFT_FILE = "adapters.safetensors", "adapter_model.safetensors"
# Any other key that is set is refused, so that a variant which PEFT adds later is not run as LoRA.
_PEFT_KEYS = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|layers_to_transform"
    r"|(target|exclude)_modules|target_parameters|target_modules_to_tie|ensure_weight_tying"
    r"|fan_in_fan_out|megatron_core|qalora_group_size|(runtime|eva|loftq|corda|astra|lora_ga)_config"
)
# The other initializations change the base model's weights, so their adapters do not stand alone.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_PLAIN_VALUES = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}


class Unusable(QNextError):
    """The message completes "The adapter NAME ..."."""


@dataclass(frozen=True)
class MlxLmSettings:
    scale: float


@dataclass(frozen=True)
class PeftSettings:
    """`ranks` and `alphas` map patterns to values. The first match counts; the last matches all."""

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


AdapterSettings = MlxLmSettings | PeftSettings


def _parse_settings(config: dict[str, Any]) -> AdapterSettings:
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


@dataclass(frozen=True)
class Adapter:
    """`name` is a full path or the `hub_name`, so it finds the adapter from any directory."""

    name: str
    hub_name: str | None
    file: Path
    settings: AdapterSettings

    def tensors(self) -> StoredTensors:
        """Reopens the file each time, so that only the caller keeps the tensors in memory."""
        return open_file(self.file)

    def version(self) -> Any:
        """JSON data that changes when the adapter does."""
        status = self.file.stat()
        config = read_json(self.file.with_name(CONFIG_FILE))
        return [self.name, status.st_size, status.st_mtime_ns, config]


def open_adapter(source: str | os.PathLike[str]) -> Adapter:
    """Open an adapter's folder, a file in that folder, or a hub name. No tensor data is read."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip():
        raise QNextError(f"Name an adapter's folder or Hugging Face name, not {source!r}.")
    path, name = user_path(source), None
    if on_hub := HubName.parse(source):
        path = hub.small_repository(on_hub, CONFIG_FILE, [MLX_LM_FILE, PEFT_FILE])
        name = str(on_hub)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
        raise QNextError(f"There is no adapter {path}. Name the folder that holds {CONFIG_FILE}.")
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG_FILE).exists():
        raise QNextError(
            f"{name or folder} has no {CONFIG_FILE}, which holds an adapter's scale. "
            "Name the folder that mlx_lm.lora or PEFT wrote."
        )
    config = read_json(folder / CONFIG_FILE)
    with named_in_errors(name or path):
        settings = _parse_settings(config)
    usual = folder / (PEFT_FILE if isinstance(settings, PeftSettings) else MLX_LM_FILE)
    file = usual if path in (folder, folder / CONFIG_FILE) else path
    if file.suffix != ".safetensors" or not file.is_file():
        raise QNextError(
            f"{file} is missing or is not in safetensors, the only format that is read. "
            "Name the adapter's .safetensors file; PEFT writes one with safe_serialization=True."
        )
    # The file itself is not resolved, because in the hub's cache its link leads to another folder.
    whole = folder.resolve() if file == usual else folder.resolve() / file.name
    return Adapter(name or str(whole), name, file, settings)


@contextmanager
def named_in_errors(name: object) -> Iterator[None]:
    """Complete the message of an `Unusable` with the adapter's name."""
    try:
        yield
    except Unusable as error:
        raise QNextError(f"The adapter {name} {error}") from None
