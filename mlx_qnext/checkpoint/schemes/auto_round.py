"""Intel's AutoRound, which packs its matrices as one of the other schemes does."""

from mlx_qnext.checkpoint.config import Settings
from mlx_qnext.checkpoint.schemes import gptq, microscaled
from mlx_qnext.checkpoint.schemes import known_settings as known
from mlx_qnext.checkpoint.schemes.integers import BITS
from mlx_qnext.checkpoint.schemes.placement import place
from mlx_qnext.checkpoint.schemes.refusals import (
    require,
    require_known,
    require_off,
    unreadable,
)
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.checkpoint.weights import FLOAT_MODES

METHOD = "auto-round"
_USED = {
    *("quant_method", "packing_format", "backend", "extra_config"),
    *("bits", "group_size", "sym", "data_type"),
}
# Each packing format, with the layout that it stands for. Old versions call it the backend.
_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptq:exllamav2": "gptq",
    "gptq:exllamav2": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:exllamav2": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:llm_compressor": "floats",
}
_FLOAT_TYPES = ("nv_fp", "nv_fp4", "mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil")


def decode_auto_round(scheme: Settings, tensors: StoredTensors) -> None:
    backend = None if scheme.get("backend") == "auto" else scheme.get("backend")
    packing = scheme.get("packing_format") or backend or "auto_round:auto_gptq"
    require(METHOD, "packing_format", packing, _LAYOUTS)
    layout, each = _LAYOUTS[packing], _quantized_settings(scheme)
    if layout == "floats":
        modes = {_float_mode(settings) for settings in each}
        place(microscaled.take_matrices(tensors, modes, "weight_global_scale"), tensors)
        return
    for settings in each:
        require(METHOD, "data_type", settings.get("data_type", "int"), known.AUTO_ROUND_INTEGERS)
    allowed = gptq.Allowed.from_settings(METHOD, each, (4,) if layout == "awq" else BITS)
    if layout == "awq":
        place(gptq.take_awq(tensors, allowed), tensors)
    else:
        place(gptq.take_gptq(tensors, allowed, less_one=layout == "gptq"), tensors)


def _quantized_settings(scheme: Settings) -> list[Settings]:
    """The general settings, then those of each exception that is quantized too."""
    extra = scheme.get("extra_config") or {}
    if not isinstance(extra, dict) or not all(isinstance(x, dict) for x in extra.values()):
        raise unreadable(METHOD, f"extra_config is {extra!r:.80}")
    each = []
    for own in (scheme, *extra.values()):
        require_off(METHOD, own, known.AUTO_ROUND_ROTATIONS)
        require_known(METHOD, own, _USED | known.AUTO_ROUND)
        settings = scheme | {key: value for key, value in own.items() if value is not None}
        if own is scheme or settings.get("bits") not in (16, 32):
            each.append(settings)
    return each


def _float_mode(settings: Settings) -> str:
    require(METHOD, "data_type", settings.get("data_type"), _FLOAT_TYPES)
    family = settings["data_type"][:2]
    modes = {size: mode for size, mode in FLOAT_MODES.items() if mode.startswith(family)}
    size = (settings.get("bits", 4), settings.get("group_size", 128))
    require(METHOD, "the pair of bits and group_size", size, modes)
    return modes[size]
