"""The work before and after attention: query and key norms, RoPE, and the output gate.

`projected` is [B, T, Hq * (query + gate) + Hkv * key + Hkv * value], each part D wide. Only gated
attention has the gates. Other columns may follow, such as the indexer's.
"""

from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from mlx_qnext.kernels.launch import (
    Launch,
    Operation,
    launch_of,
    simd_group_per_head,
    thread_per_element,
)
from mlx_qnext.kernels.matmul import QuantConfig
from mlx_qnext.kernels.packed_kv import nearly_equal, packed_width, quantized


@dataclass(frozen=True)
class AttentionHeads:
    query_heads: int
    kv_heads: int
    dim: int
    gated: bool = True
    normed: bool = True  # Queries and keys get an RMS norm.


@dataclass(frozen=True)
class AttentionWeights:
    """`gains` is float32 [2, D], for queries and then keys; it is all ones if they have no norm.

    `magnitude` scales the rotated features, as YaRN requires. With `quant`, keys and values come
    out packed, as the cache stores them.
    """

    heads: AttentionHeads
    gains: mx.array
    eps: float
    magnitude: float
    quant: QuantConfig | None = None


def _template(heads: AttentionHeads, dtype: mx.Dtype) -> dict[str, int | bool | mx.Dtype]:
    return {"T": dtype, "HQ": heads.query_heads, "HKV": heads.kv_heads, "DIM": heads.dim}


def _parts(projected: mx.array, heads: AttentionHeads) -> list[mx.array]:
    """Float32 queries, gates, keys and values, each [B, T, H, D]."""
    stride = 2 if heads.gated else 1
    first_key = stride * heads.query_heads
    own = projected[..., : (first_key + 2 * heads.kv_heads) * heads.dim]
    every = mx.unflatten(own.astype(mx.float32), -1, (-1, heads.dim))
    paired, keys, values = mx.split(every, [first_key, first_key + heads.kv_heads], axis=2)
    return [paired[:, :, 0::stride], paired[:, :, 1::2], keys, values]


def rotated(x: mx.array, angles: mx.array, magnitude: float) -> mx.array:
    """RoPE on the first features of x [..., D], by angles [..., pairs]."""
    pairs, cos, sin = angles.shape[-1], magnitude * mx.cos(angles), magnitude * mx.sin(angles)
    low, high, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return mx.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def _inputs_reference(
    projected: mx.array, angles: mx.array, layer: AttentionWeights
) -> list[mx.array]:
    """angles float32 [B, T, pairs] -> queries [B, Hq, T, D], keys then values [B, 2 Hkv, T, D]."""

    def rotate(x: mx.array, gain: mx.array) -> mx.array:
        x = mx.fast.rms_norm(x, gain, layer.eps) if layer.heads.normed else x
        return rotated(x, angles[:, :, None], layer.magnitude)

    queries, _, keys, values = _parts(projected, layer.heads)
    queries = rotate(queries, layer.gains[0])
    keys_values = mx.concatenate([rotate(keys, layer.gains[1]), values], axis=2)
    queries, keys_values = (
        x.swapaxes(1, 2).astype(projected.dtype) for x in (queries, keys_values)
    )
    return [queries, quantized(keys_values, layer.quant)]


def _inputs_launch(projected: mx.array, angles: mx.array, layer: AttentionWeights) -> Launch:
    heads, dtype, (batch, tokens, _) = layer.heads, projected.dtype, projected.shape
    quant = layer.quant
    width, stored = (
        (packed_width(heads.dim, dtype, quant), mx.uint32) if quant else (heads.dim, dtype)
    )
    launch = launch_of(
        "attention_inputs",
        simd_group_per_head(batch * tokens, heads.query_heads + 2 * heads.kv_heads),
        {"projected": projected, "angles": angles, "gains": layer.gains},
        {
            "queries": ((batch, heads.query_heads, tokens, heads.dim), dtype),
            "keys_values": ((batch, 2 * heads.kv_heads, tokens, width), stored),
        },
        _template(heads, dtype)
        | {"PAIRS": angles.shape[-1], "GATED": heads.gated, "NORMED": heads.normed}
        | {"BITS": quant["bits"] if quant else 0, "GROUP": quant["group_size"] if quant else 32},
        EPS=layer.eps,
        MAGNITUDE=layer.magnitude,
    )
    if quant:
        return replace(launch, checks={"keys_values": partial(nearly_equal, dtype, quant)})
    return launch


def _gate_reference(
    attended: mx.array, projected: mx.array, heads: AttentionHeads
) -> list[mx.array]:
    """attended [B, T, Hq, D] -> [B, T, Hq * D]."""
    _, gates, _, _ = _parts(projected, heads)
    return [(attended * mx.sigmoid(gates)).flatten(2).astype(attended.dtype)]


def _gate_launch(attended: mx.array, projected: mx.array, heads: AttentionHeads) -> Launch:
    (batch, tokens, _), width = projected.shape, heads.query_heads * heads.dim
    return launch_of(
        "attention_gate",
        thread_per_element(batch * tokens, width),
        {"attended": attended, "projected": projected},
        {"gated": ((batch, tokens, width), attended.dtype)},
        _template(heads, attended.dtype),
    )


ATTENTION_INPUTS = Operation("attention_inputs", _inputs_reference, _inputs_launch)
ATTENTION_GATE = Operation("attention_gate", _gate_reference, _gate_launch)
