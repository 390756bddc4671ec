"""Every kernel against its reference: on the GPU if there is one, otherwise in the emulator."""

import os

import mlx.core as mx
import numpy as np
import pytest

from mlx_qnext.kernels import gated_delta, matmul
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.dispatch import first_disagreement
from mlx_qnext.model.cache import ModelCache
from mlx_qnext.model.interface import ForwardBatch
from tests.support import as_numpy, assert_close, build, every_kind_of_pass, kernel_cases, run, tiny
from tests.support.kernel_cases import CASES, RUNNER, TYPED_CASES, Draw, arguments, case_id
from tests.support.metal import strict
from tests.support.paths import ROOT

HELPERS = {"common", "quantized", "routing", "streams"}
KERNELS = {file.stem for file in ROOT.glob("metal_kernels/*.metal")} - HELPERS
MATMULS = {"few_row_matmul", "simdgroup_matmul", "experts_gate_up", "experts_down"}
DRAFTING = {"dynamic_conv", "select_path", "slide_window"}
SAMPLING = {"draw", "penalize", "top_tokens"}
STREAMS = {"stream_norm", "stream_mean", "mixer_down", "mixer_up"}
SPARSE = {"indexer_inputs", "block_scores", "select_blocks", "sparse_attention_parts"}
FLASH_NEXT = STREAMS | SPARSE
STEP_MODES = {"gated_delta_block", "gated_delta_verify", "gated_delta_fold"}
PLAIN_KERNELS = {"add_norm", "attention_inputs", "attention_parts", "attention_merge", "swiglu"}

pytestmark = kernel_cases.needs_runner


def typed(case, dtype):
    """By default, Flash-Next's kernels run only in its own type, or in the one that they take."""
    is_lengthy = case[0].name in FLASH_NEXT - {"select_blocks"} and dtype != "bfloat16"
    return pytest.param(case, dtype, marks=[pytest.mark.lengthy] * is_lengthy)


every_case = pytest.mark.parametrize(
    ("case", "dtype"), [typed(*each) for each in TYPED_CASES], ids=case_id
)


@pytest.mark.skipif("MLX_QNEXT_TEST_BACKEND" not in os.environ, reason="no backend is required")
def test_the_required_backend_is_in_use():
    assert gpu_backend() == os.environ["MLX_QNEXT_TEST_BACKEND"]


def test_every_kernel_has_cases():
    assert {operation.name for operation, _, _ in CASES} == KERNELS | STEP_MODES | SPARSE


@every_case
def test_kernel_agrees_with_its_reference(case, dtype):
    operation, values = case[0], arguments(case, dtype)
    launch, expected = operation.launch(*values), operation.reference(*values)
    assert not any(mx.isnan(x).any() or mx.isinf(x).all() for x in expected)
    assert first_disagreement(launch, RUNNER(launch), expected) is None


@strict.needs_clang
@every_case
def test_kernel_passes_the_strict_compile(case, dtype):
    assert strict.check(case[0].launch(*arguments(case, dtype))) is None


@pytest.mark.parametrize("name", ["next_unusual", "moe", "llama", "qwen3_yarn"])
@pytest.mark.thinned(3)
def test_a_model_on_the_kernels_agrees_with_transformers(tiny_folder, name):
    model = build(tiny_folder(name), RUNNER)
    logits, _ = run(model, every_kind_of_pass())
    assert_close(logits, tiny.reference(name)["decode"])
    hybrid = (KERNELS - MATMULS - DRAFTING - SAMPLING - FLASH_NEXT) | {"gated_delta_block"}
    used = hybrid if name in tiny.CONFIGS else PLAIN_KERNELS
    assert set(model.kernels.verified.values()) == used


@pytest.mark.lengthy
def test_flash_next_on_the_kernels_agrees_with_transformers(tiny_folder):
    model = build(tiny_folder("flash_next"), RUNNER)
    logits, _ = run(model, every_kind_of_pass())
    assert_close(logits, tiny.reference("flash_next")["decode"])
    unused = KERNELS - set(model.kernels.verified.values())
    assert unused == (MATMULS | DRAFTING | SAMPLING | {"add_norm"})


@pytest.mark.parametrize(
    "name", ["next", "llama", pytest.param("flash_next", marks=pytest.mark.lengthy)]
)
@pytest.mark.lengthy
def test_check_kernels_covers_every_variant_that_a_model_uses(tiny_folder, name):
    model = build(tiny_folder(name), RUNNER)
    model.check_kernels()
    checked = set(model.kernels.verified)
    run(model, [tiny.TOKENS[:2], tiny.TOKENS[:3], tiny.TOKENS[:7], tiny.TOKENS])
    for rows, count in ((1, 2), (1, 16), (3, 1), (3, 4), (9, 2)):
        cache = ModelCache.join([model.new_cache()] * rows)
        tokens = mx.ones((rows, count), mx.int32)
        model.forward(ForwardBatch(tokens), cache)
        if count > 1:  # A verify pass has at least one draft.
            model.forward(ForwardBatch(tokens, verify=True), cache).commit([1] * rows)
    for count in (3, 24):
        model.forward(ForwardBatch(mx.array([tiny.TOKENS[:count]]), cuts=[1, 2]), model.new_cache())
    assert set(model.kernels.verified) == checked


def test_a_slow_head_forgets_as_in_float64():
    steps, draw = 4000, Draw(mx.bfloat16)
    q, k, v, _, _, state = kernel_cases.scan(draw, 1, steps, (1, 1, 32, 32))
    decay, beta = mx.full((1, steps, 1), 0.999), mx.full((1, steps, 1), 0.01)
    _, ours = RUNNER(gated_delta.GATED_DELTA_SCAN.launch(q, k, v, decay, beta, state))
    exact = as_numpy(state)[0, 0].astype(np.float64)
    for key, value in zip(as_numpy(k)[0, :, 0], as_numpy(v)[0, :, 0], strict=True):
        exact *= 0.999
        exact += np.outer(0.01 * (value - exact @ key), key)
    assert_close(ours[0, 0], exact)


def test_an_outlier_does_not_swamp_the_simdgroup_matmul():
    x, *rest = kernel_cases.tiled(Draw(mx.float16), (1, 4, 4, 1), 2, 2048, 32, 4, 128)
    values = (mx.abs(x).at[..., 5].add(300), *rest)
    launch = matmul.SIMDGROUP_MATMUL.launch(*values)
    assert not first_disagreement(
        launch, RUNNER(launch), matmul.SIMDGROUP_MATMUL.reference(*values)
    )
