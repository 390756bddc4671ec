"""Which block drafter is published for which model."""

from mlx_qnext.checkpoint.names import release_of

# DFlash 2 where there is one, since more of its drafts are accepted.
PUBLISHED = {
    "qwen3.8-27b": "z-lab/Qwen3.8-27B-DFlash2",
    "qwen3.8-flash-next": "incoai/Qwen3.8-Flash-Next-DFlash2",
    "qwen3.6-35b-a3b": "incoai/Qwen3.6-35B-A3B-DFlash2",
    "qwen3.6-27b": "z-lab/Qwen3.6-27B-DFlash",
    "qwen3.5-4b": "z-lab/Qwen3.5-4B-DFlash",
    "qwen3.5-9b": "z-lab/Qwen3.5-9B-DFlash",
    "qwen3.5-27b": "z-lab/Qwen3.5-27B-DFlash",
    "qwen3.5-35b-a3b": "z-lab/Qwen3.5-35B-A3B-DFlash",
    "qwen3.5-122b-a10b": "z-lab/Qwen3.5-122B-A10B-DFlash",
    "qwen3.5-397b-a17b": "z-lab/Qwen3.5-397B-A17B-DFlash",
    "qwen3-coder-next": "z-lab/Qwen3-Coder-Next-DFlash",
}


def published_drafter(model: str) -> str | None:
    return PUBLISHED.get(release_of(model) or "")
