"""Error feedback, against the algorithm as GPTQ's paper states it."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_qnext.conversion import feedback
from mlx_qnext.conversion.feedback import Feedback
from mlx_qnext.conversion.fitting import pack
from tests.support import as_numpy
from tests.support.converted import FOUR_BITS, correlated, decoded


def textbook(weights, inputs, scales, biases, quant):
    """In float64, a column at a time, by the inverse of the moments of the columns that remain."""
    (tokens, width), moments = inputs.shape, inputs.T @ inputs
    squares, weights = np.diag(moments), weights.astype(np.float64)
    moments = moments * 0.75 * tokens / (tokens + width)
    np.fill_diagonal(moments, squares + 0.01 * squares.mean())
    inverse, rounded = np.linalg.inv(moments), np.zeros_like(weights)
    for column in np.argsort(-squares):
        scale, bias = (x[:, column // quant["group_size"]] for x in (scales, biases))
        code = np.clip(np.round((weights[:, column] - bias) / scale), 0, 2 ** quant["bits"] - 1)
        rounded[:, column] = code * scale + bias
        shares = inverse[column] / inverse[column, column]
        weights -= np.outer(weights[:, column] - rounded[:, column], shares)
        inverse -= np.outer(inverse[column], shares)
    return rounded


def with_feedback(weights, inputs, quant, drift=None):
    """weights [G, R, K] and a list of G or 1 inputs -> the decoded result, and the plain parts."""
    _, scales, biases = plain = mx.quantize(weights, **quant)
    products = mx.array(np.array([x.T @ x for x in inputs]))
    found = Feedback.of(products, mx.array([float(len(x)) for x in inputs]))
    trusted = None if drift is None else drift * found.trust
    codes = found.round(weights, scales, biases, quant, trusted)
    assert (codes.shape, codes.dtype) == (weights.shape, mx.uint8)
    packed = pack(codes, quant["bits"]).reshape(*weights.shape[:2], -1)
    assert (packed.shape, packed.dtype) == (plain[0].shape, plain[0].dtype)
    return decoded((packed, scales, biases), quant), plain


@pytest.mark.parametrize(
    ("bits", "group_size", "width", "tokens", "dtype"),
    [
        (4, 64, 64, [500, 40], mx.float32),
        (3, 32, 288, [900], mx.bfloat16),
        (2, 128, 256, [100, 3000], mx.float16),
        (6, 32, 160, [70], mx.float32),
    ],
)
def test_it_rounds_as_the_textbook_does(bits, group_size, width, tokens, dtype, monkeypatch):
    monkeypatch.setattr(feedback, "_PANEL", 96)
    quant = {"bits": bits, "group_size": group_size, "mode": "affine"}
    random = np.random.RandomState(bits)
    weights = mx.array(random.randn(2, 20, width) * 0.02).astype(dtype)
    inputs = [correlated(random, count, width) for count in tokens]
    ours, (_, *grid) = with_feedback(weights, inputs, quant)
    for n in range(2):
        scales, biases = (as_numpy(x[n]) for x in grid)
        expected = textbook(as_numpy(weights[n]), inputs[n % len(inputs)], scales, biases, quant)
        # A near tie may go the other way in float32, and the rest of its row then differs.
        assert np.isclose(ours[n], expected, atol=1e-6).all(axis=1).mean() >= 0.9


def test_drift_moves_the_aim_to_the_least_squares_fit_of_the_wanted_output(monkeypatch):
    monkeypatch.setattr(feedback, "_PANEL", 96)
    random, (tokens, width) = np.random.RandomState(0), (900, 256)
    weights, inputs = random.randn(20, width), correlated(random, tokens, width)
    drift = inputs.T @ inputs @ random.randn(width, 20) * 0.1
    ours, (_, *grid) = with_feedback(
        mx.array(weights[None]), [inputs], FOUR_BITS, mx.array(drift[None])
    )
    trust, moments = 0.75 * tokens / (tokens + width), inputs.T @ inputs
    shrunk = moments * trust
    np.fill_diagonal(shrunk, np.diag(moments) + 0.01 * np.diag(moments).mean())
    aim = weights + np.linalg.solve(shrunk, trust * drift).T
    expected = textbook(aim, inputs, *(as_numpy(x[0]) for x in grid), FOUR_BITS)
    assert np.isclose(ours[0], expected, atol=1e-5).all(axis=1).mean() >= 0.9


@pytest.mark.parametrize(("tokens", "most"), [(4000, 0.7), (100, 1.0)])
def test_it_lowers_the_error_on_inputs_that_it_has_not_seen(tokens, most):
    random = np.random.RandomState(0)
    weights, inputs = mx.array(random.randn(1, 32, 320)), correlated(random, tokens + 2000, 320)
    ours, plain = with_feedback(weights, [inputs[:tokens]], FOUR_BITS)
    errors = [
        (x - as_numpy(weights)) @ inputs[tokens:].T for x in (ours, decoded(plain, FOUR_BITS))
    ]
    assert np.square(errors[0]).sum() < most * np.square(errors[1]).sum()


@pytest.mark.parametrize("pattern", [np.zeros(64), np.ones(64), np.eye(64)[3] * 1e15 + 1e-15])
def test_singular_moments_and_flat_groups_are_safe(pattern):
    ramp = np.linspace(-1, 1, 64)
    weights = mx.array(np.array([[ramp, ramp * 0, ramp * 0 - 0.37, np.eye(64)[5]]]))
    ours, _ = with_feedback(weights, [np.tile(pattern, (10_000, 1))], FOUR_BITS)
    assert np.abs(ours - as_numpy(weights)).max() < 0.2


@pytest.mark.lengthy
def test_the_fused_step_gives_the_same_codes(monkeypatch):
    random = np.random.RandomState(0)
    problem = mx.array(random.randn(2, 20, 64)), [correlated(random, 300, 64)], FOUR_BITS
    expected, calls, fused = with_feedback(*problem)[0], [], feedback._fused_step
    monkeypatch.setattr(feedback, "gpu_backend", lambda: "metal")
    monkeypatch.setattr(feedback, "_fused_step", lambda *x: calls.append(1) or fused(*x))
    assert (with_feedback(*problem)[0] == expected).mean() > 0.98 and len(calls) == 62
