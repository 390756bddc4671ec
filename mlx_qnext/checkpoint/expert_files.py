"""Routed experts that stay in their files, and are read one at a time."""

import math
import os
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.stored import FLOATS, Stored
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.errors import ModelError, QNextError
from mlx_qnext.kernels.product import Packing
from mlx_qnext.kernels.runners import gpu_backend

_MATRICES = ("gate_proj", "up_proj", "down_proj")


class WeightFile:
    """It stays open, so it stays readable if the folder is moved or replaced."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._data = 8 + int.from_bytes(os.pread(self._descriptor, 8, 0), "little")

    def read(self, offset: int, into: memoryview) -> None:
        try:
            while into and (count := os.preadv(self._descriptor, [into], self._data + offset)):
                offset, into = offset + count, into[count:]
        except OSError as error:
            raise ModelError(
                f"Cannot read {self._path}: {error.strerror}. Check the disk."
            ) from None
        if into:
            raise ModelError(f"{self._path} has been cut short. Convert or download it again.")


@dataclass(frozen=True)
class Part:
    """One array [E, out, width] of a matrix, which is `stored` in one type and runs in `dtype`."""

    file: WeightFile
    offset: int
    shape: tuple[int, ...]
    stored: mx.Dtype
    dtype: mx.Dtype

    @property
    def elements(self) -> int:
        """Of one expert."""
        return math.prod(self.shape[1:])

    def read_bytes(self, offset: int, into: memoryview) -> None:
        self.file.read(self.offset + offset, into)

    def read(self, expert: int, into: memoryview) -> None:
        size = self.elements * self.stored.size
        if self.stored == self.dtype:
            return self.read_bytes(expert * size, into)
        self.read_bytes(expert * size, raw := memoryview(bytearray(size)))
        into[:] = _converted(raw, self.stored, self.dtype).tobytes()


@dataclass(frozen=True)
class Matrix:
    name: str
    parts: tuple[Part, ...]
    packing: Packing | None


class ExpertFiles:
    """`groups` has the layers whose experts are laid out alike: each layer's gate, up and down."""

    def __init__(self, weights: Weights, dtype: mx.Dtype) -> None:
        """Raises if they cannot be read from where they are. It takes nothing from `weights`."""
        self._files: dict[Path, WeightFile] = {}
        groups: dict[str, dict[str, list[Matrix]]] = defaultdict(dict)
        for name in weights:
            if (layer := name.removesuffix(".mlp.switch_mlp.down_proj.weight")) != name:
                names = (f"{layer}.mlp.switch_mlp.{matrix}.weight" for matrix in _MATRICES)
                matrices = [self._matrix(weights, each, dtype) for each in names]
                layout = [(m.packing, [(p.shape, p.dtype) for p in m.parts]) for m in matrices]
                groups[repr(layout)][layer] = matrices
        self.groups = list(groups.values())

    @property
    def least_bytes(self) -> int:
        """A prefill may need all of one layer's experts."""
        return sum(layer_bytes(group) for group in self.groups)

    @property
    def nbytes(self) -> int:
        return sum(len(group) * layer_bytes(group) for group in self.groups)

    def _matrix(self, weights: Weights, name: str, dtype: mx.Dtype) -> Matrix:
        weight = weights[name]
        if weight.low_rank:
            raise QNextError(
                "Experts can be read from disk once `convert --adapter` has baked it in."
            )
        if weight.packing is None and gpu_backend() is None:
            dtype = mx.float32  # The only type in which a CPU runs unquantized experts.
        return Matrix(name, tuple(self._part(x, dtype) for x in weight.parts), weight.packing)

    def _part(self, tensor: Stored, dtype: mx.Dtype) -> Part:
        if tensor.place is None:
            raise QNextError("Experts can be read from disk once `convert` has laid them out.")
        if (path := tensor.place[0]()) not in self._files:
            self._files[path] = WeightFile(path)
        running = dtype if tensor.dtype in FLOATS else tensor.dtype
        return Part(self._files[path], tensor.place[1], tensor.shape, tensor.dtype, running)


def layer_bytes(group: dict[str, list[Matrix]]) -> int:
    parts = (part for matrix in next(iter(group.values())) for part in matrix.parts)
    return sum(math.prod(part.shape) * part.dtype.size for part in parts)


def _converted(raw: memoryview, stored: mx.Dtype, dtype: mx.Dtype) -> np.ndarray:
    """In NumPy, because the threads that read do no MLX work. It has no bfloat16."""
    if stored == mx.bfloat16:
        values = (np.frombuffer(raw, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(raw, f"f{stored.size}").astype(np.float32)
    if dtype != mx.bfloat16:
        return values.astype(f"f{dtype.size}")
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # To nearest, ties to even.
