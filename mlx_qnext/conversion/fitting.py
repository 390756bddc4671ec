"""Fits each group's scale and bias so that the weights with the largest inputs are rounded best.

A group's error has many local minima, so a grid of ranges is tried. Each trial rounds to its range,
and then solves for the scale and bias that suit those codes by weighted least squares.
"""

from typing import NamedTuple

import mlx.core as mx

from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.matmul import QuantConfig

# Elements at a time: a CPU wants them in its cache, and a GPU wants few launches.
_CPU_PIECE, _GPU_PIECE = 2**16, 2**21
# Every weight keeps this share of its group's mean importance, for inputs that the text lacked.
_FLOOR = 0.01
# How far each end of a trial's range lies inside the group's own, in steps of the plain grid.
_INSETS = (-0.4, 0.0, 0.4, 0.8, 1.3)
_REFINEMENTS = 2
_TINY = 1e-30


class _Grid(NamedTuple):
    """For each of N groups, the values `scale * code + bias`, and their weighted squared error."""

    scale: mx.array
    bias: mx.array
    error: mx.array

    def or_better(self, other: "_Grid") -> "_Grid":
        wins = other.error < self.error  # Never for NaN, so a degenerate trial just loses.
        return _Grid(*(mx.where(wins, new, old) for new, old in zip(other, self, strict=True)))


def fit(
    weights: mx.array, importance: mx.array, quant: QuantConfig, dtype: mx.Dtype
) -> tuple[mx.array, mx.array, mx.array]:
    """weights [R, K] and importance [R or 1, K] -> evaluated arrays like `mx.quantize`'s.

    No group's importance-weighted squared error is above that of `mx.quantize` in `dtype`.
    """
    height, width = weights.shape
    step = max((_GPU_PIECE if gpu_backend() else _CPU_PIECE) // width, 1)
    importance = mx.broadcast_to(importance, weights.shape)
    pieces = []
    for start in range(0, height, step):
        rows = slice(start, start + step)
        pieces.append(_fit_piece(weights[rows], importance[rows], quant, dtype))
        mx.eval(pieces[-1])
    packed, scales, biases = (mx.concatenate(list(part)) for part in zip(*pieces, strict=True))
    mx.eval(packed, scales, biases)
    return packed, scales, biases


def _fit_piece(
    weights: mx.array, importance: mx.array, quant: QuantConfig, dtype: mx.Dtype
) -> tuple[mx.array, mx.array, mx.array]:
    size, bits = quant["group_size"], quant["bits"]
    top = 2**bits - 1

    def columns(matrix: mx.array) -> mx.array:
        """[R, K] -> [size, N]: a sum over each group then runs along whole rows, which is fast."""
        return mx.contiguous(matrix.astype(mx.float32).reshape(-1, size).T)

    values, shares = columns(weights), _shares(columns(importance))
    floored = (shares + _FLOOR / size) / (1 + _FLOOR)
    grid = _in_dtype(_search(values, floored, top), values, floored, top, dtype)
    codes = nearest_codes(values, grid.scale, grid.bias, top)

    packed, scales, biases = mx.quantize(weights.astype(dtype), **quant)
    plain = mx.dequantize(packed, scales.astype(mx.float32), biases.astype(mx.float32), **quant)
    ours = _error(values, shares, codes * grid.scale + grid.bias)
    wins = (ours < _error(values, shares, columns(plain))).reshape(scales.shape)
    words = packed.reshape(*scales.shape, -1)
    return (
        mx.where(wins[..., None], pack(codes.T, bits).reshape(words.shape), words).flatten(1),
        mx.where(wins, grid.scale.reshape(wins.shape).astype(dtype), scales),
        mx.where(wins, grid.bias.reshape(wins.shape).astype(dtype), biases),
    )


def _shares(importance: mx.array) -> mx.array:
    """[size, N] -> columns that sum to one; equal shares where nothing is known."""
    largest = importance.max(axis=0)
    relative = mx.where((largest > 0) & (largest < mx.inf), importance / largest, 1)
    return relative / relative.sum(axis=0)


def _search(values: mx.array, shares: mx.array, top: int) -> _Grid:
    """values and shares [size, N] -> the best grid found, in float32."""
    mean = (shares * values).sum(axis=0)
    centred = values - mean
    variance = (shares * centred * centred).sum(axis=0)

    def trial(scale: mx.array, bias: mx.array) -> _Grid:
        exact = (centred - bias) * (1 / scale)
        # Sums of the rounding residuals stay precise, whereas sums of the codes would cancel.
        left = exact - mx.clip(mx.round(exact), 0, top)
        weighted = shares * left
        left_mean = weighted.sum(axis=0)
        left_variance = (weighted * left).sum(axis=0) - left_mean * left_mean
        shared = (weighted * centred).sum(axis=0) / scale
        exact_variance = variance / scale / scale
        code_variance = exact_variance - 2 * shared + left_variance
        fitted = scale * (exact_variance - shared) / code_variance
        error = scale * scale * (exact_variance * left_variance - shared * shared) / code_variance
        usable = code_variance > 1e-4 * exact_variance
        return _Grid(fitted, fitted * (bias / scale + left_mean), mx.where(usable, error, mx.inf))

    low, high = centred.min(axis=0), centred.max(axis=0)
    step = mx.maximum((high - low) / top, _TINY)
    best = _Grid(step, low, mx.full(step.shape, mx.inf))
    for below in _INSETS:
        for above in _INSETS:
            best = best.or_better(trial(step * (1 - (below + above) / top), low + below * step))
        mx.eval(best)  # Otherwise the scratch of every trial could be held at once.
    for _ in range(_REFINEMENTS):
        best = best.or_better(trial(best.scale, best.bias))
    return best._replace(bias=best.bias + mean)


def _in_dtype(grid: _Grid, values: mx.array, shares: mx.array, top: int, dtype: mx.Dtype) -> _Grid:
    """The nearest grid that `dtype` can hold.

    Either end can be the bias, with the scale's sign to match, and the two round differently.
    """

    def stored(x: mx.array) -> mx.array:
        return x.astype(dtype).astype(mx.float32)

    def rounded(scale: mx.array, bias: mx.array) -> _Grid:
        # The bias makes up for the scale's rounding at the weighted mean.
        bias = stored(mean - (mean - bias) / scale * stored(scale))
        scale = stored(scale)
        decoded = nearest_codes(values, scale, bias, top) * scale + bias
        return _Grid(scale, bias, _error(values, shares, decoded))

    mean = (shares * values).sum(axis=0)
    rising = rounded(grid.scale, grid.bias)
    return rising.or_better(rounded(-grid.scale, grid.bias + top * grid.scale))


def nearest_codes(
    values: mx.array, scale: mx.array, bias: mx.array, top: int | mx.array
) -> mx.array:
    return mx.clip(mx.round((values - bias) / mx.where(scale == 0, 1, scale)), 0, top)


def _error(values: mx.array, shares: mx.array, decoded: mx.array) -> mx.array:
    return (shares * mx.square(decoded - values)).sum(axis=0)


def pack(codes: mx.array, bits: int) -> mx.array:
    """Codes -> [count / 32, bits] words: one stream of bits, from each word's lowest."""
    runs = codes.astype(mx.uint32).reshape(-1, 32)
    words = []
    for start in range(0, 32 * bits, 32):
        first, stop = -(-start // bits), -(-(start + 32) // bits)
        shifts = mx.arange(first * bits - start, stop * bits - start, bits, dtype=mx.uint32)
        word = (runs[:, first:stop] << shifts).sum(axis=1)
        if spilled := first * bits - start:  # The high bits of a code that the last word began.
            word = word | (runs[:, first - 1] >> (bits - spilled))
        words.append(word)
    return mx.stack(words, axis=1)
