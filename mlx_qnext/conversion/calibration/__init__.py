"""Calibration: runs a text through a checkpoint, and rounds each matrix to suit its inputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_qnext.checkpoint.config import stated_context, text_settings
from mlx_qnext.checkpoint.folder import Checkpoint
from mlx_qnext.checkpoint.mlx_lm_fallback import NeedsMlxLm, open_native
from mlx_qnext.checkpoint.weights import Weight
from mlx_qnext.conversion.calibration.journal import Journal
from mlx_qnext.conversion.calibration.moments import require_finite
from mlx_qnext.conversion.calibration.native import LayerRounder
from mlx_qnext.conversion.plan import Entry
from mlx_qnext.conversion.source import ConversionSource
from mlx_qnext.errors import QNextError
from mlx_qnext.text.tokenizer import Tokenizer

BUILT_IN_TEXT = Path(__file__).with_name("calibration.txt")  # Model-written, for this purpose.
MIN_TOKENS, MAX_TOKENS = 64, 16_384
WINDOW = 512
_MAX_CHARACTERS = 2_000_000  # Tokenizing takes over a hundred bytes for each.

Progress = Callable[[int, int], None]


class Calibration:
    """The constructor checks the text. `text` is None for the built-in one."""

    def __init__(self, source: ConversionSource, text: str | None) -> None:
        self._source = source
        self.text = BUILT_IN_TEXT.read_text(encoding="utf-8") if text is None else text
        self._tokens = windows(self.text, Tokenizer.from_folder(source.folder), source.settings)

    def apply(self, entries: Sequence[Entry], scratch: Path, progress: Progress) -> list[Entry]:
        """-> the entries to write instead, which read from `scratch`.

        The work goes on from what an earlier call left there. `progress` gets (done, total).
        """
        source, journal = self._source, Journal(scratch)
        try:
            checkpoint = open_native(source.settings, source.tensors, source.adapter)
        except NeedsMlxLm:
            return self._weighted(entries, journal, progress)
        return self._rounded(checkpoint, entries, journal, progress)

    def _rounded(
        self, checkpoint: Checkpoint, entries: Sequence[Entry], journal: Journal, progress: Progress
    ) -> list[Entry]:
        targets = {e.name: e for e in entries if e.quant and not e.keeps_levels}
        rounder = LayerRounder(checkpoint, targets)
        hidden = journal.state()["hidden"] if journal.done else rounder.embed(self._tokens)
        while journal.done < rounder.steps:
            progress(journal.done, rounder.steps)
            results, hidden = rounder.step(journal.done, hidden)
            journal.add(results, {"hidden": hidden})
            results.clear()
            mx.clear_cache()
        progress(rounder.steps, rounder.steps)
        rounded = journal.results()
        return [
            replace(e, source=Weight(tuple(rounded[name] for name in e.outputs), e.quant))
            if e.name in rounded
            else e
            for e in entries
        ]

    def _weighted(
        self, entries: Sequence[Entry], journal: Journal, progress: Progress
    ) -> list[Entry]:
        """On mlx-lm's graph only the inputs' mean squares are measured, for the writer to fit."""
        from mlx_qnext.conversion.calibration.mlx_lm import mlx_lm_moments

        if not journal.done:
            source = self._source
            moments = mlx_lm_moments(
                source.folder, source.settings, source.adapter, self._tokens, progress
            )
            mx.clear_cache()
            for name, mean in moments.items():
                require_finite(name, mean)
            journal.add(moments, {"tokens": self._tokens})
        means = {name: stored.array for name, stored in journal.results().items()}
        mx.eval(means)
        return [replace(entry, importance=means.get(entry.name)) for entry in entries]


def windows(text: str, tokenizer: Tokenizer, settings: dict[str, Any]) -> mx.array:
    """Token IDs [B, T], where each row is a separate sequence. A long text is sampled evenly."""
    ids = tokenizer.encode(text[:_MAX_CHARACTERS]) if text.strip() else []
    if len(ids) < MIN_TOKENS:
        raise QNextError(
            f"The calibration text has {len(ids)} tokens, and needs at least {MIN_TOKENS}. "
            "Give a few pages of text, or none to use the built-in one."
        )
    require_in_vocabulary(ids, text_settings(settings).get("vocab_size"))
    start = tokenizer.encode_prompt("")
    room = min(stated_context(settings) or WINDOW, WINDOW) - len(start)
    count = min(math.ceil(len(ids) / room), MAX_TOKENS // room)
    stride = len(ids) // count
    return mx.array([start + ids[n * stride :][: min(stride, room)] for n in range(count)])


def require_in_vocabulary(ids: Iterable[int], size: object) -> None:
    if isinstance(size, int) and (token := max(ids)) >= size:
        raise QNextError(
            f"The tokenizer gives the token {token}, and the model has only {size}. "
            "They do not belong together; download the model again."
        )
