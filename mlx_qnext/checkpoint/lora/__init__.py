"""LoRA adapters, as mlx-lm and PEFT save them."""

from mlx_qnext.checkpoint.lora.attaching import adapt_module, adapted
from mlx_qnext.checkpoint.lora.files import Adapter, open_adapter

__all__ = ["Adapter", "adapt_module", "adapted", "open_adapter"]
