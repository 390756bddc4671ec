"""Puts a LoRA adapter's factors on the matrices of a checkpoint, or of an mlx-lm module.

Each tool's tensors become scaled pairs in one layout. Everything here is lazy.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_qnext.checkpoint.folder import Checkpoint
from mlx_qnext.checkpoint.lora import (
    Adapter,
    AdapterSettings,
    MlxLmSettings,
    PeftSettings,
    Unusable,
    named_in_errors,
)
from mlx_qnext.checkpoint.stored import FLOATS
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.checkpoint.weights import EMBEDDING, LM_HEAD, TOKEN_TABLES, Weight
from mlx_qnext.model.lora import Lora

Shapes = dict[str, tuple[int, ...]]

_FACTOR = re.compile(r"(.+)\.lora_(?:([ab])|([AB])\.weight|embedding_([AB]))")
_PREFIX = re.compile(r"^(base_model\.|model\.|language_model\.)*")
_ONE_EXPERT = re.compile(r"(.*\.mlp)\.experts\.(\d{1,9})\.(\w+)")
_FUSED_EXPERTS = re.compile(r"(.*\.mlp)\.experts")
_SURELY_OUTPUT_FIRST = (0, 19, 1)  # PEFT 0.18 took the experts' matrices to be [E, in, out].


class Misfit(Unusable):
    def __init__(self, cause: str) -> None:
        super().__init__(f"does not fit this model: {cause}. Use the model that it was trained on.")


@dataclass(frozen=True)
class Factors:
    """One module's two factors as they were saved, in float32. `tensor` is the name of `a`."""

    module: str
    tensor: str
    a: mx.array
    b: mx.array

    def misfit(self, shape: tuple[int, ...] | None = None) -> Misfit:
        if shape is None:
            return Misfit(f"there is no matrix for {self.tensor}")
        sizes = f"{self.a.shape}, with its partner {self.b.shape},"
        return Misfit(f"{self.tensor} {sizes} cannot adapt a {shape} matrix")


def _our_name(path: str) -> str:
    return _PREFIX.sub("", path).replace(".base_layer", "")


def _read_factors(tensors: StoredTensors, settings: AdapterSettings) -> list[Factors]:
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(tensors):
        if _our_name(name).startswith(("visual.", "vision_tower.")):
            raise Unusable(
                f"adapts the vision tower ({name}), which is not supported. "
                "Train only the language model, or merge it with the tool that trained it."
            )
        match = _FACTOR.fullmatch(name)
        is_factor = match and bool(match[2]) == isinstance(settings, MlxLmSettings)
        if not (match and is_factor and tensors[name].dtype in FLOATS):
            raise Unusable(
                f"holds {name}, which is not a LoRA factor of the tool that its config is from. "
                "Merge it into its model with that tool, and use the result."
            )
        modules[match[1]][(match[2] or match[3] or match[4]).lower()] = name
    if not modules:
        raise Unusable("holds no LoRA factors. Save or download it again.")
    found = []
    for module, names in modules.items():
        if len(names) == 1:
            raise Unusable(f"holds {min(names.values())} without its partner. Save it again.")
        a, b = (tensors[names[x]].array.astype(mx.float32) for x in "ab")
        found.append(Factors(module, names["a"], a, b))
    return found


def _read_pairs(
    tensors: StoredTensors, settings: AdapterSettings, shapes: Shapes
) -> dict[str, Lora]:
    """The scaled pairs, by the name in `shapes` of the matrix that each one adapts."""
    pairs: dict[str, dict[int | None, Lora]] = defaultdict(dict)
    for factors in _read_factors(tensors, settings):
        for name, expert, pair in _placed(factors, settings, shapes):
            held = pairs[f"{name}.weight"]
            if held and (expert is None or held.keys() & {expert, None}):
                raise Unusable(f"adapts {name} twice, once as {factors.tensor}. Save it again.")
            held[expert] = pair
    return {
        name: held[None] if None in held else _stack_experts(held, shapes[name])
        for name, held in pairs.items()
    }


def _placed(
    factors: Factors, settings: AdapterSettings, shapes: Shapes
) -> Iterator[tuple[str, int | None, Lora]]:
    """Yields the matrix's name, the expert's number if the pair adapts only one, and the pair."""
    name, expert, a, b = _our_name(factors.module), None, factors.a, factors.b
    if isinstance(settings, PeftSettings) and (match := _FUSED_EXPERTS.fullmatch(name)):
        yield from _fused(factors, settings, f"{match[1]}.switch_mlp", shapes)
        return
    if match := _ONE_EXPERT.fullmatch(name):
        name, expert = f"{match[1]}.switch_mlp.{match[3]}", int(match[2])
    shape = shapes.get(f"{name}.weight")
    if name.endswith("conv1d"):
        raise Unusable(f"adapts a convolution ({factors.tensor}). Train it without conv1d.")
    if shape is None or (expert is not None and expert >= shape[0]):
        raise factors.misfit()
    shape = shape if expert is None else shape[1:]
    if not a.ndim == b.ndim == len(shape) > 1:
        raise factors.misfit(shape)
    if isinstance(settings, MlxLmSettings):
        down, up = (b, a) if name == "embed_tokens" else (a, b) if a.ndim == 3 else (a.T, b.T)
    else:
        down, up = (b.T, a.T) if name == "embed_tokens" else (a, b)
    yield name, expert, _scaled(Lora(down, up), factors, settings, shape)


def _fused(
    factors: Factors, settings: PeftSettings, mlp: str, shapes: Shapes
) -> Iterator[tuple[str, None, Lora]]:
    """PEFT's factors a [E * r, in] and b [out, r * E]. Only their sizes show what they adapt."""
    if f"{mlp}.down_proj.weight" not in shapes:
        raise factors.misfit()
    experts, hidden, width = shape = shapes[f"{mlp}.down_proj.weight"]
    a, b = factors.a, factors.b
    if not (a.ndim == b.ndim == 2 and a.size and b.size) or len(a) % experts or len(b.T) % experts:
        raise factors.misfit(shape)
    down, up = a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)
    is_down = {len(b), a.shape[1]} == {hidden, width}
    shape = shape if is_down else (experts, 2 * width, hidden)
    if shape[1] == shape[2]:
        if settings.version < _SURELY_OUTPUT_FIRST:
            raise Unusable(
                f"is from a PEFT that may have saved {factors.tensor} transposed. "
                "Merge it into its model with that PEFT, and use the result."
            )
    elif len(b) == shape[2]:
        down, up = up.swapaxes(1, 2), down.swapaxes(1, 2)
    parameter = ".down_proj" if is_down else ".gate_up_proj"
    pair = _scaled(Lora(down, up), factors, settings, shape, parameter)
    if is_down:
        yield f"{mlp}.down_proj", None, pair
        return
    for name, half in zip(("gate", "up"), mx.split(pair.up, 2, axis=1), strict=True):
        yield f"{mlp}.{name}_proj", None, Lora(pair.down, mx.contiguous(half))


def _scaled(
    pair: Lora,
    factors: Factors,
    settings: AdapterSettings,
    shape: tuple[int, ...],
    parameter: str = "",
) -> Lora:
    chained = pair.down.shape[:-1] == (*shape[:-2], pair.up.shape[-1])
    if not (chained and pair.rank and pair.shape == shape):
        raise factors.misfit(shape)
    if isinstance(settings, MlxLmSettings):
        scale = settings.scale
    else:
        path = factors.module.removeprefix("base_model.model.").replace(".base_layer", "")
        rank, scale = settings.rank_and_scale(path + parameter)
        if rank != pair.rank:
            raise Unusable(
                f"has {factors.tensor} at rank {pair.rank}, and its config says {rank}. "
                "Use the config that was saved with it."
            )
    return Lora(mx.contiguous(pair.down), mx.contiguous(pair.up * scale))


def _stack_experts(pairs: dict[int | None, Lora], shape: tuple[int, ...]) -> Lora:
    """Pads with zeros for an expert that has a lower rank, or that is not adapted."""
    rank, nothing = max(x.rank for x in pairs.values()), mx.zeros((0, shape[2]))
    each = [pairs.get(n) or Lora(nothing, mx.zeros((shape[1], 0))) for n in range(shape[0])]
    return Lora(
        mx.stack([mx.pad(x.down, [(0, rank - x.rank), (0, 0)]) for x in each]),
        mx.stack([mx.pad(x.up, [(0, 0), (0, rank - x.rank)]) for x in each]),
    )


def adapted(checkpoint: Checkpoint, adapter: Adapter | None) -> Checkpoint:
    """Consumes `checkpoint`, and returns it with the adapter's pairs attached."""
    if adapter is None:
        return checkpoint
    config, weights, tensors = checkpoint.config, checkpoint.weights, adapter.tensors()
    from_peft = isinstance(adapter.settings, PeftSettings)
    # PEFT adapts a tied embedding and LM head separately, whereas mlx-lm adapts them as one.
    apart = replace(config, tied_embeddings=False) if from_peft else config
    shapes = {name: spec.shape for name, spec in checkpoint.architecture.tensors(apart).items()}
    with named_in_errors(adapter.name), mx.stream(mx.cpu):  # As in `Stored.array`.
        # PEFT may save a whole embedding or LM head, which then replaces the model's.
        for name in [x for x in tensors if from_peft and _our_name(x) in TOKEN_TABLES]:
            table, shape = tensors.pop(name), shapes[EMBEDDING]
            if table.shape != shape or table.dtype not in FLOATS:
                raise Misfit(f"{name} is {table.shape}, and not a plain {shape} table")
            weights[EMBEDDING if config.tied_embeddings else _our_name(name)] = Weight((table,))
        pairs = _read_pairs(tensors, adapter.settings, shapes)
    if config.tied_embeddings and from_peft and pairs.keys() & TOKEN_TABLES:
        config = apart
        weights[LM_HEAD], weights.table[LM_HEAD] = weights[EMBEDDING], weights.table[EMBEDDING]
    for name, pair in pairs.items():
        weights[name] = replace(weights[name], lora=pair)
    return replace(checkpoint, config=config)


def adapt_module(module: Any, adapter: Adapter) -> None:
    """Add mlx-lm's own LoRA layers to a model that runs through mlx-lm."""
    from mlx_lm.tuner.utils import linear_to_lora_layers

    with named_in_errors(adapter.name), mx.stream(mx.cpu):
        if isinstance(adapter.settings, PeftSettings):
            raise Unusable(
                "is from PEFT, and those are only for models that run on our own graph. "
                "Merge it into its model with PEFT's merge_and_unload, and use the result."
            )
        found = _read_factors(adapter.tensors(), adapter.settings)
        matrices = {
            path: layer
            for path, layer in module.named_modules()
            if hasattr(layer, "to_quantized") or hasattr(layer, "bits")
        }
        for x in found:
            if x.module not in matrices or not (x.a.ndim > 1 and x.a.size):
                raise x.misfit()
        # The scale is multiplied into the tensors, so that it is part of the model's identity.
        settings = {"rank": found[0].a.shape[1], "scale": 1.0, "dropout": 0.0}
        try:
            linear_to_lora_layers(module, 0, settings | {"keys": {x.module for x in found}})
        except ValueError as error:
            raise Misfit(str(error)) from None
        blank = dict(tree_flatten(module.parameters()))
        for x in found:
            pair = {f"{x.module}.lora_a": x.a, f"{x.module}.lora_b": x.b * adapter.settings.scale}
            for name, array in pair.items():
                if array.shape != blank[name].shape:
                    raise Misfit(f"{name} is {array.shape}, not {blank[name].shape}")
            module.load_weights(list(pair.items()), strict=False)
    module.eval()
