"""Runs the groups of rows for one model: the baseline's, then ours on one load of the weights."""

import traceback
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

from mlx_qnext.bench import drafting
from mlx_qnext.bench.block_drafting import BlockDrafting, drafter_for
from mlx_qnext.bench.first_token import late_turn, picture_waits, startup_waits
from mlx_qnext.bench.lending import lend_to_mlx_lm, lend_to_mlx_vlm
from mlx_qnext.bench.long_context import quantized_kv
from mlx_qnext.bench.measure import (
    Figures,
    Ours,
    Runtime,
    Workload,
    measure,
    measure_long,
    settled_memory,
)
from mlx_qnext.bench.memory import longest_prompt, soak, under_budget
from mlx_qnext.bench.passes import short_forward, verify_costs
from mlx_qnext.bench.release import against, running_release
from mlx_qnext.bench.restart import disk_cache
from mlx_qnext.bench.serving import batch_decode, engine_steps, lone_request, served_streams
from mlx_qnext.bench.shapes import SHAPES, random_source, random_tensors, shape_folder, with_tower
from mlx_qnext.bench.traffic import bytes_per_token
from mlx_qnext.bench.vlm_baseline import VlmBaseline, load_in_mlx_vlm, require_mlx_vlm
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.engine.engine import DirectEngine
from mlx_qnext.engine.loading import LoadedModel, NativePlan, build, open_model, plan_load
from mlx_qnext.engine.options import LoadOptions
from mlx_qnext.engine.process import machine_memory
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.errors import QNextError, first_line
from mlx_qnext.model.model import Model

MLX_LM, MLX_VLM, OURS = "mlx-lm", "mlx-vlm", "mlx-qnext"
_SMALL_MODEL_GB = 4  # The start-up time of a larger model only measures the disk.
_FITTING_SHARE = 0.85  # Of the memory. The rest is for an MTP head, or the baseline's scratch.


class Watcher(Protocol):
    """Hears of everything as it happens, so that a run that is cut short loses nothing."""

    def started(self, part: str) -> None: ...

    def measured(self, figures: Figures) -> None: ...

    def failed(self, message: str) -> None: ...


def compare(
    name: str, workload: Workload, bandwidth: float, time_startup: bool, watcher: Watcher
) -> dict[str, Any]:
    """`name` is one of SHAPES, or anything that `load` takes. `bandwidth` is in GB/s."""
    if (workload.layers or workload.fit_layers) and name not in SHAPES:
        raise QNextError(f"--layers cuts only a shape, and {name} is none. Leave it out.")
    if workload.fit_layers:
        workload = replace(workload, layers=_most_layers(SHAPES[name], workload))
    run = _Comparison(name, workload, bandwidth, watcher)
    shape, plan, (theirs, ours) = run.shape, run.plan, run.figures.values()
    is_resident = _can_run_resident(name, plan, workload)
    if workload.picture and not (with_tower(name) if shape else plan.checkpoint.parts.vision):
        raise QNextError(f"{name} has no vision tower. Leave out --picture.")

    def on_disk() -> AbstractContextManager[Path]:
        return shape_folder(shape) if shape else nullcontext(run.source.folder)

    def startup() -> Iterator[Figures]:
        with on_disk() as folder:
            theirs["startup"], waited = startup_waits(folder, workload.runs)
        yield {"startup": waited}

    def picture() -> Iterator[Figures]:
        with shape_folder(with_tower(name, shape), False) if shape else on_disk() as folder:
            yield picture_waits(folder, bool(shape), workload.picture, workload.runs)

    budgets = []
    if workload.budgets:  # These run first, since a budget may be refused.
        watcher.started(f"{name}: experts from disk")
        with on_disk() as folder:
            budgets = [under_budget(folder, budget, workload) for budget in workload.budgets]
    if is_resident:
        if workload.needs_baseline:
            run.group(run.baseline, run.theirs, run.baseline)
        run.group(OURS, run.ours)
        is_small = plan.memory.footprint.weights < _SMALL_MODEL_GB * 1e9
        if time_startup and is_small and run.baseline == MLX_LM:
            run.group("start-up", startup)
        if workload.picture:
            run.group("an image", picture)
    return {
        "model": name,
        "random_weights": bool(shape),
        "layers": len(plan.checkpoint.config.layers),
        "baseline": run.baseline,
        **run.figures,
        "budgets": budgets,
        "ratios": {key: ours[key] / x for key, x in theirs.items() if x and key in ours},
        "failures": run.failures,
    }


class _Comparison:
    def __init__(self, name: str, workload: Workload, bandwidth: float, watcher: Watcher) -> None:
        self.shape = SHAPES.get(name)
        if self.shape and workload.layers:
            self.shape = self.shape | {"num_hidden_layers": workload.layers}
        try:
            self.source = random_source(self.shape) if self.shape else Source.find(name)
        except QNextError as error:
            raise QNextError(f"{error} The shapes are {', '.join(SHAPES)}.") from None
        # An explicit budget is not shared, and several engines here run on one copy of the weights.
        self._options = LoadOptions(memory=machine_memory(), speculate=False)
        if not isinstance(plan := open_model(self.source, self._options), NativePlan):
            raise QNextError(f"{plan.reason}, so {name} runs on mlx-lm's own graph here too.")
        self.plan, self._vocab_size = plan, plan.checkpoint.config.vocab_size
        self._name, self._workload, self._watcher = name, workload, watcher
        self._speed_limit = bandwidth * 1e9 / bytes_per_token(plan, workload.prompt)
        self.baseline = MLX_VLM if plan.checkpoint.config.streams else MLX_LM
        if self.baseline == MLX_VLM and workload.needs_baseline:
            require_mlx_vlm(f"Without --no-baseline, a benchmark of {name}")
        self.figures: dict[str, Figures] = {self.baseline: {}, OURS: {}}
        self.failures: dict[str, str] = {}
        self._fallbacks: set[str] = set()

    def group(self, title: str, rows: Callable[[], Iterable[Figures]], side: str = OURS) -> None:
        """A failure is reported, and costs only the group's remaining rows."""
        self._watcher.started(f"{self._name}: {title}")
        try:
            for figures in rows():
                if "decode" in figures:
                    figures["bandwidth_share"] = 100 * figures["decode"] / self._speed_limit
                self.figures[side] |= figures
                self._watcher.measured(figures)
        except Exception as error:
            self.failures[title] = _describe(error)
            self._watcher.failed(self.failures[title])
        settled_memory()

    def theirs(self) -> Iterator[Figures]:
        return self._mlx_lm() if self.baseline == MLX_LM else self._mlx_vlm()

    def _mlx_vlm(self) -> Iterator[Figures]:
        with lend_to_mlx_vlm():
            if self.shape:
                with shape_folder(with_tower(self._name, self.shape), weights=False) as folder:
                    model = load_in_mlx_vlm(folder, is_shape=True)
            else:
                model = load_in_mlx_vlm(self.source.folder, is_shape=False)
            yield from self._one_stream(VlmBaseline(model))

    def _one_stream(self, baseline: Runtime) -> Iterator[Figures]:
        for group, timing in (("decode", measure), ("long", measure_long)):
            if group in self._workload.groups:
                yield timing(baseline, self._workload, self._vocab_size)

    def _mlx_lm(self) -> Iterator[Figures]:
        from mlx_qnext.bench.baseline import Baseline  # It imports mlx-lm.

        source, workload = self.source, self._workload
        with lend_to_mlx_lm():
            if self.shape:
                baseline = Baseline.from_tensors(source.settings, random_tensors(source.settings))
            else:
                baseline = Baseline.from_folder(source.folder)
            yield from self._one_stream(baseline)
            if "batch" in workload.groups:
                yield batch_decode(baseline.steps, workload, self._vocab_size)

    def ours(self) -> Iterator[Figures]:
        """The MTP head's rows come first, so that it is gone before memory is measured."""
        workload, loaded = self._workload, self._load()
        plain = self._without_drafter(loaded)
        if loaded.runner.draft_model:
            self.group("mtp", partial(drafting.mtp, loaded, workload))
        del loaded
        groups: dict[str, Callable[[], Iterable[Figures]]] = {
            "decode": lambda: [self._with_estimate("", measure, plain)],
            "long": lambda: [self._with_estimate("long_", measure_long, plain)],
            "forward": lambda: short_forward(DirectEngine(plain), workload),
            "verify": lambda: verify_costs(plain.runner.model, workload),
            "lookup": lambda: drafting.lookup(plain, workload),
            "serve": lambda: self._served(plain),
            "batch": lambda: self._batch(plain),
            "turns": lambda: [late_turn(DirectEngine(plain), workload.turns)],
            "kv": lambda: self._kv(plain),
            "disk": lambda: disk_cache(plain, workload),
        }
        for title in filter(workload.groups.__contains__, groups):
            self.group(title, groups[title])
        if any(title.startswith("dflash") for title in workload.groups):
            self.group("a block drafter", lambda: self._block_drafter(plain))
        if folder := workload.against:
            self.group("an earlier release", lambda: self._against(folder, plain))
        if count := workload.soak:
            kv_per_token = plain.memory.footprint.kv_per_token
            self.group("a long reply", lambda: [soak(Ours(plain), count, kv_per_token)])
        if length := workload.longest_prompt:
            model, memory = plain.runner.model, plain.memory
            self.group("the longest prompt", lambda: [longest_prompt(model, memory, length)])
        self._count_fallbacks(plain)
        yield {"fallbacks": len(self._fallbacks)}

    def _load(self) -> LoadedModel:
        if "mtp" in self._workload.groups:
            plan = plan_load(self.source, replace(self._options, speculate=True))
            if isinstance(plan, NativePlan) and not plan.offload:
                return build(plan)
        return build(open_model(self.source, self._options))

    def _without_drafter(self, loaded: LoadedModel) -> LoadedModel:
        runner = ModelRunner(loaded.runner.model)
        return replace(loaded, runner=runner, memory=self.plan.memory, options=self._options)

    def _second_budget(self) -> int:
        """What a second copy of the weights may use, beside the first and its cache."""
        needs, workload = self.plan.memory.footprint, self._workload
        first = needs.peak(workload.context + 2 * workload.generated, 1)
        if 2 * first > self.plan.memory.budget:
            raise QNextError(
                "These rows hold the model twice, which does not fit this machine's memory. "
                "Choose a smaller model, or cut a shape with --layers fit."
            )
        return int(self.plan.memory.budget - first)

    def _count_fallbacks(self, loaded: LoadedModel) -> None:
        self._fallbacks.update(cast(Model, loaded.runner.model).kernels.fallbacks)

    def _with_estimate(
        self, prefix: str, timing: Callable[[Ours, Workload, int], Figures], plain: LoadedModel
    ) -> Figures:
        workload = self._workload
        figures = timing(Ours(plain), workload, self._vocab_size)
        context = (workload.long_prompt if prefix else workload.prompt) + workload.generated
        return figures | {
            f"{prefix}total": figures["weights"] + figures[f"{prefix}peak"],
            f"{prefix}estimate": plain.memory.expected_peak(context) / 1e9,
        }

    def _served(self, plain: LoadedModel) -> Iterator[Figures]:
        with Ours(plain).engine as engine:  # A server's routes outlive it, and refer to its engine.
            yield from served_streams(engine, self._workload)

    def _batch(self, plain: LoadedModel) -> Iterator[Figures]:
        with Ours(plain).engine as engine:
            figures = batch_decode(partial(engine_steps, engine), self._workload, self._vocab_size)
            if alone := self.figures[OURS].get("decode"):
                figures["batch_gain"] = figures["batch_decode"] / alone
            yield figures
            yield lone_request(engine, self._workload)

    def _kv(self, plain: LoadedModel) -> Iterator[Figures]:
        options = replace(self._options, memory=self._second_budget(), kv_bits=8)
        in_8 = build(open_model(self.source, options))
        yield from quantized_kv(plain, in_8, self._workload)
        self._count_fallbacks(in_8)

    def _block_drafter(self, plain: LoadedModel) -> list[Figures]:
        draft, budget = drafter_for(self._name, self._workload), self._second_budget()
        plan = cast(
            NativePlan,
            open_model(self.source, replace(self._options, memory=budget, speculate=True)),
        )
        rows = BlockDrafting(plain, self.plan, plan.drafting_with(draft), self._workload)  # type: ignore[arg-type]
        groups = {"dflash": rows.alone, "dflash-batch": rows.batch, "dflash-long": rows.long}
        for title in filter(self._workload.groups.__contains__, groups):
            self.group(title, groups[title])
        self._count_fallbacks(rows.loaded)
        return []

    def _against(self, folder: str, plain: LoadedModel) -> Iterator[Figures]:
        self._second_budget()
        with running_release(folder, self.source, self.shape) as release:
            yield from against(DirectEngine(plain), release, self._workload)


def _describe(error: Exception) -> str:
    if isinstance(error, QNextError):
        return str(error)
    *_, place = traceback.extract_tb(error.__traceback__)
    return f"{type(error).__name__}: {first_line(error)} ({place.filename}, line {place.lineno})."


def _most_layers(shape: dict[str, Any], workload: Workload) -> int:
    """That fit in memory, in whole periods of the shape's layers, and at least one period."""
    period = shape["full_attention_interval"]
    is_held_twice = workload.against or any(x.startswith(("kv", "dflash")) for x in workload.groups)
    options = LoadOptions(memory=int(_FITTING_SHARE * machine_memory() / (1 + bool(is_held_twice))))

    def is_too_many(count: int) -> bool:
        plan = open_model(random_source(shape | {"num_hidden_layers": count}), options)
        return plan.memory.longest_context < max(workload.final_context, workload.longest_prompt)

    counts = range(2 * period, shape["num_hidden_layers"] + 1, period)
    return period * (1 + bisect_left(counts, True, key=is_too_many))


def _can_run_resident(name: str, plan: NativePlan, workload: Workload) -> bool:
    """Raises if the model cannot, unless it is only too large and there are budgets to run."""
    context = workload.final_context
    longest, weights = max(context, workload.longest_prompt), plan.checkpoint.weights
    if plan.memory.longest_context < longest and workload.budgets:
        return False
    if context > plan.checkpoint.config.context_length:
        raise QNextError(f"{name} has less than {context:,} tokens of context. Ask for fewer.")
    if plan.memory.longest_context < longest:
        raise QNextError(
            f"{name} with {longest:,} tokens of context does not fit this machine's memory. "
            "Choose a smaller model or a shorter --long-prompt, cut a shape with --layers fit, "
            "or for an MoE give a --budget."
        )
    experts = [weight for key, weight in weights.items() if weights.table[key].offloadable]
    is_widened = any(weight.running_type(weights.dtype) != weights.dtype for weight in experts)
    if is_widened and workload.needs_baseline:
        raise QNextError(
            f"On a CPU, the baseline cannot run the unquantized 16-bit experts of {name}. "
            "Quantize it with `mlx-qnext convert` and measure that, or give --no-baseline."
        )
    return True
