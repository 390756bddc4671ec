"""Weight matrices, plain or quantized, and several of them run as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import mlx.core as mx

from mlx_qnext.kernels.matmul import QuantConfig, QuantizedMatmul, mlx_matmul
from mlx_qnext.model.lora import Lora, stack_pairs


@dataclass(frozen=True)
class Linear:
    """A matrix [out, in], or one per expert [E, out, in].

    `arrays` holds the matrix alone or, if it is quantized, the packed matrix, its scales and any
    offsets. In place of offsets, nvfp4 may have a factor for each row [..., out, 1], which carries
    its global scale. Those are float32 viewed as uint32, so that no change of type rounds them.
    `lora` is what an adapter adds to the matrix.
    """

    arrays: tuple[mx.array, ...]
    quant: QuantConfig | None = None
    bias: mx.array | None = None
    matmul: QuantizedMatmul | None = None
    lora: Lora | None = None

    @property
    def row_factors(self) -> mx.array | None:
        has_them = self.quant and self.quant["mode"] == "nvfp4" and len(self.arrays) == 3
        return self.arrays[2].view(mx.float32) if has_them else None

    def __call__(self, x: mx.array) -> mx.array:
        if self.quant is None:
            y = x @ self.arrays[0].T
        elif (factors := self.row_factors) is not None:
            y = (self._unscaled()(_widened(x)) * factors[:, 0]).astype(x.dtype)
        elif self.matmul:
            y = self.matmul(x, self.arrays, self.quant)
        else:
            y = mlx_matmul(x, self.arrays, self.quant)
        y = y if self.bias is None else y + self.bias
        return y + self.lora(x) if self.lora else y

    def for_experts(self, x: mx.array, experts: mx.array, rows: mx.array | None) -> mx.array:
        """x [R, M, in] and experts [N] -> [N, M, out], where output n takes x[rows[n]].

        Without `rows` it takes x[n], and `experts` must be sorted.
        """
        in_order = rows is None
        if self.quant is None:
            matrix = self.arrays[0].swapaxes(-1, -2)
            y = mx.gather_mm(x, matrix, rows, experts, sorted_indices=in_order).astype(x.dtype)
        elif (factors := self.row_factors) is not None:
            y = self._unscaled().for_experts(_widened(x), experts, rows)
            y = (y * factors.swapaxes(1, 2)[experts]).astype(x.dtype)
        else:
            y = mx.gather_qmm(  # type: ignore[misc]
                x,
                *self.arrays,  # type: ignore[arg-type]
                lhs_indices=rows,
                rhs_indices=experts,
                sorted_indices=in_order,
                **self.quant,
            )
        return y + self.lora.for_experts(x, experts, rows) if self.lora else y

    def warm_up(self) -> None:
        """Settle the kernels for this matrix, and for every other that its builder has made."""
        if self.matmul:
            self.matmul.warm_up()

    def take_rows(self, rows: mx.array | slice) -> "Linear":
        bias = None if self.bias is None else self.bias[rows]
        pair = self.lora and self.lora.take_rows(rows)
        return replace(self, arrays=tuple(x[rows] for x in self.arrays), bias=bias, lora=pair)

    def dense(self) -> mx.array:
        """The matrix, dequantized. With an adapter or row factors it is float32."""
        matrix = self.arrays[0]
        if (factors := self.row_factors) is not None:
            matrix = self._unscaled().dense() * factors
        elif self.quant is not None:
            matrix = mx.dequantize(*self.arrays, **self.quant)  # type: ignore[arg-type]
        return matrix + self.lora.dense() if self.lora else matrix

    def _unscaled(self) -> "Linear":
        return Linear(self.arrays[:2], self.quant)


@dataclass(frozen=True)
class Projection:
    """Matrices that read the same input, with their outputs side by side."""

    parts: tuple[Linear, ...]

    @classmethod
    def merge(cls, linears: Sequence[Linear]) -> "Projection":
        """Neighbours that are quantized alike become one matrix; the others stay apart."""
        runs = groupby(linears, key=lambda x: (x.quant, len(x.arrays), x.bias is None))
        return cls(tuple(_stack_rows(list(run)) for _, run in runs))

    def __call__(self, x: mx.array) -> mx.array:
        return self._each(lambda part: part(x))

    def for_experts(self, x: mx.array, experts: mx.array, rows: mx.array | None) -> mx.array:
        return self._each(lambda part: part.for_experts(x, experts, rows))

    def _each(self, apply: Callable[[Linear], mx.array]) -> mx.array:
        outputs = [apply(part) for part in self.parts]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs, axis=-1)


def _widened(x: mx.array) -> mx.array:
    """Before its global scale, a product is thousands of times larger, which overflows float16."""
    return x.astype(mx.float32) if x.dtype == mx.float16 else x


def _stack_rows(linears: list[Linear]) -> Linear:
    if len(linears) == 1:
        return linears[0]
    columns = zip(*(linear.arrays for linear in linears), strict=True)
    biases = [linear.bias for linear in linears if linear.bias is not None]
    return replace(
        linears[0],
        arrays=tuple(mx.concatenate(list(arrays), axis=-2) for arrays in columns),
        bias=mx.concatenate(biases) if biases else None,
        lora=stack_pairs(
            [linear.lora for linear in linears],
            [linear.arrays[0].shape[-2] for linear in linears],
        ),
    )
