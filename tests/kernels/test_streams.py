"""The stream mixer's values against NumPy's, and the route that it takes."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_qnext.kernels.dispatch import KernelFallbackWarning, Kernels
from mlx_qnext.kernels.streams import StreamMixer
from mlx_qnext.model.linear import Linear
from tests.support import as_numpy, assert_close, kernel_cases
from tests.support.chips import M4_MAX, Prefers
from tests.support.kernel_cases import RUNNER, Draw

pytestmark = kernel_cases.needs_runner

FUSED, UNFUSED = ["mixer_down", "mixer_up"], ["stream_norm", "stream_mean"]


def problem(rows):
    return kernel_cases.mixer_inputs(Draw(mx.float32), rows, 4, 32, 32, (4, 32), None)


def in_numpy(streams, update, gates, layer):
    streams, update, gates, gain = map(as_numpy, (streams, update, gates, layer.gain))
    each = streams.reshape(*gates.shape, -1) + gates[..., None] * update[..., None, :]
    normed = each / np.sqrt(np.square(each).mean(axis=-1, keepdims=True) + 1e-6)
    normed = normed.reshape(streams.shape) * gain
    bias = 0 if layer.down.bias is None else as_numpy(layer.down.bias)
    low = (normed @ as_numpy(layer.down.dense()).T + bias) / 4
    logits = low / (1 + np.exp(-low)) @ as_numpy(layer.up.dense()).T
    mixed = (normed / (1 + np.exp(-logits))).reshape(each.shape).mean(axis=-2)
    injected = normed @ as_numpy(layer.inject).T / 4
    return each.reshape(streams.shape), mixed, 2 / (1 + np.exp(-injected))


def mixer_of(layer, winner, runner=RUNNER):
    """-> the mixer, its kernels, and the names of its launches after the checks at load."""
    names = []

    def recording(launch):
        names.append(launch.name)
        return runner(launch)

    kernels = Kernels(recording, chip=M4_MAX, tuner=Prefers(winner))
    mixer = StreamMixer(kernels, layer)
    mixer.warm_up()
    names.clear()
    return mixer, kernels, names


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize("winner", ["fused", "mlx"])
def test_the_winner_runs_in_variants_that_were_checked_at_load(winner):
    layer = problem(1)[-1]
    mixer, kernels, names = mixer_of(layer, winner)
    verified = set(kernels.verified)
    for rows in (1, 3, 16, 17):
        arrays = problem(rows)[:-1]
        assert_all_close(mixer(*arrays), in_numpy(*arrays, layer))
    assert names == (FUSED if winner == "fused" else UNFUSED) * 3 + UNFUSED
    assert (set(kernels.verified), kernels.tuner.races) == (verified, 3)


def test_the_first_mixer_writes_nothing_and_the_last_gives_no_gates():
    streams, update, gates, layer = problem(2)
    mixer, _, names = mixer_of(replace(layer, inject=None), "fused")
    assert_all_close(mixer(streams), in_numpy(streams, update, 0 * gates, layer)[:2])
    assert names == FUSED


@pytest.mark.parametrize("change", ["bias", "mxfp4"])
def test_a_matrix_that_the_fused_kernels_cannot_read_multiplies_by_itself(change):
    *arrays, layer = problem(1)
    quant = {"bits": 4, "group_size": 32, "mode": "mxfp4"}
    down = {
        "bias": replace(layer.down, bias=mx.ones(32)),
        "mxfp4": Linear(tuple(mx.quantize(layer.down.dense(), **quant)), quant),
    }[change]
    mixer, _, names = mixer_of(layer := replace(layer, down=down), "fused")
    assert_all_close(mixer(*arrays), in_numpy(*arrays, layer))
    assert names == UNFUSED


def test_a_kernel_that_is_wrong_only_for_several_rows_is_never_used():
    def faulty(launch):
        wrong = replace(launch, source=launch.source.replace("inputs[r], dots", "inputs[0], dots"))
        return RUNNER(
            wrong if launch.name == "mixer_up" and launch.template["ROWS"] > 1 else launch
        )

    *arrays, layer = problem(1)
    with pytest.warns(KernelFallbackWarning, match="mixer_up"):
        mixer, _, names = mixer_of(layer, "fused", faulty)
    assert_all_close(mixer(*arrays), in_numpy(*arrays, layer))
    assert names == UNFUSED
