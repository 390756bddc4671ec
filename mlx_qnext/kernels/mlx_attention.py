"""MLX's own attention, in calls that reach the chip's best kernel and bound memory and time.

Queries, buffers and lengths are as in `decode_attention`.
"""

import logging
import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise

import mlx.core as mx

from mlx_qnext.kernels.attention import AttentionHeads
from mlx_qnext.kernels.autotune import Contender
from mlx_qnext.kernels.chip import Chip
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.kernels.packed_kv import dequantized

# The most scores that one call may build. The lower limit leaves room for dequantized keys and
# values, and costs little on a chip that builds scores only for short chunks.
MAX_SCORES, FEWER_SCORES = 2**27, 2**25
MAX_DEQUANTIZED = 2**24  # Elements at a time, unless one KV head has more.
_SHORT = 16  # Up to this many tokens go to MLX's kernels for short queries.
_FUSED_HEADS = 8  # Fewer would leave a large GPU's cores idle.
_RACE_TOKENS, _RACE_CONTEXT = 512, 4096
_FORCED_FROM = 256  # Tokens. Fewer give the fused kernel too few threadgroups.

Blocks = tuple[int, list[int]]  # The query heads in a call, and the bounds of the calls' tokens.

_log = logging.getLogger(__name__)


class MlxAttention:
    def __init__(
        self, kernels: Kernels, heads: AttentionHeads, dtype: mx.Dtype, quant: QuantConfig | None
    ) -> None:
        self._kernels, self._heads, self._dtype, self._quant = kernels, heads, dtype, quant

    def __call__(
        self, queries: mx.array, buffers: Sequence[mx.array], lengths: Sequence[int]
    ) -> list[mx.array]:
        """-> the result [B, Hq, T, D], alone in a list."""
        if len(buffers) == 1:
            return [self._row(queries, buffers[0], lengths[0])]
        rows = mx.split(queries, len(buffers))
        return [mx.concatenate(list(map(self._row, rows, buffers, lengths)))]

    def warm_up(self) -> None:
        _ = self._forces_fused

    def blocks(self, heads: int, tokens: int, context: int) -> Blocks:
        """How to divide the attention of `heads` query heads, which are whole groups."""
        chip, dim = self._kernels.chip, self._heads.dim
        group = self._heads.query_heads // self._heads.kv_heads
        if tokens <= _SHORT:
            most = chip.short_attention_tokens(group, context - tokens)
            return heads, _even_bounds(tokens, math.ceil(tokens / most))
        widths = [
            n for n in range(heads, 0, -1) if heads % n == 0 and not (n % group and group % n)
        ]

        # A fused call builds no scores, so only its time is bounded, to within a factor of two.
        wide, limit = [n for n in widths if n >= min(_FUSED_HEADS, heads)], chip.fused_scores
        width = next((n for n in wide if n * tokens * context <= limit), wide[-1])
        share = width * tokens * context / limit
        for calls in (math.ceil(share), max(math.floor(share), 1)):
            bounds = _even_bounds(tokens, min(calls, tokens))
            if all(
                self._is_forced(stop - start)
                or chip.fuses_attention(
                    dim, self._dtype, width, stop - start, context - tokens + start
                )
                for start, stop in pairwise(bounds)
            ):
                return width, bounds

        limit = score_limit(chip, bool(self._quant))
        width = next((n for n in widths if n * tokens * context <= limit), 1)
        return width, _even_bounds(tokens, math.ceil(tokens / max(limit // (width * context), 1)))

    def _row(self, queries: mx.array, buffer: mx.array, length: int) -> mx.array:
        count = self._heads.kv_heads
        if not self._quant:
            return self._dense(queries, buffer[:, :count, :length], buffer[:, count:, :length])
        most = max(MAX_DEQUANTIZED // (2 * length * self._heads.dim), 1)
        group, results = queries.shape[1] // count, []
        for start, stop in pairwise(_even_bounds(count, math.ceil(count / most))):
            stored = (buffer[:, first + start : first + stop, :length] for first in (0, count))
            dense = (dequantized(x, self._dtype, self._quant) for x in stored)
            results.append(self._dense(queries[:, start * group : stop * group], *dense))
            if 2 * count * length * self._heads.dim > MAX_DEQUANTIZED:
                mx.eval(results[-1])  # This frees these heads' keys and values before the next.
        return mx.concatenate(results, axis=1)

    def _dense(self, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        (_, heads, tokens, _), context = queries.shape, keys.shape[2]
        if tokens == 1:
            return _causal(queries, keys, values)
        width, bounds = self.blocks(heads, tokens, context)
        if width == heads and len(bounds) == 2:
            return _causal(queries, keys, values, self._is_forced(tokens))
        group, results, running = heads // keys.shape[1], [], None
        for first in range(0, heads, width):
            shared, blocks = slice(first // group, (first + width - 1) // group + 1), []
            for start, stop in pairwise(bounds):
                seen = (x[:, shared, : context - tokens + stop] for x in (keys, values))
                some = queries[:, first : first + width, start:stop]
                blocks.append(_causal(some, next(seen), next(seen), self._is_forced(stop - start)))
                if tokens > _SHORT:  # Only two calls' scores are in memory at once.
                    mx.async_eval(blocks[-1])
                    mx.eval(running)
                    running = blocks[-1]
            results.append(mx.concatenate(blocks, axis=2))
        return mx.concatenate(results, axis=1)

    def _is_forced(self, tokens: int) -> bool:
        return tokens >= _FORCED_FROM and self._forces_fused

    @cached_property
    def _forces_fused(self) -> bool:
        """Whether the fused kernel that MLX passes over on this chip is right, and faster."""
        kernels, heads, dtype = self._kernels, self._heads, self._dtype
        if not (kernels.runner and kernels.chip.can_force_fused_attention(heads.dim, dtype)):
            return False
        count = max(heads.query_heads // heads.kv_heads, _FUSED_HEADS)
        queries, keys, values = (
            mx.random.normal((1, *size, heads.dim), key=mx.random.key(seed)).astype(dtype)
            for seed, size in enumerate([(count, _RACE_TOKENS), *[(1, _RACE_CONTEXT)] * 2])
        )

        def contenders() -> dict[str, Contender]:
            usual = partial(_causal, keys=keys, values=values)
            # Lengths that no tile divides, and few keys, so that a wrong mask shows.
            sample = queries[:, :, :45], keys[:, :, :83], values[:, :, :83]
            try:
                forced, expected = _causal(*sample, forced=True), _causal(*sample)
                error = mx.abs(forced - expected).max() / mx.abs(expected).max()
                is_right = bool(error < 8 * mx.finfo(dtype).eps)
            except (ValueError, RuntimeError) as refusal:
                _log.info("MLX's fused attention cannot be forced: %s", refusal)
                is_right = False
            fused: dict[str, Contender] = {"fused": [partial(usual, forced=True)]}
            return {"mlx": [usual]} | (fused if is_right else {})

        job = f"prefill attention: {count} heads of {heads.dim}, {dtype}"
        return kernels.tuner.fastest(job, queries, contenders) == "fused"


def score_limit(chip: Chip, is_quantized: bool) -> int:
    return FEWER_SCORES if is_quantized or chip.has_tensor_units else MAX_SCORES


def _even_bounds(total: int, runs: int) -> list[int]:
    return [total * n // runs for n in range(runs + 1)]


def _causal(queries: mx.array, keys: mx.array, values: mx.array, forced: bool = False) -> mx.array:
    """The queries are those of the last positions."""
    _, _, tokens, dim = queries.shape
    mask = "causal" if tokens > 1 else None
    return mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=dim**-0.5, mask=mask, force_fused=forced
    )
