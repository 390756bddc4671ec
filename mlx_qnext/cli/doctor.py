"""`mlx-qnext doctor`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, cast

import typer

from mlx_qnext.bench.launches import decode_launches
from mlx_qnext.bench.machine import describe_machine
from mlx_qnext.bench.probes import probe, sparse_probe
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
from mlx_qnext.engine.options import DTYPES, LoadOptions
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.autotune import Autotuner, tuning_file
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.chip import Chip, this_chip
from mlx_qnext.kernels.dispatch import KernelFallbackWarning
from mlx_qnext.model.model import Model
from mlx_qnext.text.tokenizer import Tokenizer
from mlx_qnext.util.numbers import size_text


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
        checks = []
        for name in DTYPES if gpu_backend() else ():
            checks.append(_report_kernels(name, probe(name)))
            checks.append(_report_kernels("  Flash-Next", sparse_probe(name)))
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
