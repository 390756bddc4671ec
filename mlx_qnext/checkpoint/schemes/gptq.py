"""GPTQ and AWQ, which store a matrix transposed, as `qweight`, `qzeros` and `scales`.

Both have scales [groups, out] and zero points [groups, out * bits / 32]. GPTQ packs its levels
along the inputs, [in * bits / 32, out], and AWQ along the outputs, [in, out * bits / 32].
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.checkpoint.config import Settings
from mlx_qnext.checkpoint.schemes import known_settings as known
from mlx_qnext.checkpoint.schemes.integers import IntegerMatrix, without_unused_order
from mlx_qnext.checkpoint.schemes.packing import (
    as_words,
    transposed,
    unpacked_across,
    unpacked_down,
)
from mlx_qnext.checkpoint.schemes.placement import place
from mlx_qnext.checkpoint.schemes.refusals import (
    WORDS,
    misfit,
    require,
    require_known,
    require_off,
    take,
    unreadable,
)
from mlx_qnext.checkpoint.stored import FLOATS, Read, Stored, derived
from mlx_qnext.checkpoint.tensors import StoredTensors

# An AWQ word holds its four even outputs, and then its four odd ones.
_AWQ_SLOTS = (0, 4, 1, 5, 2, 6, 3, 7)
_GPTQ_BITS = (2, 3, 4, 8)
_FORMAT_KEYS = ("checkpoint_format", "format", "version")
_USED = {
    *("quant_method", "method", "bits", "group_size", "sym", "desc_act", "dynamic", "backend"),
    *("pack_dtype", *_FORMAT_KEYS),
}
_REFUSED = {
    "is_marlin_format": "reorders the weights for a CUDA kernel",
    "rotation": "rotates the weights",
    "adapter": "adds a low-rank correction",
}


@dataclass(frozen=True)
class Allowed:
    """What a config allows in any of its modules. Each module's shapes say which it has."""

    bits: Collection[int]
    group_sizes: list[int]  # -1 stands for a whole row.
    symmetric: bool
    reorders: bool

    @classmethod
    def from_settings(cls, method: str, each: list[Settings], bits: Collection[int]) -> "Allowed":
        """`each` has the general settings, followed by the overrides for some modules."""
        merged = [{"group_size": 128, "sym": True} | each[0] | x for x in each]
        for settings in merged:
            require(method, "bits", settings.get("bits"), bits)
            size = settings["group_size"]
            if not isinstance(size, int) or not (size > 0 or size == -1):
                raise unreadable(method, f"group_size is {size!r:.80}")
        return cls(
            bits=bits,
            group_sizes=list(dict.fromkeys(x["group_size"] for x in merged)),
            symmetric=any(x["sym"] for x in merged),
            reorders=any(x.get("desc_act") and not x.get("static_groups") for x in merged),
        )


def decode_gptq(scheme: Settings, tensors: StoredTensors) -> None:
    # transformers adds its default `format` beside the writer's `checkpoint_format`.
    layout = str(scheme.get("checkpoint_format") or scheme.get("format") or "gptq").lower()
    require("gptq", "checkpoint_format", layout, ("gptq", "gptq_v2"))
    allowed = Allowed.from_settings("gptq", _checked("gptq", scheme), _GPTQ_BITS)
    place(take_gptq(tensors, allowed, less_one=layout == "gptq"), tensors)


def decode_awq(scheme: Settings, tensors: StoredTensors) -> None:
    for key in _FORMAT_KEYS:
        require("awq", key, str(scheme.get(key) or "gemm").lower(), ("gemm",))
    if scheme.get("backend") == "llm-awq":
        raise unreadable("awq", "backend is 'llm-awq'")
    allowed = Allowed.from_settings("awq", _checked("awq", {"bits": 4} | scheme), (4,))
    place(take_awq(tensors, allowed), tensors)


def take_gptq(tensors: StoredTensors, allowed: Allowed, less_one: bool) -> dict[str, IntegerMatrix]:
    """Pop every matrix. With `less_one`, the zero points are stored as in GPTQ's first version."""
    matrices = {}
    for module in _modules(tensors):
        scales, zeros, bits = _scales_and_zeros(tensors, module, allowed)
        levels = take(tensors, f"{module}.qweight", WORDS)
        width, spare = divmod(levels.shape[0] * 32, bits)
        if spare or levels.shape[1] != scales.shape[1]:
            raise misfit(f"{module}.qweight", levels)
        words, points = as_words(transposed(levels)), _points(zeros, scales, bits, less_one)
        matrix = IntegerMatrix(
            levels=unpacked_across(words, width, bits),
            scales=transposed(scales),
            zeros=_middle_if_uniform(points, zeros, bits) if allowed.symmetric else points,
            bits=bits,
            group_size=_group_size(module, width, scales, allowed),
            words=words,
        )
        name = f"{module}.g_idx"
        if name in tensors or (allowed.reorders and matrix.group_size < width):
            groups = take(tensors, name, (mx.int32, mx.int64), (width,))
            matrix = matrix.with_order(name, groups, allowed.reorders)
        matrices[module] = matrix
    return without_unused_order(matrices)


def take_awq(tensors: StoredTensors, allowed: Allowed) -> dict[str, IntegerMatrix]:
    """Pop every matrix."""
    matrices = {}
    for module in _modules(tensors):
        scales, zeros, bits = _scales_and_zeros(tensors, module, allowed)
        levels, height = take(tensors, f"{module}.qweight", WORDS), scales.shape[1]
        if levels.shape[1] != zeros.shape[1]:
            raise misfit(f"{module}.qweight", levels)
        by_output, points = (
            unpacked_down(as_words(transposed(x)), height, bits, slots=_AWQ_SLOTS)
            for x in (levels, zeros)
        )
        group_size = _group_size(module, levels.shape[0], scales, allowed)
        matrices[module] = IntegerMatrix(by_output, transposed(scales), points, bits, group_size)
    return matrices


def _checked(method: str, scheme: Settings) -> list[Settings]:
    """The scheme's general settings, followed by its overrides for some modules."""
    dynamic = scheme.get("dynamic") or {}
    if not isinstance(dynamic, dict):
        raise unreadable(method, f"dynamic is {dynamic!r:.80}")
    each = [scheme, *(x for x in dynamic.values() if isinstance(x, dict))]
    for settings in each:
        require_off(method, settings, _REFUSED | known.AUTO_ROUND_ROTATIONS)
        require(method, "pack_dtype", settings.get("pack_dtype"), (None, "int32", "torch.int32"))
        require(method, "data_type", settings.get("data_type"), (None, *known.AUTO_ROUND_INTEGERS))
        require_known(method, settings, {*_USED, *_REFUSED, "data_type", *known.GPTQ_AND_AWQ})
    return each


def _modules(tensors: StoredTensors) -> list[str]:
    return [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]


def _scales_and_zeros(
    tensors: StoredTensors, module: str, allowed: Allowed
) -> tuple[Stored, Stored, int]:
    """Also returns the module's bits."""
    scales = take(tensors, f"{module}.scales", FLOATS)
    zeros = take(tensors, f"{module}.qzeros", WORDS)
    groups, height = scales.shape
    for bits in allowed.bits:
        if zeros.shape == (groups, height * bits / 32):
            return scales, zeros, bits
    raise misfit(f"{module}.qzeros", zeros)


def _group_size(module: str, width: int, scales: Stored, allowed: Allowed) -> int:
    """The allowed size that calls for as many groups as there are. One that divides a row wins."""
    sizes = [width if size == -1 else min(size, width) for size in allowed.group_sizes]
    for size in sorted(sizes, key=lambda size: width % size != 0):
        if math.ceil(width / size) == scales.shape[0]:
            return size
    raise misfit(f"{module}.scales", scales)


def _points(zeros: Stored, scales: Stored, bits: int, less_one: bool) -> Stored:
    """The zero points, as uint8 [out, groups]."""
    # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour, and
    # only adding to whole words undoes that. Where levels straddle words, it shifts each alone.
    by_words = less_one and 32 % bits == 0
    ones = (2**32 - 1) // (2**bits - 1) if by_words else 0
    points = unpacked_down(as_words(transposed(zeros), ones), scales.shape[1], bits)
    if by_words or not less_one:
        return points
    return derived(
        points.shape, mx.uint8, [points], lambda read, a, b: (read(points, a, b) + 1) % 2**bits
    )


def _middle_if_uniform(points: Stored, zeros: Stored, bits: int) -> Stored:
    """A symmetric matrix's zero point is the middle level, whatever constant stands for it.

    Writers disagree on that constant, even under one label. If the stored points vary, the module
    is not symmetric after all, and they are used.
    """
    period = bits // math.gcd(bits, 32)  # Equal levels give words that repeat after this many.

    def make(read: Read, start: int, stop: int) -> mx.array:
        words = read(zeros, 0, zeros.height).reshape(-1, period)
        stored = read(points, start, stop)
        return mx.where(mx.all(words == words[0]), mx.array(2 ** (bits - 1), mx.uint8), stored)

    return derived(points.shape, mx.uint8, [points], make)
