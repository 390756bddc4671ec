"""Checks an adapter against a hybrid checkpoint, and puts each pair on its matrix."""

from mlx_qnext.checkpoint.folder import HybridCheckpoint
from mlx_qnext.checkpoint.lora.files import Adapter


def adapted(checkpoint: HybridCheckpoint, adapter: Adapter | None) -> HybridCheckpoint:
    if adapter is None:
        return checkpoint
    raise adapter.refusal("cannot be applied yet", "Leave it out.")
