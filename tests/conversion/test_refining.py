"""Coordinate descent, against a search that computes each candidate's whole cost."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_qnext.conversion import refining
from mlx_qnext.conversion.feedback import Feedback
from mlx_qnext.conversion.fitting import fit
from mlx_qnext.conversion.refining import Rounded, refine
from tests.support import as_numpy
from tests.support.converted import FOUR_BITS, correlated


def values(codes, scales, biases):
    size = codes.shape[-1] // scales.shape[-1]
    return codes * scales.repeat(size, axis=-1) + biases.repeat(size, axis=-1)


def floats(arrays):
    return [as_numpy(x).astype(np.float64) for x in arrays]


def cost(errors, moments):
    return ((errors @ moments) * errors).sum(axis=-1)


def plainly_rounded(weights, bits, size):
    groups = as_numpy(weights).reshape(*weights.shape[:2], -1, size)
    low, step = groups.min(axis=-1), np.ptp(groups, axis=-1) / (2**bits - 1)
    codes = np.round((groups - low[..., None]) / np.where(step, step, 1)[..., None])
    grid = (mx.array(x).astype(weights.dtype) for x in (step, low))
    return Rounded(mx.array(codes.reshape(weights.shape).astype(np.uint8)), *grid)


def searched(aim, codes, scales, biases, moments, top):
    """One row: three sweeps, in which each group makes its two best moves and is then refitted."""
    columns = np.arange(len(aim)).reshape(len(scales), -1)
    root = np.linalg.cholesky(moments).T
    for n, group in [*enumerate(columns)] * 3:
        for _ in range(2):
            trials = np.tile(codes, (len(group), top + 1, 1))
            trials[np.arange(len(group)), :, group] = np.arange(top + 1)
            trials = trials.reshape(-1, len(aim))
            codes = trials[cost(aim - values(trials, scales, biases), moments).argmin()]
        inside = np.isin(columns.flatten(), group)
        rest = aim - values(codes, scales, biases) * ~inside
        basis = np.stack([codes * inside, inside], axis=1)
        scales[n], biases[n] = np.linalg.lstsq(root @ basis, root @ rest, rcond=None)[0]
    return values(codes, scales, biases)


@pytest.mark.parametrize(("bits", "stacked", "drifts"), [(4, 1, True), (2, 2, False)])
def test_it_makes_the_moves_that_a_full_search_makes(bits, stacked, drifts):
    random, width = np.random.RandomState(bits), 96
    weights = mx.array(random.randn(2, 5, width))
    inputs = [correlated(random, 400, width) for _ in range(stacked)]
    moments = np.array([x.T @ x / np.square(x).sum(axis=0).mean() for x in inputs])
    offset = random.randn(*weights.shape) * 0.05 * drifts
    drift = mx.array((offset @ moments).swapaxes(1, 2)) if drifts else None
    start = plainly_rounded(weights, bits, 32)
    ours = values(*floats(refine(weights, start, bits, mx.array(moments), drift)))
    aim, parts = as_numpy(weights) + offset, floats(start)
    for n, row in np.ndindex(2, 5):
        problem = aim[n, row], *(x[n, row] for x in parts), moments[n % stacked]
        np.testing.assert_allclose(ours[n, row], searched(*problem, 2**bits - 1), atol=2e-3)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32])
@pytest.mark.parametrize("size", [1e-6, 1, 6e4])
def test_no_row_gets_worse_whatever_its_groups_hold(dtype, size):
    random, ramp = np.random.RandomState(0), np.linspace(-1, 1, 64)
    groups = [ramp, ramp * 0, ramp * 0 - 0.37, np.eye(64)[5], random.uniform(-1, 1, 64)]
    rows = [[*first, *second] for first in groups for second in groups]
    weights = mx.array(np.array([rows]) * size).astype(dtype)
    inputs = correlated(random, 400, 128)
    moments = Feedback.of(mx.array(inputs.T @ inputs)[None], mx.array([400.0])).moments
    start = plainly_rounded(weights, 4, 64)
    end = refine(weights, start, 4, moments, None)
    assert [(x.shape, x.dtype) for x in end] == [(x.shape, x.dtype) for x in start]
    before, after = (
        cost(as_numpy(weights) - values(*floats(x)), as_numpy(moments)) for x in (start, end)
    )
    assert (after <= before + 1e-9 * size**2).all() and after.sum() < before.sum()
    assert end.codes.max() <= 15 and np.abs(as_numpy(end.scales)).max() < size


def test_it_improves_on_error_feedback_for_inputs_that_it_has_not_seen():
    random = np.random.RandomState(0)
    weights, inputs = mx.array(random.randn(1, 32, 256)), correlated(random, 5000, 256)
    products = mx.array(inputs[:4000].T @ inputs[:4000])
    found = Feedback.of(products[None], mx.array([4000.0]))
    grid = [x[None] for x in fit(weights[0], products.diagonal()[None], FOUR_BITS, mx.float32)[1:]]
    start = Rounded(found.round(weights, *grid, FOUR_BITS), *grid)
    before, after = (
        np.square((as_numpy(weights) - values(*floats(x))) @ inputs[4000:].T).sum()
        for x in (start, refine(weights, start, 4, found.moments, None))
    )
    assert after < 0.97 * before


@pytest.mark.lengthy
def test_the_fused_step_gives_the_same_result(monkeypatch):
    random = np.random.RandomState(0)
    weights, inputs = mx.array(random.randn(2, 20, 128), mx.bfloat16), correlated(random, 300, 128)
    moments = Feedback.of(mx.array(inputs.T @ inputs)[None], mx.array([300.0])).moments
    problem = weights, plainly_rounded(weights, 4, 64), 4, moments, None
    expected, calls, fused = refine(*problem), [], refining._fused_improve
    monkeypatch.setattr(refining, "gpu_backend", lambda: "metal")
    monkeypatch.setattr(refining, "_fused_improve", lambda *x: calls.append(1) or fused(*x))
    same = values(*floats(refine(*problem))) == values(*floats(expected))
    assert same.all(axis=-1).mean() >= 0.9 and len(calls) == 6
