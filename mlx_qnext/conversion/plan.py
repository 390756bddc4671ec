"""Lists what a conversion will write. Nothing is read until the writer takes an entry."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_qnext.checkpoint.config import FORMAT_KEY, FORMAT_VERSION, Settings, text_settings
from mlx_qnext.checkpoint.folder import Checkpoint
from mlx_qnext.checkpoint.mlx_lm_fallback import NeedsMlxLm, open_merged, open_native
from mlx_qnext.checkpoint.mtp import read_like_model
from mlx_qnext.checkpoint.norms import as_offset
from mlx_qnext.checkpoint.stored import Read, derived, held
from mlx_qnext.checkpoint.tensors import type_name
from mlx_qnext.checkpoint.weights import (
    GLOBAL_SCALE,
    PACKED_SUFFIXES,
    Mismatch,
    Weight,
    Weights,
)
from mlx_qnext.conversion.recipes import Outline, Recipe
from mlx_qnext.conversion.source import ConversionSource
from mlx_qnext.conversion.tables import resharded
from mlx_qnext.engine.footprint import Footprint, estimate
from mlx_qnext.kernels.matmul import QuantConfig

# These describe the source's files, and would mislead a reader of ours.
_STORAGE_KEYS = (
    *("quantization", "quantization_config", "optiq_vision", "mlx_lm_extra_tensors"),
    *("mtp_file", "mtp_policy", "mtp_tensor_count", "mtplx_mtp_quantization"),
    *("ngram_sidecar", "ple_storage"),
)


@dataclass(frozen=True)
class Entry:
    """`shape` is the unquantized one. `quantizable` may be settings that the model requires."""

    name: str
    source: Weight
    shape: tuple[int, ...]
    dtype: mx.Dtype
    quantizable: bool | dict[str, Any] = False
    quant: QuantConfig | None = None
    importance: mx.array | None = None  # [in], or for experts [E, in].
    on_disk: bool = False  # It takes no memory when the model runs.

    @property
    def keeps_levels(self) -> bool:
        """Whether the source's quantized levels are copied, instead of being rounded again."""
        old, new = self.source.quant, self.quant
        alike = old and new and (old["bits"], old["mode"]) == (new["bits"], new["mode"])
        return bool(alike and not self.source.lora)

    @property
    def files(self) -> frozenset[str]:
        return frozenset().union(*(part.files for part in self.source.parts))

    @property
    def outputs(self) -> dict[str, tuple[tuple[int, ...], mx.Dtype]]:
        if (quant := self.quant) is None:
            return {self.name: (self.shape, self.dtype)}
        *rows, inputs = self.shape
        groups = (*rows, inputs // quant["group_size"])
        per_group = (
            [(groups, self.dtype)] * 2 if quant["mode"] == "affine" else [(groups, mx.uint8)]
        )
        parts = [((*rows, inputs * quant["bits"] // 32), mx.uint32), *per_group]
        stem = self.name.removesuffix("weight")
        return {stem + suffix: part for suffix, part in zip(PACKED_SUFFIXES, parts, strict=False)}

    @property
    def nbytes(self) -> int:
        return sum(math.prod(shape) * dtype.size for shape, dtype in self.outputs.values())


@dataclass(frozen=True)
class Plan:
    """`entries` have no quantization chosen yet. `record` is our own section of config.json."""

    config: dict[str, Any]
    record: dict[str, Any]
    entries: list[Entry]
    outline: Outline
    footprint: Footprint
    context_length: int | None
    fallback: str | None = None  # Why mlx-lm reads this model, if it does.
    has_streams: bool = False  # Several residual streams, which mlx-lm and calibration lack.
    reads_all_norms: bool = False  # No norm can be written until every layer's has been read.

    def entries_for(self, recipe: Recipe) -> list[Entry]:
        chosen = (replace(entry, quant=self._quant(entry, recipe)) for entry in self.entries)
        return [part for entry in chosen for part in _with_global_scale(entry)]

    def config_for(self, recipe: Recipe, entries: Iterable[Entry]) -> dict[str, Any]:
        """The output's config, with our record and the quantization table that mlx-lm reads."""
        config, entries = copy.deepcopy(self.config), list(entries)
        if any(entry.name.endswith(GLOBAL_SCALE) for entry in entries):
            warnings.warn(
                "The result keeps NVFP4's global scales, which mlx-vlm reads but mlx-lm does not. "
                "For mlx-lm, convert to affine bits instead.",
                stacklevel=4,
            )
        for section in (config, text_settings(config)):
            for key in (*_STORAGE_KEYS, FORMAT_KEY):
                section.pop(key, None)
        config[FORMAT_KEY] = {"format": FORMAT_VERSION, **self.record}
        if recipe.usual:
            exceptions = {
                entry.name.removesuffix(".weight"): entry.quant
                for entry in sorted(entries, key=lambda entry: entry.name)
                if entry.quant not in (None, recipe.usual) and not entry.name.startswith("mtp.")
            }
            config["quantization"] = config["quantization_config"] = recipe.usual | exceptions
        return config

    def _quant(self, entry: Entry, recipe: Recipe) -> QuantConfig | None:
        if not (entry.quantizable and recipe.usual):
            return None
        if isinstance(entry.quantizable, dict):
            insisted = {"group_size": 64, "mode": "affine"} | entry.quantizable
            recipe = Recipe(cast(QuantConfig, recipe.usual | insisted))
        new, old = recipe.quant(entry.name, entry.shape[-1], self.outline), entry.source.quant
        if new and old and recipe.at_most and old["bits"] < new["bits"]:
            return old
        # Smaller groups are kept, since joining them would round a second time.
        if new and old and replace(entry, quant=new).keeps_levels:
            return new | {"group_size": min(new["group_size"], old["group_size"])}
        return new


def make_plan(source: ConversionSource, dtype: mx.Dtype | None) -> Plan:
    try:
        checkpoint = open_native(source.settings, source.tensors, source.adapter)
        plan = _plan_native(source, checkpoint, dtype)
    except NeedsMlxLm as reason:
        with reason.explaining():
            plan = replace(_plan_with_mlx_lm(source, dtype), fallback=str(reason))
    for section in (plan.config, text_settings(plan.config)) if dtype else ():
        section |= dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, type_name(dtype))
    # Entries follow the order of the source's files, so that a streamed file can be deleted early.
    plan.entries.sort(key=lambda entry: (max(entry.files, default=""), entry.name))
    return plan


def _plan_native(source: ConversionSource, checkpoint: Checkpoint, wanted: mx.Dtype | None) -> Plan:
    architecture, weights = checkpoint.architecture, checkpoint.weights
    config, parts, dtype = checkpoint.config, checkpoint.parts, wanted or weights.dtype
    mtp = _whole_mtp(checkpoint, source.settings) if parts.mtp else None
    settings = architecture.config_for_mlx_lm(source.settings, config)
    as_offsets = architecture.norms_vary
    footprint, record = estimate(checkpoint, dtype, mtp=mtp), {}
    entries = _entries(weights, architecture.stored_name, dtype, as_offsets)
    for name, table in weights.on_disk.items():
        stem = architecture.stored_name(name).removesuffix("weight")
        for n, shard in enumerate(resharded(table, text_settings(settings)["split_ngram_parts"])):
            shape = (shard.parts[0].height, table.shape[1])
            entries += [Entry(f"{stem}shards.{n}.weight", shard, shape, dtype, True, on_disk=True)]
    entries += [_as_it_is(f"vision_tower.{name}", Weight((x,))) for name, x in parts.vision.items()]
    if mtp:
        entries += _entries(mtp, "mtp.{}".format, dtype, as_offsets)
        # The MTP head's norms are copied unchanged. Converters differ in this, so it is recorded.
        inherited = source.settings.get(FORMAT_KEY, {}).get("mtp_norms", "unknown")
        record["mtp_norms"] = "zero_centred" if parts.original or as_offsets else inherited
    if as_offsets:
        record["norms"] = "zero_centred"
    outline = Outline(len(config.layers), _has_experts(entries), config.tied_embeddings)
    plan = Plan(settings, record, entries, outline, footprint, config.context_length)
    is_unknown = parts.norms_are_offsets is not None
    return replace(plan, has_streams=bool(config.streams), reads_all_norms=is_unknown)


def _whole_mtp(checkpoint: Checkpoint, settings: Settings) -> Weights | None:
    """The MTP head with all its layers. Another converter's is left out if it does not match."""
    architecture, parts = checkpoint.architecture, checkpoint.parts
    layers = {name.split(".")[1] for name in parts.mtp if name.startswith("layers.")} or {"0"}
    table = architecture.mtp_tensors(checkpoint.config, len(layers))
    try:
        head = Weights(parts.mtp, table, zero_centred=architecture.norms_vary and parts.original)
    except Mismatch as error:
        if parts.original:
            raise
        warnings.warn(f"The MTP head is left out. {error.cause}.", stacklevel=2)
        return None
    if parts.norms_are_offsets:
        read_like_model(head, parts.norms_are_offsets, settings)
    return head


def _plan_with_mlx_lm(source: ConversionSource, dtype: mx.Dtype | None) -> Plan:
    """mlx-lm's module gives the tensors' names, and says which of them may be quantized."""
    module, config = open_merged(source.folder, source.settings, source.adapter)
    if dtype:
        module.set_dtype(dtype)
    tensors = dict(tree_flatten(module.parameters()))
    entries, choose = [], getattr(module, "quant_predicate", None) or (lambda *_: True)
    for path, layer in module.named_modules():
        quant = None
        if f"{path}.scales" in tensors and hasattr(layer, "bits"):
            quant = QuantConfig(bits=layer.bits, group_size=layer.group_size, mode=layer.mode)
        elif not hasattr(layer, "to_quantized"):
            continue
        names = [f"{path}.{suffix}" for suffix in PACKED_SUFFIXES]
        weight = Weight(tuple(held(tensors.pop(n)) for n in names if n in tensors), quant)
        dense = weight.whole().dense()
        entries.append(
            Entry(names[0], weight, dense.shape, dtype or dense.dtype, choose(path, layer))
        )
    entries += [_as_it_is(name, Weight((held(x),))) for name, x in tensors.items()]
    is_tied = not any("lm_head" in entry.name for entry in entries)
    outline = Outline(len(module.layers), _has_experts(entries), is_tied)
    return Plan(config, {}, entries, outline, Footprint(), None)


def _entries(
    weights: Weights, stored_name: Callable[[str], str], dtype: mx.Dtype, as_offsets: bool
) -> list[Entry]:
    """Most tensors take `dtype`, as mlx-lm would widen the activations after a float32 norm.

    With `as_offsets`, the norms' gains are written as offsets from one, which mlx-vlm expects.
    """
    entries = []
    for name, spec in weights.table.items():
        source = weights.pop(name)
        keeps_type = spec.integer or (spec.keeps_float32 and source.parts[0].dtype == mx.float32)
        if as_offsets and spec.zero_centred:
            source, keeps_type = as_offset(source), True
        written = source.parts[0].dtype if keeps_type else dtype
        entries.append(Entry(stored_name(name), source, spec.shape, written, spec.quantizable))
    return entries


def _with_global_scale(entry: Entry) -> list[Entry]:
    """If NVFP4's levels are kept, their global scale is written beside them, once for each row."""
    if not (entry.keeps_levels and entry.source.has_global_scale):
        return [entry]
    *parts, factors = entry.source.parts
    height = entry.shape[-2]

    def make(read: Read, start: int, stop: int) -> mx.array:
        return read(factors, start * height, stop * height).view(mx.float32).reshape(-1, height)

    scale = Weight((derived(entry.shape[:-1], mx.float32, [factors], make),))
    levels = replace(entry, source=Weight(tuple(parts), entry.source.quant))
    return [levels, _as_it_is(entry.name.removesuffix("weight") + GLOBAL_SCALE, scale)]


def _as_it_is(name: str, source: Weight) -> Entry:
    return Entry(name, source, source.parts[0].shape, source.parts[0].dtype)


def _has_experts(entries: list[Entry]) -> bool:
    return any("switch_mlp" in entry.name for entry in entries)
