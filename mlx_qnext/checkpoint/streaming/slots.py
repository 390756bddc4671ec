"""Which expert has which slot, and which gives way."""

import numpy as np

# An expert's worth is its use over many tokens, plus a bonus for use in the last few.
_MEMORY, _RECENT, _BONUS = 512, 4, 20


class SlotTable:
    """`slots` [layers, experts] has each expert's slot, or -1."""

    def __init__(self, layers: int, experts: int, count: int) -> None:
        self.slots = np.full((layers, experts), -1, np.int32)
        self._owners = np.full(count, layers * experts)  # A free slot's owner is worth least.
        self._worth = np.full(layers * experts + 1, -1.0)
        self._uses = np.zeros((layers, 2, experts))

    def note(self, layer: int, chosen: np.ndarray) -> np.ndarray:
        """chosen [tokens, top] -> the experts that the pass needs."""
        uses, tokens, experts = self._uses[layer], len(chosen), self.slots.shape[1]
        counts = np.bincount(chosen.ravel(), minlength=experts)
        for row, span in zip(uses, (_MEMORY, _RECENT), strict=True):
            kept = (1 - 1 / span) ** tokens
            row *= kept
            row += counts * ((1 - kept) * span / tokens)
        self._worth[layer * experts : (layer + 1) * experts] = uses[0] + _BONUS * uses[1]
        return counts.nonzero()[0]

    def vacate(self, count: int, layer: int, needed: np.ndarray) -> np.ndarray:
        """Free `count` slots, other than those of this layer's `needed` experts."""
        worth, held = self._worth[self._owners], self.slots[layer, needed]
        worth[held[held >= 0]] = np.inf
        vacated = np.argpartition(worth, count - 1)[:count]
        owners = self._owners[vacated]
        self.slots.flat[owners[owners < self.slots.size]] = -1
        self._owners[vacated] = self.slots.size
        return vacated

    def assign(self, layer: int, experts: np.ndarray, slots: np.ndarray) -> None:
        self._owners[slots] = layer * self.slots.shape[1] + experts
        self.slots[layer, experts] = slots
