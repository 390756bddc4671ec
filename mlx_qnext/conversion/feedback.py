"""Error feedback, as in GPTQ: the columns still to be rounded make up for each column's error.

A row's errors `e` cost `e H e'` in the output, where H holds the inputs' second moments. With
`H = L D L'` and a unit lower triangular L, that is the sum over k of `D[k] (e @ L[:, k]) ** 2`.
Going from the last column to the first, each term has one unknown, so it is made as small as the
grid allows. This form needs one Cholesky factorization and no inverse of H.

Earlier matrices' rounding has already moved the output by `d`. That adds `2 e g'` to the cost, with
`g = d' x` summed over the inputs, and so shifts each term by `u[k]`, where `L D u' = g'`.

Every array has a leading axis for a stack of G matrices. G may be 1, and then it broadcasts.
"""

from dataclasses import dataclass

import mlx.core as mx

from mlx_qnext.conversion.fitting import nearest_codes
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.matmul import QuantConfig

# MLX factorizes only on the CPU, so it gets squares of this size, and matmuls do the rest.
_PANEL = 256
# Within a block, each column updates the others at once. Every group size is a multiple of this.
_BLOCK = 32
# The share of a measured correlation that carries over to other kinds of text, with ample tokens.
_TRUST = 0.75
# Added to the diagonal, as a share of its mean, for inputs that the text hardly uses.
_DAMPING = 0.01


@dataclass(frozen=True)
class Feedback:
    moments: mx.array  # [G, K, K]: H, shrunk, and divided by the mean of its diagonal.
    trust: mx.array  # [G, 1, 1]: the factor on its off-diagonal entries. Callers scale `g` by it.
    order: mx.array  # [G, K]: the columns, from the least important to the most.
    panels: list[mx.array]  # L - I in that order: [G, K - start, _PANEL] from each diagonal square.
    # Each square's inverse in L, and D [G, P, 1].
    corners: list[tuple[mx.array, mx.array]]

    @classmethod
    def of(cls, products: mx.array, tokens: mx.array) -> "Feedback":
        """products [G, K, K], each the sum of `x' x` over `tokens` [G] inputs.

        Correlations are shrunk, and the more so the fewer tokens there are for each column.
        Otherwise the rounding would fit the text's accidents. This also keeps H far from singular.
        """
        count, width, _ = products.shape
        squares = products.diagonal(axis1=1, axis2=2)
        order, stack = mx.argsort(squares, axis=1), mx.arange(count)[:, None, None]
        mean = squares.mean(axis=1)[:, None, None]
        unit = mx.where(mean > 0, mean, 1)
        trust = (_TRUST * tokens / (tokens + width))[:, None, None] / unit
        moments, columns = products * trust, mx.arange(width)
        moments[:, columns, columns] = squares / unit[:, 0] + _DAMPING
        factors: list[mx.array] = []
        corners = []
        for start in range(0, width, _PANEL):
            size = min(_PANEL, width - start)
            panel = moments[stack, order[:, start:, None], order[:, None, start : start + size]]
            for earlier in factors:
                below = earlier[:, start - width :]
                panel = mx.addmm(panel, below, below[:, :size].swapaxes(1, 2), alpha=-1)
            corner = mx.linalg.cholesky(panel[:, :size], stream=mx.cpu)
            inverse = mx.linalg.tri_inv(corner, stream=mx.cpu)
            roots = corner.diagonal(axis1=1, axis2=2)[..., None]
            factors.append(panel @ inverse.swapaxes(1, 2))
            corners.append((roots * inverse, mx.square(roots)))
            mx.eval(factors[-1], corners[-1])
        for n, factor in enumerate(factors):
            factors[n] = mx.tril(factor / factor.diagonal(axis1=1, axis2=2)[:, None], -1)
            mx.eval(factors[n])
        return cls(moments, trust, order, factors, corners)

    def round(
        self,
        weights: mx.array,
        scales: mx.array,
        biases: mx.array,
        quant: QuantConfig,
        drift: mx.array | None = None,
    ) -> mx.array:
        """weights [G, R, K], and each group's scale and bias -> uint8 codes [G, R, K].

        The scales and biases are fixed beforehand, so the order need not keep a group together.
        `drift` [G, K, R] is `g'`, times `trust`.
        """
        shifts = [] if drift is None else self._shifts(drift)
        count, height, width = weights.shape
        stack, groups = mx.arange(count)[:, None], self.order // quant["group_size"]
        # Columns become rows, so that taking one is a view and launches nothing.
        columns, *grids = (mx.contiguous(x.swapaxes(1, 2)) for x in (weights, scales, biases))
        top = mx.array(2 ** quant["bits"] - 1, mx.float32)
        errors = mx.zeros((count, 0, height))
        codes: list[mx.array] = []
        for start, panel in reversed(list(zip(range(0, width, _PANEL), self.panels, strict=True))):
            span = slice(start, start + (size := panel.shape[2]))
            exact = columns[stack, self.order[:, span]].astype(mx.float32)
            grid = [x[stack, groups[:, span]].astype(mx.float32) for x in grids]
            wanted = exact + panel[:, size:].swapaxes(1, 2) @ errors if codes else exact
            wanted = wanted + shifts.pop() if shifts else wanted
            found = []
            for first in reversed(range(0, size, _BLOCK)):
                block = slice(first, first + _BLOCK)
                known = [x[:, block] for x in (exact, *grid)]
                rounded, error = _round_block(wanted[:, block], panel[:, block, block], known, top)
                if first:
                    wanted = wanted[:, :first] + panel[:, block, :first].swapaxes(1, 2) @ error
                codes.append(rounded)
                found.append(error)
                mx.async_eval(rounded, wanted)
            errors = mx.concatenate([*reversed(found), errors], axis=1)
            mx.eval(errors)
        in_place = mx.concatenate(codes[::-1], axis=1)[stack, mx.argsort(self.order, axis=1)]
        return mx.contiguous(in_place.swapaxes(1, 2))

    def _shifts(self, drift: mx.array) -> list[mx.array]:
        """-> `u'` [G, P, R] for each panel, by forward substitution."""
        left, shifts = mx.take_along_axis(drift, self.order[..., None], axis=1), []
        for panel, (inverse, pivots) in zip(self.panels, self.corners, strict=True):
            size = panel.shape[2]
            solved = inverse @ left[:, :size]
            left = left[:, size:] - panel[:, size:] @ solved
            shifts.append(solved / pivots)
            mx.eval(left, shifts[-1])
        return shifts


def _round_block(
    wanted: mx.array, shares: mx.array, known: list[mx.array], top: mx.array
) -> tuple[mx.array, mx.array]:
    """wanted [G, B, R] and shares [G, B, B] -> codes and errors.

    `known` has the exact weights, scales and biases, shaped as `wanted`. A column passes nothing
    to itself or to those already rounded, so `wanted` ends with what each was rounded from.
    """
    step = _fused_step if gpu_backend() else _step
    views = [mx.split(x, _BLOCK, axis=1) for x in (shares[..., None], *known)]
    for n in range(_BLOCK - 1, 0, -1):
        share, weight, scale, bias = (x[n] for x in views)
        wanted = step(wanted, share.squeeze(1), wanted[:, n : n + 1], weight, scale, bias, top)
    exact, scales, biases = known
    codes = nearest_codes(wanted, scales, biases, top)
    return codes.astype(mx.uint8), exact - (codes * scales + biases)


def _step(
    wanted: mx.array,
    shares: mx.array,
    column: mx.array,
    exact: mx.array,
    scale: mx.array,
    bias: mx.array,
    top: mx.array,
) -> mx.array:
    return wanted + shares * (exact - (nearest_codes(column, scale, bias, top) * scale + bias))


_fused_step = mx.compile(_step)  # One launch for each column.
