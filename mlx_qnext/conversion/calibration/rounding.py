"""Rounds a matrix, or a stack of experts, to suit the inputs that it was given."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from mlx_qnext.conversion.calibration.moments import Moments
from mlx_qnext.conversion.feedback import Feedback
from mlx_qnext.conversion.fitting import fit, pack
from mlx_qnext.conversion.plan import Entry
from mlx_qnext.conversion.refining import Rounded, refine
from mlx_qnext.conversion.writer import not_finite

# With fewer tokens than either of these, error feedback and refining have nothing to gain.
LEAST_TOKENS, LEAST_TOKENS_PER_COLUMN = 64, 1 / 4
# Weights at a time. Each piece repeats the column loop's launches, and this holds the 27B's widest.
_PIECE = 3 * 2**25
_CHUNK = 2048  # Tokens at a time in float32.


class Original(NamedTuple):
    """What the unrounded model has at the same place, for the same N tokens."""

    rows: mx.array  # [N, K]: the matrix's input.
    lead: mx.array | None  # [N, R]: its residual less ours, if the output is added to that.


class Inputs:
    """What was multiplied: `rows` [N, K] for each expert, or a list of one for a plain matrix.

    Experts that all read the layer's input have too few tokens each for its width, so they pool
    their second moments. `pooled` is then the number of experts that each token goes to.
    """

    def __init__(self, rows: Sequence[mx.array], pooled: int | None = None) -> None:
        self._rows, self._pooled, self.width = rows, pooled, rows[0].shape[1]
        self._tokens = mx.array([len(x) for x in rows], mx.float32)
        squares = [_summed(lambda chunk: mx.square(chunk).sum(axis=0), x) for x in rows]
        self.importance = Moments(mx.stack(squares), self._tokens).mean()  # [G, K]
        evidence = self._tokens.sum() / pooled if pooled else self._tokens
        is_ample = evidence >= LEAST_TOKENS_PER_COLUMN * self.width
        self.is_enough = is_ample & (self._tokens >= LEAST_TOKENS)  # [G]

    def drift(self, original: Original, weights: mx.array, start: int) -> mx.array:
        """weights [R, K], from row `start` on -> [K, R]: the inputs times what the output lacks."""
        (rows,), matrix = self._rows, weights.astype(mx.float32).T
        leads = [] if original.lead is None else [original.lead[:, start : start + len(weights)]]

        def term(ours: mx.array, theirs: mx.array, lead: mx.array | float = 0.0) -> mx.array:
            return ours.T @ ((theirs - ours) @ matrix + lead)

        return _summed(term, rows, original.rows, *leads)

    def feedback(self, some: slice) -> Feedback:
        if self._pooled or len(self._rows) == 1:
            return self._shared
        return Feedback.of(mx.stack([_products(x) for x in self._rows[some]]), self._tokens[some])

    @cached_property
    def _shared(self) -> Feedback:
        products = _products(mx.concatenate(list(self._rows)))
        return Feedback.of(products[None], self._tokens.sum(keepdims=True) / (self._pooled or 1))


def round_matrix(entry: Entry, inputs: Inputs, original: Original | None = None) -> list[mx.array]:
    """-> the entry's outputs, evaluated. Its weights are read a piece at a time."""
    count, (height, width) = len(inputs.importance), entry.shape[-2:]
    if count == 1:
        step = max(_PIECE // width, 1)
        parts = [(slice(0, 1), n, min(n + step, height)) for n in range(0, height, step)]
    else:  # An expert's own moments may be larger than its weights.
        step = max(_PIECE // (max(height, width) * width), 1)
        stacks = [slice(n, min(n + step, count)) for n in range(0, count, step)]
        parts = [(some, some.start * height, some.stop * height) for some in stacks]
    pieces = [_round_rows(entry, inputs, original, *part) for part in parts]
    stacked = (mx.concatenate(list(x)) for x in zip(*pieces, strict=True))
    outputs = [x.reshape(*entry.shape[:-1], -1) for x in stacked]
    mx.eval(outputs)
    return outputs


def _round_rows(
    entry: Entry, inputs: Inputs, original: Original | None, some: slice, start: int, stop: int
) -> list[mx.array]:
    """The packed codes, scales and biases of these rows, which belong to `some` experts."""
    assert entry.quant
    rows = entry.source.rows(start, stop).dense().astype(entry.dtype)
    if not mx.isfinite(rows).all():
        raise not_finite(entry)
    weights = rows.reshape(some.stop - some.start, -1, inputs.width)
    importance = mx.broadcast_to(inputs.importance[some, None], weights.shape).flatten(0, 1)
    fitted = fit(rows, importance, entry.quant, entry.dtype)
    is_enough = inputs.is_enough[some, None, None]
    if not is_enough.any():
        return list(fitted)
    plain = [x.reshape(*weights.shape[:2], -1) for x in fitted]
    (_, scales, biases), bits, feedback = plain, entry.quant["bits"], inputs.feedback(some)
    drift = None if original is None else inputs.drift(original, rows, start) * feedback.trust
    rounded = Rounded(feedback.round(weights, scales, biases, entry.quant, drift), scales, biases)
    codes, scales, biases = refine(weights, rounded, bits, feedback.moments, drift)
    better = pack(codes, bits).reshape(plain[0].shape), scales, biases
    outputs = [mx.where(is_enough, *x).flatten(0, 1) for x in zip(better, plain, strict=True)]
    mx.eval(outputs)
    return outputs


def _products(rows: mx.array) -> mx.array:
    return _summed(lambda chunk: chunk.T @ chunk, rows) if len(rows) else mx.eye(rows.shape[1])


def _summed(term: Callable[..., mx.array], *rows: mx.array) -> mx.array:
    """The sum of `term` over chunks of tokens, which it gets from each of `rows` in float32."""

    def chunk(start: int) -> mx.array:
        return term(*(x[start : start + _CHUNK].astype(mx.float32) for x in rows))

    total = chunk(0)
    for start in range(_CHUNK, len(rows[0]), _CHUNK):
        total = total + chunk(start)
        mx.eval(total)
    return total
