"""A checkpoint's tensors, checked against the table of those that its config calls for."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import mlx.core as mx

from mlx_qnext.checkpoint.stored import FLOATS, Read, Stored, derived, runs_within
from mlx_qnext.checkpoint.tensors import StoredTensors
from mlx_qnext.errors import QNextError
from mlx_qnext.kernels.backend import gpu_backend
from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.model.linear import Linear
from mlx_qnext.model.lora import Lora

AFFINE_BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
PACKED_SUFFIXES = ("weight", "scales", "biases")
FLOAT_MODES = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8"}
GLOBAL_SCALE = "weight_scale_2"
# Each writer's name for NVFP4's global scale, and the factor that its value stands for.
GLOBAL_SCALE_FACTORS: dict[str, Callable[[mx.array], mx.array]] = {
    GLOBAL_SCALE: lambda x: x,  # ModelOpt's, which our converter uses too.
    "weight_global_scale": mx.reciprocal,  # compressed-tensors'.
    "global_scale": lambda x: x / (448 * 6),  # MLX's: the value of the largest scale and code.
}
# The matrices of one module that read the same input, and that the builder merges.
_MERGED = re.compile(r"\.([qkv]_proj|in_proj_\w+|(gate|up)_proj|(shared_expert_)?gate)\.weight$")
EMBEDDING, LM_HEAD = TOKEN_TABLES = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]  # Unquantized.
    quantizable: bool = False
    zero_centred: bool = False  # A norm's gain, which Hugging Face stores as an offset from one.
    offloadable: bool = False  # Routed experts, which may stay on disk.
    keeps_float32: bool = False  # A conversion does not narrow it to the model's type.
    integer: bool = False  # Constants that are stored as int64.
    on_disk: bool = False  # A table that is never loaded, and is read a row at a time.


Table = dict[str, TensorSpec]


def matrix(*shape: int) -> TensorSpec:
    return TensorSpec(shape, quantizable=True)


def under(prefix: str, table: Table) -> Table:
    return {f"{prefix}.{name}": spec for name, spec in table.items()}


class Mismatch(QNextError):
    """The tensors are not those that the config calls for."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. The files and config.json do not belong together; "
            "download or convert the model again."
        )
        self.cause = cause


@dataclass(frozen=True)
class Weight:
    """One tensor. If it is quantized, `parts` are the `arrays` of a quantized `Linear`."""

    parts: tuple[Stored, ...]
    quant: QuantConfig | None = None
    lora: Lora | None = None

    @cached_property
    def arrays(self) -> tuple[mx.array, ...]:
        return tuple(part.array for part in self.parts)

    @property
    def has_global_scale(self) -> bool:
        return self.quant is not None and self.quant["mode"] == "nvfp4" and len(self.parts) == 3

    def running_type(self, dtype: mx.Dtype) -> mx.Dtype:
        """The type that it runs in. On a CPU, MLX runs unquantized experts only in float32."""
        plain_experts = self.quant is None and len(self.parts[0].shape) == 3
        return mx.float32 if plain_experts and gpu_backend() is None else dtype

    def whole(self) -> Linear:
        return Linear(self.arrays, self.quant, lora=self.lora)

    def rows(self, start: int, stop: int) -> Linear:
        """An adapter is merged into the rows, in float32, because they may span several experts."""
        block = Linear(tuple(part.rows(start, stop) for part in self.parts), self.quant)
        if self.lora is None:
            return block
        down, up = (x.reshape(-1, *x.shape[-2:]) for x in self.lora.arrays)
        runs = runs_within(up.shape[1], start, stop)
        return Linear((block.dense() + mx.concatenate([up[n, a:b] @ down[n] for n, a, b in runs]),))


@dataclass(frozen=True)
class ShardedTable:
    """A matrix in runs of rows. A shard of bytes is FP8. One `scale` multiplies every value."""

    shape: tuple[int, ...]
    shards: tuple[Weight, ...]
    scale: Stored | None

    @cached_property
    def starts(self) -> list[int]:
        """Each shard's first row, and then the number of rows."""
        return list(accumulate((shard.parts[0].height for shard in self.shards), initial=0))

    @cached_property
    def factor(self) -> mx.array | None:
        return self.scale.rows(0, 1) if self.scale else None

    def decode(self, shard: Weight, arrays: Sequence[mx.array], dtype: mx.Dtype) -> mx.array:
        """Some rows of each of a shard's parts -> their values."""
        if arrays[0].dtype == mx.uint8:
            values = mx.from_fp8(arrays[0], mx.float32)
        else:
            typed = tuple(x.astype(dtype) if x.dtype in FLOATS else x for x in arrays)
            values = Linear(typed, shard.quant).dense()
        scaled = values if self.factor is None else values.astype(mx.float32) * self.factor
        return scaled.astype(dtype)


class Weights(dict[str, Weight]):
    """The tensors that `table` lists. The builder pops each, so that only its merged copy stays.

    Those that are never loaded are apart from the rest, in `on_disk`.
    """

    def __init__(self, tensors: StoredTensors, table: Table, zero_centred: bool = False) -> None:
        """Empties `tensors`. With `zero_centred`, it adds one to the norms that `table` marks."""
        self.table = table = {name: spec for name, spec in table.items() if not spec.on_disk}
        super().__init__({n: take_weight(tensors, n, x, zero_centred) for n, x in table.items()})
        self.on_disk: dict[str, ShardedTable] = {}
        self.parameters = sum(math.prod(spec.shape) for spec in table.values())
        # The type that most of the checkpoint's own floating-point values have.
        parts = [part for held in self.values() for part in held.parts]
        self.dtype = max(FLOATS, key=lambda dtype: sum(x.size for x in parts if x.dtype == dtype))
        if tensors:
            raise Mismatch(
                f"The checkpoint has {len(tensors)} tensors that its config does not call for, "
                f"such as {min(tensors)}"
            )

    def arrays(self, prefix: str = "") -> list[mx.array]:
        chosen = [held for name, held in self.items() if name.startswith(prefix)]
        factors = [x for held in chosen if held.lora for x in held.lora.arrays]
        return [x for held in chosen for x in held.arrays] + factors

    def sizes(self) -> dict[str, int]:
        """Each tensor's bytes, with its scales."""
        return {name: sum(x.nbytes for x in held.parts) for name, held in self.items()}

    def loaded_size(self, dtype: mx.Dtype) -> int:
        """The bytes that the weights take in a model whose type is `dtype`."""
        return self._adapter_size() + sum(
            x.size * held.running_type(dtype).size if x.dtype in FLOATS else x.nbytes
            for held in self.values()
            for x in held.parts
        )

    def _adapter_size(self) -> int:
        """Merged matrices share one LoRA pair, with all their rows and the sum of their ranks."""
        merged = defaultdict(list)
        for name, held in self.items():
            merged[_MERGED.sub("", name)].append(held)
        size = 0
        for members in merged.values():
            downs = {id(x.lora.down): x.lora.down for x in members if x.lora}
            rows = sum(x.parts[0].height for x in members)
            size += sum(x.nbytes + rows * x.shape[-2] * x.itemsize for x in downs.values())
        return size


def as_gain(zero_centred: Stored) -> Stored:
    return zero_centred.mapped(lambda x: x.astype(mx.float32) + 1)


def take_weight(
    tensors: StoredTensors, name: str, spec: TensorSpec, zero_centred: bool = False
) -> Weight:
    if name not in tensors:
        raise Mismatch(f"The checkpoint lacks the tensor {name}")
    stem, shape = name.removesuffix("weight"), spec.shape
    if spec.quantizable and f"{stem}scales" in tensors:
        parts = tuple(tensors.pop(stem + s) for s in PACKED_SUFFIXES if stem + s in tensors)
        quant = _quant(name, shape, parts)
        suffix = next((s for s in GLOBAL_SCALE_FACTORS if stem + s in tensors), None)
        if suffix and quant["mode"] == "nvfp4":
            parts += (_row_factors(tensors.pop(stem + suffix), stem, suffix, shape),)
        return Weight(parts, quant)
    tensor = tensors.pop(name)
    if spec.integer and tensor.dtype != mx.int64:
        raise Mismatch(f"The tensor {name} does not hold 64-bit integers")
    if not spec.integer and tensor.dtype not in FLOATS:
        raise Mismatch(f"The tensor {name} is quantized, and its scales are missing")
    if tensor.shape != shape:
        raise Mismatch(f"The tensor {name} has shape {tensor.shape}, not {shape}")
    if zero_centred and spec.zero_centred:
        tensor = as_gain(tensor)
    return Weight((tensor,))


def _row_factors(scale: Stored, stem: str, suffix: str, shape: tuple[int, ...]) -> Stored:
    """A global scale for the tensor, each expert or each row -> the rows' factors, for `Linear`."""
    height = math.prod(shape[:-1])
    if scale.dtype not in FLOATS or scale.size not in (1, math.prod(shape[:-2]), height):
        raise Mismatch(f"The tensor {stem}{suffix} {scale.shape} cannot scale a {shape} matrix")
    rows_each, across = height // scale.size, scale.size // scale.height

    def make(read: Read, start: int, stop: int) -> mx.array:
        first, last = start // (rows_each * across), -(-stop // (rows_each * across))
        values = read(scale, first, last).reshape(-1, 1).astype(mx.float32)
        factors = GLOBAL_SCALE_FACTORS[suffix](values)
        return factors[mx.arange(start, stop) // rows_each - first * across].view(mx.uint32)

    is_as_stored = (suffix, scale.dtype, rows_each) == (GLOBAL_SCALE, mx.float32, 1)
    factors = derived((*shape[:-1], 1), mx.uint32, [scale], make)
    return replace(factors, place=scale.place) if is_as_stored else factors


def _quant(name: str, shape: tuple[int, ...], arrays: tuple[Stored, ...]) -> QuantConfig:
    """Infer the bits and the group size from the shapes, so the config's table is not needed."""
    packed, scales, *offsets = arrays
    fits = packed.dtype == mx.uint32 and all(x.shape[:-1] == shape[:-1] and x.size for x in arrays)
    if fits and packed.shape[-1] * 32 % shape[-1] == 0 and shape[-1] % scales.shape[-1] == 0:
        bits, group_size = packed.shape[-1] * 32 // shape[-1], shape[-1] // scales.shape[-1]
        if scales.dtype == mx.uint8 and not offsets and (bits, group_size) in FLOAT_MODES:
            return QuantConfig(bits=bits, group_size=group_size, mode=FLOAT_MODES[bits, group_size])
        affine = scales.dtype in FLOATS and [x.shape for x in offsets] == [scales.shape]
        if affine and bits in AFFINE_BITS and group_size in GROUP_SIZES:
            return QuantConfig(bits=bits, group_size=group_size, mode="affine")
    found = ", ".join(str(array.shape) for array in arrays)
    raise Mismatch(f"The quantized tensor {name} ({found}) cannot be a {shape} matrix")
