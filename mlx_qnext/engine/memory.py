"""How one engine divides its memory budget between weights, sequences and the prefix cache."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from mlx_qnext.engine.footprint import SMALLEST_CHUNK, Footprint
from mlx_qnext.engine.options import DEFAULT_CHUNK
from mlx_qnext.errors import ContextError, QNextError
from mlx_qnext.model.interface import MAX_STEP_TOKENS
from mlx_qnext.model.kv_cache import grown, round_up
from mlx_qnext.util.numbers import shortfall_texts, size_text

USEFUL_CONTEXT = 4096
KEPT_SNAPSHOTS = 3  # There is always room for this many, or each turn would start over.
MAX_SPARES, SPARE_SHARE = 16, 0.25  # Limits on spare snapshots: a count, and a share of the cache.
_PREFIX_SHARE, _PREFIX_BYTES = 0.5, 16e9
_BOOKKEEPING_BYTES = 4e6  # A snapshot's tokens and last hidden state.


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes, and `chunk` is the most tokens in a pass.

    `others` is what other engines hold of a shared budget, and `budget` is what they leave.
    `advice` ends the error for a context that does not fit.
    """

    footprint: Footprint = field(default_factory=Footprint)
    budget: float = math.inf
    chunk: int = DEFAULT_CHUNK
    prefix_budget: int | None = None
    others: float = 0
    advice: str = ""

    @cached_property
    def longest_context(self) -> float:
        if self.budget == math.inf:
            return math.inf
        chunk = min(self.chunk, SMALLEST_CHUNK)
        return bisect_right(range(1, 2**31), 0.0, key=lambda tokens: -self.free(tokens, chunk))

    def with_weights(self, more: int) -> "MemoryPlan":
        footprint = replace(self.footprint, weights=self.footprint.weights + more)
        return replace(self, footprint=footprint)

    def with_tower(self, size: int) -> "MemoryPlan":
        """With at least `size` bytes for the vision tower."""
        if size <= self.footprint.tower:
            return self
        return replace(self, footprint=replace(self.footprint, tower=size))

    def beside(self, others: float) -> "MemoryPlan":
        if others == self.others:
            return self
        return replace(self, budget=self.budget + self.others - others, others=others)

    def context_limit(self, context_length: int | None) -> float:
        """The lesser of what the budget holds and the model's own limit, if it has one."""
        return min(context_length or math.inf, self.longest_context)

    def chunk_for(self, context: int) -> int:
        """The largest chunk with which `context` tokens fit. Raises ContextError if none does."""
        chunk = self.chunk
        while chunk > SMALLEST_CHUNK and self.free(context, chunk) < 0:
            chunk = max(chunk // 2, SMALLEST_CHUNK)
        if self.free(context, chunk) < 0:
            quantize = ", load with kv_bits 8 or 4" if self.footprint.kv_can_shrink else ""
            tower = self.footprint.tower
            pictures = f", with {size_text(tower)} for pictures," if tower else ""
            smaller = ", lower max_pixels" if tower else ""
            raise ContextError(
                f"{context:,} tokens of context{pictures} need "
                f"{self.against_budget(context, chunk)}, which holds {self.longest_context:,}. "
                f"Shorten the prompt{smaller}{quantize}, or use a smaller model.{self.advice}"
            )
        return chunk

    def require_whole(self, tokens: int) -> None:
        if self.spare(tokens, tokens) < 0:
            raise ContextError(
                f"{tokens:,} tokens in one pass need {self.against_budget(tokens, tokens)}. "
                "Give a sequence_id, so that they run in chunks."
            )

    def require_loadable(self, parameters: int, hint: str = "") -> None:
        """Refuse a model that leaves no room for a short conversation, and say what would fit."""
        needs, chunk = self.footprint, min(self.chunk, SMALLEST_CHUNK)
        if self.longest_context > 0:
            return
        rest = self.budget - self.free(USEFUL_CONTEXT, chunk) - needs.weights
        # A group of 64 weights has a 16-bit scale and offset.
        sizes = {bits: parameters * (bits + 0.5) / 8 + rest for bits in (8, 6, 5, 4, 3, 2)}
        bits = next((b for b, size in sizes.items() if parameters and size <= self.budget), None)
        remedy = (
            f"With `mlx-qnext convert --bits {bits}` it would need {size_text(sizes[bits])}."
            if bits
            else f"Choose a model with under {size_text(max(self.budget, 0) * 0.8)} of weights."
        )
        raise QNextError(
            f"The model needs at least {self.against_budget(1, chunk)}. {remedy}{hint} "
            "The `memory` option sets the budget."
        )

    def against_budget(self, context: int, chunk: int) -> str:
        """For an error: the size that a context needs, and the budget."""
        size = self.footprint.peak(context, chunk) + self._set_aside(context)
        needed, budget = shortfall_texts(size, max(self.budget, 0))
        others = f" (other engines hold {size_text(self.others)} until they are closed)"
        return f"{needed}, and the memory budget is {budget}{others if self.others else ''}"

    def spare(self, context: int, chunk: int) -> float:
        """What is left for the prefix cache while one sequence runs."""
        return self.budget - self.footprint.peak(context, chunk)

    def free(self, context: int, chunk: int) -> float:
        """`spare`, less the snapshots and the room to grow that this conversation needs."""
        return self.spare(context, chunk) - self._set_aside(context)

    def claim(self, context: int) -> int:
        """What one more sequence in a batch takes. Regrouping a batch copies its fixed state."""
        needs = self.footprint
        return 3 * needs.fixed_state + round_up(grown(context)) * needs.kv_per_token

    def holds(self, contexts: Sequence[int], chunk: int) -> bool:
        """Whether sequences of these lengths can run together."""
        *others, longest = sorted(contexts)
        return self.free(longest, chunk) >= sum(map(self.claim, others))

    def max_drafts(self, context: int) -> int:
        """The most drafts that fit in half of the free memory."""
        per_draft = max(self.footprint.per_draft, 1)
        return int(min(max(self.free(context, 1), 0) / 2 / per_draft, MAX_STEP_TOKENS - 1))

    def expected_peak(self, context: int) -> float:
        """The peak of a first request, with the snapshots that its chunks leave."""
        needs, chunk = self.footprint, self.chunk_for(context)
        limit = self.prefix_limit(context * needs.kv_per_token) * SPARE_SHARE
        spares = min(max(context // chunk - 1, 0), MAX_SPARES) * needs.fixed_state
        return needs.peak(context, chunk) + min(spares, limit, self.spare(context, chunk))

    def prefix_limit(self, running: float) -> float:
        """The prefix cache's size. By default it always holds a conversation of `running` bytes."""
        if self.prefix_budget is not None:
            return self.prefix_budget
        modest = min((self.budget - self.footprint.weights) * _PREFIX_SHARE, _PREFIX_BYTES)
        return max(modest, running + 8 * self.footprint.fixed_state + _BOOKKEEPING_BYTES)

    def _set_aside(self, context: int) -> int:
        needs, snapshots = self.footprint, 0 if self.prefix_budget == 0 else KEPT_SNAPSHOTS
        return snapshots * needs.fixed_state + (grown(context) - context) * needs.kv_per_token


def useful_context(context_length: int) -> int:
    """An ordinary conversation, or all of a model's `context_length` if that is less."""
    return min(USEFUL_CONTEXT, context_length)
