"""Pins the launches and command buffers of one decode step on Metal, for the published shapes."""

import functools
import math
from collections import Counter
from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_qnext.bench.draft_shapes import DRAFT_SHAPES, random_drafter
from mlx_qnext.bench.launches import VIEWS
from mlx_qnext.bench.shapes import SHAPES, random_tensors
from mlx_qnext.checkpoint.block_draft.build import build_drafter
from mlx_qnext.checkpoint.block_draft.folder import open_drafter
from mlx_qnext.checkpoint.folder import open_checkpoint
from mlx_qnext.kernels.backend import run_on_metal
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.model.cache import Backlog, ModelCache
from mlx_qnext.model.interface import ForwardBatch
from mlx_qnext.model.kv_cache import KVCache
from tests.support.chips import M1, M4_MAX, M5, Prefers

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


@pytest.mark.parametrize(("context", "launches", "kernels"), [(100, 539, 374), (4097, 563, 398)])
def test_launches_per_token_of_flash_next(context, launches, kernels, monkeypatch):
    """Without the n-gram embedding, which reads its rows on the host and so cannot be traced."""
    settings = SHAPES["Flash-Next"] | NARROW | {"num_experts": 16, "ple_layer_ids": []}
    settings |= {"hc_lowrank": 64, "quantization": {"bits": 4, "group_size": 64}}
    checkpoint = open_checkpoint(settings, random_tensors(settings))
    model = checkpoint.architecture.build(checkpoint.builder(Unchecked("fused"), mx.bfloat16))
    cache = model.new_cache().reserve(context + 1)
    mx.eval(cache.arrays())
    appended = {name: (KVCache(x.buffer, context),) for name, (x,) in cache.appended.items()}
    monkeypatch.setattr(mx, "dequantize", dequantize)
    found = trace(model, replace(cache, lengths=(context,), appended=appended))
    assert (found.total(), found["CustomKernel"]) == (launches, kernels), found


def test_launches_of_a_dflash2_draft_after_four_accepted_tokens(monkeypatch):
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(mx, "dequantize", dequantize)
    monkeypatch.setattr(mx.fast, "rms_norm", lambda x, *_: -x)
    monkeypatch.setattr(mx, "async_eval", lambda *_: None)
    settings = SHAPES["27B"] | NARROW | {"num_hidden_layers": 8, "vocab_size": 256}
    checkpoint = open_checkpoint(settings, random_tensors(settings))
    model = checkpoint.architecture.build(checkpoint.builder(Unchecked(), mx.bfloat16))
    small = {"vocab_size": 256, "mask_token_id": 0, "target_layer_ids": [0, 1, 2, 3, 4]}
    source = random_drafter(DRAFT_SHAPES["27B-DFlash2"] | NARROW | small | {"sliding_window": 8})
    model.kernels.runner = None  # Or loading would run the kernels, to check them.
    drafter = build_drafter(open_drafter(source, "27B", model.config), model)
    cache, names = ModelCache.empty(drafter.layout), []
    mx.eval(cache.arrays())

    def draft(tokens, tapped):
        return drafter.draft(tokens, replace(cache, backlogs=(Backlog((tapped,)),)), 7, None)[0]

    def record(entry):
        if entry["type"] == "primitive" and entry["name"] not in VIEWS:
            names.append(entry["name"])

    tapped = mx.zeros((1, 4, drafter.config.tapped_size), mx.bfloat16)
    mx.export_function(record, draft, mx.array([1]), tapped)
    assert (len(names), names.count("CustomKernel")) == (127, 48), Counter(names)


# MLX commits a command buffer past this many operations, or this many 2**20 elements of inputs.
LIMITS = {M1: (40, 40), M4_MAX: (50, 50), M5: (40, 40)}


@functools.cache
def inputs_of_each_launch(shape):
    """For a decode step at the real widths: the sizes of each launch's inputs, by name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx, "eval", lambda *_: None)  # So the weights take no memory.
        patch.setattr(mx, "contiguous", lambda x: x)  # MLX cannot export it.
        patch.setattr(mx.fast, "scaled_dot_product_attention", attention)
        checkpoint = open_checkpoint(SHAPES[shape], random_tensors(SHAPES[shape]))
        model = checkpoint.architecture.build(checkpoint.builder(Unchecked("fused"), mx.bfloat16))
        entries, cache = [], model.new_cache()

        def decode(x):
            return model.logits(model.stack([x], [0], cache, stepwise=True)[0])

        x = mx.zeros((1, 1, model.config.hidden_size), mx.bfloat16)
        mx.export_function(entries.append, decode, x)
    live = {name for each in entries if each["type"] == "inputs" for name, *_ in each["inputs"]}
    launches = []
    for each in (each for each in entries if each["type"] == "primitive"):
        sizes = {name: math.prod(size) for name, size, _ in each["inputs"]}
        if live & sizes.keys():  # The other primitives make the weights.
            live.update(name for name, *_ in each["outputs"])
            launches += [] if each["name"] in VIEWS else [sizes]
    return launches


def command_buffers(launches, most_operations, most_size):
    buffers, operations, inputs = 0, 0, {}
    for sizes in launches:
        operations, inputs = operations + 1, inputs | sizes
        if operations > most_operations or sum(inputs.values()) >> 20 > most_size:
            buffers, operations, inputs = buffers + 1, 0, {}
    return buffers + bool(operations)


@pytest.mark.parametrize(
    ("shape", "chip", "by_default", "ours"),
    [
        ("27B", M1, 65, 14),
        ("27B", M4_MAX, 65, 12),
        ("27B", M5, 65, 14),
        ("35B-A3B", M1, 80, 9),
        ("35B-A3B", M4_MAX, 41, 7),
        ("35B-A3B", M5, 80, 9),
        ("Next-80B-A3B", M4_MAX, 97, 9),
    ],
)
def test_calculated_command_buffers_per_token(shape, chip, by_default, ours):
    launches, (operations, size) = inputs_of_each_launch(shape), LIMITS[chip]
    sizes = size, chip.step_settings["MLX_MAX_MB_PER_BUFFER"]
    assert [command_buffers(launches, operations, each) for each in sizes] == [by_default, ours]
