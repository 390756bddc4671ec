"""compressed-tensors, as llm-compressor writes it: integers, FP8, NVFP4, MXFP4 and MXFP8."""

import math
import re
from dataclasses import replace

import mlx.core as mx

from mlx_qnext.checkpoint.config import Settings
from mlx_qnext.checkpoint.layouts import without_prefix
from mlx_qnext.checkpoint.schemes import fp8, microscaled
from mlx_qnext.checkpoint.schemes import known_settings as known
from mlx_qnext.checkpoint.schemes.integers import BITS, IntegerMatrix, without_unused_order
from mlx_qnext.checkpoint.schemes.packing import (
    as_words,
    unpacked_across,
    unpacked_down,
    word_count,
)
from mlx_qnext.checkpoint.schemes.placement import place
from mlx_qnext.checkpoint.schemes.refusals import (
    WORDS,
    confirmed,
    misfit,
    require,
    require_known,
    require_off,
    take,
    unreadable,
)
from mlx_qnext.checkpoint.stored import FLOATS, Read, Stored, derived
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.checkpoint.weights import FLOAT_MODES

METHOD = "compressed-tensors"
_USED = {"quant_method", "format", "config_groups", "sparsity_config"}
_USED_IN_GROUP = {"targets", "weights", "format"}
_USED_IN_WEIGHTS = {
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure"),
    *("actorder", "dynamic", "scale_dtype"),
}
_REFUSED = {
    "transform_config": "rotates the weights",
    "moe_sparsity_config": "removes experts",
}
_INTEGER_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized")
_FP8_FORMATS = ("float-quantized", "naive-quantized")
_MODES = {
    "nvfp4-pack-quantized": "nvfp4",
    "mxfp4-pack-quantized": "mxfp4",
    "mxfp8-quantized": "mxfp8",
}
_REORDERING = (True, "group", "dynamic")
_INDICES = (mx.int32, mx.int64)


def decode_compressed(scheme: Settings, tensors: StoredTensors) -> None:
    require_off(METHOD, scheme, _REFUSED)
    if isinstance(sparsity := scheme.get("sparsity_config"), dict):
        require(METHOD, "the sparsity format", sparsity.get("format"), (None, "dense"))
    require_known(METHOD, scheme, _USED | known.COMPRESSED_TENSORS)
    groups = _checked_groups(scheme)
    modes = {_MODES[x["format"]] for x in groups if x["format"] in _MODES}
    blocks = [_block(x) for x in groups if x["type"] == "float" and x["format"] not in _MODES]
    targets = _Targets([x for x in groups if x["type"] == "int"])

    floats = microscaled.take_matrices(tensors, modes, "weight_global_scale")
    for name in [name for name, x in tensors.items() if x.dtype == mx.uint8]:
        tensors.pop(f"{name}_zero_point", None)  # All zero, as FP8 is symmetric.
    fp8.apply_scales(tensors, blocks)
    modules = [
        name.rpartition(".")[0]
        for name, x in tensors.items()
        if name.endswith(".weight_packed") or (name.endswith(".weight") and x.dtype == mx.int8)
    ]
    integers = {x: _matrix(tensors, x, targets.group_of(x)) for x in modules}
    place(floats | without_unused_order(integers), tensors)


def _checked_groups(scheme: Settings) -> list[Settings]:
    """Each group's settings for its weights, with its `targets`, its `format` and the defaults."""
    groups = scheme.get("config_groups") or {}
    if not isinstance(groups, dict) or not all(isinstance(x, dict) for x in groups.values()):
        raise unreadable(METHOD, "its config_groups are not spelled out")
    checked = []
    for group in groups.values():
        require_known(METHOD, group, _USED_IN_GROUP | known.COMPRESSED_GROUP)
        if not isinstance(weights := group.get("weights"), dict):
            require(METHOD, "weights", weights, (None,))
            continue
        targets = group.get("targets") or []
        weights = {"type": "int", "num_bits": 8, "symmetric": True} | weights
        layout = group.get("format") or scheme.get("format")
        checked.append(
            _checked_weights(weights, layout)
            | {"format": layout, "targets": targets if isinstance(targets, list) else [targets]}
        )
    return checked


def _checked_weights(weights: Settings, layout: object) -> Settings:
    """`weights`, with the strategy that the library infers if there is none."""
    bits, size = weights["num_bits"], weights.get("group_size")
    inferred = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.get("strategy") or inferred
    require(METHOD, "type", weights["type"], ("int", "float"))
    require(METHOD, "dynamic", weights.get("dynamic"), (None, False))
    require_known(METHOD, weights, _USED_IN_WEIGHTS | known.COMPRESSED_WEIGHTS)
    if strategy in ("group", "tensor_group") and not (isinstance(size, int) and size > 0):
        raise unreadable(METHOD, f"group_size is {size!r:.80}")
    in_place = (None, False, "weight", "static")
    if weights["type"] == "int":
        require(METHOD, "format", layout, _INTEGER_FORMATS)
        require(METHOD, "num_bits", bits, BITS)
        require(METHOD, "strategy", strategy, ("group", "channel", "tensor"))
        require(METHOD, "actorder", weights.get("actorder"), (*in_place, *_REORDERING))
        return weights | {"strategy": strategy, "num_bits": int(bits)}
    require(METHOD, "format", layout, (*_FP8_FORMATS, *_MODES))
    require(METHOD, "symmetric", weights["symmetric"], (True,))
    require(METHOD, "actorder", weights.get("actorder"), in_place)
    if mode := _MODES.get(str(layout)):
        sizes = [each for each, name in FLOAT_MODES.items() if name == mode]
        require(METHOD, "the pair of num_bits and group_size", (bits, size), sizes)
        # Both kinds of scale are read as bytes, so only the config tells them apart.
        scale = "torch.float8_e4m3fn" if mode == "nvfp4" else "torch.uint8"
        require(METHOD, "scale_dtype", weights.get("scale_dtype"), (None, scale))
    else:
        require(METHOD, "num_bits", bits, (8,))
        require(METHOD, "strategy", strategy, ("tensor", "channel", "group", "block"))
    return weights | {"strategy": strategy}


def _block(group: Settings) -> fp8.Block:
    if group["strategy"] == "block":
        return fp8.parse_block(METHOD, group.get("block_structure"))
    if group["strategy"] == "group":
        return 1, group["group_size"]
    return fp8.PER_TENSOR if group["strategy"] == "tensor" else fp8.PER_CHANNEL


class _Targets:
    """Finds a module's group. Its name wins over a pattern, and a pattern over its class."""

    def __init__(self, groups: list[Settings]) -> None:
        targets = {str(target): group for group in groups for target in group["targets"]}
        self._only = groups[0] if len(groups) == 1 else None
        # transformers may change the prefix of the names as it saves a model.
        self._names = {without_prefix(target): group for target, group in targets.items()}
        try:
            self._patterns = [
                (re.compile(x[3:]), targets[x]) for x in sorted(targets) if x.startswith("re:")
            ]
        except re.error as error:
            raise unreadable(METHOD, f"the target {error.pattern!r} is not a pattern") from None

    def group_of(self, module: str) -> Settings:
        kind = "Embedding" if module.endswith(("embed_tokens", "pos_embed")) else "Linear"
        group = (
            self._only
            or self._names.get(without_prefix(module))
            or next((group for pattern, group in self._patterns if pattern.match(module)), None)
            or self._names.get(kind)
        )
        if group is None:
            raise unreadable(METHOD, f"none of its config_groups covers {module}")
        return group


def _matrix(tensors: StoredTensors, module: str, group: Settings) -> IntegerMatrix:
    """The levels are the signed values plus half the range."""
    bits, words, padded, shape = group["num_bits"], None, False, None
    if (shape_name := f"{module}.weight_shape") in tensors:
        shape = take(tensors, shape_name, _INDICES, (2,))
    if group["format"] == "pack-quantized":
        words = as_words(take(tensors, f"{module}.weight_packed", WORDS))
        width, padded = _packed_width(tensors, module, words, shape, group)
        levels = unpacked_across(words, width, bits, padded)
    else:
        levels = _from_signed(take(tensors, name := f"{module}.weight", (mx.int8,)), bits)
        if bits < 8:  # No shape shows the width, and a wider level would spill when it is packed.
            levels = confirmed(levels, name, levels, lambda x: mx.all(x < 2**bits))
    height, width = levels.shape
    group_size = min(group["group_size"], width) if group["strategy"] == "group" else width
    grid = (height, math.ceil(width / group_size))

    def per_group(name: str, dtypes: tuple[mx.Dtype, ...]) -> Stored:
        if group["strategy"] != "tensor":
            return take(tensors, name, dtypes, grid)
        one = take(tensors, name, dtypes, (), (1,))
        return derived(
            grid, one.dtype, [one], lambda read, a, b: mx.repeat(read(one, 0, 1), b - a, axis=0)
        )

    scales, zeros = per_group(f"{module}.weight_scale", FLOATS), None
    if shape:
        scales = confirmed(scales, shape_name, shape, lambda x: x.tolist() == [height, width])
    name = f"{module}.weight_zero_point"
    if group["symmetric"]:
        if unused := tensors.pop(name, None):  # Older writers store zeros.
            scales = confirmed(scales, name, unused, lambda x: not mx.any(x))
    elif name in tensors and tensors[name].dtype == mx.int8:
        zeros = _from_signed(per_group(name, (mx.int8,)), bits)
    else:
        packed = take(tensors, name, WORDS, (word_count(height, bits, padded), grid[1]))
        zeros = unpacked_down(as_words(packed), height, bits, padded)

    matrix = IntegerMatrix(levels, scales, zeros, bits, group_size)
    name, reorders = f"{module}.weight_g_idx", group.get("actorder") in _REORDERING
    if name in tensors or (reorders and group_size < width):
        matrix = matrix.with_order(name, take(tensors, name, _INDICES, (width,)), reorders)
    return matrix if padded else replace(matrix, words=words)


def _packed_width(
    tensors: StoredTensors, module: str, words: Stored, shape: Stored | None, group: Settings
) -> tuple[int, bool]:
    """The levels in a row, and whether its words are padded, as older writers' are at odd widths.

    The stored shape is read now only if the other tensors' shapes do not settle both.
    """
    bits, count, scales = group["num_bits"], words.shape[1], tensors.get(f"{module}.weight_scale")
    if 32 % bits == 0:
        return count * 32 // bits, False

    def fitting(width: int) -> list[tuple[int, bool]]:
        return [(width, x) for x in (False, True) if word_count(width, bits, x) == count]

    by_groups = group["strategy"] == "group" and scales and scales.shape
    found = fitting(scales.shape[-1] * group["group_size"]) if scales and by_groups else []
    if not found and shape:
        found = fitting(int(shape.rows(0, 1)[0, 1]))
    if len(found) != 1:
        raise misfit(f"{module}.weight_packed", words)
    return found[0]


def _from_signed(values: Stored, bits: int) -> Stored:
    def make(read: Read, start: int, stop: int) -> mx.array:
        return read(values, start, stop).view(mx.uint8) + mx.array(2 ** (bits - 1), mx.uint8)

    return derived(values.shape, mx.uint8, [values], make)
