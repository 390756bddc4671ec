"""Tiny block drafters for `demo`: random ones of each kind, and a trained DFlash 2."""

import json
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

from mlx_qnext.checkpoint.block_draft.folder import draft_tensors
from mlx_qnext.checkpoint.draft_config import parse_draft_config
from tests.support import tiny
from tests.support.paths import DATA

TRAINED = DATA / "demo-dflash2"
REFERENCES = tiny.REFERENCES / "drafters.safetensors"
QUESTIONS = [
    "What are you?",
    "What is 23 + 45?",
    "Repeat: the red cat sat on a big old mat",
    "Replace cat with dog: my cat saw 17 zorbs, Oslo",
]

WINDOW = 20
TOKENS = np.random.RandomState(0).randint(1000, size=90).tolist()
# The positions of the anchors that have references: before, at and past the window's end.
ANCHORS = [3, 11, 20, 21, 33, 89]
LOGIT_STRIDE = 16  # Only every so many logits are stored.

_BODY = {
    "model_type": "qwen3",
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "use_sliding_window": True,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention"] * 2,
}
_OWN = {"mask_token_id": 1015, "target_layer_ids": [0, 2]}
_SELECTOR = {"conv_group_size": 16, "conv_kernel_size": 2, "selector_rank": 8, "selector_top_k": 16}
CONFIGS = {
    "dflash": _BODY
    | {
        "architectures": ["DFlashDraftModel"],
        "num_target_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"],
        "dflash_config": _OWN | {"block_size": 16},
    },
    "dflash2": _BODY
    | {
        "architectures": ["DFlash2DraftModel"],
        "num_target_layers": 4,
        "is_causal": False,
        "dflash_config": _OWN | _SELECTOR | {"block_size": 8},
    },
    # SpecForge's format.
    "dspark": _BODY
    | {
        "architectures": ["DSparkDraftModel"],
        "num_target_layers": 4,
        "block_size": 7,
        "layer_types": ["full_attention"] * 2,
        "dflash_config": _OWN
        | {"projector_type": "dspark", "markov_rank": 64, "enable_confidence_head": True},
    },
    # speculators' format, with a smaller vocabulary.
    "speculators": {
        "architectures": ["Qwen3DSparkModel"],
        "speculators_model_type": "dspark",
        "transformer_layer_config": _BODY,
        "aux_hidden_state_layer_ids": [1, 3],
        "block_size": 8,
        "draft_vocab_size": 320,
        "mask_token_id": 1015,
        "markov_rank": 64,
        "sample_from_anchor": True,
        "sliding_window_non_causal": False,
    },
}


def references():
    """What `draft_oracle.py` computed with the dflash package and SpecForge."""
    return load_file(REFERENCES)


def random_tensor(name, shape):
    """A matrix lies on a grid of 16 levels, so that quantizing it at load loses nothing."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name == "d2t":
        return np.sort(random.permutation(1024)[: shape[0]]) - np.arange(shape[0])
    if len(shape) != 2:
        return random.uniform(0.5, 1.5, shape).astype(np.float32)
    levels = random.randint(-8, 8, shape)
    levels[:, ::64], levels[:, 1::64] = -8, 7
    return (levels * (0.25 if "codebook" in name else 2**-5)).astype(np.float32)


def write(folder, name, changes=None):
    """One of `CONFIGS`, with the tensors that its own package has."""
    shapes = json.loads(REFERENCES.with_suffix(".json").read_text())[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | (changes or {})))
    tensors = {key: random_tensor(key, shape) for key, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_for_tiny(folder, name):
    """One of `CONFIGS` in z-lab's format, resized for the hybrids of `tiny`."""
    own = CONFIGS[name]["dflash_config"] | {"mask_token_id": tiny.VOCAB - 1}
    settings = CONFIGS[name] | {"vocab_size": tiny.VOCAB, "hidden_size": 64, "dflash_config": own}
    table = draft_tensors(parse_draft_config(settings))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    tensors = {key: random_tensor(key, spec.shape) for key, spec in table.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
