"""Tiny checkpoints in Hugging Face's layout, with every weight random.

Their tensor names and shapes come from transformers, by way of scripts/make_references.py.
Nothing is symmetric or default: that would hide a swapped head or a norm shifted twice.
"""

import json
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.paths import DATA

REFERENCES = DATA / "references"
VOCAB = 320
TOKENS = np.random.RandomState(5).randint(0, VOCAB, 24).tolist()
CONTROLS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]

_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
}
_THREE_TO_ONE = {
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
}
# Twelve experts, so that sorting their names as text would go wrong.
_EXPERTS = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
_ROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_VISION = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
    "patch_size": 4,
}
_NEXT = _TEXT | _EXPERTS | {"model_type": "qwen3_next", "rope_theta": 100.0}

CONFIGS = {
    "next": _NEXT
    | {
        "partial_rotary_factor": 0.25,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    "next_unusual": _NEXT
    | _THREE_TO_ONE
    | {
        "partial_rotary_factor": 0.5,
        "rope_scaling": _YARN,
        "norm_topk_prob": False,
        "mlp_only_layers": [1],
        "full_attention_interval": 2,
    },
    "dense": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _TEXT
        | _THREE_TO_ONE
        | {"rope_parameters": _ROPE, "tie_word_embeddings": True},
        "vision_config": _VISION,
    },
    "dense_text": _TEXT
    | {"model_type": "qwen3_5_text", "rope_parameters": _ROPE, "attention_bias": True},
    "moe": {
        "model_type": "qwen3_5_moe",
        "text_config": _TEXT
        | _EXPERTS
        | {"num_hidden_layers": 8, "rope_parameters": _ROPE | _YARN},
        "vision_config": _VISION,
    },
}
# Attention turns sparse at the twelfth token, and the tenth of TOKENS ends a document. With only
# a few indexer heads, many blocks would tie at a score of zero.
_QWEN4 = _TEXT | {
    "rope_parameters": _ROPE,
    "layer_types": ["linear_attention"] * 2 + ["full_attention"] * 2,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "eos_token_id": TOKENS[9],
}
_NGRAMS = {
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 101,
    "make_ngram_vocab_size_divisible_by": 24,
    "split_ngram_parts": 12,
}
# The hybrids with several residual streams.
QWEN4_CONFIGS = {
    "flash_next": {
        "model_type": "qwen4_exp",
        "text_config": _QWEN4 | _EXPERTS | _NGRAMS,
        "vision_config": _VISION,
    },
    # Every setting that Flash-Next shares with transformers' defaults has another value here.
    "qwen4_moe": _QWEN4
    | _EXPERTS
    | _NGRAMS
    | {
        "model_type": "qwen4_moe_text",
        "rope_parameters": _ROPE | _YARN,
        "layer_types": ["linear_attention", "indexed_attention"] * 2,
        "output_gate_type": None,
        "norm_topk_prob": False,
        "hc_count": 3,
        "indexer_budget": 9,
        "indexer_compress_ratio": 3,
        "ple_layer_ids": [1, 3],
        "ple_embed_dim": 96,
        "ple_conv_kernel_size": 3,
        "ngram_size": 4,
        "heads_per_ngram": 1,
    },
    "qwen4": {"model_type": "qwen4", "text_config": _QWEN4, "vision_config": _VISION},
}
HYBRID_CONFIGS = CONFIGS | QWEN4_CONFIGS
_PLAIN = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# With these values some pairs are slowed, some are blended and some are left alone.
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 5.0}

# The architectures with plain attention only.
PLAIN_CONFIGS = {
    "llama": _PLAIN
    | _GROUPED
    | {
        "model_type": "llama",
        "tie_word_embeddings": False,
        "rope_theta": 100.0,
        "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 64},
    },
    "llama_biased": _PLAIN
    | {
        "model_type": "llama",
        "num_attention_heads": 2,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0},
    },
    # mlx-lm reads this one differently: it would tie the LM head and ignore both RoPE settings.
    "llama_unusual": _PLAIN
    | _GROUPED
    | {
        "model_type": "llama",
        "num_key_value_heads": 1,
        "original_max_position_embeddings": 32,
        "rope_parameters": _LLAMA3 | {"rope_theta": 50.0, "original_max_position_embeddings": 64},
    },
    "qwen3": _PLAIN
    | _GROUPED
    | {"model_type": "qwen3", "tie_word_embeddings": True, "rope_theta": 100.0},
    "qwen3_yarn": _PLAIN
    | _GROUPED
    | {
        "model_type": "qwen3",
        "tie_word_embeddings": False,
        "mlp_bias": True,  # Qwen3 ignores it.
        "rope_parameters": _YARN | {"rope_theta": 100.0, "beta_fast": 8, "attention_factor": 1.3},
    },
}
ALL_CONFIGS = HYBRID_CONFIGS | PLAIN_CONFIGS
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
    "vocab_size": VOCAB,
    "max_position_embeddings": 512,
}


def inventory(name):
    return json.loads((REFERENCES / f"{name}.json").read_text())


def reference(name):
    """transformers' logits for TOKENS, and a hybrid's first SSM state after them."""
    return load_file(REFERENCES / f"{name}.safetensors")


def random_tensor(name, shape):
    # RandomState's streams are frozen, so the stored references hold in every NumPy.
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith(("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")):
        return _hash_constants(name, shape[0], random)
    if name.endswith("A_log"):
        values = random.permutation(np.linspace(-7, 1, shape[0]))  # Some heads barely forget.
    elif name.endswith("linear_attn.norm.weight"):
        values = random.uniform(0.5, 1.5, shape)
    elif len(shape) == 1:
        values = random.normal(0, 0.3, shape)
    else:
        values = random.normal(0, shape[-1] ** -0.5, shape)
    return values.astype(np.float32)


def _hash_constants(name, count, random):
    """These are not the constants that the config implies, so the stored ones must be read."""
    if name.endswith("multipliers"):
        return 2 * random.randint(0, 2**52, count, np.int64) + 1
    sizes = np.array([97, 101, 89, 103][:count], np.int64)
    return sizes if name.endswith("sizes") else np.cumsum(sizes) - sizes


def random_tensors(shapes):
    return {name: random_tensor(name, shape) for name, shape in shapes.items()}


def tensors_of(name, shapes=None):
    """The weights of one of `ALL_CONFIGS`. Only the hybrids store a gain as an offset from one."""
    tensors = random_tensors(shapes or inventory(name))
    gains = [key for key in tensors if name in PLAIN_CONFIGS and key.endswith("norm.weight")]
    return tensors | {key: tensors[key] + 1 for key in gains}


def write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: n for n, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS[:2])
    tokenizer.add_tokens(CONTROLS[2:])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    template = REFERENCES.parent / "checkpoints" / "Qwen--Qwen3.6-35B-A3B" / "chat_template.jinja"
    (folder / "chat_template.jinja").write_bytes(template.read_bytes())
    return folder
