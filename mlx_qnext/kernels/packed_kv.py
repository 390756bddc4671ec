"""Quantized keys and values in one uint32 array, so that one write appends them.

Each position holds MLX's packed levels, and then a scale and an offset for each group in turn.
"""

from collections.abc import Sequence

import mlx.core as mx

from mlx_qnext.kernels.matmul import QuantConfig


def packed_width(dim: int, dtype: mx.Dtype, quant: QuantConfig) -> int:
    """The words in one position of one head."""
    return dim * quant["bits"] // 32 + dim // quant["group_size"] * dtype.size // 2


def pack(parts: Sequence[mx.array]) -> mx.array:
    """The three results of `mx.quantize` -> [..., words]."""
    levels, scales, offsets = parts
    pairs = mx.stack([scales, offsets], axis=-1).flatten(-2)
    return mx.concatenate([levels, pairs.view(mx.uint32)], axis=-1)


def unpack(packed: mx.array, dtype: mx.Dtype, quant: QuantConfig) -> list[mx.array]:
    """[..., words] -> the levels, scales and offsets, as `mx.quantize` gives them."""
    size = quant["group_size"]
    split = packed.shape[-1] // packed_width(size, dtype, quant) * size * quant["bits"] // 32
    pairs = packed[..., split:].view(dtype)
    return [packed[..., :split], pairs[..., 0::2], pairs[..., 1::2]]


def quantized(dense: mx.array, quant: QuantConfig | None) -> mx.array:
    """[..., D] -> as it is stored."""
    return pack(mx.quantize(dense, **quant)) if quant else dense


def dequantized(
    stored: mx.array, dtype: mx.Dtype, quant: QuantConfig | None, exactly: bool = False
) -> mx.array:
    """As it is stored -> [..., D]. `exactly` rounds only once, which takes more memory."""
    if quant is None:
        return stored
    levels, *affine = unpack(stored, dtype, quant)
    scales, offsets = (x.astype(mx.float32 if exactly else dtype) for x in affine)
    return mx.dequantize(levels, scales, offsets, **quant).astype(dtype)


def nearly_equal(dtype: mx.Dtype, quant: QuantConfig, ours: mx.array, theirs: mx.array) -> bool:
    """Whether both could be roundings of the same values. Each may be a level and a half off."""
    steps = mx.repeat(mx.abs(unpack(theirs, dtype, quant)[1]), quant["group_size"], axis=-1)
    ours, theirs = (dequantized(x, dtype, quant).astype(mx.float32) for x in (ours, theirs))
    allowed = 3 * steps + 2 * mx.finfo(dtype).eps * mx.abs(theirs)
    return bool(((mx.abs(ours - theirs) <= allowed) | ~mx.isfinite(theirs)).all())
