"""Quantized products for a few rows, where MLX's own may read the weights once for each."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import TypedDict

import mlx.core as mx

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.launch import (
    SIMD_WIDTH,
    Launch,
    Operation,
    Threads,
    group_per_row,
    launch_of,
)
from mlx_qnext.kernels.race import fastest
from mlx_qnext.kernels.runners import gpu_backend

MAX_ROWS = 8
_OUTPUT_MULTIPLE = 8
_LONG_ROW = 6144
_MOST_TILES, _TAKE = 4, 2  # Of `matrix_product`.
_LARGE_BYTES = 2**22  # A smaller product takes about as long as its launch.
_CACHE_BYTES = 2**26  # A matrix that stays in the GPU's cache says little about one that does not.
_CHECKED_OUTPUTS = 32
_BYTES_TO_TIME = 2**29


class Packing(TypedDict):
    """How a matrix is quantized, as MLX's keyword arguments."""

    bits: int
    group_size: int
    mode: str


def usual_product(
    x: mx.array, matrix: Sequence[mx.array], packing: Packing, transpose: bool = True
) -> mx.array:
    """MLX's own product of x with a quantized matrix, by default with its transpose."""
    # On CUDA, MLX 0.32.5 takes only some lengths untransposed, and gets rows of one group wrong.
    if (not transpose or matrix[1].shape[-1] == 1) and gpu_backend() == "cuda":
        dense = mx.dequantize(*matrix, **packing)  # type: ignore[arg-type]
        return x @ (dense.swapaxes(-1, -2) if transpose else dense)
    return mx.quantized_matmul(x, *matrix, transpose=transpose, **packing)  # type: ignore[arg-type, misc]


class Products:
    """Runs a kernel of ours only for the row counts at which it was the fastest on this GPU.

    The first large product of each shape is checked and may be timed, so it must not be under a
    trace.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._winners: dict[Hashable, Operation | None] = {}
        self._checked: set[Hashable] = set()

    def __call__(self, x: mx.array, matrix: Sequence[mx.array], packing: Packing) -> mx.array:
        def product(way: Operation | None, x: mx.array) -> mx.array:
            if way is None or way.name in self._kernels.fallbacks:
                return usual_product(x, matrix, packing)
            return self._kernels.run(way, x, matrix[0], matrix[1], matrix[2], packing)[0]

        if not (self._kernels.runner and (ours := _suitable(x, matrix[0], packing))):
            return product(None, x)
        width, size = x.shape[-1], matrix[0].nbytes
        kind = (x.size // width, size > _CACHE_BYTES, len(ours), *packing.values())
        if (kind, width) not in self._checked:
            # A variant is checked on a part of the matrix, which the reference can afford.
            part = [array[:_CHECKED_OUTPUTS] for array in matrix]
            for way in ours:
                if self._winners.get(kind, way) is way:
                    self._kernels.run(way, x, part[0], part[1], part[2], packing)
            self._checked.add((kind, width))
        if kind not in self._winners:
            ways, repeats = [None, *ours], min(max(_BYTES_TO_TIME // size, 1), 32)
            contenders = [partial(product, way) for way in ways]
            self._winners[kind] = ways[fastest(contenders, x, repeats, building=False)]
        return product(self._winners[kind], x)


def _suitable(x: mx.array, packed: mx.array, packing: Packing) -> list[Operation]:
    if (
        x.size > MAX_ROWS * x.shape[-1]
        or packed.nbytes < _LARGE_BYTES
        or packing["mode"] != "affine"
        or packing["bits"] not in (4, 8)
        or len(packed) % _OUTPUT_MULTIPLE
    ):
        return []
    in_tiles = (
        len(packed) % (8 * _MOST_TILES) == 0 and x.shape[-1] % (_TAKE * packing["group_size"]) == 0
    )
    by_matrices = in_tiles and packing["bits"] == 4 and x.dtype.size == 2
    return [FEW_ROW_PRODUCT, MATRIX_PRODUCT] if by_matrices else [FEW_ROW_PRODUCT]


def _reference(
    x: mx.array, packed: mx.array, scales: mx.array, offsets: mx.array, packing: Packing
) -> list[mx.array]:
    """x [..., in] and a matrix [out, in] -> [..., out]."""
    matrix = mx.dequantize(packed, scales.astype(mx.float32), offsets.astype(mx.float32), **packing)
    # Not a matmul, which some GPUs do with ten bits of precision.
    return [(x[..., None, :] * matrix).sum(axis=-1).astype(x.dtype)]


def _few_row_launch(
    x: mx.array, packed: mx.array, scales: mx.array, offsets: mx.array, packing: Packing
) -> Launch:
    width = x.shape[-1]
    rows = x.size // width
    # Apple's GPUs slow down past 24 sums a thread.
    together = 4 if rows <= 6 else 2
    take = 1 if rows > 2 else 2 if width < _LONG_ROW else 4
    return _launch(
        "few_row_product",
        group_per_row(len(packed) // (2 * together), 4 * SIMD_WIDTH),
        (x, packed, scales, offsets),
        BITS=packing["bits"],
        GROUP=packing["group_size"],
        OUTPUTS=together,
        TAKE=take,
    )


def _matrix_launch(
    x: mx.array, packed: mx.array, scales: mx.array, offsets: mx.array, packing: Packing
) -> Launch:
    # A matrix with longer rows has fewer of them, which are shared out more finely.
    tiles, split = (_MOST_TILES, 4) if x.shape[-1] < _LONG_ROW else (2, 8)
    # The base cancels out of the sums, and float16 would show the rounding of a larger one.
    base, bits, place = (128, 0x4300, 0) if x.dtype == mx.bfloat16 else (16, 0x4C00, 6)
    return _launch(
        "matrix_product",
        group_per_row(len(packed) // (8 * tiles), split * SIMD_WIDTH),
        (x, packed, scales, offsets),
        GROUP=packing["group_size"],
        BASE=base,
        BASE_BITS=bits,
        PLACE=place,
        TILES=tiles,
        SPLIT=split,
        TAKE=_TAKE,
    )


def _launch(name: str, threads: Threads, arrays: Sequence[mx.array], **template: int) -> Launch:
    """x must start at a row of its buffer, which keeps it aligned to 16 bytes."""
    x, packed = arrays[:2]
    return launch_of(
        name,
        threads,
        dict(zip(("x", "packed", "scales", "offsets"), arrays, strict=True)),
        {"product": ((*x.shape[:-1], len(packed)), x.dtype)},
        {"T": x.dtype, "WIDTH": x.shape[-1], "ROWS": x.size // x.shape[-1], **template},
    )


FEW_ROW_PRODUCT = Operation("few_row_product", _reference, _few_row_launch)
MATRIX_PRODUCT = Operation("matrix_product", _reference, _matrix_launch)
