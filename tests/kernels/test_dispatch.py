"""Which kernel runs: checks before use, fallbacks, and the choice by timing."""

from collections import Counter
from dataclasses import replace
from functools import partial

import mlx.core as mx
import pytest

import mlx_qnext as qn
from mlx_qnext.checkpoint.config import read_config
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.checkpoint.tensors import open_stored
from mlx_qnext.kernels import gated_delta, matmul, pointwise
from mlx_qnext.kernels.dispatch import KernelFallbackWarning, Kernels
from tests.support import (
    as_numpy,
    assert_close,
    build,
    forward,
    kernel_cases,
    prefill_then_steps,
    run,
    tiny,
)
from tests.support.chips import Prefers
from tests.support.kernel_cases import RUNNER, Draw

pytestmark = kernel_cases.needs_runner


def wrong_sign(launch):
    return RUNNER(replace(launch, source=launch.source.replace("* up)", "* -up)")))


def broken_build(launch):
    raise RuntimeError("Unable to build metal library\nutils.h:1: error")


def all_nan(launch):
    return [mx.full(shape, mx.nan, dtype) for shape, dtype in launch.outputs.values()]


@pytest.mark.parametrize("runner", [wrong_sign, broken_build, all_nan])
def test_a_bad_kernel_gives_way_to_its_reference_with_one_warning(runner):
    kernels, x = Kernels(runner), Draw(mx.float32)(2, 64)
    x[0, 0] = mx.nan  # One bad input must not excuse the other outputs.
    with pytest.warns(KernelFallbackWarning, match="swiglu") as caught:
        results = [kernels.run(pointwise.SWIGLU, x)[0] for _ in range(2)]
    assert len(caught) == 1
    for result in results:
        assert mx.array_equal(result, pointwise.SWIGLU.reference(x)[0], equal_nan=True)


def test_a_head_size_that_the_lanes_do_not_divide_takes_the_reference():
    values = kernel_cases.delta_inputs(Draw(mx.float32), 1, 1, (1, 2, 48, 32))
    with pytest.warns(KernelFallbackWarning, match="multiples of 32"):
        gated, _, _ = Kernels(RUNNER).run(gated_delta.GATED_DELTA_STEP, *values)
    assert mx.array_equal(gated, gated_delta.GATED_DELTA_STEP.reference(*values)[0])


def test_on_cuda_the_matmuls_that_mlx_gets_wrong_are_dequantized(monkeypatch):
    x, matrix, quant = kernel_cases.few_rows(Draw(mx.float32), 4, 64, 128, 4, 64)
    expected = as_numpy(x) @ as_numpy(mx.dequantize(*matrix)).T
    monkeypatch.setattr(matmul, "gpu_backend", lambda: "cuda")
    monkeypatch.setattr(mx, "quantized_matmul", lambda *_, **__: pytest.fail("It was called."))
    assert_close(matmul.mlx_matmul(x, matrix, quant), expected)


class TraceableKernels(Kernels):
    """Its launches compute their references, so unlike the emulator's they can be compiled."""

    def __init__(self):
        super().__init__(lambda launch: self._reference(), compiles=True)
        self.calls = Counter()

    def run(self, operation, *arguments):
        self.calls[operation.name] += 1
        self._reference = partial(operation.reference, *arguments)
        return super().run(operation, *arguments)


@pytest.mark.parametrize("value", [mx.nan, mx.inf])
def test_a_variant_with_no_finite_reference_is_checked_on_a_later_call(value):
    kernels = Kernels(wrong_sign)
    (result,) = kernels.run(pointwise.SWIGLU, mx.full((2, 64), value))
    assert not mx.isfinite(result).any() and not kernels.verified and not kernels.fallbacks
    with pytest.warns(KernelFallbackWarning, match="swiglu"):
        kernels.run(pointwise.SWIGLU, Draw(mx.float32)(2, 64))


@pytest.mark.parametrize("name", ["llama", "next"])
def test_a_step_is_not_compiled_while_one_of_its_kernels_is_unchecked(
    tiny_folder, tmp_path, name, monkeypatch
):
    monkeypatch.setattr(matmul, "_LARGE_BYTES", 0)
    folder = qn.convert(tiny_folder(name), tmp_path / "out")
    checkpoint = open_checkpoint(read_config(folder), open_stored(folder))
    kernels = TraceableKernels()
    kernels.tuner = Prefers("few_row_matmul")
    model = checkpoint.architecture.build(checkpoint.builder(kernels, mx.float32))
    for _ in range(3):
        model.stack([mx.full((1, 1, 64), mx.nan)], [0], model.new_cache(), stepwise=True)
        # Attention's kernels and the matmuls are checked on values of their own.
        verified = set(kernels.verified.values()) - {"few_row_matmul"}
        assert all(name.startswith("attention_") for name in verified)
        assert "attention_inputs" not in verified
        assert not model.stack.compiled_shapes

    # A check inside a trace would raise, because it evaluates.
    tokens = prefill_then_steps(tiny.TOKENS[:3], first=1)
    assert_close(run(model, tokens)[0], run(build(folder), tokens)[0])
    assert model.stack.compiled_shapes == {(1, 1, False)}
    assert {"add_norm", "few_row_matmul", "attention_merge"} <= set(kernels.verified.values())
    kernels.calls.clear()
    forward(model, [1], model.new_cache())
    assert kernels.calls.keys() == {"attention_parts"}
