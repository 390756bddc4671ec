"""GatedDeltaNet between its two projections: three operations for many tokens, one for a few.

    projected   [B, T, q + k + v + z + b + a]  the merged input projection; padding may follow
    conv_state  [B, taps - 1, q + k + v]       the last inputs of the convolution
    state       [B, Hv, Dv, Dk], float32       the SSM state

Value head h reads key head h // (Hv / Hk).
"""

from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from mlx_qnext.kernels.launch import (
    SIMD_WIDTH,
    Launch,
    Operation,
    Threads,
    group_per_row,
    launch_of,
    simd_group_per_head,
)
from mlx_qnext.kernels.pointwise import silu

_LARGEST_HEAD = 256  # Bounds the registers and threadgroup memory of the kernels.
_STAGED_VALUES = 8000  # The floats that fit in threadgroup memory.
BLOCK_TOKENS = 16  # The most in one launch of the step kernel.


@dataclass(frozen=True)
class DeltaHeads:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values


@dataclass(frozen=True)
class DeltaWeights:
    """All float32: taps [taps, channels], rate = exp(A_log) and dt_bias [Hv], gain [Dv]."""

    heads: DeltaHeads
    taps: mx.array
    rate: mx.array
    dt_bias: mx.array
    gain: mx.array
    eps: float
    sigmoid_gate: bool = False  # The output gate is sigmoid(z), and not silu(z).


def _template(heads: DeltaHeads, dtype: mx.Dtype) -> dict[str, int | bool | mx.Dtype]:
    if any(dim % SIMD_WIDTH or dim > _LARGEST_HEAD for dim in (heads.key_dim, heads.value_dim)):
        raise ValueError(f"it needs head sizes that are multiples of 32, up to {_LARGEST_HEAD}")
    return {
        "T": dtype,
        "HK": heads.key_heads,
        "HV": heads.value_heads,
        "DK": heads.key_dim,
        "DV": heads.value_dim,
    }


def _conv_inputs(
    projected: mx.array, conv_state: mx.array, layer: DeltaWeights
) -> dict[str, mx.array]:
    weights = {"taps": layer.taps, "rate": layer.rate, "dt_bias": layer.dt_bias}
    return {"projected": projected, "conv_state": conv_state, **weights}


def _unit_length(x: mx.array) -> mx.array:
    return x * mx.rsqrt(mx.square(x).sum(axis=-1, keepdims=True) + 1e-6)


def _conv_reference(
    projected: mx.array, conv_state: mx.array, layer: DeltaWeights
) -> list[mx.array]:
    """-> q, k [B, T, Hk, Dk]; v [B, T, Hv, Dv]; float32 decay, beta [B, T, Hv]; conv state."""
    heads, (batch, tokens, _) = layer.heads, projected.shape
    seen = mx.concatenate([conv_state, projected[..., : heads.channels]], axis=1)
    mixed = seen[:, :tokens] * layer.taps[0]
    for tap in range(1, len(layer.taps)):
        mixed += seen[:, tap : tap + tokens] * layer.taps[tap]
    q, k, v = mx.split(silu(mixed), [heads.keys, 2 * heads.keys], axis=-1)
    q = _unit_length(q.reshape(batch, tokens, -1, heads.key_dim)) * heads.key_dim**-0.5
    k = _unit_length(k.reshape(batch, tokens, -1, heads.key_dim))
    v = v.reshape(batch, tokens, -1, heads.value_dim)
    gates = projected[..., heads.channels + heads.values :][..., : 2 * heads.value_heads]
    b, a = mx.split(gates.astype(mx.float32), 2, axis=-1)
    decay = mx.exp(-layer.rate * mx.logaddexp(a + layer.dt_bias, 0.0))
    rounded = [x.astype(projected.dtype) for x in (q, k, v)]
    # The conv state is copied, because a slice would keep the whole chunk in memory.
    return [*rounded, decay, mx.sigmoid(b), mx.contiguous(seen[:, tokens:])]


def _conv_launch(projected: mx.array, conv_state: mx.array, layer: DeltaWeights) -> Launch:
    heads, dtype, (batch, tokens, _) = layer.heads, projected.dtype, projected.shape
    key_shape = (batch, tokens, heads.key_heads, heads.key_dim)
    gate_shape = (batch, tokens, heads.value_heads)
    return launch_of(
        "causal_conv",
        simd_group_per_head(batch * tokens, 2 * heads.key_heads + heads.value_heads),
        _conv_inputs(projected, conv_state, layer),
        {
            "q": (key_shape, dtype),
            "k": (key_shape, dtype),
            "v": ((*gate_shape, heads.value_dim), dtype),
            "decay": (gate_shape, mx.float32),
            "beta": (gate_shape, mx.float32),
            "next_conv_state": (conv_state.shape, dtype),
        },
        _template(heads, dtype) | {"TAPS": len(layer.taps), "WIDTH": projected.shape[-1]},
    )


def _scan_reference(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, beta: mx.array, state: mx.array
) -> list[mx.array]:
    """-> readout [B, T, Hv, Dv], next state."""
    q, k = (mx.repeat(x.astype(mx.float32), v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    readouts = []
    for t in range(v.shape[1]):
        key = k[:, t, :, None]
        state = state * decay[:, t, :, None, None]
        delta = (v[:, t] - (state * key).sum(axis=-1)) * beta[:, t, :, None]
        state = state + delta[..., None] * key
        readouts.append((state * q[:, t, :, None]).sum(axis=-1))
    return [mx.stack(readouts, axis=1).astype(v.dtype), state]


def _scan_launch(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, beta: mx.array, state: mx.array
) -> Launch:
    batch, value_heads, value_dim, key_dim = state.shape
    return launch_of(
        "gated_delta_scan",
        Threads((128, value_dim // 32, batch * value_heads), (128, 1, 1)),
        {"q": q, "k": k, "v": v, "decay": decay, "beta": beta, "state": state},
        {"readout": (v.shape, v.dtype), "next_state": (state.shape, mx.float32)},
        _template(DeltaHeads(k.shape[2], value_heads, key_dim, value_dim), v.dtype),
    )


def _norm_reference(readout: mx.array, projected: mx.array, layer: DeltaWeights) -> list[mx.array]:
    """-> [B, T, Hv * Dv]."""
    heads = layer.heads
    z = projected[..., heads.channels : heads.channels + heads.values].astype(mx.float32)
    normed = mx.fast.rms_norm(readout.astype(mx.float32), layer.gain, layer.eps)
    gate = mx.sigmoid(z) if layer.sigmoid_gate else silu(z)
    return [(normed.reshape(z.shape) * gate).astype(readout.dtype)]


def _norm_launch(readout: mx.array, projected: mx.array, layer: DeltaWeights) -> Launch:
    batch, tokens, value_heads, _ = readout.shape
    return launch_of(
        "gated_norm",
        simd_group_per_head(batch * tokens, value_heads),
        {"readout": readout, "projected": projected, "gain": layer.gain},
        {"gated": ((batch, tokens, layer.heads.values), readout.dtype)},
        _template(layer.heads, readout.dtype)
        | {"WIDTH": projected.shape[-1], "SIGMOID": layer.sigmoid_gate},
        EPS=layer.eps,
    )


def _step_reference(
    projected: mx.array, conv_state: mx.array, state: mx.array, layer: DeltaWeights
) -> list[mx.array]:
    """-> [B, T, Hv * Dv], the next conv state, and the next state."""
    wide = projected.astype(mx.float32)
    q, k, v, decay, beta, conv_state = _conv_reference(wide, conv_state, layer)
    readout, state = _scan_reference(q, k, v, decay, beta, state)
    (gated,) = _norm_reference(readout, wide, layer)
    return [gated.astype(projected.dtype), conv_state.astype(projected.dtype), state]


def _verify_reference(
    projected: mx.array, conv_state: mx.array, state: mx.array, layer: DeltaWeights
) -> list[mx.array]:
    return _step_reference(projected, conv_state, state, layer)[:1]


def _fold_reference(
    projected: mx.array,
    conv_state: mx.array,
    state: mx.array,
    layer: DeltaWeights,
    counts: mx.array,
) -> list[mx.array]:
    """-> the conv state and the state after each row's first `counts` [B or more] tokens."""
    counts = counts[: len(projected), None, None]
    q, k, v, decay, beta, _ = _conv_reference(projected.astype(mx.float32), conv_state, layer)
    is_kept = mx.arange(projected.shape[1])[:, None] < counts
    # The other tokens are masked and not merely weighted by zero, since they may hold NaN.
    k, v = (mx.where(is_kept[..., None], x, 0) for x in (k, v))
    decay, beta = mx.where(is_kept, decay, 1), mx.where(is_kept, beta, 0)
    seen = mx.concatenate([conv_state, projected[..., : layer.heads.channels]], axis=1)
    last = mx.take_along_axis(seen, counts + mx.arange(conv_state.shape[1])[:, None], axis=1)
    return [last, _scan_reference(q, k, v, decay, beta, state)[1]]


def _step_launch(
    projected: mx.array,
    conv_state: mx.array,
    state: mx.array,
    layer: DeltaWeights,
    counts: mx.array | None = None,
    keeps_state: bool = True,
) -> Launch:
    heads, dtype, (batch, tokens, width) = layer.heads, projected.dtype, projected.shape
    most = 1 if tokens == 1 else BLOCK_TOKENS
    if most * (2 * heads.key_dim + heads.value_dim) > _STAGED_VALUES:
        raise ValueError("its heads are too large for several tokens at once")
    inputs = _conv_inputs(projected, conv_state, layer) | {"state": state}
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]] = {}
    if counts is None:
        inputs["gain"], outputs["gated"] = layer.gain, ((batch, tokens, heads.values), dtype)
    else:
        inputs["counts"] = counts
    if keeps_state:
        outputs["next_conv_state"] = (conv_state.shape, dtype)
        outputs["next_state"] = (state.shape, mx.float32)
    template = _template(heads, dtype) | {"TAPS": len(layer.taps), "WIDTH": width, "MOST": most}
    template["SIGMOID"] = layer.sigmoid_gate
    threads = group_per_row(batch * heads.value_heads)
    launch = launch_of("gated_delta_step", threads, inputs, outputs, template, EPS=layer.eps)
    parts = f"#define READS_OUT {counts is None:d}\n#define KEEPS_STATE {keeps_state:d}\n"
    return replace(launch, header=parts + launch.header)


CAUSAL_CONV = Operation("causal_conv", _conv_reference, _conv_launch)
GATED_DELTA_SCAN = Operation("gated_delta_scan", _scan_reference, _scan_launch)
GATED_NORM = Operation("gated_norm", _norm_reference, _norm_launch)
# These four share one source. Each has its own name, so that each falls back alone.
GATED_DELTA_STEP: Operation[...] = Operation("gated_delta_step", _step_reference, _step_launch)
GATED_DELTA_BLOCK = replace(GATED_DELTA_STEP, name="gated_delta_block")
GATED_DELTA_VERIFY: Operation[...] = Operation(
    "gated_delta_verify", _verify_reference, partial(_step_launch, keeps_state=False)
)
GATED_DELTA_FOLD: Operation[...] = Operation("gated_delta_fold", _fold_reference, _step_launch)
