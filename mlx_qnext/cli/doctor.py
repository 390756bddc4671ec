"""`mlx-qnext doctor`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, cast

import mlx.core as mx
import typer

from mlx_qnext.bench.launches import decode_launches
from mlx_qnext.bench.machine import describe_machine
from mlx_qnext.bench.shapes import SHAPES, random_source
from mlx_qnext.bench.verify import verify
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.cli.options import model_argument
from mlx_qnext.cli.precision import ADVICE, prefers_float16
from mlx_qnext.cli.terminal import write
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.loading import (
    LoadPlan,
    MlxLmPlan,
    NativePlan,
    build,
    fit_to_budget,
    open_model,
)
from mlx_qnext.engine.options import DTYPES, LoadOptions, Options
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.autotune import Autotuner, tuning_file
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.block_draft import DYNAMIC_CONV, SELECT_PATH, SLIDE_WINDOW
from mlx_qnext.kernels.chip import Chip, this_chip
from mlx_qnext.kernels.dispatch import KernelFallbackWarning, Kernels
from mlx_qnext.kernels.matmul import FEW_ROW_MATMUL, SIMDGROUP_MATMUL, QuantConfig, Tiling, sample
from mlx_qnext.kernels.moe import EXPERTS_DOWN, EXPERTS_GATE_UP, ExpertMatrices, Routing
from mlx_qnext.model.model import Model
from mlx_qnext.text.tokenizer import Tokenizer
from mlx_qnext.util.numbers import size_text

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


def doctor(
    model: Annotated[str | None, model_argument()] = None,
    verifies: Annotated[
        bool, typer.Option("--verify", help="Run MODEL, and judge whether it is read correctly.")
    ] = False,
    dtype: Annotated[str | None, typer.Option(help="bfloat16, float16 or float32.")] = None,
    mtp: Annotated[str | None, typer.Option(help="A folder or name with the MTP head.")] = None,
    draft: Annotated[str | None, typer.Option(help="A folder or name with a drafter.")] = None,
) -> None:
    """Report on this machine, check every kernel, and say whether MODEL fits."""
    options = LoadOptions(dtype=dtype, mtp=mtp, draft=draft)
    if model is None and (verifies or options != LoadOptions()):
        raise QNextError("These flags are about a model. Name one, as in `doctor MODEL --verify`.")
    for name, value in describe_machine().items():
        _line(name, value)
    _report_chip(chip := this_chip())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KernelFallbackWarning)  # They are reported in full below.
        if gpu_backend() is None:
            _line("kernels", "none checked: without a GPU their references run, slowly")
        checks = [probe(x) for x in DTYPES if gpu_backend() for probe in (_probe, _probe_sparse)]
        if model is not None:
            checks += _check_model(Source.find(model), options, verifies)
    if chip.backend != "cpu":
        _report_tuning(tuning_file(chip))
    raise typer.Exit(0 if all(checks) else 1)


def _report_chip(chip: Chip) -> None:
    traits = {"emulates bfloat16": chip.emulates_bfloat16, "tensor units": chip.has_tensor_units}
    if chip.architecture:
        _line("chip", ", ".join([chip.architecture, *(x for x, has in traits.items() if has)]))


def _report_tuning(file: Path) -> None:
    findings = Autotuner(file).findings
    _line("tuning", f"{file} has {len(findings)} choices. Delete it to have them timed again.")
    for job, winner in sorted(findings.items()):
        _line("", f"{job}: {winner}")


def _probe(dtype: str) -> bool:
    """Check Qwen3.5's kernels in this type."""
    plan = open_model(random_source(PROBE), LoadOptions(dtype=dtype, speculate=False))
    runner = build(plan).runner
    model = cast(Model, runner.model)
    runner.sampler.warm_up([Options(temperature=1, top_k=20, presence_penalty=1.5)], model.dtype)
    _run_quantized_kernels(model.kernels, model.dtype)
    _run_drafter_kernels(model.kernels, model.dtype)
    return _report_kernels(dtype, model)


def _probe_sparse(dtype: str) -> bool:
    plan = open_model(random_source(SPARSE_PROBE), LoadOptions(dtype=dtype, speculate=False))
    return _report_kernels("  Flash-Next", cast(Model, build(plan).runner.model))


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


def _check_model(source: Source, options: LoadOptions, verifies: bool) -> list[bool]:
    if (plan := _report_fit(source, options)) is None:
        return [False]
    if options.dtype is None and prefers_float16(source):
        _line("advice", f"{ADVICE} A new chat uses that by itself.")
    checks = []
    if gpu_backend() and isinstance(plan, NativePlan) and not plan.offload:
        with DirectEngine(build(plan)) as engine:
            checks.append(_report_kernels("its kernels", cast(Model, engine.model)))
    return [*checks, _report_verdict(source, options)] if verifies else checks


def _report_verdict(source: Source, options: LoadOptions) -> bool:
    failed = []
    for finding in verify(source, options):
        _line(finding.label, finding.text)
        failed += [finding] if finding.fault else []
    faults = " ".join(str(finding.fault) for finding in failed)
    # A damaged model is found before its drafter, which then fails through no fault of its own.
    _line("verdict", f"FAILED. {faults} {failed[0].remedy}" if failed else "passed")
    return not failed


def _report_fit(source: Source, options: LoadOptions) -> LoadPlan | None:
    """The plan, if the model fits."""
    _line("model", f"{source.folder} ({source.settings['model_type']})")
    Tokenizer.from_folder(source.folder)  # `load` would stop at a missing or damaged one.
    plan = open_model(source, options)
    # A wrong name is an error, and must not be reported as a model that does not fit.
    if options.mtp is not None:
        Source.find(options.mtp, "mtp")
    if options.drafter is not None and isinstance(plan, NativePlan):
        plan = plan.drafting_with(options.drafter)
    needs, chunk = plan.memory.footprint, plan.memory.chunk
    _line("weights", size_text(needs.weights))
    fixed = f"{size_text(needs.fixed_state)}, and " if needs.fixed_state else ""
    _line("cache", f"{fixed}{needs.kv_per_token:,} bytes a token")
    if isinstance(plan, MlxLmPlan):
        most = plan.model.context_length
        _line("graph", f"mlx-lm's. {plan.reason}.")
    else:
        most = plan.checkpoint.config.context_length
        for table in plan.checkpoint.weights.on_disk.values():
            size = sum(part.nbytes for shard in table.shards for part in shard.parts)
            _line("n-grams", f"a table of {size_text(size)}, which stays on disk")
        _line("scratch", f"up to about {size_text(needs.scratch(most, chunk))}, at full context")
    try:
        plan = fit_to_budget(plan, options)
    except QNextError as error:
        _line("fits", f"no. {error}")
        return None
    context = f"up to {plan.memory.context_limit(most):,} tokens of context"
    if not isinstance(plan, MlxLmPlan) and plan.offload:
        share = f"{plan.offload[1] / plan.offload[0].nbytes:.0%} of its experts in memory"
        _line("fits", f"yes, with {share} and the rest read from disk, and {context}")
    else:
        _line("fits", f"yes, with {context}")
    return plan


def _report_kernels(label: str, model: Model) -> bool:
    kernels, launches = model.kernels, decode_launches(model)
    agreeing = set(kernels.verified.values()) - kernels.fallbacks.keys()
    _line(
        label,
        f"{len(agreeing)} kernels agree with their references, and make "
        f"{launches['CustomKernel']} of a token's {launches.total()} launches",
    )
    for name, reason in kernels.fallbacks.items():
        _line("FELL BACK", f"{name}: {reason}")
    return not kernels.fallbacks


def _line(label: str, text: str) -> None:
    write(sys.stdout, f"{label:<12} {text}\n")
