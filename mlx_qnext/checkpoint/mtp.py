"""Finds the weights of a model's MTP head, in its own checkpoint or in another."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.config import FORMAT_KEY, Settings, read_config, text_settings
from mlx_qnext.checkpoint.folder import Checkpoint, open_checkpoint
from mlx_qnext.checkpoint.layouts import Parts, sort_tensors
from mlx_qnext.checkpoint.mtp_norms import zero_centred_norms
from mlx_qnext.checkpoint.names import release_of
from mlx_qnext.checkpoint.norms import mean_of, read_as_gains, zero_centred_names
from mlx_qnext.checkpoint.preflight import check_role
from mlx_qnext.checkpoint.stored import Stored
from mlx_qnext.checkpoint.tensors import StoredTensors, open_stored
from mlx_qnext.checkpoint.weights import Mismatch, Weight, Weights, as_gain
from mlx_qnext.errors import QNextError


class NoMtpHead(QNextError):
    """The message completes "It runs without an MTP head, because ..."."""


def stored_mtp(parts: Parts, settings: Settings, model: Checkpoint) -> Weights:
    """The MTP head among a checkpoint's `parts`, checked against `model`."""
    if not parts.mtp:
        raise NoMtpHead("its checkpoint has none (`mtp` can name one)")
    recorded = settings.get(FORMAT_KEY, {}).get("mtp_norms") == "zero_centred"
    if parts.original or recorded:
        return _checked(parts.mtp, model, zero_centred=True)
    head = _checked(parts.mtp, model, zero_centred=False)
    if parts.norms_are_offsets:
        read_like_model(head, parts.norms_are_offsets, settings)
        return head
    for name in zero_centred_norms(head, model.weights):
        head[name] = Weight((as_gain(head[name].parts[0]),))
    return head


def read_like_model(head: Weights, are_offsets: Callable[[], bool], settings: Settings) -> None:
    """Make gains of a Qwen4 head's norms, which are stored like its model's.

    The exception is MTPLX, which leaves the norms on the two inputs as offsets.
    """
    is_mtplx = bool(text_settings(settings).get("ngram_sidecar"))

    def is_offset(name: str, norm: Stored) -> bool:
        return are_offsets() or (name.startswith("pre_fc_") and (is_mtplx or mean_of(norm) < 0))

    for name in zero_centred_names(head):
        read_as_gains(head, [name], partial(is_offset, name, head[name].parts[0]))


def separate_mtp(folder: Path, model: Checkpoint) -> Weights:
    """The MTP head in a folder, which holds either that alone or a whole checkpoint."""
    settings, tensors = read_config(folder), open_stored(folder)
    check_role(folder, settings, "mtp")
    try:
        if architecture_of(settings):
            return stored_mtp(open_checkpoint(settings, tensors).parts, settings, model)
        if settings["model_type"] not in ("qwen3_5_mtp", "qwen4_exp_mtp"):
            raise NoMtpHead(f"it is a {settings['model_type']!r} model")
        # When mlx-vlm converts an MTP head, it removes the prefix. It adds one to Qwen3.5's norms.
        prefixed = all(name.startswith("mtp.") for name in tensors)
        zero_centred = prefixed or settings["model_type"] == "qwen4_exp_mtp"
        named = {f"mtp.{name.removeprefix('mtp.')}": x for name, x in tensors.items()}
        return _checked(sort_tensors(named).mtp, model, zero_centred)
    except NoMtpHead as reason:
        raise QNextError(f"{folder} has no MTP head for this model: {reason}.") from None


def published_mtp(model: str) -> str | None:
    """The name under which mlx-community would publish the MTP head for `model`."""
    release = release_of(model) or ""
    is_sized = release.endswith("b")  # No head is known for Flash-Next or Coder-Next.
    return f"mlx-community/Qwen{release[4:].upper()}-MTP-4bit" if is_sized else None


def _checked(tensors: StoredTensors, model: Checkpoint, zero_centred: bool) -> Weights:
    """If the MTP head has several layers, only the first is used."""
    first = {name: x for name, x in tensors.items() if not re.match(r"layers\.[1-9]", name)}
    try:
        return Weights(first, model.architecture.mtp_tensors(model.config), zero_centred)
    except Mismatch as error:
        raise NoMtpHead(f"the head does not match it ({error.cause})") from None
