"""The names that are neither a path nor a repository: short names, and those of conversions."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from mlx_qnext.util.files import data_folder

_RELEASE = re.compile(r"qwen3(\.\d+-\d+(\.\d+)?b(-a\d+b)?|\.8-flash-next|-coder-next)")
# mlx-community's 4-bit conversion of each release.
SHORT_NAMES = {
    "qwen3.8-27b": "mlx-community/Qwen3.8-27B-4bit",
    "qwen3.8-flash-next": "mlx-community/Qwen3.8-Flash-Next-4bit",
    "qwen3.6-27b": "mlx-community/Qwen3.6-27B-4bit",
    "qwen3.6-35b": "mlx-community/Qwen3.6-35B-A3B-4bit",
    "qwen3.5-0.8b": "mlx-community/Qwen3.5-0.8B-MLX-4bit",
    "qwen3.5-2b": "mlx-community/Qwen3.5-2B-MLX-4bit",
    "qwen3.5-4b": "mlx-community/Qwen3.5-4B-MLX-4bit",
    "qwen3.5-9b": "mlx-community/Qwen3.5-9B-4bit",
    "qwen3.5-27b": "mlx-community/Qwen3.5-27B-4bit",
    "qwen3.5-35b": "mlx-community/Qwen3.5-35B-A3B-4bit",
    "qwen3.5-122b": "mlx-community/Qwen3.5-122B-A10B-4bit",
    "qwen3.5-397b": "mlx-community/Qwen3.5-397B-A17B-4bit",
    "qwen3-next-80b": "mlx-community/Qwen3-Next-80B-A3B-Instruct-4bit",
    "qwen3-coder-next": "mlx-community/Qwen3-Coder-Next-4bit",
}


def release_of(name: str) -> str | None:
    """The Qwen release in the last part of a model's or a drafter's name, in lower case.

    As in a short name, an MoE's active size may be left out.
    """
    match = _RELEASE.search(Path(name).name.lower())
    match = match and _RELEASE.search(SHORT_NAMES.get(match[0], match[0]).lower())
    return match[0] if match else None


def library_folder() -> Path:
    """Where `convert` writes when it is given no destination."""
    return (data_folder() / "models").absolute()


def conversion_names() -> list[str]:
    try:
        folders = [x for x in library_folder().iterdir() if x.is_dir()]
    except OSError:
        return []
    return sorted(folder.name for folder in folders if not folder.name.startswith("."))


def full_name(model: str) -> str:
    """The folder of a conversion, the repository of a short name, or else `model` itself.

    An existing path wins over both.
    """
    if "/" in model or os.path.lexists(model):
        return model
    if model in conversion_names():
        return str(library_folder() / model)
    # Ollama writes qwen3.6:35b, and Qwen writes Qwen3.6-35B-A3B.
    spelling = model.lower().replace(":", "-")
    return next((x for name, x in SHORT_NAMES.items() if spelling in (name, release_of(x))), model)


def short_name(model: str) -> str:
    """The inverse of `full_name`."""
    names = (*conversion_names(), *SHORT_NAMES)
    return next((name for name in names if name != model == full_name(name)), model)


def spelling_hint(model: str, names: list[str] | None = None) -> str:
    """A sentence with a space before it, or nothing if no name is close."""
    names = [*conversion_names(), *SHORT_NAMES] if names is None else names
    close = get_close_matches(model[:200].lower(), names, n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(close)}?" if close else ""
