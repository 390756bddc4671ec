"""Routed experts that stay in their files, and are read one at a time."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_qnext.checkpoint.stored import FLOATS, Stored
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.offload.readers import WeightFile

_MATRICES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Part:
    """One array [E, out, width] of a matrix. Its type is `stored` on disk and `dtype` in memory."""

    file: WeightFile
    offset: int
    shape: tuple[int, ...]
    stored: mx.Dtype
    dtype: mx.Dtype

    @cached_property
    def size(self) -> int:
        """One expert's bytes in memory."""
        return math.prod(self.shape[1:]) * self.dtype.size

    @cached_property
    def stored_size(self) -> int:
        return math.prod(self.shape[1:]) * self.stored.size

    def read(self, offset: int, into: memoryview) -> None:
        self.file.read(self.offset + offset, into)

    def converted(self, raw: memoryview) -> bytes:
        """Converts to `dtype` on the host, which is cheaper than a round trip to the GPU."""
        if self.stored == mx.bfloat16:
            values = (np.frombuffer(raw, np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(raw, f"f{self.stored.size}").astype(np.float32)
        if self.dtype != mx.bfloat16:
            return values.astype(f"f{self.dtype.size}").tobytes()
        bits = values.view(np.uint32)  # Rounded to the nearest, and ties to even.
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()


@dataclass(frozen=True)
class Matrix:
    name: str
    parts: tuple[Part, ...]
    quant: QuantConfig | None


# The gate, up and down matrices of layers whose experts are laid out alike, by module name.
Group = dict[str, list[Matrix]]


class ExpertFiles:
    def __init__(self, weights: Weights, dtype: mx.Dtype) -> None:
        """Raises if the experts cannot be read from their files. `weights` is left unchanged."""
        self._files: dict[Path, WeightFile] = {}
        groups: dict[str, Group] = defaultdict(dict)
        for name in weights:
            layer = name.removesuffix(".down_proj.weight")
            if layer != name and weights.table[name].offloadable:
                names = (f"{layer}.{matrix}.weight" for matrix in _MATRICES)
                matrices = [self._matrix(weights, each, dtype) for each in names]
                layout = [(m.quant, [(p.shape, p.dtype) for p in m.parts]) for m in matrices]
                groups[repr(layout)][layer] = matrices
        self.groups = list(groups.values())
        self.matrices = [x for group in self.groups for layer in group.values() for x in layer]

    @property
    def least_bytes(self) -> int:
        """The smallest cache: a prefill may need all of one layer's experts at once."""
        return sum(layer_bytes(group) for group in self.groups)

    @property
    def nbytes(self) -> int:
        return sum(len(group) * layer_bytes(group) for group in self.groups)

    def _matrix(self, weights: Weights, name: str, dtype: mx.Dtype) -> Matrix:
        weight = weights[name]
        if weight.lora:
            raise QNextError(
                "Experts can be read from disk once `convert --adapter` has baked it in."
            )
        dtype = weight.running_type(dtype)
        return Matrix(name, tuple(self._part(x, dtype) for x in weight.parts), weight.quant)

    def _part(self, tensor: Stored, dtype: mx.Dtype) -> Part:
        if tensor.place is None:
            raise QNextError("Experts can be read from disk once `convert` has laid them out.")
        if (path := tensor.place[0]()) not in self._files:
            self._files[path] = WeightFile(path)
        running = dtype if tensor.dtype in FLOATS else tensor.dtype
        file = self._files[path]
        return Part(file, file.data_start + tensor.place[1], tensor.shape, tensor.dtype, running)


def layer_bytes(group: Group) -> int:
    return sum(part.shape[0] * part.size for part in parts_of(next(iter(group.values()))))


def parts_of(matrices: list[Matrix]) -> list[Part]:
    return [part for matrix in matrices for part in matrix.parts]
