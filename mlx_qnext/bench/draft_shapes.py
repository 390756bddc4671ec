"""Published block drafters with random 4-bit weights, to give to `load` as `draft`."""

from typing import Any

import mlx.core as mx

from mlx_qnext.bench.shapes import random_table
from mlx_qnext.checkpoint.block_draft.folder import CODEBOOKS, FOUR_BITS, draft_tensors
from mlx_qnext.checkpoint.draft_config import parse_draft_config
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.checkpoint.tensors import StoredTensors

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 248320,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 1e7,
    "sliding_window": 2048,
    "block_size": 8,
    "mask_token_id": 248077,
}
_DFLASH2 = {
    **_QWEN3,
    "architectures": ["DFlash2DraftModel"],
    "is_causal": False,
    "conv_group_size": 16,
    "conv_kernel_size": 2,
    "selector_rank": 256,
    "selector_top_k": 16,
}
_DSPARK = {**_QWEN3, "architectures": ["DSparkDraftModel"], "head_dim": 256, "markov_rank": 256}


def _sizes(hidden: int, mlp: int, sliding: int, full: int = 0) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": sliding + full,
        "layer_types": ["sliding_attention"] * sliding + ["full_attention"] * full,
    }


# Each name is that of the model's shape, and then the kind of drafter.
DRAFT_SHAPES: dict[str, dict[str, Any]] = {
    "27B-DFlash2": {
        **_DFLASH2,
        **_sizes(5120, 17408, sliding=5),
        "mask_token_id": 248070,
        "target_layer_ids": [5, 19, 33, 47, 61],
    },
    "35B-A3B-DFlash2": {
        **_DFLASH2,
        **_sizes(2048, 6144, sliding=6),
        "target_layer_ids": [1, 6, 11, 16, 22, 27, 32, 37],
    },
    # Its RoPE and norm settings are assumed.
    "Flash-Next-DFlash2": {
        **_DFLASH2,
        **_sizes(2560, 7680, sliding=5),
        "target_layer_ids": [5, 15, 25, 35, 45],
    },
    "4B-DFlash": {
        **_QWEN3,
        **_sizes(2560, 9216, sliding=5, full=1),
        "architectures": ["DFlashDraftModel"],
        "block_size": 16,
        "sliding_window": 4096,
        "target_layer_ids": [1, 5, 9, 13, 17, 21, 25, 29],
    },
    # The matrices are as published. The window, and which eight layers it reads, are assumed.
    "27B-DSpark": {
        **_DSPARK,
        **_sizes(5120, 17408, sliding=5),
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "target_layer_ids": [*range(3, 64, 8)],
    },
    "35B-A3B-DSpark": {
        **_DSPARK,
        **_sizes(2048, 6144, sliding=5),
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "draft_vocab_size": 32000,
        "target_layer_ids": [1, 9, 19, 29, 36],
    },
}


def random_drafter(settings: dict[str, Any]) -> Source:
    """A drafter with random weights, the same every time, in the types that loading gives them."""

    def tensors() -> StoredTensors:
        config = parse_draft_config(settings)
        table = draft_tensors(config)
        codebooks = {name: table.pop(name) for name in CODEBOOKS if name in table}
        arrays = random_table(table, {"quantization": FOUR_BITS}) | random_table(codebooks, {})
        if config.draft_vocab_size != config.body.vocab_size:
            arrays["d2t"] = mx.zeros(config.draft_vocab_size, mx.int64)
        return {name: held(array) for name, array in arrays.items()}

    return Source("random drafter", DEMO_FOLDER, settings, tensors)
