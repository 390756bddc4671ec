"""A checkpoint's vision tower: its sizes, its tensors, and building it when it is first used."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlx_qnext.checkpoint.config import parse_vision_config
from mlx_qnext.checkpoint.folder import HybridCheckpoint, open_hybrid
from mlx_qnext.checkpoint.identity import Identity
from mlx_qnext.checkpoint.loader import Builder
from mlx_qnext.checkpoint.shapes import vision_shapes
from mlx_qnext.checkpoint.tensors import Unchanged, open_stored
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.linear import Linear

if TYPE_CHECKING:
    from mlx_qnext.model.vision import VisionTower


class TowerLoader:
    """It opens the folder anew, because a lazy array belongs to the thread that made it."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder, self._settings = folder.resolve(), settings
        self._unchanged = Unchanged(self._folder)

    def __call__(self, dtype: mx.Dtype) -> "VisionTower":
        self._unchanged.require()
        checkpoint = open_hybrid(self._settings, open_stored(self._folder))
        return build_tower(checkpoint, self._settings, dtype)


def build_tower(
    checkpoint: HybridCheckpoint, settings: dict[str, Any], dtype: mx.Dtype
) -> "VisionTower":
    from mlx_qnext.model.vision import LayerNorm, VisionBlock, VisionTower

    config, identity = parse_vision_config(settings), Identity()
    weights = Weights(checkpoint.parts.vision, vision_shapes(config))
    dtype = mx.bfloat16 if dtype == mx.float16 else dtype  # The MLPs can overflow float16.
    builder = Builder(checkpoint.config, weights, identity, Kernels(None), dtype)

    def norm(name: str) -> LayerNorm:
        arrays = [builder.vector(f"{name}.{part}").astype(dtype) for part in ("weight", "bias")]
        builder.pending += arrays
        return LayerNorm(*arrays)

    def block(name: str) -> VisionBlock:
        builder.read(f"{name}.")
        parts = ("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
        qkv, output, up, down = (builder.linear(f"{name}.{part}") for part in parts)
        return VisionBlock(norm(f"{name}.norm1"), qkv, output, norm(f"{name}.norm2"), up, down)

    blocks = [block(f"blocks.{n}") for n in range(config.depth)]
    builder.read("")
    conv, side = builder.linear("patch_embed.proj"), math.isqrt(config.places)
    patches = Linear((conv.arrays[0].flatten(1),), bias=conv.bias)
    places = builder.vector("pos_embed.weight")[: side * side].reshape(side, side, -1)
    merger = norm("merger.norm")
    up, down = (builder.linear(f"merger.linear_fc{n}") for n in (1, 2))
    builder.pending += [*patches.arrays, places]
    builder.finish()
    digest = partial(identity.digest, None)
    return VisionTower(config, patches, places, blocks, merger, up, down, digest)
