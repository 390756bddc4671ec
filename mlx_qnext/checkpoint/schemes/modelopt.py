"""NVIDIA's ModelOpt: NVFP4, MXFP4, MXFP8 and FP8, alone or mixed."""

from mlx_qnext.checkpoint.config import Settings
from mlx_qnext.checkpoint.schemes import fp8, microscaled
from mlx_qnext.checkpoint.schemes import known_settings as known
from mlx_qnext.checkpoint.schemes.placement import place
from mlx_qnext.checkpoint.schemes.refusals import (
    require,
    require_known,
    require_off,
    unreadable,
)
from mlx_qnext.checkpoint.stored import Stored, derived
from mlx_qnext.checkpoint.tensors import StoredTensors

METHOD = "modelopt"
_USED = {"quant_method", "quantization", "quant_algo", "group_size", "quantized_layers"}
_REFUSED = {
    "pre_quant_scale": "rescales each matrix's inputs",
    "has_zero_point": "shifts the levels",
}
# Algorithms that differ only in their activations store the same weights.
_MODES = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), "nvfp4"),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), "mxfp4"),
    "MXFP8": "mxfp8",
}
_FP8_BLOCKS = {"FP8": fp8.PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": fp8.PER_CHANNEL}
_BY_BLOCK = ("FP8_PB_WO", "fp8_pb_wo", "FP8_BLOCK_SCALES")


def decode_modelopt(scheme: Settings, tensors: StoredTensors) -> None:
    modes, blocks = set(), set()
    for settings in _each_algorithm(scheme):
        algorithm, size = settings["quant_algo"], settings.get("group_size")
        if mode := _MODES.get(algorithm):
            require(METHOD, "group_size", size, (None, 16 if mode == "nvfp4" else 32))
            modes.add(mode)
        else:
            blocks.add(_FP8_BLOCKS.get(algorithm) or fp8.parse_block(METHOD, [size or 128] * 2))
    matrices = microscaled.take_matrices(tensors, modes, "weight_scale_2")
    for name, scales in tensors.items():
        if name.endswith(".weight_scale") and scales.shape[1::2] == (1, 1):
            tensors[name] = _as_grid(scales)
    fp8.apply_scales(tensors, sorted(blocks, key=str))
    place(matrices, tensors)


def _each_algorithm(scheme: Settings) -> list[Settings]:
    """The model's settings or, if it mixes algorithms, those of each of its modules."""
    nested = scheme.get("quantization")  # As hf_quant_config.json has them.
    general = scheme | nested if isinstance(nested, dict) else scheme
    each = [general]
    if general.get("quant_algo") == "MIXED_PRECISION":
        layers = general.get("quantized_layers")
        each = list(layers.values()) if isinstance(layers, dict) else []
        if not each or not all(isinstance(x, dict) for x in each):
            raise unreadable(METHOD, "its quantized_layers are not spelled out")
    for settings in each:
        require(
            METHOD, "quant_algo", settings.get("quant_algo"), [*_MODES, *_FP8_BLOCKS, *_BY_BLOCK]
        )
    for settings in (general, *each):
        require_off(METHOD, settings, _REFUSED)
        require_known(METHOD, settings, {*_USED, *_REFUSED, *known.MODELOPT})
    return each


def _as_grid(scales: Stored) -> Stored:
    """FP8 blocks' scales [down, 1, across, 1] -> [down, across]."""
    across = scales.shape[2]
    return derived(
        scales.shape[::2],
        scales.dtype,
        [scales],
        lambda read, a, b: read(scales, a * across, b * across).reshape(-1, across),
    )
