"""Chooses the model for a command that was given none."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from mlx_qnext.checkpoint import hub
from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.hub_cache import cached_names
from mlx_qnext.checkpoint.names import conversion_names, full_name, library_folder, short_name
from mlx_qnext.cli.terminal import agrees, note
from mlx_qnext.engine.loading import open_model
from mlx_qnext.engine.memory import USEFUL_CONTEXT
from mlx_qnext.engine.options import ModelOptions
from mlx_qnext.engine.process import machine_memory
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.util.files import state_folder, user_path

_LAST_MODEL = "last-model"
# Largest first, each with the GPU memory in GB that holds it and a long conversation.
SUGGESTIONS = {
    "mlx-community/Qwen3.6-35B-A3B-4bit": 25,
    "mlx-community/Qwen3.5-9B-4bit": 10,
    "mlx-community/Qwen3.5-4B-MLX-4bit": 0,
}


def choose_model(or_demo: bool = True) -> str:
    with suppress(OSError):
        last = os.fsdecode((state_folder() / _LAST_MODEL).read_bytes()).rstrip("\r\n")
        if is_qwen(_local_folder(last)):
            note(f"Using {short_name(last)}, which you used last.")
            return short_name(last)
    conversions = [x for x in conversion_names() if not x.startswith(f"{hub.DEMO}-")]
    for name in (*(str(library_folder() / x) for x in conversions), *cached_names()):
        with suppress(QNextError):  # A model that cannot be opened is passed over.
            if (folder := _local_folder(name)) and is_qwen(folder):
                context = open_model(folder, ModelOptions()).memory.longest_context
                if context >= USEFUL_CONTEXT:
                    note(f"Using {short_name(name)}, which is already downloaded.")
                    return short_name(name)
    name = short_name(suggestion(machine_memory() if gpu_backend() else 0))
    try:
        if not sys.stdin.isatty():
            note(f"No Qwen model is downloaded. `mlx-qnext pull {name}` fetches one.")
        elif agrees(f"Download {name} ({hub.download_size(name) / 1e9:.1f} GB)?"):
            hub.locate(name)
            return name
    except QNextError as error:
        note(str(error))
    if not or_demo:
        raise QNextError("There is no model to run. Name one as MODEL.")
    note("Opening demo instead.")
    return hub.DEMO


def suggestion(budget: int) -> str:
    return next(name for name, needed in SUGGESTIONS.items() if budget >= needed * 1e9)


def remember(name: str) -> None:
    folder = hub.locate(name)
    if folder != hub.DEMO_FOLDER and is_qwen(folder):
        name = full_name(name)
        name = str(folder.resolve()) if user_path(name).is_dir() else name
        with suppress(OSError):  # The chat still works if the home folder is read-only.
            state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            (state_folder() / _LAST_MODEL).write_bytes(os.fsencode(name))


def _local_folder(name: str) -> Path | None:
    return Path(name) if Path(name).is_absolute() else hub.cached_folder(name)


def is_qwen(folder: Path | None) -> bool:
    try:
        architecture = folder and architecture_of(read_config(folder))
        return bool(architecture and architecture.is_hybrid)
    except QNextError:
        return False
