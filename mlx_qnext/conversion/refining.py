"""Coordinate descent on a matrix that error feedback has rounded.

Error feedback never returns to a column, and its scales and biases suit the codes that plain
rounding would give. Here each group in turn changes its worst codes and refits its scale and bias,
while the others stay as they are. It minimizes the same output error as `feedback.py`.

Every array has a leading axis for a stack of G matrices, each with R rows and groups of N columns.
"""

from typing import NamedTuple

import mlx.core as mx

from mlx_qnext.conversion.fitting import nearest_codes
from mlx_qnext.kernels.backend import gpu_backend

# On text that calibration had not seen, more of either lowered the error by under 1%.
_SWEEPS, _MOVES = 3, 2
_STIFFNESS = 1e-4  # Holds the scale of a group whose codes are all the same.


class Rounded(NamedTuple):
    """Codes [G, R, K] with scales and biases [G, R, K / N], or one group of those."""

    codes: mx.array
    scales: mx.array
    biases: mx.array

    def decoded(self) -> mx.array:
        codes = self.codes.astype(mx.float32).reshape(*self.scales.shape, -1)
        return (codes * self.scales[..., None] + self.biases[..., None]).flatten(-2)


def refine(
    weights: mx.array, rounded: Rounded, bits: int, moments: mx.array, drift: mx.array | None
) -> Rounded:
    """weights [G, R, K], with `moments` [G or 1, K, K] and `drift` [G, K, R] as in `Feedback`."""
    improve = _fused_improve if gpu_backend() else _improve
    count = rounded.scales.shape[-1]
    size = weights.shape[-1] // count
    groups = [Rounded(*x) for x in zip(*(mx.split(x, count, -1) for x in rounded), strict=True)]
    errors = weights - rounded.decoded()
    for _ in range(_SWEEPS):
        for n, group in enumerate(groups):
            span = slice(n * size, (n + 1) * size)
            # Half the rate at which the error falls as each of the group's values rises.
            pull = errors @ moments[:, span].swapaxes(1, 2)
            pull = pull if drift is None else pull + drift[:, span].swapaxes(1, 2)
            mx.eval(pull)  # Nothing then holds `errors`, so it is updated in place.
            groups[n] = Rounded(*improve(list(group), pull, moments[:, span, span], 2**bits - 1))
            errors[..., span] = weights[..., span] - groups[n].decoded()
    return Rounded(*(mx.concatenate(list(x), axis=-1) for x in zip(*groups, strict=True)))


def _improve(parts: list[mx.array], pull: mx.array, moments: mx.array, top: int) -> list[mx.array]:
    """One group's codes, scales and biases, with its pull [G, R, N] and moments [G, N, N]."""
    group = Rounded(*parts)
    for _ in range(_MOVES):
        group, pull = _move_one_code(group, pull, moments, top)
    return list(_refit(group, pull, moments))


_fused_improve = mx.compile(_improve)


def _move_one_code(
    group: Rounded, pull: mx.array, moments: mx.array, top: int
) -> tuple[Rounded, mx.array]:
    """In each row, changes the one code that gains most."""
    squares = moments.diagonal(axis1=1, axis2=2)[:, None]
    values = group.decoded()
    best = nearest_codes(values + pull / squares, group.scales, group.biases, top)
    change = (best - group.codes) * group.scales
    gain = change * (2 * pull - change * squares)
    moves = (gain.argmax(axis=-1, keepdims=True) == mx.arange(gain.shape[-1])) & (gain > 0)
    codes = mx.where(moves, best.astype(group.codes.dtype), group.codes)
    return group._replace(codes=codes), pull - (change * moves) @ moments


def _refit(group: Rounded, pull: mx.array, moments: mx.array) -> Rounded:
    """The least-squares scale and bias, wherever they still gain once stored in their own type."""

    def total(x: mx.array) -> mx.array:
        return x.sum(axis=-1, keepdims=True)

    sums = moments.sum(axis=1, keepdims=True)
    centre = total(group.codes * sums) / total(sums)
    centred = group.codes - centre  # So that the scale and the bias can be solved for in turn.
    step = total(pull * centred) / (total((centred @ moments) * centred) + _STIFFNESS)
    scales = (group.scales + step).astype(group.scales.dtype)
    taken = scales.astype(mx.float32) - group.scales
    biases = (group.biases + (total(pull) / total(sums) - centre * taken)).astype(scales.dtype)
    change = Rounded(group.codes, scales, biases).decoded() - group.decoded()
    wins = total(change * (2 * pull - change @ moments)) > 0  # Never for NaN or an overflow.
    return Rounded(
        group.codes, mx.where(wins, scales, group.scales), mx.where(wins, biases, group.biases)
    )
