"""A model that has been found: its folder, its config, and a way to open its weights."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlx_qnext.checkpoint.config import Settings, read_config
from mlx_qnext.checkpoint.hub import locate
from mlx_qnext.checkpoint.names import full_name
from mlx_qnext.checkpoint.preflight import Role, check_role
from mlx_qnext.checkpoint.tensors import StoredTensors, open_stored, weight_files
from mlx_qnext.errors import ModelError
from mlx_qnext.util.files import user_path


@dataclass(frozen=True)
class Source:
    """`name` finds the model from any working directory. `tensors` reopens its weights lazily."""

    name: str
    folder: Path
    settings: Settings
    tensors: Callable[[], StoredTensors]

    @classmethod
    def find(cls, model: str | os.PathLike[str], role: Role = "model") -> "Source":
        settings = read_config(folder := locate(model, role))
        check_role(model, settings, role)
        model = full_name(model) if isinstance(model, str) else model
        name = str(folder.resolve() if folder == user_path(model) else model)
        stamps = {file: _stamp(file) for file in weight_files(folder.resolve())}
        return cls(name, folder.absolute(), settings, partial(_reopen, folder.resolve(), stamps))


def _reopen(folder: Path, stamps: dict[Path, tuple[int, ...]]) -> StoredTensors:
    with suppress(OSError):
        if all(_stamp(file) == stamp for file, stamp in stamps.items()):
            return open_stored(folder)
    raise ModelError(f"The files in {folder} have changed or gone. Load the model again.")


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
