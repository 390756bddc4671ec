"""Quantized matmuls for a few rows, where MLX's own may read the weights once for each row."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import TypedDict

import mlx.core as mx

from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.launch import (
    SIMD_WIDTH,
    Launch,
    Operation,
    Threads,
    group_per_row,
    launch_of,
)

_MAX_ROWS = 8
_OUTPUT_MULTIPLE = 8
_LONG_ROW = 6144  # From this width, the kernels divide their work differently.
_MOST_TILES, _TAKE = 4, 2  # Of `simdgroup_matmul`.
_LARGE_BYTES = 2**22  # A smaller matmul takes about as long as its launch.
_CACHE_BYTES = 2**26  # A matrix that fits in the GPU's cache is timed apart from larger ones.
_CHECKED_OUTPUTS = 32
_BYTES_TO_TIME = 2**29


class QuantConfig(TypedDict):
    """How a matrix is quantized, as MLX's keyword arguments."""

    bits: int
    group_size: int
    mode: str


def mlx_matmul(
    x: mx.array, matrix: Sequence[mx.array], quant: QuantConfig, transpose: bool = True
) -> mx.array:
    """MLX's own matmul of x with a quantized matrix, by default with its transpose."""
    # On CUDA, MLX 0.32.5 refuses some batched shapes, and gets rows of a single group wrong.
    if (matrix[0].ndim > 2 or matrix[1].shape[-1] == 1) and gpu_backend() == "cuda":
        dense = mx.dequantize(*matrix, **quant)  # type: ignore[arg-type]
        return x @ (dense.swapaxes(-1, -2) if transpose else dense)
    return mx.quantized_matmul(x, *matrix, transpose=transpose, **quant)  # type: ignore[arg-type, misc]


class QuantizedMatmul:
    """Multiplies by a quantized matrix with whichever is fastest here: MLX's kernel or one of ours.

    The first large matmul of each shape is checked and may be timed, so it must not be traced.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._winners: dict[Hashable, Operation | None] = {}  # None stands for MLX's kernel.
        self._checked: set[Hashable] = set()

    def __call__(self, x: mx.array, matrix: Sequence[mx.array], quant: QuantConfig) -> mx.array:
        def matmul(kernel: Operation[...] | None, x: mx.array) -> mx.array:
            if kernel is None or kernel.name in self._kernels.fallbacks:
                return mlx_matmul(x, matrix, quant)
            return self._kernels.run(kernel, x, matrix, quant)[0]

        if not (self._kernels.runner and (ours := _suitable(x, matrix[0], quant))):
            return matmul(None, x)
        width, size = x.shape[-1], matrix[0].nbytes
        kind = (x.size // width, size > _CACHE_BYTES, len(ours), *quant.values())
        if (kind, width) not in self._checked:
            # The reference is too slow for a whole matrix, so the check uses its first rows.
            part, skipped = [x[:_CHECKED_OUTPUTS] for x in matrix], self._kernels.skipped_checks
            for kernel in ours:
                if self._winners.get(kind, kernel) is kernel:
                    self._kernels.run(kernel, x, part, quant)
            if self._kernels.skipped_checks > skipped:
                return matmul(None, x)
            self._checked.add((kind, width))
        if kind not in self._winners:
            choices = {"mlx": None} | {kernel.name: kernel for kernel in ours}
            repeats = min(max(_BYTES_TO_TIME // size, 1), 32)
            calls = {name: [partial(matmul, each)] * repeats for name, each in choices.items()}
            self._winners[kind] = choices[self._kernels.tuner.fastest(str(kind), x, lambda: calls)]
        return matmul(self._winners[kind], x)


def _suitable(x: mx.array, packed: mx.array, quant: QuantConfig) -> list[Operation[...]]:
    if (
        x.size > _MAX_ROWS * x.shape[-1]
        or packed.nbytes < _LARGE_BYTES
        or quant["mode"] != "affine"
        or quant["bits"] not in (4, 8)
        or len(packed) % _OUTPUT_MULTIPLE
    ):
        return []
    in_tiles = not (len(packed) % (8 * _MOST_TILES) or x.shape[-1] % (_TAKE * quant["group_size"]))
    by_simdgroups = in_tiles and quant["bits"] == 4 and x.dtype.size == 2
    return [FEW_ROW_MATMUL, SIMDGROUP_MATMUL] if by_simdgroups else [FEW_ROW_MATMUL]


def _reference(x: mx.array, matrix: Sequence[mx.array], quant: QuantConfig) -> list[mx.array]:
    """x [..., in] and a matrix [out, in] -> [..., out]."""
    packed, scales, offsets = matrix
    dense = mx.dequantize(packed, scales.astype(mx.float32), offsets.astype(mx.float32), **quant)
    # This avoids `@`, which some GPUs compute with only ten bits of precision.
    return [(x[..., None, :] * dense).sum(axis=-1).astype(x.dtype)]


def _few_row_launch(x: mx.array, matrix: Sequence[mx.array], quant: QuantConfig) -> Launch:
    width = x.shape[-1]
    rows = x.size // width
    # Apple's GPUs slow down past 24 sums a thread.
    together = 4 if rows <= 6 else 2
    take = 1 if rows > 2 else 2 if width < _LONG_ROW else 4
    return _launch(
        "few_row_matmul",
        group_per_row(len(matrix[0]) // (2 * together), 4 * SIMD_WIDTH),
        (x, *matrix),
        BITS=quant["bits"],
        GROUP=quant["group_size"],
        OUTPUTS=together,
        TAKE=take,
    )


def _simdgroup_launch(x: mx.array, matrix: Sequence[mx.array], quant: QuantConfig) -> Launch:
    # A matrix with long rows has few of them, so smaller tiles are needed to fill the GPU.
    tiles, split = (_MOST_TILES, 4) if x.shape[-1] < _LONG_ROW else (2, 8)
    # The base cancels out of the sums, and float16 would show the rounding of a larger one.
    base, bits, place = (128, 0x4300, 0) if x.dtype == mx.bfloat16 else (16, 0x4C00, 6)
    return _launch(
        "simdgroup_matmul",
        group_per_row(len(matrix[0]) // (8 * tiles), split * SIMD_WIDTH),
        (x, *matrix),
        GROUP=quant["group_size"],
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
        {"y": ((*x.shape[:-1], len(packed)), x.dtype)},
        {"T": x.dtype, "WIDTH": x.shape[-1], "ROWS": x.size // x.shape[-1], **template},
    )


FEW_ROW_MATMUL = Operation("few_row_matmul", _reference, _few_row_launch)
SIMDGROUP_MATMUL = Operation("simdgroup_matmul", _reference, _simdgroup_launch)
