"""Refuses a model from its list of files and its config alone, so that no weight is downloaded."""

from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from typing import Literal

from mlx_qnext.checkpoint.architectures import architecture_of
from mlx_qnext.checkpoint.config import Settings
from mlx_qnext.checkpoint.draft_config import is_drafter
from mlx_qnext.checkpoint.schemes import decode_scheme
from mlx_qnext.checkpoint.schemes.refusals import Unreadable
from mlx_qnext.errors import QNextError

Role = Literal["model", "mtp", "draft"]  # The option that named a checkpoint.

GGUF_REMEDY = (
    "Use the model that it was made from, or an MLX release of it such as mlx-community's; "
    "`mlx-qnext convert` quantizes the original to any width."
)
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".onnx", ".npz", ".h5", ".msgpack")
_MOST_NAMED = 8
# Besides its own format, mlx-lm reads these for at least some of its architectures.
_MLX_LM_METHODS = (
    "awq",
    "bitnet",
    "compressed-tensors",
    "fp8",
    "gptq",
    "modelopt",
    "mxfp4",
    "mxfp8",
)


def is_mtp_head(settings: Settings) -> bool:
    return settings["model_type"].endswith("_mtp")


def check_role(model: object, settings: Settings, role: Role | None) -> None:
    """Refuse an MTP head or a drafter that was given as something else. None allows any role."""
    if role not in (None, "mtp") and is_mtp_head(settings):
        raise QNextError(f"{model} is only an MTP head. Name its model, and give this as mtp.")
    if role not in (None, "draft") and is_drafter(settings):
        raise QNextError(f"{model} is only a drafter. Name its model, and give this as draft.")


def check_files(model: object, files: Collection[str], name_of: Callable[[str], object]) -> None:
    """Require a config and safetensors. `name_of` gives the name of a model in a subfolder."""
    paths = sorted(map(PurePosixPath, files))
    weighted = {path.parent for path in paths if path.suffix == ".safetensors"}
    if "config.json" in files and PurePosixPath() in weighted:
        return
    if inner := [x.parent for x in paths if x.name == "config.json" and x.parent in weighted]:
        names = ", ".join(str(name_of(str(folder))) for folder in inner[:_MOST_NAMED])
        more = f", or one of {len(inner) - _MOST_NAMED} more" * (len(inner) > _MOST_NAMED)
        raise QNextError(f"{model} keeps its models in subfolders. Name one: {names}{more}.")
    if gguf := next((path for path in paths if path.suffix.lower() == ".gguf"), None):
        raise QNextError(
            f"{model} holds GGUF files ({gguf}), which mlx-qnext does not read. {GGUF_REMEDY}"
        )
    if "adapter_config.json" in files:
        raise QNextError(f"{model} is a LoRA adapter. Name its model, and give this as adapter.")
    if "config.json" not in files:
        raise QNextError(
            f"{model} has no config.json, so it is not a checkpoint. "
            "Name a folder or a repository that holds config.json and the .safetensors files."
        )
    found = next((path for path in paths if path.suffix in _OTHER_FORMATS), None)
    other = f" {found} is in a format that mlx-qnext does not read." if found else ""
    raise QNextError(
        f"{model} has no .safetensors files.{other} "
        "Use a Hugging Face or MLX checkpoint in safetensors."
    )


def check_settings(model: object, settings: Settings) -> None:
    """Refuse an architecture or a quantization that neither our graph nor mlx-lm reads."""
    if architecture := architecture_of(settings):
        try:
            architecture.parse_config(settings)
            decode_scheme(settings, {})
            return
        except QNextError as error:
            if architecture.is_hybrid or isinstance(error, Unreadable):  # Else mlx-lm may do.
                raise
    refuse_own_code(model, settings)
    from mlx_lm.utils import _get_classes

    try:
        _get_classes(settings)
    except ValueError:
        raise QNextError(
            f"{model} holds a {settings['model_type']!r} model, which neither mlx-qnext nor mlx-lm "
            "implements. Use a language model that one of them knows."
        ) from None
    scheme = settings.get("quantization_config")
    method = scheme.get("quant_method") if isinstance(scheme, dict) else None
    if method and method not in _MLX_LM_METHODS and not settings.get("quantization"):
        raise QNextError(
            f"{model} runs through mlx-lm, which does not read its {method!r} quantization. "
            "Use the original or MLX release of the model."
        )


def refuse_own_code(model: object, settings: Settings) -> None:
    if "model_file" in settings:
        raise QNextError(
            f"{model} needs its own Python code, which mlx-qnext never runs. Use another model."
        )
