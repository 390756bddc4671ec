"""Published architectures with random 4-bit weights, in memory or as a temporary folder."""

import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx

from mlx_qnext.checkpoint.architectures import ARCHITECTURES, architecture_of
from mlx_qnext.checkpoint.config import FORMAT_KEY, FORMAT_VERSION, count, text_settings
from mlx_qnext.checkpoint.hub import DEMO_FOLDER
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.checkpoint.tensors import StoredTensors, Tensors
from mlx_qnext.checkpoint.vision import parse_vision_config, vision_tensors
from mlx_qnext.checkpoint.weights import Table, under
from mlx_qnext.conversion.recipes import quant_for, requested_quant
from mlx_qnext.errors import QNextError
from mlx_qnext.model.config import NgramConfig
from mlx_qnext.util.files import flush_to_disk, read_json

_COMMON = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 4,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "quantization": {"bits": 4, "group_size": 64},
}
_A3B = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_TOWER = {
    "model_type": "qwen3_5",
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "deepstack_visual_indexes": [],
}
_SMALL_TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
SHAPES: dict[str, dict[str, Any]] = {
    "0.8B": {
        **_COMMON,
        "model_type": "qwen3_5",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "27B": {
        **_COMMON,
        "model_type": "qwen3_5",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "35B-A3B": {
        **_COMMON,
        **_A3B,
        "model_type": "qwen3_5_moe",
        "num_hidden_layers": 40,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    "Next-80B-A3B": {
        **_COMMON,
        **_A3B,
        "model_type": "qwen3_next",
        "vocab_size": 151936,
        "num_hidden_layers": 48,
        "intermediate_size": 5120,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
    },
    "Flash-Next": {
        **_COMMON,
        "model_type": "qwen4_exp",
        "quantization": {"bits": 4, "group_size": 32},
        "num_hidden_layers": 48,
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "indexer_n_heads": 4,
        "indexer_head_dim": 128,
        "ple_layer_ids": [2],
        "eos_token_id": 248044,
        "split_ngram_parts": 128,
        # A hundredth of the published table. A token reads as many rows of it.
        "ngram_vocab_size_base": 200_000,
    },
}
_SHARD_BYTES = 2**30
_IMAGE_TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_IMAGE_TEMPLATE = (
    "<|im_start|>user\n" + "".join(_IMAGE_TOKENS) + "{{ messages[0].content[-1].text }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n"
)


def random_tensors(settings: dict[str, Any]) -> Tensors:
    """A lazy MLX checkpoint for `settings`, the same every time. Matmuls keep unit variance."""
    architecture = ARCHITECTURES[settings["model_type"]]
    config = architecture.parse_config(settings)
    table = architecture.tensors(config)
    constants: Tensors = {}
    for index, layer in enumerate(config.layers):
        if layer.ngram:
            stem = f"layers.{index}.ple.ple_embedding"
            constants |= {f"{stem}.{name}": x for name, x in _hash_constants(layer.ngram).items()}
            shards = count(text_settings(settings), "split_ngram_parts", 1)
            whole = table.pop(f"{stem}.ngram_embedding.weight")
            shard = replace(whole, shape=(layer.ngram.rows // shards, layer.ngram.dim))
            table |= {f"{stem}.ngram_embedding.shards.{n}.weight": shard for n in range(shards)}
    named = {architecture.stored_name(n): x for n, x in table.items() if n not in constants}
    tensors = random_table(named, settings)
    tensors |= {architecture.stored_name(name): x for name, x in constants.items()}
    if "vision_config" in settings:
        tower = vision_tensors(parse_vision_config(settings, config))
        tensors |= random_table(under("vision_tower", tower), {})
    return tensors


def random_source(settings: dict[str, Any], folder: Path = DEMO_FOLDER) -> Source:
    """A model with random weights and an MTP head. Its tokenizer and template are in `folder`."""

    def tensors() -> StoredTensors:
        architecture = ARCHITECTURES[settings["model_type"]]
        mtp = under("mtp", architecture.mtp_tensors(architecture.parse_config(settings)))
        return {
            n: held(x) for n, x in (random_tensors(settings) | random_table(mtp, settings)).items()
        }

    record = {"format": FORMAT_VERSION, "mtp_norms": "zero_centred"}
    return Source("random weights", folder, settings | {FORMAT_KEY: record}, tensors)


def with_tower(name: str, shape: dict[str, Any] | None = None) -> dict[str, Any]:
    """The config of a shape, or of a changed `shape` of that name, with its vision tower."""
    text = dict(shape or SHAPES[name])
    if text["model_type"] == "qwen3_next":
        raise QNextError(f"{name} has no vision tower. Leave out --picture.")
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [11, 11, 10]}
    tower = _TOWER | (_SMALL_TOWER if name == "0.8B" else {})
    tower |= {"model_type": "qwen4_exp"} if text["model_type"] == "qwen4_exp" else {}
    return {
        "model_type": text["model_type"],
        "quantization": _with_exceptions(text, text.pop("quantization")),
        "text_config": text,
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]},
    }


def random_table(table: Table, settings: dict[str, Any]) -> Tensors:
    wanted = settings.get("quantization")
    requested = requested_quant(wanted["bits"], wanted["group_size"]) if wanted else None
    architecture = architecture_of(settings)
    has_offsets = architecture is not None and architecture.norms_vary  # As mlx-vlm stores them.
    tensors: Tensors = {}
    for seed, (name, spec) in enumerate(table.items()):
        key, shape = mx.random.key(seed), spec.shape
        if not spec.quantizable:
            low, high = (0.5, 1.5) if "norm" in name else (-4, 0) if "A_log" in name else (-1, 1)
            values = mx.random.uniform(low, high, shape, key=key)
            values = values - 1 if has_offsets and spec.zero_centred else values
            tensors[name] = values.astype(mx.bfloat16)
        elif quant := quant_for(name, shape[-1], requested):
            *rows, inputs = shape
            levels, stem = 2 ** quant["bits"], name.removesuffix("weight")
            scale = (12 / inputs) ** 0.5 / levels
            groups = (*rows, inputs // quant["group_size"])
            # Words are drawn in halves, as `randint` goes through float32 and would lose low bits.
            halves = (*rows, inputs * quant["bits"] // 16)
            tensors[name] = mx.random.randint(0, 2**16, halves, mx.uint16, key=key).view(mx.uint32)
            for part, value in (("scales", scale), ("biases", -scale * (levels - 1) / 2)):
                tensors[stem + part] = mx.contiguous(mx.full(groups, value, mx.bfloat16))
        else:
            values = mx.random.normal(shape, scale=shape[-1] ** -0.5, key=key)
            tensors[name] = values.astype(mx.bfloat16)
    return tensors


@contextmanager
def shape_folder(settings: dict[str, Any], weights: bool = True) -> Iterator[Path]:
    """A temporary checkpoint, with a tokenizer as large as the real one."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if weights:
            _write_weights(settings, folder)
        for name in ("tokenizer_config.json", "chat_template.jinja"):
            shutil.copyfile(DEMO_FOLDER / name, folder / name)
        tokenizer = read_json(DEMO_FOLDER / "tokenizer.json")
        added = tokenizer["added_tokens"]
        if "vision_config" in settings:
            new = added[-1]["id"] + 1
            added += [added[0] | {"id": n, "content": x} for n, x in enumerate(_IMAGE_TOKENS, new)]
            settings = settings | {"vision_start_token_id": new, "image_token_id": new + 1}
            (folder / "chat_template.jinja").write_text(_IMAGE_TEMPLATE, encoding="utf-8")
        _grow_vocabulary(tokenizer, text_settings(settings)["vocab_size"])
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
        (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8")
        yield folder


def _with_exceptions(text: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    """mlx-vlm must be told of each matrix that is quantized differently, as the routers are."""
    architecture = ARCHITECTURES[text["model_type"]]
    requested, listed = requested_quant(usual["bits"], usual["group_size"]), dict(usual)
    for name, spec in architecture.tensors(architecture.parse_config(text)).items():
        quant = spec.quantizable and quant_for(name, spec.shape[-1], requested)
        if quant and quant != requested:
            listed[architecture.stored_name(name).removesuffix(".weight")] = quant
    return listed


def _hash_constants(ngram: NgramConfig) -> Tensors:
    size = (ngram.rows // ngram.heads - 1) | 1
    constants = {
        "layer_multipliers": [3 ** (28 - n) for n in range(ngram.size)],
        "ngram_heads_vocab_sizes": [size - 2 * n for n in range(ngram.heads)],
        "ngram_heads_offsets": [size * n for n in range(ngram.heads)],
    }
    return {name: mx.array(values, mx.int64) for name, values in constants.items()}


def _write_weights(settings: dict[str, Any], folder: Path) -> None:
    tensors = random_tensors(settings)
    if (size := sum(x.nbytes for x in tensors.values())) > shutil.disk_usage(folder).free:
        raise QNextError(f"{folder.parent} has no room for {size / 1e9:.1f} GB. Set TMPDIR.")
    ends = itertools.accumulate(x.nbytes for x in tensors.values())
    shards = {name: end // _SHARD_BYTES for name, end in zip(tensors, ends, strict=True)}
    for number, names in itertools.groupby(shards, shards.get):
        shard = {name: tensors.pop(name) for name in names}
        path = folder / f"model-{number}.safetensors"
        mx.save_safetensors(str(path), shard, {"format": "mlx"})
        flush_to_disk(path)  # Otherwise it would still be written out during a measurement.
    del shard
    mx.clear_cache()


def _grow_vocabulary(tokenizer: dict[str, Any], size: int) -> None:
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    pieces = list(vocab)
    vocab |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    for left, right in itertools.product(pieces, repeat=2):
        if len(vocab) >= size:
            break
        if left + right not in vocab:
            vocab[left + right] = len(vocab)
            merges.append([left, right])
