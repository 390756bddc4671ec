"""The architectures that run on our own graph, by `model_type`."""

from mlx_qnext.checkpoint.architectures.base import Architecture
from mlx_qnext.checkpoint.architectures.llama import Llama
from mlx_qnext.checkpoint.architectures.qwen3_5 import QwenHybrid
from mlx_qnext.checkpoint.architectures.qwen4 import Qwen4
from mlx_qnext.checkpoint.config import Settings

ARCHITECTURES: dict[str, Architecture] = {
    name: family(name) for family in (QwenHybrid, Qwen4, Llama) for name in family.model_types
}


def architecture_of(settings: Settings) -> Architecture | None:
    return ARCHITECTURES.get(str(settings.get("model_type")).removesuffix("_text"))
