"""Guesses the next layer's experts, and judges whether reading them ahead saves time."""

import numpy as np

_TRIAL = 128  # Guesses between two verdicts.
_REST = 16 * _TRIAL  # Guesses that are left out after a trial that lost time.
_KEPT = 0.99  # The weight that earlier loads keep in the time of a read.


def likely_experts(logits: np.ndarray, top: int) -> list[int]:
    """A router's logits [tokens, experts] -> every token's `top` experts, the surest first."""
    margins = logits - np.partition(logits, -top, axis=1)[:, -top, None]
    best = margins.max(axis=0)
    return np.argsort(-best)[: min(int((best >= 0).sum()), top * len(logits))].tolist()


class Payoff:
    """Weighs the reads that right guesses saved against the time that guessing took.

    That depends on the routers, the disk and the page cache, so it is measured as the model runs.
    """

    def __init__(self) -> None:
        self._seconds = self._experts = self._gain = 0.0
        self._guesses = self._resting = 0

    def should_guess(self) -> bool:
        self._resting = max(self._resting - 1, 0)
        return not self._resting

    def note_load(self, experts: int, seconds: float) -> None:
        """A layer has waited this long for experts that nothing had read ahead."""
        self._seconds = _KEPT * self._seconds + seconds
        self._experts = _KEPT * self._experts + experts

    def note_guess(self, used: int, seconds: float) -> None:
        """A guess has read `used` experts that were needed, and has held up the pass this long."""
        self._gain += used * self._seconds / max(self._experts, 1) - seconds
        self._guesses += 1
        if self._guesses >= _TRIAL:
            self._resting = 0 if self._gain > 0 else _REST
            self._gain, self._guesses = 0.0, 0
