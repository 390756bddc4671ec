"""Small random models that make each kernel run, and so be checked against its reference."""

from typing import Any, cast

import mlx.core as mx

from mlx_qnext.bench.shapes import SHAPES, random_source
from mlx_qnext.engine.loading import build, open_model
from mlx_qnext.engine.options import LoadOptions, Options
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.kernels.block_draft import DYNAMIC_CONV, SELECT_PATH, SLIDE_WINDOW
from mlx_qnext.kernels.dispatch import Kernels
from mlx_qnext.kernels.matmul import FEW_ROW_MATMUL, SIMDGROUP_MATMUL, QuantConfig, Tiling, sample
from mlx_qnext.kernels.moe import EXPERTS_DOWN, EXPERTS_GATE_UP, ExpertMatrices, Routing
from mlx_qnext.model.model import Model

# A model with the heads and routing of a published one, but with small matrices.
PROBE: dict[str, Any] = SHAPES["35B-A3B"] | {
    "num_hidden_layers": 4,
    "vocab_size": 256,
    "hidden_size": 256,
    "moe_intermediate_size": 32,
    "quantization": None,
}
# Likewise, for the kernels of residual streams and sparse attention.
SPARSE_PROBE: dict[str, Any] = SHAPES["Flash-Next"] | {
    **{key: PROBE[key] for key in ("num_hidden_layers", "vocab_size", "hidden_size")},
    **{"num_experts": 16, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "ple_layer_ids": [],
}


def probe(dtype: str) -> Model:
    """A model whose kernels are those of Qwen3.5, its sampler and its drafters, in this type."""
    runner = _loaded(PROBE, dtype)
    model = cast(Model, runner.model)
    runner.sampler.warm_up([Options(temperature=1, top_k=20, presence_penalty=1.5)], model.dtype)
    _run_quantized_kernels(model.kernels, model.dtype)
    _run_drafter_kernels(model.kernels, model.dtype)
    return model


def sparse_probe(dtype: str) -> Model:
    return cast(Model, _loaded(SPARSE_PROBE, dtype).model)


def _loaded(settings: dict[str, Any], dtype: str) -> ModelRunner:
    options = LoadOptions(dtype=dtype, speculate=False)
    return build(open_model(random_source(settings), options)).runner


def _run_quantized_kernels(kernels: Kernels, dtype: mx.Dtype) -> None:
    """PROBE is not quantized, so it does not reach these."""
    x = sample((36, 512), dtype)
    matrix = mx.quantize(x[4:], **(quant := QuantConfig(bits=4, group_size=64, mode="affine")))
    for rows in (1, 4):
        kernels.run(FEW_ROW_MATMUL, x[:rows], matrix, quant)
    if x.itemsize == 2:
        kernels.run(SIMDGROUP_MATMUL, x[:12], matrix, quant, Tiling(2, 4, 4, 1))
    gate_up, down = (
        ExpertMatrices(routed, quant, [array[0] for array in routed], quant)
        for shape in ((4, 128, 512), (4, 512, 64))
        for routed in [mx.quantize(sample(shape, dtype) / 16, **quant)]
    )
    routing = Routing(experts=4, top=2, normalize=True)
    activated, chosen, weights = kernels.run(EXPERTS_GATE_UP, x[:4], x[4:8], routing, gate_up)
    kernels.run(EXPERTS_DOWN, activated, chosen, weights, down)


def _run_drafter_kernels(kernels: Kernels, dtype: mx.Dtype) -> None:
    keys, values, fresh, block = (
        sample((1, heads, length, 128), dtype, seed)
        for seed, (heads, length) in enumerate([(1, 24), (1, 24), (2, 8), (2, 8)])
    )
    kernels.run(SLIDE_WINDOW, keys, values, fresh, mx.array([3]), block)
    x, base = sample((1, 8, 128), dtype), sample((2, 2, 128), mx.float32)
    kernels.run(DYNAMIC_CONV, x, sample((1, 8, 32), dtype), base, 0)
    candidates, scores = mx.arange(32).reshape(1, 8, 4), sample((1, 8, 4), mx.float32)
    codebooks = (sample((32, 128), dtype, seed) for seed in (1, 2))
    kernels.run(SELECT_PATH, mx.array([0]), candidates, scores, x, *codebooks)
