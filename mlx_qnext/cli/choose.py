"""Chooses what a command was not given: the model, and its block drafter or MTP head."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import typer

from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.block_draft.published import published_drafter
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.hub_cache import cached_names
from mlx_qnext.checkpoint.mtp import NoMtpHead, published_mtp, separate_mtp, stored_mtp
from mlx_qnext.checkpoint.names import conversion_names, full_name, library_folder, short_name
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.cli.terminal import note
from mlx_qnext.engine.loading import NativePlan, open_model
from mlx_qnext.engine.memory import USEFUL_CONTEXT, useful_context
from mlx_qnext.engine.options import ModelOptions
from mlx_qnext.engine.process import machine_memory
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.util.files import state_folder, user_path
from mlx_qnext.util.numbers import size_text

_LAST_MODEL = "last-model"
# A loaded drafter, with its 4-bit matrices and its cache, takes about this share of its download.
_LOADED_SHARE = 0.45
# Largest first, each with the GPU memory in GB that holds it and a long conversation.
SUGGESTIONS = {
    "mlx-community/Qwen3.6-35B-A3B-4bit": 25,
    "mlx-community/Qwen3.5-9B-4bit": 10,
    "mlx-community/Qwen3.5-4B-MLX-4bit": 0,
}


def choose_model(or_demo: bool = True) -> str:
    with suppress(OSError):
        last = os.fsdecode((state_folder() / _LAST_MODEL).read_bytes()).rstrip("\r\n")
        if _is_qwen(_local_folder(last)):
            note(f"Using {short_name(last)}, which you used last.")
            return short_name(last)
    conversions = [x for x in conversion_names() if not x.startswith(f"{hub.DEMO}-")]
    for name in (*(str(library_folder() / x) for x in conversions), *cached_names()):
        with suppress(QNextError):  # A model that cannot be opened is passed over.
            if (folder := _local_folder(name)) and _is_qwen(folder):
                context = open_model(folder, ModelOptions()).memory.longest_context
                if context >= USEFUL_CONTEXT:
                    note(f"Using {short_name(name)}, which is already downloaded.")
                    return short_name(name)
    name = short_name(suggestion(machine_memory() if gpu_backend() else 0))
    try:
        if not sys.stdin.isatty():
            note(f"No Qwen model is downloaded. `mlx-qnext pull {name}` fetches one.")
        elif _agrees(f"Download {name} ({hub.download_size(name) / 1e9:.1f} GB)?"):
            hub.locate(name)
            return name
    except QNextError as error:
        note(str(error))
    if not or_demo:
        raise QNextError("There is no model to run. Name one as MODEL.")
    note("Opening demo instead.")
    return hub.DEMO


def missing_mtp(model: str, may_ask: bool) -> str | None:
    """The published MTP head for a model that has none, if it is cached or the user wants it."""
    folder, name = hub.locate(model), published_mtp(full_name(model))
    if name is None or not _is_qwen(folder):
        return None
    checkpoint = open_checkpoint(settings := read_config(folder), open_stored(folder))
    with suppress(NoMtpHead):
        stored_mtp(checkpoint.parts, settings, checkpoint)
        return None
    with suppress(OSError, QNextError):  # Whatever goes wrong, the model still runs without.
        if not hub.cached_folder(name):
            if not may_ask or _declined(name).exists():
                return None
            offer = f"Fetch {name} ({size_text(hub.download_size(name))})?"
            if not _wants(name, f"{model} has no MTP head, which can speed it up. {offer}"):
                return None
        separate_mtp(hub.locate(name, "mtp"), checkpoint)
        return name
    return None


def with_chosen_drafter(plan: NativePlan, may_ask: bool, earlier: str | None = None) -> NativePlan:
    """`plan` with the drafter that a chat used `earlier`, or else the published one, if it fits.

    It is downloaded only if the user agrees. Whatever goes wrong, the model still runs without.
    """
    if (name := earlier or published_drafter(plan.source.name)) is None:
        return plan
    try:
        is_here = Path(name).is_absolute() or hub.cached_folder(name)
        if not (is_here or (may_ask and _wants_drafter(plan, name))):
            if earlier:
                note(f"It runs without the drafter {name}, which is not downloaded.", dim=True)
            return plan
        drafting = plan.drafting_with(name)
    except (OSError, QNextError) as error:
        note(f"It runs without the drafter {name}. {error}", dim=True)
        return plan
    if not drafting.has_room:
        note(f"It runs without the drafter {name}, as the memory budget has no room.", dim=True)
        return plan
    note(f"Drafting with {name}.", dim=True)
    return drafting


def suggestion(budget: int) -> str:
    return next(name for name, needed in SUGGESTIONS.items() if budget >= needed * 1e9)


def remember(name: str) -> None:
    folder = hub.locate(name)
    if folder != hub.DEMO_FOLDER and _is_qwen(folder):
        name = full_name(name)
        name = str(folder.resolve()) if user_path(name).is_dir() else name
        with suppress(OSError):  # The chat still works if the home folder is read-only.
            state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            (state_folder() / _LAST_MODEL).write_bytes(os.fsencode(name))


def _local_folder(name: str) -> Path | None:
    return Path(name) if Path(name).is_absolute() else hub.cached_folder(name)


def _is_qwen(folder: Path | None) -> bool:
    try:
        architecture = folder and architecture_of(read_config(folder))
        return bool(architecture and architecture.is_hybrid)
    except QNextError:
        return False


def _wants_drafter(plan: NativePlan, name: str) -> bool:
    if _declined(name).exists() or not plan.has_room:
        return False
    size = hub.download_size(name)
    context = plan.memory.with_weights(int(size * _LOADED_SHARE)).longest_context
    question = f"A drafter can speed this model up. Fetch {name} ({size_text(size)})?"
    fits = context >= useful_context(plan.checkpoint.config.context_length)
    return fits and _wants(name, question)


def _wants(name: str, question: str) -> bool:
    """Asks about a download. A refusal is recorded, so that the question is not asked again."""
    if not (agrees := _agrees(question)):
        _declined(name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _declined(name).touch()
    return agrees


def _declined(name: str) -> Path:
    return state_folder() / "declined" / Path(name).name


def _agrees(question: str) -> bool:
    return typer.confirm(question, default=True, err=True)
