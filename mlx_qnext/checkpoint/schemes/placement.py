"""Decides which quantized matrices stay packed in one of MLX's layouts, and which are expanded."""

import re
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Protocol

import mlx.core as mx

from mlx_qnext.checkpoint.stored import Stored
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.checkpoint.weights import Mismatch

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_VISION = re.compile(r"(^|\.)(visual|vision_tower)\.")


class QuantizedMatrix(Protocol):
    @property
    def dtype(self) -> mx.Dtype:
        """The type that it is expanded to."""

    @property
    def layout(self) -> Hashable | None:
        """Equal for matrices that can be stacked while packed. None if MLX cannot hold it."""

    def packed(self) -> dict[str, Stored]:
        """Its tensors in MLX's layout, by the last part of their names."""

    def dense(self, dtype: mx.Dtype) -> Stored: ...


def place(matrices: Mapping[str, QuantizedMatrix], tensors: StoredTensors) -> None:
    """Add each module's matrix to `tensors`: packed if MLX can hold it, and otherwise dense."""
    plain = {_EXPERT_NUMBER.sub("", name): x.dtype for name, x in tensors.items()}
    stacks: dict[str, dict[str, QuantizedMatrix]] = defaultdict(dict)
    for module, matrix in matrices.items():
        if f"{module}.weight" in tensors:
            raise Mismatch(f"{module} is stored both quantized and plain")
        stacks[_EXPERT_NUMBER.sub("", f"{module}.weight")][module] = matrix

    expanded = []
    for key, stack in stacks.items():
        layouts = {matrix.layout for matrix in stack.values()}
        # Experts are stacked, so they must be alike. A vision tower is kept as dense tensors.
        is_alike = len(layouts) == 1 and None not in layouts and key not in plain
        dtype = plain.get(key, next(iter(stack.values())).dtype)
        for module, matrix in stack.items():
            if is_alike and not _VISION.search(key):
                tensors |= {f"{module}.{part}": x for part, x in matrix.packed().items()}
            else:
                tensors[f"{module}.weight"] = matrix.dense(dtype)
                expanded.append(module)
    if expanded:
        warnings.warn(
            f"{len(expanded)} quantized matrices, such as {expanded[0]}, are in an order or in "
            "groups that MLX cannot keep packed. They are expanded, and take more memory.",
            stacklevel=2,
        )
