"""Checks on a scheme's settings and tensors, and the errors for those that cannot be read."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache

import mlx.core as mx

from mlx_qnext.checkpoint.stored import Stored
from mlx_qnext.checkpoint.tensors import StoredTensors, type_name
from mlx_qnext.checkpoint.weights import Mismatch
from mlx_qnext.errors import QNextError

WORDS = (mx.int32, mx.uint32)
NEAREST = (
    "Use the original or MLX release of the model, or one in FP8, NVFP4, GPTQ, AWQ, AutoRound or "
    "compressed-tensors."
)
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


class Unreadable(QNextError):
    """A variant of a scheme that we know, which would be misread if it were loaded anyway."""


def not_read(method: object, variant: str = "") -> str:
    return (
        f"This checkpoint is quantized with {method!r}{f' ({variant})' if variant else ''}, which "
        f"mlx-qnext does not read. {NEAREST}"
    )


def unreadable(method: str, variant: str) -> Unreadable:
    return Unreadable(not_read(method, variant))


def require(method: str, key: str, value: object, known: Collection[object]) -> None:
    """Refuse a setting unless it has one of the `known` values."""
    if not any(value == each for each in known):
        raise unreadable(method, f"{key} is {value!r:.80}")


def require_known(method: str, settings: Mapping[str, object], known: Collection[str]) -> None:
    """Refuse any setting but the `known` ones, unless it is null or empty."""
    for key, value in settings.items():
        if key not in known and value not in (None, {}, []):
            raise Unreadable(
                not_read(method, f"{key} is {value!r:.80}")
                + f" If {key} has no bearing on the stored weights, remove it from config.json."
            )


def require_off(method: str, settings: Mapping[str, object], effects: Mapping[str, str]) -> None:
    """Refuse each setting that is on. `effects` says what it does to the weights."""
    for key, effect in effects.items():
        if settings.get(key):
            raise unreadable(method, f"its {key}, {settings[key]!r:.40}, {effect}")


def take(
    tensors: StoredTensors,
    name: str,
    dtypes: Collection[mx.Dtype],
    *shapes: tuple[int, ...],
) -> Stored:
    """Pop one part of a quantized matrix. Without `shapes`, any 2-D tensor is accepted."""
    if name not in tensors:
        raise Mismatch(f"The quantized checkpoint lacks the tensor {name}")
    tensor = tensors.pop(name)
    fits = tensor.shape in shapes if shapes else len(tensor.shape) == 2 and all(tensor.shape)
    if not fits or tensor.dtype not in dtypes:
        raise misfit(name, tensor)
    return tensor


def misfit(name: str, tensor: Stored) -> Unreadable:
    kind = type_name(tensor.dtype)
    return Unreadable(
        f"The tensor {name} ({kind}, shape {tensor.shape}) does not fit the checkpoint's "
        "quantization_config, or is in a layout that mlx-qnext does not read. Use the model's "
        "original release, or another quantization of it."
    )


def confirmed(
    tensor: Stored, name: str, witness: Stored, agrees: Callable[[mx.array], object]
) -> Stored:
    """`tensor`, whose first reading also checks the first row of `witness`, called `name`.

    The check waits until then so that planning reads no data. The first of a layer's experts
    stands for the others, since a model can have 75,000 such matrices.
    """
    if _LATER_EXPERT.search(name):
        return tensor

    @cache
    def check() -> None:
        with mx.stream(mx.cpu):
            if not agrees(witness.rows(0, 1)[0]):
                raise Unreadable(
                    f"The values of {name} contradict the checkpoint's quantization_config, so "
                    "its weights would be misread. Use the model's original release."
                )

    def build() -> mx.array:
        check()
        return tensor.build()

    def rows(start: int, stop: int) -> mx.array:
        check()
        return tensor.rows(start, stop)

    return replace(tensor, build=build, rows=rows, files=tensor.files | witness.files)
