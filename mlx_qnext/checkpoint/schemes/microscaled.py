"""NVFP4, MXFP4 and MXFP8: small floats with a scale of one byte for each group of columns.

Every writer stores the codes and the scales as MLX does. NVFP4 adds a global scale.
"""

from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.checkpoint.schemes.packing import as_words
from mlx_qnext.checkpoint.schemes.refusals import misfit, take
from mlx_qnext.checkpoint.stored import FLOATS, Read, Stored, derived
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.checkpoint.weights import FLOAT_MODES, GLOBAL_SCALE, GLOBAL_SCALE_FACTORS
from mlx_qnext.kernels.matmul import QuantConfig

_BYTES = (mx.uint8,)


@dataclass(frozen=True)
class MicroscaledMatrix:
    words: Stored  # uint32 [out, in * bits / 32]
    scales: Stored  # uint8 [out, groups]
    quant: QuantConfig
    global_scale: Stored | None  # float32 [1, 1], which multiplies.
    dtype: mx.Dtype = mx.bfloat16

    @property
    def width(self) -> int:
        return self.scales.shape[1] * self.quant["group_size"]

    @property
    def layout(self) -> str | None:
        return None if self.width % 32 else self.quant["mode"]

    def packed(self) -> dict[str, Stored]:
        parts = {"weight": self.words, "scales": self.scales, GLOBAL_SCALE: self.global_scale}
        return {name: part for name, part in parts.items() if part}

    def dense(self, dtype: mx.Dtype) -> Stored:
        def make(read: Read, start: int, stop: int) -> mx.array:
            words, scales = (read(x, start, stop) for x in (self.words, self.scales))
            values = mx.dequantize(words, scales, dtype=mx.float32, **self.quant)
            factor = read(self.global_scale, 0, 1) if self.global_scale else 1
            return (values * factor).astype(dtype)

        return derived((self.words.height, self.width), dtype, [*self.packed().values()], make)


def take_matrices(
    tensors: StoredTensors, modes: Collection[str], global_scale: str
) -> dict[str, MicroscaledMatrix]:
    """Pop each matrix whose scales are bytes. Its shapes must be those of one of the `modes`.

    `global_scale` is the writer's name for that tensor, which also says how it is applied.
    """
    names = [name for name, x in tensors.items() if x.dtype == mx.uint8] if modes else []
    modules = [x.removesuffix(".weight_scale") for x in names if x.endswith(".weight_scale")]
    return {module: _matrix(tensors, module, modes, global_scale) for module in modules}


def _matrix(
    tensors: StoredTensors, module: str, modes: Collection[str], global_scale: str
) -> MicroscaledMatrix:
    suffix = "weight_packed" if f"{module}.weight_packed" in tensors else "weight"
    codes = take(tensors, f"{module}.{suffix}", _BYTES)
    scales = take(tensors, f"{module}.weight_scale", _BYTES)
    tensors.pop(f"{module}.weight_zero_point", None)  # All zero, as floats are symmetric.
    for (bits, group_size), mode in FLOAT_MODES.items():
        fits = codes.shape == (scales.height, scales.shape[1] * group_size * bits // 8)
        if fits and mode in modes:
            quant = QuantConfig(bits=bits, group_size=group_size, mode=mode)
            factor = _factor(tensors, module, global_scale) if mode == "nvfp4" else None
            return MicroscaledMatrix(as_words(codes), scales, quant, factor)
    raise misfit(f"{module}.weight_scale", scales)


def _factor(tensors: StoredTensors, module: str, suffix: str) -> Stored:
    stored = take(tensors, f"{module}.{suffix}", FLOATS, (), (1,))

    def make(read: Read, start: int, stop: int) -> mx.array:
        return GLOBAL_SCALE_FACTORS[suffix](read(stored, 0, 1).astype(mx.float32))

    return derived((1, 1), mx.float32, [stored], make)
