"""From the name that a user gives to an adapter's config and tensors."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.files import read_json, user_path
from mlx_qnext.checkpoint.tensors import StoredTensors, _open_file
from mlx_qnext.errors import QNextError

CONFIG_FILE = "adapter_config.json"
MLX_LM_FILE, PEFT_FILE = "adapters.safetensors", "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    """`name` finds it again from any folder: a full path, or a hub name."""

    name: str
    file: Path
    config: dict[str, Any]
    tensors: StoredTensors

    @property
    def from_peft(self) -> bool:
        return "peft_type" in self.config

    def refusal(self, cause: str, remedy: str) -> QNextError:
        return QNextError(f"The adapter {self.name} {cause}. {remedy}")

    def mismatch(self, cause: str) -> QNextError:
        base = self.config.get("base_model_name_or_path") or self.config.get("model")
        named = f", {base}" if isinstance(base, str) else ""
        remedy = f"Use the model that it was trained on{named}."
        return self.refusal(f"does not fit this model: {cause}", remedy)


def open_adapter(source: str | os.PathLike[str]) -> Adapter:
    """A folder, a file in it, or a hub name. Reads no tensor's data."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip():
        raise QNextError(f"Name an adapter's folder or Hugging Face name, not {source!r}.")
    name = hub.hub_name(source)
    path = hub.small_repository(name, CONFIG_FILE, [MLX_LM_FILE, PEFT_FILE]) if name else None
    path = path or user_path(source)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
        raise QNextError(f"There is no adapter {path}. Name the folder that holds {CONFIG_FILE}.")
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG_FILE).exists():
        raise QNextError(
            f"{name or folder} has no {CONFIG_FILE}, which holds an adapter's scale. "
            "Name the folder that mlx_lm.lora or PEFT wrote."
        )
    config = read_json(folder / CONFIG_FILE)
    usual = folder / (PEFT_FILE if "peft_type" in config else MLX_LM_FILE)
    file = usual if path in (folder, folder / CONFIG_FILE) else path
    if file.suffix != ".safetensors" or not file.is_file():
        raise QNextError(
            f"{file} is missing or is not in safetensors, the only format that is read. "
            "Name the adapter's .safetensors file; PEFT writes one with safe_serialization=True."
        )
    # A file's own link is not followed: in the hub's cache it leads away from the config.
    whole = folder.resolve() if file == usual else folder.resolve() / file.name
    return Adapter(name or str(whole), file, config, _open_file(file))
