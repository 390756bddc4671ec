"""Finds a model's MTP head, in its own checkpoint or another, and makes its norms gains."""

import re
from pathlib import Path
from typing import Any

from mlx_qnext.checkpoint.config import family_of
from mlx_qnext.checkpoint.folder import FORMAT_KEY, HybridCheckpoint, open_hybrid, read_config
from mlx_qnext.checkpoint.layouts import as_gain, sort_tensors
from mlx_qnext.checkpoint.shapes import mtp_shapes
from mlx_qnext.checkpoint.tensors import StoredTensors, open_stored
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.errors import QNextError
from mlx_qnext.model.config import ModelConfig

_RELEASE = re.compile(r"Qwen3\.\d+-\d+(?:\.\d+)?B(?:-A\d+B)?", re.IGNORECASE)


class FoundHead(str):
    """The name of a head that nobody asked for. Like a checkpoint's own, it needs spare memory."""


class NoHead(QNextError):
    """The message completes "It runs without an MTP head, because ..."."""


def own_head(checkpoint: HybridCheckpoint, settings: dict[str, Any], fits: ModelConfig) -> Weights:
    if not checkpoint.parts.mtp:
        raise NoHead("its checkpoint has none (`mtp` can name one)")
    recorded = settings.get(FORMAT_KEY, {}).get("mtp_norms") == "zero_centred"
    if not (checkpoint.parts.original or recorded):
        raise NoHead("its converter does not say how the head's norms are stored")
    return _checked(checkpoint.parts.mtp, fits, zero_centred=True)


def separate_head(folder: Path, fits: ModelConfig) -> Weights:
    """From a repository that holds only a head, or from a whole checkpoint."""
    settings, tensors = read_config(folder), open_stored(folder)
    try:
        if family_of(settings):
            return own_head(open_hybrid(settings, tensors), settings, fits)
        if settings["model_type"] != "qwen3_5_mtp":
            raise NoHead(f"it is a {settings['model_type']!r} model")
        # mlx-vlm takes the prefix off an original checkpoint's head, and adds one to its norms.
        prefixed = all(name.startswith("mtp.") for name in tensors)
        named = {f"mtp.{name.removeprefix('mtp.')}": x for name, x in tensors.items()}
        return _checked(sort_tensors(named).mtp, fits, zero_centred=prefixed)
    except NoHead as reason:
        raise QNextError(f"{folder} has no MTP head for this model: {reason}.") from None


def published_head(model: str) -> str | None:
    """Where mlx-community would have the head of the release that `model` is named after."""
    match = _RELEASE.search(Path(model).name)
    return match and f"mlx-community/Qwen{match[0][4:].upper()}-MTP-4bit"


def _checked(tensors: StoredTensors, config: ModelConfig, zero_centred: bool) -> Weights:
    """Only the first layer drafts, if there are more."""
    first = {
        name: as_gain(x) if zero_centred and "norm" in name else x
        for name, x in tensors.items()
        if not name.startswith("layers.") or name.startswith("layers.0.")
    }
    try:
        return Weights(first, mtp_shapes(config, 1))
    except QNextError as error:
        raise NoHead(
            f"the head does not match it ({str(error).partition('. The files')[0]})"
        ) from None
