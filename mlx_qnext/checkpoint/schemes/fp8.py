"""E4M3 matrices with a scale per block, per output channel or per tensor."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_qnext.checkpoint.config import Settings
from mlx_qnext.checkpoint.schemes import known_settings as known
from mlx_qnext.checkpoint.schemes.refusals import misfit, require, require_known, unreadable
from mlx_qnext.checkpoint.stored import FLOATS, Read, Stored, derived
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.checkpoint.weights import Mismatch

# The rows and columns that share a scale, where None is all of them.
Block = tuple[int | None, int | None]
PER_TENSOR: Block = (None, None)
PER_CHANNEL: Block = (1, None)

# Despite its name, `_scale_inv` is a multiplier, like `_scale`.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_USED = {"quant_method", "fmt", "scale_fmt", "expert_dtype", "weight_block_size"}


def decode_fp8(scheme: Settings, tensors: StoredTensors) -> None:
    require("fp8", "fmt", scheme.get("fmt"), (None, "e4m3"))
    # GPTQModel's FP8 has the same method and tensor names, and divides by its scales.
    require("fp8", "weight_scale_semantics", scheme.get("weight_scale_semantics"), (None,))
    # With "ue8m0" the scales are powers of two. They are read if they are stored as floats.
    require("fp8", "scale_fmt", scheme.get("scale_fmt"), (None, "float", "ue8m0"))
    require("fp8", "expert_dtype", scheme.get("expert_dtype"), (None, "fp8"))
    require("fp8", "bits", scheme.get("bits"), (None, 8))
    require_known("fp8", scheme, _USED | known.FP8)
    size = scheme.get("weight_block_size")
    blocks = [PER_TENSOR, PER_CHANNEL] if size is None else [parse_block("fp8", size)]
    apply_scales(tensors, blocks)


def parse_block(method: str, size: object) -> Block:
    match size:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise unreadable(method, f"its blocks are {size!r}")


def apply_scales(tensors: StoredTensors, blocks: Sequence[Block]) -> None:
    """Replace each FP8 tensor [..., out, in] and its scales with one bfloat16 tensor."""
    # MLX reads E4M3 as uint8, so a tensor that was left undecoded would give wrong results.
    for name in [name for name, x in tensors.items() if x.dtype == mx.uint8]:
        if name.endswith(_SCALE_SUFFIXES) or len(tensors[name].shape) < 2:
            raise misfit(name, tensors[name])
        found = next((name + s for s in _SCALE_SUFFIXES if name + s in tensors), None)
        if found is None:
            raise Mismatch(f"The FP8 tensor {name} has no {name}_scale_inv or {name}_scale")
        values, scales = tensors[name], tensors.pop(found)
        block = _block_of(values.shape, scales.shape, blocks)
        if block is None and name.endswith("gate_up_proj") and PER_TENSOR in blocks:
            # Fused experts have one scale for the gate half and one for the up half.
            block = _block_of(values.shape, scales.shape, [(values.shape[-2] // 2, None)])
        if block is None or scales.dtype not in FLOATS:
            raise misfit(found, scales)
        tensors[name] = _scaled(values, scales, *block)


def _block_of(
    shape: tuple[int, ...], scales: tuple[int, ...], blocks: Sequence[Block]
) -> tuple[int, int] | None:
    """The first of `blocks` that calls for scales of this shape."""
    *experts, height, width = shape
    for block in blocks if all(shape) else ():
        rows, columns = block[0] or height, block[1] or width
        grid = (*experts, math.ceil(height / rows), math.ceil(width / columns))
        # Writers differ on whether trailing axes of one are kept.
        if any(scales == grid[:n] and math.prod(grid[n:]) == 1 for n in range(len(grid) + 1)):
            return rows, columns
    return None


def _scaled(values: Stored, scales: Stored, rows: int, columns: int) -> Stored:
    height, width = values.shape[-2:]
    down, across = math.ceil(height / rows), math.ceil(width / columns)

    def make(read: Read, start: int, stop: int) -> mx.array:
        row = mx.arange(start, stop)
        if values.height > height:  # Each expert's blocks start afresh, even after a ragged one.
            row = row // height * (down * rows) + row % height
        factors = read(scales, 0, scales.height).reshape(-1, across)[row // rows]
        if across > 1:
            factors = mx.repeat(factors, columns, axis=1)[:, :width]
        return (mx.from_fp8(read(values, start, stop), mx.float32) * factors).astype(mx.bfloat16)

    return derived(values.shape, mx.bfloat16, [values, scales], make)
