"""Quantization recipes, which say how many bits each matrix gets."""

import re
from dataclasses import dataclass

from mlx_qnext.checkpoint.weights import AFFINE_BITS, FLOAT_MODES, GROUP_SIZES
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.matmul import QuantConfig

MODES = ("affine", *FLOAT_MODES.values())

# A router's error changes which experts run, and a stream mixer's reaches the input of every block.
# Both are small.
_ROUTER_BITS = 8
_TABLE_GROUP = 32  # Flash-Next's n-gram rows have 160 values.
_MIXED = re.compile(r"mixed_(\d)_(\d)")
_LAYER = re.compile(r"layers\.(\d+)\.")


@dataclass(frozen=True)
class Outline:
    """What a recipe needs to know of a model."""

    layers: int
    has_experts: bool
    tied_embeddings: bool


@dataclass(frozen=True)
class Recipe:
    """`usual` is None for no quantization. The most sensitive matrices get `high_bits`."""

    usual: QuantConfig | None
    high_bits: int | None = None
    at_most: bool = False  # A matrix that the source has in fewer bits stays as it is.

    def __str__(self) -> str:
        if self.usual is None:
            return "unquantized"
        if self.usual["mode"] != "affine":
            return self.usual["mode"]
        bits = self.usual["bits"]
        width = f"mixed_{bits}_{self.high_bits}" if self.high_bits else f"{bits} bits"
        return f"{width} in groups of {self.usual['group_size']}"

    def quant(self, name: str, inputs: int, outline: Outline) -> QuantConfig | None:
        quant = quant_for(name, inputs, self.usual)
        if quant and self.high_bits and not _is_router(name) and _is_sensitive(name, outline):
            return quant | {"bits": self.high_bits}
        return quant


def requested_recipe(bits: int | None, group_size: int, mode: str, recipe: str | None) -> Recipe:
    _require_one_of("mode", mode, MODES)
    if (mode != "affine") + (recipe is not None) + (bits != 4) > 1:
        raise QNextError("bits, mode and recipe each settle the width. Give only one of them.")
    for (width, group), name in FLOAT_MODES.items():
        if name == mode:
            if group_size not in (64, group):
                raise QNextError(f"{mode} has groups of {group}. Leave out group_size.")
            return Recipe(QuantConfig(bits=width, group_size=group, mode=mode))
    if recipe is None:
        return Recipe(requested_quant(bits, group_size))
    match = _MIXED.fullmatch(str(recipe))
    low, high = map(int, match.groups()) if match else (0, 0)
    if low >= high or not {low, high} <= {*AFFINE_BITS}:
        raise QNextError(
            f"recipe must be mixed_LOW_HIGH, such as mixed_3_6, not {recipe!r}. "
            f"The widths are {', '.join(map(str, AFFINE_BITS))}."
        )
    return Recipe(requested_quant(low, group_size), high)


def best_first(group_size: int) -> list[Recipe]:
    """Every affine recipe, from the most precise to the least."""
    widths = sorted(AFFINE_BITS, reverse=True)
    return [
        Recipe(requested_quant(low, group_size), high if high > low else None, at_most=True)
        for low in widths
        for high in widths
        if high >= low
    ]


def requested_quant(bits: int | None, group_size: int) -> QuantConfig | None:
    if bits is not None:
        _require_one_of("bits", bits, AFFINE_BITS)
    _require_one_of("group_size", group_size, GROUP_SIZES)
    return None if bits is None else QuantConfig(bits=bits, group_size=group_size, mode="affine")


def _require_one_of(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed or type(value) is not type(allowed[0]):
        raise QNextError(f"{name} must be one of {', '.join(map(str, allowed))}, not {value!r}.")


def quant_for(name: str, inputs: int, requested: QuantConfig | None) -> QuantConfig | None:
    """Returns None for a matrix that stays unquantized because its rows are not whole groups."""
    if requested and _is_router(name):
        group = requested["group_size"] if requested["mode"] == "affine" else 64
        requested = QuantConfig(bits=_ROUTER_BITS, group_size=group, mode="affine")
    if requested and _is_table(name) and inputs % requested["group_size"]:
        requested = requested | {"group_size": min(requested["group_size"], _TABLE_GROUP)}
    return None if requested is None or inputs % requested["group_size"] else requested


def _is_router(name: str) -> bool:
    """Routers choose among the experts, and mixers among the residual streams."""
    is_mixer = "hyper_connection" in name
    return is_mixer or name.endswith(("mlp.gate.weight", "shared_expert_gate.weight"))


def _is_table(name: str) -> bool:
    return ".ngram_embedding." in name


def _is_sensitive(name: str, outline: Outline) -> bool:
    """Matrices that are merged at load get the same answer, so that they still take one launch."""
    if "embed_tokens" in name:
        return outline.tied_embeddings
    if outline.has_experts:
        # The rest is a few percent of the weights.
        return "switch_mlp" not in name and not _is_table(name)
    if not (match := _LAYER.search(name)):
        return "lm_head" in name
    from_an_end = min(int(match[1]), outline.layers - 1 - int(match[1]))
    writes_residual = name.endswith(("down_proj.weight", "out_proj.weight"))
    return "self_attn" in name or (writes_residual and from_an_end < outline.layers / 8)
