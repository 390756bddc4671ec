"""Calibration's finished steps, kept on disk for the writer, and for a conversion that resumes."""

from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from mlx_qnext.checkpoint.tensors import (
    StoredTensors,
    Tensors,
    allow_open_files,
    bytes_of,
    lay_out,
    open_file,
)
from mlx_qnext.util.files import write_private

_VERSION = 1
_OPEN_FILES = 1024  # A lazy array keeps its file open, and each step has one.


class Journal:
    """Each step leaves its results. The last one also leaves the state that the next starts from.

    `done` counts the finished steps.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self.done, step = folder, 0, 0
        while self._path("results", step).exists():
            if self._path("state", step).exists():
                self.done = step + 1
            step += 1

    def add(self, results: Tensors, state: Tensors) -> None:
        for kind, tensors in (("results", results), ("state", state)):
            write_private(self._path(kind, self.done), _file_parts(tensors))
        self._path("state", self.done - 1).unlink(missing_ok=True)
        self.done += 1

    def state(self) -> Tensors:
        state = {n: x.array for n, x in open_file(self._path("state", self.done - 1)).items()}
        mx.eval(state)
        return state

    def results(self) -> StoredTensors:
        allow_open_files(_OPEN_FILES)
        files = (open_file(self._path("results", step)) for step in range(self.done))
        return {name: tensor for file in files for name, tensor in file.items()}

    def _path(self, kind: str, step: int) -> Path:
        return self._folder / f"v{_VERSION}-{kind}-{step}.safetensors"


def _file_parts(tensors: Tensors) -> Iterator[bytes | memoryview]:
    """Experts go one at a time, because MLX cannot view more than 2 GB as a run of bytes."""
    yield lay_out({name: (x.shape, x.dtype) for name, x in tensors.items()}, {"format": "mlx"})[0]
    for array in tensors.values():
        yield from map(bytes_of, array if array.ndim > 2 else [array])
