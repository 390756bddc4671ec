"""LoRA adapters, as mlx-lm and PEFT save them."""

from mlx_qnext.checkpoint.lora.attaching import adapted
from mlx_qnext.checkpoint.lora.files import Adapter, open_adapter

__all__ = ["Adapter", "adapted", "open_adapter"]
