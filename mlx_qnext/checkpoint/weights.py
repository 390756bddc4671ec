"""A checkpoint's tensors, checked against the shapes that its config calls for."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx

from mlx_qnext.checkpoint.shapes import Shapes, is_matrix
from mlx_qnext.checkpoint.stored import FLOATS, Stored, runs_within
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.product import Packing
from mlx_qnext.kernels.runners import gpu_backend
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.low_rank import LowRank

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
PACKED_SUFFIXES = ("weight", "scales", "biases")
FLOAT_MODES = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8"}
# The matrices of one module that read the same input, and that the loader merges.
_MERGED = re.compile(r"\.([qkv]_proj|in_proj_\w+|(gate|up)_proj|(shared_expert_)?gate)\.weight$")
_REMEDY = "The files and config.json do not belong together; download or convert the model again."


@dataclass(frozen=True)
class Weight:
    """Any tensor; if it is quantized, in the parts that `Linear` has."""

    parts: tuple[Stored, ...]
    packing: Packing | None = None
    low_rank: LowRank | None = None

    @cached_property
    def arrays(self) -> tuple[mx.array, ...]:
        return tuple(part.array for part in self.parts)

    def running_type(self, dtype: mx.Dtype) -> mx.Dtype:
        """In a model of `dtype`. A CPU runs unquantized experts only in float32."""
        plain_experts = self.packing is None and len(self.parts[0].shape) == 3
        return mx.float32 if plain_experts and gpu_backend() is None else dtype

    def whole(self) -> Linear:
        return Linear(self.arrays, self.packing, low_rank=self.low_rank)

    def rows(self, start: int, stop: int) -> Linear:
        """An adapted block comes merged, in float32: its rows may be of several experts."""
        block = Linear(tuple(part.rows(start, stop) for part in self.parts), self.packing)
        if self.low_rank is None:
            return block
        down, up = (x.reshape(-1, *x.shape[-2:]) for x in self.low_rank.arrays)
        runs = runs_within(up.shape[1], start, stop)
        return Linear((block.dense() + mx.concatenate([up[n, a:b] @ down[n] for n, a, b in runs]),))


class Weights:
    """Takes over `tensors`, and gives each up once, so that a merged copy is the only copy."""

    def __init__(self, tensors: StoredTensors, shapes: Shapes) -> None:
        self._stored = {name: _take(tensors, name, shape) for name, shape in shapes.items()}
        self.parameters = sum(map(math.prod, shapes.values()))
        # The type that most of the checkpoint's own floating-point values have.
        parts = [part for held in self._stored.values() for part in held.parts]
        self.dtype = max(FLOATS, key=lambda dtype: sum(x.size for x in parts if x.dtype == dtype))
        if tensors:
            raise QNextError(
                f"The checkpoint has {len(tensors)} tensors that its config does not call for, "
                f"such as {min(tensors)}. {_REMEDY}"
            )

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._stored))

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Weight:
        return self._stored[name]

    def put(self, name: str, weight: Weight) -> None:
        self._stored[name] = weight

    def pop(self, name: str) -> Weight:
        return self._stored.pop(name)

    def arrays(self, prefix: str = "") -> list[mx.array]:
        under = [held for name, held in self._stored.items() if name.startswith(prefix)]
        factors = [x for held in under if held.low_rank for x in held.low_rank.arrays]
        return [x for held in under for x in held.arrays] + factors

    def is_packed(self, name: str) -> bool:
        return self._stored[name].packing is not None

    def sizes(self) -> dict[str, int]:
        """Each tensor's bytes, with its scales."""
        return {name: sum(x.nbytes for x in held.parts) for name, held in self._stored.items()}

    def loaded_size(self, dtype: mx.Dtype) -> int:
        """The bytes that they take with `dtype` as the model's type."""
        return self._adapter_size() + sum(
            x.size * held.running_type(dtype).size if x.dtype in FLOATS else x.nbytes
            for held in self._stored.values()
            for x in held.parts
        )

    def _adapter_size(self) -> int:
        """Merged matrices have one pair, with all of their rows and the sum of their ranks."""
        merged = defaultdict(list)
        for name, held in self._stored.items():
            merged[_MERGED.sub("", name)].append(held)
        size = 0
        for members in merged.values():
            downs = {id(x.low_rank.down): x.low_rank.down for x in members if x.low_rank}
            rows = sum(x.parts[0].height for x in members)
            size += sum(x.nbytes + rows * x.shape[-2] * x.itemsize for x in downs.values())
        return size


def _take(tensors: StoredTensors, name: str, shape: tuple[int, ...]) -> Weight:
    if name not in tensors:
        raise QNextError(f"The checkpoint lacks the tensor {name}. {_REMEDY}")
    stem = name.removesuffix("weight")
    if is_matrix(name, shape) and f"{stem}scales" in tensors:
        parts = tuple(tensors.pop(stem + s) for s in PACKED_SUFFIXES if stem + s in tensors)
        return Weight(parts, _packing(name, shape, parts))
    tensor = tensors.pop(name)
    if tensor.dtype not in FLOATS:
        raise QNextError(f"The tensor {name} is quantized, and its scales are missing. {_REMEDY}")
    if tensor.shape != shape:
        raise QNextError(f"The tensor {name} has shape {tensor.shape}, not {shape}. {_REMEDY}")
    return Weight((tensor,))


def _packing(name: str, shape: tuple[int, ...], arrays: tuple[Stored, ...]) -> Packing:
    """The shapes settle a matrix's width and group, whatever names the config's table uses."""
    packed, scales, *offsets = arrays
    fits = packed.dtype == mx.uint32 and all(x.shape[:-1] == shape[:-1] and x.size for x in arrays)
    if fits and packed.shape[-1] * 32 % shape[-1] == 0 and shape[-1] % scales.shape[-1] == 0:
        bits, group_size = packed.shape[-1] * 32 // shape[-1], shape[-1] // scales.shape[-1]
        if scales.dtype == mx.uint8 and not offsets and (bits, group_size) in FLOAT_MODES:
            return Packing(bits=bits, group_size=group_size, mode=FLOAT_MODES[bits, group_size])
        affine = scales.dtype in FLOATS and [x.shape for x in offsets] == [scales.shape]
        if affine and bits in AFFINE_BITS and group_size in GROUP_SIZES:
            return Packing(bits=bits, group_size=group_size, mode="affine")
    found = ", ".join(str(array.shape) for array in arrays)
    raise QNextError(f"The quantized tensor {name} ({found}) cannot be a {shape} matrix. {_REMEDY}")
