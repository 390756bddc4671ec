"""What the integer schemes share: weight = scale * (level - zero point), in groups of columns.

MLX's affine layout is scale * level + bias. So the levels carry over as they are, and the bias is
-scale * zero point.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import mlx.core as mx

from mlx_qnext.checkpoint.schemes.packing import packed_across
from mlx_qnext.checkpoint.schemes.refusals import confirmed
from mlx_qnext.checkpoint.stored import Read, Stored, derived
from mlx_qnext.checkpoint.weights import AFFINE_BITS, GROUP_SIZES

BITS = range(1, 9)


@dataclass(frozen=True)
class IntegerMatrix:
    levels: Stored  # uint8 [out, in]
    scales: Stored  # [out, groups]
    zeros: Stored | None  # [out, groups]. None stands for the middle level.
    bits: int
    group_size: int  # The last group may be short.
    words: Stored | None = None  # uint32 [out, in * bits / 32], if the levels are stored so.
    column_groups: Stored | None = None  # [in]: each column's group, if they may be reordered.

    @property
    def width(self) -> int:
        return self.levels.shape[1]

    @property
    def dtype(self) -> mx.Dtype:
        return self.scales.dtype

    @cached_property
    def layout(self) -> tuple[int, int] | None:
        """MLX's narrowest width that holds the levels, and its largest group that divides ours."""
        sizes = [n for n in GROUP_SIZES if self.group_size % n == 0 and self.width % n == 0]
        if not sizes or self.column_groups:
            return None
        return min(n for n in AFFINE_BITS if n >= self.bits), max(sizes)

    def is_in_order(self, groups: mx.array) -> bool:
        """Whether `groups`, each column's group, leaves the columns where they are."""
        return not mx.any((groups != mx.arange(self.width) // self.group_size) & (groups >= 0))

    def with_order(self, name: str, groups: Stored, may_reorder: bool) -> "IntegerMatrix":
        """Use each column's stored group or, if the config rules reordering out, only check it."""
        if may_reorder and self.group_size < self.width:
            return replace(self, column_groups=groups)
        return replace(self, scales=confirmed(self.scales, name, groups, self.is_in_order))

    def packed(self) -> dict[str, Stored]:
        assert self.layout
        bits, group_size = self.layout
        shape = (self.levels.height, self.width // group_size)
        copies = self.group_size // group_size

        def scales(read: Read, start: int, stop: int) -> mx.array:
            return mx.repeat(read(self.scales, start, stop), copies, axis=1)[:, : shape[1]]

        def biases(read: Read, start: int, stop: int) -> mx.array:
            steps, zeros = self._steps_and_zeros(read, start, stop)
            offsets = (-steps * zeros).astype(self.dtype)
            return mx.repeat(offsets, copies, axis=1)[:, : shape[1]]

        words = self.words if bits == self.bits else None
        return {
            "weight": words or packed_across(self.levels, bits),
            "scales": derived(shape, self.dtype, [self.scales], scales),
            "biases": derived(shape, self.dtype, _present(self.scales, self.zeros), biases),
        }

    def dense(self, dtype: mx.Dtype) -> Stored:
        def make(read: Read, start: int, stop: int) -> mx.array:
            steps, zeros = self._steps_and_zeros(read, start, stop)
            groups = mx.arange(self.width) // self.group_size
            if self.column_groups is not None:
                stored = read(self.column_groups, 0, 1)[0]
                groups = mx.where(stored < 0, groups, stored)  # -1 stands for "never reordered".
            # MLX does not check indices, so a damaged one is clamped and its weight becomes NaN.
            known = mx.minimum(groups, steps.shape[1] - 1)
            values = (read(self.levels, start, stop) - zeros[:, known]) * steps[:, known]
            return mx.where(groups == known, values, mx.nan).astype(dtype)

        sources = _present(self.levels, self.scales, self.zeros, self.column_groups)
        return derived(self.levels.shape, dtype, sources, make)

    def _steps_and_zeros(self, read: Read, start: int, stop: int) -> tuple[mx.array, mx.array]:
        steps = read(self.scales, start, stop).astype(mx.float32)
        if self.zeros is None:
            return steps, mx.full(steps.shape, 2 ** (self.bits - 1), mx.float32)
        return steps, read(self.zeros, start, stop).astype(mx.float32)


def without_unused_order(matrices: dict[str, IntegerMatrix]) -> dict[str, IntegerMatrix]:
    """Drop the stored order of the columns if no matrix uses it. This reads data.

    One reordered matrix decides for all, so that a conversion need not fetch every shard first.
    """
    for matrix in matrices.values():
        if matrix.column_groups and not matrix.is_in_order(matrix.column_groups.rows(0, 1)):
            return matrices
    return {module: replace(x, column_groups=None) for module, x in matrices.items()}


def _present(*tensors: Stored | None) -> list[Stored]:
    return [x for x in tensors if x is not None]
