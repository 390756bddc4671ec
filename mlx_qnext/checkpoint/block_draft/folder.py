"""Opens a block drafter, and checks its config and tensors against a model. Reads no weights."""

import math
import os
from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.checkpoint.block_draft.published import published_drafter
from mlx_qnext.checkpoint.draft_config import QWEN3, naming_drafter, parse_draft_config
from mlx_qnext.checkpoint.hub_cache import HubName
from mlx_qnext.checkpoint.names import release_of
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.checkpoint.stored import Stored
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.checkpoint.weights import (
    LM_HEAD,
    Mismatch,
    Table,
    TensorSpec,
    Weights,
    matrix,
    under,
)
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.model.block_draft.config import DraftConfig
from mlx_qnext.model.config import ModelConfig

FOUR_BITS = QuantConfig(bits=4, group_size=64, mode="affine")
# Only single rows of these are read, so quantizing them would save no time.
CODEBOOKS = (
    "candidate_selector.predecessor_codebook.weight",
    "candidate_selector.successor_codebook.weight",
    "markov_head.markov_w1.weight",
)
# Copies of the target's embeddings, the inverse of `d2t`, and what the draft policy replaces.
_UNUSED = ("embed_tokens.", "t2d", "confidence_head.")


@dataclass(frozen=True)
class DraftCheckpoint:
    """`token_offsets` is what to add to each logit's index to get its token, if anything is."""

    source: Source
    config: DraftConfig
    weights: Weights
    token_offsets: Stored | None = None

    def quant_at_load(self, name: str) -> QuantConfig | None:
        """How loading quantizes a tensor, if it does."""
        spec = self.weights.table[name]
        is_plain_matrix = spec.quantizable and not self.weights[name].quant
        fits = spec.shape[-1] % FOUR_BITS["group_size"] == 0
        return FOUR_BITS if is_plain_matrix and fits and name not in CODEBOOKS else None

    def loaded_size(self, dtype: mx.Dtype) -> int:
        """In bytes. Key and value matrices count twice: for the block, and for the context."""
        total = 0.0
        for name, spec in self.weights.table.items():
            quant = self.weights[name].quant or self.quant_at_load(name)
            size = float(dtype.size)
            if quant and name not in CODEBOOKS:
                size = quant["bits"] / 8 + 2 * dtype.size / quant["group_size"]
            copies = 2 if "k_proj" in name or "v_proj" in name else 1
            total += copies * math.prod(spec.shape) * size
        return int(total)


def draft_dtype(model_dtype: mx.Dtype) -> mx.Dtype:
    """Drafters are trained in bfloat16, so nothing keeps their values within float16's range."""
    return mx.float32 if model_dtype == mx.float32 else mx.bfloat16


def open_drafter(
    draft: str | os.PathLike[str] | Source, model: str, target: ModelConfig
) -> DraftCheckpoint:
    """The drafter in a folder or on the hub, for the model with this name and config."""
    if isinstance(draft, str) and HubName.parse(draft):
        with naming_drafter(draft):  # Before gigabytes are downloaded.
            _require_release(draft, model)
    source = draft if isinstance(draft, Source) else Source.find(draft, "draft")
    with naming_drafter(source.name):
        config = parse_draft_config(source.settings)
        _require_sizes(config, model, target)
        _require_release(source.name, model)
        tensors = _normalized(source.tensors())
        offsets = _token_offsets(tensors, config)
        table = draft_tensors(config, own_head=LM_HEAD in tensors)
        return DraftCheckpoint(source, config, Weights(tensors, table), offsets)


def draft_tensors(config: DraftConfig, own_head: bool = False) -> Table:
    body, hidden, vocab = config.body, config.body.hidden_size, config.body.vocab_size
    layer = QWEN3.layer_tensors(body, body.layers[0])
    if conv := config.conv:
        parts = {
            "base_kernel": TensorSpec((2, conv.taps, hidden)),
            "kernel_projection.weight": matrix(2 * conv.taps * hidden // conv.group_size, hidden),
        }
        layer |= under("attention_conv", parts) | under("mlp_conv", parts)
    table = {
        "fc.weight": matrix(hidden, config.tapped_size),
        "hidden_norm.weight": TensorSpec((hidden,)),
        "norm.weight": TensorSpec((hidden,)),
    }
    for index in range(len(body.layers)):
        table |= under(f"layers.{index}", layer)
    if selector := config.selector:
        table |= dict.fromkeys(CODEBOOKS[:2], matrix(vocab, selector.rank))
        table["candidate_selector.hidden_projection.weight"] = matrix(selector.rank, hidden)
    if rank := config.markov_rank:
        table[CODEBOOKS[2]] = matrix(vocab, rank)
        table["markov_head.markov_w2.weight"] = matrix(config.draft_vocab_size, rank)
    if own_head or config.draft_vocab_size != vocab:
        table[LM_HEAD] = matrix(config.draft_vocab_size, hidden)
    return table


def _require_sizes(config: DraftConfig, model: str, target: ModelConfig) -> None:
    layers = len(target.layers)
    sizes = {
        "a hidden size of {}": (config.body.hidden_size, target.hidden_size),
        "a vocabulary of {}": (config.body.vocab_size, target.vocab_size),
        "{} layers": (config.target_layers or layers, layers),
        "at least {} layers": (max(config.taps[-1] + 1, layers), layers),
    }
    for text, (wanted, found) in sizes.items():
        if wanted != found:
            cause = f"It is for a model with {text.format(wanted)}, and {model} has {found}."
            raise _wrong_drafter(cause, model)


def _require_release(name: str, model: str) -> None:
    """Releases of one size have the same shapes, so only their names tell them apart."""
    ours, theirs = release_of(model), release_of(name)
    if ours and theirs and ours != theirs:
        raise _wrong_drafter(f"By their names, it is for {theirs}, and the model is {ours}.", model)


def _wrong_drafter(cause: str, model: str) -> QNextError:
    remedy = published_drafter(model) or "a drafter that was trained for this model"
    return QNextError(f"{cause} Use {remedy}.")


def _normalized(tensors: StoredTensors) -> StoredTensors:
    """z-lab stores the selector's codebooks without `.weight`, and MLX conversions with it."""
    return {
        f"{name}.weight" if name.endswith("_codebook") else name: tensor
        for name, tensor in tensors.items()
        if not name.startswith(_UNUSED)
    }


def _token_offsets(tensors: StoredTensors, config: DraftConfig) -> Stored | None:
    offsets, size = tensors.pop("d2t", None), config.draft_vocab_size
    if size == config.body.vocab_size:
        return None
    if offsets is None or offsets.shape != (size,):
        raise Mismatch(f"The checkpoint lacks a tensor d2t of shape ({size},)")
    return offsets
