"""Decodes the quantization schemes of Hugging Face checkpoints into dense or MLX tensors.

Each setting of a scheme is used, known to be harmless (see `known_settings`), or refused.
"""

import re
import warnings

from mlx_qnext.checkpoint.config import Settings, section, text_settings
from mlx_qnext.checkpoint.schemes.auto_round import decode_auto_round
from mlx_qnext.checkpoint.schemes.compressed import decode_compressed
from mlx_qnext.checkpoint.schemes.fp8 import decode_fp8
from mlx_qnext.checkpoint.schemes.gptq import decode_awq, decode_gptq
from mlx_qnext.checkpoint.schemes.modelopt import decode_modelopt
from mlx_qnext.checkpoint.schemes.refusals import NEAREST, Unreadable, not_read, require
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.checkpoint.weights import FLOAT_MODES
from mlx_qnext.errors import QNextError

# Each decoder checks its settings, and then replaces the tensors of its scheme in place.
_DECODERS = {
    "fp8": decode_fp8,
    "compressed-tensors": decode_compressed,
    "gptq": decode_gptq,
    "awq": decode_awq,
    **dict.fromkeys(("auto-round", "intel/auto-round"), decode_auto_round),
    **dict.fromkeys(
        ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), decode_modelopt
    ),
}
# These quantize activations and the KV cache in other runtimes. The weights do not depend on them.
_RUNTIME_ONLY = re.compile(
    r"(^|\.)((down_proj_|gate_up_proj_)?activation_scale|(kv|prob|input_global)_scale"
    r"|(input|output|[qkv])_(scale|zero_point)|[kv]_bias)$"
)
_PART = re.compile(r"(\.q(weight|zeros)|\.weight_(packed|shape)|g_idx|_scale(_inv)?|_zero_point)$")
_FOREIGN = re.compile(r"\.(qweight|weight_packed|weight_scale(_inv)?)$")


def decode_scheme(config: Settings, tensors: StoredTensors) -> StoredTensors:
    """`tensors` with each quantized matrix dense, or in one of MLX's layouts.

    With no tensors, it only checks the config. It reads no data, except the column order of a
    checkpoint whose config says that it has one, and shapes that nothing else gives.
    """
    scheme = _scheme_of(config)
    method = scheme.get("quant_method") or ("modelopt" if "quant_algo" in scheme else None)
    decode = _DECODERS.get(str(method).lower())
    if method is not None and decode is None:
        raise QNextError(not_read(method))
    # MLX's converters write `quantization`, and some leave their source's scheme beside it.
    table = section(config, "quantization")
    if decode is None or table:
        _check_mlx(table or scheme)
        if not (foreign := [name for name in tensors if _FOREIGN.search(name)]):
            return tensors
        if decode is None:
            raise QNextError(
                f"The tensor {min(foreign)} is quantized, but config.json does not say how. "
                f"Restore its quantization_config. {NEAREST}"
            )

    dropped = {name for name in tensors if _RUNTIME_ONLY.search(name)}
    decoded = {name: x for name, x in tensors.items() if name not in dropped}
    decode(scheme, decoded)
    if stray := [name for name in decoded if _PART.search(name)]:
        raise Unreadable(
            f"The tensor {min(stray)} belongs to no matrix that mlx-qnext reads in {method!r} "
            f"quantization. {NEAREST}"
        )
    if dropped:
        kinds = ", ".join(sorted({name.rpartition(".")[2] for name in dropped}))
        warnings.warn(
            f"Dropped {len(dropped)} tensors ({kinds}) that quantize activations or the KV cache "
            "in other runtimes. mlx-qnext does not need them, and the weights are unaffected.",
            stacklevel=2,
        )
    return decoded


def _scheme_of(config: Settings) -> Settings:
    key = "quantization_config"
    return section(config, key) or section(text_settings(config), key)


def _check_mlx(table: Settings) -> None:
    """The shapes give each matrix's bits and groups, but could not show a mode that is new."""
    for settings in (table, *(x for x in table.values() if isinstance(x, dict))):
        require("mlx", "mode", settings.get("mode"), (None, "affine", *FLOAT_MODES.values()))
