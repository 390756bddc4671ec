"""Sorts a checkpoint's tensors by the part of the model that they belong to, under our names.

The names are mlx-lm's without their prefix, and experts are stacked. No data is read here.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from mlx_qnext.checkpoint.stored import Stored, half_of_each, stacked
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.errors import QNextError

_TEXT_PREFIX = re.compile(r"^(model\.|language_model\.)*")
_VISION_PREFIX = re.compile(r"^(visual|vision_tower)\.")
_MTPLX_CONV = (".ple.conv_weight", ".ple.conv1d.weight")
_ONE_EXPERT = re.compile(r"(.*\.mlp)\.experts\.(\d+)\.(.*)")
_FUSED_EXPERTS = re.compile(r"(.*)\.experts\.(gate_up_proj|down_proj)(\.weight|\.scales|\.biases)?")


@dataclass
class Parts:
    """`original` is true if the source had Hugging Face's layout instead of MLX's.

    Where converters differ in how they store the norms, `norms_are_offsets` finds that out.
    """

    original: bool = False
    norms_are_offsets: Callable[[], bool] | None = None
    text: StoredTensors = field(default_factory=dict)
    mtp: StoredTensors = field(default_factory=dict)
    vision: StoredTensors = field(default_factory=dict)


def without_prefix(name: str) -> str:
    return _TEXT_PREFIX.sub("", name)


def sort_tensors(tensors: StoredTensors) -> Parts:
    parts = Parts()
    for stored_name, tensor in tensors.items():
        name = without_prefix(stored_name).replace(*_MTPLX_CONV)
        if name.startswith("mtp."):
            parts.mtp[name.removeprefix("mtp.")] = tensor
        elif _VISION_PREFIX.match(name):
            parts.vision[_VISION_PREFIX.sub("", name)] = tensor
        else:
            parts.text[name] = tensor
    parts.text, parts.mtp = _stack_experts(parts.text), _stack_experts(parts.mtp)
    return parts


def _stack_experts(tensors: StoredTensors) -> StoredTensors:
    result: StoredTensors = {}
    singles: dict[tuple[str, str], dict[int, Stored]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _ONE_EXPERT.fullmatch(name):
            singles[match[1], match[3]][int(match[2])] = tensor
        elif (match := _FUSED_EXPERTS.fullmatch(name)) and len(tensor.shape) == 3:
            stack, part = f"{match[1]}.switch_mlp", match[3] or ".weight"
            if match[2] == "down_proj":
                result[f"{stack}.down_proj{part}"] = tensor
            else:
                result[f"{stack}.gate_proj{part}"] = half_of_each(tensor, 0)
                result[f"{stack}.up_proj{part}"] = half_of_each(tensor, 1)
        else:
            result[name] = tensor
    for (mlp, rest), experts in singles.items():
        kinds = {number: (x.shape, x.dtype) for number, x in experts.items()}
        for number in range(len(experts)):
            if kinds.get(number) != next(iter(kinds.values())):
                raise QNextError(
                    f"The tensor {mlp}.experts.{number}.{rest} is missing or is unlike the others. "
                    "Download the model again."
                )
        result[f"{mlp}.switch_mlp.{rest}"] = stacked([experts[n] for n in range(len(experts))])
    return result
