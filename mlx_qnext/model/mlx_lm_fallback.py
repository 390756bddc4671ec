"""Any other model that mlx-lm knows, run by mlx-lm's own graph behind the engine's interface."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.interface import ForwardBatch, ForwardOutput


@dataclass(frozen=True)
class MlxLmCache:
    lengths: tuple[int, ...]
    layers: list[Any]  # mlx-lm changes these in place.

    def arrays(self) -> list[Any]:
        return [layer.state for layer in self.layers]

    def fork(self) -> "MlxLmCache":
        """The two share their arrays until one writes, and then MLX copies them."""
        return deepcopy(self)

    def compact(self) -> "MlxLmCache":
        return self

    def reserve(self, total: int, copy: bool = False) -> "MlxLmCache":
        return self

    def moved(self, old: "MlxLmCache", new: "MlxLmCache") -> "MlxLmCache":
        return self

    def holdings(self) -> dict[int, int]:
        leaves = tree_flatten(self.arrays()) if self.lengths[0] else []
        return {id(self): sum(x.nbytes for _, x in leaves if isinstance(x, mx.array))}


class MlxLmModel:
    """Its "hidden states" are already logits, because mlx-lm's models have no separate LM head."""

    separate_lm_head = immutable_cache = batches = reads_tokens = False

    def __init__(self, module: Any, context_length: int | None) -> None:
        from mlx_lm.models.cache import can_trim_prompt_cache

        self.module, self.kernels = module, Kernels(runner=None)
        # This pass is never evaluated. Its shape gives the size, which configs spell in many ways.
        self.vocab_size: int = module(mx.array([[0]]), cache=self.new_cache().layers).shape[-1]
        self.context_length = context_length
        self.recurrent = not can_trim_prompt_cache(self.new_cache().layers)

    def new_cache(self, capacity: int = 0) -> MlxLmCache:
        from mlx_lm.models.cache import make_prompt_cache

        return MlxLmCache((0,), make_prompt_cache(self.module))

    def forward(self, batch: ForwardBatch, cache: MlxLmCache) -> ForwardOutput:
        logits = self.module(batch.tokens, cache=cache.layers)
        after = MlxLmCache((cache.lengths[0] + batch.tokens.shape[1],), cache.layers)
        return ForwardOutput(logits, after, cache.layers[len(cache.layers) // 2].state)

    def logits(self, hidden_states: mx.array) -> mx.array:
        return hidden_states

    def export_caches(self, caches: Sequence[MlxLmCache]) -> Any:
        return [{"length": cache.lengths[0], "layers": cache.arrays()} for cache in caches]

    def import_caches(self, tree: Any) -> list[MlxLmCache]:
        caches = [MlxLmCache((saved["length"],), self.new_cache().layers) for saved in tree]
        for cache, saved in zip(caches, tree, strict=True):
            for layer, state in zip(cache.layers, saved["layers"], strict=True):
                layer.state = state
        return caches

    def kv_per_token(self) -> int:
        """In bytes, from the shapes of two passes that are never evaluated."""
        batches = (ForwardBatch(mx.zeros((1, count), mx.int32)) for count in (256, 512))
        caches = (self.forward(batch, self.new_cache()).cache for batch in batches)
        short, long = (sum(cache.holdings().values()) for cache in caches)
        return (long - short) // 256
