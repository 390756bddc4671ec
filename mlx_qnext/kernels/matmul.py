"""Quantized matmuls for a few rows, where MLX's own may read the weights once for each row."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypedDict

import mlx.core as mx

from mlx_qnext.kernels.autotune import Contender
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

# A packed matrix, its scales and its offsets.
Matrix = Sequence[mx.array]
_Multiply = Callable[[mx.array, Matrix], mx.array]

_BUCKETS = (1, 2, 4, 8, 16, 32, 64)  # Each stands for the row counts above the one before it.
_FEW_ROWS = 8
_OUTPUT_MULTIPLE = 8
_LONG_ROW = 6144  # From this width, `few_row_matmul` reads longer runs.
_LARGE_BYTES = 2**22  # A smaller matrix takes about as long as its launch, for a few rows.
_SMALL_BYTES = 2**17  # And a smaller one still does so for every bucket.
_CHECKED_OUTPUTS = 64
_TIMED_OUTPUTS = 2**16  # An LM head is timed in slices, so a shortlist of it needs no timing.
_MOST_CALLS = 32


class QuantConfig(TypedDict):
    """How a matrix is quantized, as MLX's keyword arguments."""

    bits: int
    group_size: int
    mode: str


def mlx_matmul(x: mx.array, matrix: Sequence[mx.array], quant: QuantConfig) -> mx.array:
    """MLX's own matmul of x with a quantized matrix's transpose."""
    # On CUDA, MLX 0.32.5 refuses some batched shapes, and gets rows of a single group wrong.
    if (matrix[0].ndim > 2 or matrix[1].shape[-1] == 1) and gpu_backend() == "cuda":
        return x @ mx.dequantize(*matrix, **quant).swapaxes(-1, -2)  # type: ignore[arg-type]
    return mx.quantized_matmul(x, *matrix, **quant)  # type: ignore[arg-type]


def has_kernels(quant: QuantConfig) -> bool:
    return quant["mode"] == "affine" and quant["bits"] in (4, 8)


def sample(shape: Sequence[int], dtype: mx.Dtype, seed: int = 0) -> mx.array:
    """Inputs for checking and timing kernels, which leave MLX's own random state alone."""
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


class Tiling(NamedTuple):
    """How `simdgroup_matmul` divides its work. Its source explains each number."""

    blocks: int
    tiles: int
    split: int
    take: int


class _Kind(NamedTuple):
    """What the speed of a matmul depends on, besides its rows."""

    outputs: int
    width: int
    bits: int
    group_size: int
    dtype: str

    @classmethod
    def of(cls, matrix: Matrix, quant: QuantConfig) -> "_Kind":
        (outputs, groups), size = matrix[1].shape, quant["group_size"]
        if outputs > _TIMED_OUTPUTS:
            outputs = _TIMED_OUTPUTS + outputs % _OUTPUT_MULTIPLE
        return cls(outputs, groups * size, quant["bits"], size, str(matrix[1].dtype))

    @property
    def nbytes(self) -> int:
        return self.outputs * self.width * self.bits // 8

    @property
    def quant(self) -> QuantConfig:
        return QuantConfig(bits=self.bits, group_size=self.group_size, mode="affine")

    def tiling(self, rows: int, registers: int) -> Tiling:
        """More tiles read x fewer times, but leave fewer threadgroups and need more registers."""
        blocks, split = math.ceil(rows / 8), 4 if self.outputs >= 8192 else 8
        is_roomy = registers > 128 and self.bits * self.group_size <= 4 * 64
        if not is_roomy:
            most_blocks = 2 if self.group_size <= 64 else 1
            return Tiling(min(blocks, most_blocks), 4 if self.outputs >= 4096 else 2, split, 1)
        if self.outputs < 4096:
            return Tiling(min(blocks, 2), 2, split, 2)
        if blocks == 1:
            return Tiling(1, 4, split, 2)
        return Tiling(min(blocks, 4), 6, split, 2 if blocks == 2 and split == 8 else 1)


class QuantizedMatmul:
    """Multiplies by a quantized matrix with whichever is fastest here: MLX's kernel or one of ours.

    `warm_up` settles that for the matrices given to `expect`. The first matmul with any other kind
    of matrix is checked and may be timed, so it must not be traced.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._expected: dict[_Kind, list[Matrix]] = defaultdict(list)
        self._winners: dict[tuple[_Kind, int], _Multiply] = {}

    def __call__(self, x: mx.array, matrix: Matrix, quant: QuantConfig) -> mx.array:
        rows = x.size // x.shape[-1]
        if self._serves(matrix, quant) and 0 < rows <= _BUCKETS[-1] and x.dtype == matrix[1].dtype:
            return self._winner(_Kind.of(matrix, quant), _bucket(rows), [matrix])(x, matrix)
        return mlx_matmul(x, matrix, quant)

    def expect(self, matrix: Matrix, quant: QuantConfig) -> None:
        if self._serves(matrix, quant):
            self._expected[_Kind.of(matrix, quant)].append(matrix)

    def warm_up(self) -> None:
        while self._expected:
            kind, matrices = self._expected.popitem()
            for rows in _BUCKETS:
                self._winner(kind, rows, matrices)

    def _serves(self, matrix: Matrix, quant: QuantConfig) -> bool:
        return bool(self._kernels.runner) and has_kernels(quant) and matrix[0].ndim == 2

    def _winner(self, kind: _Kind, rows: int, matrices: list[Matrix]) -> _Multiply:
        if (kind, rows) not in self._winners:
            self._winners[kind, rows] = self._choose(kind, rows, matrices)
        return self._winners[kind, rows]

    def _choose(self, kind: _Kind, rows: int, matrices: list[Matrix]) -> _Multiply:
        kernels, dtype = self._kernels, matrices[0][1].dtype
        usual = partial(mlx_matmul, quant=kind.quant)
        if not (ours := self._suitable(kind, rows, dtype)):
            return usual
        x = sample((rows, kind.width), dtype)

        def passes_check(name: str) -> bool:
            # The reference is too slow for a whole matrix, so the check uses its first rows.
            skipped = kernels.skipped_checks
            ours[name](x, [array[:_CHECKED_OUTPUTS] for array in matrices[0]])
            return kernels.skipped_checks == skipped and name not in kernels.fallbacks

        def contenders() -> dict[str, Contender]:
            # With many rows, arithmetic sets the pace and each matrix takes longer.
            timed = _in_turn(kind, matrices, kernels.chip.bytes_to_time // math.ceil(rows / 16))
            ways = {"mlx": usual} | {name: way for name, way in ours.items() if passes_check(name)}
            return {
                name: [partial(way, matrix=matrix) for matrix in timed]
                for name, way in ways.items()
            }

        job = " ".join(["matmul", f"rows={rows}", *map("{}={}".format, kind._fields, kind)])
        winner = kernels.tuner.fastest(job, x, contenders)
        return ours[winner] if winner in ours and passes_check(winner) else usual

    def _suitable(self, kind: _Kind, rows: int, dtype: mx.Dtype) -> dict[str, partial[mx.array]]:
        if kind.nbytes < (_LARGE_BYTES if rows <= _FEW_ROWS else _SMALL_BYTES):
            return {}
        chip, ours = self._kernels.chip, {}
        in_tiles = kind.outputs >= _CHECKED_OUTPUTS and kind.width % (2 * kind.group_size) == 0
        has_tiles = in_tiles and dtype.size == 2
        # At eight rows the tiles are full, and the other kernel is not worth compiling.
        is_few = rows < _FEW_ROWS or (rows == _FEW_ROWS and not has_tiles)
        if is_few and kind.outputs % _OUTPUT_MULTIPLE == 0:
            ours[FEW_ROW_MATMUL.name] = partial(_run, self._kernels, FEW_ROW_MATMUL, [], kind.quant)
        if has_tiles and rows >= chip.fewest_rows_for_tiles:
            tiling = kind.tiling(rows, chip.registers)
            ours[SIMDGROUP_MATMUL.name] = partial(
                _run, self._kernels, SIMDGROUP_MATMUL, [tiling], kind.quant
            )
        return ours


def _run(
    kernels: Kernels,
    kernel: Operation[...],
    settings: list[Tiling],
    quant: QuantConfig,
    x: mx.array,
    matrix: Matrix,
) -> mx.array:
    if kernel.name in kernels.fallbacks:
        return mlx_matmul(x, matrix, quant)
    return kernels.run(kernel, x, matrix, quant, *settings)[0]


def _bucket(rows: int) -> int:
    return next(most for most in _BUCKETS if rows <= most)


def _in_turn(kind: _Kind, matrices: list[Matrix], nbytes: int) -> list[Matrix]:
    """The layers' matrices one after another, until they hold about `nbytes`."""
    pieces = [
        [array[start : start + kind.outputs] for array in matrix]
        for matrix in matrices
        for start in range(0, len(matrix[0]) - kind.outputs + 1, kind.outputs)
    ]
    calls = min(math.ceil(nbytes / kind.nbytes), _MOST_CALLS)
    return [pieces[n % len(pieces)] for n in range(calls)]


def exact_matrix(matrix: Matrix, quant: QuantConfig) -> mx.array:
    """Dequantized in float32."""
    packed, scales, offsets = matrix
    return mx.dequantize(packed, scales.astype(mx.float32), offsets.astype(mx.float32), **quant)


def exact_matmul(x: mx.array, matrix: Matrix, quant: QuantConfig) -> mx.array:
    """x [..., in] and a matrix [..., out, in] -> float32 [..., out]."""
    # This avoids `@`, which some GPUs compute with only ten bits of precision.
    return (x[..., None, :] * exact_matrix(matrix, quant)).sum(axis=-1)


def _reference(x: mx.array, matrix: Matrix, quant: QuantConfig) -> list[mx.array]:
    return [exact_matmul(x, matrix, quant).astype(x.dtype)]


def _few_row_launch(x: mx.array, matrix: Matrix, quant: QuantConfig) -> Launch:
    width = x.shape[-1]
    rows = _bucket(x.size // width)
    # Apple's GPUs slow down past 24 sums a thread.
    together = 4 if rows <= 4 else 2
    return _launch(
        "few_row_matmul",
        group_per_row(len(matrix[0]) // (2 * together), 4 * SIMD_WIDTH),
        (x, *matrix),
        quant,
        ROWS=rows,
        OUTPUTS=together,
        TAKE=1 if rows > 2 else 2 if width < _LONG_ROW else 4,
    )


def _simdgroup_reference(
    x: mx.array, matrix: Matrix, quant: QuantConfig, tiling: Tiling
) -> list[mx.array]:
    return _reference(x, matrix, quant)


def _simdgroup_launch(x: mx.array, matrix: Matrix, quant: QuantConfig, tiling: Tiling) -> Launch:
    rows, (blocks, tiles, split, take) = x.size // x.shape[-1], tiling
    if len(matrix[0]) < 8 * tiles:
        raise ValueError(f"it needs a matrix of at least {8 * tiles} rows")
    # The base cancels out of the sums, and float16 would show the rounding of a larger one.
    base, bits, mantissa, place = (
        (128, 0x4300, 7, 0) if x.dtype == mx.bfloat16 else (16, 0x4C00, 10, 6)
    )
    size, groups = split * SIMD_WIDTH, math.ceil(len(matrix[0]) / (8 * tiles))
    return _launch(
        "simdgroup_matmul",
        Threads((size * math.ceil(rows / (8 * blocks)), groups, 1), (size, 1, 1)),
        (x, *matrix),
        quant,
        BASE=base,
        BASE_BITS=bits,
        MANTISSA=mantissa,
        PLACE=place,
        BLOCKS=blocks,
        TILES=tiles,
        SPLIT=split,
        TAKE=take,
    )


def _launch(
    name: str, threads: Threads, arrays: Sequence[mx.array], quant: QuantConfig, **template: int
) -> Launch:
    """x must start at a row of its buffer, which keeps it aligned to 16 bytes."""
    x, packed = arrays[:2]
    sizes = {"WIDTH": x.shape[-1], "BITS": quant["bits"], "GROUP": quant["group_size"]}
    launch = launch_of(
        name,
        threads,
        dict(zip(("x", "packed", "scales", "offsets"), arrays, strict=True)),
        {"y": ((*x.shape[:-1], len(packed)), x.dtype)},
        {"T": x.dtype, **sizes, **template},
        ("quantized",),
    )
    return replace(launch, numbers=(x.size // x.shape[-1],))


FEW_ROW_MATMUL = Operation("few_row_matmul", _reference, _few_row_launch)
SIMDGROUP_MATMUL = Operation("simdgroup_matmul", _simdgroup_reference, _simdgroup_launch)
