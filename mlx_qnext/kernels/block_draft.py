"""The operations that only a block drafter has: its window, convolution and candidate selector."""

import mlx.core as mx

from mlx_qnext.kernels.launch import (
    Launch,
    Operation,
    group_per_row,
    launch_of,
    thread_per_element,
)

_PACK = 8  # Elements that a thread of `slide_window` copies at once.


def _slide_reference(
    keys: mx.array, values: mx.array, fresh: mx.array, counts: mx.array, block: mx.array
) -> list[mx.array]:
    """-> `keys` and `values` [B, Hkv, window + T, D], with `counts` [B] more positions.

    Those are the first of `fresh` [B, 2 Hkv, P, D], and push out the oldest. `block`
    [B, 2 Hkv, T, D] replaces the last T. Both have the key heads and then the value heads.
    """
    window = keys.shape[2] - block.shape[2]
    every = mx.concatenate([mx.concatenate([keys, values], axis=1)[:, :, :window], fresh], axis=2)
    kept = mx.take_along_axis(every, (counts[:, None] + mx.arange(window))[:, None, :, None], 2)
    return list(mx.split(mx.concatenate([kept, block], axis=2), 2, axis=1))


def _slide_launch(
    keys: mx.array, values: mx.array, fresh: mx.array, counts: mx.array, block: mx.array
) -> Launch:
    (rows, heads, slots, dim), tokens = keys.shape, block.shape[2]
    if dim % _PACK:
        raise ValueError(f"the head size is not a multiple of {_PACK}")
    return launch_of(
        "slide_window",
        thread_per_element(rows * heads, slots * dim // _PACK),
        {"old_keys": keys, "old_values": values, "fresh": fresh, "counts": counts, "block": block},
        {"keys": (keys.shape, keys.dtype), "values": (keys.shape, keys.dtype)},
        {"T": keys.dtype, "HKV": heads, "DIM": dim, "WINDOW": slots - tokens, "BLOCK": tokens},
    )


def _conv_reference(x: mx.array, dynamic: mx.array, base: mx.array, side: int) -> list[mx.array]:
    """x [B, T, H], dynamic [B, T, 2 * taps * groups] and a float32 base [2, taps, H] -> [B, T, H].

    The weights have two sides: 0 for a sublayer's input, and 1 for its output.
    """
    (rows, tokens, width), taps = x.shape, base.shape[1]
    chosen = dynamic.reshape(rows, tokens, 2, taps, -1)[:, :, side]
    weights = base[side] + mx.repeat(chosen, width // chosen.shape[-1], axis=-1)
    padded = mx.pad(x, [(0, 0), (taps - 1, 0), (0, 0)])
    earlier = mx.stack([padded[:, n : n + tokens] for n in reversed(range(taps))], axis=2)
    return [(weights * earlier).sum(axis=2).astype(x.dtype)]


def _conv_launch(x: mx.array, dynamic: mx.array, base: mx.array, side: int) -> Launch:
    (rows, tokens, width), taps = x.shape, base.shape[1]
    group = 2 * taps * width // dynamic.shape[-1]
    return launch_of(
        "dynamic_conv",
        thread_per_element(rows * tokens, width),
        {"x": x, "dynamic": dynamic, "base": base},
        {"y": (x.shape, x.dtype)},
        {"T": x.dtype, "WIDTH": width, "TAPS": taps, "GROUP": group, "SIDE": side},
    )


def _path_reference(
    anchors: mx.array,
    candidates: mx.array,
    scores: mx.array,
    hidden: mx.array,
    predecessors: mx.array,
    successors: mx.array,
) -> list[mx.array]:
    """-> int32 [B, L], one of the `candidates` [B, L, K] at each position after `anchors` [B].

    `scores` are float32 [B, L, K], `hidden` is [B, L, rank], and the codebooks are [vocab, rank].
    """
    path = [anchors]
    for n in range(candidates.shape[1]):
        before = predecessors[path[-1]].astype(mx.float32) * hidden[:, n]
        totals = scores[:, n] + (before[:, None] * successors[candidates[:, n]]).sum(axis=-1)
        best = totals.argmax(axis=-1, keepdims=True)
        path.append(mx.take_along_axis(candidates[:, n], best, axis=-1)[:, 0])
    return [mx.stack(path[1:], axis=1).astype(mx.int32)]


def _path_launch(
    anchors: mx.array,
    candidates: mx.array,
    scores: mx.array,
    hidden: mx.array,
    predecessors: mx.array,
    successors: mx.array,
) -> Launch:
    rows, length, count = candidates.shape
    inputs = {"anchors": anchors, "candidates": candidates, "scores": scores, "hidden": hidden}
    return launch_of(
        "select_path",
        group_per_row(rows),
        inputs | {"predecessors": predecessors, "successors": successors},
        {"path": ((rows, length), mx.int32)},
        {"CANDIDATES": count, "RANK": hidden.shape[-1]},
    )


SLIDE_WINDOW = Operation("slide_window", _slide_reference, _slide_launch)
DYNAMIC_CONV = Operation("dynamic_conv", _conv_reference, _conv_launch)
SELECT_PATH = Operation("select_path", _path_reference, _path_launch)
