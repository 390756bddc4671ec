"""Pins the launches of one decode step on Metal, before compilation, for the published shapes."""

from collections import Counter

import mlx.core as mx
import pytest

from mlx_qnext.bench.launches import VIEWS
from mlx_qnext.bench.shapes import SHAPES, random_tensors
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.kernels.backend import run_on_metal
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.interface import ForwardBatch
from tests.support.chips import Prefers

# Widths do not change the count, so they are small.
NARROW = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


class Unchecked(Kernels):
    """Builds Metal's launches, which a trace allows on any machine."""

    def __init__(self, *winners):
        # Every other matmul is MLX's, which is one launch as ours is.
        super().__init__(run_on_metal, tuner=Prefers(*winners))

    def run(self, operation, *arguments):
        return run_on_metal(operation.launch(*arguments))


# Each of these is one primitive on a GPU, which MLX spells out in many on a CPU.
def attention(queries, keys, values, **_):
    return mx.depends(-queries, [keys, values])


def dequantize(packed, scales, biases, **_):
    row = mx.broadcast_to(-scales, (*scales.shape[:-1], NARROW["hidden_size"]))
    return mx.depends(row, [packed, biases])


def trace(model, cache):
    names = []

    def record(entry):
        if entry["type"] == "primitive":
            names.append(entry["name"])

    def decode(token):
        output = model.forward(ForwardBatch(token), cache)
        return model.logits(output.hidden_states), *output.cache.arrays()

    mx.export_function(record, decode, mx.array([[0]]))
    return Counter(name for name in names if name not in VIEWS)


@pytest.mark.parametrize(
    ("shape", "experts", "launches", "kernels"),
    [
        ("0.8B", "mlx", 219, 109),
        ("27B", "mlx", 569, 289),
        ("35B-A3B", "mlx", 599, 301),
        ("35B-A3B", "fused", 359, 221),
        ("Next-80B-A3B", "fused", 429, 265),
    ],
)
def test_launches_per_token(shape, experts, launches, kernels, monkeypatch):
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(mx, "dequantize", dequantize)
    settings = SHAPES[shape] | NARROW | {"num_experts": 16}
    checkpoint = open_checkpoint(settings, random_tensors(settings))
    model = checkpoint.architecture.build(checkpoint.builder(Unchecked(experts), mx.bfloat16))
    cache = model.new_cache()
    mx.eval(cache.arrays())
    found = trace(model, cache)
    assert (found.total(), found["CustomKernel"]) == (launches, kernels), found
