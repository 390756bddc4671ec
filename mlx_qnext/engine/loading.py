"""Loading: `open_model` and `fit_to_budget` make a plan, and only `build` reads the weights."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import mlx.core as mx

from mlx_qnext.checkpoint.block_draft.build import build_drafter
from mlx_qnext.checkpoint.block_draft.folder import DraftCheckpoint, open_drafter
from mlx_qnext.checkpoint.builder import Builder
from mlx_qnext.checkpoint.folder import Checkpoint, open_checkpoint
from mlx_qnext.checkpoint.hub import locate
from mlx_qnext.checkpoint.identity import Identity
from mlx_qnext.checkpoint.lora import Adapter, open_adapter
from mlx_qnext.checkpoint.mlx_lm_fallback import (
    NeedsMlxLm,
    lazy_model,
    open_native,
    parameters_identity,
)
from mlx_qnext.checkpoint.mtp import NoMtpHead, separate_mtp, stored_mtp
from mlx_qnext.checkpoint.source import Source
from mlx_qnext.checkpoint.tensors import Tensors
from mlx_qnext.checkpoint.weights import Weights
from mlx_qnext.engine import process
from mlx_qnext.engine.defaults import Defaults, read_defaults
from mlx_qnext.engine.draft_policy import DraftPolicy, FixedLength
from mlx_qnext.engine.footprint import Footprint, estimate, with_drafter
from mlx_qnext.engine.memory import MemoryPlan, useful_context
from mlx_qnext.engine.migrations import mlx_lm_identity
from mlx_qnext.engine.multimodal import MultimodalProcessor
from mlx_qnext.engine.offloading import StreamingWarning, plan_offload
from mlx_qnext.engine.options import LoadOptions, ModelOptions, PathLike, checked_dtype
from mlx_qnext.engine.runner import ModelRunner
from mlx_qnext.engine.sessions import Session
from mlx_qnext.engine.speculation import Speculator
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.dispatch import make_kernels
from mlx_qnext.model.draft_model import DraftModel
from mlx_qnext.model.mlx_lm_fallback import MlxLmModel
from mlx_qnext.offload.expert_cache import ExpertCache
from mlx_qnext.offload.expert_files import ExpertFiles
from mlx_qnext.offload.ngram_table import open_table
from mlx_qnext.text.template import ChatTemplate
from mlx_qnext.text.tokenizer import Tokenizer
from mlx_qnext.util.numbers import size_text

_COULD_OFFLOAD = (
    " With `memory` below the size of the weights, experts stay on disk and leave more room."
)
_OFFLOADS = " Most of a larger budget would go to the experts' cache."


@dataclass(frozen=True)
class MlxLmPlan:
    """A model that mlx-lm will run, for `reason`."""

    source: Source
    options: ModelOptions
    adapter: Adapter | None
    memory: MemoryPlan
    reason: str
    model: MlxLmModel
    parameters: Tensors


@dataclass(frozen=True)
class NativePlan:
    """A model that our own graph will run. `offload` has the experts and their cache's size."""

    source: Source
    options: ModelOptions
    adapter: Adapter | None
    memory: MemoryPlan
    checkpoint: Checkpoint
    dtype: mx.Dtype
    mtp: Weights | None = None
    no_mtp: str | None = None
    offload: tuple[ExpertFiles, int] | None = None
    drafter: DraftCheckpoint | None = None  # In place of `mtp`.

    @property
    def has_room(self) -> bool:
        """Whether a useful context fits beside all the weights."""
        return self.memory.longest_context >= useful_context(self.checkpoint.config.context_length)

    def estimated(self) -> "NativePlan":
        """With the footprint of its present checkpoint, and its MTP head or drafter."""
        fused = self.options.kernels == "auto" and bool(gpu_backend())
        needs = estimate(self.checkpoint, self.dtype, self.options.kv_bits, self.mtp, fused)
        needs = with_drafter(needs, self.drafter, self.dtype) if self.drafter else needs
        return replace(self, memory=replace(self.memory, footprint=needs))

    def drafting_with(self, draft: PathLike) -> "NativePlan":
        drafter = open_drafter(draft, self.source.name, self.checkpoint.config)
        return replace(self, drafter=drafter).estimated()

    def builder(self) -> Builder:
        kernels = make_kernels(self.options.kernels == "auto")
        builder = self.checkpoint.builder(kernels, self.dtype, self.options.kv_bits)
        return replace(builder, open_table=open_table)


LoadPlan = NativePlan | MlxLmPlan


@dataclass(frozen=True)
class LoadedModel:
    """What an engine is made from."""

    runner: ModelRunner
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: Defaults
    memory: MemoryPlan
    options: ModelOptions
    session: Session  # With no messages: it only records how to load the model again.
    multimodal: MultimodalProcessor | None
    identity: Callable[[], str] = str  # Marks saved state as this model's.
    format_1_identity: Callable[[], str | None] | None = None
    experts: ExpertCache | None = None


def open_model(model: PathLike | Source, options: ModelOptions) -> LoadPlan:
    """The plan that keeps the whole model in memory, whether or not that fits."""
    adapter = None if options.adapter is None else open_adapter(options.adapter)
    source = model if isinstance(model, Source) else Source.find(model)
    dtype, budget = checked_dtype(options.dtype), options.size("memory")
    memory = MemoryPlan(
        budget=process.machine_memory() if budget is None else budget,
        chunk=options.prefill_chunk,
        prefix_budget=options.size("snapshot_memory"),
    ).beside(process.held_by_engines() if budget is None else 0)
    try:
        checkpoint = open_native(source.settings, source.tensors, adapter)
    except NeedsMlxLm as reason:
        with reason.explaining():
            module, parameters = lazy_model(source.folder, source.settings, dtype, adapter)
        weights = sum(array.nbytes for array in parameters.values())
        memory = replace(memory, footprint=Footprint(weights, kv_per_token=module.kv_per_token()))
        return MlxLmPlan(source, options, adapter, memory, str(reason), module, parameters)
    dtype = dtype or checkpoint.weights.dtype
    return NativePlan(source, options, adapter, memory, checkpoint, dtype).estimated()


def plan_load(model: PathLike | Source, options: LoadOptions) -> LoadPlan:
    return fit_to_budget(open_model(model, options), options)


def fit_to_budget(
    plan: LoadPlan, options: LoadOptions, spare_mtp: PathLike | None = None
) -> LoadPlan:
    """Add the MTP head if there is room, offload experts if there is not, or else raise.

    `spare_mtp` names a head that nobody asked for. Like the checkpoint's own, it may be left out.
    """
    if isinstance(plan, MlxLmPlan):
        if options.kv_bits or options.draft_length or options.mtp or options.drafter is not None:
            raise QNextError(
                f"{plan.reason}, so this model runs through mlx-lm. "
                "Leave out kv_bits, mtp, draft and a speculate depth, which need our own graph."
            )
        plan.memory.require_loadable(0)
        return plan
    if options.drafter is not None:
        plan = plan.drafting_with(options.drafter)
    elif options.draft_length != 0 and not plan.drafter:
        plan = _with_mtp(plan, options.mtp, spare_mtp)
    if offload := plan_offload(plan.checkpoint, plan.memory, plan.dtype):
        memory = plan.memory.with_weights(offload[1] - offload[0].nbytes)
        return replace(plan, offload=offload, memory=replace(memory, advice=_OFFLOADS))
    could_offload = any(spec.offloadable for spec in plan.checkpoint.weights.table.values())
    return replace(plan, memory=replace(plan.memory, advice=_COULD_OFFLOAD * could_offload))


def build(plan: LoadPlan) -> LoadedModel:
    """Read the weights and, on a GPU, check the kernels. This uses up the plan."""
    if isinstance(plan, MlxLmPlan):
        parameters, settings = plan.parameters, plan.source.settings
        # The whole module, or only this thread could evaluate its RoPE frequencies, for example.
        mx.eval(plan.model.module)
        identity = cache(lambda: parameters_identity(dict(parameters), settings))
        return replace(assemble(plan, ModelRunner(plan.model)), identity=identity)
    checkpoint, builder, experts = plan.checkpoint, plan.builder(), None
    checkpoint.parts.mtp.clear()  # Otherwise they would stay in memory beside their merged copies.
    if plan.offload:
        (experts := ExpertCache(*plan.offload)).attach(builder)
        # Slots come in whole experts, so the cache is a little smaller than planned.
        plan = replace(plan, memory=plan.memory.with_weights(experts.nbytes - plan.offload[1]))
        if plan.options.memory is None:
            _warn_of_offload(plan.memory, experts)
    builder.taps = plan.drafter.config.taps if plan.drafter else ()
    model, speculator = checkpoint.architecture.build(builder), None
    if model.kernels.runner:
        model.check_kernels()
    draft_model: DraftModel | None = None
    if plan.drafter:
        draft_model = build_drafter(plan.drafter, model)
    if plan.mtp:
        changes = {"weights": plan.mtp, "identity": Identity(), "make_experts": None}
        for_mtp = replace(builder, cache_prefix="mtp.", **changes)  # type: ignore[arg-type]
        draft_model = mtp = checkpoint.architecture.build_mtp(for_mtp, model)
        if model.kernels.runner:
            mtp.warm_up()
    if isinstance(plan.options, LoadOptions) and (length := plan.options.draft_length) != 0:
        needs = plan.memory.footprint
        job = f"draft costs for {needs.weights} bytes of weights and {needs.kv_per_token} a token"
        policy = FixedLength(length) if length else DraftPolicy(model.kernels.tuner, job)
        speculator = Speculator(model, policy, draft_model, plan.no_mtp)
    state_settings = [plan.source.settings, str(plan.dtype), plan.options.kv_bits]
    earlier = partial(mlx_lm_identity, plan.source, plan.options, plan.adapter, model.config.rope)
    return replace(
        assemble(plan, ModelRunner(model, speculator)),
        identity=partial(checkpoint.identity.digest, state_settings),
        format_1_identity=None if checkpoint.architecture.is_hybrid else cache(earlier),
        experts=experts,
    )


def assemble(plan: LoadPlan, runner: ModelRunner) -> LoadedModel:
    """Add the tokenizer, the template and the rest to a model whose weights have been read."""
    source, options, multimodal = plan.source, plan.options, None
    settle_memory(options)
    if isinstance(plan, NativePlan) and plan.checkpoint.parts.vision:
        sizes = plan.checkpoint.config, plan.dtype
        multimodal = MultimodalProcessor(
            source.folder,
            source.settings,
            *sizes,
            lambda: open_checkpoint(source.settings, source.tensors()),
            partial(settle_memory, options),
        )
    tokenizer = Tokenizer.from_folder(source.folder)
    template = ChatTemplate.from_folder(source.folder, tokenizer)
    adapter = plan.adapter and plan.adapter.name
    loading = {"dtype": options.dtype, "kv_bits": options.kv_bits, "adapter": adapter}
    if isinstance(plan, NativePlan) and plan.drafter:
        loading["draft"] = plan.drafter.source.name
    session = Session([], {}, source.name, {key: x for key, x in loading.items() if x})
    defaults = read_defaults(source.folder, source.settings)
    if isinstance(plan, NativePlan) and runner.model.kernels.compiles:
        runner.sampler.warm_up(defaults.usual, plan.dtype)
    return LoadedModel(
        runner, tokenizer, template, defaults, plan.memory, options, session, multimodal
    )


def settle_memory(options: ModelOptions) -> None:
    """After weights have been read or dropped: free the leftovers, and wire what remains."""
    mx.clear_cache()
    if options.wire_memory:
        process.wire_what_is_loaded(everything=options.wire_memory == "all")


def _with_mtp(plan: NativePlan, named: PathLike | None, spare: PathLike | None) -> NativePlan:
    checkpoint, source = plan.checkpoint, spare if named is None else named
    if checkpoint.config.mtp_layer is None:
        if named is not None:
            raise QNextError("mtp is only for Qwen's hybrid models. Leave it out.")
        return plan
    try:
        if source is None:
            weights = stored_mtp(checkpoint.parts, plan.source.settings, checkpoint)
        else:
            weights = separate_mtp(locate(source, "mtp"), checkpoint)
    except NoMtpHead as reason:
        return replace(plan, no_mtp=str(reason))
    drafting = replace(plan, mtp=weights).estimated()
    if named is None and not drafting.has_room:
        return replace(plan, no_mtp="the memory budget has no room for it")
    return drafting


def _warn_of_offload(memory: MemoryPlan, experts: ExpertCache) -> None:
    whole = memory.footprint.weights + experts.nbytes * (1 / experts.share - 1)
    warnings.warn(
        f"The model's {size_text(whole)} and a conversation do not fit in "
        f"{size_text(memory.budget)}, so it keeps {experts.share:.0%} of its experts in memory and "
        "reads the others from disk, which is slower.",
        StreamingWarning,
        stacklevel=4,
    )
