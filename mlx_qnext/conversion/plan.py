"""Lists what a conversion will write. Nothing is read until the writer takes an entry."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_qnext.checkpoint.config import family_of, rope_settings, text_settings
from mlx_qnext.checkpoint.folder import FORMAT_KEY, FORMAT_VERSION, HybridCheckpoint, open_hybrid
from mlx_qnext.checkpoint.foreign import open_merged
from mlx_qnext.checkpoint.layouts import stored_name
from mlx_qnext.checkpoint.lora import adapted
from mlx_qnext.checkpoint.shapes import is_matrix, mtp_shapes, text_shapes
from mlx_qnext.checkpoint.stored import held
from mlx_qnext.checkpoint.weights import PACKED_SUFFIXES, Weight, Weights
from mlx_qnext.conversion.entry import Entry
from mlx_qnext.conversion.recipes import Outline, Recipe
from mlx_qnext.conversion.source import Source
from mlx_qnext.engine.footprint import Footprint, estimate
from mlx_qnext.kernels.product import Packing


@dataclass(frozen=True)
class Plan:
    """`entries` are not yet given a packing. `record` is our format's, for the config."""

    config: dict[str, Any]
    record: dict[str, Any]
    entries: list[Entry]
    outline: Outline
    footprint: Footprint
    context_length: int | None

    def entries_for(self, recipe: Recipe) -> list[Entry]:
        return [replace(entry, packing=self._packing(entry, recipe)) for entry in self.entries]

    def config_for(self, recipe: Recipe, entries: Iterable[Entry]) -> dict[str, Any]:
        """With our format's record, and the quantization table that mlx-lm reads."""
        config = copy.deepcopy(self.config)
        for section in (config, text_settings(config)):
            for key in ("quantization", "quantization_config", FORMAT_KEY):
                section.pop(key, None)
        config[FORMAT_KEY] = {"format": FORMAT_VERSION, **self.record}
        if recipe.usual:
            exceptions = {
                entry.name.removesuffix(".weight"): entry.packing
                for entry in sorted(entries, key=lambda entry: entry.name)
                if entry.packing not in (None, recipe.usual) and not entry.name.startswith("mtp.")
            }
            config["quantization"] = config["quantization_config"] = recipe.usual | exceptions
        return config

    def _packing(self, entry: Entry, recipe: Recipe) -> Packing | None:
        if not (entry.quantizable and recipe.usual):
            return None
        if isinstance(entry.quantizable, dict):
            insisted = {"group_size": 64, "mode": "affine"} | entry.quantizable
            recipe = Recipe(cast(Packing, recipe.usual | insisted))
        new, old = recipe.packing(entry.name, entry.shape[-1], self.outline), entry.source.packing
        if new and old and recipe.at_most and old["bits"] < new["bits"]:
            return old
        # Smaller groups are kept, since joining them would round a second time.
        if new and old and replace(entry, packing=new).keeps_levels:
            return new | {"group_size": min(new["group_size"], old["group_size"])}
        return new


def make_plan(source: Source, dtype: mx.Dtype | None) -> Plan:
    plan = (_plan_hybrid if family_of(source.settings) else _plan_foreign)(source, dtype)
    for section in (plan.config, text_settings(plan.config)) if dtype else ():
        section |= {
            key: str(dtype).rpartition(".")[2] for key in section.keys() & {"dtype", "torch_dtype"}
        }
    # In the order of the source's files, so that each is needed for as short a time as may be.
    plan.entries.sort(key=lambda entry: (max(entry.files, default=""), entry.name))
    return plan


def _plan_hybrid(source: Source, wanted: mx.Dtype | None) -> Plan:
    checkpoint = adapted(open_hybrid(source.settings, source.tensors()), source.adapter)
    config, parts, dtype = checkpoint.config, checkpoint.parts, wanted or checkpoint.weights.dtype
    layers = {name.split(".")[1] for name in parts.mtp if name.startswith("layers.")}
    head_shapes = mtp_shapes(config, max(len(layers), 1))
    head = Weights(parts.mtp, head_shapes) if parts.mtp else None
    footprint, record = estimate(checkpoint, dtype, head=head), {}
    shapes = text_shapes(config, interleaved=checkpoint.family == "qwen3_next")
    entries = [
        _entry(stored_name(name, checkpoint.family), checkpoint.weights.pop(name), shape, dtype)
        for name, shape in shapes.items()
    ]
    entries += [_as_it_is(f"vision_tower.{name}", Weight((x,))) for name, x in parts.vision.items()]
    if head:
        entries += [_entry(f"mtp.{n}", head.pop(n), x, dtype) for n, x in head_shapes.items()]
        # The head's norms stay as they came. Other MLX converters differ, and do not say how.
        inherited = source.settings.get(FORMAT_KEY, {}).get("mtp_norms", "unknown")
        record["mtp_norms"] = "zero_centred" if parts.original else inherited
    outline = Outline(len(config.layers), _has_experts(entries), config.tied_head)
    settings = _hybrid_config(source.settings, checkpoint)
    return Plan(settings, record, entries, outline, footprint, config.context_length)


def _plan_foreign(source: Source, dtype: mx.Dtype | None) -> Plan:
    """mlx-lm names the tensors, and says which of them its model can have quantized."""
    module, config = open_merged(source.folder, source.settings, source.adapter)
    if dtype:
        module.set_dtype(dtype)
    tensors = dict(tree_flatten(module.parameters()))
    entries, choose = [], getattr(module, "quant_predicate", None) or (lambda *_: True)
    for path, layer in module.named_modules():
        packing = None
        if f"{path}.scales" in tensors and hasattr(layer, "bits"):
            packing = Packing(bits=layer.bits, group_size=layer.group_size, mode=layer.mode)
        elif not hasattr(layer, "to_quantized"):
            continue
        names = [f"{path}.{suffix}" for suffix in PACKED_SUFFIXES]
        weight = Weight(tuple(held(tensors.pop(n)) for n in names if n in tensors), packing)
        dense = weight.whole().dense()
        entries.append(
            Entry(names[0], weight, dense.shape, dtype or dense.dtype, choose(path, layer))
        )
    entries += [_as_it_is(name, Weight((held(x),))) for name, x in tensors.items()]
    is_tied = not any("lm_head" in entry.name for entry in entries)
    outline = Outline(len(module.layers), _has_experts(entries), is_tied)
    return Plan(config, {}, entries, outline, Footprint(), None)


def _entry(name: str, source: Weight, shape: tuple[int, ...], dtype: mx.Dtype) -> Entry:
    # mlx-lm would widen the activations after a float32 norm, so only these two stay wider.
    if name.endswith(("A_log", "linear_attn.norm.weight")) and source.parts[0].dtype == mx.float32:
        return _as_it_is(name, source)
    return Entry(name, source, shape, dtype, is_matrix(name, shape))


def _as_it_is(name: str, source: Weight) -> Entry:
    return Entry(name, source, source.parts[0].shape, source.parts[0].dtype)


def _has_experts(entries: list[Entry]) -> bool:
    return any("switch_mlp" in entry.name for entry in entries)


def _hybrid_config(settings: dict[str, Any], checkpoint: HybridCheckpoint) -> dict[str, Any]:
    """The source's config, spelling out each setting whose default or place differs in mlx-lm."""
    config, model = copy.deepcopy(settings), checkpoint.config
    if checkpoint.family != "qwen3_next" and "text_config" not in config:
        config = {"text_config": config | {"model_type": f"{checkpoint.family}_text"}}
    text = text_settings(config)
    config["model_type"] = checkpoint.family
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = model.tied_head
    rope = rope_settings(text)
    if yarn := model.rope.yarn:
        rope |= {"factor": yarn.factor, "original_max_position_embeddings": yarn.trained_length}
        if yarn.factor > 1 and rope.keys() & {"attention_factor", "mscale", "mscale_all_dim"}:
            mscale = (yarn.magnitude - 1) / (0.1 * math.log(yarn.factor))
            rope |= {"attention_factor": yarn.magnitude, "mscale": mscale, "mscale_all_dim": 0}
    text.pop("rope_scaling", None)
    text["rope_parameters"] = rope
    if attending := [n + 1 for n, layer in enumerate(model.layers) if layer.attends]:
        text.setdefault("full_attention_interval", attending[0])
    if checkpoint.family == "qwen3_next":
        text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
        text |= {"rope_scaling": rope} if yarn else {}
        for key, value in (("norm_topk_prob", True), ("decoder_sparse_step", 1)):
            text.setdefault(key, value)
        text["mlp_only_layers"] = text.get("mlp_only_layers") or []
    else:
        text.pop("norm_topk_prob", None)  # Only mlx-lm would heed it.
    return config
