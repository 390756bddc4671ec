"""The slots of the expert cache: their memory, and which expert each one holds."""

import math
from collections.abc import Collection, Sequence

import mlx.core as mx
import numpy as np

from mlx_qnext.errors import QNextError

# An expert's score is its decayed use over many tokens, plus a bonus for use in the last few.
_LONG_SPAN, _SHORT_SPAN, _BONUS = 512, 4, 20


class SlotArray:
    """An array [slots, ...] that the host fills, a few slots at a time.

    With unified memory, as on a Mac or a CPU, the host writes straight into the array. Otherwise
    it writes to a staging buffer, which `commit` copies.
    """

    def __init__(self, shape: tuple[int, ...], dtype: mx.Dtype, unified: bool) -> None:
        self._size = math.prod(shape[1:]) * dtype.size
        raw = mx.zeros((shape[0], self._size), mx.uint8)
        self.array = raw.view(dtype).reshape(shape)
        mx.eval(raw, self.array)
        self._memory = memoryview(raw).cast("B") if unified else None  # type: ignore[arg-type]
        self._staged: tuple[Sequence[int], np.ndarray] | None = None
        if self._memory:
            self._memory[-1] = 1
            if self.array[-1].flatten()[-1:].view(mx.uint8)[-1] != 1:
                raise QNextError(
                    "This MLX does not let arrays be filled in place. Use more memory."
                )

    def open(self, slots: Sequence[int]) -> list[memoryview]:
        """Each slot's bytes, for any thread to write. No GPU work may be reading those slots."""
        if self._memory:
            return [self._memory[slot * self._size : (slot + 1) * self._size] for slot in slots]
        self._staged = slots, np.empty((len(slots), self._size), np.uint8)
        return [row.data for row in self._staged[1]]

    def commit(self) -> None:
        if self._staged:
            (slots, rows), self._staged = self._staged, None
            values = mx.array(rows).view(self.array.dtype).reshape(-1, *self.array.shape[1:])
            self.array[mx.array(list(slots))] = values


class SlotTable:
    """The eviction policy. `slots` [layers, experts] has each expert's slot, or -1."""

    def __init__(self, layers: int, experts: int, count: int) -> None:
        self.slots = np.full((layers, experts), -1, np.int32)
        self._owners = np.full(count, layers * experts)  # A free slot gets the lowest score.
        self._scores = np.full(layers * experts + 1, -1.0)
        self._uses = np.zeros((layers, 2, experts))
        self._ranked: list[int] = []  # The slots with the lowest scores; `note` clears it.

    def note(self, layer: int, chosen: np.ndarray) -> None:
        """Update the scores after a pass that used the experts `chosen` [tokens, top]."""
        uses, tokens, experts = self._uses[layer], len(chosen), self.slots.shape[1]
        counts = np.bincount(chosen.ravel(), minlength=experts)
        for row, span in zip(uses, (_LONG_SPAN, _SHORT_SPAN), strict=True):
            kept = (1 - 1 / span) ** tokens
            row *= kept
            row += counts * ((1 - kept) * span / tokens)
        self._scores[layer * experts : (layer + 1) * experts] = uses[0] + _BONUS * uses[1]
        self._ranked = []

    def rank(self, most: int) -> None:
        """Find the eviction candidates for a pass that needs at most this many experts."""
        scores, count = self._scores[self._owners], min(most, len(self._owners))
        least = scores.argpartition(count - 1)[:count]
        self._ranked = least[scores[least].argsort()].tolist()

    def vacate(
        self, count: int, layer: int, needed: Sequence[int], busy: Collection[int] = ()
    ) -> list[int]:
        """Free up to `count` slots, other than the `busy` and this layer's `needed` experts'."""
        if len(self._ranked) < (most := len(needed) + len(busy)):
            self.rank(most)
        held = {*map(self.slots[layer].item, needed), *busy}
        vacated = [slot for slot in self._ranked if slot not in held][:count]
        self.free(vacated)
        return vacated

    def free(self, slots: Sequence[int]) -> None:
        for slot in slots:
            # After an interrupt, a slot may name an owner that has since been given another.
            owner = self._owners.item(slot)
            if owner < self.slots.size and self.slots.item(owner) == slot:
                self.slots.flat[owner] = -1
            self._owners[slot] = self.slots.size

    def assign(self, layer: int, experts: Sequence[int], slots: Sequence[int]) -> None:
        for expert, slot in zip(experts, slots, strict=True):
            self._owners[slot] = layer * self.slots.shape[1] + expert
            self.slots[layer, expert] = slot
