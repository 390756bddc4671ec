"""Finds the shards of an n-gram table, under any of the names that converters give them."""

import re
from collections import defaultdict

import mlx.core as mx

from mlx_qnext.checkpoint.layouts import without_prefix
from mlx_qnext.checkpoint.stored import FLOATS
from mlx_qnext.checkpoint.tensors import TABLE_FILES, TABLE_PREFIX, StoredTensors
from mlx_qnext.checkpoint.weights import (
    Mismatch,
    ShardedTable,
    Table,
    TensorSpec,
    Weight,
    take_weight,
)
from mlx_qnext.errors import QNextError

_SHARD = re.compile(r"(?:(?:shard_|shards\.)?(\d+)\.)?(weight|scales|biases)")
_SCALE = "weight_scale"


def take_tables(tensors: StoredTensors, table: Table) -> dict[str, ShardedTable]:
    """Remove the tensors that `table` keeps on disk from `tensors`, which have stored names."""
    found = {}
    for name, spec in table.items():
        if spec.on_disk:
            stems, own = (name.removesuffix("weight"), TABLE_PREFIX), {}
            for stored in list(tensors):
                short = without_prefix(stored)
                for stem in filter(short.startswith, stems):
                    if (rest := short.removeprefix(stem)) in own:
                        raise _stored_twice(stored)
                    own[rest] = tensors.pop(stored)
            found[name] = _sharded(name.removesuffix(".weight"), spec, own)
    return found


def _sharded(module: str, spec: TensorSpec, tensors: StoredTensors) -> ShardedTable:
    scale = tensors.pop(_SCALE, None)
    if not tensors:
        raise QNextError(
            f"The checkpoint lacks its n-gram table ({module}), which must be among its weights or "
            f"in {TABLE_FILES[0]}. Download it again, or convert the original release."
        )
    numbered: dict[int, StoredTensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not (match := _SHARD.fullmatch(name)):
            raise _unreadable(f"{module}.{name}")
        number = int(match[1] or 0)
        if (key := f"{module}.shards.{number}.{match[2]}") in numbered[number]:
            raise _stored_twice(f"{module}.{name}")
        numbered[number][key] = tensor
    if scale and (scale.size != 1 or scale.dtype not in FLOATS):
        raise _unreadable(f"{module}.{_SCALE}")
    shards = tuple(
        _shard(f"{module}.shards.{n}.weight", numbered[n], spec.shape[1], bool(scale))
        for n in range(len(numbered))
    )
    if (rows := sum(shard.parts[0].height for shard in shards)) != spec.shape[0]:
        if "0.weight" in tensors:
            raise QNextError(
                "This checkpoint has an n-gram table for each head, as an unreleased mlx-lm writes "
                "it. mlx-qnext does not read that layout. Convert the original release."
            )
        raise Mismatch(f"The n-gram table {module} has {rows:,} rows, not {spec.shape[0]:,}")
    return ShardedTable(spec.shape, shards, scale)


def _shard(name: str, tensors: StoredTensors, width: int, is_scaled: bool) -> Weight:
    if name not in tensors:
        raise Mismatch(f"The checkpoint lacks the tensor {name}")
    values = tensors[name]
    shape = (values.height, width)
    if (values.dtype, values.shape, len(tensors)) == (mx.uint8, shape, 1):
        if not is_scaled:
            raise Mismatch(f"The FP8 tensor {name} has no {_SCALE}")
        return Weight((values,))
    shard = take_weight(tensors, name, TensorSpec(shape, quantizable=True))
    if tensors:
        raise _unreadable(min(tensors))
    return shard


def _stored_twice(name: str) -> QNextError:
    return QNextError(
        f"The model holds its n-gram table twice, once as {name}. "
        "Remove the files that are left from another model."
    )


def _unreadable(name: str) -> QNextError:
    return QNextError(
        f"The n-gram table is quantized in a way that mlx-qnext does not read ({name}). It reads "
        "floats, FP8 with one scale, and MLX's quantization. Convert the original release."
    )
