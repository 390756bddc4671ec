"""Opens a checkpoint for our own graph: its architecture, its config and its checked weights."""

from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlx_qnext.checkpoint.architectures import Architecture, architecture_of
from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.config import FORMAT_KEY, Settings
from mlx_qnext.checkpoint.identity import Identity
from mlx_qnext.checkpoint.layouts import Parts, sort_tensors
from mlx_qnext.checkpoint.norms import offset_finder, read_as_gains, zero_centred_names
from mlx_qnext.checkpoint.schemes import decode_scheme
from mlx_qnext.checkpoint.shards import take_tables
from mlx_qnext.checkpoint.stored import Stored, held
from mlx_qnext.checkpoint.tensors import StoredTensors, Tensors
from mlx_qnext.checkpoint.weights import LM_HEAD, Weights
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.config import ModelConfig


@dataclass(frozen=True)
class Checkpoint:
    """The language model's tensors are in `weights`, and the others in `parts`."""

    architecture: Architecture
    config: ModelConfig
    weights: Weights
    parts: Parts
    identity: Identity = field(default_factory=Identity)  # Filled in as the model is built.

    def builder(self, kernels: Kernels, dtype: mx.Dtype, kv_bits: int | None = None) -> Builder:
        return Builder(self.config, self.weights, self.identity, kernels, dtype, kv_bits)


def open_checkpoint(settings: Settings, tensors: Tensors | StoredTensors) -> Checkpoint:
    """Check `tensors` against config.json's `settings`, and take them over. Reads no data."""
    architecture = architecture_of(settings)
    assert architecture is not None
    config = architecture.parse_config(settings)
    stored = {name: x if isinstance(x, Stored) else held(x) for name, x in tensors.items()}
    tables = take_tables(stored, architecture.tensors(config))
    parts = sort_tensors(decode_scheme(settings, stored))
    tensors.clear()
    architecture.normalize(parts, settings)
    # As in transformers, an LM head that is still there wins over a config that ties it.
    config = replace(config, tied_embeddings=config.tied_embeddings and LM_HEAD not in parts.text)
    weights = Weights(parts.text, architecture.tensors(config), zero_centred=parts.original)
    weights.on_disk = tables
    if architecture.norms_vary and not parts.original:
        is_recorded = settings.get(FORMAT_KEY, {}).get("norms") == "zero_centred"
        parts.norms_are_offsets = offset_finder(weights, is_recorded)
        read_as_gains(weights, zero_centred_names(weights), parts.norms_are_offsets)
    return Checkpoint(architecture, config, weights, parts)
