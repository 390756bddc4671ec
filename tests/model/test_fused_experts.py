"""The experts in two launches, against NumPy, and the blocks that must keep MLX's matmuls."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_qnext as qn
from mlx_qnext.bench.shapes import random_tensors
from mlx_qnext.kernels.dispatch import KernelFallbackWarning, Kernels
from mlx_qnext.kernels.moe import Routing
from mlx_qnext.model.fused_experts import FusedExperts
from mlx_qnext.model.linear import Linear, Projection
from mlx_qnext.model.lora import Lora
from mlx_qnext.model.mlp import MLP, MixtureOfExperts, ResidentExperts
from tests.support import as_numpy, assert_close, build, kernel_cases, prefill_then_steps, run, tiny
from tests.support.chips import Prefers
from tests.support.kernel_cases import RUNNER, Draw

pytestmark = kernel_cases.needs_runner
HIDDEN, WIDTH, EXPERTS, TOP = 64, 32, 12, 4
FUSED = ["experts_gate_up", "experts_down"]
GATHERED = ["route_experts", "swiglu", "swiglu", "combine_experts"]


def make_block(winner="fused", runner=RUNNER, bits=4, shared_width=WIDTH):
    """-> the block, and the list in which it records the names of its launches."""
    draw, names = Draw(mx.float32), []
    kernels = Kernels(lambda launch: names.append(launch.name) or runner(launch))
    kernels.tuner = Prefers(winner)

    def linear(*shape, bits=8):
        quant = {"bits": bits, "group_size": 32, "mode": "affine"}
        return Linear(tuple(mx.quantize(draw(*shape, scale=0.2), **quant)), quant)

    gate_up = Projection((linear(EXPERTS, 2 * WIDTH, HIDDEN, bits=bits),))
    routed = ResidentExperts(kernels, gate_up, linear(EXPERTS, HIDDEN, WIDTH, bits=bits))
    gate_up = Projection((linear(2 * shared_width, HIDDEN),))
    shared = MLP(kernels, gate_up, linear(HIDDEN, shared_width))
    router = Projection((linear(EXPERTS + 8, HIDDEN),))
    return MixtureOfExperts(kernels, Routing(EXPERTS, TOP, True), router, routed, shared), names


def in_numpy(block, x):
    def expert(part, token, *index):
        gate, up = np.split(as_numpy(part.gate_up.parts[0].dense())[index] @ token, 2)
        return as_numpy(part.down.dense())[index] @ (gate / (1 + np.exp(-gate)) * up)

    def one(token):
        logits = as_numpy(block.router.parts[0].dense()) @ token
        best = np.argsort(-logits[:EXPERTS])[:TOP]
        routed = [expert(block.experts, token, index) for index in best]
        shared = expert(block.shared, token) / (1 + np.exp(-logits[EXPERTS]))
        return np.average(routed, axis=0, weights=np.exp(logits[best])) + shared

    return np.apply_along_axis(one, -1, as_numpy(x))


@pytest.mark.parametrize(("winner", "launches"), [("fused", FUSED), ("mlx", GATHERED)])
@pytest.mark.thinned(2)
def test_every_row_count_is_right_and_needs_nothing_new_after_the_warm_up(
    winner, launches, monkeypatch
):
    monkeypatch.setattr("mlx_qnext.model.fused_experts._BUCKETS", (1, 4, 16, 32))
    block, names = make_block(winner)
    (stage,) = FusedExperts.of(block).stages()
    stage.warm_up()
    kernels = block.kernels
    checked, races = set(kernels.verified), kernels.tuner.races
    for shape, expected in [
        ((1, 1), launches),
        ((3, 1), launches),
        ((2, 9), launches),
        ((1, 33), GATHERED),
    ]:
        names.clear()
        x = Draw(mx.float32)(*shape, HIDDEN)
        assert_close(stage.run(None, x)[0], in_numpy(block, x))
        assert names == expected
    assert (set(kernels.verified), kernels.tuner.races) == (checked, races)


def test_a_wrong_kernel_gives_way_to_mlxs_matmuls():
    def wrong(launch):
        return RUNNER(replace(launch, source=launch.source.replace("weight * dots", "dots")))

    block, names = make_block(runner=wrong)
    (stage,), x = FusedExperts.of(block).stages(), Draw(mx.float32)(1, 2, HIDDEN)
    with pytest.warns(KernelFallbackWarning, match="experts_down"):
        assert_close(stage.run(None, x)[0], in_numpy(block, x))
    assert names[-4:] == GATHERED


def test_experts_that_the_kernels_cannot_read_are_not_fused():
    block, _ = make_block()
    lora = Lora(mx.ones((2, WIDTH)), mx.ones((HIDDEN, 2)))
    adapted = replace(block.shared, down=replace(block.shared.down, lora=lora))
    others = [
        make_block(bits=6)[0],
        make_block(shared_width=64)[0],
        replace(block, shared=adapted),
        replace(block, experts=lambda x, chosen: block.experts(x, chosen)),
        replace(block, kernels=Kernels(None)),
    ]
    assert FusedExperts.of(block) and not any(map(FusedExperts.of, others))


@pytest.mark.lengthy
def test_a_converted_model_gives_the_same_logits_with_fused_experts(tmp_path):
    config = tiny.CONFIGS["next"] | {"shared_expert_intermediate_size": 64}
    tensors = {name: as_numpy(x) for name, x in random_tensors(config).items()}
    folder = tiny.write(tmp_path, config, tensors)
    folder = qn.convert(folder, tmp_path / "out", recipe="mixed_4_8")
    model, pieces = build(folder, RUNNER), prefill_then_steps(tiny.TOKENS[:7], first=5)
    model.kernels.tuner = Prefers("fused")
    assert_close(run(model, pieces)[0], run(build(folder), pieces)[0])
    used = set(model.kernels.verified.values())
    assert used >= set(FUSED) and "combine_experts" not in used
