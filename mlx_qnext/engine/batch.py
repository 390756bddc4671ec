"""One decode step for several sequences at once."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import mlx.core as mx

from mlx_qnext.engine.decoding import Decoder, submit_behind
from mlx_qnext.model.rows import Rows


class Batch:
    """It holds its members' states side by side, until one of them steps without it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._members: list[Decoder] = []
        self._rows: Rows | None = None
        self._running: tuple[Any, Any] = (None, None)

    def build(self, decoders: Sequence[Decoder], tokens: Sequence[mx.array]) -> list[Any]:
        """For each decoder, the arguments of its `consumed`. It changes none of them."""
        pending = [decoder.pending for decoder in decoders]
        if self._rows is not None and list(decoders) == self._members:
            rows, self._running = self._rows, (self._rows.state.halfway(), pending)
        else:
            rows, self._running = self._regrouped(decoders), (pending, None)
        features, self._rows = self._model.step_rows(mx.stack(list(tokens))[:, None], rows)
        self._members = list(decoders)
        logits = mx.split(self._model.logits(features).flatten(), len(decoders))
        return [(tokens[n], row, partial(self._rows.row, n)) for n, row in enumerate(logits)]

    def submit(self) -> None:
        assert self._rows
        following = self._rows.state.halfway(), [member.pending for member in self._members]
        running, self._running = self._running, (None, None)
        submit_behind(running, following)

    def _regrouped(self, decoders: Sequence[Decoder]) -> Rows:
        """Neighbours that stay neighbours are moved together."""
        places = {member: n for n, member in enumerate(self._members)}
        parts = []
        for shift, run in groupby(enumerate(decoders), lambda x: places.get(x[1], 1e9) - x[0]):
            (first, decoder), *rest = run
            if self._rows and decoder in places:
                start = int(first + shift)
                parts.append(self._rows.between(start, start + 1 + len(rest)))
            else:
                parts.append(Rows.of(decoder.state()))
        return Rows.join(parts)
